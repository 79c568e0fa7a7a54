"""What each schedule means for the settings. Planning asks these, and never for a schedule's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from covey.learners.algorithm import Algorithm


@dataclass(frozen=True)
class ScheduleRules:
    unused: tuple[str, ...]
    """The run settings that have no effect under it."""
    unused_with_replay: Mapping[str, str]
    """Those that have none if the algorithm has a replay, each with what to use instead."""
    defaults: Callable[[type[Algorithm]], Mapping[str, Any]]
    inexact_because: str | None
    """Why no run under it is exact, if none is."""


RULES = {
    "lockstep": ScheduleRules(
        unused=("sample_slack",), unused_with_replay={}, defaults=lambda kind: {}, inexact_because=None
    ),
    "async": ScheduleRules(
        unused=("inline", "eval_lag", "deterministic", "processes", "min_processes"),
        unused_with_replay={"lag": "sample_slack limits that"},
        defaults=lambda kind: kind.async_defaults,
        inexact_because="the async schedule depends on timing",
    ),
}
