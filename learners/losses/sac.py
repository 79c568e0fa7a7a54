"""SAC (Haarnoja et al., 2018), with TQC's quantile critics (Kuznetsov et al., 2020) if there are several.

`values` are the two critics' outputs, each [rows, quantiles], or [rows, 1] for the mean alone. `log_prob`
[rows] is the log-density, in nats, of the action that they rate.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from covey.learners.losses.q_learning import quantile_loss


def lower_value(values: Sequence[Tensor], kept: int) -> Tensor:
    """What a target bootstraps from. Against overestimation it is the lowest `kept` quantiles [rows, kept],
    or if that is 0, the lower critic [rows, 1].
    """
    both = torch.cat(list(values), 1)
    return both.sort(1).values[:, :kept] if kept else both.amin(1, keepdim=True)


def critic_loss(values: Sequence[Tensor], target: Tensor, has_quantiles: bool) -> Tensor:
    """The sum of both critics' losses, for a `target` shaped as `lower_value` gives it."""
    first, second = (
        quantile_loss(own, target) if has_quantiles else (own - target).square().squeeze(1) for own in values
    )
    return first + second


def actor_loss(
    values: Sequence[Tensor], log_prob: Tensor, temperature: Tensor, has_quantiles: bool
) -> tuple[Tensor, Tensor]:
    """The loss of an action that the policy has just sampled, and that action's value."""
    both = torch.cat(list(values), 1)
    value = both.mean(1) if has_quantiles else both.amin(1)
    return temperature * log_prob - value, value
