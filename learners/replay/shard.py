"""One shard of a replay: it stages pushes, commits them in order, and is saved in pieces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from covey.actors.rollout import GOALS
from covey.common.state import Array, Columns, State, concatenate, take
from covey.learners.replay.frames import FrameStore
from covey.learners.replay.hindsight import Hindsight
from covey.learners.replay.images import Packed
from covey.learners.replay.ring import Hold, Ring
from covey.learners.replay.spec import BETWEEN, OPENS, Between, PackedSample, Push, Sample, Sequences
from covey.learners.replay.table import Table

PIECE_BYTES = 32 * 2**20
ITEMS = "items"
"""In spans and marks, the name of the item ring. A frame ring's name is its stream's number."""
_OPTIONAL = (*BETWEEN, "memory")
"""Columns that are zeros for an item that lacks them: its later steps, and a sequence's stored state."""

Priorities = tuple[Array, Array]
"""Keys, and their new priorities."""


@dataclass(frozen=True)
class ShardSpec:
    capacity: int
    envs: int
    seed: int
    priority_exponent: float | None = None
    depth: int = 1
    stacked: tuple[str, ...] = ()
    sequences: Sequences | None = None


class Shard:
    def __init__(self, spec: ShardSpec, hindsight: Hindsight | None = None) -> None:
        self._hindsight, self._is_stacked = hindsight, spec.depth > 1
        self.table = Table(spec.capacity, spec.seed, spec.priority_exponent)
        self._sequences = spec.sequences
        frames = spec.capacity * (spec.sequences.period if spec.sequences else 1)
        self.frames = FrameStore(-(-frames // spec.envs), spec.depth, spec.stacked)
        self._is_prioritized = spec.priority_exponent is not None
        self._staged: dict[int, dict[int, Push]] = {}
        self._committed = -1
        self._feeding: dict[int, Array] = {}
        """By actor, the streams of its latest push."""
        self._idle_since: dict[int, int] = {}
        self._pieces: dict[int, list[tuple[str, Hold]]] = {}

    def stage(self, round_: int, actor: int, push: Push) -> None:
        """A push that is delivered twice counts once, whether before its round's commit or after."""
        if round_ > self._committed:
            self._staged.setdefault(round_, {})[actor] = push

    def commit(self, round_: int) -> None:
        """Add a round's pushes in actor order, whatever order they came in."""
        self._committed = round_
        for actor, push in sorted(self._staged.pop(round_).items()):
            self._store(push)
            self._feeding[actor] = push.frames.streams
        self._forget_idle_streams()

    def add(self, actor: int | None, push: Push) -> None:
        """Add a push at once. Recorded experience has no actor."""
        self._store(push)
        if actor is not None:
            self._feeding[actor] = push.frames.streams
            self._forget_idle_streams()

    def _store(self, push: Push) -> None:
        first = self.table.ring.added
        self.frames.add(push.frames)
        self._add_items(push.items)
        if push.priorities is not None and self._is_prioritized:
            self.table.update_priorities(np.arange(first, self.table.ring.added), push.priorities)

    def _forget_idle_streams(self) -> None:
        """Those of recordings, and of actors that are no more. They go when their items have gone."""
        if len(self.frames.rings) == sum(map(len, self._feeding.values())):
            return
        fed = {stream for streams in self._feeding.values() for stream in streams.tolist()}
        for stream in self.frames.rings.keys() - fed:
            if self._idle_since.setdefault(stream, self.table.ring.added) <= self.table.ring.oldest:
                self.frames.forget(stream)
                del self._idle_since[stream]
            else:
                self.frames.shrink(stream)

    def _add_items(self, items: Columns) -> None:
        ring = self.table.ring
        if ring.columns:
            ring.columns |= _blanks(items, ring.columns)
            items = items | _blanks(ring.columns, items)
        overflow = ring.size + len(items["stream"]) - ring.capacity
        if overflow > 0:
            older = [ring.read(ring.oldest, ring.oldest + min(overflow, ring.size))] if ring.size else []
            evicted = take(concatenate([*older, items]), slice(overflow))
            self.frames.release(evicted["stream"], evicted["frame"])
        self.table.add(items)

    def sample(self, updates: int, share: int) -> Sample:
        items, keys, probabilities = self.table.sample(updates * share)
        streams, first, last = (items.pop(name) for name in ("stream", "frame", "next_frame"))
        between = None
        if self._sequences:
            frames, images = self.frames.get(streams, first + np.arange(self._sequences.length + 1)[:, None])
            inputs, next_inputs = {name: column.swapaxes(0, 1).copy() for name, column in frames.items()}, {}
        else:
            later = items[BETWEEN[1]].shape[1] if BETWEEN[1] in items else 0
            numbers = np.vstack([np.minimum(first + np.arange(1 + later)[:, None], last), last])
            if self._hindsight:
                frames, images = self._relabelled(self._hindsight, streams, numbers, items)
            else:
                frames, images = self.frames.get(streams, numbers)
            frames.pop(OPENS, None)
            kept = [items.pop(name) for name in BETWEEN if name in items]
            inputs, next_inputs = take(frames, 0), take(frames, -1)
            between = Between(take(frames, slice(1, -1)), *kept) if kept else None

        def by_update(columns: Columns) -> Columns:
            return {
                name: column.reshape(updates, share, *column.shape[1:]) for name, column in columns.items()
            }

        sample = Sample(
            inputs=by_update(inputs),
            next_inputs=by_update(next_inputs),
            items=by_update(items),
            keys=keys.reshape(updates, share),
            probabilities=probabilities.reshape(updates, share),
            mass=self.table.mass,
            between=between,
        )
        return PackedSample.of(sample, images) if images else sample

    def _relabelled(
        self, hindsight: Hindsight, streams: Array, numbers: Array, items: Columns
    ) -> tuple[Columns, dict[str, Packed]]:
        """The observations `numbers` [n + 1, rows], with new goals. It changes the `items` to match."""
        first, (_, desired) = numbers[0], GOALS
        rows, origins = hindsight.choose(
            first, self.frames.episode_ends(streams, first), self.table.generator
        )
        numbers = np.vstack([numbers, first])
        numbers[:-1, rows], numbers[-1, rows] = np.minimum(numbers[:-1, rows], origins), origins
        frames, images = self.frames.get(streams, numbers)
        for name in images.keys() & GOALS:
            frames[name] = images.pop(name).unpack()[frames[name]]
        if len(rows):
            newest = [
                frames[name][:, rows, -1] if self._is_stacked else frames[name][:, rows] for name in GOALS
            ]
            goal, after_steps = newest[0][-1], [one[1:-1].swapaxes(0, 1) for one in newest]
            changed = hindsight.relabel(
                take(items, rows), after_steps[0], after_steps[1], goal, origins - first[rows]
            )
            for name, column in changed.items():
                items[name][rows] = column
            frames[desired][:, rows] = goal[:, None] if self._is_stacked else goal
        return take(frames, slice(-1)), images

    def _rings(self) -> Iterator[tuple[str, Ring, int]]:
        """Each ring's name, the ring, and the oldest of its rows that is still needed."""
        yield ITEMS, self.table.ring, self.table.ring.oldest
        for stream, ring in self.frames.rings.items():
            yield str(stream), ring, self.frames.needed_from[stream]

    def snapshot(self, saved_until: Mapping[str, int]) -> State:
        """The shard's state now. The rows not yet saved are held for `piece`, however the shard goes on.

        `pieces` has, for each piece, its spans: a ring's name, and the first key and the one after the last.
        """
        for _, ring, _ in self._rings():
            ring.holds.clear()
        pieces: list[list[tuple[str, Hold]]] = []
        room = 0
        for name, ring, needed_from in self._rings():
            start = max(needed_from, saved_until.get(name, 0))
            sizes = ring.sizes(start)
            while len(sizes):
                if room < sizes[0]:
                    pieces.append([])
                    room = max(PIECE_BYTES, sizes[0])
                count = int(np.searchsorted(sizes[: room // ring.row_bytes].cumsum(), room, "right"))
                pieces[-1].append((name, ring.hold(start, start + count)))
                start, room, sizes = start + count, room - sizes[:count].sum(), sizes[count:]
        self._pieces = dict(enumerate(pieces))
        return {
            "capacity": self.table.capacity,
            "generator": self.table.generator.bit_generator.state,
            "masses": self.table.masses(),
            "live": {name: [needed_from, ring.added] for name, ring, needed_from in self._rings()},
            "pieces": [[[name, hold.start, hold.stop] for name, hold in piece] for piece in pieces],
        }

    def piece(self, index: int) -> State:
        spans = []
        for name, hold in self._pieces.pop(index):
            rows = hold.release()
            saved = {"rows": rows} if name == ITEMS else self.frames.saved(rows)
            spans.append({"ring": name, "start": hold.start, **saved})
        return {"spans": spans}

    def load(self, spans: Sequence[State]) -> None:
        """Take saved rows back, in the order in which they were saved."""
        for span in spans:
            if span["ring"] != ITEMS:
                self.frames.load(span)
                continue
            first = self.table.ring.added
            self._add_items(span["rows"])
            if span["masses"] is not None:
                self.table.set_masses(np.arange(first, self.table.ring.added), span["masses"])

    def resume(self, first_key: int, generator: State) -> None:
        """Before `load`: go on with the saved shard's keys and draws."""
        self.table.ring.oldest = self.table.ring.added = first_key
        self.table.generator.bit_generator.state = generator


def _blanks(having: Columns, lacking: Columns) -> Columns:
    return {
        name: np.zeros((len(lacking["stream"]), *having[name].shape[1:]), having[name].dtype)
        for name in _OPTIONAL
        if name in having and name not in lacking
    }
