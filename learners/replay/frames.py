"""Observations in replay: each env's frames once, in order, for as long as an item needs them."""

import math
from collections.abc import Collection

import numpy as np

from covey.common.state import Array, Columns, State
from covey.learners.replay.images import Layout, Packed, join, split
from covey.learners.replay.ring import Ring
from covey.learners.replay.spec import OPENS, Frames

_HEADROOM = 1.02


class FrameStore:
    """One ring per stream. Episodes add frames beyond one per item, so a ring grows when it has to."""

    def __init__(self, expected_length: int, depth: int, stacked: Collection[str]) -> None:
        self._expected_length, self._depth = expected_length, depth
        self._stacked = stacked if depth > 1 else ()
        self.rings: dict[int, Ring] = {}
        self.needed_from: dict[int, int] = {}
        """By stream, the oldest frame that an item may still refer to."""
        self._layouts: dict[str, Layout] = {}

    def add(self, frames: Frames) -> None:
        frames = frames.compressed()
        if self.rings and frames.layouts != self._layouts:
            raise ValueError(f"The images are {self._layouts}, as in the first frame, not {frames.layouts}.")
        self._layouts = frames.layouts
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

    def get(self, streams: Array, frames: Array) -> tuple[Columns, dict[str, Packed]]:
        """The observations whose newest frames are `frames` [..., rows], of `streams` [rows].

        The distinct images come apart from them. In the observations, an image's place there stands for it.
        """
        order = np.argsort(streams, kind="stable")
        present, starts = np.unique(streams[order], return_index=True)
        window = np.arange(1 - self._depth, 1)
        observations: Columns = {}
        images: dict[str, list[bytes]] = {name: [] for name in self._layouts}
        for stream, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=True):
            ring, newest = self.rings[stream], frames[..., rows]
            if newest.min() + window[0] < ring.oldest or newest.max() >= ring.added:
                raise RuntimeError(
                    f"An item refers to a frame of stream {stream} that the shard does not hold."
                )
            for name, column in ring.columns.items():
                numbers = newest[..., None] + window if name in self._stacked else newest
                if name in images:
                    distinct, places = np.unique(numbers, return_inverse=True)
                    found = (len(images[name]) + places).astype(np.int32).reshape(numbers.shape)
                    images[name].extend(column[distinct % ring.capacity])
                else:
                    found = column.take(numbers % ring.capacity, axis=0)
                if name not in observations:
                    observations[name] = np.empty(frames.shape + found.shape[frames.ndim :], found.dtype)
                observations[name][(slice(None),) * (frames.ndim - 1) + (rows,)] = found
        return observations, {
            name: Packed(np.frombuffer(b"".join(rows), np.uint8), len(rows), self._layouts[name])
            for name, rows in images.items()
        }

    def episode_ends(self, streams: Array, frames: Array) -> Array:
        """The newest frame that is held of each frame's episode."""
        ends = np.empty_like(frames)
        for stream in np.unique(streams).tolist():
            ring, rows = self.rings[stream], streams == stream
            opening = ring.oldest + (np.flatnonzero(ring.columns[OPENS]) - ring.oldest) % ring.capacity
            opening = np.append(np.sort(opening[opening < ring.added]), ring.added)
            ends[rows] = opening[np.searchsorted(opening, frames[rows], "right")] - 1
        return ends

    def saved(self, rows: Columns) -> State:
        """A ring's rows as a span has them, which is as arrays of numbers."""
        rows, images = dict(rows), {}
        for name, layout in self._layouts.items():
            data, rows[name] = join(rows[name])
            images[name] = {"zstd": data, **layout._asdict()}
        return {"rows": rows, "images": images}

    def load(self, span: State) -> None:
        rows, layouts = dict(span["rows"]), {}
        for name, saved in span.get("images", {}).items():
            rows[name] = split(saved["zstd"], rows[name])
            layouts[name] = Layout(saved["dtype"], tuple(saved["shape"]))
        run = np.array([[int(span["ring"])], [span["start"]], [len(next(iter(rows.values())))]])
        self.add(Frames(run[0], run[1], run[2], rows, layouts))
