"""How experience reaches the learner under the async schedule, and the feed of on-policy algorithms."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from covey.cluster.planning.run_config import RunConfig
from covey.cluster.schedules.counters import Counters
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.cluster.workers.messages import ActorReport
from covey.cluster.workers.runtime import WorkerLost
from covey.common.metrics import Tally, add_to


class Pending:
    """Tasks under way, each with what is to follow it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._sequels: dict[Task, tuple[Callable[[Any], None], Callable[[WorkerLost], None]]] = {}

    def add(self, task: Task, done: Callable[[Any], None], lost: Callable[[WorkerLost], None]) -> None:
        self._sequels[task] = done, lost

    def advance(self) -> None:
        """Wait until a call has ended or missed its deadline, and follow up all that have, oldest first."""
        for task in self._fleet.ended(list(self._sequels), wait=True):
            done, lost = self._sequels.pop(task)
            try:
                value = self._fleet.result_of_ended(task)
            except WorkerLost as error:
                lost(error)
            else:
                done(value)


Deliver = Callable[[ActorReport, Any, int], None]
"""Takes an actor's report, its payload, and the version of the weights that it acted with."""


@dataclass(frozen=True)
class LearnerInput:
    """The data of one call to the learner."""

    data: Sequence[Any]
    learned: Callable[[Any], None] = lambda priorities: None
    lost_if_dropped: int = 0
    """How many of its transitions exist nowhere else."""


class Feed(Protocol):
    """A `version` is that of the weights that the learner would begin the batch with."""

    def admits(self, actor: int, batches: int) -> bool:
        """Whether the actor may begin a rollout, while the learner has `batches` before it."""

    def prepare(self, actor: Member) -> Deliver:
        """Called before each of the actor's rollouts."""

    def has_batch(self, version: int) -> bool: ...

    def fetch_batch(self, version: int, then: Callable[[LearnerInput | None], None]) -> None:
        """`then` is called once, now or later: with None if the batch could not be had."""


class _Waiting(NamedTuple):
    payload: Any
    version: int
    steps: int


class RolloutFeed:
    """A batch is one rollout for each actor, from any of them, and none more than `lag` versions old."""

    def __init__(self, run: RunConfig, counters: Counters, tally: Tally) -> None:
        self._size, self._lag, self._counters, self._tally = run.actors, run.lag, counters, tally
        self._waiting: collections.deque[_Waiting] = collections.deque()

    def admits(self, actor: int, batches: int) -> bool:
        # More rollouts than this would go stale in the queue.
        return len(self._waiting) + batches * self._size < min(2, self._lag + 1) * self._size

    def prepare(self, actor: Member) -> Deliver:
        return lambda report, payload, version: self._waiting.append(_Waiting(payload, version, report.steps))

    def has_batch(self, version: int) -> bool:
        oldest = version - self._lag
        self._counters.stale_transitions += sum(old.steps for old in self._waiting if old.version < oldest)
        self._waiting = collections.deque(fresh for fresh in self._waiting if fresh.version >= oldest)
        return len(self._waiting) >= self._size

    def fetch_batch(self, version: int, then: Callable[[LearnerInput | None], None]) -> None:
        taken = [self._waiting.popleft() for _ in range(self._size)]
        add_to(self._tally, {"charts/policy_lag": (sum(version - one.version for one in taken), len(taken))})
        then(LearnerInput([one.payload for one in taken], lost_if_dropped=sum(one.steps for one in taken)))
