"""Appending to the log, the metrics and TensorBoard's events, whatever the storage."""

import logging
import time

from covey.cluster.rundir.storage import LocalStorage, NotOurs, Storage

log = logging.getLogger("covey")

_WILL_RETRY = "Could not write %s, and will try again: %s"


class Journal:
    """A file that grows by whole records. What cannot be written now is kept for the next flush.

    Objects cannot be appended to, so there the whole file is uploaded again, at most every few seconds.
    """

    UPLOAD_EVERY = 15.0

    def __init__(self, storage: Storage, name: str, complaint: str = _WILL_RETRY) -> None:
        """`complaint` is logged with the name and the error, once for a spell of failures."""
        self._storage, self._name, self._complaint = storage, name, complaint
        is_remote = not isinstance(storage, LocalStorage)
        self._uploaded = storage.read(name) if is_remote and storage.exists(name) else b""
        self._unwritten = bytearray()
        self._uploaded_at = -self.UPLOAD_EVERY
        self._is_failing = False

    def write(self, record: bytes) -> None:
        self._unwritten += record

    @property
    def unwritten(self) -> int:
        return len(self._unwritten)

    def flush(self, now: bool = False) -> None:
        is_waiting = not now and time.monotonic() - self._uploaded_at < self.UPLOAD_EVERY
        if is_waiting or not self._unwritten:
            return
        try:
            self._write_out()
        except NotOurs:  # The run reports that itself.
            self._unwritten.clear()
        except OSError as error:
            if not self._is_failing:
                log.warning(self._complaint, self._name, error)
            self._is_failing = True
        else:
            self._unwritten.clear()
            self._is_failing = False

    def _write_out(self) -> None:
        if isinstance(self._storage, LocalStorage):
            self._storage.guard.check()
            path = self._storage.root / self._name
            if "/" in self._name:
                path.parent.mkdir(exist_ok=True)
            with path.open("ab", buffering=0) as file:
                size = file.tell()
                if file.write(self._unwritten) != len(self._unwritten):
                    file.truncate(size)
                    raise OSError("the disk is full")
        else:
            self._uploaded_at = time.monotonic()
            self._storage.write(self._name, self._uploaded + self._unwritten)
            self._uploaded += self._unwritten
