"""The user's own modules, read once by the driver, and imported from memory by workers on any node."""

import importlib.abc
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from covey.common import references

_IMPORT = re.compile(rb"\bfrom\s+(\w+)[\w.]*\s+import\b|\bimport[ \t]+([\w., \t]+)|import_module\(.(\w+)")
"""It finds the imports inside functions too, which have yet to run. A false match costs nothing."""


@dataclass(frozen=True)
class _Source:
    path: Path
    """Relative if it lies in a job's working directory, which is also the worker's."""
    text: bytes


class _Loader(importlib.abc.SourceLoader):
    """The module keeps its path, so that it finds its data files on nodes that have them."""

    def __init__(self, source: _Source) -> None:
        self._path, self._text = str(source.path.absolute()), source.text

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._text if path == self._path else Path(path).read_bytes()

    def get_resource_reader(self, fullname: str) -> Any:
        return SourceFileLoader(fullname, self._path).get_resource_reader(fullname)


class UserCode(importlib.abc.MetaPathFinder):
    """The source of the driver's modules outside the installed libraries, and of those that they import."""

    def __init__(self) -> None:
        self._search_path = [os.path.abspath(folder) for folder in sys.path]
        self._files = references.loaded_files()
        self._sources: dict[str, _Source] = {}
        waiting = {name.partition(".")[0] for name in list(sys.modules)}
        seen = {"covey", "__main__", "__mp_main__", *sys.stdlib_module_names}
        while waiting := waiting - seen:
            seen |= waiting
            found = {name: source for top in waiting for name, source in _sources_of(top)}
            self._sources |= found
            waiting = {name for source in found.values() for name in _imported_by(source.text)}

    def install(self) -> None:
        """Call in a worker. The driver's version of a module then wins over any that the node has."""
        sys.path += [folder for folder in self._search_path if folder not in sys.path]
        sys.meta_path.insert(0, self)
        references.adopt(self._files)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        loader = _Loader(self._sources[name])
        return importlib.util.spec_from_file_location(name, loader.get_filename(name), loader=loader)


def _imported_by(text: bytes) -> set[str]:
    clauses = [clause for match in _IMPORT.findall(text) for clause in b"".join(match).split(b",")]
    return {name[0].decode() for clause in clauses if (name := re.search(rb"\w+", clause))}


def _sources_of(top: str) -> Iterator[tuple[str, _Source]]:
    """A top-level module, or all of a top-level package, if it is the user's and is plain Python."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # Made by code, and not from a file.
        return
    if spec is None:
        return
    if spec.submodule_search_locations is None:
        if spec.origin and spec.origin.endswith(".py") and references.is_users(Path(spec.origin)):
            yield from _read(top, Path(spec.origin))
    elif spec.origin or top in sys.modules:  # Or any folder that shares a name with a word would count.
        folders = [Path(folder) for folder in spec.submodule_search_locations]
        if all(map(references.is_users, folders)):
            for folder in folders:
                yield from _package(top, folder)


def _package(top: str, root: Path) -> Iterator[tuple[str, _Source]]:
    files: list[Path] = []
    for folder, below, names in os.walk(root):
        below[:] = [name for name in below if name.isidentifier() and name != "__pycache__"]
        if any(name.endswith(tuple(EXTENSION_SUFFIXES)) and name.count(".") > 1 for name in names):
            return  # It has compiled modules, so each node needs it installed.
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    for folder_of_modules in {parent for file in files for parent in file.relative_to(root).parents}:
        empty = root / folder_of_modules / "__init__.py"  # Stands in where there is none.
        yield ".".join([top, *folder_of_modules.parts]), _Source(_portable(empty), b"")
    for file in files:
        parts = file.relative_to(root).with_suffix("").parts
        yield from _read(".".join([top, *parts]).removesuffix(".__init__"), file)


def _read(name: str, file: Path) -> Iterator[tuple[str, _Source]]:
    if file.is_file() and os.access(file, os.R_OK):
        yield name, _Source(_portable(file), file.read_bytes())


def _portable(file: Path) -> Path:
    folder = references.job_folder_of(file)
    return file.relative_to(folder) if folder == Path.cwd() else file.absolute()
