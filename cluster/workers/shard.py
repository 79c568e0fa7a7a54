"""A replay shard's place in a round. It does without torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.cluster.planning.sizes import require_replay_fits
from covey.cluster.workers.messages import ShardState
from covey.common.state import State
from covey.learners.replay.shard import Priorities, Shard, ShardSpec
from covey.learners.replay.spec import MAX_ENVS, Sample

if TYPE_CHECKING:
    from covey.actors.envs.calls import EnvCall
    from covey.cluster.workers.relabelling import Relabelling


class ShardWorker:
    def __init__(
        self, spec: ShardSpec, index: int, transition_bytes: int, relabelling: "Relabelling | None" = None
    ) -> None:
        require_replay_fits(spec.capacity, transition_bytes, f"Shard {index}")
        self._index, self._relabelling = index, relabelling
        self._shard = Shard(spec, relabelling.open() if relabelling else None)
        self.add = self._shard.add
        self.stage, self.resume, self.load = self._shard.stage, self._shard.resume, self._shard.load

    def advance(
        self, round_: int, updates: int, share: int, priorities: list[Priorities] | None
    ) -> tuple[None, Sample | None]:
        """Commit the round, apply the priorities that are due, and draw for the round's updates."""
        self._shard.commit(round_)
        if priorities is not None:
            self._shard.table.update_priorities(*priorities[self._index])
        return None, self._shard.sample(updates, share) if updates else None

    def draw(
        self, updates: int, share: int, due: Sequence[tuple[int, list[Priorities]]]
    ) -> tuple[None, Sample]:
        """Apply priorities and draw, at any time. Each of `due` has this shard's index in its priorities."""
        for place, by_shard in due:
            self._shard.table.update_priorities(*by_shard[place])
        return None, self._shard.sample(updates, share)

    def snapshot(self, saved_until: Mapping[str, int]) -> tuple[list[Any], ShardState]:
        """The spans of each piece that has yet to be saved, and the rest of the shard's state."""
        state, ring = self._shard.snapshot(saved_until), self._shard.table.ring
        slots = np.arange(ring.oldest, ring.added) % ring.capacity
        envs = ring.columns["stream"][slots] % MAX_ENVS if ring.size else slots
        return state.pop("pieces"), ShardState(**state, items_by_env=np.bincount(envs))

    def piece(self, index: int) -> tuple[None, State]:
        return None, self._shard.piece(index)

    def call_envs(self, call: "EnvCall") -> None:
        if self._relabelling:
            self._relabelling.call(call)

    def close(self) -> None:
        if self._relabelling:
            self._relabelling.close()
