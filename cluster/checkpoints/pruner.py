"""Applying a run's retention rule, with the metrics as they stand."""

import logging
import math
from collections.abc import Callable

from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.retention import Retention, last_and_best, prune, sparing
from covey.cluster.observers.reporter import Reporter
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.evaluations import RETURN_TAG, Evaluations
from covey.common.errors import suggest

log = logging.getLogger("covey")


class Pruner:
    def __init__(
        self,
        run: RunConfig,
        storage: Storage,
        reporter: Reporter,
        own_rule: Retention | None,
        found: FoundCheckpoint | None,
    ) -> None:
        self._storage, self._reporter, self._is_own = storage, reporter, own_rule is not None
        self._spared = found.manifest.chosen_until if found else 0
        self._rule = own_rule or sparing(
            last_and_best(run.keep_last, run.keep_metric, run.keep_best), self._spared
        )
        self._unseen_metric = run.keep_metric if run.keep_metric != RETURN_TAG else None
        if self._spared and not self._is_own:
            log.info(
                "Checkpoints up to step %d were chosen by a retention rule of yours, and stay.", self._spared
            )

    def chosen_until(self, steps: int) -> int:
        return steps if self._is_own else self._spared

    def pruning(self, evaluations: Evaluations) -> Callable[[], None]:
        """What to do once the checkpoint that is being saved now has been committed."""
        unscored_from = min((candidate.steps for candidate in evaluations.pending), default=math.inf)
        best, since = evaluations.best, 0 if self._is_own else evaluations.task_since
        if self._unseen_metric and (tags := self._reporter.metrics_at(math.inf)):
            if self._unseen_metric not in tags:
                log.warning(
                    "So far no metric is named '%s' (keep_metric).%s",
                    self._unseen_metric,
                    suggest(self._unseen_metric, tags),
                )
            self._unseen_metric = None

        def metrics_at(steps: int) -> dict[str, float | str]:
            metrics = self._reporter.metrics_at(steps, after=since)
            if best and best.steps == steps and best.score is not None:
                metrics[RETURN_TAG] = best.score  # Known even if the metrics file is lost.
            return metrics

        def tidy() -> None:
            try:
                prune(self._storage, self._rule, metrics_at, unscored_from)
            except Exception:  # The store's failure, or that of a user's rule.
                log.warning("Old checkpoints could not be pruned, and stay for now.", exc_info=True)

        return tidy
