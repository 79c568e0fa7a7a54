"""The lockstep schedule: round k is collected with the weights that round k-1-lag produced.

Every call has a fixed place in the sequence, so nothing depends on timing. The driver waits for the
actors before it orders the rest of a round, but not for the learner, so with a lag of 1 the learner's
next round is queued while it works.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.schedule import Counters, Settled
from covey.cluster.workers.fleet import Fleet, Order
from covey.cluster.workers.reports import Acted, Updated
from covey.common.metrics import Tally
from covey.learners.replay.spec import apportion


@dataclass(frozen=True)
class _Ordered:
    steps: int
    episodes: int
    tally: Tally
    shards: list[Order]
    learner: Order


class Lockstep:
    def __init__(
        self,
        experiment: Experiment,
        fleet: Fleet,
        counters: Counters,
        weights: Sequence[Any],
        priorities: Sequence[Any],
    ) -> None:
        """`weights` and `priorities` are the payloads of the last lag+1 rounds, oldest first."""
        self._run, self._replay, self._fleet = experiment.run, experiment.algorithm.replay(), fleet
        self.counters = counters
        self.weights = collections.deque(weights, maxlen=self._run.lag + 1)
        self.priorities = collections.deque(priorities, maxlen=self._run.lag + 1)
        self._ordered: collections.deque[_Ordered] = collections.deque()

    def round(self) -> list[Settled]:
        """Collect a round and order its updates. Afterwards every worker's queue ends at the same round."""
        fleet, counters = self._fleet, self.counters
        progress = counters.progress(self._run)
        acting = [
            fleet.order(actor, "act", counters.rounds, progress, self.weights[0], payloads=1)
            for actor in fleet.actors
        ]
        # The actors wait for these rounds anyway. Reading them first lays a failure at the right door.
        settled = self.settle(leave=self._run.lag)
        reports: list[Acted] = fleet.read_all(acting)

        tally: Tally = {"charts/policy_lag": (min(counters.rounds, self._run.lag), 1)}
        for report in reports:
            counters.count(report, tally)
        sampling, data = (
            self._sample(reports, tally) if self._replay else ([], [order.payloads[0] for order in acting])
        )
        moments = [report.moments for report in reports]
        learning = fleet.order(fleet.learner, "learn", progress, moments, *data, payloads=2)
        self.weights.append(learning.payloads[0])
        self.priorities.append(learning.payloads[1])
        self._ordered.append(_Ordered(counters.steps, counters.episodes, tally, sampling, learning))
        counters.rounds += 1
        return settled

    def _sample(self, reports: Sequence[Acted], tally: Tally) -> tuple[list[Order], list[Any]]:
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
        tally["replay/samples_per_insert"] = (updates * replay.batch_size, inserts)
        shares = apportion(replay.batch_size, [1] * len(fleet.shards))
        orders = [
            fleet.order(shard, "advance", counters.rounds, updates, share, self.priorities[0], payloads=1)
            for shard, share in zip(fleet.shards, shares, strict=True)
        ]
        return orders, [order.payloads[0] for order in orders if updates]

    def mend(self) -> bool:
        return False

    def settle(self, leave: int = 0) -> list[Settled]:
        """Wait for all but the newest `leave` rounds."""
        settled = []
        while len(self._ordered) > leave:
            ordered = self._ordered.popleft()
            self._fleet.read_all(ordered.shards)
            updated: Updated = self._fleet.read(ordered.learner)
            if updated.doubt:
                self.counters.doubt(updated.doubt)
            settled.append(
                Settled(ordered.steps, ordered.episodes, updated.updates, ordered.tally | updated.tally)
            )
        return settled
