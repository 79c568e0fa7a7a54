"""Seeing which files an env's code uses, without changing what it does."""

import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple
from unittest import mock

_DATABASE = "r+ database"
"""The mode of a file that SQLite opens."""

_KERNELS = ("/proc/", "/sys/")
"""These change by themselves, and psutil lists them."""

_OPENERS: dict[str, tuple[int, str | None]] = {
    **dict.fromkeys(("builtins.open", "io.open"), (0, None)),
    **dict.fromkeys(("os.path.getsize", "os.listdir", "os.scandir"), (0, "r")),
    **dict.fromkeys(("sqlite3.connect", "sqlite3.dbapi2.connect"), (0, _DATABASE)),
    "h5py.File.__init__": (1, None),
    # These keep their own reference to `open`. The first serves `np.loadtxt` and `np.genfromtxt`.
    **dict.fromkeys(
        ("numpy.lib.npyio.DataSource.open", "bz2.BZ2File.__init__", "tarfile.TarFile.__init__"), (1, None)
    ),
}
"""Each with the place of the path among its arguments, and its mode if that does not follow the path."""

_listdir = os.listdir


@dataclass
class File:
    """As it was before the envs first used it, and what they have done with it since. Or a folder."""

    stamp: tuple[int, int] | None
    content: Any
    is_read: bool = False
    is_scratch: bool = False
    """Whether they overwrote it before they read it."""
    is_database: bool = False


@contextmanager
def watching(files: dict[str, File], look: Callable[[str], Any], folders: bool) -> Iterator[set[str]]:
    """Notes in `files` what this thread opens or lists, and yields those paths.

    `look` gives the `content`. With `folders`, making a file is a use of its folder.
    """
    thread: int | None = threading.get_ident()
    used: set[str] = set()

    def note(path: str, mode: str) -> None:
        reads = "r" in mode or "+" in mode
        if (file := files.get(path)) is None:
            # Opening and closing a database would release SQLite's locks on it.
            file = files[path] = File(stamp(path), (_has_content if mode == _DATABASE else look)(path))
            if folders and file.stamp is None and not reads:
                note(os.path.dirname(path), "a")
        file.is_scratch |= ("w" in mode or "x" in mode) and not file.is_read
        file.is_read |= reads
        file.is_database |= mode == _DATABASE
        used.add(path)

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
            yield used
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
    use, files = FileUse(set(), set()), dict[str, File]()
    with watching(files, lambda path: None, folders=True):
        yield use
    use.changed.update(path for path, file in files.items() if stamp(path) != file.stamp)
    use.read.update((path for path, file in files.items() if file.is_read), use.changed & ever_read)
    ever_read |= use.read


@contextmanager
def finding_leftovers(files: dict[str, File], names: list[str]) -> Iterator[None]:
    """Adds the `names` of files that restored envs found, add to and read, once for each.

    Those hold the rounds after the checkpoint too.
    """
    with watching(files, _has_content, folders=True) as used:
        yield
    for path in used:
        file = files[path]
        if file.content and file.is_read and not file.is_scratch and stamp(path) != file.stamp:
            file.content = False
            names.append(os.path.basename(path))


def _has_content(path: str) -> bool:
    is_folder = os.path.isdir(path) and os.access(path, os.R_OK)
    return bool(_listdir(path) if is_folder else (stamp(path) or [0])[0])


def shared_file(uses: Sequence[FileUse]) -> str | None:
    """One that a slice read while another changed it, so that timing decided what was read."""
    return min(
        (path for one, other in permutations(uses, 2) for path in one.read & other.changed), default=None
    )
