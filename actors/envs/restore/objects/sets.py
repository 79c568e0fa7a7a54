"""A set's hash table, which decides the order of its members now and after every later change.

Two equal sets can list their members in the same order and still differ after the next `add` or `pop`.
Python does not show the table, so it is read from CPython's memory, if a trial shows that this works.
"""

import contextlib
import ctypes
import dataclasses
import datetime
import enum
import functools
import graphlib
import itertools
import pathlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.actors.envs.restore.objects.kinds import kind_of

MAX_SLOTS = 2**27


class Hashing(enum.IntEnum):
    """What a value's hash depends on."""

    VALUE = 0
    HASH_SEED = 1
    ADDRESS = 2


class Table(NamedTuple):
    size: int
    finger: int
    """Where `pop` looks next."""
    used: list[int]
    """The slot of each member, in their order."""
    deleted: list[int]


class _Header(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_ssize_t)
        for name in ("references", "type", "fill", "used", "mask", "table", "hash", "finger")
    )


def _read(members: Any) -> Table:
    header = _Header.from_address(id(members))
    memory = ctypes.string_at(header.table, (header.mask + 1) * 2 * ctypes.sizeof(ctypes.c_ssize_t))
    keys, hashes = np.frombuffer(memory, np.intp).reshape(-1, 2).T
    used, deleted = (np.flatnonzero(mask).tolist() for mask in ((keys != 0) & (hashes != -1), hashes == -1))
    return Table(header.mask + 1, header.finger, used, deleted)


@functools.cache
def are_tables_readable() -> bool:
    is_cpython = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if not is_cpython or not set.__basicsize__ == frozenset.__basicsize__ >= ctypes.sizeof(_Header):
        return False
    trial = {1, 3, 6}
    trial.pop()
    header = _Header.from_address(id(trial))
    is_laid_out_so = (header.type, header.fill, header.used, header.mask) == (id(set), 3, 2, 7)
    # A small set keeps its table inside itself, so no stray address is ever followed.
    is_laid_out_so &= 0 < header.table - id(trial) < set.__basicsize__
    return is_laid_out_so and _read(trial) == Table(8, 2, [3, 6], [1])


def table_of(members: Any) -> Table | None:
    return _read(members) if are_tables_readable() else None


class _Filler:
    """Takes up one slot."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __hash__(self) -> int:
        return self.slot


class _Stopper(_Filler):
    """Ends an `update` as soon as it meets the filler of its slot."""

    __hash__ = _Filler.__hash__

    def __eq__(self, other: object) -> bool:
        raise InterruptedError


def _grow(target: set[Any], first: _Filler, size: int) -> None:
    """Leave only `first` in a table of `size` slots. `update` makes room before it adds anything."""
    set.clear(target)
    set.add(target, first)
    if size > 8:
        with contextlib.suppress(InterruptedError):
            set.update(target, dict.fromkeys([_Stopper(first.slot), *range(size, size * 3 // 2 - 3)]))


def refill(target: set[Any], members: Sequence[Any], table: Table | None) -> None:
    """Give `target` these members, each in the slot that it had."""
    set.clear(target)
    if table is None or not are_tables_readable() or max(table.size, table.finger) > MAX_SLOTS:
        set.update(target, members)
        return
    if table.finger:
        _grow(target, _Filler(table.finger - 1), 1 << table.finger.bit_length())
        set.pop(target)
        set.clear(target)
    fillers = {slot: _Filler(slot) for slot in (*table.used, *table.deleted)}
    if fillers:
        _grow(target, next(iter(fillers.values())), table.size)
        set.update(target, fillers.values())
    for slot, member in zip(table.used, members, strict=True):
        set.discard(target, fillers[slot])  # The only free slot on the member's way is now its own.
        set.add(target, member)
    for slot in table.deleted:
        set.discard(target, fillers[slot])


class _Padding:
    """In a dict it is a key of its own. A set then takes it for `twin`, which it already has."""

    def __init__(self, twin: Any) -> None:
        self.twin, self.is_equal = twin, False

    def __hash__(self) -> int:
        return hash(self.twin)

    def __eq__(self, other: object) -> bool:
        return self.is_equal


def frozen(members: Sequence[Any], table: Table | None) -> frozenset[Any]:
    """With the table that it had, if one of Python's ways to make a frozenset leads there."""
    if not members or table is None or not are_tables_readable() or table.size > MAX_SLOTS:
        return frozenset(members)
    refill(like := set[Any](), members, table._replace(finger=0))
    fillers = {slot: _Filler(slot) for slot in table.deleted}
    order = _insertion_order(dict(zip(table.used, members, strict=True)) | fillers, table.size)
    # A set that is made from a dict takes its size from the dict's.
    padding = [_Padding(member) for member in itertools.islice(itertools.cycle(order), table.size * 3 // 8)]
    padded = dict.fromkeys([*order, *padding[len(order) :]])
    for pad in padding:
        pad.is_equal = True
    ways = (frozenset(fillers.values()).symmetric_difference(source) for source in (padded, order))
    half = table.size // 2 - 1  # More would bring a larger table, unless they are added afterwards.
    made = [frozenset(like), *ways, frozenset(dict.fromkeys(order[:half])).union(order[half:])]
    return next((one for one in made if one == like and _read(one) == table), made[0])


def _insertion_order(members: Mapping[int, Any], size: int) -> list[Any]:
    """Each member, by its slot, after those that it passed over on the way there."""
    passed = {
        slot: set(itertools.takewhile(slot.__ne__, itertools.islice(_probes(hash(member), size), 999)))
        for slot, member in members.items()
    }
    try:
        return [
            members[slot] for slot in graphlib.TopologicalSorter(passed).static_order() if slot in members
        ]
    except graphlib.CycleError:  # One took the slot of a member that had been removed.
        return list(members.values())


def _probes(hashed: int, size: int) -> Iterator[int]:
    """The slots that CPython tries."""
    perturb = hashed % 2**sys.hash_info.width
    slot = perturb % size
    while True:
        yield from range(slot, slot + (10 if slot + 9 < size else 1))
        perturb >>= 5
        slot = (slot * 5 + 1 + perturb) % size


def hashing_of(members: Iterable[Any], depth: int = 6) -> Hashing:
    """The least steady thing that any of their hashes depends on."""
    worst = Hashing.VALUE
    for member in members:
        cls: Any = type(member)
        if cls is int or cls is float:
            continue
        kind = kind_of(member)
        if member is None:
            found = Hashing.ADDRESS if sys.version_info < (3, 12) else Hashing.VALUE
        elif issubclass(cls, str | bytes | datetime.date | datetime.time | pathlib.PurePath):
            found = Hashing.HASH_SEED
        elif kind.family == "enum":
            found = Hashing.HASH_SEED if cls.__hash__ is enum.Enum.__hash__ else Hashing.VALUE
        elif cls.__hash__ is object.__hash__ or kind.label.startswith("Box2D."):
            found = Hashing.ADDRESS
        elif not depth or kind.family == "value":
            continue
        elif kind.family in ("tuple", "set"):
            found = hashing_of(kind.base.__iter__(member), depth - 1)
        else:  # Its own `__hash__` most likely uses its simple attributes.
            parts = [part for part in kind.attributes(member).values() if type(part).__hash__ is not None]
            found = hashing_of(parts, min(depth - 1, 1))
            found = found if dataclasses.is_dataclass(cls) else min(found, Hashing.HASH_SEED)
        worst = max(worst, found)
    return worst
