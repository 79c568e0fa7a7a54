"""What observers are told, and the class that they extend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy

RunState = Literal["running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class RunInfo:
    dir: str
    config: Mapping[str, Any]
    """The resolved settings, as in `config.toml`."""
    stop: Callable[[str], None]
    """Ends the run with a checkpoint, for the reason given. Any thread may call it."""


@dataclass(frozen=True)
class Report:
    steps: int
    metrics: Mapping[str, float | str]
    """By TensorBoard tag. What was not measured is absent."""
    video: bytes | None = field(default=None, repr=False)
    """A GIF of an evaluation episode."""
    wall_time: float | None = field(default=None, compare=False)
    """Seconds that the run had taken when this was reported, summed over its resumes."""


class Point(NamedTuple):
    value: float
    steps: int


class Summary(NamedTuple):
    last: Point
    lowest: Point
    highest: Point


@dataclass(frozen=True)
class Result:
    dir: str
    state: RunState
    reason: str
    steps: int
    updates: int
    episodes: int
    recoveries: int
    env_errors: int
    exact: bool
    weights_sha256: str | None
    policy_path: str | None
    best_policy_path: str | None
    summary: Mapping[str, Summary] = field(repr=False)
    _load: Callable[[], TrainedPolicy] = field(repr=False, compare=False)
    wall_time: float = field(default=0.0, compare=False)
    """Seconds that the run has taken, summed over its resumes."""
    best_return: float | None = None
    """That of the best policy, which is of the step `best_steps`."""
    best_steps: int | None = None

    @functools.cached_property
    def policy(self) -> TrainedPolicy:
        """The policy that the run hands over. Its `steps` says which that is."""
        return self._load()


class Observer:
    """Override what you need. Each observer has a thread of its own, so it can be slow without harm."""

    def on_start(self, run: RunInfo) -> None:
        """The run is about to start its workers."""

    def on_rewind(self, steps: int) -> None:
        """Training begins or begins again at `steps`. Whatever was reported beyond that no longer holds."""

    def on_report(self, report: Report) -> bool | str | None:
        """Return True, or a reason, to stop the run. An evaluation comes late, under its policy's steps."""
        return None

    def on_checkpoint(self, steps: int) -> None:
        """A checkpoint has been committed."""

    def on_finish(self, result: Result) -> None:
        """The run has ended, in whatever state."""
