"""Import references: `module:Name` and `file.py:Name`, to the object and back."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from covey.common.errors import ConfigError, suggest

CODE_SETTINGS = frozenset({"algorithm", "env", "env_entry_point", "network", "memory", "wrappers"})
"""The settings that can hold references."""
WITH_ARGUMENTS = frozenset({"env_entry_point", "wrappers"})
"""Those whose references may have arguments in brackets."""
OPPONENT_SETTINGS = ("opponent", "eval_opponent")
"""Those that hold references among locations, in lists and by agent."""

_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*", re.DOTALL)
_UNSAVED = "<not saved"
_FILE_MODULE = "_covey_file_"
_JOB_FOLDER = re.compile(r".*/working_dir_files/[^/]+")
_CALL = re.compile(r"((?:.*?:)??[\w.]+)\s*(\(.*)", re.DOTALL)

_loaded: dict[str, str] = {}
"""The module name of each file that this process has loaded, by the path that the reference gave."""
_adopted: dict[str, str] = {}
_texts: dict[str, tuple[Path, bytes]] = {}
"""By module, the file that it was loaded from and what that held."""


def module_of(kind: Any) -> str:
    """Some classes of C libraries, such as SWIG's, name no module."""
    return str(getattr(kind, "__module__", "builtins"))


def unsaved(value: object, digest: str = "") -> str:
    """What a run stores in place of something that has no reference, such as a lambda or an array."""
    name = str(getattr(value, "__name__", type(value).__name__)).replace(":", "")
    return f"{_UNSAVED}: {name}{digest and ' '}{digest}>"


def is_unsaved(value: object) -> bool:
    """Such a text needs no trust. Read as a reference, its module is one that `load_module` refuses."""
    return isinstance(value, str) and value.rpartition(":")[0] == _UNSAVED


def is_reference(text: str) -> bool:
    """Where it could also be a location."""
    return bool(_REFERENCE.fullmatch(text))


def each_opponent(choice: Any, change: Callable[[Any], Any]) -> Any:
    """The value of such a setting, with `change` applied to each policy in it."""
    if isinstance(choice, Mapping):
        return {agent: each_opponent(one, change) for agent, one in choice.items()}
    if isinstance(choice, list | tuple):
        return [each_opponent(one, change) for one in choice]
    return None if choice is None else change(choice)


def opponents_in(choice: Any) -> list[Any]:
    found: list[Any] = []
    each_opponent(choice, found.append)
    return found


def name_in(reference: str) -> str:
    """The name without its file or module, which stays the same when the file moves."""
    return reference.rpartition(":")[2].strip(" >")


def split_call(text: str) -> tuple[str, str]:
    """A wrapper's reference, and its arguments with their brackets, as in `file.py:Name(size=4)`."""
    found = _CALL.fullmatch(text.strip())
    return (found[1], found[2]) if found else (text.strip(), "")


def with_places(settings: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """The settings, with `change` applied to the module or file of each reference among them."""

    def changed(value: Any) -> Any:
        if not isinstance(value, str) or is_unsaved(value):
            return value
        reference, call = split_call(value)
        place, _, name = reference.rpartition(":")
        return f"{change(place)}:{name}{call}" if place else value

    result = dict(settings)
    for key in settings.keys() & CODE_SETTINGS:
        value = settings[key]
        result[key] = list(map(changed, value)) if isinstance(value, list | tuple) else changed(value)
    if isinstance(tables := settings.get("policy"), Mapping):
        result["policy"] = {
            name: with_places(own, change) if isinstance(own, Mapping) else own
            for name, own in tables.items()
        }
    for key in settings.keys() & OPPONENT_SETTINGS:
        result[key] = each_opponent(
            settings[key], lambda one: changed(one) if is_reference(str(one)) else one
        )
    return result


def places_in(settings: Mapping[str, Any]) -> list[str]:
    """The module or file of each reference among the settings."""
    places: list[str] = []

    def note(place: str) -> str:
        places.append(place)
        return place

    with_places(settings, note)
    return sorted(places)


def is_named_by(thing: Any, reference: str) -> bool:
    return name_in(refer(thing)) == name_in(reference)


def job_folder_of(path: Path) -> Path | None:
    """The uploaded working directory that holds `path`. Each job and each node has it at another place."""
    found = _JOB_FOLDER.match(str(path))
    return Path(found[0]) if found else None


def lasting(reference: str) -> str:
    """The same reference for later processes: absolute, or in a job, relative to what was uploaded."""
    place, _, name = reference.rpartition(":")
    if not place.endswith(".py"):
        return reference
    path = Path(place).expanduser().resolve()
    folder = job_folder_of(path)
    return f"{path.relative_to(folder) if folder else path}:{name}"


def load_module(place: str) -> ModuleType:
    if place in _adopted:
        return importlib.import_module(_adopted[place])
    if place.endswith(".py"):
        module = _load_file(Path(place).expanduser().resolve())
        _loaded[place] = module.__name__
        return module
    if place == _UNSAVED or not (top := place.partition(".")[0]):
        raise ConfigError(f"{place!r} is no module or file. Write module:Name or file.py:Name.")
    if find_in_cwd(top):  # A console script, unlike `python -m`, does not look there.
        _add_to_path(os.getcwd())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"There is no module '{place}'. Install it, or name its file, as in my.py:Name."
        ) from None


def find_in_cwd(top: str) -> ModuleSpec | None:
    """The working directory's module of that name, unless one that is installed wins over it.

    Only then does that folder go on the import path. It may be a stranger's, with a `jax.py` in it.
    """
    if top in sys.modules or not (here := PathFinder.find_spec(top, [os.getcwd()])):
        return None
    installed = importlib.util.find_spec(top)
    return here if installed is None or (here.has_location and not installed.has_location) else None


def load(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise ConfigError(f"'{reference}' is no reference. Write module:Name or file.py:Name.")
    found: Any = load_module(place)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            raise ConfigError(f"{place} has no '{name}'.{suggest(attribute, dir(found))}")
        found = getattr(found, attribute)
    return found


def refer(value: Any) -> str:
    """A reference that loads `value` in another process, or the `unsaved` mark if there is none."""
    if isinstance(value, str):
        return lasting(value)
    module = sys.modules.get(getattr(value, "__module__", ""))
    name = getattr(value, "__qualname__", "")
    # Importing the user's script again would run it again.
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not value:
        return unsaved(value)
    file = getattr(module, "__file__", None)
    # A module outside any package was most likely found beside the script, where no later process looks.
    loose = file and not module.__package__ and "site-packages" not in Path(file).parts
    return lasting(f"{file}:{name}") if loose else f"{module.__name__}:{name}"


def is_users(path: Path) -> bool:
    """Whether it lies outside the installed libraries."""
    is_installed = {"site-packages", "dist-packages", "py_modules_files"} & set(path.parts)
    return not is_installed and not path.is_relative_to(sysconfig.get_path("stdlib"))


def forget_edited_files() -> None:
    """So that a run that is planned now gets the code that is there now."""
    for name, (path, text) in list(_texts.items()):
        if not path.is_file() or path.read_bytes() != text:
            del _texts[name]
            sys.modules.pop(name, None)


def loaded_files() -> dict[str, str]:
    return dict(_loaded)


def file_modules() -> dict[str, str]:
    """By name, the file of each module that was loaded by its path."""
    return {
        name: str(module.__file__)
        for name, module in list(sys.modules.items())
        if name.startswith(_FILE_MODULE)
    }


def import_from_files(files: Mapping[str, str]) -> None:
    """In a new process: lets it import another one's `file_modules`."""

    def find_spec(name: str, *_: Any) -> Any:
        return importlib.util.spec_from_file_location(name, files[name]) if name in files else None

    sys.meta_path.append(SimpleNamespace(find_spec=find_spec))


def adopt(files: Mapping[str, str]) -> None:
    """In a worker: load these paths as the modules that they are in the driver, from its `loaded_files`."""
    _adopted.update(files)


def _load_file(path: Path) -> ModuleType:
    name = _FILE_MODULE + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        neighbours = [file.name for file in path.parent.glob("*.py")]
        advice = (
            " If a saved run names it, say where it is now, with --env, --network or --algorithm "
            "file.py:Name. A job's run names its files from the folder that was submitted."
        )
        raise ConfigError(f"There is no file {path}.{suggest(path.name, neighbours) or advice}")
    if path.is_relative_to(Path.cwd()):
        _add_to_path(os.getcwd())
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    if root != path.parent:  # Part of a package, whose other modules it may import.
        _add_before_cwd(str(root))
        module = importlib.import_module(
            ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        )
        if not path.samefile(module.__file__ or os.devnull):
            raise ConfigError(
                f"{path} cannot be loaded, since {module.__name__} is imported from {module.__file__}. "
                f"Use a new process in {root}."
            )
        return module
    _add_before_cwd(str(path.parent))  # For the file's own imports of its neighbours.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    text = path.read_bytes()
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose cached bytecode misses an edit within the same second.
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _texts[name] = path, text
    return module


def _add_to_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _add_before_cwd(folder: str) -> None:
    """The working directory may be another copy of the project, whose modules have the same names."""
    if folder not in sys.path:
        places = (place for place, entry in enumerate(sys.path) if entry in ("", os.getcwd()))
        sys.path.insert(min(places, default=len(sys.path)), folder)
