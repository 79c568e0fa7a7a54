"""Notices a policy that does much better when its actions are sampled than when they are greedy."""

import logging
import statistics
from collections.abc import Iterable

from covey.cluster.observers.events import Observer, Report
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.evaluations import RETURN_TAG

log = logging.getLogger("covey")

TRAINING_TAG = "charts/episodic_return"
RECENT_REPORTS = 10


def sampling_gap(history: Iterable[Report], steps: int, greedy: float) -> str | None:
    """A sentence, if the training episodes up to `steps`, which were sampled, earned far more."""
    earned = [report.metrics.get(TRAINING_TAG) for report in history if report.steps <= steps]
    recent = [value for value in earned if isinstance(value, int | float)][-RECENT_REPORTS:]
    if not recent:
        return None
    sampled = statistics.fmean(recent)
    if sampled - greedy <= max(abs(sampled), abs(greedy)) / 2:
        return None
    return (
        f"Greedy episodes earn {greedy:.3g}, but those of training, whose actions are sampled, earned "
        f"{sampled:.3g}. A greedy policy can get stuck."
    )


class SamplingHint(Observer):
    """Speaks once: after two such evaluations in a row, or the last one of the run."""

    def __init__(self, experiment: Experiment) -> None:
        run = experiment.run
        is_other_task = bool(run.eval_env_args) or "evaluation" in experiment.recipe.source.asks_for
        is_other_task |= run.opponent != run.eval_opponent
        self._is_silent, self._budget = run.eval_stochastic or is_other_task, run.steps
        self._history: list[Report] = []
        self._in_a_row = 0

    def on_rewind(self, steps: int) -> None:
        self._history = [report for report in self._history if report.steps <= steps]

    def on_report(self, report: Report) -> None:
        if self._is_silent:
            return
        if TRAINING_TAG in report.metrics:
            self._history.append(Report(report.steps, {TRAINING_TAG: report.metrics[TRAINING_TAG]}))
        if isinstance(greedy := report.metrics.get(RETURN_TAG), float):
            gap = sampling_gap(self._history, report.steps, greedy)
            self._in_a_row = self._in_a_row + 1 if gap else 0
            if gap and (self._in_a_row > 1 or report.steps >= self._budget):
                log.info("%s --eval-stochastic evaluates with sampled actions, and picks the best so.", gap)
                self._is_silent = True
