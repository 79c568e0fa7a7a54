"""The lockstep schedule: round k is collected with the weights that round k-1-lag produced.

Every call has a fixed place in the sequence, so nothing depends on timing. The driver waits for the
actors before it submits the rest of a round, but not for the learner, so with a lag of 1 the learner's
next round is queued while it works.
"""

import collections
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from covey.actors.collect.traces import merged
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.digests import RoundDigest
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.evaluations import Evaluations
from covey.cluster.schedules.schedule import InFlight, RoundResult
from covey.cluster.schedules.self_play import PolicySnapshot, SelfPlay
from covey.cluster.workers.actors import Actors
from covey.cluster.workers.fleet import Fleet, Task
from covey.cluster.workers.messages import ActorReport, ActRequest, LearnerReport
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally
from covey.learners.replay.spec import apportion


@dataclass(frozen=True)
class _Round:
    episodes: int
    tally: Tally
    digest: RoundDigest
    shards: list[Task]
    learner: Task


class Lockstep:
    def __init__(
        self, experiment: Experiment, fleet: Fleet, counters: Counters, in_flight: InFlight, updates: int
    ) -> None:
        self._run, self._replay, self._fleet = experiment.run, experiment.algorithm.replay(), fleet
        self.counters, self._actors = counters, Actors(experiment, fleet)
        self._demo_rows = experiment.demo_rows
        self.evaluations = Evaluations(experiment, fleet, self._run.eval_lag)
        self._self_play = SelfPlay(self._run, fleet, counters.pool)
        # The payloads of the last lag+1 rounds, oldest first.
        lag = self._run.lag
        self._weights = collections.deque([*in_flight.weights[:1]] * lag + [*in_flight.weights], lag + 1)
        self._priorities = collections.deque(in_flight.priorities or [None] * (lag + 1), lag + 1)
        self._unsettled: collections.deque[_Round] = collections.deque()
        self._traced_until = counters.rounds + lag
        """The last round that a stop's witness may have played."""

    @property
    def in_flight(self) -> InFlight:
        return InFlight(list(self._weights), list(self._priorities))

    def snapshot_actors(self) -> list[list[Task]]:
        return [self._actors.submit(actor, "snapshot", payloads=1) for actor in range(self._run.actors)]

    def round(self) -> list[RoundResult]:
        """Collect a round and submit its updates. Afterwards every worker's queue ends at the same round."""
        fleet, counters = self._fleet, self.counters
        to_shards = ("stage", counters.rounds) if self._replay else ()
        progress, is_traced = counters.progress(self._run), counters.rounds <= self._traced_until
        drawn, acting = self._act(counters, self._self_play, self._weights[0], to_shards, is_traced)
        # The actors wait for these rounds anyway. Read first, a failure is blamed on the right worker.
        settled = self.settle(leave=self._run.lag)
        reports = self._reports(acting)

        tally: Tally = {"charts/policy_lag": (min(counters.rounds, self._run.lag), 1)}
        for report, snapshot in zip(reports, drawn, strict=True):
            counters.count(report, tally)
            self.evaluations.note_training(report.tally)
            self._self_play.rate(snapshot, report, tally)
        self._self_play.offer(counters.steps, self._weights[0])
        sampling, data = (
            self._sample(reports, tally)
            if self._replay
            else ([], [tasks[-1].payloads[0] for tasks in acting])
        )
        moments = [report.moments for report in reports]
        learning = fleet.to_learners("learn", progress, moments, *data, payloads=2)
        self._weights.append(learning.payloads[0])
        self._priorities.append(learning.payloads[1])
        self._unsettled.append(
            _Round(counters.episodes, tally, _digest(counters, reports), sampling, learning)
        )
        counters.rounds += 1
        return settled

    def _act(
        self,
        counters: Counters,
        self_play: SelfPlay,
        weights: Any,
        to_shards: tuple[Any, ...],
        is_traced: bool,
    ) -> tuple[list[PolicySnapshot | None], list[list[Task]]]:
        """Each actor's opponent from the pool, and its tasks."""
        progress = counters.progress(self._run)
        drawn = [self_play.draw(counters.rounds, actor) for actor in range(self._run.actors)]
        requests = (
            ActRequest(progress, self_play.weights(weights, one), to_shards, is_traced=is_traced)
            for one in drawn
        )
        return drawn, [self._actors.act(actor, request) for actor, request in enumerate(requests)]

    def _reports(self, acting: Sequence[list[Task]]) -> list[ActorReport]:
        reports: list[ActorReport] = [self._fleet.results(tasks)[-1] for tasks in acting]
        if lost := [reason for report in reports for reason in report.unreachable.values()]:
            raise WorkerLost(lost[0])
        return reports

    def _sample(self, reports: Sequence[ActorReport], tally: Tally) -> tuple[list[Task], list[Any]]:
        assert self._replay is not None
        fleet, counters, replay = self._fleet, self.counters, self._replay
        inserts = 0
        for report in reports:
            for shard, count in report.inserts.items():
                counters.insert(shard, count)
                inserts += count
        counters.limiter.earn(replay, inserts)
        updates = counters.limiter.spend(replay, counters.shard_sizes)
        tally["replay/fill"] = (sum(counters.shard_sizes) / replay.capacity, 1)
        tally["replay/samples_per_insert"] = replay.in_steps(updates * replay.batch_size, inserts)
        shares = apportion(replay.batch_size - self._demo_rows, [1] * len(fleet.shards))
        tasks = [
            fleet.submit(shard, "advance", counters.rounds, updates, share, self._priorities[0], payloads=1)
            for shard, share in zip(fleet.shards, shares, strict=True)
        ]
        return tasks, [task.payloads[0] for task in tasks if updates]

    def settle(self, leave: int = 0) -> list[RoundResult]:
        """Wait for all but the newest `leave` rounds."""
        settled = []
        while len(self._unsettled) > leave:
            oldest = self._unsettled.popleft()
            self._fleet.results(oldest.shards)
            updated: LearnerReport = self._fleet.result(oldest.learner)
            if updated.inexact_because:
                self.counters.mark_inexact(updated.inexact_because)
            digest = oldest.digest._replace(learner=updated.digest)
            tally = oldest.tally | updated.tally
            settled.append(RoundResult(digest.steps, oldest.episodes, updated.updates, tally, digest=digest))
        return settled

    def witness(self) -> Iterator[RoundDigest]:
        counters = copy.deepcopy(self.counters)
        self_play = SelfPlay(self._run, self._fleet, counters.pool)
        for weights in self._weights:
            reports = self._reports(self._act(counters, self_play, weights, (), is_traced=True)[1])
            for report in reports:
                counters.count(report, {})
            self_play.offer(counters.steps, weights)
            yield _digest(counters, reports)
            counters.rounds += 1

    def prepare_checkpoint(self) -> list[RoundResult]:
        """Nothing to wait for: a snapshot queues behind each worker's part in the same round."""
        return []

    def tolerate(self, lost: WorkerLost) -> None:
        raise lost

    def replace_lost_shards(self) -> None:
        """A rollback does that."""


def _digest(counters: Counters, reports: Sequence[ActorReport]) -> RoundDigest:
    """The actors' part of it."""
    traces = None if reports[0].traces is None else merged(report.traces or {} for report in reports)
    digests = [report.digest for report in reports]
    return RoundDigest(counters.rounds, counters.steps, digests, learner="", traces=traces)
