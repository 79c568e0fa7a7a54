"""Traces of state that envs keep outside a checkpoint, such as a counter in a file.

A round that covey throws away advances such state, and the rollouts may show that only much later. So when
a round is played twice, its traces are compared too: the earlier content of each file that the envs read
and change, and the new value of each whole number that changes on an env. Floats are left out, since they
may be readings of a clock.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.collect.files import DATABASE, reads, stamp, watching_files
from covey.actors.envs.restore.objects.kinds import has_state_dict

Traces = dict[str, int]
"""A digest for each file or attribute, by its name in a message."""

_BYTES_OF_A_FILE = 2**20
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
    first: dict[str, int | None] = {}
    read: dict[str, str] = {}

    def note(path: str, mode: str) -> None:
        if path not in first:
            first[path] = None if {"w", "x"} & set(mode) else _content(path, mode)
        if reads(mode):
            read.setdefault(path, mode)

    traces: Traces = {}
    with watching_files(note):
        yield traces
    traces |= merged(
        {f"the {'folder' if os.path.isdir(path) else 'file'} {os.path.basename(path)}": content}
        for path, mode in sorted(read.items())
        if (content := first[path]) is not None and os.path.exists(path) and content != _content(path, mode)
    )


def _content(path: str, mode: str) -> int:
    if not os.path.exists(path) or not os.access(path, os.R_OK):
        return 0
    if os.path.isdir(path):  # The names in it may be temporary ones.
        return digest_of(b"folder", len(_listdir(path)))
    if mode == DATABASE:  # Closing its file would drop the locks of every connection in this process.
        return digest_of(repr(stamp(path)).encode())
    if not (size := os.stat(path).st_size):  # A pipe, or a file under /proc, has no size either.
        return 0
    with _open(path, "rb") as file:
        return digest_of(file.read(_BYTES_OF_A_FILE), size)
