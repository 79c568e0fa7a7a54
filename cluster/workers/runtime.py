"""How a call reaches a worker. Inline and on Ray, this is all that differs."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from covey.cluster.planning.layout import FreeResources
from covey.cluster.planning.sizes import explaining_memory
from covey.common import references
from covey.common.errors import explaining_exits
from covey.common.garbage import collection_paused

EVERY_ROUND = frozenset({"act", "roll", "learn", "advance", "draw"})
"""The workers' frequent methods. Their arguments hold nothing of the user's, and payloads at any depth."""


class WorkerLost(Exception):
    """A worker died or missed its deadline, or something that it held is gone."""

    is_overdue = False


class Rearrange(WorkerLost):
    """Nothing is lost, but the workers have to be built again in another layout, as after a loss."""


class CannotSplit(Rearrange):
    """Says why an actor's envs have to stay in one process."""


class EnvsInterfere(CannotSplit):
    """Slices have affected each other, through something that no rollback undoes."""


class StaleCall(Exception):
    """A call from before a recovery."""


@dataclass(frozen=True)
class Reply:
    value: Any
    seconds: float
    log: list[tuple[int, str]] = field(default_factory=list)
    """What the worker logged or printed meanwhile, with the level of each."""


class Call(Protocol):
    """The caller must read the result of every call. Payloads go to other workers as arguments."""

    @property
    def payloads(self) -> Sequence[Any]: ...

    def result(self, timeout: float) -> Reply:
        """Raises `WorkerLost`, or the worker's own exception."""


class Handle(Protocol):
    def call(self, recovery: int, method: str, *args: Any, payloads: int = 0) -> Call:
        """With `payloads`, the method returns a tuple: the reply's value, then that many payloads."""


@dataclass(frozen=True)
class Guest:
    """The handle of a worker that lives in another's process."""

    host: Handle
    slot: str

    def call(self, recovery: int, method: str, *args: Any, payloads: int = 0) -> Call:
        return self.host.call(recovery, f"{self.slot}:{method}", *args, payloads=payloads)


class Placement:
    """The resources that a run holds. These defaults are for resources that never change, as inline.

    A `core_share` is how much of its CPUs a process needs. It is below 1 if its envs mostly wait.
    """

    cores = math.inf
    """How many all the workers share, if they have no others."""

    @property
    def learners(self) -> int:
        """For how many learner processes there is room."""
        return 1

    def is_placed(self, processes: int, core_share: float) -> bool:
        """If not, every worker has to end before `place`."""
        return True

    def place(self, processes: int, core_share: float, stop_reason: Callable[[], str | None]) -> int:
        """Returns for how many processes there is room. Raises `WorkerLost` if it waits in vain."""
        return processes

    def free_resources(self) -> FreeResources | None:
        """None if the run has to keep to what it has."""
        return None

    def has_lost_node(self) -> bool:
        return False

    def reason_to_move(self, nodes: Collection[str]) -> str | None:
        """`nodes` has the beginnings of the ids of the workers' nodes."""
        return None

    def close(self) -> None:
        """Give the resources back."""


class Runtime(Protocol):
    @property
    def placement(self) -> Placement: ...

    def spawn(self, name: str, role: str) -> Handle: ...

    def kill(self, handle: Any) -> None: ...

    def put(self, value: Any) -> Any:
        """A payload that the driver owns."""

    def fetch(self, payload: Any, timeout: float) -> Any: ...

    def ready(self, calls: Sequence[Any], timeout: float) -> list[int]:
        """The indices of some calls that have finished or failed. It waits up to `timeout` for one."""

    def close(self) -> None: ...


class Host:
    """Holds a process's workers. A recovery builds them anew, and calls from before it are then refused.

    A process may host several actors, or shards too. A method such as "2:act" is for the one in slot 2.
    """

    def __init__(self) -> None:
        self._workers: dict[str, Any] = {}
        self._recovery = -1

    def call(self, recovery: int, method: str, payloads: int, *args: Any) -> tuple[Any, ...]:
        with explaining_exits(), explaining_memory():
            return self._call(recovery, method, payloads, *args)

    def _call(self, recovery: int, method: str, payloads: int, *args: Any) -> tuple[Any, ...]:
        started, (slot, _, method) = time.perf_counter(), method.rpartition(":")
        if method == "reset":
            self._reset(recovery)
            result: Any = {"pid": os.getpid(), "node": socket.gethostname()}
        elif recovery != self._recovery:
            raise StaleCall(f"A call of recovery {recovery} reached a worker of recovery {self._recovery}.")
        elif method == "ping":
            result = None
        elif method == "run":
            result = args[0](*args[1:])
        elif method in ("build", "import"):
            with collection_paused():
                role, result = references.load(args[0]), None
            if method == "build":
                self._workers[slot] = role(*args[1:])
        else:
            result = getattr(self._workers.get(slot), method)(*args)
        value, *rest = result if payloads else (result,)
        return Reply(value, time.perf_counter() - started), *rest

    def _reset(self, recovery: int) -> None:
        workers, self._workers, self._recovery = self._workers, {}, recovery
        for worker in workers.values():
            if hasattr(worker, "close"):
                worker.close()


@dataclass(frozen=True)
class _Done:
    reply: Reply
    payloads: Sequence[Any]

    def result(self, timeout: float) -> Reply:
        return self.reply


class LocalHandle:
    """Its calls run at once, in this process."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()  # The checkpoint thread calls shards too, and so may their host.

    def call(self, recovery: int, method: str, *args: Any, payloads: int = 0) -> _Done:
        with self._lock:
            reply, *rest = self._host.call(recovery, method, payloads, *args)
        return _Done(reply, rest)


class InlineRuntime:
    """A call runs at once, in this process, and a payload is the value itself."""

    placement = Placement()

    def spawn(self, name: str, role: str) -> Handle:
        return LocalHandle(Host())

    def kill(self, handle: Handle) -> None:
        handle.call(-1, "reset")

    def put(self, value: Any) -> Any:
        return value

    def fetch(self, payload: Any, timeout: float) -> Any:
        return payload

    def ready(self, calls: Sequence[Call], timeout: float) -> list[int]:
        return list(range(len(calls)))

    def close(self) -> None:
        """Nothing outlives the workers."""
