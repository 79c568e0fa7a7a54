"""One writer per run: an OS lock on a local disk, and an expiring lease in an object store."""

import fcntl
import json
import logging
import os
import secrets
import socket
import threading
import time
from typing import Any, Protocol

import psutil

from covey.cluster.rundir.storage import LocalStorage, Storage
from covey.common.errors import ConfigError

log = logging.getLogger("covey")

LOCK = "lock"
LEASE_SECONDS = 30.0


class Lock(Protocol):
    @property
    def is_lost(self) -> bool:
        """Whether another process has taken the run over."""

    def release(self) -> None: ...


def acquire(storage: Storage) -> Lock:
    return _FileLock(storage) if isinstance(storage, LocalStorage) else _Lease(storage)


def is_held(storage: Storage) -> bool:
    if not isinstance(storage, LocalStorage):
        return _is_live(_read_lease(storage))
    if not storage.exists(LOCK):
        return False
    with (storage.root / LOCK).open("rb") as file:
        return not _try_lock(file, fcntl.LOCK_SH)


def _in_use(storage: Storage) -> ConfigError:
    return ConfigError(
        f"Another process is writing to {storage.location}. Stop it first; `covey status` names it."
    )


def _try_lock(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _FileLock:
    is_lost = False

    def __init__(self, storage: LocalStorage) -> None:
        storage.root.mkdir(parents=True, exist_ok=True)
        self._file = (storage.root / LOCK).open("ab")
        deadline = time.monotonic() + 1  # `covey status` holds it for a moment.
        while not _try_lock(self._file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                self._file.close()
                raise _in_use(storage)
            time.sleep(0.05)

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)  # Closing is not enough if an env has forked.
        self._file.close()


def _read_lease(storage: Storage) -> dict[str, Any] | None:
    try:
        lease: dict[str, Any] = json.loads(storage.read(LOCK))
    except FileNotFoundError:
        return None
    return lease


def _is_live(lease: dict[str, Any] | None) -> bool:
    if lease is None or lease["expires"] < time.time():
        return False
    return bool(lease["host"] != socket.gethostname() or psutil.pid_exists(lease["pid"]))


class _Lease:
    """Best effort: stores offer no atomic claim through pyarrow, and clocks differ."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._token = storage, secrets.token_hex(8)
        self.is_lost = False
        self._wait_out(_read_lease(storage))
        self._renew()
        if not self._is_ours():
            raise _in_use(storage)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="covey-lease", daemon=True)
        self._thread.start()

    def _wait_out(self, lease: dict[str, Any] | None) -> None:
        """A crashed writer's lease runs out. A live one's is renewed."""
        deadline = time.monotonic() + LEASE_SECONDS
        while _is_live(lease) and time.monotonic() < deadline:
            time.sleep(1)
            if (newer := _read_lease(self._storage)) is None:
                return
            if newer != lease:
                raise _in_use(self._storage)

    def _is_ours(self) -> bool:
        lease = _read_lease(self._storage)
        return lease is None or lease["token"] == self._token

    def _renew(self) -> None:
        owner = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid()}
        self._storage.write(LOCK, json.dumps({**owner, "expires": time.time() + LEASE_SECONDS}).encode())

    def _keep(self) -> None:
        while not self.is_lost and not self._released.wait(LEASE_SECONDS / 6):
            try:
                self.is_lost = not self._is_ours()
                if not self.is_lost:
                    self._renew()
            except OSError as error:
                log.warning("Could not renew the lease on %s: %s", self._storage.location, error)

    def release(self) -> None:
        self._released.set()
        self._thread.join(LEASE_SECONDS)
        try:
            if not self.is_lost:
                self._storage.delete(LOCK)
        except OSError as error:
            log.warning(
                "Could not give up the lease on %s, which will run out: %s", self._storage.location, error
            )
