"""One writer per run: an OS lock on a local disk, and an expiring lease in an object store."""

import errno
import json
import logging
import os
import secrets
import socket
import threading
import time
import weakref
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import psutil

from covey.cluster.rundir.storage import LocalStorage, Storage
from covey.common.errors import ConfigError

try:
    import fcntl

    _HAS_FLOCK = True
except ImportError:
    _HAS_FLOCK = False

log = logging.getLogger("covey")

LOCK = "lock"
LEASE_SECONDS = 30.0


class Lock(Protocol):
    @property
    def is_lost(self) -> bool:
        """Whether the run's folder or lock has been deleted, replaced or taken over. Cheap to ask."""

    def release(self) -> None: ...


def acquire(storage: Storage) -> Lock:
    path = _file_to_lock(storage)
    return _FileLock(storage, path) if path else _Lease(storage)


def is_held(storage: Storage) -> bool:
    path = _file_to_lock(storage)
    if path is None:
        return _is_live(_read_lease(storage))
    try:
        file = path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return False
    with file:
        if not _try_lock(file, fcntl.LOCK_SH):
            return True
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has just forked.
        return False


def _file_to_lock(storage: Storage) -> Path | None:
    """None where a lease is used instead: in an object store, and on a system without `flock`."""
    return storage.root / LOCK if _HAS_FLOCK and isinstance(storage, LocalStorage) else None


def _in_use(storage: Storage) -> ConfigError:
    return ConfigError(
        f"Another process is writing to {storage.location}. Stop it first; `covey status` names it."
    )


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _FileLock:
    """`flock` belongs to an open file, so it holds against other threads and outlasts their `close`."""

    def __init__(self, storage: Storage, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, path.open("ab", buffering=0)
        self._identity = os.fstat(self._file.fileno())
        _locked_files.add(self._file)
        deadline = time.monotonic() + 1  # `covey status` holds it for a moment.
        while not _try_lock(self._file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                self._file.close()
                raise _in_use(storage)
            time.sleep(0.05)

    @property
    def is_lost(self) -> bool:
        # The open file keeps its inode in use, so no new file at this path can have the same one.
        try:
            return self._file.closed or not os.path.samestat(self._identity, self._path.stat())
        except OSError as error:  # Other errors may pass, and a write reports them itself.
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def release(self) -> None:
        if not self._file.closed:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # Closing is not enough if native code has forked.
            self._file.close()


_locked_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _close_inherited_files() -> None:
    """In a forked child, which would otherwise keep the lock after its parent has died."""
    for file in _locked_files:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_files)


def _read_lease(storage: Storage) -> dict[str, Any] | None:
    try:
        lease: dict[str, Any] | None = json.loads(storage.read(LOCK) or "null")  # A file lock's is empty.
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
        return lease is not None and lease["token"] == self._token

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
