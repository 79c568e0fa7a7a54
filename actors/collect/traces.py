"""Traces of state that envs keep outside a checkpoint, such as a counter in a file.

A round that covey throws away advances such state, and the rollouts may show that only much later. So when
a round is played twice, its traces are compared too: the earlier content of each file that the envs read
and change, and the new value of each whole number that changes on an env. Floats are left out, since they
may be readings of a clock.
"""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
import psutil
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.collect.files import File, stamp, watching
from covey.actors.envs.restore.objects.kinds import has_state_dict

Traces = dict[str, int]
"""A digest for each file or attribute, by its name in a message."""

_BYTES_OF_A_FILE, _ROWS_OF_A_DATABASE = 2**20, 100_000
_CLOCK_TICK = 0.01
"""By so much a file's time may lag behind the clock."""
_open, _listdir = open, os.listdir


def merged(parts: Iterable[Mapping[str, int]]) -> Traces:
    """The result does not depend on how the envs were divided among the parts."""
    traces: Traces = {}
    for part in parts:
        for name, digest in part.items():
            traces[name] = (traces.get(name, 0) + digest) % 2**63
    return traces


def first_difference(one: Traces, other: Traces) -> str | None:
    """Only digests are compared, since a temporary file has another name in each process."""
    unmatched = set(one.values()) ^ set(other.values())
    return next((name for name, digest in (*one.items(), *other.items()) if digest in unmatched), None)


@contextmanager
def tracing(envs: Sequence[Any]) -> Iterator[Traces]:
    """The traces are filled in when the block ends."""
    before = _whole_numbers(envs)
    with tracing_files() as traces:
        yield traces
    traces |= merged(
        {name: digest_of(f"{name}={value}".encode())}
        for (layer, name), value in _whole_numbers(envs).items()
        if before.get((layer, name)) != value
    )


def saves_itself(envs: Sequence[Any]) -> bool:
    return any(map(has_state_dict, _layers(envs)))


def _layers(envs: Sequence[Any]) -> Iterable[Any]:
    """The envs, and all that their wrappers hold."""
    layers: dict[int, Any] = {}
    for layer in envs:
        while hasattr(layer, "reset") and id(layer) not in layers:
            layers[id(layer)], layer = layer, getattr(layer, "__dict__", {}).get("env")
    return layers.values()


def _whole_numbers(envs: Sequence[Any]) -> dict[tuple[int, str], int]:
    """Those of an env that saves itself are left out, since they may be a simulator's handles."""
    return {
        (id(layer), f"{type(layer).__name__}.{name}"): int(value)
        for layer in _layers(envs)
        if not has_state_dict(layer)
        for name, value in getattr(layer, "__dict__", {}).items()
        if issubclass(type(value), int | np.integer)
    }


@contextmanager
def tracing_files() -> Iterator[Traces]:
    """A log, which is never read, leaves no trace. Nor does a scratch file, which is first overwritten."""
    traces, files, began = Traces(), dict[str, File](), time.time() - _CLOCK_TICK
    with watching(files, _content, folders=False):
        yield traces
    found = {}
    for path, file in files.items():
        if file.is_database:
            if stamp(path) not in (file.stamp, None):
                found[path] = _rows(path)
        elif file.is_read and not file.is_scratch and _has_changed(path, file, began):
            found[path] = file.content
    traces |= merged(
        {f"the {'folder' if os.path.isdir(path) else 'file'} {os.path.basename(path)}": digest}
        for path, digest in sorted(found.items())
    )


def _has_changed(path: str, file: File, began: float) -> bool:
    if not os.path.exists(path):
        return False
    if file.content != _content(path):
        return True
    # One that is open for writing may have changed before the env opened it once more.
    held = psutil.Process().open_files() if os.path.getmtime(path) > began else []
    return any(one.path == os.path.realpath(path) and one.mode != "r" for one in held)


def _content(path: str) -> int:
    if not os.access(path, os.R_OK):
        return 0
    if os.path.isdir(path):  # The names in it may be temporary ones.
        return digest_of(b"folder", len(_listdir(path)))
    if not (size := os.stat(path).st_size):  # A pipe, or a file under /proc, has no size either.
        return 0
    with _open(path, "rb") as file:
        return digest_of(file.read(_BYTES_OF_A_FILE), size)


def _rows(path: str) -> int:
    """What a database holds afterwards, since nothing tells beforehand whether the env will clear it."""
    sqlite = sys.modules["sqlite3"]
    with suppress(sqlite.Error), closing(sqlite.connect(path, timeout=0)) as database:
        rows = [*database.execute("PRAGMA user_version"), *islice(database.iterdump(), _ROWS_OF_A_DATABASE)]
        if len(rows) <= _ROWS_OF_A_DATABASE:
            return digest_of(ascii(rows).encode())
    return digest_of(repr(stamp(path)).encode())  # It is large or locked, and so counts as never the same.
