"""What steps of many envs give, and the interface of the two ways to take one."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.actors.envs.calls import EnvCall
from covey.actors.envs.entropy import Entropy
from covey.actors.envs.restore.restoring import Restorer
from covey.actors.envs.restore.saved import Saved
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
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


class Steps:
    """Room for `length` steps, which a backend writes into through `rows`. Arrays are [steps, envs, ...].

    A row starts as a valid step that ends nothing. `inputs` has one more row, for what was seen before them.
    """

    def __init__(self, length: int, seen: Columns) -> None:
        self.inputs = {name: np.zeros((length + 1, *rows.shape), rows.dtype) for name, rows in seen.items()}
        for name, rows in seen.items():
            self.inputs[name][0] = rows
        if MASK in seen:
            self.inputs[MASK][1:] = True
        shape = (length, len(rows))
        self.reward, self.valid = np.zeros(shape), np.ones(shape, np.bool_)
        self.terminated, self.truncated = np.zeros(shape, np.bool_), np.zeros(shape, np.bool_)
        inputs = [{name: grid[row] for name, grid in self.inputs.items()} for row in range(1, length + 1)]
        self.rows = list(map(Step, inputs, self.reward, self.terminated, self.truncated, self.valid))
        self.taken = self.settled = 0
        """How many rows are written, and how many of those have been checked and counted."""


def running_totals(values: Array, goes_on: Array, carried: Array) -> Array:
    """Each row's total over its episode so far. Updates `carried` [envs] for the rows that follow."""
    totals, values = np.empty(values.shape, carried.dtype), values.astype(carried.dtype, copy=False)
    for total, value, keep in zip(totals, values, goes_on.astype(carried.dtype), strict=True):
        np.multiply(np.add(carried, value, out=total), keep, out=carried)
    return totals


Watch = Callable[[Any, Any, float, bool, Mapping[str, Any]], None]
"""Sees each transition: action, observation, reward, whether the episode ended, and info."""

OnCrash = Callable[[list[int], Exception], None]
"""Told which envs an exception took down. It raises if they should not be rebuilt."""


class Crash(NamedTuple):
    """An exception of an env, as text, since it may not pickle."""

    kind: str
    """The same for each time that one error recurs: its type, and the line that raised it."""
    where: str
    trace: str
    message: str = ""

    @classmethod
    def of(cls, error: Exception, where: str) -> "Crash":
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}"
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(kind, where, trace, f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Setup:
    """What every backend is built with."""

    spaces: Spaces
    seed: int
    first_index: int
    """Of its first env, among all of the run's."""
    use_mask: bool
    on_crash: OnCrash
    watch: Watch | None
    entropy: Entropy
    once: bool
    needs_lasts: bool = False


class Resuming(NamedTuple):
    restorer: Restorer
    saved: Saved
    opening: Columns
    """What `start` has just given."""
    inputs: Columns
    """What the envs showed when they were saved."""
    returns: Array
    """What their episodes had earned by then."""


class Backend(Protocol):
    count: int
    calls: list[EnvCall]
    """Those that the user has made so far. An env that is rebuilt or restored gets them too."""

    @property
    def envs(self) -> Sequence[Any]:
        """The objects that a checkpoint saves."""

    def start(self) -> Columns:
        """Begin a new episode in every env."""

    def step(self, chosen: Array, step: Step) -> None:
        """Fill in `step`, a fresh row of `Steps`."""

    def keep(self, call: EnvCall) -> None:
        """Every env has just had this call."""

    def get_state(self) -> State:
        """All but the state of `envs`."""

    def set_state(self, state: State, resuming: Resuming) -> tuple[list[int], list[str]]:
        """Envs that cannot be put back begin a new episode, and their rows of `inputs` are overwritten.

        Returns those envs, and every reason why the restore is not known to be exact.
        """

    def go_on_from(self, state: State) -> None:
        """Before `start`: the envs are not put back, but get the seeds that come next."""

    def close(self) -> None: ...
