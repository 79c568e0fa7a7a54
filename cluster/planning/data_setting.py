"""Recorded experience as a setting: what `prefill` and `demos` take, and what a config keeps of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.actors.moments import Moments
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.cluster.rundir.storage import lasting_name
from covey.common.errors import ConfigError
from covey.common.references import is_unsaved
from covey.learners.algorithm import Algorithm
from covey.learners.data.schema import MINARI

_UNSAVED = "<not saved: trajectories in memory>"


class Trajectories:
    """Only the driver reads them, so they stay out of the settings that every worker is sent."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (_UNSAVED,)


@dataclass(frozen=True)
class Demos:
    """They are read once, before anything starts, and only the learners are sent them."""

    rollouts: list[Rollout]
    moments: dict[str, Moments]
    digest: str

    @classmethod
    def read(
        cls, value: Any, spaces: Spaces, algorithm: Algorithm, clip_rewards: bool, clip_actions: bool
    ) -> "Demos":
        from covey.learners.data.dataset import Dataset

        dataset = Dataset(data_of(value, "demos"), spaces, algorithm, clip_rewards, clip_actions)
        return cls(list(dataset.windows()), dataset.moments, dataset.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Demos, ([], {}, self.digest)


def as_data(value: Any) -> str | tuple[str, ...] | Trajectories | None:
    if value is None or isinstance(value, Trajectories):
        return value
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, Sequence):
        raise ValueError("must be a path, a list of paths, or a list of trajectories")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return Trajectories(items)
    paths = tuple(str(os.fspath(item)) for item in items)
    return paths[0] if len(paths) == 1 else paths or None


def data_of(value: Any, setting: str = "prefill") -> Any:
    """As the readers take it."""
    if is_unsaved(value):
        raise ConfigError(
            f"This run was given trajectories in memory, which it has not stored and now needs. Pass "
            f"them again as {setting}=."
        )
    return value.items if isinstance(value, Trajectories) else value


def stored_data(value: Any) -> str | list[str]:
    if isinstance(value, Trajectories) or is_unsaved(value):
        return _UNSAVED
    return stored_path(value) if isinstance(value, str) else list(map(stored_path, value))


def stored_path(path: str) -> str:
    return path if path.startswith(MINARI) else lasting_name(path)
