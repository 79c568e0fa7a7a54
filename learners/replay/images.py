"""Images, compressed one by one and without loss, in the forms in which they are held, sent and saved."""

import math
from typing import NamedTuple

import numpy as np

from covey.common.state import Array

SMALLEST_IMAGE = 2_048
"""In bytes. A smaller one takes longer to decompress than a small network takes to learn from it."""


class Layout(NamedTuple):
    """Of one image."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, column: Array) -> "Layout | None":
        """None unless the column's rows are images that are worth compressing."""
        layout = cls(column.dtype.str, column.shape[1:])
        return layout if len(layout.shape) > 1 and layout.nbytes >= SMALLEST_IMAGE else None

    @property
    def nbytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def most_bytes(self) -> int:
        """What noise takes in a shard, with the headers of Zstandard, Python and the allocator."""
        return self.nbytes + self.nbytes // 2**15 + 80


def compress(images: Array) -> Array:
    """An array of objects, with one Zstandard frame for each image. LZ4 would leave twice the bytes."""
    from pyarrow import Codec  # Not at the top: a run without images does without pyarrow.

    codec = Codec("zstd")
    rows = (codec.compress(image.tobytes()).to_pybytes() for image in images)
    return np.fromiter(rows, object, len(images))


def join(compressed: Array) -> tuple[Array, Array]:
    """All bytes in one array, and where each image starts and stops in it."""
    ends = np.cumsum([0, *map(len, compressed)], dtype=np.uint32)
    return np.frombuffer(b"".join(compressed), np.uint8), np.stack([ends[:-1], ends[1:]], axis=1)


def split(data: Array, bounds: Array) -> Array:
    return np.fromiter((data[start:stop].tobytes() for start, stop in bounds.tolist()), object, len(bounds))


class Packed(NamedTuple):
    """Compressed images, end to end."""

    data: Array
    images: int
    layout: Layout

    def unpack(self) -> Array:
        from pyarrow import decompress

        raw = decompress(self.data, self.images * self.layout.nbytes, "zstd", asbytes=True)
        return np.frombuffer(raw, self.layout.dtype).reshape(self.images, *self.layout.shape)
