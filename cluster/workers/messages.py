"""What workers report of a round, and what they put into a checkpoint. Reading these needs no torch.

A new field of a state needs a default, which earlier checkpoints then get.
"""

from dataclasses import dataclass

from covey.actors.collect.traces import Traces
from covey.actors.envs.step import Crash
from covey.actors.moments import Moments
from covey.common.metrics import Tally
from covey.common.state import Array, State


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
    inexact_because: tuple[str, ...] = ()
    against_earlier: tuple[float, int] = (0.0, 0)
    """In self-play, the total score and the number of the games that ended against a policy of the pool."""
    traces: Traces | None = None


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
