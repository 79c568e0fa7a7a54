"""Digests of the code of a run's env, network and algorithm, by which a resume notices an edit.

A module counts as a whole, with the user's other modules that it imports, but without its comments and
layout. The running script also holds the call that trains, which people edit in order to resume. So of a
script or a notebook, only what the env, network or algorithm refers to counts.
"""

import ast
import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from covey.actors.envs.source import EnvSource
from covey.cluster.planning.envs.opponents import Leagues, file_of
from covey.common import references
from covey.common.references import module_of
from covey.common.trust.identity import locate
from covey.learners.algorithm import Algorithm
from covey.learners.memory import cell_factory
from covey.learners.policy_file import weights_sha256
from covey.learners.registry import algorithms_in, find_algorithm

Sources = dict[str, dict[str, str]]
"""For the env, the network and the algorithm: by digest, the name of each piece of code."""

_VERSIONED = {"covey", "gymnasium", "numpy", "torch", "pydantic", *sys.stdlib_module_names}
"""A checkpoint has the versions of those that matter."""
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum)


def sources_of(env: EnvSource, algorithm: Algorithm) -> Sources:
    functions: list[Any] = [value for value in env.args.values() if isinstance(value, type | FunctionType)]
    functions += [wrapper.single or wrapper.vector for wrapper in env.wrappers]
    return {"env": _digests(env.maker, *functions), **sources_of_algorithm(algorithm)}


def sources_of_algorithm(algorithm: Algorithm) -> Sources:
    each = algorithms_in(algorithm)
    networks = [
        code for one in each for code in (one.network_factory(), *filter(callable, [cell_factory(one)]))
    ]
    return {"network": _digests(*networks), "algorithm": _digests(*map(type, each))}


def sources_of_opponents(leagues: Leagues) -> dict[str, str]:
    each = map(_sources_of_opponent, leagues.members.values())
    return {digest: name for sources in each for digest, name in sources.items()}


def _sources_of_opponent(member: Any) -> dict[str, str]:
    if (file := file_of(member)) is None:
        own = {} if inspect.isfunction(member.code) else {f"{member.digest():x}": "its attributes"}
        return _digests(member.code) | own
    if file is not member:  # It was loaded with code that the file may not name.
        return {weights_sha256(file.weights): "its weights"}
    described = file.description
    code = sources_of_algorithm(find_algorithm(described.algorithm).checked_alone(described.settings))
    return code["network"] | code["algorithm"] | {weights_sha256(file.weights): "its weights"}


def _digests(*things: Any) -> dict[str, str]:
    walk = _Walk()
    described = repr([walk.describe(thing) for thing in things])
    digests = {_file_digest(file): file.name for file in _with_imports(walk.files)}
    return digests | {_sha256(described): "its definition"}


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class _Walk:
    """Describes what is defined in the script, and gathers the files of all else that it meets."""

    def __init__(self) -> None:
        self.files: set[Path] = set()
        self._seen: set[int] = set()

    def describe(self, thing: Any, mutable: bool = False) -> Any:
        """With `mutable`, lists, dicts and arrays count too. Elsewhere they are as likely to be logs."""
        if isinstance(thing, _CONSTANTS):
            return repr(thing)
        if isinstance(thing, tuple):
            return [self.describe(item, mutable) for item in thing]
        if isinstance(thing, frozenset):
            return sorted(repr(self.describe(item)) for item in thing)
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_names, self.describe(thing.co_consts)
        if id(thing) in self._seen:
            return None
        self._seen.add(id(thing))
        return self._describe_object(thing, mutable)

    def _describe_object(self, thing: Any, mutable: bool) -> Any:
        if isinstance(thing, list | dict | np.ndarray):
            return self._describe_data(thing) if mutable else None
        if isinstance(thing, EnvSpec):
            entry = thing.entry_point or thing.vector_entry_point
            maker = sys.modules.get(entry.partition(":")[0]) if isinstance(entry, str) else entry
            return self.describe(maker), thing.max_episode_steps, self._describe_data(thing.kwargs)
        if isinstance(thing, functools.partial):
            return (
                self.describe(thing.func),
                self.describe(thing.args, True),
                self._describe_data(thing.keywords),
            )
        if isinstance(thing, MethodType | staticmethod | classmethod):
            return self.describe(thing.__func__)
        if isinstance(thing, property):
            return self.describe((thing.fget, thing.fset))
        if isinstance(thing, ModuleType):
            return self._note(thing.__name__)
        if isinstance(thing, FunctionType):
            return self._describe_function(thing)
        return self._describe_class(thing) if isinstance(thing, type) else self.describe(type(thing))

    def _describe_data(self, data: Any) -> Any:
        if isinstance(data, np.ndarray):
            return None if data.dtype.hasobject else hashlib.sha256(data.tobytes()).hexdigest()
        return self.describe(tuple(data.items() if isinstance(data, Mapping) else data), mutable=True)

    def _describe_class(self, kind: type) -> Any:
        bases = self.describe(kind.__bases__)
        if module_of(kind) != "__main__":
            return self._note(module_of(kind))
        members = {
            name: item
            for name, item in vars(kind).items()
            if name[:2] != "__" or isinstance(item, FunctionType)
        }
        return bases, self._describe_data(members)

    def _describe_function(self, function: FunctionType) -> Any:
        in_script = function.__globals__.get("__name__") == "__main__"
        if not in_script:
            self._note(function.__module__)
            if "<" not in function.__qualname__:  # Neither a lambda nor a closure: its file says it all.
                return None
        closed_over = tuple(cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell))
        names = _names(function.__code__)
        used = [function.__globals__.get(name) for name in names]
        # As in `lambda: Maze(args.size)`. The other attributes of `args`, such as the budget, do not count.
        holders = [value for value in (*used, *closed_over) if not isinstance(value, type | ModuleType)]
        attributes = tuple(getattr(value, "__dict__", {}).get(name) for value in holders for name in names)
        return (
            self.describe((function.__code__, closed_over, attributes)),
            self.describe((function.__defaults__, function.__kwdefaults__), mutable=True),
            [self.describe(value, mutable=True) for value in used if in_script or callable(value)],
        )

    def _note(self, module: str | None) -> None:
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        if (
            module
            and file
            and module.partition(".")[0] not in {"__main__", *_VERSIONED}
            and file.endswith(".py")
        ):
            self.files.add(Path(file))


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _names(code: CodeType) -> list[str]:
    inner = (name for item in code.co_consts if isinstance(item, CodeType) for name in _names(item))
    return [*code.co_names, *inner]


def _with_imports(files: set[Path]) -> list[Path]:
    """Those that can be read, and the user's own modules that they import."""
    found, waiting = set[Path](), list(files)
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file():
            found.add(file)
            waiting += _imported_by(file) if references.is_users(file) else ()
    return sorted(found)


def _imported_by(file: Path) -> Iterator[Path]:
    for node in ast.walk(_parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            for alias in node.names:
                if node.level:
                    yield from _files_below(file.parents[node.level - 1], [*package, alias.name])
                else:
                    yield from _files_of([*package, alias.name])


def _files_of(parts: list[str]) -> Iterator[Path]:
    """The user's module of that name, and the packages above it. It imports nothing."""
    for depth in range(len(parts) if parts[0] not in _VERSIONED else 0):
        if (file := locate(".".join(parts[: depth + 1]) + ":")) and file.suffix == ".py":
            yield file


def _files_below(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from (folder / "__init__.py", folder / f"{part}.py")
        folder /= part
    yield folder / "__init__.py"


@functools.lru_cache(maxsize=256)
def _parse(text: bytes) -> ast.Module:
    """Without docstrings. A module that is never run may not even parse, and then counts as it is."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([ast.Expr(ast.Constant(text))], [])
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                item
                for item in body
                if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
            ]
    return tree


def _file_digest(file: Path) -> str:
    return _sha256(ast.dump(_parse(file.read_bytes())))
