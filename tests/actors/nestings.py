"""An env that holds any nesting of things. They outlive its episodes, and show only in the last reward.

A plan is the name of a leaf, or the name of a holder with the plans of what it holds.
"""

import argparse
import array
import collections
import concurrent.futures
import dataclasses
import enum
import fractions
import functools
import hashlib
import io
import itertools
import logging
import queue
import random
import tempfile
import threading
import types
import zlib

import gymnasium as gym
import numpy as np
import pandas
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.envs.toy_text import BlackjackEnv, FrozenLakeEnv
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from tqdm import tqdm

Key = enum.Flag("Key", "A B C")
Pair = collections.namedtuple("Pair", "count parts")
SHARED = [0]


class Plain:
    def __init__(self, parts):
        self.parts = parts

    def get(self):
        return self.parts


class Slotted:
    __slots__ = ("parts",)
    __init__ = Plain.__init__


@dataclasses.dataclass(frozen=True)
class Frozen:
    parts: list


class Bag(list):
    pass


def counting(total=0):
    while True:
        total = (total * 3 + 1) % 1009
        yield total


def yielding(parts):
    while True:
        yield parts


def closure(parts):
    calls = 0

    def call():
        nonlocal calls
        calls += 1
        return parts[calls % 2 :] or parts

    return call


def objects(parts):
    cells = np.empty(len(parts), object)
    for index, part in enumerate(parts):
        cells[index] = part
    return cells


LEAVES = {
    "int": lambda made: 1,
    "float": lambda made: 0.5,
    "text": lambda made: "a",
    "fraction": lambda made: fractions.Fraction(1, 3),
    "numpy number": lambda made: np.float32(1),
    "flag": lambda made: Key.A | Key.B,
    "range": lambda made: range(999),
    "set": lambda made: {0, 8, 16},
    "frozenset": lambda made: frozenset({0, 8, 16}),
    "counter": lambda made: collections.Counter(),
    "bytes": lambda made: bytearray(b"a"),
    "doubles": lambda made: array.array("d", [0]),
    "array": lambda made: np.zeros((3, 2), order="F"),
    "long doubles": lambda made: np.zeros(3, np.longdouble),
    "table": lambda made: np.zeros(5_000),
    "view": lambda made: next((old[::-1] for old in reversed(made) if is_numbers(old)), np.zeros(9)[::2]),
    "generator": lambda made: np.random.default_rng(1),
    "unseeded": lambda made: np.random.default_rng(),
    "legacy generator": lambda made: np.random.RandomState(1),
    "python generator": lambda made: random.Random(1),
    "space": lambda made: gym.spaces.Discrete(99, seed=1),
    "alias": lambda made: made[len(made) // 2],
    "last alias": lambda made: made[-1],
    "root": lambda made: made[0],
}
HOLDERS = {
    "list": list,
    "tuple": tuple,
    "deque": lambda parts: collections.deque(parts, maxlen=4),
    "dict": lambda parts: dict(enumerate(parts)),
    "ordered dict": lambda parts: collections.OrderedDict(enumerate(parts)),
    "default dict": lambda parts: collections.defaultdict(lambda: [0], enumerate(parts)),
    "named tuple": lambda parts: Pair(0, parts),
    "namespace": lambda parts: types.SimpleNamespace(parts=parts),
    "object": Plain,
    "slots": Slotted,
    "dataclass": Frozen,
    "subclass": Bag,
    "object array": objects,
    "closure": closure,
    "default argument": lambda parts: lambda held=parts: held,
    "method": lambda parts: Plain(parts).get,
}
# These need not come back, but then covey has to say so.
OPAQUE_LEAVES = {
    "yields": lambda made: counting(),
    "count": lambda made: itertools.count(),
    "cycle": lambda made: itertools.cycle(range(7)),
    "map": lambda made: map(abs, itertools.count()),
    "hash": lambda made: hashlib.md5(),
    "file": lambda made: io.BytesIO(),
    "shared": lambda made: SHARED,
}


def on(make):
    """A holder that hangs its parts on an object of a library."""

    def hold(parts):
        holder = make()
        holder.parts = parts
        return holder

    return hold


def in_a_frame(parts):
    frame = pandas.DataFrame({"a": [0]})
    frame.attrs["parts"] = parts
    return frame


def in_a_queue(parts):
    waiting = queue.Queue()
    waiting.put(parts)
    return waiting


LIBRARY_HOLDERS = {
    "arguments": on(argparse.Namespace),
    "log record": on(lambda: logging.makeLogRecord({})),
    "log filter": on(logging.Filter),
    "spooled file": on(tempfile.SpooledTemporaryFile),
    "thread": on(threading.Thread),
    "thread's own": on(threading.local),
    "future": on(concurrent.futures.Future),
    "error": on(KeyError),
    "chain map": lambda parts: collections.ChainMap({"parts": parts}),
    "user dict": lambda parts: collections.UserDict(parts=parts),
    "read-only view": lambda parts: types.MappingProxyType({"parts": parts}),
    "queue": in_a_queue,
    "circle": on(lambda: Circle((0, 0))),
    "line": on(lambda: Line2D([0], [0])),
    "series": lambda parts: pandas.Series(objects([parts])),
    "frame": in_a_frame,
    "progress bar": on(lambda: tqdm(file=io.StringIO())),
}
OPAQUE_HOLDERS = LIBRARY_HOLDERS | {
    "suspended": yielding,
    "partial": lambda parts: functools.partial(max, [parts], key=len),
}
BASES = {base.__name__: base for base in (gym.Env, CartPoleEnv, PendulumEnv, FrozenLakeEnv, BlackjackEnv)}
NAMES = [
    *(
        "things",
        "clock",
        "window",
        "screen",
        "surf",
        "window_surface",
        "mujoco_renderer",
        "goal_img",
        "state",
    ),
    *("steps_beyond_terminated", "last_u", "lastaction", "metadata", "_saved_kwargs", "_ezpickle_args"),
]
"""Most are attributes of Gymnasium's envs."""


def is_numbers(value):
    return type(value) is np.ndarray and value.dtype != object


def build(plan, made):
    if isinstance(plan, str):
        value = (LEAVES | OPAQUE_LEAVES)[plan](made)
    else:
        value = (HOLDERS | OPAQUE_HOLDERS)[plan[0]]([build(part, made) for part in plan[1]])
    made.append(value)
    return value


def inside(value):
    """The container that a holder keeps its parts in, or None for a leaf."""
    if isinstance(value, types.GeneratorType) and value.__name__ == "yielding":
        return next(value)
    if isinstance(value, collections.ChainMap | collections.UserDict | types.MappingProxyType):
        return value["parts"]
    if isinstance(value, pandas.DataFrame | pandas.Series):
        return value.attrs["parts"] if value.ndim == 2 else value.iloc[0]
    if isinstance(value, queue.Queue):
        return value.queue[0]
    if hasattr(value, "parts"):
        return value.parts
    if isinstance(value, collections.Counter) or is_numbers(value):
        return None
    if isinstance(value, list | tuple | dict | collections.deque | np.ndarray):
        return value
    return value() if callable(value) else None


def change(value, n, new, depth=0):
    """Changes one thing at or below `value`, and returns what takes its place."""
    parts = inside(value)
    if parts is None:
        return change_leaf(value, n)
    index = n % len(parts)
    part = new() if depth > 5 or n % 13 == 0 else change(parts[index], n // 3, new, depth + 1)
    if isinstance(parts, tuple):
        return (*parts[:index], part, *parts[index + 1 :])
    if depth or n % 13:
        parts[index] = part
    if n % 7 == 0 and isinstance(parts, list | collections.deque) and len(parts) < 5:
        parts.append(new())
    if isinstance(parts, collections.OrderedDict):
        parts.move_to_end(index)
    return value


def change_leaf(value, n):
    match value:
        case int() | float() | np.float32() | fractions.Fraction():
            return value + n
        case str():
            return value[-9:] + str(n)
        case Key():
            return value ^ Key(1 << n % 3)
        case range():
            return value[1:]
        case frozenset():
            return value ^ {n % 30 * 8}
        case set():
            value ^= {n % 30 * 8}
        case collections.Counter():
            value[n % 5] += 1
        case bytearray() | array.array():
            value.append(n % 256)
        case np.ndarray():
            value[n % len(value)] += n
        case io.BytesIO():
            value.write(b"%d" % n)
        case _ if hasattr(value, "digest"):
            value.update(b"%d" % n)
        case _:
            read_leaf(value)
    return value


def read(value, seen):
    # Equal ones of these may or may not be one object, but their list is, and it may lead back to them.
    value = inside(value) if isinstance(value, Pair | types.MethodType) else value
    if any(value is old for old in seen):
        return "again"
    parts = inside(value)
    if parts is None:
        return read_leaf(value)
    if not isinstance(value, tuple):  # Equal ones may or may not be one object.
        seen.append(value)
    if isinstance(parts, dict):
        return [(key, read(part, seen)) for key, part in parts.items()]
    return [read(part, seen) for part in parts]


def read_leaf(value):
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.astype(float).tobytes())
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    for name in ("random", "sample", "digest", "__next__"):
        if hasattr(value, name):
            return getattr(value, name)()
    return repr(value)


class Nesting:
    def __init__(self, plans, spare, name):
        """What the `spare` plan makes is put in at random places on the way."""
        super().__init__()
        self.observation_space, self.action_space = gym.spaces.Box(0, 20, (1,)), gym.spaces.Discrete(2)
        self.name, self.spare, made = name, spare, [things := []]
        things += [build(plan, made) for plan in plans]
        setattr(self, name, things)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time, things = self.time + 1, getattr(self, self.name)
        n = int(self.np_random.integers(10**6)) * 2 + int(action)
        change(things, n, lambda: build(self.spare, [things, *things]))
        is_over = self.time == 20
        reward = zlib.crc32(repr(read(things, [])).encode()) / 2**32 if is_over else 0.0
        return np.array([self.time], np.float32), reward, is_over, False, {}

    def close(self):
        """The base would take what it holds for a window."""


NESTED = {name: type(f"Nested{name}", (Nesting, base), {}) for name, base in BASES.items()}


def nested(plans, spare, name="things", base="Env"):
    return NESTED[base](plans, spare, name)
