"""What the driver asks of a schedule, and the counters that every schedule keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.manifest import Manifest
from covey.cluster.workers.reports import Acted
from covey.common.metrics import Tally, add_to
from covey.learners.algorithm import Progress
from covey.learners.replay.credit import Credit

SAVED_COUNTERS = ("rounds", "steps", "episodes", "env_errors", "lost_transitions", "stale_transitions")


@dataclass
class Counters:
    """The driver's own share of a run's state."""

    rounds: int = 0
    steps: int = 0
    episodes: int = 0
    env_errors: int = 0
    lost_transitions: int = 0
    """With a worker that was replaced while the rest went on."""
    stale_transitions: int = 0
    """Dropped, since their policy was more than `lag` versions old."""
    credit: Credit = field(default_factory=Credit)
    shard_sizes: list[int] = field(default_factory=list)
    shard_capacities: list[int] = field(default_factory=list)
    born: list[int] = field(default_factory=list)
    """For each actor, the round in which its envs began."""
    inexact: list[str] = field(default_factory=list)
    """Why the run is no longer the one that its settings and seed describe."""

    @classmethod
    def of(cls, saved: Manifest | None) -> "Counters":
        if saved is None:
            return cls()
        return cls(
            **{name: getattr(saved, name) for name in SAVED_COUNTERS},
            credit=Credit(saved.inserted, saved.sample_credit),
            born=list(saved.born),
            inexact=list(saved.inexact),
        )

    def doubt(self, reason: str) -> None:
        if reason not in self.inexact:
            self.inexact.append(reason)

    def progress(self, run: RunConfig) -> Progress:
        return Progress(self.steps, self.episodes, run.anneal_steps or run.steps)

    def count(self, report: Acted, tally: Tally) -> None:
        self.steps += report.steps
        self.episodes += report.episodes
        self.env_errors += report.env_errors
        add_to(tally, report.tally)
        if report.env_errors:
            self.doubt("an env raised, and its episode was cut short")

    def insert(self, shard: int, count: int) -> None:
        self.shard_sizes[shard] = min(self.shard_capacities[shard], self.shard_sizes[shard] + count)

    def new_birth(self) -> int:
        """A round number that no envs and no streams of frames have begun in."""
        self.rounds += 1
        return self.rounds


@dataclass(frozen=True)
class Settled:
    """A round whose receipts have been read."""

    steps: int
    episodes: int
    updates: int
    tally: Tally
    totals: dict[str, int] = field(default_factory=dict)
    """By tag, counts since the run began."""


class Schedule(Protocol):
    counters: Counters

    @property
    def weights(self) -> Sequence[Any]:
        """The payloads of the versions still in use, oldest first."""

    @property
    def priorities(self) -> Sequence[Any]:
        """The payloads of the priorities that a checkpoint has to hold."""

    def round(self) -> list[Settled]: ...

    def settle(self) -> list[Settled]:
        """Wait until the learner has done all that it was given."""

    def mend(self) -> bool:
        """Replace the shards that are lost, and wait for them. False if that takes a rollback."""
