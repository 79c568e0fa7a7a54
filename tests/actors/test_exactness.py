"""Whatever an env holds, a resume gives the same run, or says that it is not exact and names the cause."""

import dataclasses
import decimal
import json
import os
import sys
import threading
import tomllib
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.actors.envs import arguments, trial
from covey.actors.envs.checking.check import check_env
from covey.actors.envs.restore import fingerprint, save
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.envs.source import EnvSource
from covey.common.state import decode, encode
from tests.actors.resuming import Case, anew, resume
from tests.envs import Counter, vector_of
from tests.helpers import finish, launch, own_environment, recipe_of, started, stopped_at

CELL = """
class Cell:
    def __init__(self):
        self.visits, self.neighbours = 0, []
"""
ITEM = """
@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    weight: int
    tag: str = "a"
"""
MAP = """
class Map:
    def __init__(self):
        self.cells = [[0], [1, 2], [3]]

    @functools.cached_property
    def longest(self):
        return [max(map(len, self.cells))]

MAP = Map()
"""
CHILD = Case(
    "self.x, self.child = 0, subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)",
    "self.x += n",
    module="import subprocess",
    methods="def close(self): self.child.communicate()\n",
)
KEEPS_NOTHING = "def state_dict(self): return {}\ndef load_state_dict(self, state): pass"
COUNTS = """
class Counts(logging.Handler):
    count = None

    def emit(self, record):
        self.count = (self.count or 0) + 1

LOG = logging.Logger("env")
LOG.addHandler(Counts())
"""

ROWS = {
    "visited cells": Case("self.x = set()", "self.x.add((n % 9, n % 7))", "list(self.x)"),
    "a deque beside a constant set": Case(
        "self.x, self.walls = collections.deque(maxlen=50), {(0, 1), (2, 3)}", "self.x.append(n)"
    ),
    "counts beside a long list": Case(
        "self.x, self.y = np.zeros(9, int), [i / 7 for i in range(6000)]", "self.x[n % 9] += 1"
    ),
    "a box that widens": Case(
        "self.goals = gym.spaces.Box(-1, 1, (2,), seed=1)",
        "self.goals.high += 0.1",
        "self.goals.sample().tolist()",
    ),
    "spawn": Case("self.x = np.random.default_rng(1)", "", "self.x.spawn(1)[0].random()"),
    "a grid of cells": Case(
        """
        self.x = [[Cell() for _ in range(14)] for _ in range(14)]
        for i, j, (a, b) in itertools.product(range(14), range(14), [(0, 1), (1, 0), (0, -1), (-1, 0)]):
            self.x[i][j].neighbours.append(self.x[(i + a) % 14][(j + b) % 14])
        self.here = self.x[0][0]
        """,
        "self.here = self.here.neighbours[n % 4]; self.here.visits += 1",
        "[cell.visits for row in self.x for cell in row]",
        CELL,
    ),
    "long doubles": Case("self.x = np.ones(3, np.longdouble)", "self.x += np.longdouble(n) / 3", "[*self.x]"),
    "flags": Case(
        "self.x = Key.A | Key.B", "self.x ^= Key(1 << n % 3)", module="Key = enum.Flag('Key', 'A B C')"
    ),
    "a growing list of dataclasses": Case("self.x = []", "self.x.append(Item(n))", module=ITEM),
    "a cycle": Case("self.x = itertools.cycle(range(7))", "", "next(self.x)"),
    "a torch generator": Case(
        "self.x = torch.Generator().manual_seed(1)", "", "torch.rand(1, generator=self.x)", "import torch"
    ),
    "a range that shrinks": Case("self.x = range(999)", "self.x = self.x[1:]"),
    "two lambdas": Case(
        "self.x, self.y = lambda t: t + 1, lambda t: t + 2",
        "self.x, self.y = (self.y, self.x) if n % 2 else (self.x, self.y)",
        "self.x(0)",
    ),
    "an unseeded generator": Case("self.x = np.random.default_rng()", "", "self.x.random()"),
}

SAME = ROWS | {
    "a set's holes and finger": Case(
        "self.x = set(range(0, 400, 8))",
        "self.x.add(n * 8); self.x.discard(n % 50 * 8); n % 3 or self.x.pop()",
        "list(self.x)",
    ),
    "frozensets": Case("self.x = frozenset()", "self.x = self.x ^ {n % 90 * 8}", "list(self.x)"),
    "strings for membership": Case(
        "self.x = set()", "self.x.add(f'k{n % 99}')", "('k5' in self.x, len(self.x), sorted(self.x))"
    ),
    "objects for membership": Case(
        "self.cells, self.x = [Cell() for _ in range(99)], set()",
        "self.x.add(self.cells[n % 99])",
        "[cell in self.x for cell in self.cells]",
        CELL,
    ),
    "objects as keys": Case(
        "self.x = {}", "self.x[Item(n % 30)] = self.x.get(Item(n % 30), 0) + 1", module=ITEM
    ),
    "collections": Case(
        "self.x = (collections.Counter(), collections.OrderedDict(), collections.ChainMap({}), "
        "collections.defaultdict(lambda: [0]), collections.UserList(), types.SimpleNamespace(a=0))",
        """
        a, b, c, d, e, f = self.x
        a[n % 5] += 1; b[n % 5] = n; b.move_to_end(n % 5); c[n % 7] = n; d[n % 99].append(n)
        e.append(Pair(n, 1)); f.a += n
        """,
        "(*self.x[:3], dict(self.x[3]), *self.x[4:])",
        "Pair = collections.namedtuple('Pair', 'a b')",
    ),
    "numbers": Case(
        "self.x = [decimal.Decimal(1), fractions.Fraction(1), 1j, 3, np.float16(1), np.complex64(1), 0.0]",
        "self.x = [self.x[0] / n, self.x[1] + fractions.Fraction(1, n), self.x[2] + n, self.x[3] * n**30, "
        "self.x[4] + 1, self.x[5] + n, float('inf') * 0]",
        "[hex(v) if type(v) is int else v for v in self.x]",
    ),
    "times": Case(
        "self.x = [datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC), datetime.date(2000, 1, 1)]; "
        "self.y = np.datetime64('2000-01-01'), np.zeros(2, 'm8[s]')",
        "self.x = [v + datetime.timedelta(n, n) for v in self.x]; self.y = self.y[0] + n, self.y[1] + n",
        "(self.x, self.y)",
    ),
    "bytes and text": Case(
        "self.x = [b'', bytearray(), array.array('d'), '\\ud800', pathlib.Path('a'), re.compile('a'), None]",
        "self.x[0] += b'%d' % n; self.x[1].append(n % 256); self.x[2].append(n); self.x[3] += str(n) * 3; "
        "self.x[4] /= str(n); self.x[6] = slice(n, ...), uuid.UUID(int=n)",
        "ascii(self.x)",
    ),
    "every dtype": Case(
        "self.x = [np.zeros(3, t) for t in (*'?bBhHiIlLefdFDG', '>i4', 'U5', 'S5', 'O', 'T')]; "
        "self.y = np.zeros(3, np.dtype([('a', 'i1'), ('b', 'f8', 2)], align=True))",
        """
        for v in self.x:
            v[n % 3] = n % 100
        self.y['b'][n % 3] += n
        self.row = self.y[n % 3].copy()
        """,
        "(self.x, self.y, self.row)",
    ),
    "views": Case(
        "self.x = np.zeros((6, 6), order='F'); self.row, self.column = self.x[0], self.x[::-1, 1]",
        "self.row += n; self.column[n % 6] += 1; self.row = self.x.T[n % 6]",
    ),
    "masked arrays": Case("self.x = np.ma.zeros(9)", "self.x[n % 9] = np.ma.masked if n % 2 else n"),
    "a heap and a queue": Case(
        "self.x, self.y = [], queue.Queue()",
        "heapq.heappush(self.x, (n, 'a')); self.y.put(n)",
        "self.y.get()",
    ),
    "a long chain": Case(
        "self.x = None",
        "for _ in range(60): self.x = (n, [self.x])",
        "sum(1 for _ in itertools.takewhile(bool, itertools.accumulate("
        "itertools.repeat(0), lambda link, _: link[1][0], initial=self.x)))",
    ),
    "a tuple that holds itself": Case(
        "self.x = ([],)", "self.x = ([n, self.x[0][:1]],); self.x[0].append(self.x)", "self.x[0][2] is self.x"
    ),
    "other generators": Case(
        "self.x = random.Random(1), np.random.RandomState(1), np.random.Generator(np.random.Philox(1))",
        "self.x[0].gauss(); self.x[1].normal(); self.x[2].integers(9, dtype=np.int32)",
        "[g.random() for g in self.x]",
    ),
    "the global generators": Case("self.x = np.random.random, random.random", "", "[f() for f in self.x]"),
    "unseeded generators anywhere": Case(
        "self.x, self.y = random.Random(), np.random.default_rng().random()\n"
        "self.z = gym.spaces.Discrete(99)",
        "",
        "(self.x.random(), self.y, self.z.sample(), np.random.default_rng().random())",
    ),
    "an unseeded generator that reset replaces": Case(
        "self.x = np.random.default_rng()",
        "",
        "self.x.random()",
        reset="self.x = np.random.default_rng(seed)",
    ),
    "a closure": Case(
        """
        total = 0
        def add(more):
            nonlocal total
            total += more
            return total
        self.add = add
        """,
        "self.x = self.add(n)",
    ),
    "closures that are made on the way": Case(
        "self.x = []", "self.x.append(lambda k=n: k + n)", "[f() for f in self.x]"
    ),
    "events that call back": Case(
        "self.x, self.events, self.top = 0, [], functools.partial(max, 3)",
        """
        self.events += [functools.partial(self.pay, n), functools.partial(self.pay, amount=self.top(n))]
        self.events.pop(0)()
        """,
        methods="def pay(self, amount): self.x += amount",
    ),
    "a counter of ids": Case("self.ids = itertools.count()", "self.x = next(self.ids)"),
    "a generator for each episode": Case(
        "self.total = 0",
        "self.total += next(self.x)",
        "self.total",
        reset="self.x = (self.np_random.random() * i for i in range(99))",
    ),
    "locks, logs and clocks": Case(
        "self.x, self.y = 0, [threading.Lock(), logging.getLogger('a'), open(os.devnull, 'w'), time.time()]",
        "self.x += n; self.now = time.perf_counter()",
        methods="def close(self): self.y[2].close()",
    ),
    "a cache": Case(
        "self.x = 0", "self.x += square(n)", module="@functools.cache\ndef square(n): return n * n"
    ),
    "a row of a constant table": Case(
        "self.table = [[i, i + 1] for i in range(3000)]; self.big = np.arange(9000.0); self.x = []",
        "self.row, self.window = self.table[n], self.big[n : n + 3]; self.x.append(self.row)",
        "(self.x, self.window, self.row is self.table[n])",
    ),
    "a table that changes late": Case("self.x = np.zeros(9000)", "self.x[n] += n < 90", "self.x.sum()"),
    "a cached method of constants": Case(
        "self.x, self.sizes = 0, [1, 2]",
        "self.x += self.row(n % 9)[0]",
        methods="@functools.lru_cache(4)\ndef row(self, k): return [k * size for size in self.sizes]",
    ),
    "a cache of draws that reset clears": Case(
        "self.x = functools.cache(lambda k: self.np_random.random())",
        "self.x(n % 5)",
        "self.x(0)",
        reset="self.x.cache_clear()",
    ),
    "a constant database and polars frame": Case(
        "self.db = sqlite3.connect(':memory:'); self.db.execute('create table t as select 3 as a')\n"
        "self.table, self.x = polars.DataFrame({'a': [1, None], 'b': ['c', 'd']}), 0",
        "self.x += n * self.table['a'][0] * self.db.execute('select a from t').fetchone()[0]",
        module="import polars, sqlite3",
        methods="def close(self): self.db.close()",
    ),
    "pandas' times": Case(
        "self.x = [pandas.Timestamp('2020', tz=zone) for zone in (None, 'UTC', 'Europe/Paris')]",
        "self.y = pandas.Timedelta(hours=n, nanoseconds=1); self.x = [time + self.y for time in self.x]",
        module="import pandas",
    ),
    "a data frame": Case(
        "self.table, self.x = pandas.DataFrame({'a': range(5000), 'b': 'text'}), 0",
        "self.x += self.table.iloc[n]['a']",
        module="import pandas",
    ),
    "a module that learns": Case(
        "self.net = torch.nn.Linear(1, 1); self.adam = torch.optim.Adam(self.net.parameters())",
        "n % 4 or (self.adam.zero_grad(), self.net(torch.ones(1) * n).sum().backward(), self.adam.step())",
        "self.net.weight.item()",
        "import torch",
    ),
    "an env that is a module": Case(
        "self.register_buffer('x', torch.zeros(2)); self.y = 0",
        "self.x += n; self.y += n",
        "(self.x, self.y)",
        "import torch",
        base="gym.Env, torch.nn.Module",
    ),
    "objects that raise": Case(
        "self.x = Hostile()",
        "object.__setattr__(self.x, 'n', object.__getattribute__(self.x, 'n') + n)",
        "object.__getattribute__(self.x, 'n')",
        """
        def fail(*arguments):
            raise SystemExit("covey ran the env's code")
        class Hostile:
            n = 0
            __getattribute__ = __setattr__ = __eq__ = __repr__ = __bool__ = __len__ = __iter__ = fail
            __reduce__ = __reduce_ex__ = __getstate__ = __copy__ = __deepcopy__ = __call__ = fail
            __class__ = size = property(fail)
        """,
    ),
    "endless things": Case(
        "self.x, self.y = 0, [range(10**30), itertools.repeat(1), np.broadcast_to(1.0, (10**6, 10**6))]",
        "self.x += n",
    ),
}

SAME |= {
    "a shared space that is only seeded": Case("", "", "n", reset="self.action_space.seed(seed)"),
    "a cache of seeded draws": Case(
        "", "", "height(n % 3)", "@functools.cache\ndef height(k): return np.random.default_rng(k).random()"
    ),
    "a C function without state": Case("", "", "LIBC.abs(-n)", "import ctypes\nLIBC = ctypes.CDLL(None)"),
    "a picture that stays as it is": Case(
        "self.x = Image.new('RGB', (4, 4), 'red')", "", "self.x.getpixel((n % 4, 0))", "from PIL import Image"
    ),
    "names that Gymnasium's envs draw with": Case(
        "self.clock, self.window = 0, collections.deque(maxlen=50); del self.observation_space",
        "self.clock += 1; self.window.append(n)",
        "(self.clock, self.window)",
        "from gymnasium.envs.classic_control import CartPoleEnv",
        base="CartPoleEnv",
        methods="def close(self): pass",
    ),
    "an array over a bytearray": Case(
        "self.raw = bytearray(16)",
        "self.x[n % 16] += 1",
        "self.raw",
        reset="self.raw = bytearray(self.raw); self.x = np.frombuffer(self.raw, np.uint8)",
    ),
    "a history": Case(
        "self.x = [{'n': 0}] * 2",
        """
        at = np.float32(n), np.datetime64(n, "s")
        self.x += [{"n": n, "at": at, "to": [str(n), n / 3]} for _ in range(6)]
        self.last = self.x[n % len(self.x)]; self.last["n"] += 1
        self.x.append([np.ones(1) * n, None, 2**200, "\\n"]); self.x[-1:] = [{"n": 1, "more": self.x[-1]}]
        """,
    ),
    "a table of objects that fills up": Case(
        "self.x, self.row = np.zeros((500, 4), object), 0",
        "self.x[self.row] = n, np.float64(n), 'a', 0; self.row += 1",
        "self.x.tolist()",
    ),
    "a figure that it never draws": Case(
        "self.x, self.figure = 0, Figure(); self.axes = self.figure.add_subplot()",
        "self.x += n",
        module="from matplotlib.figure import Figure",
    ),
    "a process that it vouches for": dataclasses.replace(CHILD, methods=CHILD.methods + KEEPS_NOTHING),
    "a module's object with a cached property": Case(
        "self.x = MAP.cells[0]", "self.x = MAP.cells[n % 3]", "(self.x, MAP.longest)", MAP
    ),
}
TIDIES = "def close(self): self.metadata.pop('n', None)"
UNSETS = "def close(self): os.environ.pop('N', None)"
PRIVATE = "__calls = 0\ndef count():\n    global __calls\n    __calls += 1"

SINGLETON = """
class Single(type):
    made = {}
    def __call__(cls): return cls.made.setdefault(cls, super().__call__())
class World(metaclass=Single):
    ore = 0
"""
COUNTED_JOBS = {
    kind: f"import {kind}\n{head}\n    id: int = {field}=itertools.count().__next__)"
    for kind, head, field in [
        ("dataclasses", "@dataclasses.dataclass\nclass Job:", "dataclasses.field(default_factory"),
        ("pydantic", "class Job(pydantic.BaseModel):", "pydantic.Field(default_factory"),
    ]
}
PAINTS = "self.x.putpixel((0, 0), self.x.getpixel((0, 0)) + n)"
FIBONACCI = """
def fibonacci(a=0, b=1):
    while True:
        a, b = b, (a + b) % 1009
        yield a
"""
SHARED_ROWS = {
    "a module's generator": (Case("", "", "DICE.random()", "DICE = np.random.default_rng(1)"), "DICE"),
    "a counter on its class": (Case("", "Env.count += 1", "self.count", methods="count = 0"), "Env.count"),
}
HONEST = SHARED_ROWS | {
    "a generator that outlives episodes": (
        Case("self.x = fibonacci()", "", "next(self.x)", FIBONACCI),
        "Env.x",
    ),
    "one deep inside": (
        Case("self.a = types.SimpleNamespace(b=[fibonacci()])", "", "next(self.a.b[0])", FIBONACCI),
        "Env.a.b (it holds a generator)",
    ),
    "a running hash": (
        Case("self.x = hashlib.md5()", "self.x.update(b'%d' % n)", "self.x.digest()"),
        "Env.x",
    ),
    "a file that it reads": (
        Case("self.x = open(__file__)", "", "next(self.x)", methods="def close(self): self.x.close()"),
        "Env.x",
    ),
    "a module's number": (Case("", "global STEPS; STEPS += 1", "STEPS", "STEPS = 0"), "STEPS"),
    "a module's growing list": (Case("", "SEEN.append(n)", "len(SEEN)", "SEEN = []"), "SEEN"),
    "a default argument": (
        Case("", "", "count()", "def count(calls=[]):\n    calls.append(0)\n    return len(calls)"),
        "count",
    ),
    "a space that its class shares": (Case("", "", "self.observation_space.sample()"), "observation_space"),
    "a module's unseeded generator": (
        Case("self.x = DICE.random()", "", module="DICE = np.random.default_rng()"),
        "DICE is a generator without a seed",
    ),
    "a cached array that it writes to": (
        Case("grid()", "grid()[0] += n", "grid()", "@functools.cache\ndef grid(): return np.zeros(2)"),
        "a cached result of grid() changes",
    ),
    "a cached list that it writes to": (
        Case("log()", "log().append(n)", "log()", "@functools.lru_cache(1)\ndef log(): return []"),
        "a cached result of log() changes",
    ),
    "a database in memory": (
        Case(
            "self.x = sqlite3.connect(':memory:'); self.x.execute('create table sold(n)')",
            "self.x.execute('insert into sold values (?)', [n])",
            "self.x.execute('select sum(n) from sold').fetchone()",
            "import sqlite3",
            methods="def close(self): self.x.close()",
        ),
        "Env.x (it holds a Connection)",
    ),
    "a polars frame that outlives episodes": (
        Case("self.x = polars.DataFrame({'a': [0]})", "self.x += n", "self.x.item()", "import polars"),
        "Env.x (it holds a DataFrame)",
    ),
    "addresses as keys": (
        Case(
            "self.cells, self.x = [Cell()], collections.Counter()",
            "self.x[id(self.cells[0])] += n",
            "0",
            CELL,
        ),
        "the id() of an object in Env.cells",
    ),
    "a table from the system": (Case("self.x = os.urandom(99_000)", "", "self.x[:9]"), "Env.x"),
}
HONEST |= {
    "a process that outlives episodes": (CHILD, "Env.child is another thread or process"),
    "a cached object that it writes to": (
        Case("", "cell().visits += 1", "0", f"{CELL}\n@functools.cache\ndef cell(): return Cell()"),
        "a cached result of cell() changes",
    ),
    "a cached property that it writes to": (
        Case("MAP.longest", "MAP.longest.append(n)", "0", MAP),
        "a cached result of Map.longest changes",
    ),
    "a counter on a log's handler": (Case("", "LOG.error('step')", "0", COUNTS), "LOG changes"),
    "a counter in the process's variables": (
        Case("os.environ['N'] = ''", "os.environ['N'] = str(n)", "0", methods=UNSETS),
        "os.environ['N'] changes",
    ),
    "a context variable": (
        Case("", "N.set(N.get(0) + 1)", "0", "import contextvars\nN = contextvars.ContextVar('n')"),
        "N changes",
    ),
    "a counter in its class's metadata": (
        Case("", "self.metadata['n'] += 1", "self.metadata['n']", methods="metadata = {'n': 0}"),
        "Env.metadata",
    ),
    "a counter in the metadata that it inherits": (
        Case("", "self.metadata['n'] = n", "0", methods=TIDIES),
        "Env.metadata",
    ),
    "a dict on its class that only grows": (
        Case("", "self.seen.setdefault(n, 1)", "len(self.seen)", methods="seen = {}"),
        "Env.seen changes",
    ),
    "a module's private number": (Case("", "count()", "0", PRIVATE), "__calls"),
    "a singleton of a metaclass": (
        Case("World()", "World().ore -= n", "0", SINGLETON),
        "Single.made changes",
    ),
    **{
        f"a counter in a default factory of {kind}": (
            Case("", "Job()", "0", module),
            "Job.id (default factory)",
        )
        for kind, module in COUNTED_JOBS.items()
    },
    "a shared space that each reset seeds again": (
        Case("", "self.time == 19 and self.action_space.sample()", "0", reset="self.action_space.seed(seed)"),
        "Env.action_space changes",
    ),
    "a cache of draws that shows late": (
        Case("", "height(n % 3)", "0", "@functools.cache\ndef height(k): return np.random.rand()"),
        "the cache of height(), which holds random draws",
    ),
    "a method's cache of draws": (
        Case(
            "",
            "self.height(n % 3)",
            "0",
            methods="@functools.cache\ndef height(self, k): return random.random()",
        ),
        "the cache of Env.height(), which holds random draws",
    ),
    "a cached array that it writes to only once": (
        Case("grid(1)[0] += 1", "", "0", "@functools.cache\ndef grid(k): return np.zeros(2)"),
        "a cached result of grid() changes",
    ),
    "the records that a logger's handler keeps": (
        Case(
            "",
            "LOG.error('a leak')",
            "len(LOG.handlers[0].buffer)",
            "import logging.handlers\nLOG = logging.Logger('plant')\n"
            "LOG.addHandler(logging.handlers.BufferingHandler(999))",
        ),
        "LOG changes",
    ),
    "a library's generator": (
        Case("pl.set_random_seed(1)", "", "0", "import polars as pl"),
        "polars.set_random_seed() seeds a global generator",
    ),
    "the same, imported by name": (
        Case("set_random_seed(1)", "", "0", "from polars import set_random_seed"),
        "polars.set_random_seed() seeds a global generator",
    ),
    "C's generator": (
        Case("", "LIBC.rand()", "0", "import ctypes\nLIBC = ctypes.CDLL(None)"),
        "LIBC changes",
    ),
    "the size of a cache": (
        Case("", "cost(n)", "cost.cache_info().currsize > 999", "@functools.cache\ndef cost(n): return n"),
        "the cache_info() of cost()",
    ),
    "a picture that it draws on": (
        Case("self.x = Image.new('I', (1, 1))", PAINTS, "0", "from PIL import Image"),
        "Env.x",
    ),
    "a connection to a database in a file": (
        Case(
            "self.x = sqlite3.connect(f'{__file__}.{uuid.uuid4()}'); self.x.execute('create table sold(n)')",
            "self.x.execute('insert into sold values (?)', [n])",
            "0",
            "import sqlite3",
            methods="def close(self): self.x.close()",
        ),
        "Env.x (it holds a Connection)",
    ),
}
# These may come back, or else be named.
EITHER = {
    "a matplotlib circle that shrinks": Case(
        "self.x = Circle((0, 0), 9.0)",
        "self.x.set_radius(self.x.radius * 0.99)",
        "self.x.radius",
        "from matplotlib.patches import Circle",
    ),
    "a temporary file that it reads": Case(
        "self.x = tempfile.NamedTemporaryFile(); self.x.writelines(b'%d\\n' % i for i in range(999))\n"
        "self.x.seek(0)",
        "line = self.x.readline()",
        "line",
        "import tempfile",
        methods="def close(self): self.x.close()",
    ),
    "a progress bar": Case(
        "self.x = tqdm(file=io.StringIO())", "self.x.update()", "self.x.n // 100", "from tqdm import tqdm"
    ),
}
# No fingerprint sees these. Playing a stretch again does.
BY_TRYING = {
    "a cache of draws": (
        Case("", "", "height(n % 3)", "@functools.cache\ndef height(k): return random.random()"),
        "the cache of height()",
    ),
    "a cache of what has changed since": (
        Case(
            "self.total, self.x = 0, functools.lru_cache(9)(self.price)",
            "self.total += n",
            "self.x(0)",
            methods="def price(self, k): return self.level()\ndef level(self): return self.total",
        ),
        "the cache of Env.price()",
    ),
}
SET_OF_OBJECTS = Case(
    "self.cells = [Cell() for _ in range(30)]; self.x = set(self.cells)",
    "",
    "[self.cells.index(cell) for cell in self.x]",
    CELL,
)


@pytest.mark.parametrize("name", SAME)
def test_what_is_plain_comes_back(name, tmp_path):
    assert resume(SAME[name].write(tmp_path)) == (True, [])


def test_objects_that_an_env_holds_weakly_end_when_it_drops_them(tmp_path):
    case = Case(
        "self.herd = [Cell()]; self.tagged = weakref.WeakSet()",
        "self.herd = [Cell()]; self.tagged.add(self.herd[0])",
        "0",
        f"import weakref\n{CELL}",
        reset="self.tagged.add(self.herd[0])",
    )
    envs = started(case.write(tmp_path), count=1)
    for _ in range(3):
        envs.step(np.zeros(1, np.int64))
        assert len(envs.envs[0].unwrapped.tagged) == 1
        envs.get_state()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("os.environ['MAZE_STAGE'] = '2'", "os.environ['MAZE_STAGE'] changes"),
        ("decimal.getcontext().prec = 4", "decimal.getcontext() changes"),
    ],
)
def test_what_an_env_sets_once_for_the_whole_process_is_named(step, cause, tmp_path):
    with mock.patch.dict(os.environ), decimal.localcontext():
        envs = started(Case("", step, "0").write(tmp_path), count=1)
        envs.step(np.zeros(1, np.int64))
        reasons = envs.audit()
    assert any(cause in reason for reason in reasons), reasons


def test_a_default_argument_that_changes_is_pointed_to(tmp_path):
    case = Case("", "count()", "0", "def count(seen=[]): seen.append(1)")
    assert any("default arguments" in reason for reason in resume(case.write(tmp_path))[1])


def test_a_librarys_function_that_all_envs_hold_does_not_keep_them_together(tmp_path):
    envs = ResumableBatch(recipe_of(Case("self.x = heapq.merge", "", "0").write(tmp_path)), 2, 0, "actor 0")
    envs.saves_separately = True
    envs.start()
    assert envs.shared_object() is None


def test_looking_for_a_secret_runs_none_of_the_envs_code(tmp_path):
    case = SAME["objects that raise"]
    assert resume(case.write(tmp_path), api_key="sk-0123456789abcdef") == (True, [])


@pytest.mark.parametrize("name", HONEST)
def test_what_does_not_come_back_is_named(name, tmp_path):
    case, cause = HONEST[name]
    _, reasons = resume(case.write(tmp_path))
    assert any(cause in reason for reason in reasons), reasons


@pytest.mark.parametrize("name", EITHER)
def test_what_a_library_holds_comes_back_or_is_named(name, tmp_path):
    is_same, reasons = resume(EITHER[name].write(tmp_path), more=150)
    assert any("Env.x" in reason for reason in reasons) if reasons else is_same


def straight_and_resumed(fresh, env, **settings):
    settings |= {"algorithm": "ppo", "steps": 1024, "envs_per_actor": 2, "rollout_steps": 64, "epochs": 1}
    straight = covey.train(**fresh(env=anew(env), **settings))
    folder = stopped_at(512, **fresh(env=anew(env), **settings)).dir
    return straight, covey.resume(folder, env=anew(env), progress=False)


def slow_but(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but(["visited cells", "an unseeded generator"], ROWS))
def test_a_run_resumes_to_the_same_weights(name, fresh, tmp_path):
    straight, resumed = straight_and_resumed(fresh, ROWS[name].write(tmp_path), actors=2)
    assert (resumed.weights_sha256, resumed.exact, straight.exact) == (straight.weights_sha256, True, True)


@pytest.mark.parametrize("name", slow_but(["a counter on its class"], SHARED_ROWS))
def test_a_run_whose_envs_share_state_is_not_exact_even_if_never_resumed(name, fresh, tmp_path):
    case, cause = SHARED_ROWS[name]
    for result in straight_and_resumed(fresh, case.write(tmp_path)):
        assert not result.exact
        assert any(cause in reason for reason in covey.status(result.dir)["inexact_because"])


def test_a_factory_of_a_registered_env_is_exact():
    assert resume(lambda: gym.make("FrozenLake8x8-v1")) == (True, [])


def test_what_the_envs_of_a_vector_share_stays_shared():
    class Sharing(Counter):
        def __init__(self, pot):
            super().__init__(length=7)
            self.pot = pot

        def observe(self):
            self.pot.append(len(self.pot))
            return np.array([len(self.pot)], np.float32)

    def vector():
        pot = []
        return gym.vector.SyncVectorEnv([lambda: Sharing(pot)] * 2)

    assert resume(vector) == (True, [])


SAVES_ITSELF = """
def state_dict(self):
    return {"drawn": self.drawn}

def load_state_dict(self, state):
    self.drawn, self.x = state["drawn"], fibonacci()
    for _ in range(self.drawn):
        next(self.x)
"""
OWN = Case(
    "self.x, self.drawn, self.forgotten, self.port = fibonacci(), 0, 0, os.urandom(4)",
    "self.drawn += 1; self.forgotten += n; last = next(self.x)",
    "(last, self.forgotten)",
    FIBONACCI,
    methods=SAVES_ITSELF,
)


def class_of(case, folder):
    return EnvSource.find(case.write(folder)).maker


@pytest.mark.parametrize(
    "around",
    [
        lambda env: env,
        lambda env: lambda: gym.wrappers.NormalizeObservation(gym.wrappers.TimeLimit(env(), 99)),
        lambda env: vector_of(env, gym.vector.AutoresetMode.NEXT_STEP),
    ],
)
def test_an_envs_own_state_dict_wins_and_what_it_forgets_is_put_back(around, tmp_path):
    assert resume(around(class_of(OWN, tmp_path))) == (True, [])


def test_so_does_a_vector_envs(tmp_path):
    class Remote(gym.vector.AsyncVectorEnv):
        def __init__(self):
            super().__init__([Counter] * 2, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)

        def state_dict(self):
            return {"count": self.get_attr("count")}

        def load_state_dict(self, state):
            self.set_attr("count", state["count"])

    assert resume(Remote, stops=[5]) == (True, [])
    _, (reason,) = resume(lambda: gym.vector.AsyncVectorEnv([Counter] * 2), stops=[5])
    assert "it is a vector env" in reason
    assert "state_dict()" in reason


def test_an_env_that_saves_itself_keeps_its_own_constants(tmp_path):
    env = class_of(OWN, tmp_path)
    old, new = started(env), ResumableBatch(recipe_of(env), 2, 0, "actor 0")
    port = new._backend.envs[0].port
    assert new.set_state(old.get_state()) == []
    assert new._backend.envs[0].port == port != old._backend.envs[0].port


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('return {"drawn": self.drawn}', "raise KeyError('oh')", "Env.state_dict() raised KeyError('oh')"),
        ('state["drawn"], f', 'state["other"], f', "Env.load_state_dict() raised KeyError('other')"),
        ('state["drawn"], f', 'state["drawn"] + 1, f', "does not give back"),
        ("    for _ in", "    self.forgotten = -1\n    for _ in", "Env.forgotten did not come back"),
        ("self.drawn}", "self.drawn, 'x': self.x}", "has to give plain values"),
        (SAVES_ITSELF.partition("state):")[2], " pass", "Env.x (it holds a generator)"),
    ],
)
def test_a_faulty_state_dict_is_named(old, new, cause, tmp_path):
    case = Case(**vars(OWN) | {"methods": SAVES_ITSELF.replace(old, new)})
    _, reasons = resume(case.write(tmp_path))
    assert any(cause in reason for reason in reasons), reasons


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "is_sensitive"),
    [
        (Case("self.x = {'a', 'b', 'c'}", "", "list(self.x)"), True),
        (Case("self.x = list({'a', 'b', 'c'})", ""), True),
        (Case("self.x = NAMES", "", module="RAW = 'a b c'.split()\nNAMES = list(set(RAW))"), True),
        (Case("self.names = list('abcde')", "left = set(self.names) - {'a'}", "[k for k in left]"), True),
        (Case("self.x = set()", "self.x.add(str(n))", "self.x.pop()"), True),
        (Case("self.x = {1: {'a', 'b'}}", "", "[*self.x[1]]"), True),
        (Case("self.x = {Key.A, Key.B}", "", "tuple(self.x)", "Key = enum.Enum('Key', 'A B')"), True),
        (Case("", "", "hash('a')"), True),
        (
            Case("self.x = {'a', 'b'}", "self.x.add(str(n))", "('a' in self.x, sorted(self.x), len(self.x))"),
            False,
        ),
        (
            Case("self.x = {'a', 'b'}", "", "any(k == 'a' for k in self.x - {'b'}) and 'a' in {'a', 'c'}"),
            False,
        ),
        (Case("self.x, self.name = {(1, 2)}, 'a'", "self.x.add((n, 1))", "list(self.x)"), False),
        (Case("self.x = {'size': 9}", "", "list(set(range(self.x['size'])) - {n})"), False),
    ],
)
def test_without_a_hash_seed_only_code_that_reads_the_order_of_strings_is_inexact(
    case, is_sensitive, tmp_path, monkeypatch
):
    env = case.write(tmp_path)
    assert resume(env) == (True, [])
    monkeypatch.setattr(trial, "are_strings_pinned", lambda: False)
    reasons = trial.OrderWatch(recipe_of(env)).look_at(started(env))
    assert all("PYTHONHASHSEED" in reason for reason in reasons)
    assert bool(reasons) == is_sensitive
    if is_sensitive:
        assert "depend on how strings hash" in finish(launch("-m", "covey", "check", env))


def test_an_env_that_raises_alike_in_both_trials_is_reproducible(tmp_path, monkeypatch):
    env = Case("self.x = {'a', 'b'}", "assert self.time < 9", "0").write(tmp_path)
    monkeypatch.setattr(trial, "are_strings_pinned", lambda: False)
    assert trial.OrderWatch(recipe_of(env)).look_at(started(env)) == []


def test_each_layout_of_a_trial_gives_a_set_of_objects_another_order(tmp_path):
    recipe = recipe_of(SET_OF_OBJECTS.write(tmp_path))
    assert len({tuple(trial.play_elsewhere(1, recipe, 20, layout=one).trace) for one in range(4)}) == 4


def test_the_order_of_a_set_of_objects_is_tried_and_named(fresh, tmp_path):
    env = SET_OF_OBJECTS.write(tmp_path)
    result = covey.train(**fresh(algorithm="ppo", env=env, steps=128, envs_per_actor=2, epochs=1))
    (reason,) = covey.status(result.dir)["inexact_because"]
    assert "the order of Env.x" in reason
    assert "Env.x" in " ".join(check_env(recipe_of(env)).warnings)


@pytest.mark.parametrize("name", BY_TRYING)
def test_state_in_a_cache_is_witnessed_and_check_names_it(name, fresh, tmp_path):
    case, cause = BY_TRYING[name]
    assert cause in " ".join(check_env(recipe_of(case.write(tmp_path))).warnings)
    straight, resumed = straight_and_resumed(fresh, case.write(tmp_path))
    assert resumed.weights_sha256 != straight.weights_sha256 and not resumed.exact


SCRIPT = """
import json, sys, covey
settings = dict(inline=True, progress=False, tensorboard=False, eval_every=0, envs_per_actor=2, epochs=1)
_, folder, *envs = sys.argv
results = [covey.train("ppo", env, steps=256, dir=f"{folder}/{i}", **settings) for i, env in enumerate(envs)]
print(json.dumps([(result.weights_sha256, result.exact) for result in results]))
"""


@pytest.mark.slow
def test_new_processes_give_one_hash_or_say_why_not(tmp_path):
    cases = [Case("self.x = set('abcdefgh')", "", "list(self.x)"), SAME["strings for membership"]]
    cases.append(ROWS["an unseeded generator"])
    for index in range(3):
        (tmp_path / str(index)).mkdir()
    envs = [case.write(tmp_path / str(index)) for index, case in enumerate(cases)]

    def run(name, seed):
        environment = own_environment() | {"PYTHONHASHSEED": seed}
        return json.loads(
            finish(launch("-c", SCRIPT, tmp_path / name, *envs, env=environment)).splitlines()[-1]
        )

    first, second, pinned, again = run("a", "random"), run("b", "random"), run("c", "0"), run("d", "0")
    assert [exact for _, exact in first] == [False, True, True]
    assert first[1:] == second[1:] == pinned[1:]
    assert pinned == again
    assert pinned[0][1]


@pytest.mark.parametrize(
    ("case", "verdicts", "warning"),
    [
        (ROWS["an unseeded generator"], (False, True), "without a seed, made at case.py:"),
        (SAME["an unseeded generator that reset replaces"], (True, True), None),
        (HONEST["a generator that outlives episodes"][0], (True, False), "Env.x"),
        (HONEST["a counter on its class"][0], (False, False), "Env.count changes"),
    ],
)
def test_check_gives_a_runs_verdict(case, verdicts, warning, tmp_path):
    findings = check_env(recipe_of(case.write(tmp_path)))
    assert (findings.is_reproducible, findings.is_restorable) == verdicts
    # These envs ignore their actions, which the check says too.
    others = [line for line in findings.warnings if not line.startswith("The actions changed nothing")]
    assert warning in " ".join(others) if warning else not others


def test_generators_outside_envs_stay_unseeded():
    started(Counter)
    assert np.random.default_rng().random() != np.random.default_rng().random()


def test_each_env_has_its_own_arguments_and_the_config_keeps_the_original(fresh, tmp_path):
    case = Case("self.x = arguments['levels']", "", reset="self.x.append(self.x.pop(0) + 1)")
    levels = [1, 2, 3]
    straight, resumed = straight_and_resumed(fresh, case.write(tmp_path), env_args={"levels": levels})
    assert (resumed.weights_sha256, resumed.exact) == (straight.weights_sha256, True)
    assert levels == [1, 2, 3]
    with open(f"{resumed.dir}/config.toml", "rb") as file:
        assert "[1, 2, 3]" in str(tomllib.load(file))


def test_a_large_array_is_copied_only_where_it_is_written_and_a_lock_is_shared(monkeypatch):
    monkeypatch.setattr(arguments, "COPY_ON_WRITE_BYTES", 64)
    table, lock = np.asfortranarray(np.arange(64.0).reshape(8, 8)), threading.Lock()
    copier, given = arguments.ArgumentCopier(), {"config": {"table": table, "lock": lock, "log": []}}
    one, other = (copier.copy(given)["config"] for _ in range(2))
    one["table"][0, 1] = -1
    assert np.array_equal(other["table"], table)
    assert (table[0, 1], other["table"].flags.owndata) == (1, False)
    assert one["lock"] is lock
    assert one["log"] is not other["log"]


@pytest.mark.parametrize(
    "table",
    ["np.arange(2e5)", "list(range(200_000))", "{i: (i, 'a') for i in range(50_000)}", "'ab' * 500_000"],
)
def test_a_constant_table_is_not_stored(table, tmp_path):
    env = Case(f"self.table, self.x = {table}, 0", "self.x += n").write(tmp_path)
    assert len(encode(started(env).get_state())) < 20_000
    assert resume(env, stops=[30], count=1) == (True, [])


def test_what_is_too_large_to_save_or_to_hash_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_BYTES", 999)
    growing = Case("self.x = np.zeros(1)", "self.x = np.append(self.x, [n] * 9)", "self.x.sum()")
    assert "Env.x did not come back" in " ".join(resume(growing.write(tmp_path))[1])
    monkeypatch.setattr(fingerprint, "MAX_VALUES", 9_999)
    doubling = Case("self.x = ()\nfor _ in range(99): self.x = (self.x, self.x)", "", "0")
    assert "Env.x holds a structure of more than 9,999" in " ".join(resume(doubling.write(tmp_path))[1])


@pytest.mark.parametrize("named", ["wave.Wave_read", "subprocess.Popen"])
def test_a_checkpoint_cannot_bring_in_a_class_that_the_env_does_not_know(named, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    env = ROWS["a growing list of dataclasses"].write(tmp_path)
    envs = started(env)
    for _ in range(25):
        envs.step(np.zeros(2, int))
    state = decode(encode(envs.get_state()), "a test")
    snapshot = state["backend"]["snapshot"]
    snapshot["graph"] = np.frombuffer(
        snapshot["graph"].tobytes().replace(b'"Item"', b'"%s"' % named.encode()), "u1"
    )
    reasons = ResumableBatch(recipe_of(env), 2, 0, "actor 0").set_state(state)
    assert f"knows no class {named}" in reasons[0]
    assert "wave" not in sys.modules
