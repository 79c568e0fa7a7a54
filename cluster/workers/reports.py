"""What workers tell the driver about a round. Apart from the workers, so that reading it needs no torch."""

from dataclasses import dataclass

from covey.actors.moments import Moments
from covey.common.metrics import Tally


@dataclass(frozen=True)
class Acted:
    steps: int
    episodes: int
    env_errors: int
    inserts: dict[int, int]
    """Items pushed, by shard."""
    moments: dict[str, Moments]
    tally: Tally
    unreachable: dict[int, str]
    """The shards that did not take their items, and why. In lockstep that fails the call instead."""


@dataclass(frozen=True)
class Updated:
    updates: int
    """Since the run began."""
    tally: Tally
    doubt: str | None


@dataclass(frozen=True)
class Evaluated:
    metrics: dict[str, float | str]
    """Empty if the evaluation failed."""
    video: bytes | None = None
