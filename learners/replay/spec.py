"""What travels to and from replay shards, and the arithmetic that makes several shards one replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from covey.common.state import Array, Columns, take
from covey.learners.replay.images import Layout, Packed, compress

MAX_ENVS = 2**20
"""A stream's number is its env's index, plus this times the round in which the stream began."""
BETWEEN = ("between.steps", "between.action", "between.reward")
"""The columns of an item that come back in `Sample.between`."""
OPENS = "frame.opens"
"""For hindsight, the column that marks the frames of an episode's first observation."""


class Sequences(NamedTuple):
    """Items that are sequences, all in steps."""

    length: int
    burn_in: int
    """At the start of each, and not learned from."""
    period: int
    """From the start of one to the start of the next."""


@dataclass(frozen=True)
class ReplaySpec:
    """It counts items."""

    capacity: int
    batch_size: int
    samples_per_insert: float
    warmup: int = 0
    """Inserts that pay for no samples."""
    priority_exponent: float | None = None
    """None for uniform draws."""
    extra_bytes: int = 0
    """What an item holds beyond an n-step transition. It counts when the replay is checked against memory."""
    sequences: Sequences | None = None
    between: int = 0
    """The later steps that an item keeps: n - 1 for an `NStepAdder` with `between`. They count there too."""
    relabelled: float = 0.0
    """The share of drawn items that get a goal in hindsight. It takes an `NStepAdder` with `marks_starts`."""

    def of_sequences(self, sequences: Sequences, extra_bytes: int = 0) -> "ReplaySpec":
        """From a spec that counts steps, the one for the same steps in sequences."""
        period, learned = sequences.period, sequences.length - sequences.burn_in
        return replace(
            self,
            capacity=max(1, self.capacity // period),
            batch_size=max(1, self.batch_size // learned),
            samples_per_insert=self.samples_per_insert * period / learned,
            warmup=self.warmup // period,
            extra_bytes=self.extra_bytes + extra_bytes,
            sequences=sequences,
        )

    @property
    def steps_per_insert(self) -> int:
        return self.sequences.period if self.sequences else 1

    def in_steps(self, samples: int, inserts: int) -> tuple[int, int]:
        learned = self.sequences.length - self.sequences.burn_in if self.sequences else 1
        return samples * learned, inserts * self.steps_per_insert

    def samples_for(self, steps: int) -> float:
        """The items that so many steps pay for."""
        return steps / self.steps_per_insert * self.samples_per_insert


@dataclass(frozen=True)
class Frames:
    """New observations for a replay. A stream is one env's observations, numbered from 0 without gaps.

    `columns` has, by input name, `counts[0]` frames of `streams[0]` from number `first[0]` on, then those
    of `streams[1]`, and so on.
    """

    streams: Array
    first: Array
    counts: Array
    columns: Columns
    layouts: dict[str, Layout] = field(default_factory=dict)
    """Of the columns that covey has compressed. An adder leaves it empty."""

    def compressed(self) -> "Frames":
        new = {name: layout for name, column in self.columns.items() if (layout := Layout.of(column))}
        if not new:
            return self
        columns = self.columns | {name: compress(self.columns[name]) for name in new}
        return replace(self, columns=columns, layouts=self.layouts | new)

    def __getstate__(self) -> dict[str, Any]:
        """Whoever sends frames to another process compresses them."""
        return vars(self.compressed())

    def runs(self) -> Iterator[tuple[int, int, Columns]]:
        stop = 0
        for stream, first, count in zip(
            self.streams.tolist(), self.first.tolist(), self.counts.tolist(), strict=True
        ):
            stop += count
            yield stream, first, take(self.columns, slice(stop - count, stop))

    def select(self, chosen: Array) -> "Frames":
        rows = np.repeat(chosen, self.counts)
        runs = self.streams[chosen], self.first[chosen], self.counts[chosen]
        return Frames(*runs, take(self.columns, rows), self.layouts)


@dataclass(frozen=True)
class Push:
    """What an adder sends to a replay: items, one row each, and the frames that are new.

    The columns `stream`, `frame` and `next_frame` name an item's two observations, and `frame` rises
    within a stream. All other columns come back in `Sample.items`.
    """

    items: Columns
    frames: Frames
    priorities: Array | None = None
    """Without them, the items get the highest priority in their shard."""

    def split(self, total_envs: int, shards: int) -> dict[int, "Push"]:
        homes = shard_of(self.frames.streams, total_envs, shards)
        if homes[0] == homes[-1]:
            return {int(homes[0]): self}
        item_homes = shard_of(self.items["stream"], total_envs, shards)
        return {
            shard: Push(
                take(self.items, item_homes == shard),
                self.frames.select(homes == shard),
                None if self.priorities is None else self.priorities[item_homes == shard],
            )
            for shard in np.unique(homes).tolist()
        }


class Between(NamedTuple):
    """The steps of n-step items after their first. The items are in one row, update after update."""

    inputs: Columns
    """[n - 1, items, ...]."""
    steps: Array
    """How many of them each item has."""
    action: Array
    """[items, n - 1, ...]."""
    reward: Array
    """[items, n - 1], the discounted sum of the rewards before each."""


@dataclass(frozen=True)
class Sample:
    """One shard's share of each of a round's minibatches. Arrays are [updates, share, ...].

    Of sequences, `inputs` has every frame, as [updates, share, length + 1, ...], and `next_inputs` is empty.
    """

    inputs: Columns
    next_inputs: Columns
    items: Columns
    keys: Array
    probabilities: Array
    """Within the shard."""
    mass: float
    between: Between | None = None
    """If the adder keeps them, for `cut_sums`."""


class PackedSample(Sample):
    """A sample as it travels, with each of its images once and compressed. Reading one unpacks them."""

    _placed: Sample
    _images: dict[str, Packed]

    @classmethod
    def of(cls, placed: Sample, images: dict[str, Packed]) -> Sample:
        """In the columns that `images` names, `placed` has each image's place there."""
        sample = object.__new__(cls)  # `__init__` stays that of a whole sample, for `dataclasses.replace`.
        plain = {name: value for name, value in vars(placed).items() if name not in vars(cls)}
        vars(sample).update(plain, _placed=placed, _images=images)
        return sample

    @cached_property
    def _whole(self) -> Sample:
        placed, images = self._placed, {name: packed.unpack() for name, packed in self._images.items()}

        def filled(columns: Columns) -> Columns:
            return {
                name: images[name].take(column, axis=0) if name in images else column
                for name, column in columns.items()
            }

        between = placed.between and placed.between._replace(inputs=filled(placed.between.inputs))
        return replace(
            placed, inputs=filled(placed.inputs), next_inputs=filled(placed.next_inputs), between=between
        )

    inputs = cached_property(lambda self: self._whole.inputs)
    next_inputs = cached_property(lambda self: self._whole.next_inputs)
    between = cached_property(lambda self: self._whole.between)


def shard_of(streams: Array, total_envs: int, shards: int) -> Array:
    """An env always feeds the same shard, in contiguous blocks."""
    homes: Array = streams % MAX_ENVS % total_envs * shards // total_envs
    return homes


def envs_by_shard(total_envs: int, shards: int) -> Array:
    return np.bincount(shard_of(np.arange(total_envs), total_envs, shards))


def apportion(total: int, shares: Sequence[int] | Array) -> list[int]:
    """Whole numbers that add up to `total`, in proportion to `shares`."""
    ends = [total * end // int(np.sum(shares)) for end in np.cumsum(shares).tolist()]
    return np.diff([0, *ends]).tolist()  # type: ignore[no-any-return]


def importance_weights(samples: Sequence[Sample], exponent: float) -> Array:
    """Weights [updates, batch] that make the shards' draws count as draws from one table would.

    Each shard fills a fixed share of a batch, whatever its mass. The first factor undoes that in full.
    The second is the usual correction for priorities, which `exponent` anneals. The largest weight in
    each minibatch is 1.
    """
    total = sum(sample.mass for sample in samples)
    pieces = []
    for sample in samples:
        mass_share = sample.mass / total
        pieces.append(mass_share / sample.keys.shape[1] * (sample.probabilities * mass_share) ** -exponent)
    weights = np.concatenate(pieces, axis=1)
    scaled: Array = (weights / weights.max(axis=1, keepdims=True)).astype(np.float32)
    return scaled
