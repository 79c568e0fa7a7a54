"""Losses that hold a policy near recorded actions."""

from collections.abc import Callable

from torch import Tensor

NOISE_WEIGHT = 4
"""An advantage within about two of the critic's typical errors may be chance."""
MAX_LOG_MERIT = 4
"""So a few lucky rows cannot outweigh the rest."""


def conservative_loss(values: Tensor, action: Tensor) -> Tensor:
    """How far the recorded `action` [rows, 1] is from having the highest of the `values` [rows, actions]."""
    return -values.log_softmax(1).gather(1, action).squeeze(1)


def merit(advantage: Tensor, noise: Tensor, mean: Callable[[Tensor], Tensor], conservatism: float) -> Tensor:
    """Each row's weight in that loss, by which a better action wins over a more common one.

    `advantage` must be an expected one, since with sampled ones an exponential favours a gamble. It counts
    relative to its own spread and to `noise`, the critic's mean squared error, so rewards' scale drops out.
    """
    variance = mean((advantage - mean(advantage)).square())
    temperature = 2 * conservatism * (variance + NOISE_WEIGHT * noise).sqrt() + 1e-8
    weight = (advantage / temperature).clamp(-MAX_LOG_MERIT, MAX_LOG_MERIT).exp()
    return weight / mean(weight)


def cloning_pull(slope: Tensor, distance: Tensor, weight: float) -> Tensor:
    """What holds an actor near the recorded actions, for each dimension of the action.

    `distance` is the mean square of how far it is from them, and `slope` that of the critic's gradient. The
    pull is 1 + `weight` times as strong as that gradient, whatever the rewards' scale. So the actor strays
    from the data's own policy by no more than a fixed multiple of how much that varied.
    """
    return (1 + weight) * slope.sqrt() * (distance + 1e-8).sqrt()


def cloning_loss(log_prob: Tensor, value: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Behaviour cloning beside a value function, all [rows]: the recorded action's negative log-probability,
    and the value's squared error.
    """
    return -log_prob, (value - target).square()
