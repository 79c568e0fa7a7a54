"""Where a run stands: the content of `status.json`."""

import os
from collections.abc import Mapping
from typing import Any

from covey.cluster.observers.events import RunState
from covey.cluster.rundir.manifest import Manifest
from covey.cluster.schedules.counters import Counters
from covey.cluster.workers.fleet import Fleet

_HEADLINES = {
    "charts/episodic_return": "train_return",
    "eval/episodic_return": "eval_return",
    "charts/SPS": "steps_per_second",
}


class RunStatus:
    def __init__(self, saved: Manifest | None, earlier: Mapping[str, Any]) -> None:
        """`earlier` is the status that the run had before this process took it up."""
        self.state: RunState = "running"
        self.reason = ""
        self.recoveries = max(earlier["recoveries"], saved.recoveries if saved else 0)
        self.has_begun = False
        """Until then, a mistake in the input leaves the directory as it was."""
        self.details: dict[str, Any] = {}
        """Further entries of the status."""
        self._fleet: Fleet | None = None
        self._headlines = {name: earlier[name] for name in _HEADLINES.values() if name in earlier}
        self.fall_back_to(saved)

    def fall_back_to(self, saved: Manifest | None) -> None:
        self.counters, self.updates = Counters.of(saved), saved.updates if saved else 0

    def follow(self, counters: Counters, updates: int, fleet: Fleet) -> None:
        self.counters, self.updates, self._fleet, self.has_begun = counters, updates, fleet, True

    def note(self, metrics: Mapping[str, Any]) -> None:
        self._headlines = self._headlines | {
            name: metrics[tag] for tag, name in _HEADLINES.items() if tag in metrics
        }

    def end(self, state: RunState, reason: str) -> None:
        """Only the first call counts."""
        if self.state == "running":
            self.reason, self.state = reason, state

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
        }

    def to_json(self) -> dict[str, Any]:
        members = [member for member in self._fleet.members if member.identity] if self._fleet else []
        listed = [{"role": member.role, "index": member.index, **member.identity} for member in members]
        return {
            **self.numbers(),
            **self._headlines,
            **self.details,
            "lost_transitions": self.counters.lost_transitions,
            "stale_transitions": self.counters.stale_transitions,
            "inexact_because": list(self.counters.inexact),
            "pid": os.getpid(),
            "workers": [worker for worker in listed if worker["role"] != "evaluator"],
            "evaluator": next((worker for worker in listed if worker["role"] == "evaluator"), None),
        }
