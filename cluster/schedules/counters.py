"""The driver's own part of a run's state."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from covey.actors.envs.backends.step import Crash
from covey.actors.envs.symptoms import Vitals
from covey.cluster.planning.commands import Command
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.manifest import Manifest
from covey.cluster.schedules.self_play import Pool
from covey.cluster.workers.messages import ActorReport
from covey.common.errors import EnvError
from covey.common.metrics import Tally, add_to
from covey.learners.algorithm import Progress
from covey.learners.replay.rate_limiter import RateLimiter

CLEAR_COUNT, CLEAR_ROUNDS = 20, 3
"""Before the end of a run, fewer may be one outage, or bad luck."""


@dataclass
class EnvErrors:
    """Tells an env with a bug from a simulator that fails now and then, by how often one error recurs."""

    counts: dict[str, int] = field(default_factory=dict)
    """By kind of error. Checkpoints hold these."""
    _latest: dict[str, Crash] = field(default_factory=dict)
    _rounds: dict[str, set[int]] = field(default_factory=dict)

    def add(self, crashes: Iterable[Crash], round_: int) -> None:
        for crash in crashes:
            self.counts[crash.kind] = self.counts.get(crash.kind, 0) + 1
            self._latest[crash.kind] = crash
            if len(rounds := self._rounds.setdefault(crash.kind, set())) < CLEAR_ROUNDS:
                rounds.add(round_)

    def require_rare(
        self,
        episodes: int,
        rate: float,
        is_final: bool,
        harm: str = "the policy learns nothing of what leads there",
    ) -> None:
        """`episodes` counts those cut short too. An error from before a resume may have been mended since."""
        allowed = rate * episodes
        for kind, crash in self._latest.items():
            count = self.counts[kind]
            is_clear = (
                count >= max(CLEAR_COUNT, allowed + 4 * math.sqrt(allowed))
                and len(self._rounds[kind]) >= CLEAR_ROUNDS
            )
            if count > max(1, allowed) and (is_final or is_clear):
                raise EnvError(
                    f"The env raised the same error in {count:,} of {episodes:,} episodes, so {harm}. "
                    "Mend the env, or for a flaky simulator raise "
                    f"max_env_error_rate from {rate:g}, and resume. The last time was in {crash.where}:\n"
                    f"{crash.trace}"
                )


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
    limiter: RateLimiter = field(default_factory=RateLimiter)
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
    vitals: Vitals = field(default_factory=Vitals)

    @classmethod
    def of(cls, saved: Manifest | None) -> "Counters":
        if saved is None:
            return cls()
        return cls(
            **{name: getattr(saved, name) for name in SAVED_COUNTERS},
            limiter=RateLimiter(saved.inserted, saved.sample_credit),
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
        self.vitals.add(report.vitals)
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
