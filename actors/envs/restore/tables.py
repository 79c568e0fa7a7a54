"""What is large, read at the speed of C: long containers by column, and like arrays by their difference.

A table is a list of levels. Each level has a type code for each of its values, and a column for each type.
The contents of its lists, tuples and dicts make up the next level. Any other value is left to the caller.
"""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.restore.objects.values import SCALARS
from covey.common.secrets import holds_secret

LEAST_ITEMS = 256
MAX_VALUES, MAX_TEXT = 30_000_000, 2**30

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}
_NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdMm")
_TIMES = {np.datetime64, np.timedelta64}
_MOST_LEVELS = 8
_BLOCK = 512
_chain = itertools.chain.from_iterable


def without_filler(array: Any) -> tuple[list[Any], list[Any]]:
    """An object array's items up to the unused end of a long one, and the scalar that fills that, if any."""
    flat = array.ravel()
    if len(flat) < LEAST_ITEMS or type(filler := flat[-1]) not in (int, type(None)):
        return flat.tolist(), []
    addresses = np.frombuffer(flat.tobytes(), np.intp)
    used = flat[: np.flatnonzero(addresses != addresses[-1]).max(initial=-1) + 1].tolist()
    while used and type(used[-1]) is type(filler) and used[-1] == filler:  # Equal, but another object.
        used.pop()
    return (used, [filler]) if len(flat) - len(used) >= LEAST_ITEMS else (flat.tolist(), [])


def _coded(level: Sequence[Any]) -> tuple[list[type], Any]:
    """The types in it, and for each value the number of its type."""
    types = list(map(type, level))
    numbers = {cls: number for number, cls in enumerate(dict.fromkeys(types))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, types), np.int32, len(level))


def survey(items: Sequence[Any]) -> tuple[int, list[Any], list[Any]] | None:
    """Of a table that `marshal` can read: its size, its lists and dicts, and the NumPy types in it."""
    plain = SCALARS | {*_CONTAINERS.values()}
    level, mutable, count, text, numpys = items, list[Any](), 0, 0, list[Any]()
    for _ in range(_MOST_LEVELS):
        count, types = count + len(level), set(map(type, level))
        if not types <= plain:
            if len(items) < LEAST_ITEMS or not types <= plain | _NUMPY_SCALARS:
                return None
            classes, codes = _coded(level)
            units = [time.dtype.str for cls in classes if cls in _TIMES for time in _only(cls, level, types)]
            numpys.append((repr(classes), codes.tobytes(), units))
        texts, lists, tuples, dicts = (_only(cls, level, types) for cls in (str, list, tuple, dict))
        text += sum(map(len, texts))
        if text > MAX_TEXT or count + sum(map(len, _chain((lists, tuples, dicts)))) > MAX_VALUES:
            return None
        if not (lists or tuples or dicts):
            return count, mutable, numpys
        mutable += _chain((lists, dicts))
        level = [*_chain(lists), *_chain(tuples), *_chain(dicts), *_chain(map(dict.values, dicts))]
    return None


def _only(cls: type, level: Sequence[Any], types: set[type]) -> Sequence[Any]:
    if cls not in types:
        return ()
    return level if len(types) == 1 else [item for item in level if type(item) is cls]


def pack(level: Sequence[Any], alone: Collection[int], store: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """Gives the levels, and the values that are left. `store` takes bytes.

    `alone` has the ids of the lists and dicts that nothing else refers to, which need no identity.
    """
    levels: list[Any] = []
    others: list[Any] = []
    while level:
        classes, codes = _coded(level)
        columns, below = list[Any](), list[Any]()
        for number, cls in enumerate(classes):
            members, column = list(itertools.compress(level, (codes == number).tolist())), None
            if cls in _CONTAINERS.values() and len(levels) < _MOST_LEVELS:
                if cls is not tuple:
                    is_alone = np.fromiter(map(alone.__contains__, map(id, members)), np.bool_, len(members))
                    codes[np.flatnonzero(codes == number)[~is_alone]] = -1
                    members = list(itertools.compress(members, is_alone.tolist()))
                column = [cls.__name__, store(np.fromiter(map(len, members), np.int64, len(members)))]
                below += _chain(_chain(map(dict.items, members)) if cls is dict else members)
            elif (packed := _scalars(cls, members)) is not None:
                column = [packed[0], store(packed[1])]
            else:
                codes[codes == number] = -1
            columns.append(column)
        others += itertools.compress(level, (codes == -1).tolist())
        levels.append([store(codes.astype(np.int8 if len(classes) < 128 else np.int32)), len(level), columns])
        level = below
    return levels, others


def _scalars(cls: type, members: list[Any]) -> tuple[str, Any] | None:
    if cls is float:
        return "float", np.array(members, np.float64)
    if cls in _NUMPY_SCALARS:
        if cls in _TIMES and len({member.dtype for member in members}) > 1:
            return None
        array = np.array(members, members[0].dtype)
        return array.dtype.char if array.dtype.kind in "biuf" else array.dtype.str, array.view(np.uint8)
    if cls not in SCALARS or (cls is int and max(map(abs, members)) >= 2**128):
        return None
    if cls is str:  # The same few keys, over and over.
        words = {word: number for number, word in enumerate(dict.fromkeys(members))}
        if not all(word.isprintable() and not holds_secret(word) for word in words):
            return None
        return "words", json.dumps([list(words), list(map(words.__getitem__, members))]).encode()
    return "json", json.dumps(members, separators=(",", ":")).encode()


def unpack(levels: list[Any], others: list[Any], read: Callable[[Any], bytes]) -> list[Any]:
    below: Iterator[Any] = iter(())
    others = list(others)
    for place, count, columns in reversed(levels):
        data = read(place)
        codes = np.frombuffer(data, np.int8 if len(data) == count else np.int32)
        first = len(others) - int((codes == -1).sum())
        sources = [iter(_column(column[0], read(column[1]), below) if column else ()) for column in columns]
        sources.append(iter(others[first:]))  # Code -1 finds it.
        del others[first:]
        below = iter(list(map(next, map(sources.__getitem__, codes.tolist()))))
    return list(below)


def _column(form: str, data: bytes, below: Iterator[Any]) -> Iterable[Any]:
    if form in _CONTAINERS:
        rows = zip(below, below, strict=True) if form == "dict" else below
        return [_CONTAINERS[form](itertools.islice(rows, n)) for n in np.frombuffer(data, np.int64).tolist()]
    if form == "words":
        words, numbers = json.loads(data)
        return map(words.__getitem__, numbers)
    if form == "json":
        return list(json.loads(data))
    return np.frombuffer(data, np.float64).tolist() if form == "float" else list(np.frombuffer(data, form))


def difference(new: Any, old: Any) -> Any:
    """Of bytes: flags for the blocks that differ, flags for the bytes that do in those, and these bytes."""
    differs = np.pad(new != old, (0, -len(new) % _BLOCK)).reshape(-1, _BLOCK)
    blocks = differs.any(axis=1)
    return np.concatenate(
        [np.packbits(blocks), np.packbits(differs[blocks]), new[differs.ravel()[: len(new)]]]
    )


def with_difference(old: Any, stored: Any) -> bytes:
    count = -(-len(old) // _BLOCK)
    blocks, rest = (
        np.unpackbits(stored[: -(-count // 8)], count=count).view(np.bool_),
        stored[-(-count // 8) :],
    )
    differs, flags = np.zeros((count, _BLOCK), np.bool_), int(blocks.sum()) * _BLOCK // 8
    differs[blocks] = np.unpackbits(rest[:flags]).reshape(-1, _BLOCK)
    new = old.copy()
    new[differs.ravel()[: len(old)]] = rest[flags:]
    return bytes(new)
