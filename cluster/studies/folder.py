"""A sweep's own files. All else that a resume needs is in the trials' runs."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from covey.cluster.rundir.storage import Storage, holds, path_of, read_json
from covey.common.settings.config_file import NONE, format_config, parse_config

SWEEP = "sweep.toml"
STOPS = "stops.json"
LOG = "sweep.log"


def is_sweep(storage: Storage) -> bool:
    return holds(storage, SWEEP)


def read_sweep(storage: Storage) -> dict[str, Any]:
    return parse_config(storage.read(SWEEP), path_of(storage, SWEEP))


def write_sweep(storage: Storage, settings: dict[str, Any]) -> None:
    vary = {
        name: [NONE if value is None else value for value in values] if isinstance(values, list) else values
        for name, values in settings["vary"].items()
    }
    storage.write(SWEEP, format_config(settings | {"vary": vary}))


@dataclass
class Stops:
    """`stops.json`. Trials poll it and stop themselves, since Tune would not wait for a last checkpoint."""

    early: dict[str, str] = field(default_factory=dict)
    """The trials that scored poorly, each with the reason."""
    all: str | None = None
    """Why the whole sweep stops, if it does."""

    @classmethod
    def read(cls, storage: Storage) -> "Stops":
        return read_json(storage, STOPS, cls, "the poor trials go on") or cls()

    def write(self, storage: Storage) -> None:
        storage.write(STOPS, json.dumps(asdict(self), indent=1).encode())
