"""A run's workers, as the driver sees them."""

import collections
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers.runtime import Call, Handle, Runtime, WorkerLost
from covey.common.errors import TrainingError

log = logging.getLogger("covey")

START_TIMEOUT = 300.0
SURVIVOR_TIMEOUT = 10.0
"""A worker that is still busy after this long is replaced too, which is always safe."""


@dataclass(eq=False)
class Member:
    role: str
    index: int
    handle: Handle
    identity: dict[str, Any] = field(default_factory=dict)
    setup_orders: list["Order"] = field(default_factory=list)
    """Calls that prepare the worker, which nobody waits for. They are read before its next call."""
    losses_in_a_row: int = 0
    """How many workers in this place were lost without finishing a call."""

    @property
    def name(self) -> str:
        return name_of(self.role, self.index)


def name_of(role: str, index: int) -> str:
    return f"{role} {index}" if role in ("actor", "shard") else f"the {role}"


@dataclass(frozen=True, eq=False)
class Order:
    """A call that has been made. Its receipt has to be read, with `Fleet.read`."""

    member: Member
    call: Call
    method: str
    deadline: float
    """By `time.monotonic`. It applies when several orders are waited for at once."""

    @property
    def payloads(self) -> Sequence[Any]:
        return self.call.payloads


class Fleet:
    def __init__(self, runtime: Runtime, run: RunConfig) -> None:
        self.runtime, self.timeout = runtime, run.round_timeout
        self._max_recoveries = run.max_recoveries
        self.recovery = -1
        self.replacements = 0
        """Workers replaced without a rollback, which the driver has yet to count as recoveries."""
        self.evaluations_lost = 0
        """How many evaluations in a row have lost their evaluator. A rollback does not reset it."""
        self.busy: collections.Counter[str] = collections.Counter()
        """Seconds of work by role, summed over its workers."""
        counts = {
            "learner": 1,
            "actor": run.actors,
            "shard": run.shards or 0,
            "evaluator": int(bool(run.eval_every)),
        }
        self.members = [
            Member(role, index, runtime.spawn(name_of(role, index), role))
            for role, count in counts.items()
            for index in range(count)
        ]
        self.learner = self.members[0]
        self.actors, self.shards = self.having("actor"), self.having("shard")

    def having(self, role: str) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def order(self, member: Member, method: str, *args: Any, payloads: int = 0) -> Order:
        call = member.handle.call(self.recovery, method, *args, payloads=payloads)
        in_queue = 1 if member.role == "actor" else 2  # The others are given their next call early.
        is_starting = not member.identity or any(earlier.method == "build" for earlier in member.setup_orders)
        patience = in_queue * self.timeout + (START_TIMEOUT if is_starting else 0)
        return Order(member, call, method, time.monotonic() + patience)

    def read(self, order: Order, timeout: float | None = None) -> Any:
        receipt = order.call.receipt(timeout or self.timeout)
        self.busy[order.member.role] += receipt.seconds  # type: ignore[assignment]
        for level, line in receipt.log:
            log.log(level, "[%s] %s", order.member.name, line)
        if order.method == "reset":
            order.member.identity = receipt.value
        return receipt.value

    def ended(self, orders: Sequence[Order], wait: bool) -> list[Order]:
        """The orders that have finished or are overdue, for `read_ended`. With `wait`, at least one."""
        while True:  # Ends by the first deadline.
            timeout = max(0.0, min(order.deadline for order in orders) - time.monotonic()) if wait else 0.0
            ready, now = set(self.runtime.ready([order.call for order in orders], timeout)), time.monotonic()
            ended = [order for place, order in enumerate(orders) if place in ready or order.deadline <= now]
            if ended or not wait:
                return ended

    def read_ended(self, order: Order) -> Any:
        member = order.member
        if order.deadline <= time.monotonic() and not self.runtime.ready([order.call], 0):
            lost = WorkerLost(f"{member.name} did not answer within {self.timeout:g} s")
            lost.is_overdue = True
            raise lost
        self.read_setup(member)
        value = self.read(order)
        if order.method != "ping":
            member.losses_in_a_row = 0
        return value

    def read_setup(self, member: Member) -> None:
        self.read_all(member.setup_orders, self.timeout + START_TIMEOUT)
        member.setup_orders.clear()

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
        successor.setup_orders.append(self.order(successor, "reset"))
        for group in (self.members, self.actors, self.shards):
            group[:] = [successor if other is member else other for other in group]
        self.replacements += 1
        return successor

    def read_all(self, orders: Iterable[Order], timeout: float | None = None) -> list[Any]:
        return [self.read(order, timeout) for order in list(orders)]

    def fetch(self, payload: Any) -> Any:
        return self.runtime.fetch(payload, self.timeout)

    def reset(self) -> None:
        """Leave every member alive and empty, and refuse all earlier calls from now on."""
        self.recovery += 1
        orders = [self.order(member, "reset") for member in self.members]
        deadline = time.monotonic() + SURVIVOR_TIMEOUT
        starting = []
        for order in orders:
            member = order.member
            member.setup_orders.clear()
            try:
                patience = max(0.1, deadline - time.monotonic()) if member.identity else START_TIMEOUT
                self.read(order, patience)
            except WorkerLost:
                log.info("Replacing %s.", member.name)
                self.runtime.kill(member.handle)
                member.handle, member.identity = self.runtime.spawn(member.name, member.role), {}
                starting.append(self.order(member, "reset"))
        self.read_all(starting, START_TIMEOUT)

    def dismiss(self, politely: bool) -> None:
        """End the workers. `politely` lets them close their envs first."""
        try:
            if politely:
                self.recovery += 1
                self.read_all(
                    [self.order(member, "reset") for member in self.actors if member.identity],
                    SURVIVOR_TIMEOUT,
                )
        except WorkerLost as lost:
            log.warning("Not every env was closed: %s.", lost)
        finally:
            for member in self.members:
                self.runtime.kill(member.handle)
