"""Columnar ring storage."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from covey.common.state import Array, Columns


@dataclass(eq=False)
class Hold:
    """Rows that a checkpoint will come for. They are copied only if the ring is about to overwrite them."""

    ring: "Ring"
    start: int
    stop: int
    copy: Columns | None = None

    def release(self) -> Columns:
        if self.copy is not None:
            return self.copy
        self.ring.holds.remove(self)
        return self.ring.read(self.start, self.stop)


class Ring:
    """The newest `capacity` rows. A row's key counts the rows before it, so no key is ever used twice.

    The columns, their shapes and their types are those of the first rows added.
    """

    def __init__(self, capacity: int, first_key: int = 0) -> None:
        if not isinstance(capacity, int | np.integer) or capacity < 1:
            raise ValueError(f"The capacity must be a whole number of at least 1, not {capacity!r}.")
        self.capacity = int(capacity)
        self.oldest = self.added = first_key
        self.columns: Columns = {}
        self.holds: list[Hold] = []

    @property
    def size(self) -> int:
        return self.added - self.oldest

    @property
    def row_bytes(self) -> int:
        return sum(column[:1].nbytes for column in self.columns.values())

    def sizes(self, start: int) -> Array:
        """The bytes of each row from key `start` on, with those that a column of `bytes` refers to."""
        slots = np.arange(start, self.added) % self.capacity
        sizes = np.full(len(slots), self.row_bytes)
        for column in self.columns.values():
            if column.dtype == object:
                sizes += np.fromiter(map(len, column[slots]), np.int64, len(slots))
        return sizes

    def count(self, rows: Mapping[str, Array]) -> int:
        """How many rows these are. Raises if they do not fit the ring's columns."""
        lengths = {len(column) if column.ndim else None for column in rows.values()}
        if len(lengths) != 1 or (count := lengths.pop()) is None:
            shapes = {name: column.shape for name, column in rows.items()}
            raise ValueError(f"Columns need a first axis of one length, but have shapes {shapes}.")
        if self.columns and rows.keys() != self.columns.keys():
            raise ValueError(f"The columns are {list(self.columns)}, as in the first item, not {list(rows)}.")
        for name, stored in self.columns.items():
            given = rows[name]
            fits = given.dtype == stored.dtype or np.can_cast(given.dtype, stored.dtype, _casting(stored))
            if given.shape[1:] != stored.shape[1:] or not fits:
                raise ValueError(
                    f"Column '{name}' holds {stored.dtype} of shape {stored.shape[1:]}, as in the first row, "
                    f"and cannot take {given.dtype} of shape {given.shape[1:]}."
                )
        return count

    def add(self, rows: Mapping[str, Array]) -> None:
        count = self.count(rows)
        if not self.columns:
            self.columns = {
                name: np.empty((self.capacity, *new.shape[1:]), new.dtype) for name, new in rows.items()
            }
        self._evict_below(self.added + count - self.capacity)
        self.added += count
        kept = min(count, self.capacity)
        start = (self.added - kept) % self.capacity
        until_wrap = min(kept, self.capacity - start)
        for name, column in self.columns.items():
            new = rows[name][count - kept :]
            column[start : start + until_wrap] = new[:until_wrap]
            if kept > until_wrap:
                column[: kept - until_wrap] = new[until_wrap:]

    def _evict_below(self, key: int) -> None:
        for hold in [hold for hold in self.holds if hold.start < key]:
            hold.copy = hold.release()
        self.oldest = max(self.oldest, key)

    def get(self, keys: Array) -> Columns:
        slots = keys % self.capacity
        return {name: column.take(slots, axis=0) for name, column in self.columns.items()}

    def read(self, start: int, stop: int) -> Columns:
        return self.get(np.arange(start, stop))

    def hold(self, start: int, stop: int) -> Hold:
        self.holds.append(Hold(self, start, stop))
        return self.holds[-1]

    def resize(self, capacity: int) -> None:
        self._evict_below(self.added - capacity)
        resized = Ring(capacity, self.oldest)
        if self.columns:
            resized.add(self.read(self.oldest, self.added))
        self.capacity, self.columns = resized.capacity, resized.columns

    def clear(self) -> None:
        self._evict_below(self.added)


def _casting(stored: Array) -> "np._CastingKind":
    """Floats may lose precision, which is the user's choice. Integers may not wrap around."""
    return "same_kind" if stored.dtype.kind == "f" else "safe"
