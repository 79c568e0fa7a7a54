"""When time alone makes a checkpoint due."""

import math
from time import monotonic


class CheckpointClock:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds or math.inf
        self.restart()

    def restart(self) -> None:
        """All work so far is in a checkpoint."""
        self._saved_at = self._round_ended_at = monotonic()
        self._round_seconds: float | None = None

    def end_round(self) -> None:
        now = monotonic()
        self._round_seconds, self._round_ended_at = now - self._round_ended_at, now

    def is_due_within(self, share: float) -> bool:
        """Whether another round like the last would leave more than that share of the time unsaved."""
        if self._round_seconds is None:
            return False
        return monotonic() - self._saved_at + self._round_seconds >= share * self._seconds

    @property
    def is_due(self) -> bool:
        return self.is_due_within(1.0)
