"""Where a run's log goes: `experiment.log`, and the console."""

import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from covey.cluster.rundir.journal import Journal
from covey.cluster.rundir.storage import LocalStorage, Storage

log = logging.getLogger("covey")

MAX_UNWRITTEN = 2**20


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time, since the live display swaps it to keep its lines at the bottom.
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except OSError:  # The terminal has gone, which is no reason to lose the run.
            self.setLevel(logging.CRITICAL + 1)


class _File(logging.Handler):
    """Writes on a thread of its own, since an upload can be slow."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._journal = journal
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="covey-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.put(f"{self.format(record)}\n")

    def _write(self) -> None:
        journal, is_closed = self._journal, False
        while not is_closed:
            with suppress(queue.Empty):  # What an object store has yet to get is then flushed.
                is_closed = (line := self._lines.get(timeout=Journal.UPLOAD_EVERY)) is None
                if line and journal.unwritten < MAX_UNWRITTEN:
                    journal.write(line.encode(errors="replace"))
            journal.flush(now=is_closed)

    def close(self) -> None:
        if self._thread.is_alive():
            self._lines.put(None)
            self._thread.join(Journal.UPLOAD_EVERY)
        super().close()


@contextmanager
def logging_to(storage: Storage, log_file: str, progress: bool) -> Iterator[None]:
    handlers: list[logging.Handler] = [_Console(logging.INFO if progress else logging.WARNING)]
    if log_file.lower() not in ("off", "false", ""):
        path = Path(log_file)
        folder = LocalStorage(path.parent) if "/" in log_file else storage
        complaint = "Cannot write the log %s, and training goes on: %s"
        handlers.append(_File(Journal(folder, path.name, complaint)))
    level, propagate = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield
    finally:
        for handler in reversed(handlers):
            handler.close()
            log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
