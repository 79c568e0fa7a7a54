"""The replay ratio in lockstep: inserts earn samples, and what is not spent is carried over."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.learners.replay.spec import ReplaySpec


@dataclass
class RateLimiter:
    inserted: int = 0
    samples: float = 0.0

    def earn(self, spec: ReplaySpec, inserts: int) -> None:
        paying = min(inserts, max(0, self.inserted + inserts - spec.warmup))
        self.inserted += inserts
        self.samples += paying * spec.samples_per_insert

    def spend(self, spec: ReplaySpec, shard_sizes: Sequence[int]) -> int:
        """How many updates to make now. Every shard has a share in each, so none may be empty."""
        updates = int(self.samples // spec.batch_size) if all(shard_sizes) else 0
        self.samples -= updates * spec.batch_size
        return updates
