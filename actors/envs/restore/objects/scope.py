"""The env's code, and the module and class variables that it uses, which all envs in a process share."""

import argparse
import collections
import dataclasses
import decimal
import dis
import enum
import fractions
import functools
import importlib.machinery
import importlib.util
import random
import sys
import types
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from covey.actors.envs.restore.objects import kinds, native
from covey.actors.envs.restore.objects.kinds import is_installed, kind_of, name_of, package_of
from covey.actors.envs.restore.objects.values import SCALARS
from covey.common.references import module_of

_STATELESS = {"numpy", "torch", "gymnasium", "covey", "scipy", "pandas", *sys.stdlib_module_names}
"""Libraries that keep no env's state in their modules, but for the generators that each worker has."""
_CACHES = {"minigrid.core.grid.Grid": {"tile_cache"}}
"""MiniGrid's drawn tiles, which are a function of their keys."""
_READ_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple"}
_ALWAYS_KNOWN = (
    *(object, int, float, str, bool, bytes, list, tuple, dict, set, frozenset, bytearray, random.Random),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
    *(functools.partial, types.CellType, types.MethodType),
    *(types.SimpleNamespace, fractions.Fraction, uuid.UUID, uuid.SafeUUID, np.ndarray, np.ma.MaskedArray),
)


class Scope:
    """Follows the user's own code and that of the packages that define the envs, and no other library's."""

    def __init__(self, factory: Any) -> None:
        """What the `factory` of the envs holds is shared too."""
        is_stateful = callable(factory) and kind_of(factory).family != "code"
        self._factory = {"factory": {"closure": factory}} if is_stateful else {}
        home = str(getattr(factory, "__module__", "builtins"))
        self._home = "" if is_installed(home) else f"{kinds.module_label(home)}."
        self.packages: set[str] = set()
        self.options: set[tuple[str, str]] = set()
        """A script's objects such as `args`, by module and name. Only the attributes that are read count."""
        self.known: dict[str, Any] = {name_of(cls): cls for cls in _ALWAYS_KNOWN}
        """By name, the only classes, functions and modules that a checkpoint can refer to."""
        self.bodies: dict[str, tuple[types.CodeType, dict[str, Any]]] = {}
        """By name, the code and globals of each function that the env has or can define."""
        self.libraries: set[str] = set()
        """Other libraries that the code calls. They may keep its state, as pybullet does."""
        self.compiled: set[str] = set()
        """Those of them that are compiled modules."""
        self.seeders: set[str] = set()
        """Their functions that the code calls to seed a global generator, such as `cv2.setRNGSeed`."""
        self.texts: set[str] = set()
        """The strings in the code."""
        self._globals: dict[str, dict[str, Mapping[str, Any]]] = {}
        self._classes: dict[str, type] = {}
        self._library_envs: dict[str, type] = {}
        self._modules: list[types.ModuleType] = []
        self._imports: set[str] = set()
        self._names: set[str] = set()
        self._met: dict[int, Any] = {}

    def follows(self, module: Any) -> bool:
        return not is_installed(str(module)) or package_of(module) in self.packages

    def met(self) -> Collection[Any]:
        """All the code so far, with the caches and compilers around it."""
        return self._met.values()

    def own_files(self) -> set[Path]:
        """Those of the user's modules among the code."""
        spaces = [space for _, space in self.bodies.values() if not is_installed(str(space.get("__name__")))]
        files = {Path(str(space.get("__file__"))) for space in spaces}
        return {file for file in files if file.suffix == ".py" and file.is_file()}

    def uses(self, name: str) -> bool:
        """Whether the code names such a global or attribute."""
        return name in self._names

    def local(self, name: str) -> str:
        """A name without the module of the factory, whose file may be renamed between runs."""
        return f"{name}.".removeprefix(self._home)[:-1]

    def name_of(self, code: Any) -> str:
        return self.local(name_of(code))

    def is_a(self, value: Any, label: str | None) -> bool:
        """The label may lack the class's module."""
        return label in (self.local(kind_of(value).label), type(value).__qualname__)

    def is_library_function(self, function: types.FunctionType) -> bool:
        """Whether it is a fixed part of a library, and so holds nothing of the env's."""
        return not self.follows(function.__globals__.get("__name__")) and "<" not in function.__qualname__

    def extend(self, code: Iterable[Any]) -> bool:
        """Take in classes, functions and modules, and all that they name. Returns whether any was new."""
        before = len(self._met)
        waiting = [item for item in code if id(item) not in self._met]
        for item in waiting:
            if issubclass(type(item), type) and kinds.kind_of_class(item).is_env:
                self.packages |= {package_of(module_of(base)) for base in item.__mro__} - _STATELESS
        # An import inside a function may have run by now.
        imported = sorted(self._imports & sys.modules.keys())
        self._imports.difference_update(imported)
        waiting += [sys.modules[name] for name in imported]
        while waiting := [item for item in waiting if id(item) not in self._met and _is_code(item)]:
            waiting = [found for item in waiting for found in self._take(item)]
            waiting += [found for module in self._modules for found in self._named_in(module)]
        return len(self._met) > before

    def _take(self, item: Any) -> Iterator[Any]:
        if id(item) in self._met:
            return
        self._met[id(item)] = item
        if (inner := native.wrapped_by(item)) is not None:
            yield inner
            return
        self.known.setdefault(self.name_of(item), item)
        if type(item) is types.FunctionType:
            yield from self._take_function(item)
        elif issubclass(type(item), types.ModuleType):
            self._modules.append(item)
            self._note_library(vars(item).get("__name__"))
        elif issubclass(type(item), type) and not self.follows(module_of(item)):
            if kinds.kind_of_class(item).is_env:  # A subclass can write to its variables.
                self._library_envs[self.name_of(item)] = item
                yield from item.__mro__[1:]
        elif issubclass(type(item), type):
            label = self.name_of(item)
            self._classes[label if label not in self._classes else f"{label}#{len(self._classes)}"] = item
            yield from (*item.__mro__[1:], type(item))
            for member in [*vars(item).values(), *_default_factories(item).values()]:
                yield from _functions_in(member) or [member]

    def _take_function(self, function: types.FunctionType) -> Iterator[Any]:
        namespace = function.__globals__
        module = namespace.get("__name__")
        if not self.follows(module):
            self.bodies.setdefault(self.name_of(function), (function.__code__, namespace))
            self._note_library(module)
            return
        for body in _bodies_in(function.__code__):
            self.bodies.setdefault(self.local(kinds.function_name(body, namespace)), (body, namespace))
            self._names.update(body.co_names)
            self.texts.update(constant for constant in body.co_consts if type(constant) is str)
            used, imports = _uses(body)
            for name in used:
                self._globals.setdefault(self.local(kinds.module_label(module)), {}).setdefault(
                    name, namespace
                )
                self._note_seeder(name, namespace.get(name), None)
                yield namespace.get(name)
            for name in imports:
                if not name.startswith(".") or namespace.get("__package__"):
                    self._imports.add(importlib.util.resolve_name(name, namespace.get("__package__")))

    def _named_in(self, module: types.ModuleType) -> Iterator[Any]:
        namespace = vars(module)
        for name in sorted(self._names & namespace.keys()):
            item = namespace[name]
            is_class_or_module = issubclass(type(item), type | types.ModuleType)
            if self.follows(namespace.get("__name__")):
                self._globals.setdefault(self.name_of(module), {}).setdefault(name, namespace)
                yield item
            elif is_class_or_module and package_of(name_of(item)) == package_of(name_of(module)):
                yield item
            else:
                self._note_seeder(name, item, namespace.get("__name__"))

    def _note_seeder(self, name: str, item: Any, module: Any) -> None:
        if "seed" in name.lower() and type(item) in (types.FunctionType, types.BuiltinFunctionType):
            module = module or item.__module__
            if module and package_of(module) not in _STATELESS and not self.follows(module):
                self.seeders.add(f"{package_of(module)}.{name}")

    def _note_library(self, module: Any) -> None:
        package = package_of(module)
        if package in _STATELESS:
            return
        file = str(getattr(sys.modules.get(package), "__file__", ""))
        if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
            self.compiled.add(package)
        if not self.follows(module):
            self.libraries.add(package)

    def variables(self) -> dict[str, dict[str, Any]]:
        """By module or class, the shared variables as they are now."""
        found = {
            module: {
                name: space[name]
                for name, space in sorted(names.items())
                if name in space and not _is_pythons(name)
            }
            for module, names in self._globals.items()
        }
        if (script := self.local("__main__")) in found and not self._names & _READ_ANY_ATTRIBUTE:
            found[script] = dict(self._read_options(script, found[script])) | found[script]
        for label, cls in self._classes.items():
            found[label] = dict(sorted(_class_variables(cls, _CACHES.get(label, set()))))
        # As text, so that what an env shares with them is still saved as its own.
        for label, cls in (self._classes | self._library_envs).items():
            if kinds.kind_of_class(cls).is_env:
                own = {"metadata": vars(cls).get("metadata")} if label in self._classes else vars(cls)
                texts = {name: _as_text(item) for name, item in own.items() if not _is_pythons(name)}
                found[label] = found.get(label, {}) | {name: text for name, text in texts.items() if text}
        if self.uses("getcontext") or self.uses("setcontext"):
            context = decimal.getcontext()
            found["decimal"] = {"getcontext()": (context.prec, context.rounding)}
        return dict(sorted(found.items())) | self._factory

    def _read_options(self, script: str, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in variables.items():
            cls = type(value)
            if cls in (argparse.Namespace, types.SimpleNamespace) or dataclasses.is_dataclass(cls):
                self.options.add((script, name))
                attributes = kind_of(value).attributes(value)
                yield from ((f"{name}.{key}", item) for key, item in attributes.items() if key in self._names)


def _is_pythons(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _as_text(value: Any) -> str | None:
    """Of data. Gymnasium's vector envs write their mode into the `metadata` of their envs' class."""
    if type(value) is dict:
        return repr({key: _as_text(item) for key, item in value.items() if type(item) is not AutoresetMode})
    if type(value) is np.ndarray:
        return repr(value.tolist())
    if type(value) in (list, tuple, collections.deque):
        return repr(list(map(_as_text, value)))
    return repr(value) if type(value) in SCALARS or issubclass(type(value), np.generic) else None


def _is_code(item: Any) -> bool:
    return kind_of(item).family in ("code", "function") or native.wrapped_by(item) is not None


def _class_variables(cls: type, caches: set[str]) -> Iterator[tuple[str, Any]]:
    is_env, is_enum = kinds.kind_of_class(cls).is_env, issubclass(cls, enum.Enum)
    for name, member in list(vars(cls).items()):
        if functions := _functions_in(member):
            # A default argument or a function's attribute can be state too.
            if not _is_generated(name, functions[0]):
                yield name, functions[0]
        elif is_enum:
            if type(member) is cls:
                yield name, {key: item for key, item in vars(member).items() if not key.startswith("__")}
        elif _is_pythons(name) or name in caches or (is_env and name == "metadata"):
            continue  # `variables` adds the last one in another form.
        elif kind_of(member).family != "native" or not hasattr(type(member), "__get__"):
            yield name, member
    yield from _default_factories(cls).items()


def _default_factories(cls: type) -> dict[str, Any]:
    """Of a dataclass or a pydantic model, by field. One may count the instances."""
    own = vars(cls)
    fields = {**own.get("__dataclass_fields__", {}), **own.get("__pydantic_fields__", {})}
    found = {name: field.default_factory for name, field in fields.items()}
    return {f"{name} (default factory)": factory for name, factory in found.items() if callable(factory)}


def _is_generated(name: str, method: types.FunctionType) -> bool:
    """Whether Python wrote it, as for a dataclass or for annotations."""
    is_borrowed = (
        _is_pythons(name) and package_of(method.__globals__.get("__name__")) in sys.stdlib_module_names
    )
    return is_borrowed or method.__code__.co_filename == "<string>" or method.__name__ == "__annotate__"


def _functions_in(member: Any) -> list[types.FunctionType]:
    cls = type(member)
    if cls is property:
        found = [member.fget, member.fset]
    elif cls in (staticmethod, classmethod):
        found = [member.__func__]
    else:
        found = [member.func if cls is functools.cached_property else member]
    return [function for function in found if type(function) is types.FunctionType]


def _bodies_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _bodies_in(constant)


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads or writes, and the modules that it imports."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    used = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")]
    imports = [
        "." * steps[index - 2].argval + step.argval
        for index, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    return list(dict.fromkeys(used)), imports
