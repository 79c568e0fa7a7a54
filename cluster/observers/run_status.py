"""`status.json`: where a run stands."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from covey.cluster.observers.events import Report, RunState
from covey.cluster.rundir.manifest import Manifest
from covey.cluster.rundir.reading import STATUS
from covey.cluster.rundir.storage import LocalStorage, NotOurs, Storage
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.standings import Candidate
from covey.cluster.workers.episodes import CUT_TAG, RETURN_TAG
from covey.cluster.workers.fleet import Fleet
from covey.common.secrets import scrubbed

log = logging.getLogger("covey")

_HEADLINES = {"charts/episodic_return": "train_return", "charts/SPS": "steps_per_second"}
_OF_EVALUATION = {RETURN_TAG: "eval_return", CUT_TAG: "eval_cut_return"}


class RunStatus:
    def __init__(self, saved: Manifest | None, earlier: Mapping[str, Any], reports: Sequence[Report]) -> None:
        """`earlier` and `reports` are what the run had written before this process took it up."""
        self.state: RunState = "running"
        self.reason = ""
        self.recoveries = max(earlier["recoveries"], saved.recoveries if saved else 0)
        self.has_begun = False
        """Whether training has begun. Until then, a mistake in the input leaves the directory as it was."""
        self.details: dict[str, Any] = {}
        """Further entries of the status."""
        self._fleet: Fleet | None = None
        self._headlines = {name: earlier[name] for name in _HEADLINES.values() if name in earlier}
        self._earlier_steps: int = earlier["steps"]
        self._evaluation = {name: value for name, value in earlier.items() if name.startswith("eval_")}
        self._best = {name: value for name, value in earlier.items() if name.startswith("best_")}
        # A crash can lose the status, which is not synced.
        self._spent: float = max(
            [earlier.get("wall_time", 0), *(report.wall_time or 0 for report in reports)]
        )
        self._opened_at, self._ended_at = time.monotonic(), math.inf
        self.fall_back_to(saved)

    def wall_time(self) -> float:
        """Seconds, summed over resumes. One that finds nothing to do adds none."""
        now = min(time.monotonic(), self._ended_at)
        return round(self._spent + (now - self._opened_at if self.has_begun else 0), 3)

    def fall_back_to(self, saved: Manifest | None) -> None:
        self.counters, self.updates = Counters.of(saved), saved.updates if saved else 0

    def follow(self, counters: Counters, updates: int, fleet: Fleet) -> None:
        if not self.has_begun and counters.steps < self._earlier_steps:  # The resume has gone back.
            self._headlines = {}
        self.counters, self.updates, self._fleet, self.has_begun = counters, updates, fleet, True

    def note(self, metrics: Mapping[str, Any]) -> None:
        self._headlines = self._headlines | {
            name: metrics[tag] for tag, name in _HEADLINES.items() if tag in metrics
        }

    def note_evaluation(self, last: Report | None) -> None:
        metrics = last.metrics if last else {}
        scores = {name: metrics[tag] for tag, name in _OF_EVALUATION.items() if tag in metrics}
        self._evaluation = scores | {"eval_steps": last.steps} if last else {}

    def note_best(self, best: Candidate | None) -> None:
        scores: dict[str, Any] = {"best_steps": best.steps} if best else {}
        if best and best.estimate is not None:
            scores["best_cut_return" if best.is_cut else "best_return"] = best.estimate
        self._best = scores

    def end(self, state: RunState, reason: str) -> None:
        """Only the first call counts."""
        if self.state == "running":
            self.reason, self.state, self._ended_at = scrubbed(reason), state, time.monotonic()

    def numbers(self) -> dict[str, Any]:
        counters = self.counters
        return {
            "state": self.state,
            "reason": self.reason,
            "steps": counters.steps,
            "updates": self.updates,
            "episodes": counters.episodes,
            "recoveries": self.recoveries,
            "env_errors": counters.env_errors,
            "exact": not counters.inexact,
            "wall_time": self.wall_time(),
            **{name: score for name, score in self._best.items() if name in ("best_return", "best_steps")},
        }

    def to_json(self) -> dict[str, Any]:
        members = [member for member in self._fleet.members if member.identity] if self._fleet else []
        listed = [{"role": member.role, "index": member.index, **member.identity} for member in members]
        return {
            **self.numbers(),
            **self._headlines,
            **self._evaluation,
            **self._best,
            **self.details,
            "lost_transitions": self.counters.lost_transitions,
            "stale_transitions": self.counters.stale_transitions,
            "inexact_because": list(self.counters.inexact),
            "pid": os.getpid(),
            "workers": [worker for worker in listed if worker["role"] != "evaluator"],
            "evaluator": next((worker for worker in listed if worker["role"] == "evaluator"), None),
        }


class StatusFile:
    """Keeps the file fresh, off the training path."""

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
