"""Losses and their targets, as pure functions of tensors.

Rewards, values and temperatures are in the policy's normalized units: the env's, divided by `reward_scale`.
Unless it says otherwise, a loss has one value for each row, which its learner weighs and sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]
"""Gives the loss and further outputs. Those whose name has a slash are averaged and logged as that tag."""


class Cut(NamedTuple):
    """How a loss's arguments are cut into parts for several learners.

    The parts' losses and scalar outputs add up to the whole's. Any other output has a row for each unit.
    """

    size: Callable[..., int]
    """From the arguments to the number of their units: rows, or whole sequences."""
    take: Callable[..., tuple[Any, ...]]
    """From a slice of those units, and the arguments, to that part's arguments."""
