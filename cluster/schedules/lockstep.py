"""The lockstep schedule: round k is collected with the weights that round k-1-lag produced.

Every call has a fixed place in the sequence, so nothing depends on timing. The driver waits for the
actors before it orders the rest of a round, but not for the learner, so with a lag of 1 the learner's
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
from covey.cluster.workers.actors import Actors, Ordered
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.cluster.workers.messages import ActorReport, LearnerReport
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally
from covey.learners.algorithm import Progress
from covey.learners.replay.spec import apportion


@dataclass(frozen=True)
class _Ordered:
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
        self.evaluations: Evaluations = _LaggedEvaluations(experiment, fleet)
        self._self_play = SelfPlay(self._run, fleet, counters.pool)
        # The payloads of the last lag+1 rounds, oldest first.
        lag = self._run.lag
        self._weights = collections.deque([*in_flight.weights[:1]] * lag + [*in_flight.weights], lag + 1)
        self._priorities = collections.deque(in_flight.priorities or [None] * (lag + 1), lag + 1)
        self._ordered: collections.deque[_Ordered] = collections.deque()

    @property
    def in_flight(self) -> InFlight:
        return InFlight(list(self._weights), list(self._priorities))

    def snapshot_actors(self) -> Sequence[Ordered]:
        return self._actors.snapshots()

    def round(self) -> list[RoundResult]:
        """Collect a round and order its updates. Afterwards every worker's queue ends at the same round."""
        fleet, counters = self._fleet, self.counters
        progress = counters.progress(self._run)
        drawn = [self._self_play.draw(counters.rounds, actor) for actor in range(self._run.actors)]
        acting = [self._act(actor, progress, earlier) for actor, earlier in enumerate(drawn)]
        # The actors wait for these rounds anyway. Read first, a failure is blamed on the right worker.
        settled = self.settle(leave=self._run.lag)
        reports: list[ActorReport] = [ordered.read(fleet) for ordered in acting]

        tally: Tally = {"charts/policy_lag": (min(counters.rounds, self._run.lag), 1)}
        for report, earlier in zip(reports, drawn, strict=True):
            counters.count(report, tally)
            self.evaluations.note_training(report.tally)
            self._self_play.rate(earlier, report, tally)
        self._self_play.offer(counters.steps, self._weights[0])
        sampling, data = (
            self._sample(reports, tally) if self._replay else ([], [one.actor.payloads[0] for one in acting])
        )
        moments = [report.moments for report in reports]
        learning = fleet.submit(fleet.learner, "learn", progress, moments, *data, payloads=2)
        self._weights.append(learning.payloads[0])
        self._priorities.append(learning.payloads[1])
        self._ordered.append(
            _Ordered(counters.episodes, tally, _digest(counters, reports), sampling, learning)
        )
        counters.rounds += 1
        return settled

    def _act(self, actor: int, progress: Progress, drawn: PolicySnapshot | None) -> Ordered:
        acting = (progress, self._weights[0], self._self_play.weights_of(drawn))
        if self._replay:
            return self._actors.act(actor, "act_and_stage", acting, self.counters.rounds)
        return self._actors.act(actor, "act", acting)

    def _sample(self, reports: Sequence[ActorReport], tally: Tally) -> tuple[list[Task], list[Any]]:
        assert self._replay is not None
        fleet, counters, replay = self._fleet, self.counters, self._replay
        inserts = 0
        for report in reports:
            for shard, count in report.inserts.items():
                counters.insert(shard, count)
                inserts += count
        counters.credit.earn(replay, inserts)
        updates = counters.credit.spend(replay, counters.shard_sizes)
        tally["replay/fill"] = (sum(counters.shard_sizes) / replay.capacity, 1)
        tally["replay/samples_per_insert"] = replay.in_steps(updates * replay.batch_size, inserts)
        shares = apportion(replay.batch_size, [1] * len(fleet.shards))
        tasks = [
            fleet.submit(shard, "advance", counters.rounds, updates, share, self._priorities[0], payloads=1)
            for shard, share in zip(fleet.shards, shares, strict=True)
        ]
        return tasks, [task.payloads[0] for task in tasks if updates]

    def settle(self, leave: int = 0) -> list[RoundResult]:
        """Wait for all but the newest `leave` rounds."""
        settled = []
        while len(self._ordered) > leave:
            ordered = self._ordered.popleft()
            self._fleet.results(ordered.shards)
            updated: LearnerReport = self._fleet.result(ordered.learner)
            if updated.inexact_because:
                self.counters.mark_inexact(updated.inexact_because)
            digest = ordered.digest._replace(learner=updated.digest)
            tally = ordered.tally | updated.tally
            settled.append(RoundResult(digest.steps, ordered.episodes, updated.updates, tally, digest=digest))
        return settled

    def witness(self) -> Iterator[RoundDigest]:
        run, counters = self._run, copy.deepcopy(self.counters)
        self_play = SelfPlay(run, self._fleet, counters.pool)
        self._actors.ask_envs("trace_next_rounds")
        for weights in self._weights:
            drawn = [self_play.draw(counters.rounds, actor) for actor in range(run.actors)]
            acting = [
                self._actors.act(
                    actor, "act", (counters.progress(run), weights, self_play.weights_of(earlier))
                )
                for actor, earlier in enumerate(drawn)
            ]
            reports: list[ActorReport] = [ordered.read(self._fleet) for ordered in acting]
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


class _LaggedEvaluations(Evaluations):
    """A result is read `eval_lag` rounds after it was ordered, however long that takes."""

    @property
    def is_behind(self) -> bool:
        return False

    def _is_ready(self, ordered_in: int, tasks: list[Task], round_: int) -> bool:
        return ordered_in + self._run.eval_lag <= round_

    def _wait_for(self, task: Task) -> Any:
        self._fleet.read_setup(task.member)
        return self._fleet.result(task)

    def _recover(self, evaluator: Member, lost: WorkerLost) -> None:
        raise lost
