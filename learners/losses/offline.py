"""Losses that hold a policy near recorded actions."""

from torch import Tensor


def conservative_loss(values: Tensor, action: Tensor) -> Tensor:
    """The penalty of CQL (Kumar et al., 2020, equation 4) on action values [rows, actions], for the recorded
    `action` [rows, 1]. Nothing else corrects a value that is too high for an action that was never taken.
    """
    return -values.log_softmax(1).gather(1, action).squeeze(1)


def cloning_loss(log_prob: Tensor, value: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Behaviour cloning beside a value function, all [rows]: the recorded action's negative log-probability,
    and the value's squared error.
    """
    return -log_prob, (value - target).square()
