"""Seeds the generators that an env makes without a seed, such as `np.random.default_rng()`.

NumPy and `random` would ask the operating system, and one seed would then give two runs. Their requests are
answered from the run's seed while an env's code runs, and passed on at all other times.
"""

import functools
import os
import random
import sys
import threading
from types import FrameType
from typing import Any

import numpy as np

from covey.common.seeding import derive_seed
from covey.common.state import State

_running = threading.local()


class Entropy:
    """As a context, it serves the envs of one batch. Set `env` to the index of the one that runs."""

    def __init__(self, seed: int, first_index: int) -> None:
        seeds_numpy()
        _seed_python()
        self.env = 0
        self.places: dict[str, None] = {}
        """The file and line of each request so far."""
        self._seed, self._first_index = seed, first_index
        self._episodes: dict[int, int] = {}
        self._requests: dict[int, dict[str, int]] = {}

    def __enter__(self) -> None:
        self._outer, _running.entropy = getattr(_running, "entropy", None), self

    def __exit__(self, *exception: object) -> None:
        _running.entropy = self._outer

    def begin(self, env: int, episode: int) -> None:
        """Each episode has seeds of its own, so that its replay gets the same ones."""
        self.env, self._episodes[env] = env, episode
        self._requests.pop(env, None)

    def draw(self, caller: FrameType) -> int:
        # Counted by function, since another one may ask only the first time that a process calls it.
        function, requests = caller.f_code.co_qualname, self._requests.setdefault(self.env, {})
        requests[function] = requests.get(function, 0) + 1
        while caller.f_back and _package_of(caller) in ("gymnasium", "numpy"):
            caller = caller.f_back
        self.places[f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"] = None
        path = self._first_index + self.env, self._episodes.get(self.env, -1), function, requests[function]
        return derive_seed(self._seed, "entropy", *path) << 30 | derive_seed(self._seed, "entropy 2", *path)

    def get_state(self) -> State:
        return {str(env): dict(requests) for env, requests in self._requests.items()}

    def set_state(self, env: int, episode: int, state: State) -> None:
        self._episodes[env], self._requests[env] = episode, dict(state.get(str(env), {}))


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _seed_for_caller() -> int | None:
    entropy: Entropy | None = getattr(_running, "entropy", None)
    if entropy is None:
        return None
    caller = sys._getframe(2)
    while caller.f_back and _package_of(caller) == "random":
        caller = caller.f_back
    # What Python itself asks for, as for a temporary file's name, has to differ between runs.
    if caller.f_code.co_name == "<module>" or _package_of(caller) in sys.stdlib_module_names:
        return None
    return entropy.draw(caller)


@functools.cache
def seeds_numpy() -> bool:
    """Makes NumPy ask `_seed_for_caller`. There is no public way, so this returns whether it worked."""
    numpys: Any = np.random.bit_generator
    system_bits, asked = getattr(numpys, "randbits", None), False
    if system_bits is None:
        return False

    def randbits(count: int) -> Any:
        nonlocal asked
        asked, pinned = True, _seed_for_caller()
        return system_bits(count) if pinned is None else pinned

    numpys.randbits = randbits
    np.random.SeedSequence()
    return asked


@functools.cache
def _seed_python() -> None:
    system_seed = random.Random.seed

    @functools.wraps(system_seed)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        system_seed(self, _seed_for_caller() if a is None else a, version)

    random.Random.seed = seed  # type: ignore[method-assign]
    if hidden := getattr(random.seed, "__self__", None):
        random.seed = hidden.seed
