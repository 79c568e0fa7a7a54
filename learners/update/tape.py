"""A small eager update on the CPU, replayed kernel by kernel without autograd, as a CUDA graph is on a GPU.

A tape keeps every tensor of one pass, so views and allocations drop out. It is used only once it has given
the eager pass's very bits, so a run never depends on whether or when it was made.
"""

import functools
import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from covey.actors.policies.policy import Tensors
from covey.learners.update import torch_internals
from covey.learners.update.closures import replace_tensors, signature, tensors_of
from covey.learners.update.parts import Compute
from covey.learners.update.transfer import ALIGNMENT

log = logging.getLogger("covey")

FIRST_CALLS = 32
"""A pass that is repeated less often would not repay its tape."""
CHECKED_CALLS = 3
MAX_BYTES = 2**24
"""Of a pass's tensors. Beyond it, the time is in the kernels, and a tape would only crowd the cache."""
MAX_TAPES = 16
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}


class _Unfit(Exception):
    """Why a pass has no tape."""


class Tapes:
    def __init__(self) -> None:
        self._calls: dict[Hashable, int] = {}
        self._tapes: dict[Hashable, _Tape] = {}

    def run(self, key: Hashable, compute: Compute, batch: tuple[Any, ...]) -> Tensors:
        """`compute(batch)`, which for one `key` and one shape must always take the same steps."""
        tensors: list[Tensor] = []
        key = key, signature(batch, tensors), *[tensor.stride() for tensor in tensors]
        # The bits can depend on where the inputs lie, and a tape has its own copies of them.
        is_like_a_copy = all(one.is_contiguous() and not one.data_ptr() % ALIGNMENT for one in tensors)
        if not is_like_a_copy or (key not in self._calls and len(self._calls) >= MAX_TAPES):
            return compute(batch)
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        if calls > FIRST_CALLS + CHECKED_CALLS and key in self._tapes:
            return self._tapes[key].play(tensors)
        results = compute(batch)
        try:
            if calls == FIRST_CALLS:
                self._tapes[key] = _Tape(compute, batch)
            elif key in self._tapes:
                played = self._tapes[key].play(tensors)
                if not all(torch.equal(played[name], result) for name, result in results.items()):
                    raise _Unfit("its tape gives other bits")
        except Exception:
            log.debug("An update goes on without a tape.", exc_info=True)
            self._tapes.pop(key, None)
        return results


class _Tape:
    def __init__(self, compute: Compute, batch: tuple[Any, ...]) -> None:
        self._bytes = 0
        self._inputs = [tensor.clone() for tensor in self._kept(tensors_of(batch))]
        self._kernels: list[tuple[Any, Any, dict[str, Any], list[Tensor]]] = []
        with torch_internals.watching_kernels(self._note):
            self._results = compute(replace_tensors(batch, iter(self._inputs)))
        with torch.inference_mode():
            self._calls = [_repeater(*kernel) for kernel in self._kernels]

    def _note(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if _UNREPEATABLE.intersection(kernel.tags):
            raise _Unfit(f"it uses {kernel}")
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_of((args, kwargs))}
        made = [one for one in tensors_of(result) if one.untyped_storage().data_ptr() not in given]
        if made or torch_internals.mutates(kernel):
            self._kernels.append((kernel, args, kwargs, self._kept(made)))

    def _kept(self, tensors: list[Tensor]) -> list[Tensor]:
        self._bytes += sum(tensor.nbytes for tensor in tensors)
        if self._bytes > MAX_BYTES:
            raise _Unfit("it is large")
        return tensors

    def play(self, tensors: list[Tensor]) -> Tensors:
        with torch.inference_mode():
            for own, given in zip(self._inputs, tensors, strict=True):
                own.copy_(given)
            for call in self._calls:
                call()
        return {name: result.clone() for name, result in self._results.items()}


def _repeater(kernel: Any, args: Any, kwargs: dict[str, Any], made: list[Tensor]) -> Callable[[], object]:
    """The quickest call that leaves the kernel's results in the tensors that it `made` the first time."""
    name = kernel.overloadpacket.__name__
    if not made:
        return functools.partial(kernel, *args, **kwargs)
    with suppress(AttributeError, RuntimeError, TypeError):  # Not every kernel has such a function.
        direct = functools.partial(
            getattr(torch, name), *args, **kwargs, out=made[0] if len(made) == 1 else made
        )
        direct()
        return direct
    if name in ("_to_copy", "clone"):
        return functools.partial(made[0].copy_, args[0])
    if writing := torch_internals.writing_into(kernel, made):
        return functools.partial(writing, *args, **kwargs)

    def copying() -> None:
        for own, result in zip(made, tensors_of(kernel(*args, **kwargs)), strict=True):
            own.copy_(result)

    return copying
