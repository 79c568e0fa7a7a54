"""Noticing that Ray has died on the driver's node, before Ray's native code ends the driver for it."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import ray

from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import TrainingError

POLL_SECONDS = 0.1
CONNECT_SECONDS = 2.0


class NodeHealth:
    """Watches this node's raylet, and the GCS server if the driver started it."""

    def __init__(self, advice: str, stop_reason: Callable[[], str | None]) -> None:
        """`advice` ends the error's message."""
        self._advice, self._stop_reason, self._polled = advice, stop_reason, 0.0
        self._processes = _vital_processes()

    def __getstate__(self) -> dict[str, Any]:
        """A copy that reaches a worker, inside a handle, watches nothing."""
        return vars(self) | {"_processes": {}, "_stop_reason": None}

    def dead_process(self) -> str | None:
        return next((name for name, process in self._processes.items() if not _is_alive(process)), None)

    def is_gone(self) -> bool:
        """Whether to skip clearing up, which would wait a minute for the head and then end the driver."""
        return bool(self.dead_process() or (self._stop_reason() and _head_refuses()))

    def check(self) -> None:
        if name := self.dead_process():
            if self._stop_reason():  # The same signal has most likely ended a Ray that is not covey's own.
                raise WorkerLost(f"Ray's {name} process has ended") from None
            raise TrainingError(
                f"Ray's {name} process on this machine has died, so the run cannot go on. It may have been "
                f"killed for lack of memory. Checkpoints are safe. {self._advice}"
            ) from None

    def poll(self) -> None:
        """Like `check`, and cheap enough to come before every call of Ray."""
        if time.monotonic() - self._polled > POLL_SECONDS:
            self.check()
            self._polled = time.monotonic()


def _head_refuses() -> bool:
    host, _, port = str(ray.get_runtime_context().gcs_address).rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionError)
    return False


def _vital_processes() -> dict[str, psutil.Process]:
    node, found = ray.get_runtime_context().get_node_id(), {}
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):  # It has ended meanwhile, or is another user's.
            if process.info["name"] == "raylet" and any(node in word for word in process.cmdline()):
                found["raylet"] = process
    with suppress(psutil.Error):
        if "raylet" in found and found["raylet"].parent() == psutil.Process():
            for child in psutil.Process().children():
                if _is_alive(child) and child.name() == "gcs_server":
                    found["gcs_server"] = child
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
