"""Which checkpoints are kept, and removing the rest."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from covey.cluster.rundir.manifest import MANIFEST, REPLAY_FOLDER, CheckpointId, attempted, committed
from covey.cluster.rundir.storage import Storage
from covey.common.errors import CheckpointError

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
