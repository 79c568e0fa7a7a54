"""Noticing that Ray has died on the driver's node, before Ray's native code ends the driver for it."""

import atexit
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

import psutil
import ray

from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import TrainingError

POLL_SECONDS = 0.1
CONNECT_SECONDS = 2.0

T = TypeVar("T")


class NodeHealth:
    """Watches this node's raylet, and the GCS server if the driver started it."""

    def __init__(self, advice: str, stop_reason: Callable[[], str | None]) -> None:
        """`advice` ends the error's message."""
        self._advice, self._stop_reason, self._polled = advice, stop_reason, 0.0
        self._processes, self._head = _vital_processes(), str(ray.get_runtime_context().gcs_address)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that reaches a worker, inside a handle, watches nothing."""
        return vars(self) | {"_processes": {}, "_stop_reason": None}

    def dead_process(self) -> str | None:
        return next((name for name, process in self._processes.items() if not _is_alive(process)), None)

    def is_gone(self) -> bool:
        return bool(self.dead_process() or (self._stop_reason() and _refuses(self._head)))

    def ask_head(self, call: Callable[[], T], patience: float = 0.0) -> T | None:
        """Gives None once Ray has been gone for `patience` seconds.

        Ray would wait a minute for a dead head, deaf to signals, and then end the driver. The head may die
        during the call, so a thread makes it. With a living head, Ray's own deadline ends the wait.
        """
        if not patience and self.is_gone():
            return None
        answer = futures.Future[T]()

        def run() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # An executor's thread would hold up the exit.
        while not futures.wait([answer], POLL_SECONDS).done:
            if self.is_gone() and not futures.wait([answer], patience).done:
                return None
        return answer.result()

    def leave(self) -> None:
        if not self.ask_head(lambda: ray.shutdown() or True, CONNECT_SECONDS):
            atexit.unregister(ray.shutdown)  # It would wait for the call that was given up.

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


def _refuses(address: str) -> bool:
    host, _, port = address.rpartition(":")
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
