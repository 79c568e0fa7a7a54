"""A run's workers, as the driver sees them."""

import collections
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from covey.cluster.planning.layout import evaluators_for, shards_join_actor
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers.runtime import Call, Guest, Handle, Runtime, WorkerLost
from covey.common.errors import TrainingError

log = logging.getLogger("covey")

INTERRUPT_SECONDS = 1.0
SURVIVOR_TIMEOUT = 10.0
"""A worker that is still busy after this long is replaced too, which is always safe."""


@dataclass(eq=False)
class Member:
    role: str
    index: int
    handle: Handle
    identity: dict[str, Any] = field(default_factory=dict)
    setup_tasks: list["Task"] = field(default_factory=list)
    """Calls that prepare the worker, which nobody waits for. They are read before its next call."""
    losses_in_a_row: int = 0
    """How many workers in this place were lost without finishing a call."""
    host: "Member | None" = None
    """The member whose process it lives in, if it has none of its own."""

    @property
    def name(self) -> str:
        return name_of(self.role, self.index)


def name_of(role: str, index: int) -> str:
    return f"{role} {index}" if index or role in ("actor", "shard") else f"the {role}"


@dataclass(frozen=True, eq=False)
class Task:
    """A call that has been made. Its result has to be read, with `Fleet.result`."""

    member: Member
    call: Call
    method: str
    deadline: float
    """By `time.monotonic`. It applies when several tasks are waited for at once."""
    copies: tuple["Task", ...] = ()
    """The same call to the other learner processes. They are read with it."""

    @property
    def payloads(self) -> Sequence[Any]:
        return self.call.payloads


class Fleet:
    def __init__(self, runtime: Runtime, run: RunConfig, processes: int | None = None) -> None:
        """By default each actor has a process."""
        self.runtime, self.timeout = runtime, run.round_timeout
        self.start_timeout = run.start_timeout
        self._max_recoveries = run.max_recoveries
        self.recovery = -1
        self.replacements = 0
        """Workers replaced without a rollback, which the driver has yet to count as recoveries."""
        self.evaluations_lost = 0
        """How many evaluations in a row have lost their evaluator. A rollback does not reset it."""
        self.busy: collections.Counter[str] = collections.Counter()
        """Seconds of work by role, summed over its workers."""
        self.interrupt: Callable[[], None] = lambda: None
        """Is called now and then during a wait for a process that may have no room. It may raise."""
        self._run = run
        self.members: list[Member] = []
        self.actors: list[Member] = []
        """The processes that step envs. `Actors` knows which actors they host."""
        self.shards: list[Member] = []
        self.resize(run.actors if processes is None else processes)

    def resize(self, processes: int, evaluators: int = 0) -> None:
        """Start the workers that are missing, and end any that this many actor processes leave over.

        Of the evaluators, only so many start now.
        """
        present = {(member.role, member.index): member for member in self.members if not member.host}
        run, placement = self._run, self.runtime.placement
        are_guests = shards_join_actor(run, processes, placement.learners, placement.cores)
        shards = (run.shards or 0) if processes else 0
        counts = {
            "learner": placement.learners,
            "actor": processes,
            "shard": 0 if are_guests else shards,
            "evaluator": min(evaluators_for(run, processes), max(evaluators, len(self.having("evaluator")))),
        }
        places = [(role, index) for role, count in counts.items() for index in range(count)]
        self.members = [present.pop(place) if place in present else self._spawn(*place) for place in places]
        self.actors = self.having("actor")
        for index in range(shards if are_guests else 0):
            host = self.actors[0]
            self.members.append(Member("shard", index, Guest(host.handle, f"shard {index}"), host=host))
        self.shards = self.having("shard")
        self._end(list(present.values()), politely=True)

    def _spawn(self, role: str, index: int) -> Member:
        return Member(role, index, self.runtime.spawn(name_of(role, index), role))

    @property
    def evaluators(self) -> int:
        """How many share an evaluation, once they have started."""
        return evaluators_for(self._run, len(self.actors))

    def add_evaluators(self) -> list[Member]:
        """Empty processes for those that have yet to start. It notes which earlier ones have come up."""
        for member in self.having("evaluator"):
            if not member.identity and member.setup_tasks and self.ended(member.setup_tasks[:1], wait=False):
                with suppress(WorkerLost):  # Its first evaluation reads this again.
                    self.result(member.setup_tasks[0], INTERRUPT_SECONDS / 100)
        added = [
            self._spawn("evaluator", index) for index in range(len(self.having("evaluator")), self.evaluators)
        ]
        for member in added:
            member.setup_tasks.append(self.submit(member, "reset"))
        self.members += added
        return added

    @property
    def learner(self) -> Member:
        return self.members[0]

    @property
    def nodes(self) -> set[str]:
        """The beginnings of the ids of the workers' nodes."""
        return {member.identity["node"].rpartition("/")[2] for member in self.members if member.identity}

    def having(self, role: str) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def submit(self, member: Member, method: str, *args: Any, payloads: int = 0, slot: int = 0) -> Task:
        call = member.handle.call(
            self.recovery, f"{slot}:{method}" if slot else method, *args, payloads=payloads
        )
        in_queue = 1 if member.role == "actor" else 2  # The others are given their next call early.
        is_starting = not member.identity or any(earlier.method == "build" for earlier in member.setup_tasks)
        patience = in_queue * self.timeout + (self.start_timeout if is_starting else 0)
        return Task(member, call, method, time.monotonic() + patience)

    def to_learners(self, method: str, *args: Any, payloads: int = 0) -> Task:
        first, *others = (
            self.submit(one, method, *args, payloads=payloads) for one in self.having("learner")
        )
        return replace(first, copies=tuple(others))

    def result(self, task: Task, timeout: float | None = None) -> Any:
        try:
            value = self._read(task, timeout)
        except WorkerLost:
            for copy in task.copies:  # One that has raised an error looks lost to the others.
                with suppress(WorkerLost):
                    self._read(copy, SURVIVOR_TIMEOUT / len(task.copies))
            raise
        for copy in task.copies:
            self._read(copy, timeout)
        return value

    def _read(self, task: Task, timeout: float | None) -> Any:
        reply = task.call.result(timeout or self.timeout)
        self.busy[task.member.role] += reply.seconds  # type: ignore[assignment]
        for level, line in reply.log:
            log.log(level, "[%s] %s", task.member.name, line)
        if task.method == "reset":
            task.member.identity = reply.value
        return reply.value

    def ended(self, tasks: Sequence[Task], wait: bool) -> list[Task]:
        """The tasks that have finished or are overdue, for `result_of_ended`. With `wait`, at least one."""
        started = time.monotonic()
        while True:  # Ends by the first deadline.
            left = min(task.deadline for task in tasks) - time.monotonic() if wait else 0.0
            timeout = max(0.0, min(left, INTERRUPT_SECONDS))
            ready, now = set(self.runtime.ready([task.call for task in tasks], timeout)), time.monotonic()
            ended = [task for place, task in enumerate(tasks) if place in ready or task.deadline <= now]
            if ended or not wait:
                return ended
            if now - started > SURVIVOR_TIMEOUT and not any(task.member.identity for task in tasks):
                self.interrupt()

    def result_of_ended(self, task: Task) -> Any:
        member = task.member
        if task.deadline <= time.monotonic() and not self.runtime.ready([task.call], 0):
            lost = WorkerLost(f"{member.name} did not answer within {self.timeout:g} s")
            lost.is_overdue = True
            raise lost
        self.await_setup(member)
        value = self.result(task)
        if task.method != "ping":
            member.losses_in_a_row = 0
        return value

    def await_setup(self, member: Member) -> None:
        self.results(member.setup_tasks, self.timeout + self.start_timeout)
        member.setup_tasks.clear()

    def replace(self, member: Member, lost: WorkerLost) -> Member:
        """An empty process in a lost worker's place. The others go on."""
        if member.losses_in_a_row >= self._max_recoveries:
            raise TrainingError(
                f"Giving up after {member.losses_in_a_row} replacements of {member.name} that did no work: "
                f"{lost}. If it is only slow, raise round_timeout."
            ) from lost
        log.warning("Replacing %s, while the rest go on: %s.", member.name, lost)
        self.runtime.kill(member.handle)
        handle = self.runtime.spawn(member.name, member.role)
        successor = Member(member.role, member.index, handle, losses_in_a_row=member.losses_in_a_row + 1)
        successor.setup_tasks.append(self.submit(successor, "reset"))
        for group in (self.members, self.actors, self.shards):
            group[:] = [successor if other is member else other for other in group]
        self.replacements += 1
        return successor

    def results(self, tasks: Iterable[Task], timeout: float | None = None) -> list[Any]:
        return [self.result(task, timeout) for task in list(tasks)]

    def seconds_of(self, task: Task) -> float:
        """What a call that has been read took."""
        return task.call.result(self.timeout).seconds

    def await_starting(self, tasks: Iterable[Task]) -> list[Any]:
        """As `results`, for tasks that build workers. That can take minutes, so it may be interrupted."""
        values = []
        for task in list(tasks):
            self._await(task, self.start_timeout + (self.timeout if task.method == "begin" else 0))
            values.append(self.result(task))
        return values

    def _await(self, task: Task, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self.runtime.ready([task.call], INTERRUPT_SECONDS):
            if time.monotonic() > deadline:
                name = (task.member.host or task.member).name
                raise WorkerLost(f"{name} did not start within {timeout:g} s (start_timeout)")
            self.interrupt()

    def fetch(self, payload: Any) -> Any:
        return self.runtime.fetch(payload, self.timeout)

    def reset(self) -> None:
        """Leave every member alive and empty, and refuse all earlier calls from now on."""
        self.recovery += 1
        tasks = [self.submit(member, "reset") for member in self.members if not member.host]
        deadline = time.monotonic() + SURVIVOR_TIMEOUT
        starting = []
        for task in tasks:
            member = task.member
            member.setup_tasks.clear()
            if not member.identity:
                self._await(task, self.start_timeout)
            try:
                self.result(task, max(0.1, deadline - time.monotonic()))
            except WorkerLost:
                self.interrupt()
                log.info("Replacing %s.", member.name)
                self.runtime.kill(member.handle)
                member.handle, member.identity = self.runtime.spawn(member.name, member.role), {}
                starting.append(self.submit(member, "reset"))
        for task in starting:
            self._await(task, self.start_timeout)
            self.result(task)
        for guest in self.shards:
            if guest.host:
                guest.handle, guest.identity = Guest(guest.host.handle, guest.name), guest.host.identity

    def dismiss(self, politely: bool) -> None:
        """End the workers. `politely` lets them close their envs first."""
        self.recovery += 1
        self._end(self.members, politely)

    def vacate(self, politely: bool) -> None:
        """End the workers, for `resize` to start others."""
        self.dismiss(politely)
        self.members = []

    def _end(self, members: Sequence[Member], politely: bool) -> None:
        try:
            closing = [
                member for member in members if politely and member.role == "actor" and member.identity
            ]
            self.results([self.submit(member, "reset") for member in closing], SURVIVOR_TIMEOUT)
        except WorkerLost as lost:
            log.warning("Not every env was closed: %s.", lost)
        finally:
            for member in members:
                if not member.host:
                    self.runtime.kill(member.handle)
