"""Between what a policy gives (indices from 0, or numbers near [-1, 1]) and the env's own actions."""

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


def _flatten(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    flat = np.asarray(mask).ravel()
    if flat.dtype.kind not in "biuf":
        raise TypeError
    return flat


class Continuous:
    """Box actions. [-1, 1] spans each bounded dimension; an unbounded one is not rescaled."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.size = space.low.size
        self.low, self.high = space.low.astype(np.float64), space.high.astype(np.float64)
        # Many envs write "unbounded" as the largest float.
        bounded = (self.low > -1e30) & (self.high < 1e30)
        low, high = np.where(bounded, self.low, -1.0), np.where(bounded, self.high, 1.0)
        self.middle, self.reach = (low + high) / 2, (high - low) / 2

    def decode(self, actions: Array) -> Array:
        scaled = self.middle + self.reach * actions.reshape(len(actions), *self.space.shape)
        if self.space.low.dtype.kind != "f":
            scaled = np.rint(scaled)
        decoded: Array = np.clip(scaled, self.low, self.high).astype(self.space.dtype)
        return decoded


def actions_of(space: spaces.Space[Any]) -> Choices | Continuous:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Choices(space)
    if isinstance(space, spaces.Box):
        return Continuous(space)
    raise ConfigError(
        f"The action space is a {type(space).__name__} space, which covey cannot act in. "
        "Use Discrete, MultiDiscrete, MultiBinary or Box."
    )
