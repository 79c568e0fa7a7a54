"""The observer that feeds a tracker.

The tracker's library runs in a process of its own, `relay.py`. There it cannot draw from the run's global
generators, take the interpreter from training or meet the user's own tracked run, and a call that hangs can
be ended.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import IO, Any

from covey.cluster.observers.events import Observer, Report, Result, RunInfo
from covey.cluster.observers.trackers import relay
from covey.cluster.rundir.reading import is_fit
from covey.cluster.rundir.storage import Storage, lasting_name, read_json
from covey.common.errors import require_extra
from covey.common.interrupts import sheltering
from covey.common.locations import split_query

log = logging.getLogger("covey")


def require_trackers(names: Iterable[str]) -> None:
    for name in names:
        require_extra(f"track = '{name}'", name, name)


@dataclass(frozen=True)
class Progress:
    identity: dict[str, Any]
    """What finds the tracked run again."""
    sent_until: float
    """The wall time of the last report that the tracker has."""


class Tracker(Observer):
    def __init__(self, name: str, storage: Storage, earlier: Sequence[Report]) -> None:
        """`earlier` is what the run has reported before. The relay sends what the tracker lacks of that."""
        self._name, self._storage, self._earlier = name, storage, earlier
        self._file = f"{name}.json"
        saved = read_json(storage, self._file, Progress, "a new tracked run begins")
        self._saved = self._progress = saved or Progress({}, relay.NOTHING_SENT)
        self._saving = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._problem: str | None = None
        self._ending = ""

    @property
    def is_behind(self) -> bool:
        """Whether the tracker lacks any of the earlier reports."""
        return any((report.wall_time or 0.0) > self._progress.sent_until for report in self._earlier)

    def on_start(self, run: RunInfo) -> None:
        self._run = run

    def on_rewind(self, steps: int) -> None:
        """Tracking starts here and not in `on_start`, so that a refused run leaves nothing in the tracker."""
        if not self._process:
            self._start([report for report in self._earlier if report.steps <= steps])

    def on_report(self, report: Report) -> None:
        self._send(_row(report))

    def on_checkpoint(self, steps: int) -> None:
        self._save()

    def on_finish(self, result: Result) -> None:
        if not self._process and result.state == "finished":  # A resume with nothing left to train.
            self._start(self._earlier)
        self.end(result.state)

    def end(self, state: str) -> None:
        if not self._process:
            return
        self._send({"state": state})
        with suppress(BrokenPipeError):
            self._input.close()
        try:
            self._process.wait(relay.CLOSE_SECONDS + 1)
        except subprocess.TimeoutExpired:  # It is too stuck to keep its own deadline.
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(1)
        self._listener.join(1)
        self._save()
        if self._ending != "closed":
            self._warn_of_the_rest()

    def _warn_of_the_rest(self) -> None:
        why = self._problem or f"it was not done {relay.CLOSE_SECONDS} s after the run"
        if self._ending == "closing" and self._name == "wandb":  # Its own process has taken every row.
            advice = "`wandb sync` uploads the rest"
        elif is_fit(self._run.config):
            advice = "A fit cannot send it later"
        else:
            advice = "A resume sends the rest, even once the run has finished"
        log.warning("%s lacks some of this run: %s. %s.", self._name, why.rstrip("."), advice)

    @sheltering()  # A scheduler's signal must not end the relay before it has the last reports.
    def _start(self, earlier: Sequence[Report]) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", relay.__name__, self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # A terminal's Ctrl-C must not reach it.
        )
        assert process.stdin and process.stdout
        self._input = process.stdin
        self._listener = threading.Thread(target=self._listen, args=[process.stdout], daemon=True)
        self._listener.start()
        title = _in_utf8(os.path.basename(split_query(lasting_name(self._run.dir))[0].rstrip("/")))
        opening = {"title": title, "config": dict(self._run.config), "earlier": list(map(_row, earlier))}
        self._send(opening | asdict(self._progress))

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # `_listen` has said that the relay is gone.
            print(json.dumps(message, default=str), file=self._input, flush=True)

    def _listen(self, output: IO[str]) -> None:
        with output:
            for line in output:
                noise, marker, message = line.partition(relay.MARKER)
                if noise.strip():
                    log.debug("%s: %s", self._name, noise.rstrip())
                if marker:
                    self._hear(**json.loads(message))
        if not self._input.closed:
            self._hear(problem="its process has ended", is_final=True)

    def _hear(
        self,
        progress: dict[str, Any] | None = None,
        link: str = "",
        problem: str | None = None,
        is_final: bool = False,
        ending: str = "",
    ) -> None:
        if problem and (is_final or not self._problem) and not self._input.closed:
            plan = "" if is_final else ", and it is tried again"
            log.warning("Cannot log to %s: %s. Training goes on%s.", self._name, problem.rstrip("."), plan)
        self._problem, self._ending = problem, ending or self._ending
        self._progress = Progress(**progress) if progress else self._progress
        if link:
            log.info("Tracking in %s: %s", self._name, link)
            self._save()  # At once, or a crash would leave a resume to begin a second tracked run.

    def _save(self) -> None:
        with self._saving:
            if (progress := self._progress) != self._saved:
                try:
                    self._storage.write(self._file, json.dumps(asdict(progress), indent=1).encode())
                    self._saved = progress
                except OSError as error:
                    log.warning("Cannot write %s, and training goes on: %s", self._file, error)


def _in_utf8(text: str) -> str:
    """Escapes what is not UTF-8, as in a file's name. A tracker would refuse it, and every later report."""
    return text.encode(errors="backslashreplace").decode()


def _row(report: Report) -> dict[str, Any]:
    metrics = {
        _in_utf8(tag): _in_utf8(value) if isinstance(value, str) else float(value)
        for tag, value in report.metrics.items()
    }
    return {"steps": int(report.steps), "wall_time": report.wall_time or 0.0, "metrics": metrics}
