"""The files of a run, on a local disk or in any store that pyarrow reaches."""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar
from urllib.parse import unquote, urlparse

from pydantic import TypeAdapter

from covey.common.errors import ConfigError
from covey.common.locations import Location, has_real_folders, open_uri, split_query, without_password

log = logging.getLogger("covey")

T = TypeVar("T")


class NotOurs(PermissionError):
    """A write by a process that no longer holds the run's lock."""


@dataclass
class Guard:
    """The rules that the run which holds a storage sets for it."""

    may_write: Callable[[], bool] = lambda: True
    patience: float = 0.0
    """Seconds for which a read from an unreachable store is tried again."""

    def check(self) -> None:
        if not self.may_write():
            raise NotOurs("this process no longer holds the run's lock")


class Storage(Protocol):
    """Names are relative, with slashes. A failure is an `OSError`."""

    location: str
    """For messages: without a password."""
    guard: Guard

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        """Atomic: a reader sees the old file or the whole new one."""

    def names(self, folder: str = "") -> list[str]:
        """The files below `folder`, at any depth, sorted."""

    def top_names(self) -> list[str]:
        """The files that are in no folder."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The files below `folder`, each with its size in bytes."""

    def exists(self, name: str) -> bool: ...

    def is_empty(self, but: Collection[str]) -> bool: ...

    def delete(self, name: str) -> None:
        """A file, or a folder with all that is in it."""


def open_storage(location: Location) -> Storage:
    text = os.fspath(location)
    if "://" not in text:
        return LocalStorage(Path(text))
    if text.startswith("file://"):
        return LocalStorage(Path(unquote(urlparse(text).path)))
    return ObjectStorage(text)


def open_folder_of(file: Location) -> tuple[Storage, str]:
    """The folder that holds the file, and the file's name."""
    place, query = split_query(file)
    folder, name = os.path.split(place)
    return open_storage((folder or ".") + query), name


def lasting_name(location: str) -> str:
    """The form to store and show: a URI without its password, or an absolute path."""
    if "://" in location:
        return without_password(location)
    return str(Path(location).expanduser().absolute())


def path_of(storage: Storage, name: str) -> str:
    base, query = split_query(storage.location)
    return f"{base.rstrip('/')}/{name}{query}"


def holds(storage: Storage, name: str) -> bool:
    try:
        return storage.exists(name)
    except OSError as error:
        raise ConfigError(f"Cannot read {storage.location}: {error}") from None


def read_json(storage: Storage, name: str, kind: type[T], without_it: str) -> T | None:
    """None if there is no such file. `without_it` tells the user what deleting a damaged one would mean."""
    try:
        return TypeAdapter(kind).validate_python(json.loads(storage.read(name)))
    except FileNotFoundError:
        return None
    except ValueError:
        raise ConfigError(f"{path_of(storage, name)} is damaged. Delete it, and {without_it}.") from None


class LocalStorage:
    def __init__(self, root: Path) -> None:
        self.location, self.guard = str(root), Guard()
        self.root = root.expanduser().absolute()

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        self.guard.check()
        path = self.root / name
        is_new_folder = not path.parent.is_dir()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self.guard.check()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            for folder in path.parents[: name.count("/") + 1 if is_new_folder else 1]:
                _sync_folder(folder)

    def names(self, folder: str = "") -> list[str]:
        found = (Path(place, file) for place, _, files in os.walk(self.root / folder) for file in files)
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    def top_names(self) -> list[str]:
        return sorted(path.name for path in self.root.iterdir() if path.is_file())

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        for name in self.names(folder):
            with suppress(FileNotFoundError):  # The run that writes here has just pruned it.
                sizes[name] = (self.root / name).stat().st_size
        return sizes

    def exists(self, name: str) -> bool:
        return (self.root / name).is_file()

    def is_empty(self, but: Collection[str]) -> bool:
        return not self.root.exists() or all(path.name in but for path in self.root.iterdir())

    def delete(self, name: str) -> None:
        self.guard.check()
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ObjectStorage:
    """An object appears whole when its upload ends, so nothing needs a temporary name."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        self.location, self.guard, self._fs = without_password(uri), Guard(), fs
        self._files, self._root = open_uri(uri)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def read(self, name: str) -> bytes:
        def download() -> bytes:
            with self._files.open_input_stream(self._path(name), compression=None) as stream:
                return bytes(stream.read())

        return with_retries(download, f"read {name}", self.guard.patience)

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        self.guard.check()
        if has_real_folders(self._files):
            self._files.create_dir(self._path(name).rpartition("/")[0])
        with self._files.open_output_stream(self._path(name), compression=None) as stream:
            stream.write(data)

    def names(self, folder: str = "") -> list[str]:
        return sorted(self.sizes(folder))

    def top_names(self) -> list[str]:
        return sorted(self.sizes("", recursive=False))

    def sizes(self, folder: str, recursive: bool = True) -> dict[str, int]:
        selector = self._fs.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        found = with_retries(
            lambda: self._files.get_file_info(selector), f"list {folder}", self.guard.patience
        )
        return {info.path.removeprefix(f"{self._root}/"): info.size for info in found if info.is_file}

    def exists(self, name: str) -> bool:
        return bool(self._files.get_file_info(self._path(name)).is_file)

    def is_empty(self, but: Collection[str]) -> bool:
        found = self._files.get_file_info(self._fs.FileSelector(self._root, allow_not_found=True))
        return all(info.base_name in but for info in found)

    def delete(self, name: str) -> None:
        self.guard.check()
        kind = self._files.get_file_info(self._path(name)).type
        if kind == self._fs.FileType.Directory and self._files.type_name == "gcs":
            for file in self.names(name):  # Its `delete_dir` fails on a folder that has no marker.
                self._files.delete_file(self._path(file))
        elif kind == self._fs.FileType.Directory:
            self._files.delete_dir(self._path(name))
        elif kind == self._fs.FileType.File:
            self._files.delete_file(self._path(name))


def with_retries(action: Callable[[], T], what: str, timeout: float) -> T:
    """Try again, with growing pauses, for as long as `timeout` allows."""
    deadline, pause = time.monotonic() + timeout, 0.25
    while True:
        try:
            return action()
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotOurs) or time.monotonic() + pause > deadline:
                raise
            log.warning("Could not %s: %s. Trying again in %g s.", what, error, pause)
        time.sleep(pause)
        pause = min(2 * pause, 8)
