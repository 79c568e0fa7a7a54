"""Which checkpoints are kept, and removing the rest."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.observers.reporter import Reporter
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.manifest import MANIFEST, REPLAY_FOLDER, CheckpointId, attempted, committed
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.evaluations import RETURN_TAG, Evaluations
from covey.common.errors import CheckpointError, suggest

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Checkpoint:
    """What a retention rule knows of a checkpoint."""

    steps: int
    metrics: Mapping[str, float | str]
    """Each metric's latest value at that step."""


Retention = Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]]
"""Given the checkpoints, oldest first, returns those to keep. The newest is kept in any case."""


def last_and_best(count: int, metric: str, direction: Literal["max", "min", "off"]) -> Retention:
    def keep(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        scores = [(checkpoint.metrics.get(metric), checkpoint) for checkpoint in checkpoints]
        scored = [
            (score, checkpoint)
            for score, checkpoint in scores
            if isinstance(score, int | float) and math.isfinite(score)
        ]
        if direction == "off" or not scored:
            return list(checkpoints[-count:])
        # The oldest wins a tie, since a later checkpoint may merely carry its score forward.
        _, best = (max if direction == "max" else min)(scored, key=lambda pair: pair[0])
        return [*checkpoints[-count:], best]

    return keep


def sparing(rule: Retention, until: int) -> Retention:
    return lambda checkpoints: [*rule(checkpoints), *(old for old in checkpoints if old.steps <= until)]


def prune(
    storage: Storage,
    rule: Retention,
    metrics_at: Callable[[int], Mapping[str, float | str]],
    unscored_from: float,
) -> None:
    """Checkpoints from the step `unscored_from` on await an evaluation, and stay until it is known."""
    places = committed(storage)
    # Of two at one step, only the later one counts.
    line = [
        place
        for index, place in enumerate(places)
        if all(later.steps > place.steps for later in places[index + 1 :])
    ]
    chosen = rule(
        [
            Checkpoint(place.steps, metrics_at(place.steps) if place.steps < unscored_from else {})
            for place in line
        ]
    )
    wanted = {checkpoint.steps for checkpoint in chosen} | {line[-1].steps}
    kept = {place for place in line if place.steps in wanted or place.steps >= unscored_from}

    for place in set(places) - kept:  # Manifests first, so that half a checkpoint is never taken for one.
        storage.delete(f"{place.folder}/{MANIFEST}")
    for leftover in attempted(storage) - kept:
        storage.delete(leftover.folder)
    needed: set[str] = set()
    for place in kept:
        try:
            needed |= {file.path for file in place.manifest(storage).files(replay=True)}
        except CheckpointError as error:
            log.warning("A kept checkpoint is damaged: %s", error)
    for name in storage.names(REPLAY_FOLDER):
        if name not in needed and (CheckpointId.of(name) or name.endswith(".partial")):
            storage.delete(name)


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
        self._keep_last = run.keep_last
        self._by_clock: dict[CheckpointId, bool] = {}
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

        def metrics_at(steps: int) -> dict[str, float | str]:
            metrics = self._reporter.metrics_at(steps, after=since)
            if best and best.steps == steps and best.score is not None:
                metrics[RETURN_TAG] = best.score  # Known even if the metrics file is lost.
            return metrics

        def tidy() -> None:
            try:
                prune(self._storage, self._keep, metrics_at, unscored_from)
            except Exception:  # The store's failure, or that of a user's rule.
                log.warning("Old checkpoints could not be pruned, and stay for now.", exc_info=True)

        return tidy

    def _keep(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """The rule does not see the clock's checkpoints, or what it keeps would depend on timing."""
        by_clock = {place.steps: self._is_by_clock(place) for place in committed(self._storage)}
        regular = [one for one in checkpoints if not by_clock[one.steps]]
        extras = [one for one in checkpoints[-self._keep_last :] if by_clock[one.steps]]
        return [*(self._rule(regular) if regular else ()), *extras]

    def _is_by_clock(self, place: CheckpointId) -> bool:
        if place not in self._by_clock:
            try:
                self._by_clock[place] = place.manifest(self._storage).by_clock
            except CheckpointError:  # If the rule keeps it, `prune` tells of the damage.
                return False
        return self._by_clock[place]
