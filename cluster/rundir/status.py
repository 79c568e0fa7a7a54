"""Keeps `status.json` fresh, off the training path."""

import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from covey.cluster.rundir.reading import STATUS
from covey.cluster.rundir.storage import LocalStorage, NotOurs, Storage

log = logging.getLogger("covey")


class StatusFile:
    def __init__(self, storage: Storage, current: Callable[[], dict[str, Any]]) -> None:
        self._storage, self._current = storage, current
        self._written: dict[str, Any] | None = None
        self._is_failing = False
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self.write()
        threading.Thread(target=self._keep_fresh, name="covey-status", daemon=True).start()

    def _keep_fresh(self) -> None:
        while not self._closed.wait(0.5 if isinstance(self._storage, LocalStorage) else 5):
            self.write()

    def write(self) -> None:
        with self._lock:
            status = self._current()
            if status == self._written or self._closed.is_set():
                return
            try:
                self._storage.write(
                    STATUS, json.dumps(status, indent=1).encode(), durable=status["state"] != "running"
                )
            except NotOurs:  # The run reports that itself.
                return
            except OSError as error:
                if not self._is_failing:
                    log.warning("Could not write %s, and will try again: %s", STATUS, error)
                self._is_failing = True
            else:
                self._written, self._is_failing = status, False

    def close(self, last: dict[str, Any] | None = None) -> None:
        """`last` is written in place of the current status."""
        if last is not None:
            self._current = lambda: last
        self.write()
        self._closed.set()
