"""From settled rounds and evaluations to reports, and the history of those."""

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from covey.cluster.observers.events import Point, Report, Summary
from covey.cluster.schedules.schedule import RoundResult
from covey.cluster.workers.episodes import CUT_TAG, RETURN_TAG, Episodes
from covey.cluster.workers.fleet import Fleet
from covey.common.metrics import Tally, add_to, means

SPEED_WINDOW = 1.0
"""Seconds. Work is counted when a call ends, so a shorter window would be mostly noise."""


def crosses(interval: int | None, before: int, after: int) -> bool:
    return bool(interval and after // interval > before // interval)


class Reporter:
    def __init__(
        self,
        history: Iterable[Report],
        every: int | None,
        send: Callable[[Report], None],
        wall_time: Callable[[], float],
    ) -> None:
        self._history, self._every, self._send, self._wall_time = list(history), every, send, wall_time
        self._tally: Tally = {}
        self._reported_steps = 0
        self._last: RoundResult | None = None
        self._mark: tuple[float, RoundResult, collections.Counter[str]] | None = None

    def rewind(self, steps: int) -> None:
        self._history = [report for report in self._history if report.steps <= steps]
        self._tally, self._reported_steps, self._last, self._mark = {}, steps, None, None

    def emit(self, report: Report) -> None:
        self._history.append(Report(report.steps, report.metrics))
        self._send(replace(report, wall_time=self._wall_time()))

    def round(self, settled: RoundResult, fleet: Fleet, recoveries: int) -> dict[str, float | str]:
        """Returns the round's own metrics."""
        speeds = {tag: (value, 1) for tag, value in self._speeds(settled, fleet).items()}
        add_to(self._tally, settled.tally | speeds)
        self._last = settled
        totals = {"charts/recoveries": recoveries, "charts/updates": settled.updates, **settled.totals}
        self._tally |= {tag: (total, 1) for tag, total in totals.items()}
        if crosses(self._every, self._reported_steps, settled.steps):
            self.flush()
        return means(settled.tally | speeds)

    def flush(self) -> None:
        if self._last and self._last.steps > self._reported_steps:
            self.emit(Report(self._last.steps, means(self._tally)))
            self._tally, self._reported_steps = {}, self._last.steps

    def _speeds(self, settled: RoundResult, fleet: Fleet) -> dict[str, float]:
        now = time.perf_counter()
        if self._mark and now - self._mark[0] < SPEED_WINDOW:
            return {}
        mark, self._mark = self._mark, (now, settled, fleet.busy.copy())
        if mark is None:
            return {}
        then, before, busy = mark
        speeds = {"charts/SPS": settled.steps - before.steps, "charts/UPS": settled.updates - before.updates}
        shares = {
            f"utilization/{role}": min(
                1.0, (fleet.busy[role] - busy[role]) / len(fleet.having(role)) / (now - then)
            )
            for role in dict.fromkeys(member.role for member in fleet.members)
        }
        return {tag: count / (now - then) for tag, count in speeds.items()} | shares

    def evaluation(self, steps: int, result: Episodes) -> None:
        """An evaluation that a resume or a rollback repeats is reported only once."""
        if not self.has_evaluation(steps):
            self.emit(Report(steps, result.metrics, result.video))

    def has_evaluation(self, steps: int) -> bool:
        return any(report.steps == steps for report in self._evaluations())

    def last_evaluation(self) -> Report | None:
        return max(self._evaluations(), key=lambda report: report.steps, default=None)

    def _evaluations(self) -> Iterator[Report]:
        return (report for report in reversed(self._history) if report.metrics.keys() & {RETURN_TAG, CUT_TAG})

    def metrics_at(self, steps: float, after: int = 0) -> dict[str, float | str]:
        return {
            tag: value
            for report in self._history[:]
            if after < report.steps <= steps
            for tag, value in report.metrics.items()
        }

    def summary(self) -> dict[str, Summary]:
        series: dict[str, list[Point]] = {}
        for report in self._history:
            for tag, value in report.metrics.items():
                if not isinstance(value, str) and math.isfinite(value):
                    series.setdefault(tag, []).append(Point(value, report.steps))
        return {
            tag: Summary(points[-1], min(points), max(points, key=lambda point: point.value))
            for tag, points in series.items()
        }
