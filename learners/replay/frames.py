"""Observations in replay: each env's frames once, in order, for as long as an item needs them."""

import math
from collections.abc import Collection

import numpy as np

from covey.common.state import Array, Columns
from covey.learners.replay.ring import Ring
from covey.learners.replay.spec import Frames

_HEADROOM = 1.02


class FrameStore:
    """One ring per stream. Episodes add frames beyond one per item, so a ring grows when it has to."""

    def __init__(self, expected_length: int, depth: int, stacked: Collection[str]) -> None:
        self._expected_length, self._depth = expected_length, depth
        self._stacked = stacked if depth > 1 else ()
        self.rings: dict[int, Ring] = {}
        self.needed_from: dict[int, int] = {}
        """By stream, the oldest frame that an item may still refer to."""

    def add(self, frames: Frames) -> None:
        for stream, first, columns in frames.runs():
            if stream not in self.rings:
                self.rings[stream] = Ring(math.ceil(self._expected_length * _HEADROOM), first)
            ring = self.rings[stream]
            if first != ring.added:
                raise RuntimeError(
                    f"Stream {stream} went on at frame {first}, but frame {ring.added} was due."
                )
            needed = first + ring.count(columns) - self.needed_from.setdefault(stream, first)
            if needed > ring.capacity:
                ring.resize(math.ceil(needed * _HEADROOM))
            ring.add(columns)

    def release(self, streams: Array, frames: Array) -> None:
        """Note that the items with these observations, oldest first, have been evicted."""
        for stream, frame in dict(zip(streams.tolist(), frames.tolist(), strict=True)).items():
            self.needed_from[stream] = frame + 1 - (self._depth - 1)

    def shrink(self, stream: int) -> None:
        """For a stream that has ended. Its successor fills a ring of its own while this one empties."""
        ring = self.rings[stream]
        if 0 < (needed := ring.added - self.needed_from[stream]) < 0.8 * ring.capacity:
            ring.resize(needed)

    def forget(self, stream: int) -> None:
        del self.rings[stream], self.needed_from[stream]

    def get(self, streams: Array, frames: Array) -> Columns:
        """The observations whose newest frames are `frames` [..., rows], of `streams` [rows]."""
        order = np.argsort(streams, kind="stable")
        present, starts = np.unique(streams[order], return_index=True)
        window = np.arange(1 - self._depth, 1)
        observations: Columns = {}
        for stream, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=True):
            ring, newest = self.rings[stream], frames[..., rows]
            if newest.min() + window[0] < ring.oldest or newest.max() >= ring.added:
                raise RuntimeError(
                    f"An item refers to a frame of stream {stream} that the shard does not hold."
                )
            for name, column in ring.columns.items():
                numbers = newest[..., None] + window if name in self._stacked else newest
                found = column.take(numbers % ring.capacity, axis=0)
                if name not in observations:
                    observations[name] = np.empty(frames.shape + found.shape[frames.ndim :], found.dtype)
                observations[name][(slice(None),) * (frames.ndim - 1) + (rows,)] = found
        return observations
