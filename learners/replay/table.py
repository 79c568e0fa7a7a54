"""A replay table: ring storage and a sampler."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from covey.common.state import Array, Columns
from covey.learners.replay.ring import Ring
from covey.learners.replay.tree import SumTree

SMALLEST_PRIORITY = 1e-6
"""So that no item becomes impossible to draw."""


class TableSample(NamedTuple):
    items: Columns
    keys: Array
    """What `update_priorities` knows the items by."""
    probabilities: Array
    """Each item's chance in one draw."""


class Table:
    """The newest `capacity` items, drawn with replacement.

    Draws are uniform, or with a `priority_exponent` in proportion to priority to that power (Schaul
    et al., 2016). A new item gets the highest priority in the table.
    """

    def __init__(
        self, capacity: int, seed: int | None = None, priority_exponent: float | None = None
    ) -> None:
        self.ring = Ring(capacity)
        self.generator = np.random.default_rng(seed)
        if priority_exponent is not None and not priority_exponent >= 0:
            raise ValueError(f"priority_exponent must be at least 0, not {priority_exponent}.")
        self._exponent = priority_exponent or 0.0
        self._tree = None if priority_exponent is None else SumTree(capacity)

    @property
    def capacity(self) -> int:
        return self.ring.capacity

    @property
    def size(self) -> int:
        return self.ring.size

    def __len__(self) -> int:
        return self.size

    @property
    def is_full(self) -> bool:
        return self.size == self.capacity

    @property
    def mass(self) -> float:
        """The sum of what draws are proportional to; the size, if they are uniform."""
        return self.size if self._tree is None else self._tree.total

    def add(self, items: Mapping[str, ArrayLike]) -> Array:
        """Add a batch of items, with one row each in every column. Returns their keys."""
        first = self.ring.added
        self.ring.add({name: np.asarray(column) for name, column in items.items()})
        keys = np.arange(first, self.ring.added)
        if self._tree is not None:
            slots = keys[-self.capacity :] % self.capacity
            self._tree.set(slots, 0.0)  # An evicted item must not pass its priority on.
            self._tree.set(slots, self._tree.largest or 1.0)
        return keys

    def sample(self, batch_size: int) -> TableSample:
        if batch_size < 1:
            raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
        if not self.size:
            raise ValueError("The table is empty. Add items before you sample.")
        oldest = self.ring.oldest
        if self._tree is None:
            keys = oldest + self.generator.integers(self.size, size=batch_size)
            return TableSample(self.ring.get(keys), keys, np.full(batch_size, 1 / self.size))
        total = self._tree.total
        slots = self._tree.find(self.generator.random(batch_size) * total)
        keys = oldest + (slots - oldest) % self.capacity
        return TableSample(self.ring.get(keys), keys, self._tree.get(slots) / total)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Keys of items that have been evicted are passed over."""
        keys, priorities = np.asarray(keys, np.int64), np.asarray(priorities, np.float64)
        if keys.shape != priorities.shape:
            raise ValueError(
                f"There are keys of shape {keys.shape}, but priorities of shape {priorities.shape}."
            )
        if not (np.isfinite(priorities) & (priorities >= 0)).all():
            raise ValueError("Priorities must be finite and at least 0.")
        self.set_masses(keys, to_masses(priorities, self._exponent))

    def masses(self) -> Array | None:
        """Every item's priority to the exponent, oldest first."""
        slots = np.arange(self.ring.oldest, self.ring.added) % self.capacity
        return None if self._tree is None else self._tree.get(slots)

    def set_masses(self, keys: Array, masses: Array) -> None:
        if self._tree is None:
            raise ValueError("This table is uniform. Create it with a priority_exponent.")
        present = (keys >= self.ring.oldest) & (keys < self.ring.added)
        self._tree.set(keys[present] % self.capacity, masses[present])

    def clear(self) -> None:
        self.ring.clear()
        if self._tree is not None:
            self._tree = SumTree(self.capacity)


def to_masses(priorities: Array, exponent: float) -> Array:
    masses: Array = np.maximum(priorities.astype(np.float64), SMALLEST_PRIORITY) ** exponent
    return masses
