"""On-policy storage."""

import numpy as np
from numpy.typing import ArrayLike

from covey.common.state import Array, Columns
from covey.learners.replay.ring import Ring
from covey.learners.returns import gae

_NEEDED = ("reward", "value", "next_value", "terminated", "truncated")


class RolloutBuffer:
    """Up to `capacity` steps, of one env or of a vector of them, as named columns.

    Every step has `reward`, `value`, `next_value`, `terminated` and `truncated`, and any other columns
    that the first one had.
    """

    def __init__(self, capacity: int) -> None:
        self._ring = Ring(capacity)

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    @property
    def size(self) -> int:
        return self._ring.size

    def __len__(self) -> int:
        return self.size

    @property
    def is_full(self) -> bool:
        return self.size == self.capacity

    def add(self, **step: ArrayLike) -> None:
        self.extend(**{name: np.asarray(value)[None] for name, value in step.items()})

    def extend(self, **steps: ArrayLike) -> None:
        """Add several steps, with time as the first axis of each column."""
        if missing := [name for name in _NEEDED if name not in steps]:
            raise ValueError(f"A step needs {', '.join(_NEEDED)}; missing: {', '.join(missing)}.")
        columns = {name: np.asarray(value) for name, value in steps.items()}
        for name in ("reward", "value", "next_value"):  # A first reward of 1 must not make it integers.
            columns[name] = columns[name].astype(np.result_type(columns[name], np.float32), copy=False)
        if self.size + len(columns["reward"]) > self.capacity:
            raise OverflowError(
                f"The rollout buffer holds {self.size} of {self.capacity} steps, and has no room for "
                f"{len(columns['reward'])} more. Call take() or clear() first."
            )
        self._ring.add(columns)

    def advantages(self, gamma: float, gae_lambda: float) -> Array:
        """GAE over the steps that are there, however few."""
        if not self.size:
            return np.zeros(0, np.float32)
        steps = self._ring.read(self._ring.oldest, self._ring.added)
        reward, value, next_value, terminated, truncated = (steps[name] for name in _NEEDED)
        return gae(reward, value, next_value, terminated, truncated, gamma, gae_lambda)

    def take(self) -> Columns:
        """All steps, oldest first. The buffer is then empty."""
        steps = self._ring.read(self._ring.oldest, self._ring.added)
        self.clear()
        return steps

    def clear(self) -> None:
        self._ring.clear()
