"""Between what a policy gives (indices from 0, or numbers near [-1, 1]) and the env's own actions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.nesting import Path, dotted
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.state import Array

ACTION, MASK = "action", "action_mask"
MAX_ACTIONS = 1_000_000

DiscreteSpace: TypeAlias = "spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary"


@dataclass(frozen=True, eq=False)
class ActionPart:
    """One leaf of an action space, and where it lies among the others."""

    path: Path
    actions: "Choices | Continuous"
    columns: slice
    """In the action that a policy gives."""
    outputs: slice
    """In a policy's logits and means, in its noise, and for choices in the flags of a mask."""
    entries: slice
    """In a flat mask of Gymnasium's form."""

    @classmethod
    def at(
        cls, path: Path, actions: "Choices | Continuous", column: int = 0, output: int = 0, entry: int = 0
    ) -> "ActionPart":
        entries = actions.mask_entries if isinstance(actions, Choices) else 0
        spans = ((column, actions.width), (output, actions.size), (entry, entries))
        return cls(path, actions, *(slice(first, first + length) for first, length in spans))

    @property
    def name(self) -> str:
        return dotted(ACTION, self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.actions.space.shape or ()


class Actions(ABC):
    """An action space. A policy's actions are one array [rows, ...], which `decode` makes the env's."""

    size: int
    """How many logits and means a policy needs."""
    width: int
    """How many numbers a policy's action has."""
    nbytes: int
    parts: tuple[ActionPart, ...]
    choices: "Choices | None"
    """What a mask applies to."""

    @property
    def has_box(self) -> bool:
        return self.box_size > 0

    @property
    def box_size(self) -> int:
        return sum(part.actions.size for part in self.parts if isinstance(part.actions, Continuous))

    @property
    def is_bounded(self) -> bool:
        """Whether [-1, 1] reaches every value of its Boxes."""
        return all(part.actions.has_bounds for part in self.parts if isinstance(part.actions, Continuous))

    @abstractmethod
    def decode(self, actions: Array) -> Any:
        """Batched as a vector env takes them."""

    @abstractmethod
    def random(self, legal: Array | None, count: int, generator: np.random.Generator) -> Array:
        """Uniform among the legal actions, in the form that a policy gives."""

    def decode_parts(self, actions: Array) -> list[Array]:
        return [part.actions.decode(own) for part, own in zip(self.parts, self.split(actions), strict=True)]

    def split(self, actions: Array) -> list[Array]:
        """A policy's actions, for each part."""
        return [actions]

    def join(self, pieces: Sequence[Array]) -> Array:
        """The inverse of `split`."""
        return pieces[0]

    def nest(self, values: Sequence[Any]) -> Any:
        """A value for each part, nested as the space is."""
        return values[0]

    def pack(self, actions: Array) -> Array:
        """A policy's actions as the one array in which envs log them, for checkpoints to hold."""
        packed: Array = self.decode(actions)
        return packed

    def unpack(self, packed: Array) -> Array | list[Any]:
        """The action of each row, as one env takes it."""
        return packed


class Choices(Actions):
    """Discrete, MultiDiscrete or MultiBinary actions: one choice per dimension."""

    def __init__(self, space: DiscreteSpace, path: Path = ()) -> None:
        self.space, self._mask_name = space, dotted(MASK, path)
        self.has_bits = isinstance(space, spaces.MultiBinary)
        if isinstance(space, spaces.MultiBinary):
            sizes, start = np.full(space.shape, 2), np.zeros(space.shape)
        else:
            sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            start = np.asarray(space.start)
        self.sizes = sizes.astype(np.int64).ravel()
        self.size = int(self.sizes.sum())
        if self.size > MAX_ACTIONS:
            raise ConfigError(
                f"The action space has {self.size:,} choices, and the limit is {MAX_ACTIONS:,}. "
                "Split it into a MultiDiscrete."
            )
        self.start = start.astype(np.int64)
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self.width, self.nbytes = len(self.sizes), 8 * len(self.sizes)
        self.mask_entries = self.width if self.has_bits else self.size
        self.choices, self.parts = self, (ActionPart.at((), self),)

    def decode(self, actions: Array) -> Array:
        decoded: Array = actions.reshape(len(actions), *self.start.shape) + self.start
        return decoded.astype(self.space.dtype, copy=False)

    def random(self, legal: Array | None, count: int, generator: np.random.Generator) -> Array:
        scores = (1 + generator.random((count, self.size))) * (True if legal is None else legal)
        return np.stack([part.argmax(1) for part in np.split(scores, self.offsets[1:], axis=1)], axis=1)

    def read_mask(self, mask: Any) -> Array:
        """A mask in Gymnasium's form, or flat, as one flag per choice."""
        name = self._mask_name
        flat = flatten_mask(mask, name)
        if self.has_bits:
            if flat.size != self.width or flat.dtype.kind not in "iu" or not np.isin(flat, (0, 1, 2)).all():
                raise BadValue(
                    name, "of a MultiBinary needs an integer per bit: 0 for off, 1 for on, 2 for free"
                )
            return np.stack([flat != 1, flat != 0], axis=1).ravel()
        if flat.size != self.size:
            raise BadValue(name, f"has {flat.size} entries, but the action space has {self.size} choices")
        if flat.dtype == np.bool_:
            return flat
        legal: Array = flat == 1
        if np.count_nonzero(legal) != np.count_nonzero(flat):
            raise BadValue(name, "holds values other than 0 (illegal) and 1 (legal)")
        return legal

    def write_mask(self, legal: Array) -> Array:
        """The inverse of `read_mask`: flat, in Gymnasium's form."""
        return np.where(legal[::2], 2 * legal[1::2], 1) if self.has_bits else legal

    def check_masks(self, masks: Array, field: str = "") -> None:
        has_choice = np.logical_or.reduceat(masks, self.offsets, axis=1)
        if not has_choice.all():
            raise BadValue(
                field or self._mask_name, "has no legal action", int(np.argwhere(~has_choice)[0, 0])
            )


def row_of(batch: Any, row: int) -> Any:
    """One env's share of a batch, which is an array, a list, or dicts and tuples of those."""
    if isinstance(batch, Mapping):  # In a vector env's info, `_key` says which envs gave `key`.
        keys = [key for key in batch if not (str(key).startswith("_") and str(key)[1:] in batch)]
        return {
            key: row_of(batch[key], row) for key in keys if f"_{key}" not in batch or batch[f"_{key}"][row]
        }
    return tuple(row_of(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


def flatten_mask(mask: Any, name: str = MASK) -> Array:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([flatten_mask(part, name) for part in mask])
    try:
        flat = np.asarray(mask).ravel()
        if flat.dtype.kind in "biuf":
            return flat
    except (TypeError, ValueError):
        pass
    raise BadValue(name, f"is not an array of flags: {mask!r:.60}")


class Continuous(Actions):
    """Box actions: the env gets `middle + reach * action`, clipped to its bounds.

    [-1, 1] spans a dimension with two bounds. Any other is not stretched; `shift` moves it inside its own.
    """

    def __init__(self, space: spaces.Box, shift: bool = True) -> None:
        self.space = space
        self.size = self.width = space.low.size
        self.nbytes, self.choices, self.parts = 4 * self.size, None, (ActionPart.at((), self),)
        self.low, self.high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._is_whole = space.low.dtype.kind != "f"
        infinity = _stands_for_infinity(space.low.dtype) if shift else 1e30
        has_low, has_high = self.low > -infinity, self.high < infinity
        self.has_bounds = bool((has_low & has_high).all())
        low, high = np.where(has_low & has_high, self.low, -1.0), np.where(has_low & has_high, self.high, 1.0)
        self.middle, self.reach = (low + high) / 2, (high - low) / 2
        if shift:
            # Beside a large bound, a step of 1 would be lost to rounding.
            precision = 64 * float(np.finfo(np.float64 if self._is_whole else space.low.dtype).eps)
            for is_moved, bound, inward in (
                (has_low & ~has_high & (self.low > -1), self.low, 1),
                (has_high & ~has_low & (self.high < 1), self.high, -1),
            ):
                edge = np.where(is_moved, bound, 0)
                self.reach = np.where(is_moved, np.maximum(1, precision * np.abs(edge)), self.reach)
                self.middle = np.where(is_moved, edge + inward * self.reach, self.middle)
        least, most = _castable_range(space.low.dtype)
        self.low, self.high = self.low.clip(least, most), self.high.clip(least, most)

    def decode(self, actions: Array) -> Array:
        scaled = self.middle + self.reach * actions.reshape(len(actions), *self.space.shape)
        if self._is_whole:
            scaled = np.rint(scaled)
        decoded: Array = np.clip(scaled, self.low, self.high).astype(self.space.dtype)
        if self._is_whole:  # Float64 rounds bounds beyond 2**53.
            decoded = np.clip(decoded, self.space.low, self.space.high)
        return decoded

    def random(self, legal: Array | None, count: int, generator: np.random.Generator) -> Array:
        return generator.uniform(-1, 1, (count, self.size)).astype(np.float32)


def _stands_for_infinity(dtype: np.dtype[Any]) -> float:
    """Many envs write "unbounded" as their type's largest value, and Gymnasium does so for integers."""
    if dtype.kind == "f":
        return 1e30 if dtype.itemsize > 2 else float(np.finfo(dtype).max)
    return np.iinfo(dtype).max / 2 if dtype.itemsize >= 4 else np.inf


def _castable_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The float64 values that become `dtype` without overflow."""
    if dtype.kind == "b":
        return 0.0, 1.0
    if dtype.kind == "f":
        largest = float(np.finfo(dtype if dtype.itemsize < 8 else np.float64).max)
        return -largest, largest
    limits = np.iinfo(dtype)
    return float(limits.min), float(np.floor(np.nextafter(float(limits.max + 1), 0)))
