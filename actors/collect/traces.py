"""Traces of state that envs keep outside a checkpoint, such as a counter in a file.

A round that covey throws away advances such state, and the rollouts may show that only much later. So when
a round is played twice, its traces are compared too: the earlier content of each file that the envs read
and change, and the new value of each whole number that changes on an env. Floats are left out, since they
may be readings of a clock.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.envs.restore.objects.kinds import has_state_dict

Traces = dict[str, int]
"""A digest for each file or attribute, by its name in a message."""

_BYTES_OF_A_FILE = 2**20
_open = open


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
    read: set[str] = set()
    thread: int | None = threading.get_ident()

    def watching(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], str | os.PathLike) and threading.get_ident() == thread:
                path, mode = os.path.abspath(args[0]), str(args[1] if args[1:] else kwargs.get("mode", "r"))
                if path not in first:
                    first[path] = None if {"w", "x"} & set(mode) else _content(path)
                read.update([path] if {"r", "+"} & set(mode) else [])
            return function(*args, **kwargs)

        return call

    traces: Traces = {}
    with ExitStack() as stack:  # An audit hook could not be removed, and would slow the user's process down.
        for name in ("builtins.open", "io.open"):
            stack.enter_context(mock.patch(name, watching(_open)))
        stack.enter_context(mock.patch("os.path.getsize", watching(os.path.getsize)))
        try:
            yield traces
        finally:
            thread = None  # A module that was imported meanwhile may have kept one of them.
    traces |= merged(
        {f"the file {os.path.basename(path)}": content}
        for path in sorted(read)
        if (content := first[path]) is not None and os.path.isfile(path) and content != _content(path)
    )


def _content(path: str) -> int:
    size = os.stat(path).st_size if os.path.isfile(path) and os.access(path, os.R_OK) else 0
    if not size:  # A pipe, or a file under /proc, has no size either.
        return 0
    with _open(path, "rb") as file:
        return digest_of(file.read(_BYTES_OF_A_FILE), size)
