"""Dict and Tuple actions, which may mix choices and amounts."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.actions import (
    ACTION,
    MASK,
    ActionPart,
    Actions,
    Choices,
    Continuous,
    Path,
    flatten_mask,
)
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.state import Array


def actions_of(space: spaces.Space[Any], version: int) -> Actions:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return Composite(space, version)
    return _simple(space, version, "The action space")


class Composite(Actions):
    """A policy gives one float32 row for it: the indices of all choices, and then all amounts.

    Float32 holds every index, since there are at most `MAX_ACTIONS`.
    """

    def __init__(self, space: spaces.Dict | spaces.Tuple, version: int) -> None:
        self.space = space
        leaves = {path: _simple(leaf, version, _dotted(ACTION, path)) for path, leaf in _leaves(space)}
        _require_usable(space, leaves)
        placed, (column, output, entry) = {}, (0, 0, 0)
        for path in sorted(leaves, key=lambda path: isinstance(leaves[path], Continuous)):
            part = placed[path] = ActionPart.at(path, leaves[path], column, output, entry)
            column, output, entry = part.columns.stop, part.outputs.stop, part.entries.stop
        self.parts = tuple(placed[path] for path in leaves)
        self.size, self.width, self.nbytes = output, column, 4 * column
        self.choices = _AllChoices(space, self.parts) if entry else None

    def split(self, actions: Array) -> list[Array]:
        return [
            actions[:, part.columns].astype(np.int64 if isinstance(part.actions, Choices) else np.float32)
            for part in self.parts
        ]

    def join(self, pieces: Sequence[Array]) -> Array:
        actions = np.empty((len(pieces[0]), self.width), np.float32)
        for part, piece in zip(self.parts, pieces, strict=True):
            actions[:, part.columns] = piece.reshape(len(piece), -1)
        return actions

    def nest(self, values: Sequence[Any]) -> Any:
        return _nest(self.space, iter(values))

    def decode(self, actions: Array) -> Any:
        return self.nest(self.decode_parts(actions))

    def pack(self, actions: Array) -> Array:
        return actions

    def unpack(self, packed: Array) -> list[Any]:
        parts = [
            # A Box's values are arrays even if it has no axes.
            [values[row, ...] for row in range(len(values))]
            if isinstance(part.actions, Continuous)
            else values
            for part, values in zip(
                self.parts, self.decode_parts(packed.reshape(-1, self.width)), strict=True
            )
        ]
        return [self.nest(values) for values in zip(*parts, strict=True)]


class _AllChoices(Choices):
    """The discrete parts side by side. Their mask is nested as the actions are, or is one flat array."""

    def __init__(self, space: spaces.Space[Any], parts: Sequence[ActionPart]) -> None:
        self._whole = space
        self._parts = [(part, part.actions) for part in parts if isinstance(part.actions, Choices)]
        super().__init__(spaces.MultiDiscrete(np.concatenate([own.sizes for _, own in self._parts])))
        self.mask_entries = sum(own.mask_entries for _, own in self._parts)

    def read_mask(self, mask: Any) -> Array:
        given = dict(_masks_by_path(self._whole, mask)) if _is_nested(mask) else self._cut(mask)
        legal = np.ones(self.size, np.bool_)
        for part, own in self._parts:
            if part.path in given:
                try:
                    legal[part.outputs] = own.read_mask(given[part.path])
                except BadValue as bad:
                    raise BadValue(_dotted(MASK, part.path), bad.problem) from None
        return legal

    def _cut(self, mask: Any) -> dict[Path, Array]:
        flat = flatten_mask(mask)
        if flat.size != self.mask_entries:
            needs = ", ".join(f"{own.mask_entries} for {part.name}" for part, own in self._parts)
            raise BadValue(MASK, f"has {flat.size} entries, but needs {needs}")
        return {part.path: flat[part.entries] for part, _ in self._parts}

    def write_mask(self, legal: Array) -> Array:
        return np.concatenate([own.write_mask(legal[part.outputs]) for part, own in self._parts])

    def check_masks(self, masks: Array) -> None:
        try:
            super().check_masks(masks)
        except BadValue:
            for part, own in self._parts:
                try:
                    own.check_masks(masks[:, part.outputs])
                except BadValue as bad:
                    raise BadValue(_dotted(MASK, part.path), bad.problem, bad.row) from None
            raise


def _simple(space: spaces.Space[Any], version: int, name: str) -> Choices | Continuous:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Choices(space)
    if isinstance(space, spaces.Box):
        return Continuous(space, version)
    raise ConfigError(
        f"{name} is a {type(space).__name__} space, which covey cannot act in. "
        "Use Discrete, MultiDiscrete, MultiBinary or Box, nested in Dict or Tuple as you like."
    )


def _require_usable(space: spaces.Space[Any], leaves: Mapping[Path, Choices | Continuous]) -> None:
    if not leaves:
        raise ConfigError(f"The action space {space} is empty. Give it at least one part.")
    for key in itertools.chain(*leaves):
        if not isinstance(key, str | int | np.integer):
            raise ConfigError(f"The action space has the key {key!r}. Use strings or whole numbers as keys.")
    if len({_dotted("", path) for path in leaves}) < len(leaves):
        raise ConfigError("Two parts of the action have the same dotted name. Rename one of the keys.")
    for path, leaf in leaves.items():
        if not leaf.size:
            raise ConfigError(f"{_dotted(ACTION, path)} holds no values. Leave it out of the action space.")


def _dotted(root: str, path: Path) -> str:
    return ".".join(map(str, (root, *path)))


def _children(space: spaces.Dict | spaces.Tuple) -> dict[Any, spaces.Space[Any]]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in _children(space).items():
            yield from _leaves(child, (*path, key))
    else:
        yield path, space


def _nest(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([_nest(child, values) for child in space.spaces])
    return next(values)


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)))


def _masks_by_path(space: spaces.Space[Any], mask: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A part whose mask is None or left out is free."""
    if mask is None:
        return
    if isinstance(space, spaces.Box):
        raise BadValue(_dotted(MASK, path), "cannot apply to a Box, whose mask must be None")
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, mask
        return
    children = _children(space)
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list) and len(mask) == len(children):
        mask = dict(enumerate(mask))
    if not isinstance(mask, Mapping):
        form = "a dict by the actions' keys" if isinstance(space, spaces.Dict) else f"{len(children)} masks"
        raise BadValue(_dotted(MASK, path), f"must be {form}, with None for a part that has no mask")
    for key, own in mask.items():
        if key not in children:
            keys = ", ".join(map(repr, children))
            raise BadValue(_dotted(MASK, path), f"has the key {key!r}, and the actions have {keys}")
        yield from _masks_by_path(children[key], own, (*path, key))
