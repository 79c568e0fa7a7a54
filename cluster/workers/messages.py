"""What workers are asked and report in a round, and what they save. Reading these needs no torch.

A new field of a state needs a default, which earlier checkpoints then get.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from covey.actors.collect.collector import CollectorState
from covey.actors.collect.traces import Traces
from covey.actors.envs.backends.step import Crash
from covey.actors.envs.symptoms import Vitals
from covey.actors.moments import Moments
from covey.common.metrics import Tally
from covey.common.state import Array, State
from covey.learners.algorithm import Progress


@dataclass(frozen=True)
class ActRequest:
    progress: Progress
    weights: Mapping[str, Any]
    """By policy id. The driver gives payloads, and the actor gets their values."""
    to_shards: tuple[Any, ...] = ()
    """The shards' method that takes the items, and its first arguments. Without it, they are the payload."""
    appraises: bool = False
    """Whether the actor gives the items their first priorities."""
    is_traced: bool = False


@dataclass(frozen=True)
class ActorReport:
    steps: int
    episodes: int
    crashes: list[Crash]
    inserts: dict[int, int]
    """Items pushed, by shard."""
    moments: dict[str, Moments]
    tally: Tally
    unreachable: dict[int, str]
    """The shards that did not take their items, and why."""
    digest: str = ""
    """Of the rollout."""
    inexact_because: Sequence[str] = ()
    against_snapshot: tuple[float, int] = (0.0, 0)
    """In self-play, the total score and the number of the games that ended against a policy of the pool."""
    traces: Traces | None = None
    vitals: Vitals = field(default_factory=Vitals)


@dataclass(frozen=True)
class LearnerReport:
    updates: int
    """Since the run began."""
    tally: Tally
    inexact_because: str | None
    digest: str
    """Of the new weights."""


@dataclass(frozen=True)
class LearnerState:
    optimizer: State
    algorithm: State
    """What the algorithm's own learner gave."""
    generator: State
    globals: State | None


@dataclass(frozen=True)
class ActorState:
    envs: State
    adder: State | None
    """None to begin with an empty adder."""
    noise: State
    discounted: Array
    """[envs]: each episode's discounted return so far, for reward normalization."""
    globals: State | None
    memory: Array | None = None
    """[envs, size], if the policy has one."""
    recent: Array | None = None
    """The totals of `RecentEpisodes`, for an env that exists only once."""

    @classmethod
    def join(cls, slices: Sequence["ActorState"]) -> "ActorState":
        """The first slice has all that belongs to the actor as a whole."""
        if len(slices) == 1:
            return slices[0]
        envs, memory = CollectorState.join([CollectorState(one.envs, one.memory) for one in slices])
        return replace(slices[0], envs=envs, memory=memory)


@dataclass(frozen=True)
class ShardState:
    """All but the rows, which are saved in pieces."""

    capacity: int
    generator: State
    masses: Array | None
    """Each live item's priority to the exponent, oldest first."""
    live: dict[str, list[int]]
    """By ring, the oldest live key and the one after the newest."""
    items_by_env: Array | None = None
    """The live items of each env, by which a resume divides them among other shards."""
