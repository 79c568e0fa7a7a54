"""Before a run goes back, all that it holds is copied to `set-aside/N`, which is a run of its own.

The copy's config is written last. Until then the folder is no run, and the original has lost nothing.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.observers.metrics_file import read_reports
from covey.cluster.rundir.digests import DIGESTS
from covey.cluster.rundir.lock import LOCK
from covey.cluster.rundir.manifest import FOLDER, POLICY, REPLAY_FOLDER, attempted, committed
from covey.cluster.rundir.reading import CONFIG, STATUS, read_policy
from covey.cluster.rundir.storage import LocalStorage, Storage, with_retries
from covey.cluster.rundir.user_files import PATHS
from covey.common.errors import CheckpointError

SET_ASIDE = "set-aside"
_STAY_BEHIND = (LOCK, "wandb.json", "mlflow.json")
"""Two runs must not feed one tracked run."""


def set_aside_runs(storage: Storage) -> list[str]:
    """Their folders, the oldest first."""
    found = (re.fullmatch(rf"{SET_ASIDE}/(\d+)/{CONFIG}", name) for name in storage.names(SET_ASIDE))
    return [f"{SET_ASIDE}/{number}" for number in sorted(int(match[1]) for match in found if match)]


def holds_work_after(storage: Storage, found: FoundCheckpoint | None, had_finished: bool) -> bool:
    """Rounds since the newest checkpoint do not count: they were never saved, and are played again."""
    if found is None:
        return bool(attempted(storage) or read_reports(storage))
    # The policy that a finished run has handed over may be of an earlier step than its lost manifest.
    if any(place > found.place for place in (attempted if had_finished else committed)(storage)):
        return True
    with suppress(CheckpointError):  # A later checkpoint may have lost its manifest, and left its policy.
        return storage.exists(POLICY) and read_policy(storage).description.steps > found.place.steps
    return False


def set_aside(storage: Storage, status: Mapping[str, Any]) -> str:
    """Returns the copy's folder."""
    status = {name: value for name, value in status.items() if name != "set_aside"}
    folder = _free_folder(storage)
    storage.delete(folder)
    own = [name for name in storage.top_names() if name not in (*_STAY_BEHIND, CONFIG, STATUS, PATHS)]
    names = [*own, *(name for part in (FOLDER, REPLAY_FOLDER, DIGESTS) for name in storage.names(part))]
    steps = [partial(_copy, storage, name, folder) for name in names if not name.endswith(".partial")]
    steps.append(partial(storage.write, f"{folder}/{STATUS}", json.dumps(status, indent=1).encode()))
    if storage.exists(PATHS):
        steps.append(partial(storage.write, f"{folder}/{PATHS}", _two_folders_down(storage.read(PATHS))))
    try:
        for step in [*steps, partial(_copy, storage, CONFIG, folder)]:
            with_retries(step, f"write to {folder}", storage.guard.patience)
    except OSError:
        with suppress(OSError):  # The disk may be full.
            storage.delete(folder)
        raise
    return folder


def give_up_after(storage: Storage, found: FoundCheckpoint | None) -> None:
    """The newest goes last, so that after a crash the run is either where it was or where it was sent."""
    if found is None:  # Its settings and its code may be other ones now.
        storage.delete(DIGESTS)
    for later in committed(storage):
        if found and later > found.place:
            later.delete(storage)


def _free_folder(storage: Storage) -> str:
    """It may hold a copy that a crash cut short. One that has been opened as a run is never taken."""
    number = max((int(run.rpartition("/")[2]) for run in set_aside_runs(storage)), default=0) + 1
    while storage.exists(f"{SET_ASIDE}/{number}/{LOCK}"):
        number += 1
    return f"{SET_ASIDE}/{number}"


def _copy(storage: Storage, name: str, folder: str) -> None:
    # A checkpoint's files never change, so on a disk a link does, and takes no room.
    if isinstance(storage, LocalStorage) and name.startswith((f"{FOLDER}/", f"{REPLAY_FOLDER}/")):
        storage.guard.check()
        link = storage.root / folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Not every file system has links.
            return os.link(storage.root / name, link)
    storage.write(f"{folder}/{name}", storage.read(name))


def _two_folders_down(paths: bytes) -> bytes:
    moved = {
        place: entry | {"relative": f"../../{entry['relative']}"}
        for place, entry in json.loads(paths).items()
    }
    return json.dumps(moved, indent=1).encode()
