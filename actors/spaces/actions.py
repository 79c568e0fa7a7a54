"""Between what a policy gives (indices from 0, or numbers near [-1, 1]) and the env's own actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.state import Array

MASK = "action_mask"
MAX_ACTIONS = 1_000_000


class Choices:
    """Discrete, MultiDiscrete or MultiBinary actions: one choice per dimension."""

    def __init__(self, space: "spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary") -> None:
        self.space = space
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

    def decode(self, actions: Array) -> Array:
        decoded: Array = actions.reshape(len(actions), *self.start.shape) + self.start
        return decoded.astype(self.space.dtype, copy=False)

    def read_mask(self, mask: Any) -> Array:
        """A mask in Gymnasium's form, or flat, as one flag per choice."""
        try:
            flat = _flatten(mask)
        except (TypeError, ValueError):
            raise BadValue(MASK, f"is not an array of flags: {mask!r:.60}") from None
        if self.has_bits:
            if (
                flat.size != len(self.sizes)
                or flat.dtype.kind not in "iu"
                or not np.isin(flat, (0, 1, 2)).all()
            ):
                raise BadValue(
                    MASK, "of a MultiBinary needs an integer per bit: 0 for off, 1 for on, 2 for free"
                )
            return np.stack([flat != 1, flat != 0], axis=1).ravel()
        if flat.size != self.size:
            raise BadValue(MASK, f"has {flat.size} entries, but the action space has {self.size} choices")
        if flat.dtype == np.bool_:
            return flat
        legal: Array = flat == 1
        if np.count_nonzero(legal) != np.count_nonzero(flat):
            raise BadValue(MASK, "holds values other than 0 (illegal) and 1 (legal)")
        return legal

    def check_masks(self, masks: Array) -> None:
        has_choice = np.logical_or.reduceat(masks, self.offsets, axis=1)
        if not has_choice.all():
            raise BadValue(MASK, "has no legal action", row=int(np.argwhere(~has_choice)[0, 0]))


def row_of(batch: Any, row: int) -> Any:
    """One env's share of a batch, which is an array, a list, or dicts and tuples of those."""
    if isinstance(batch, Mapping):  # In a vector env's info, `_key` says which envs gave `key`.
        keys = [key for key in batch if not (str(key).startswith("_") and str(key)[1:] in batch)]
        return {
            key: row_of(batch[key], row) for key in keys if f"_{key}" not in batch or batch[f"_{key}"][row]
        }
    return tuple(row_of(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


def _flatten(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    flat = np.asarray(mask).ravel()
    if flat.dtype.kind not in "biuf":
        raise TypeError
    return flat


class Continuous:
    """Box actions: the env gets `middle + reach * action`, clipped to its bounds.

    [-1, 1] spans a dimension with two bounds. Any other is not stretched, but is moved inside its bound.
    """

    def __init__(self, space: spaces.Box, version: int = 2) -> None:
        self.space = space
        self.size = space.low.size
        self.low, self.high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._is_whole, self._is_strict = space.low.dtype.kind != "f", version > 1
        infinity = _stands_for_infinity(space.low.dtype) if version > 1 else 1e30
        has_low, has_high = self.low > -infinity, self.high < infinity
        low, high = np.where(has_low & has_high, self.low, -1.0), np.where(has_low & has_high, self.high, 1.0)
        self.middle, self.reach = (low + high) / 2, (high - low) / 2
        if version > 1:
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
        if self._is_whole and self._is_strict:  # Float64 rounds bounds beyond 2**53.
            decoded = np.clip(decoded, self.space.low, self.space.high)
        return decoded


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


def actions_of(space: spaces.Space[Any], version: int) -> Choices | Continuous:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Choices(space)
    if isinstance(space, spaces.Box):
        return Continuous(space, version)
    raise ConfigError(
        f"The action space is a {type(space).__name__} space, which covey cannot act in. "
        "Use Discrete, MultiDiscrete, MultiBinary or Box."
    )
