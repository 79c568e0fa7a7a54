"""Losses and their targets, as pure functions of tensors.

Rewards, values and temperatures are in the policy's normalized units: the env's, divided by `reward_scale`.
Unless it says otherwise, a loss has one value for each row, which its learner weighs and sums.
"""

from collections.abc import Callable

from torch import Tensor

Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]
"""Gives the loss and further outputs. Those whose name has a slash are averaged and logged as that tag."""
