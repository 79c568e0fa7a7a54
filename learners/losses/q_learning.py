"""Q-learning, with quantiles and with Munchausen's bonus.

`values` are [rows, actions], with minus infinity for illegal actions. `quantiles` are [rows, actions,
quantiles] and finite, and a plain value is one quantile. `action` is [rows, 1].
"""

import torch
from torch import Tensor
from torch.nn import functional

LOWEST_BONUS = -1


def td_loss(value: Tensor, target: Tensor, huber: bool) -> Tensor:
    """DQN's loss (Mnih et al., 2015) on the TD error, all [rows]: its square, or Huber's loss."""
    return (functional.huber_loss if huber else functional.mse_loss)(value, target, reduction="none")


def of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """[rows, quantiles]."""
    return quantiles.gather(1, action.unsqueeze(2).expand(-1, 1, quantiles.shape[2])).squeeze(1)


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


def spread_loss(own: Tensor, mean: Tensor, targets: Tensor) -> Tensor:
    """QR-DQN's loss on an action's `own` quantiles [rows, n], with no gradient for their `mean` [rows].

    Left to move the mean too, it overrates a rare reward. With a threshold low enough to prevent that, it
    learns slowly.
    """
    return quantile_loss(own - (mean - mean.detach()).unsqueeze(1), targets, threshold=1.0)


def munchausen_bonus(values: Tensor, action: Tensor, temperature: float, weight: float) -> Tensor:
    """What M-DQN (Vieillard et al., 2020, equation 2) adds to each reward, from the target's `values`."""
    return weight * _softmax(values, temperature)[1].gather(1, action).squeeze(1).clamp_min(LOWEST_BONUS)


def munchausen_value(
    quantiles: Tensor, values: Tensor, choosing: Tensor, temperature: float, weight: float
) -> Tensor:
    """The soft value [rows, quantiles] that M-DQN bootstraps from, under a softmax of the values `choosing`.

    `quantiles` and `values` are the target network's, and hold its own bonus. Left in, that would count as a
    loss wherever Double Q prefers another action.
    """
    chances, logs = _softmax(choosing, temperature)
    logs = logs.lerp(_softmax(values, temperature)[1], weight)
    return (chances.unsqueeze(2) * (quantiles - logs.unsqueeze(2))).sum(1)


def _softmax(values: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The probabilities, and `temperature` times their logs. Both are 0 for an illegal action."""
    log_probs = (values / temperature).log_softmax(1)
    return log_probs.exp(), torch.where(values.isfinite(), temperature * log_probs, 0)
