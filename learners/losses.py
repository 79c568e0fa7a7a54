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


def quantile_loss(quantiles: Tensor, targets: Tensor, threshold: float = 0.05) -> Tensor:
    """The quantile Huber loss (Dabney et al., 2018) of each row: the mean over all pairs.

    `quantiles` [batch, n] are at the middles of n equal shares, and `targets` [batch, m] are equally likely.
    Errors below `threshold` are squared. With the paper's 1, most errors in normalized rewards are, and it
    learns expectiles, whose mean overrates a rare reward.
    """
    if threshold <= 0:
        raise ValueError(f"The threshold must be above 0, not {threshold}.")
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device).unsqueeze(1) + 0.5) / count
    errors = targets.unsqueeze(1) - quantiles.unsqueeze(2)
    sizes = errors.abs()
    huber = torch.where(sizes < threshold, 0.5 / threshold * errors.square(), sizes - 0.5 * threshold)
    return (torch.where(errors < 0, 1 - levels, levels) * huber).mean((1, 2))
