"""A trial as Ray Tune sees it: a process that trains one ordinary run, and reports between rounds."""

import logging
import os
import pickle
import queue
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from logging.handlers import QueueHandler
from typing import Any

from ray import tune

from covey.cluster.hosting.user_code import UserCode
from covey.cluster.observers.events import Report
from covey.cluster.run import running
from covey.cluster.rundir.storage import open_storage
from covey.cluster.schedules.evaluations import RETURN_TAG
from covey.cluster.studies.folder import Stops, is_sweep
from covey.cluster.studies.runs import below
from covey.common.errors import ConfigError, CoveyError
from covey.common.interrupts import keep_shelter_from_children
from covey.common.secrets import scrubbed
from covey.common.trust import opened_with

REPORT_EVERY = 1.0
"""Seconds."""


@dataclass(frozen=True)
class SweepContext:
    """What every trial's process gets from the sweep."""

    dir: str
    cwd: str | None
    code: UserCode
    trials: Mapping[int, tuple[str, bytes]]
    """Each trial's name, and its pickled settings and metrics, which need `code` to be installed first."""
    trust: bool
    secrets: Mapping[str, str]
    """The variables that env arguments come from, which other nodes lack."""


class TrialProcess(tune.Trainable):
    def setup(self, config: dict[str, Any], sweep: SweepContext) -> None:  # type: ignore[override]
        keep_shelter_from_children()
        self._progress = _train(sweep, config["trial"])
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = QueueHandler(self._warnings)
        handler.setLevel(logging.WARNING)
        logging.getLogger("covey").addHandler(handler)

    def step(self) -> dict[str, Any]:
        result, count = self._advance(), self._warnings.qsize()
        return result | {"warnings": [scrubbed(self._warnings.get().getMessage()) for _ in range(count)]}

    def _advance(self) -> dict[str, Any]:
        """An error is a result, so that Tune tries again only if the process is lost."""
        try:
            return next(self._progress)
        except Exception as error:
            kind = "" if isinstance(error, CoveyError) else f"{type(error).__name__}: "
            return {"done": True, "state": "failed", "reason": scrubbed(f"{kind}{error}")}

    def cleanup(self) -> None:
        self._progress.close()


def _train(sweep: SweepContext, number: int) -> Generator[dict[str, Any], None, None]:
    if home := os.environ.pop("COVEY_HOME", None):
        os.environ["HOME"] = home
    os.environ.update(sweep.secrets)
    if sweep.cwd and os.path.isdir(sweep.cwd):
        os.chdir(sweep.cwd)
    sweep.code.install()
    storage, (name, pickled) = open_storage(sweep.dir), sweep.trials[number]
    if not is_sweep(storage):
        raise ConfigError(
            f"Its node does not see {storage.location}. Give dir a URI, or a disk that all nodes share."
        )

    def stop_reason() -> str | None:
        stops = Stops.read(storage)
        return stops.early.get(name) or stops.all

    if reason := stop_reason():
        yield {"done": True, "state": "stopped", "reason": reason}
        return
    settings, metrics = pickle.loads(pickled)
    storage.guard.patience = 60
    scores: list[tuple[int, Any]] = []

    def note_score(report: Report) -> None:
        if RETURN_TAG in report.metrics:
            scores.append((report.steps, report.metrics[RETURN_TAG]))

    def new_scores() -> list[tuple[int, Any]]:
        return [scores.pop(0) for _ in range(len(scores))]  # The observer's thread may be appending.

    given, due = settings | {"dir": below(sweep.dir, name)}, 0.0
    with opened_with(sweep.trust, running(given, True, None, [note_score], metrics, None, None)) as run:
        for report in run:
            if scores or time.monotonic() >= due:
                yield {"steps": report.steps, "scores": new_scores()}
                due = time.monotonic() + REPORT_EVERY
                if reason := stop_reason():
                    run.stop(reason)
    result = run.result
    yield {
        "done": True,
        "state": result.state,
        "reason": result.reason,
        "steps": result.steps,
        "scores": new_scores(),
    }
