"""What the driver asks of a schedule. Nothing outside the schedules knows which one a run has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.digests import RoundDigest
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.evaluations import Evaluations
from covey.cluster.workers.fleet import Fleet, Task
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally


@dataclass(frozen=True)
class RoundResult:
    """A round whose updates are done."""

    steps: int
    episodes: int
    updates: int
    tally: Tally
    totals: dict[str, int] = field(default_factory=dict)
    """By tag, counts since the run began."""
    digest: RoundDigest | None = None
    """None from a schedule whose rounds cannot be played again."""


@dataclass(frozen=True)
class InFlight:
    """What is on its way between the workers when a round has ended, as payloads, oldest first."""

    weights: Sequence[Any]
    """The versions that are still in use."""
    priorities: Sequence[Any] = ()
    """Those that the shards have yet to apply; None for a round that gave none."""


class Schedule(Protocol):
    counters: Counters
    evaluations: Evaluations

    def __init__(
        self, experiment: Experiment, fleet: Fleet, counters: Counters, in_flight: InFlight, updates: int
    ) -> None:
        """The workers have been started, and the learner has made `updates` so far."""

    @property
    def in_flight(self) -> InFlight: ...

    def snapshot_actors(self) -> list[list[Task]]:
        """For each actor, a task for each slice. An actor without one begins new episodes after a resume."""

    def round(self) -> list[RoundResult]:
        """Play one round. Returns the rounds whose updates have ended meanwhile."""

    def settle(self) -> list[RoundResult]:
        """Wait until the learner has done all that it was given."""

    def witness(self) -> Iterator[RoundDigest]:
        """The actors' part of the next rounds whose weights are known. No checkpoint can follow."""

    def prepare_checkpoint(self) -> list[RoundResult]:
        """Wait until snapshots that are asked for now will agree with `counters` and `in_flight`."""

    def tolerate(self, lost: WorkerLost) -> None:
        """A worker was lost while a checkpoint was written. Raises `lost` if that takes a rollback."""

    def replace_lost_shards(self) -> None:
        """After `tolerate`, wait until another checkpoint can be written."""
