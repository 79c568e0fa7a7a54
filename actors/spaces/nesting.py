"""Dict and Tuple spaces as flat lists of leaves. A leaf's path is the keys that lead to it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.common.errors import ConfigError

Path = tuple[Any, ...]
Nested = spaces.Dict | spaces.Tuple


def dotted(root: str, path: Path) -> str:
    """A leaf's name, as in `observation.goal.0`."""
    return ".".join(map(str, (root, *path)))


def value_at(nested: Any, path: Path) -> Any:
    """In a space, or in anything that is nested as it is."""
    for key in path:
        nested = nested[key]
    return nested


def children(space: Nested) -> dict[Any, spaces.Space[Any]]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def leaves(space: spaces.Space[Any], root: str, path: Path = ()) -> dict[Path, spaces.Space[Any]]:
    """By path, in the space's own order. `root` is "observation" or "action"."""
    if not isinstance(space, Nested):
        return {path: space}
    found: dict[Path, spaces.Space[Any]] = {}
    for key, child in children(space).items():
        if not isinstance(key, str | int | np.integer):
            raise ConfigError(f"The {root} space has the key {key!r}. Use strings or whole numbers as keys.")
        found |= leaves(child, root, (*path, key))
    if len({dotted(root, path) for path in found}) < len(found):
        raise ConfigError(f"Two parts of the {root} have the same dotted name. Rename one of the keys.")
    return found


def nest(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    """A value for each leaf, nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: nest(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([nest(child, values) for child in space.spaces])
    return next(values)
