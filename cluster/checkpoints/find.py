"""Finding the checkpoint to go on from, whole, before any of it is loaded."""

import logging
from dataclasses import dataclass

from covey.cluster.rundir.manifest import BEST, MANIFEST, POLICY, Manifest, Place, at_step, begun, committed
from covey.cluster.rundir.storage import Storage, path_of
from covey.common.errors import CheckpointError
from covey.common.formats import NewerFormat

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Found:
    place: Place
    manifest: Manifest


def verified(storage: Storage, place: Place, replay: bool) -> Found:
    manifest = place.manifest(storage)
    for file in manifest.files(replay):
        if file.path.endswith((POLICY, BEST)):
            file.read(storage)
        else:
            file.state(storage)
    return Found(place, manifest)


def find_checkpoint(
    storage: Storage, replay: bool, steps: int | None = None, until: Place | None = None
) -> Found | None:
    """The one at `steps`, or else the newest sound one, up to `until`. None if none was ever written."""
    if steps is not None:
        return verified(storage, at_step(storage, steps), replay)
    places = [
        place
        for place in committed(storage)
        if until is None or (place <= until and place.steps <= until.steps)
    ]
    newest = max(places, default=Place(-1, 0))
    unfinished = [] if until else sorted(place for place in begun(storage) if place > newest)
    problems = [f"{path_of(storage, f'{place.folder}/{MANIFEST}')} is missing." for place in unfinished]
    for problem in problems:
        log.warning("A checkpoint was not finished, and is passed over: %s", problem)
    for place in reversed(places):
        try:
            return verified(storage, place, replay)
        except NewerFormat:
            raise
        except CheckpointError as error:
            log.warning("The checkpoint at step %d is damaged, and is passed over: %s", place.steps, error)
            problems.append(str(error))
    # The policy is published after the first checkpoint, so starting over now would overwrite real work.
    if places or storage.exists(POLICY):
        hint = (
            " To go on without the replay, pass --no-checkpoint-replay."
            if any("/replay/" in p for p in problems)
            else ""
        )
        raise CheckpointError(
            " ".join([f"{storage.location} has no sound checkpoint.", *dict.fromkeys(problems)]) + hint
        )
    return None
