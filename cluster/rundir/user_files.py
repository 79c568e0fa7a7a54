"""`paths.json`: where the user's files lie relative to the run, for a project that is moved or copied."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.cluster.rundir.storage import LocalStorage, Storage, path_of
from covey.common import references
from covey.common.errors import ConfigError

PATHS = "paths.json"
_REFERENCES = ("algorithm", "env", "network")
_LOCATIONS = ("init_from", "prefill")


def remember_paths(storage: Storage, config: Mapping[str, Any]) -> None:
    """Earlier entries stay, since the policies of earlier checkpoints name them."""
    if not isinstance(storage, LocalStorage):
        return
    known = _read(storage)
    files = {place: _file_of(place) for place, _ in _places(config).values()}
    paths = known | {
        place: {"absolute": str(file), "relative": os.path.relpath(file, storage.root.resolve())}
        for place, file in files.items()
        if file
    }
    if paths != known:
        storage.write(PATHS, json.dumps(paths, indent=1).encode())


def relocated(storage: Storage, settings: Mapping[str, Any]) -> dict[str, Any]:
    """If the run has moved and a file has moved with it, the settings name the file where it is now."""
    moved = dict(settings)
    if isinstance(storage, LocalStorage):
        paths = _read(storage)
        for key, (place, rest) in _places(settings).items():
            if place in paths:
                beside = (storage.root.resolve() / paths[place]["relative"]).resolve()
                if str(beside) != paths[place]["absolute"] and beside.exists():
                    moved[key] = f"{beside}{rest}"
    return moved


def _places(settings: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """By setting, the file or module that it names, and what follows that."""
    texts = {key: value for key, value in settings.items() if isinstance(value, str)}
    split = {key: texts[key].rpartition(":") for key in _REFERENCES if ":" in texts.get(key, "")}
    places = {key: (place, f":{name}") for key, (place, _, name) in split.items()}
    return places | {key: (texts[key], "") for key in _LOCATIONS if key in texts}


def _file_of(place: str) -> Path | None:
    file = place if os.path.isabs(place) else getattr(sys.modules.get(place), "__file__", None)
    is_own = file and references.is_users(Path(file)) and place.partition(".")[0] != "covey"
    return Path(file).resolve() if file and is_own else None


def _read(storage: Storage) -> dict[str, dict[str, str]]:
    if not (storage.exists(PATHS) and storage.exists("config.toml")):
        return {}
    try:
        paths = json.loads(storage.read(PATHS))
        return {
            place: {key: str(entry[key]) for key in ("absolute", "relative")}
            for place, entry in paths.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(
            f"{path_of(storage, PATHS)} is damaged. Delete it, and the run looks for your files "
            "where they were."
        ) from None
