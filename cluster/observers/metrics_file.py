"""`metrics.jsonl`: every report as one line."""

import json
import logging
import math
import operator

from covey.cluster.observers.events import Observer, Report, Result
from covey.cluster.rundir.journal import Journal
from covey.cluster.rundir.storage import Storage

log = logging.getLogger("covey")

METRICS = "metrics.jsonl"


def read_reports(storage: Storage) -> list[Report]:
    # A power cut can leave the last line without its end.
    *lines, _ = (storage.read(METRICS) if storage.exists(METRICS) else b"").split(b"\n")
    reports = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            steps, wall_time = operator.index(row.pop("step")), row.pop("wall_time", None)
            report = Report(steps, row, wall_time=None if wall_time is None else float(wall_time))
            _line(report)  # Raises for a value that is neither a number nor a text.
            reports.append(report)
        except (ValueError, KeyError, TypeError, AttributeError):
            log.warning("Line %d of %s is damaged, and is left out.", number, METRICS)
    return reports


def _line(report: Report) -> bytes:
    finite = {
        tag: value for tag, value in report.metrics.items() if isinstance(value, str) or math.isfinite(value)
    }
    timed = {} if report.wall_time is None else {"wall_time": report.wall_time}
    return json.dumps({"step": report.steps, **timed, **finite}).encode() + b"\n"


class FileObserver(Observer):
    """Appends to a file in the run, which is written out in full at each checkpoint and at the end."""

    _journal: Journal

    def on_checkpoint(self, steps: int) -> None:
        self._journal.flush(now=True)

    def on_finish(self, result: Result) -> None:
        self._journal.flush(now=True)


class MetricsFile(FileObserver):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._journal = Journal(storage, METRICS)

    def on_rewind(self, steps: int) -> None:
        self._journal.flush(now=True)
        kept = (report for report in read_reports(self._storage) if report.steps <= steps)
        self._storage.write(METRICS, b"".join(map(_line, kept)))
        self._journal = Journal(self._storage, METRICS)

    def on_report(self, report: Report) -> None:
        self._journal.write(_line(report))
        self._journal.flush()
