"""Loading a saved replay into the shards, piece by piece, whatever their number now is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.cluster.rundir.manifest import SavedShard
from covey.cluster.rundir.storage import Storage
from covey.cluster.workers.messages import ShardState
from covey.common.state import Array, State, take
from covey.learners.replay.shard import ITEMS
from covey.learners.replay.spec import apportion, shard_of
from covey.learners.replay.table import to_masses


@dataclass(frozen=True)
class SavedReplay:
    storage: Storage
    shards: Sequence[SavedShard]
    states: Sequence[ShardState]

    @property
    def capacities(self) -> list[int]:
        return [state.capacity for state in self.states]

    @property
    def own_sizes(self) -> list[int]:
        return [state.live[ITEMS][1] - state.live[ITEMS][0] for state in self.states]

    def with_priorities(self, pending: Sequence[Any], exponent: float) -> "SavedReplay":
        """With the pending priorities applied, since their keys mean nothing to other shards."""
        states = list(self.states)
        for by_shard in filter(None, pending):
            for index, (keys, priorities) in enumerate(by_shard):
                oldest, masses = states[index].live[ITEMS][0], np.array(states[index].masses)
                masses[keys[keys >= oldest] - oldest] = to_masses(priorities[keys >= oldest], exponent)
                states[index] = replace(states[index], masses=masses)
        return replace(self, states=states)

    def pieces(self) -> Iterator[list[State]]:
        """The live spans of each piece. The shards take turns, so older rows come first on the whole."""
        turns = [
            (number / len(shard.pieces), index, piece)
            for index, shard in enumerate(self.shards)
            for number, piece in enumerate(shard.pieces)
        ]
        for _, index, piece in sorted(turns, key=lambda turn: turn[:2]):
            spans = (_live_part(span, self.states[index]) for span in piece.file.state(self.storage)["spans"])
            yield [span for span in spans if span]

    def sizes(self, total_envs: int, shards: int) -> list[int]:
        """How many items each of the new shards will get."""
        sizes = np.zeros(shards, np.int64)
        for streams, counts in self._items_by_stream():
            np.add.at(sizes, shard_of(streams, total_envs, shards), counts)
        return sizes.tolist()

    def _items_by_stream(self) -> Iterator[tuple[Array, Array | int]]:
        counted = [state.items_by_env for state in self.states if state.items_by_env is not None]
        if len(counted) == len(self.states):
            yield from ((np.arange(len(counts)), counts) for counts in counted)
            return
        for spans in self.pieces():  # Without counts, the rows have to be read for them.
            yield from ((span["rows"]["stream"], 1) for span in spans if span["ring"] == ITEMS)


def _live_part(span: State, shard: ShardState) -> State | None:
    if span["ring"] not in shard.live:
        return None
    oldest = shard.live[span["ring"]][0]
    start, stop = max(span["start"], oldest), span["start"] + len(next(iter(span["rows"].values())))
    if start >= stop:
        return None
    masses = shard.masses if span["ring"] == ITEMS else None
    return {
        **span,
        "start": start,
        "rows": take(span["rows"], slice(start - span["start"], None)),
        "masses": None if masses is None else masses[start - oldest : stop - oldest],
    }


def route(spans: Sequence[State], total_envs: int, shards: int) -> dict[int, list[State]]:
    """Whole env streams go to the shard that their env now feeds."""
    routed: dict[int, list[State]] = {}
    for span in spans:
        if span["ring"] != ITEMS:
            routed.setdefault(int(shard_of(np.array(int(span["ring"])), total_envs, shards)), []).append(span)
            continue
        homes = shard_of(span["rows"]["stream"], total_envs, shards)
        for shard in np.unique(homes).tolist():
            masses = None if span["masses"] is None else span["masses"][homes == shard]
            routed.setdefault(shard, []).append(
                {**span, "rows": take(span["rows"], homes == shard), "masses": masses}
            )
    return routed


def capacities(total: int, envs: Array, sizes: Sequence[int]) -> list[int]:
    """Each shard's share of the capacity: by its envs, but never less than the saved items that it gets."""
    fair = [1 + share for share in apportion(total - len(envs), envs)]
    floors = np.maximum(sizes, 1)
    if (floors <= fair).all() or floors.sum() > total:
        return fair
    spare = np.maximum(np.subtract(fair, floors), 0)
    return (floors + apportion(total - int(floors.sum()), spare)).tolist()  # type: ignore[no-any-return]
