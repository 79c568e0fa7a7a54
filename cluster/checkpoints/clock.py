"""When time alone makes a checkpoint due, and when one would take too much of it."""

import math
from time import monotonic

NEGLIGIBLE_SECONDS = 0.2


class CheckpointClock:
    def __init__(self, seconds: float, share: float = 1.0) -> None:
        self._seconds, self._share = seconds or math.inf, share
        self.last_round_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        """All work so far is in a checkpoint."""
        self._saved_at = self._round_ended_at = monotonic()

    def end_round(self) -> None:
        now = monotonic()
        self.last_round_seconds, self._round_ended_at = now - self._round_ended_at, now

    def affords(self, cost: float) -> bool:
        """Whether one more checkpoint of so many seconds fits the share. Half is kept for the last one."""
        is_free = self._share == 1 or cost < NEGLIGIBLE_SECONDS
        return is_free or cost <= self._share / 2 * (monotonic() - self._saved_at)

    def is_due_within(self, share: float) -> bool:
        """Whether another round like the last would leave more than that share of the time unsaved."""
        if self._round_ended_at == self._saved_at:  # No round has ended since.
            return False
        return monotonic() - self._saved_at + self.last_round_seconds >= share * self._seconds

    @property
    def is_due(self) -> bool:
        return self.is_due_within(1.0)
