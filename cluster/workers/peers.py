"""The link between a run's learner processes, over `torch.distributed`."""

import os
import socket
import threading
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from covey.cluster.workers.runtime import WorkerLost

MEETING_SECONDS = 0.05
CHECK_EVERY = timedelta(seconds=2)
_ABANDONED: list[Any] = []
"""Groups with a call under way, which their destructor would wait for."""


class _RelayedStore(distributed.Store):  # type: ignore[name-defined, misc]
    """The driver carries its entries between the processes, so no store listens on a port."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self.entries: dict[str, bytes] = {}
        self._changed, self._timeout = threading.Condition(), timeout

    def set(self, key: str, value: Any) -> None:
        with self._changed:
            self.entries = self.entries | {key: bytes(value)}
            self._changed.notify_all()

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self.check(keys), self._timeout):
                raise TimeoutError("another learner did not join")

    def check(self, keys: list[str]) -> bool:
        return self.entries.keys() >= {*keys}

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.entries[key]


class GlooPeers:
    """It gathers, and leaves the sum to its caller, since an all-reduce would pick its own order."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        import ray

        self.rank, self.size, self._store = rank, size, _RelayedStore(timeout)
        self._store.set(f"node of {rank}", ray.get_runtime_context().get_node_id().encode())
        # Gloo would go by the host's name, and a private Ray has to stay on loopback.
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_of(address))
        self._group: Any = None
        self._joining: futures.Future[Any] | None = futures.ThreadPoolExecutor(
            1, initializer=_never_preempt
        ).submit(distributed.ProcessGroupGloo, self._store, rank, size, timedelta(seconds=timeout))

    def meet(self, entries: dict[str, bytes]) -> tuple[dict[str, bytes], bool]:
        """Take what the others have said. Returns all that is known here, and whether the link is up."""
        for key, value in entries.items():
            self._store.set(key, value)
        if self._joining and futures.wait([self._joining], MEETING_SECONDS).done:
            try:
                self._group, self._joining = self._joining.result(), None
            except (RuntimeError, TimeoutError) as error:
                raise WorkerLost(f"the learners could not reach each other ({error})") from error
        return self._store.entries, self._joining is None

    def gather(self, own: Tensor) -> list[Tensor]:
        if self._group is None:
            raise WorkerLost("another learner was lost")
        sent = own.cpu()
        gathered = [torch.empty_like(sent) for _ in range(self.size)]
        try:
            self._await(self._group.allgather([gathered], [sent]))
        except RuntimeError:
            self.close()
        if self._group is None:
            raise WorkerLost("another learner was lost")
        return [one.to(own.device) for one in gathered]

    def _await(self, work: Any) -> None:
        """A node that is cut off closes no connection, so Gloo alone would wait out its whole timeout."""
        while True:  # Ends by that timeout.
            with suppress(RuntimeError):  # The last wait raises any error but this one's timeout again.
                work.wait(CHECK_EVERY)
            if work.is_completed():
                work.wait()
                return
            if self._has_lost_node():
                _ABANDONED.append(self._group)
                raise RuntimeError("a learner's node was lost")

    def _has_lost_node(self) -> bool:
        import ray

        try:
            dead = {node["NodeID"].encode() for node in ray.nodes() if not node["Alive"]}  # type: ignore[no-untyped-call]
        except ray.exceptions.RpcError:  # This node is the one that is cut off, and may yet come back.
            return False
        return any(self._store.get(f"node of {rank}") in dead for rank in range(self.size))

    def close(self) -> None:
        """The others then stop waiting for this one."""
        self._group = None


def _never_preempt() -> None:
    """Gloo's threads inherit this. Its loop would preempt a thread that holds a lock, and spin on that."""
    with suppress(AttributeError, OSError):  # It only saves time, and only Linux has it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _interface_of(address: str) -> str:
    own = {info[4][0] for info in socket.getaddrinfo(address, None)}
    named = (name for name, found in psutil.net_if_addrs().items() if own & {one.address for one in found})
    return next(named, socket.if_indextoname(1))  # That is loopback, which takes any 127.x.
