"""What one step of many envs gives, and the interface of the two ways to take it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from covey.actors.envs.restore.snapshots import Saved, Snapshots
from covey.common.state import Array, Columns, State


@dataclass(slots=True)
class Step:
    """Every array has one row per env, and none shares memory with an env."""

    inputs: Columns
    """What the policy sees next."""
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where no transition took place: on an autoreset step, and when the env raised."""
    finals: dict[int, Columns] = field(default_factory=dict)
    """By env, the last inputs of an episode that ended, where `inputs` already shows the next one's."""

    @classmethod
    def blank(cls, inputs: Columns, count: int) -> "Step":
        terminated, truncated, valid = np.zeros((3, count), np.bool_)
        return cls(inputs, np.zeros(count), terminated, truncated, valid)


Watch = Callable[[Any, Any, float, bool, Mapping[str, Any]], None]
"""Sees each transition: action, observation, reward, whether the episode ended, and info."""

OnCrash = Callable[[list[int], Exception], None]
"""Told which envs an exception took down. It raises if they should not be rebuilt."""


class Backend(Protocol):
    count: int

    @property
    def envs(self) -> Sequence[Any]:
        """The objects that a checkpoint saves."""

    def start(self) -> Columns:
        """Begin a new episode in every env."""

    def step(self, actions: Array) -> Step: ...

    def get_state(self) -> State:
        """All but the state of `envs`."""

    def set_state(
        self,
        state: State,
        snapshots: Snapshots,
        saved: Saved,
        opening: Columns,
        inputs: Columns,
        returns: Array,
    ) -> tuple[list[int], list[str]]:
        """Put the envs back where they showed `inputs` and had earned `returns`.

        `start` has just given `opening`.
        Envs that cannot be put back begin a new episode, and their rows of `inputs` are overwritten.
        Returns those envs, and every reason why the restore is not known to be exact.
        """

    def close(self) -> None: ...
