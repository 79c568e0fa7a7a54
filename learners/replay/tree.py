"""A sum tree, and a max tree beside it, that work on whole batches."""

import numpy as np

from covey.common.state import Array

FANOUT = 16
"""Wide and shallow, since NumPy's cost is mostly per call."""


class SumTree:
    """Non-negative values. A node is always recomputed from its children, so rounding never builds up."""

    def __init__(self, size: int) -> None:
        self._sums: list[Array] = []
        while not self._sums or size > 1:
            size = -(-size // FANOUT)
            self._sums.append(np.zeros((size, FANOUT)))
        self._maxima = [self._sums[0], *map(np.zeros_like, self._sums[1:])]

    @property
    def total(self) -> float:
        return float(self._sums[-1].sum())

    @property
    def largest(self) -> float:
        return float(self._maxima[-1].max())

    def get(self, indices: Array) -> Array:
        values: Array = self._sums[0].ravel()[indices]
        return values

    def set(self, indices: Array, values: Array | float) -> None:
        """Where an index is given twice, the later value stands."""
        self._sums[0].ravel()[indices] = values
        for level in range(1, len(self._sums)):
            indices = indices // FANOUT
            if len(indices) >= len(self._sums[level - 1]):
                indices = np.arange(len(self._sums[level - 1]))
            self._sums[level].ravel()[indices] = self._sums[level - 1].take(indices, axis=0).sum(axis=1)
            self._maxima[level].ravel()[indices] = self._maxima[level - 1].take(indices, axis=0).max(axis=1)

    def find(self, masses: Array) -> Array:
        """For each mass in [0, total], the index at which the running sum passes it. Never one of value 0."""
        nodes, rows = np.zeros(len(masses), np.int64), np.arange(len(masses))
        for level in reversed(self._sums):
            ends = level.take(nodes, axis=0).cumsum(axis=1)
            # Rounding can leave a mass at or beyond the end of its node.
            masses = np.minimum(masses, np.nextafter(ends[:, -1], 0))
            child = (ends > masses[:, None]).argmax(axis=1)
            masses = masses - np.where(child > 0, ends[rows, child - 1], 0)
            nodes = nodes * FANOUT + child
        return nodes
