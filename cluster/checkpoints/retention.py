"""Which checkpoints are kept, and removing the rest."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.observers.reporter import Reporter
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.manifest import (
    REPLAY_FOLDER,
    CheckpointId,
    attempted,
    committed,
    readable_manifests,
)
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.evaluations import RETURN_TAG, Evaluations
from covey.common.errors import suggest

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Checkpoint:
    """What a retention rule knows of a checkpoint."""

    steps: int
    metrics: Mapping[str, float | str]
    """Each metric's latest value at that step."""


Retention = Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]]
"""Given the checkpoints, oldest first, returns those to keep. The newest is kept in any case."""


class Pruner:
    def __init__(
        self,
        run: RunConfig,
        storage: Storage,
        reporter: Reporter,
        own_rule: Retention | None,
        found: FoundCheckpoint | None,
    ) -> None:
        self._run, self._storage, self._reporter = run, storage, reporter
        self._rule, self._is_own = own_rule or self._last_and_best, own_rule is not None
        self._spared = found.manifest.chosen_until if found else 0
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
        best, since = evaluations.best, 0 if self._is_own else evaluations.standings.task_since
        if self._unseen_metric and (tags := self._reporter.metrics_at(math.inf)):
            if self._unseen_metric not in tags:
                log.warning(
                    "So far no metric is named '%s' (keep_metric).%s",
                    self._unseen_metric,
                    suggest(self._unseen_metric, tags),
                )
            self._unseen_metric = None

        def checkpoint_at(steps: int) -> Checkpoint:
            if steps >= unscored_from:
                return Checkpoint(steps, {})
            metrics = self._reporter.metrics_at(steps, after=since)
            if best and best.steps == steps and best.score is not None:
                metrics[RETURN_TAG] = best.score  # Known even if the metrics file is lost.
            return Checkpoint(steps, metrics)

        def tidy() -> None:
            try:
                self._prune(checkpoint_at, unscored_from)
            except Exception:  # The store's failure, or that of a user's rule.
                log.warning("Old checkpoints could not be pruned, and stay for now.", exc_info=True)

        return tidy

    def _prune(self, checkpoint_at: Callable[[int], Checkpoint], unscored_from: float) -> None:
        """Checkpoints from the step `unscored_from` on await an evaluation, and stay until it is known."""
        storage = self._storage
        places, manifests = committed(storage), dict(readable_manifests(storage))
        # Of two at one step, only the later one counts.
        line = [
            place
            for index, place in enumerate(places)
            if all(later.steps > place.steps for later in places[index + 1 :])
        ]
        # The rule does not see the clock's checkpoints, or what it keeps would depend on timing.
        by_clock = {place for place, manifest in manifests.items() if manifest.by_clock}
        regular = [checkpoint_at(place.steps) for place in line if place not in by_clock]
        wanted = {checkpoint.steps for checkpoint in self._rule(regular)} if regular else set()
        kept = {place for place in line if place.steps in wanted or place.steps >= unscored_from}
        kept |= {line[-1], *by_clock.intersection(line[-self._run.keep_last :])}

        for place in attempted(storage) - kept:
            place.delete(storage)
        needed = {piece.path for place in kept & manifests.keys() for piece in manifests[place].pieces}
        for name in storage.names(REPLAY_FOLDER):
            if name not in needed and (CheckpointId.of(name) or name.endswith(".partial")):
                storage.delete(name)

    def _last_and_best(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        run = self._run
        kept = [*checkpoints[-run.keep_last :], *(old for old in checkpoints if old.steps <= self._spared)]
        scores = [(checkpoint.metrics.get(run.keep_metric), checkpoint) for checkpoint in checkpoints]
        scored = [
            (score, checkpoint)
            for score, checkpoint in scores
            if isinstance(score, int | float) and math.isfinite(score)
        ]
        if run.keep_best == "off" or not scored:
            return kept
        # The oldest wins a tie, since a later checkpoint may merely carry its score forward.
        _, best = (max if run.keep_best == "max" else min)(scored, key=lambda pair: pair[0])
        return [*kept, best]
