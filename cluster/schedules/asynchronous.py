"""The async schedule: whoever has finished gets more work, and nobody waits for a straggler.

A round is as many rollouts as there are actors, from whichever of them deliver. The feed decides when an
actor has to wait for the learner, and what the learner gets next.
"""

import collections
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from covey.actors.moments import Moments
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.feeds import Batch, Feed, RolloutFeed
from covey.cluster.schedules.pending import Pending
from covey.cluster.schedules.replay_feed import ReplayFeed
from covey.cluster.schedules.schedule import Counters, Settled
from covey.cluster.workers.building import build_actor
from covey.cluster.workers.fleet import Fleet, Member, Order
from covey.cluster.workers.reports import Acted, Updated
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally, add_to

log = logging.getLogger("covey")

BATCHES_AHEAD = 2
"""One for the learner to work on, and one that waits for it."""


class Asynchronous:
    priorities: Sequence[Any] = ()

    def __init__(
        self, experiment: Experiment, fleet: Fleet, counters: Counters, weights: Any, updates: int
    ) -> None:
        self._experiment, self._fleet, self.counters = experiment, fleet, counters
        self.weights, self._version, self._updates = [weights], 0, updates
        self._pending, self._tally = Pending(fleet), Tally()
        self._feed: Feed = (
            ReplayFeed(experiment, fleet, counters, self._pending, self._tally)
            if fleet.shards
            else RolloutFeed(experiment.run, counters, self._tally)
        )
        self._idle = collections.deque(actor.index for actor in fleet.actors)
        self._moments: list[dict[str, Moments]] = []
        self._batches = self._rollouts = 0

    def round(self) -> list[Settled]:
        self._rollouts = 0
        self._hand_out_work()
        while self._rollouts < len(self._fleet.actors):
            self._pending.advance()
            self._hand_out_work()
        self.counters.rounds += 1
        return [self._settled()]

    def settle(self) -> list[Settled]:
        while self._batches:
            self._pending.advance()
        return [self._settled()]

    def mend(self) -> bool:
        if isinstance(self._feed, ReplayFeed):
            self._feed.mend()
        return True

    def _settled(self) -> Settled:
        counters, tally = self.counters, dict(self._tally)
        self._tally.clear()
        totals = {"charts/lost_transitions": counters.lost_transitions}
        if not self._fleet.shards:
            totals["charts/stale_transitions"] = counters.stale_transitions
        return Settled(counters.steps, counters.episodes, self._updates, tally, totals)

    def _hand_out_work(self) -> None:
        while self._batches < BATCHES_AHEAD and self._feed.has_batch(self._version + self._batches):
            self._batches += 1
            self._feed.fetch_batch(self._version + self._batches - 1, self._learn)
        for index in [index for index in self._idle if self._feed.admits(index, self._batches)]:
            self._idle.remove(index)
            self._act(self._fleet.actors[index])

    def _act(self, actor: Member) -> None:
        deliver, version = self._feed.prepare(actor), self._version
        progress = self.counters.progress(self._experiment.run)
        order = self._fleet.order(actor, "act", self.counters.rounds, progress, self.weights[0], payloads=1)

        def acted(report: Acted) -> None:
            self.counters.count(report, self._tally)
            if report.moments:
                self._moments.append(report.moments)
            deliver(report, order.payloads[0], version)
            self._rollouts += 1
            self._idle.append(actor.index)

        self._pending.add(order, acted, partial(self._replace, actor))

    def _replace(self, actor: Member, lost: WorkerLost) -> None:
        run, counters = self._experiment.run, self.counters
        if actor.identity:
            counters.lost_transitions += run.envs_per_actor * run.rollout_steps
        successor = self._fleet.replace(actor, lost)
        counters.born[actor.index] = born = counters.new_birth()
        successor.preludes += [
            build_actor(self._experiment, self._fleet, successor, born),
            self._fleet.order(successor, "begin", None),
        ]
        self._idle.append(actor.index)

    def _learn(self, batch: Batch | None) -> None:
        if batch is None:
            self._batches -= 1
            return
        fleet, moments, self._moments = self._fleet, self._moments, []
        progress = self.counters.progress(self._experiment.run)
        order = fleet.order(fleet.learner, "learn", progress, moments, *batch.data, payloads=2)
        self._pending.add(order, partial(self._learned, order, batch), partial(self._not_learned, batch))

    def _learned(self, order: Order, batch: Batch, updated: Updated) -> None:
        self._batches -= 1
        self.weights, self._version, self._updates = [order.payloads[0]], self._version + 1, updated.updates
        add_to(self._tally, updated.tally)
        batch.learned(order.payloads[1])

    def _not_learned(self, batch: Batch, lost: WorkerLost) -> None:
        """A learner that still answers has only lost its data, with another node. If not, all rolls back."""
        if lost.is_overdue:
            raise lost
        self._fleet.read(self._fleet.order(self._fleet.learner, "ping"))
        log.warning("A batch was lost on its way to the learner: %s.", lost)
        self._batches -= 1
        self.counters.lost_transitions += batch.only_copy_of
