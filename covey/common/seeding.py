"""Every random stream of a run, derived from its one seed."""

import functools
import hashlib
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import threadpoolctl

from covey.common.state import State, encode

_SWAPPING = threading.RLock()
"""The generators belong to the whole process, so threads take turns with them."""


def _digest(seed: int, path: tuple[int | str, ...]) -> int:
    text = "/".join(map(str, (seed, *path)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def derive_seed(seed: int, *path: int | str) -> int:
    """The seed of the stream that `path` names. It fits a C int, which some environments need."""
    return _digest(seed, path) % 2**30


def derive_generator(seed: int, *path: int | str) -> np.random.Generator:
    return np.random.default_rng(_digest(seed, path))


class Globals:
    """One worker's own `random`, `np.random` and torch generators, and its torch and BLAS thread counts.

    Users' environments and networks draw from these. Swapping them in around each call makes workers
    that share a process behave as if each had its own, and leaves the caller's untouched.
    """

    def __init__(self, seed: int, threads: int = 1) -> None:
        self._threads = threads
        self._seed = seed
        self._state: State | None = None
        self._marked = b""

    def mark(self) -> None:
        """`has_drawn` compares with the generators as they are now. Call both outside `active`."""
        self._marked = self._fingerprint()

    @property
    def has_drawn(self) -> bool:
        return self._fingerprint() != self._marked

    def _fingerprint(self) -> bytes:
        return encode(self.get_state() or {})

    @contextmanager
    def active(self) -> Iterator[None]:
        with _SWAPPING:
            outer = _read_globals()
            outer_threads = _swap_threads(self._threads)
            outer_blas = [(blas, blas.get_num_threads()) for blas in _blas_libraries(len(sys.modules))]
            _set_blas_threads(
                (blas, self._threads) for blas, threads in outer_blas if threads != self._threads
            )
            if self._state is None:
                _seed_globals(self._seed)
            else:
                _write_globals(self._state)
            try:
                yield
            finally:
                self._state = _read_globals()
                _write_globals(outer)
                _swap_threads(outer_threads)
                _set_blas_threads((blas, threads) for blas, threads in outer_blas if threads != self._threads)

    def get_state(self) -> State | None:
        if self._state is None:
            return None
        version, words, gauss = self._state["python"]
        return self._state | {"python": [version, np.array(words, np.uint32), gauss]}

    def set_state(self, state: State | None) -> None:
        if state is not None:
            version, words, gauss = state["python"]
            state = state | {"python": (version, tuple(words.tolist()), gauss)}
        self._state = state


@functools.lru_cache(maxsize=1)
def _blas_libraries(modules: int) -> list[Any]:
    """The search is slow, so it is repeated only when the number of imported `modules` has changed."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_threads(counts: Iterable[tuple[Any, int]]) -> None:
    for blas, threads in counts:
        blas.set_num_threads(threads)


# The driver does without torch, so torch's part applies only where something has imported it.


def _swap_threads(threads: int) -> int:
    torch = sys.modules.get("torch")
    before: int = torch.get_num_threads() if torch else threads
    if torch and before != threads:
        torch.set_num_threads(threads)
    return before


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)  # If CUDA has yet to start, torch keeps the seed for then.


def _read_globals() -> State:
    state: State = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state().numpy()
    return state


def _write_globals(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if (torch := sys.modules.get("torch")) and "torch" in state:
        torch.set_rng_state(torch.from_numpy(state["torch"].copy()))
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(torch.tensor(state["cuda"]))
