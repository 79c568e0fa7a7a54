"""Seeing which files an env's code uses, without changing what it does."""

import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import permutations
from typing import Any, NamedTuple
from unittest import mock

DATABASE = "r+ database"
"""The mode of a file that SQLite opens."""

_KERNELS = ("/proc/", "/sys/")
"""These change by themselves, and psutil lists them."""

_OPENERS: dict[str, tuple[int, str | None]] = {
    **dict.fromkeys(("builtins.open", "io.open"), (0, None)),
    **dict.fromkeys(("os.path.getsize", "os.listdir", "os.scandir"), (0, "r")),
    **dict.fromkeys(("sqlite3.connect", "sqlite3.dbapi2.connect"), (0, DATABASE)),
    "h5py.File.__init__": (1, None),
}
"""Each with the place of the path among its arguments, and its mode if that does not follow the path."""


_listdir = os.listdir


def reads(mode: str) -> bool:
    return "r" in mode or "+" in mode


@contextmanager
def watching_files(note: Callable[[str, str], None]) -> Iterator[None]:
    """`note` gets the path and the mode before this thread opens a file or lists a folder."""
    thread: int | None = threading.get_ident()

    def watched(function: Callable[..., Any], place: int, fixed_mode: str | None) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            path, mode, *_ = (*args[place:], None, None)
            if isinstance(path, str | bytes | os.PathLike) and threading.get_ident() == thread:
                path = os.path.abspath(os.fsdecode(path))
                if not f"{path}/".startswith(_KERNELS):
                    note(path, fixed_mode or str(mode or kwargs.get("mode", "r")))
            return function(*args, **kwargs)

        return call

    with ExitStack() as stack:  # An audit hook could not be removed, and would slow the user's process down.
        for name, form in _OPENERS.items():
            if name.partition(".")[0] in sys.modules:
                stack.enter_context(mock.patch(name, watched(pkgutil.resolve_name(name), *form)))
        try:
            yield
        finally:
            thread = None  # A module that was imported meanwhile may have kept one of them.


def stamp(path: str) -> tuple[int, int] | None:
    """It changes when the file does."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # It is not there, which the env may well allow for.
        return None
    return status.st_size, status.st_mtime_ns


class FileUse(NamedTuple):
    """Of a slice's envs, in one round."""

    read: set[str]
    changed: set[str]


@contextmanager
def using_files(ever_read: set[str]) -> Iterator[FileUse]:
    """A file that has changed counts as read if it is among `ever_read`, which grows."""
    use, before = FileUse(set(), set()), dict[str, Any]()

    def note(path: str, mode: str) -> None:
        if path not in before:
            before[path] = stamp(path)
            if before[path] is None and not reads(mode):
                note(os.path.dirname(path), mode)
        use.read.update([path] if reads(mode) else [])

    with watching_files(note):
        yield use
    ever_read |= use.read
    use.changed.update(path for path, earlier in before.items() if stamp(path) != earlier)
    use.read.update(use.changed & ever_read)


class Leftovers:
    """Files that restored envs find, add to and read. They hold the rounds after the checkpoint too."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._first: dict[str, tuple[int, int] | None] = {}
        """None for a file that is new, or that was overwritten before it was read."""
        self._read: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        used = set[str]()

        def note(path: str, mode: str) -> None:
            if path not in self._first:
                self._first[path] = None if _is_empty(path) else stamp(path)
                if stamp(path) is None and not reads(mode):
                    note(os.path.dirname(path), "a")
            if "w" in mode and path not in self._read:
                self._first[path] = None
            self._read.update([path] if reads(mode) else [])
            used.add(path)

        with watching_files(note):
            yield
        self._found |= {path for path in used & self._read if self._first[path] not in (None, stamp(path))}

    def take(self) -> list[str]:
        """The names of those that were found since the last call."""
        found, self._found = self._found, set()
        self._first |= dict.fromkeys(found)
        return sorted(map(os.path.basename, found))


def _is_empty(path: str) -> bool:
    if os.path.isdir(path) and os.access(path, os.R_OK):
        return not _listdir(path)
    return not (stamp(path) or [0])[0]


def shared_file(uses: Sequence[FileUse]) -> str | None:
    """One that a slice read while another changed it, so that timing decided what was read."""
    return min(
        (path for one, other in permutations(uses, 2) for path in one.read & other.changed), default=None
    )
