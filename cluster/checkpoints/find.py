"""Finding the newest sound checkpoint.

The replay is large, so only its files' sizes are checked here. Its checksums are checked as it is restored.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from covey.cluster.rundir.manifest import (
    MANIFEST,
    POLICY,
    REPLAY_FOLDER,
    CheckpointId,
    Manifest,
    at_step,
    attempted,
    committed,
)
from covey.cluster.rundir.storage import Storage, path_of
from covey.common.errors import CheckpointError
from covey.migrations import NewerFormat

log = logging.getLogger("covey")


@dataclass(frozen=True)
class FoundCheckpoint:
    place: CheckpointId
    manifest: Manifest
    is_chosen: bool = False
    """Whether the user asked for this very one, so that no other may stand in for it."""
    contents: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """By path, the files that were read to verify it. The restore takes them out, so each is read once."""


def verified(storage: Storage, place: CheckpointId, replay: bool) -> FoundCheckpoint:
    manifest = place.manifest(storage)
    contents = {
        file.path: file.policy(storage) if file in (manifest.policy, manifest.best) else file.state(storage)
        for file in manifest.files(replay=False)
    }
    if replay and manifest.shards:
        sizes = storage.sizes(place.folder) | storage.sizes(REPLAY_FOLDER)
        for file in manifest.files(replay=True):
            file.require_size(storage, sizes.get(file.path))
    return FoundCheckpoint(place, manifest, contents=contents)


def find_checkpoint(
    storage: Storage,
    replay: bool,
    steps: int | None = None,
    until: CheckpointId | None = None,
    damaged: Mapping[CheckpointId, CheckpointError] | None = None,
) -> FoundCheckpoint | None:
    """The one at `steps`, or else the newest sound one, up to `until`. None if none was ever written.

    `damaged` has those that could not be restored, which are passed over too.
    """
    if steps is not None:
        return replace(verified(storage, at_step(storage, steps), replay), is_chosen=True)
    places = [
        place
        for place in committed(storage)
        if until is None or (place <= until and place.steps <= until.steps)
    ]
    newest = max(places, default=CheckpointId(-1, 0))
    unfinished = [] if until else sorted(place for place in attempted(storage) if place > newest)
    problems = [f"{path_of(storage, f'{place.folder}/{MANIFEST}')} is missing." for place in unfinished]
    for problem in problems:
        log.warning("A checkpoint was not finished, and is passed over: %s", problem)
    for place in reversed(places):
        try:
            if damaged and place in damaged:
                raise damaged[place]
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
