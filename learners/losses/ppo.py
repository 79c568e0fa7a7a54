"""PPO (Schulman et al., 2017)."""

from typing import Any

import torch
from torch import Tensor


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """The policy loss (equation 7, negated). Both tensors and the result have one shape.

    `ratio` is the action's probability now over its probability when it was taken.
    """
    reach: Any = clip  # Torch takes two numbers or two tensors, which its types cannot say.
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - reach, 1 + reach) * advantage)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """The squared error, all [rows]. It gains nothing once a value is `clip` from the old one (0: never)."""
    error = torch.nn.functional.mse_loss(value, target, reduction="none")
    if not clip:
        return error
    return torch.maximum(error, (old_value + (value - old_value).clamp(-clip, clip) - target).square())
