"""Quick digests of arrays, to tell whether a round gave the same bits twice. Not for security."""

from collections.abc import Iterable

import numpy as np
import xxhash

from covey.common.state import Array


def digest_of(arrays: Iterable[Array]) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
