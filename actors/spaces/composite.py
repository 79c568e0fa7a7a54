"""Dict and Tuple actions, which may mix choices and amounts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.actions import ACTION, MASK, ActionPart, Actions, Choices, Continuous, flatten_mask
from covey.actors.spaces.nesting import Nested, Path, children, dotted, leaves, nest
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.state import Array


def actions_of(space: spaces.Space[Any], shift: bool = True) -> Actions:
    return Composite(space, shift) if isinstance(space, Nested) else _leaf_actions(space, (), shift)


class Composite(Actions):
    """A policy gives one float32 row for it: the indices of all choices, and then all amounts.

    Float32 holds every index, since there are at most `MAX_ACTIONS`.
    """

    def __init__(self, space: Nested, shift: bool) -> None:
        self.space = space
        own = {path: _leaf_actions(leaf, path, shift) for path, leaf in leaves(space, ACTION).items()}
        if not own:
            raise ConfigError(f"The action space {space} is empty. Give it at least one part.")
        placed, (column, output, entry) = {}, (0, 0, 0)
        for path in sorted(own, key=lambda path: isinstance(own[path], Continuous)):
            if not own[path].size:
                raise ConfigError(
                    f"{dotted(ACTION, path)} holds no values. Leave it out of the action space."
                )
            part = placed[path] = ActionPart.at(path, own[path], column, output, entry)
            column, output, entry = part.columns.stop, part.outputs.stop, part.entries.stop
        self.parts = tuple(placed[path] for path in own)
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
        return nest(self.space, iter(values))

    def decode(self, actions: Array) -> Any:
        return self.nest(self.decode_parts(actions))

    def random(self, legal: Array | None, count: int, generator: np.random.Generator) -> Array:
        masks = [None if legal is None else legal[..., part.outputs] for part in self.parts]
        pairs = zip(self.parts, masks, strict=True)
        return self.join([part.actions.random(mask, count, generator) for part, mask in pairs])

    def pack(self, actions: Array) -> Array:
        return actions

    def unpack(self, packed: Array) -> list[Any]:
        decoded = self.decode_parts(packed.reshape(-1, self.width))
        # The Ellipsis keeps a Box's value an array, even if it has no axes.
        rests = [(...,) if isinstance(part.actions, Continuous) else () for part in self.parts]
        return [
            self.nest([values[row, *rest] for values, rest in zip(decoded, rests, strict=True)])
            for row in range(len(decoded[0]))
        ]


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
                legal[part.outputs] = own.read_mask(given[part.path])
        return legal

    def _cut(self, mask: Any) -> dict[Path, Array]:
        flat = flatten_mask(mask)
        if flat.size != self.mask_entries:
            needs = ", ".join(f"{own.mask_entries} for {part.name}" for part, own in self._parts)
            raise BadValue(MASK, f"has {flat.size} entries, but needs {needs}")
        return {part.path: flat[part.entries] for part, _ in self._parts}

    def write_mask(self, legal: Array) -> Array:
        return np.concatenate([own.write_mask(legal[part.outputs]) for part, own in self._parts])

    def check_masks(self, masks: Array, field: str = "") -> None:
        if not np.logical_or.reduceat(masks, self.offsets, axis=1).all():
            for part, own in self._parts:  # So that the error names the part.
                own.check_masks(masks[:, part.outputs], field)


def _leaf_actions(space: spaces.Space[Any], path: Path, shift: bool) -> Choices | Continuous:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Choices(space, path)
    if isinstance(space, spaces.Box):
        return Continuous(space, shift)
    name = dotted(ACTION, path) if path else "The action space"
    raise ConfigError(
        f"{name} is a {type(space).__name__} space, which covey cannot act in. "
        "Use Discrete, MultiDiscrete, MultiBinary or Box, nested in Dict or Tuple as you like."
    )


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)))


def _masks_by_path(space: spaces.Space[Any], mask: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A part whose mask is None or left out is free."""
    if mask is None:
        return
    if isinstance(space, spaces.Box):
        raise BadValue(dotted(MASK, path), "cannot apply to a Box, whose mask must be None")
    if not isinstance(space, Nested):
        yield path, mask
        return
    inner = children(space)
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list) and len(mask) == len(inner):
        mask = dict(enumerate(mask))
    if not isinstance(mask, Mapping):
        form = "a dict by the actions' keys" if isinstance(space, spaces.Dict) else f"{len(inner)} masks"
        raise BadValue(dotted(MASK, path), f"must be {form}, with None for a part that has no mask")
    for key, own in mask.items():
        if key not in inner:
            keys = ", ".join(map(repr, inner))
            raise BadValue(dotted(MASK, path), f"has the key {key!r}, and the actions have {keys}")
        yield from _masks_by_path(inner[key], own, (*path, key))
