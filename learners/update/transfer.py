"""A round's arrays on their way to the learner's device.

A transfer is one buffer and one copy, which on a GPU runs beside the work that was queued before it. A large
round goes in pieces, so that each is packed and copied while the GPU works on the one before.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from covey.actors.policies.policy import Tensors
from covey.common.state import Array

ALIGNMENT = 64
"""That of torch's own tensors. The bits of a result depend on it."""
PIECE_BYTES = 2**22

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")


def slices(*groups: Mapping[str, Array]) -> list[slice]:
    """Spans of the arrays' common first axis, each worth a transfer of its own."""
    arrays = [array for group in groups for array in group.values()]
    rows = max(1, PIECE_BYTES // sum(array[:1].nbytes for array in arrays))
    return [slice(first, first + rows) for first in range(0, len(arrays[0]), rows)]


def upload(device: torch.device, *groups: Mapping[str, Array]) -> list[Tensors]:
    """Each group as tensors on `device`. For a GPU the buffer is pinned, and nobody waits for the copy.

    Any that are tensors already never touch the host.
    """
    arrays = [array for group in groups for array in group.values() if not isinstance(array, torch.Tensor)]
    starts = [0, *itertools.accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]
    host = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    raw = host.numpy()
    for array, start in zip(arrays, starts, strict=False):
        raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    moved = _copy_beside(host, device) if device.type == "cuda" else host.to(device)
    tensors = (
        moved[start : start + array.nbytes].view(_dtype_of(array)).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    )

    def placed(array: Any) -> torch.Tensor:
        if isinstance(array, torch.Tensor):
            return array.to(device, copy=True, memory_format=torch.contiguous_format)  # For its alignment.
        return next(tensors)

    return [{name: placed(array) for name, array in group.items()} for group in groups]


def prefetch(prepare: Callable[[Item], Prepared], items: Sequence[Item]) -> Iterator[Prepared]:
    """`map(prepare, items)`, with the same bits, and with the later ones on a thread of their own."""
    if len(items) < 3 or torch.get_num_threads() > 1:  # With several threads, no core is idle.
        yield from map(prepare, items)
        return
    yield prepare(items[0])  # Its update may be traced, which patches torch for all threads.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as thread:
        later = [thread.submit(prepare, item) for item in items[2:]]
        yield prepare(items[1])
        for item, future in zip(items[2:], later, strict=True):
            yield prepare(item) if future.cancel() else future.result()  # Cancelled if no core was idle.


def _copy_beside(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = host.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # Or the next copy could be given its memory while kernels still read it.
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _dtype_of(array: Array) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array.dtype)).dtype
