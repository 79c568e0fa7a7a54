"""Recorded experience as a setting: what `prefill` takes, and what a config keeps of it."""

import os
from collections.abc import Sequence
from typing import Any

from covey.cluster.rundir.storage import lasting_name
from covey.common.errors import ConfigError
from covey.common.references import is_unsaved
from covey.learners.data.schema import MINARI

_UNSAVED = "<not saved: trajectories in memory>"


class Trajectories:
    """Only the driver reads them, so they stay out of the settings that every worker is sent."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (_UNSAVED,)


def as_prefill(value: Any) -> str | tuple[str, ...] | Trajectories | None:
    if value is None or isinstance(value, Trajectories):
        return value
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, Sequence):
        raise ValueError("must be a path, a list of paths, or a list of trajectories")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return Trajectories(items)
    paths = tuple(str(os.fspath(item)) for item in items)
    return paths[0] if len(paths) == 1 else paths or None


def data_of(prefill: Any) -> Any:
    """As the readers take it."""
    if is_unsaved(prefill):
        raise ConfigError(
            "This run was prefilled from trajectories in memory, and needs them to start from step 0. Pass "
            "them again as prefill=."
        )
    return prefill.items if isinstance(prefill, Trajectories) else prefill


def stored_prefill(prefill: Any) -> str | list[str]:
    if isinstance(prefill, Trajectories) or is_unsaved(prefill):
        return _UNSAVED
    return stored_path(prefill) if isinstance(prefill, str) else list(map(stored_path, prefill))


def stored_path(path: str) -> str:
    return path if path.startswith(MINARI) else lasting_name(path)
