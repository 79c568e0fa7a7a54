"""Losses as pure functions, one value per row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]
"""Gives the loss and further outputs. Those whose name has a slash are averaged and logged as that tag."""


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017, equation 7, negated).

    `ratio` is the action's probability now over its probability when it was taken. Both tensors and
    the result have one shape.
    """
    reach: Any = clip  # Torch takes two numbers or two tensors, which its types cannot say.
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - reach, 1 + reach) * advantage)
