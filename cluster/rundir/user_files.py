"""`paths.json`: where the user's files lie relative to the run, for a project that is moved or copied."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from covey.cluster.rundir.storage import LocalStorage, Storage, read_json
from covey.common import references

PATHS = "paths.json"
_LOCATIONS = ("init_from", "prefill", "demos", "opponent", "eval_opponent")


@dataclass
class _Place:
    absolute: str
    relative: str


def remember_paths(storage: Storage, config: Mapping[str, Any]) -> None:
    """Earlier entries stay, since the policies of earlier checkpoints name them."""
    if not isinstance(storage, LocalStorage):
        return
    known = _read(storage)
    locations = references.opponents_in([config.get(key) for key in _LOCATIONS])
    locations = [
        place for place in locations if isinstance(place, str) and not references.is_reference(place)
    ]
    files = {place: _file_of(place) for place in (*references.places_in(config), *locations)}
    paths = known | {
        place: _Place(str(file), os.path.relpath(file, storage.root.resolve()))
        for place, file in files.items()
        if file
    }
    if paths != known:
        storage.write(PATHS, json.dumps(paths, indent=1, default=asdict).encode())


def relocated(storage: Storage, settings: Mapping[str, Any]) -> dict[str, Any]:
    """If the run has moved and a file has moved with it, the settings name the file where it is now."""
    if not isinstance(storage, LocalStorage):
        return dict(settings)
    paths, root = _read(storage), storage.root.resolve()

    def now(place: str) -> str:
        if place not in paths:
            return place
        beside = (root / paths[place].relative).resolve()
        return str(beside) if str(beside) != paths[place].absolute and beside.exists() else place

    moved = references.with_places(settings, now)
    return moved | {
        key: references.each_opponent(moved[key], lambda one: now(one) if isinstance(one, str) else one)
        for key in settings.keys() & _LOCATIONS
    }


def _file_of(place: str) -> Path | None:
    file = place if os.path.isabs(place) else getattr(sys.modules.get(place), "__file__", None)
    is_own = file and references.is_users(Path(file)) and place.partition(".")[0] != "covey"
    return Path(file).resolve() if file and is_own else None


def _read(storage: Storage) -> dict[str, _Place]:
    if not (storage.exists(PATHS) and storage.exists("config.toml")):
        return {}
    return read_json(storage, PATHS, dict[str, _Place], "the run looks for your files where they were") or {}
