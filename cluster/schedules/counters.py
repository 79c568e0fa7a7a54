"""The driver's own share of a run's state."""

from dataclasses import dataclass, field

from covey.cluster.planning.commands import Command
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.manifest import Manifest
from covey.cluster.schedules.env_errors import EnvErrors
from covey.cluster.schedules.pool import Pool
from covey.cluster.workers.reports import ActorReport
from covey.common.metrics import Tally, add_to
from covey.learners.algorithm import Progress
from covey.learners.replay.credit import Credit

SAVED_COUNTERS = ("rounds", "steps", "episodes", "env_errors", "lost_transitions", "stale_transitions")


@dataclass
class Counters:
    rounds: int = 0
    steps: int = 0
    episodes: int = 0
    env_errors: int = 0
    lost_transitions: int = 0
    """Lost with a worker that was replaced without a rollback."""
    stale_transitions: int = 0
    """Dropped, since their policy was more than `lag` versions old."""
    credit: Credit = field(default_factory=Credit)
    shard_sizes: list[int] = field(default_factory=list)
    shard_capacities: list[int] = field(default_factory=list)
    start_rounds: list[int] = field(default_factory=list)
    """For each actor, the round in which its envs began."""
    inexact: list[str] = field(default_factory=list)
    """Why the run is no longer the one that its settings and seed describe."""
    commands: list[Command] = field(default_factory=list)
    """What the user's loop has done to the envs and the settings so far."""
    pool: Pool = field(default_factory=Pool)
    recurring: EnvErrors = field(default_factory=EnvErrors)

    @classmethod
    def of(cls, saved: Manifest | None) -> "Counters":
        if saved is None:
            return cls()
        return cls(
            **{name: getattr(saved, name) for name in SAVED_COUNTERS},
            credit=Credit(saved.inserted, saved.sample_credit),
            start_rounds=list(saved.born),
            inexact=list(saved.inexact),
        )

    def mark_inexact(self, reason: str) -> None:
        if reason not in self.inexact:
            self.inexact.append(reason)

    def progress(self, run: RunConfig) -> Progress:
        return Progress(self.steps, self.episodes, run.anneal_steps or run.steps)

    def count(self, report: ActorReport, tally: Tally) -> None:
        self.steps += report.steps
        self.episodes += report.episodes
        self.env_errors += len(report.crashes)
        self.recurring.add(report.crashes, self.rounds)
        add_to(tally, report.tally)
        for reason in report.inexact_because:
            self.mark_inexact(reason)
        if report.crashes:
            self.mark_inexact("an env raised, and its episode was cut short")

    def require_few_env_errors(self, run: RunConfig, is_final: bool) -> None:
        self.recurring.require_rare(self.episodes + self.env_errors, run.max_env_error_rate, is_final)

    def insert(self, shard: int, count: int) -> None:
        self.shard_sizes[shard] = min(self.shard_capacities[shard], self.shard_sizes[shard] + count)

    def new_start_round(self) -> int:
        """Skip a round, so that its number is free to seed new envs and to name their streams of frames."""
        self.rounds += 1
        return self.rounds
