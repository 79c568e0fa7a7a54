"""The async schedule: whoever has finished gets more work, and nobody waits for a straggler.

A round is as many rollouts as there are actors, from whichever of them deliver. The feed decides when an
actor has to wait for the learner, and what the learner gets next.
"""

import collections
import logging
from collections.abc import Iterator
from functools import partial

from covey.actors.moments import Moments
from covey.cluster.planning.commands import env_calls, steered_settings, to_build_from
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.digests import RoundDigest
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.evaluations import Evaluations
from covey.cluster.schedules.feeds import Feed, LearnerInput, Pending, RolloutFeed
from covey.cluster.schedules.replay_feed import ReplayFeed
from covey.cluster.schedules.schedule import InFlight, RoundResult
from covey.cluster.schedules.self_play import SelfPlay
from covey.cluster.workers.actors import Actors
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.cluster.workers.messages import ActorReport, ActRequest, LearnerReport
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally, add_to

log = logging.getLogger("covey")

BATCHES_AHEAD = 2
"""One for the learner to work on, and one that waits for it."""


class Asynchronous:
    def __init__(
        self, experiment: Experiment, fleet: Fleet, counters: Counters, in_flight: InFlight, updates: int
    ) -> None:
        self._experiment, self._fleet, self.counters = experiment, fleet, counters
        self.evaluations = Evaluations(experiment, fleet, lag=None)
        self._weights, self._version, self._updates = in_flight.weights[-1], 0, updates
        self._actors, self._replay = Actors(experiment, fleet), experiment.algorithm.replay()
        self._pending, self._tally = Pending(fleet), Tally()
        self._feed: Feed = (
            ReplayFeed(experiment, fleet, counters, self._pending, self._tally)
            if fleet.shards
            else RolloutFeed(experiment.run, counters, self._tally)
        )
        self._self_play = SelfPlay(experiment.run, fleet, counters.pool)
        self._idle = collections.deque(actor.index for actor in fleet.actors)
        self._moments: list[dict[str, Moments]] = []
        self._batches = self._rollouts = 0

    @property
    def in_flight(self) -> InFlight:
        return InFlight([self._weights])

    def snapshot_actors(self) -> list[list[Task]]:
        return []

    def round(self) -> list[RoundResult]:
        self._rollouts = 0
        self._hand_out_work()
        while self._rollouts < len(self._fleet.actors):
            self._pending.advance()
            self._hand_out_work()
        self.counters.rounds += 1
        self._self_play.offer(self.counters.steps, self._weights)
        return [self._settled()]

    def settle(self) -> list[RoundResult]:
        while self._batches:
            self._pending.advance()
        return [self._settled()]

    def witness(self) -> Iterator[RoundDigest]:
        """None, since no round would go the same way again."""
        return iter(())

    def prepare_checkpoint(self) -> list[RoundResult]:
        """Wait for the learner, whose snapshot would otherwise be newer than the saved weights."""
        return self.settle()

    def tolerate(self, lost: WorkerLost) -> None:
        """The worker is replaced when its next call fails."""

    def replace_lost_shards(self) -> None:
        if isinstance(self._feed, ReplayFeed):
            self._feed.replace_lost_shards()

    def _settled(self) -> RoundResult:
        counters, tally = self.counters, dict(self._tally)
        self._tally.clear()
        totals = {"charts/lost_transitions": counters.lost_transitions}
        if not self._fleet.shards:
            totals["charts/stale_transitions"] = counters.stale_transitions
        return RoundResult(counters.steps, counters.episodes, self._updates, tally, totals)

    def _hand_out_work(self) -> None:
        while self._batches < BATCHES_AHEAD and self._feed.has_batch(self._version + self._batches):
            self._batches += 1
            self._feed.fetch_batch(self._version + self._batches - 1, self._learn)
        for index in [index for index in self._idle if self._feed.admits(index, self._batches)]:
            self._idle.remove(index)
            self._act(self._fleet.actors[index])

    def _act(self, actor: Member) -> None:
        deliver, version = self._feed.prepare(actor), self._version
        drawn = self._self_play.draw(self.counters.rounds, actor.index)
        request = ActRequest(
            self.counters.progress(self._experiment.run),
            self._self_play.weights(self._weights, drawn),
            to_shards=("add",) if self._replay else (),
            appraises=bool(self._replay and self._replay.priority_exponent is not None),
        )
        (task,) = self._actors.act(actor.index, request)

        def acted(report: ActorReport) -> None:
            self.counters.count(report, self._tally)
            self.evaluations.note_training(report.tally)
            self._self_play.rate(drawn, report, self._tally)
            if report.moments:
                self._moments.append(report.moments)
            deliver(report, task.payloads[0], version)
            self._rollouts += 1
            self._idle.append(actor.index)

        self._pending.add(task, acted, partial(self._replace, actor))

    def _replace(self, actor: Member, lost: WorkerLost) -> None:
        run, counters = self._experiment.run, self.counters
        if actor.identity:
            counters.lost_transitions += run.envs_per_actor * run.rollout_steps
        successor = self._fleet.replace(actor, lost)
        counters.start_rounds[actor.index] = start_round = counters.new_start_round()
        steered = to_build_from(self._experiment, steered_settings(counters.commands))
        calls = env_calls(counters.commands)
        successor.setup_tasks += Actors(steered, self._fleet).start(actor.index, start_round, calls=calls)
        self._idle.append(actor.index)

    def _learn(self, batch: LearnerInput | None) -> None:
        if batch is None:
            self._batches -= 1
            return
        fleet, moments, self._moments = self._fleet, self._moments, []
        progress = self.counters.progress(self._experiment.run)
        task = fleet.to_learners("learn", progress, moments, *batch.data, payloads=2)
        self._pending.add(task, partial(self._learned, task, batch), partial(self._not_learned, batch))

    def _learned(self, task: Task, batch: LearnerInput, updated: LearnerReport) -> None:
        self._batches -= 1
        self._weights, self._version, self._updates = task.payloads[0], self._version + 1, updated.updates
        add_to(self._tally, updated.tally)
        batch.learned(task.payloads[1])

    def _not_learned(self, batch: LearnerInput, lost: WorkerLost) -> None:
        """If the learner still answers, only the batch was lost, with its node. If not, all roll back."""
        if lost.is_overdue:
            raise lost
        self._fleet.result(self._fleet.to_learners("ping"))
        log.warning("A batch was lost on its way to the learner: %s.", lost)
        self._batches -= 1
        self.counters.lost_transitions += batch.lost_if_dropped
