"""What makes two references the same code. Nothing here imports or runs any of it."""

import hashlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path

from covey.common import references

MOST_ENTRIES = 20_000
"""A folder with more, such as a home, is no project, and its copies are not recognized."""


def locate(reference: str) -> Path | None:
    """The user's file that it would load. None for an installed module, or one that is not to be found."""
    place = reference.rpartition(":")[0]
    if place.endswith(".py"):
        return Path(os.path.realpath(os.path.expanduser(place)))
    top, *below = place.split(".")
    if not all(part.isidentifier() for part in (top, *below)):
        return None
    if top in sys.modules:
        spec = getattr(sys.modules[top], "__spec__", None)
    else:
        spec = references.find_in_cwd(top) or importlib.util.find_spec(top)
    file = spec.origin if spec and spec.has_location else None
    for depth in range(len(below)):
        folders = spec and spec.submodule_search_locations
        spec = _find_below(below[depth], list(folders)) if folders else None
        file = spec.origin if spec and spec.has_location else file
    return Path(os.path.realpath(file)) if file and references.is_users(Path(file)) else None


def _find_below(name: str, folders: list[str]) -> importlib.machinery.ModuleSpec | None:
    """`PathFinder` would look for the parent among the imported modules."""
    finders = filter(None, map(pkgutil.get_importer, folders))
    specs = [spec for finder in finders if (spec := finder.find_spec(name))]
    return next((spec for spec in specs if spec.has_location), specs[0] if specs else None)


def identities_of(reference: str) -> dict[str, str]:
    """The ways to know it again: by `name` if it is a module's, in its `place`, `moved`, or as a `copy`."""
    (place, _, name), file = reference.rpartition(":"), locate(reference)
    identities = {} if place.endswith(".py") else {"name": reference}
    if file is None or not file.is_file():
        return identities
    stat = file.stat()
    identities["place"] = f"{file}:{name}"
    identities["moved"] = f"{file.name}:{name} as file {stat.st_dev} {stat.st_ino} {stat.st_mtime_ns}"
    if modules := _modules_beside(file):
        root, digest = _root_of(file), hashlib.sha256()
        for module in modules:
            with open(module, "rb") as text:
                digest.update(os.fsencode(module.removeprefix(str(root))))
                digest.update(hashlib.sha256(text.read()).digest())
        identities["copy"] = f"{file.relative_to(root)}:{name} in a project of {digest.hexdigest()}"
    return identities


def _root_of(file: Path) -> Path:
    """The folder that loading it puts on the import path."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)


def _modules_beside(file: Path) -> list[str]:
    """All that the file, or any library, could then import from its folder. Empty if that is too much."""
    modules, entries, suffixes = [str(file)], 0, tuple(importlib.machinery.all_suffixes())
    for folder, folders, names in os.walk(_root_of(file), followlinks=True):
        if (entries := entries + len(folders) + len(names)) > MOST_ENTRIES:
            return []
        folders[:] = [name for name in folders if name.isidentifier() and name != "__pycache__"]
        modules += [os.path.join(folder, name) for name in names if name.endswith(suffixes)]
    return sorted({module for module in modules if os.path.isfile(module) and os.access(module, os.R_OK)})


def runs_as_written(file: Path) -> bool:
    """Whether the cached bytecode of a copied project is that of its source, which Python takes on faith."""
    for module in map(Path, _modules_beside(file)):
        if module.suffix == ".py" and os.path.exists(importlib.util.cache_from_source(str(module))):
            loader = importlib.machinery.SourceFileLoader(module.stem, str(module))
            try:
                if loader.get_code(module.stem) != loader.source_to_code(module.read_bytes(), str(module)):
                    return False
            except (SyntaxError, ValueError, EOFError, ImportError):
                return False
    return True
