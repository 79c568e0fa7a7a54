"""Immutable values of the standard library, NumPy, pandas and JAX, taken apart and built again."""

import datetime
import decimal
import itertools
import pathlib
import re
import struct
import sys
import types
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.common.references import module_of

SCALARS = frozenset({type(None), bool, int, float, str})

_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_DATE = ("year", "month", "day")
_PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path()))

_Codec = tuple[Callable[[Any], Any], Callable[..., Any]]


def _by_attributes(make: Callable[..., Any], *names: str) -> _Codec:
    return lambda value: [getattr(value, name) for name in names], make


def _with_fold(kind: type, *names: str) -> _Codec:
    return _by_attributes(lambda *parts: kind(*parts[:-1], fold=parts[-1]), *names)


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.names is not None and dtype.fields is not None:
        fields = [
            (name, describe_dtype(dtype.fields[name][0]), dtype.fields[name][1]) for name in dtype.names
        ]
        return ("record", tuple(fields), dtype.itemsize)
    if dtype.subdtype is not None:
        return ("block", describe_dtype(dtype.subdtype[0]), dtype.subdtype[1])
    return "T" if dtype.kind == "T" else dtype.str


def make_dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, str):
        return np.dtype(description)
    form, inner, size = description
    if form == "block":
        return np.dtype((make_dtype(inner), tuple(size)))
    names, formats, offsets = ([field[part] for field in inner] for part in range(3))
    spec: Any = {"names": names, "formats": [*map(make_dtype, formats)], "offsets": offsets, "itemsize": size}
    made: np.dtype[Any] = np.dtype(spec)
    return made


def _make_number(description: Any, data: bytes) -> Any:
    dtype = make_dtype(description)
    return np.frombuffer(data, dtype).copy()[0] if dtype.itemsize else dtype.type()


class JaxArray:
    """Stands for JAX's class, which covey does not import."""


def _make_jax_array(dtype: str, shape: tuple[int, ...], is_weak: bool, data: bytes) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape)
    # A weak type is that of a Python number.
    return sys.modules["jax.numpy"].array(array.item() if is_weak and not shape else array)


class PandasTime:
    """Stands for pandas' Timestamp and Timedelta."""


def _make_pandas_time(time: Any, zone: Any) -> Any:
    pandas = sys.modules["pandas"]
    if type(time) is np.timedelta64:
        return pandas.Timedelta(time)
    made = pandas.Timestamp(time)
    return made if zone is None else made.tz_localize("UTC").tz_convert(zone)


CODECS: dict[type, _Codec] = {
    JaxArray: (lambda array: [array.dtype.name, array.shape, array.weak_type], _make_jax_array),
    PandasTime: (lambda time: [time.asm8, getattr(time, "tzinfo", None)], _make_pandas_time),
    int: (lambda value: [hex(value)], lambda text: int(text, 16)),
    float: (lambda value: [struct.pack("<d", value)], lambda data: struct.unpack("<d", data)[0]),
    complex: _by_attributes(complex, "real", "imag"),
    range: _by_attributes(range, "start", "stop", "step"),
    slice: _by_attributes(slice, "start", "stop", "step"),
    types.EllipsisType: (lambda value: [], lambda: ...),
    decimal.Decimal: (lambda value: [str(value)], decimal.Decimal),
    datetime.date: _by_attributes(datetime.date, *_DATE),
    datetime.time: _with_fold(datetime.time, *_TIME),
    datetime.datetime: _with_fold(datetime.datetime, *_DATE, *_TIME),
    datetime.timedelta: _by_attributes(datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.timezone: (lambda value: value.__getinitargs__(), datetime.timezone),
    zoneinfo.ZoneInfo: _by_attributes(zoneinfo.ZoneInfo, "key"),
    re.Pattern: _by_attributes(re.compile, "pattern", "flags"),
    np.dtype: (lambda value: [describe_dtype(value)], make_dtype),
    np.generic: (lambda value: [describe_dtype(value.dtype)], _make_number),
    **{kind: (lambda value: [str(value)], kind) for kind in _PATHS},
}
"""What gives a value's arguments, and what makes it from those and from its bytes, if it is an array."""
MAKERS = {kind.__name__: make for kind, (_, make) in CODECS.items()}


def codec_of(kind: type) -> type | None:
    """The class whose codec serves `kind`, if it is a value's."""
    if kind in CODECS:
        return kind
    if kind.__name__ == "ArrayImpl" and module_of(kind).startswith("jax"):
        return JaxArray
    if kind.__name__ in ("Timestamp", "Timedelta") and module_of(kind).partition(".")[0] == "pandas":
        return PandasTime
    is_numpys = module_of(kind).startswith("numpy")
    return next((base for base in (np.generic, np.dtype) if is_numpys and issubclass(kind, base)), None)


_SEQUENCES: tuple[Any, ...] = ([], (), range(0), "", "é")
ITERATORS: dict[type, Callable[..., Any]] = {
    **{type(iter(sequence)): iter for sequence in _SEQUENCES},
    **{kind: kind for kind in (itertools.count, itertools.cycle, itertools.repeat, enumerate)},
}
"""Iterators that say where they are through `__reduce__`, and what makes each."""
