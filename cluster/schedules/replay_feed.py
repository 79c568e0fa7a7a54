"""Ape-X's feed (Horgan et al., 2018): actors add to the shards at once, and a limiter holds the ratio.

The rate limiter is that of lockstep with a ceiling. The learner waits while it has less than a minibatch to
spend, and the actors wait while another rollout would earn it more than `sample_slack`.
"""

import collections
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from covey.cluster.planning.commands import env_calls
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.feeds import Deliver, LearnerInput, Pending
from covey.cluster.workers.building import build_shard
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.cluster.workers.messages import ActorReport
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally, add_to
from covey.learners.replay.rate_limiter import RateLimiter
from covey.learners.replay.spec import apportion, shard_of


class ReplayFeed:
    def __init__(
        self, experiment: Experiment, fleet: Fleet, counters: Counters, pending: Pending, tally: Tally
    ) -> None:
        run, spec = experiment.run, experiment.algorithm.replay()
        assert spec is not None
        self._experiment, self._spec, self._fleet = experiment, spec, fleet
        self._counters, self._pending, self._tally = counters, pending, tally
        rollout = spec.samples_for(run.envs_per_actor * run.rollout_steps)
        slack = run.sample_slack and run.sample_slack / spec.in_steps(1, 0)[0]
        self._ceiling = (slack or 2 * run.actors * rollout + spec.batch_size) - rollout
        self._most_updates = max(1, round(rollout * run.actors / spec.batch_size))
        homes = shard_of(np.arange(run.total_envs), run.total_envs, len(fleet.shards))
        self._homes = [np.unique(own).tolist() for own in np.split(homes, run.actors)]
        self._outdated: set[int] = set()
        """The actors that have yet to hear of a new shard."""
        self._priorities: dict[Member, list[tuple[int, Any]]] = collections.defaultdict(list)
        self._unconfirmed: set[Member] = set()
        self._version = 0

    def admits(self, actor: int, batches: int) -> bool:
        is_ready = not any(self._fleet.shards[shard] in self._unconfirmed for shard in self._homes[actor])
        return is_ready and self._counters.limiter.samples <= self._ceiling

    def prepare(self, actor: Member) -> Deliver:
        shards = list(self._fleet.shards)
        if actor.index in self._outdated:
            self._outdated.remove(actor.index)
            handles = [shard.handle for shard in shards]
            start_round = self._counters.new_start_round()
            actor.setup_tasks.append(
                self._fleet.submit(actor, "rewire", handles, start_round, slot=actor.index)
            )
        return partial(self._count, shards)

    def _count(self, shards: list[Member], report: ActorReport, payload: Any, version: int) -> None:
        counters, inserts = self._counters, 0
        for index, count in report.inserts.items():
            if index in report.unreachable:
                self._replace(shards[index], WorkerLost(report.unreachable[index]))
            if shards[index] is self._fleet.shards[index]:
                counters.insert(index, count)
                inserts += count
            else:
                counters.lost_transitions += count * self._spec.steps_per_insert
        counters.limiter.earn(self._spec, inserts)
        self._tally["replay/fill"] = (sum(counters.shard_sizes) / self._spec.capacity, 1)
        add_to(
            self._tally,
            {
                "replay/samples_per_insert": self._spec.in_steps(0, inserts),
                "charts/policy_lag": (self._version - version, 1),
            },
        )

    def _replace(self, shard: Member, lost: WorkerLost) -> None:
        fleet, counters, index = self._fleet, self._counters, shard.index
        if shard is not fleet.shards[index]:
            return
        counters.lost_transitions += counters.shard_sizes[index] * self._spec.steps_per_insert
        counters.shard_sizes[index] = 0
        if sum(counters.shard_sizes) < max(1, min(self._spec.warmup, self._spec.capacity)):
            counters.limiter = RateLimiter(inserted=sum(counters.shard_sizes))  # It warms up again.
        self._priorities.pop(shard, None)
        self._unconfirmed.discard(shard)
        self._outdated |= {actor for actor, homes in enumerate(self._homes) if index in homes}
        successor = fleet.replace(shard, lost)
        capacity, calls = counters.shard_capacities[index], env_calls(counters.commands)
        successor.setup_tasks.append(
            build_shard(self._experiment, fleet, successor, capacity, counters.rounds, calls)
        )
        self._ping(successor)

    def _ping(self, shard: Member) -> None:
        """It gets no pushes until it has answered."""
        self._unconfirmed.add(shard)
        task = self._fleet.submit(shard, "ping")
        self._pending.add(task, lambda _: self._unconfirmed.discard(shard), partial(self._replace, shard))

    def replace_lost_shards(self) -> None:
        for shard in list(self._fleet.shards):
            self._ping(shard)
        while self._unconfirmed:
            self._pending.advance()

    def has_batch(self, version: int) -> bool:
        return self._counters.limiter.samples >= self._spec.batch_size and any(self._counters.shard_sizes)

    def fetch_batch(self, version: int, then: Callable[[LearnerInput | None], None]) -> None:
        """Shards share a minibatch by their sizes, so a new or a slowly fed one holds nobody up."""
        fleet, limiter, size = self._fleet, self._counters.limiter, self._spec.batch_size
        updates = min(self._most_updates, int(limiter.samples // size))
        limiter.samples -= updates * size
        tasks, shares = [], apportion(size - self._experiment.demo_rows, self._counters.shard_sizes)
        for shard, share in zip(fleet.shards, shares, strict=True):
            if share:
                due = self._priorities.pop(shard, [])
                tasks.append(fleet.submit(shard, "draw", updates, share, due, payloads=1))
        awaited, failed = set(tasks), list[Task]()

        def learned(priorities: Any) -> None:
            self._version += 1
            add_to(self._tally, {"replay/samples_per_insert": self._spec.in_steps(updates * size, 0)})
            for place, task in enumerate(tasks):
                if self._spec.priority_exponent is not None and task.member in fleet.shards:
                    self._priorities[task.member].append((place, priorities))

        def ended(task: Task, outcome: WorkerLost | None) -> None:
            awaited.remove(task)
            if outcome is not None:
                limiter.samples += 0 if failed else updates * size
                failed.append(task)
                self._replace(task.member, outcome)
            if not awaited:
                then(None if failed else LearnerInput([task.payloads[0] for task in tasks], learned))

        for task in tasks:
            self._pending.add(task, partial(ended, task), partial(ended, task))
