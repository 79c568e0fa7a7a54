"""What workers tell the driver about a round. Apart from the workers, so that reading it needs no torch."""

from dataclasses import dataclass

from covey.actors.collect.traces import Traces
from covey.actors.envs.step import Crash
from covey.actors.moments import Moments
from covey.common.metrics import Tally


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
