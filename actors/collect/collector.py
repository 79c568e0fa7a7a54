"""The collector protocol: how an actor gets a rollout from the weights of its policies.

A collector steps all of an actor's envs, or a slice of them. A slice gives the rows that it would give among
the rest, so `Collected.join` makes the whole rollout from those of the slices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from covey.actors.collect.files import FileUse
from covey.actors.collect.traces import Traces, merged
from covey.actors.envs.agents.outcomes import Outcome
from covey.actors.envs.backends.step import Crash
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.calls import EnvCall
from covey.actors.envs.restore.separately import join_states
from covey.actors.envs.source import EnvSource
from covey.actors.noise import NoiseSource
from covey.actors.rollout import Rollout
from covey.common.metrics import Metric, Tally, add_to
from covey.common.state import Array, Columns, State

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy

LEARNING = "learning"
"""The id of the policy that learns. The others are frozen, and take the other seats of a game."""


@dataclass(frozen=True)
class CollectorSpec:
    recipe: EnvRecipe
    seed: int
    actor: int
    size: int
    """How many envs the actor has."""
    envs: range
    """Which of those to step."""
    metrics: Sequence[Metric]
    same_bits: bool
    """As for `Player`."""
    spare: EnvSource | None
    """Makes envs beside the run's own, to check them. Only one collector of a run has it."""
    is_inline: bool
    """If so, the probe has already made an env in this process, and filled any caches."""
    tries_sets: bool
    """Whether spare envs may be stepped, to try if the order of a set matters."""

    @property
    def is_slice(self) -> bool:
        return len(self.envs) < self.size


@dataclass(frozen=True)
class Collected:
    rollout: Rollout
    finished: list[tuple[float, int]]
    """The return and length of each episode that ended."""
    outcomes: list[Outcome]
    crashes: list[Crash]
    tally: Tally
    inexact_because: list[str]
    traces: Traces
    files: FileUse | None = None
    """Of a slice."""

    @classmethod
    def join(cls, slices: Sequence["Collected"]) -> "Collected":
        tally: Tally = {}
        for one in slices:
            add_to(tally, one.tally)
        return cls(
            Rollout.join([one.rollout for one in slices]),
            [episode for one in slices for episode in one.finished],
            [outcome for one in slices for outcome in one.outcomes],
            [crash for one in slices for crash in one.crashes],
            tally,
            [reason for one in slices for reason in one.inexact_because],
            merged(one.traces for one in slices),
        )


class CollectorState(NamedTuple):
    envs: State
    memory: Array | None

    @classmethod
    def join(cls, slices: Sequence["CollectorState"]) -> "CollectorState":
        memories = [one.memory for one in slices if one.memory is not None]
        return cls(join_states([one.envs for one in slices]), np.concatenate(memories) if memories else None)


class Collector(Protocol):
    """The actor calls every method with its own global generators active."""

    @property
    def envs(self) -> Sequence[Any]:
        """The objects that a run's loop can steer."""

    def use(self, policy: "Policy") -> None:
        """Act with this learning policy from now on. It is called before `start`."""

    def start(self, state: CollectorState | None, calls: Sequence[EnvCall], sliceable: bool) -> list[str]:
        """Begin new episodes, or go on from the whole actor's `state`. Returns why that is not exact.

        With `sliceable`, its snapshots must be ones that slices can start from.
        """

    def rollout(
        self, weights: Mapping[str, Columns], epsilon: Array, noise: NoiseSource, is_traced: bool
    ) -> Collected:
        """`weights` is by policy id. `epsilon` [steps, columns] and `noise` are for the whole actor."""

    def snapshot(self) -> CollectorState:
        """A collector that cannot save gives an empty state, and `start` then says that it is not exact."""

    def call(self, call: EnvCall, keep: bool) -> list[Any]:
        """Each env's answer. Without `keep`, the call must leave the envs as they are."""

    def cannot_split(self) -> str | None:
        """After a `sliceable` start: why slices might give other bits, or None."""

    def close(self) -> None: ...
