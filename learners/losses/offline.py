"""Losses that hold a policy near recorded actions."""

from torch import Tensor

TEMPERATURE = 0.6
"""The advantage, in normalized rewards, for which a recorded action counts about twice."""


def conservative_loss(values: Tensor, action: Tensor) -> Tensor:
    """The penalty of CQL (Kumar et al., 2020, equation 4) on action values [rows, actions], for the recorded
    `action` [rows, 1]. Nothing else corrects a value that is too high for an action that was never taken.
    """
    return -values.log_softmax(1).gather(1, action).squeeze(1)


def merit(advantage: Tensor) -> Tensor:
    """Each row's weight in that penalty. With equal ones it favours a common action over a better one.

    It is linear up to its bounds, so that good and bad luck of one size cancel out. An exponential would
    favour a gamble.
    """
    return 1 + (advantage / TEMPERATURE).clamp(-0.95, 0.95)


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
