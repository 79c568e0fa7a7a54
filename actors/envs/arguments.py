"""Env arguments: a copy for each env, and the form in which TOML and JSON hold them."""

import argparse
import ast
import copy
import enum
import hashlib
import logging
import mmap
import os
import re
import shlex
import sys
import tempfile
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import FunctionType, SimpleNamespace
from typing import IO, Any

import numpy as np

from covey.common import references
from covey.common.digests import digest_of
from covey.common.errors import ConfigError
from covey.common.references import module_of
from covey.common.secrets import is_redacted, keep_secret, redacted, secrets_in, unpacked
from covey.common.settings.config_file import ARGUMENT_TABLES, VARIABLE

_LITERAL, _PATH, _PLAIN = "$python", "$path", "$plain"
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

log = logging.getLogger("covey")

COPY_ON_WRITE_BYTES = 2**24


class ArgumentCopier:
    """Gives each env arguments of its own, since envs that shared a list would change it for each other."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        """By the id of a large array, its content. Copies share this memory until they are written to."""
        self._secrets: dict[tuple[str, int], tuple[Any, list[str]]] = {}
        """By an argument's name and id, the argument and its secrets. A large one takes long to search."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentCopier, ()

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()

    def copy(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        for key, value in arguments.items():  # This may be a worker, which has not met them yet.
            if (key, id(value)) not in self._secrets:
                self._secrets[key, id(value)] = value, _secrets_of(key, value)
            keep_secret(key, self._secrets[key, id(value)][1])
        arguments = {key: _unmarked(value) for key, value in arguments.items()}
        copies: dict[int, Any] = {}
        for value in _parts_of(arguments):
            if isinstance(value, _FromVariable):
                copies[id(value)] = str(value)
            elif isinstance(value, np.memmap) or module_of(type(value)).startswith("multiprocessing."):
                copies[id(value)] = value  # These are made to be shared.
            elif (
                type(value) is np.ndarray
                and value.nbytes >= COPY_ON_WRITE_BYTES
                and not value.dtype.hasobject
            ):
                copies[id(value)] = self._copy_on_write(value)
        return {key: _copy(key, value, copies) for key, value in arguments.items()}

    def _copy_on_write(self, array: Any) -> Any:
        is_fortran = np.isfortran(array)
        try:
            if id(array) not in self._files:
                file = tempfile.TemporaryFile()  # noqa: SIM115
                file.write(np.ravel(array, "F" if is_fortran else "C").view(np.uint8).data)
                file.flush()
                self._files[id(array)] = file
            memory = mmap.mmap(self._files[id(array)].fileno(), array.nbytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            log.debug("An env argument is copied whole, since no temporary file can hold it: %s", error)
            return array.copy("A")
        return np.ndarray(array.shape, array.dtype, memory, order="F" if is_fortran else "C")


def _parts_of(value: Any, depth: int = 4) -> Iterator[Any]:
    """The value and those near its top, where a large array would be."""
    yield value
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    if depth and len(parts) <= 1_000 and not callable(value):
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _parts_of(part, depth - 1)


def _copy(key: str, value: Any, copies: dict[int, Any]) -> Any:
    tried = dict(copies)
    try:
        copied = copy.deepcopy(value, tried)
    except Exception as error:  # A lock or a connection, say. The containers around it can still be copied.
        log.debug("The env argument '%s' is shared in part, since copying it raised %r.", key, error)
        if type(value) is dict:
            return {name: _copy(key, item, copies) for name, item in value.items()}
        return (
            type(value)(_copy(key, item, copies) for item in value) if type(value) in (list, tuple) else value
        )
    copies |= tried
    return copied


class _FromVariable(str):
    """A secret that knows the environment variable that it came from. An env gets the plain string."""

    variable = ""


@dataclass(frozen=True)
class _NoSecret:
    """An argument that the user has marked as none, whatever it looks like. An env gets the value."""

    value: Any


def _unmarked(value: Any) -> Any:
    return value.value if isinstance(value, _NoSecret) else value


def from_variables(secrets: Any) -> dict[str, Any]:
    """The setting `env_secrets`, as env arguments."""
    if not isinstance(secrets, Mapping):
        raise ConfigError("env_secrets is a table of env arguments, each with the name of a variable.")
    for key, variable in secrets.items():
        if not (isinstance(variable, str) and _VARIABLE_NAME.fullmatch(variable)):
            raise ConfigError(  # What was given may be the secret itself.
                f"The env secret '{key}' takes the name of an environment variable, without a $, as in "
                f"--env-secret {key}={_variable_for(key)}."
            )
    return {key: {VARIABLE: variable} for key, variable in secrets.items()}


def _variable_for(key: str) -> str:
    return re.sub(r"\W", "_", key).upper()


def secret_flags(config: Mapping[str, Any]) -> list[str]:
    """The words of a command that give the secrets which a stored config lacks."""
    return [word for table, key in _hidden(config) for word in _flag_for(table, key)]


def _hidden(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    tables = {name: config[name] for name in ARGUMENT_TABLES if type(config.get(name)) is dict}
    return [(name, key) for name, table in tables.items() for key in table if is_redacted(table[key])]


def _flag_for(table: str, key: str) -> tuple[str, str]:
    if table == "env_args":
        return "--env-secret", f"{key}={_variable_for(key)}"
    return "--eval-env-arg", f'{key}={{"{VARIABLE}": "{_variable_for(key)}"}}'


def what_is_hidden(config: Mapping[str, Any]) -> list[str]:
    """What to tell the user of a new run, whose stored config this is."""
    names = [key for _, key in _hidden(config)]
    way_out = f" If one is no secret, give it as {{'{_PLAIN}': VALUE}}." if names else ""
    names += [wrapper for wrapper in config.get("wrappers") or () if is_redacted(wrapper)]
    note = "What looks like a secret is not stored, and is needed again to resume or evaluate"
    return [f"{note}: {', '.join(names)}.{way_out}"] if names else []


def _secrets_of(key: str, value: Any) -> list[str]:
    if isinstance(value, _NoSecret):
        return []
    return [*([str(value)] if isinstance(value, _FromVariable) else []), *secrets_in(value, key)]


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    return type(value) in (bool, int, float, str)


def _is_marked(value: Any, mark: str) -> bool:
    return isinstance(value, Mapping) and value.keys() == {mark}


def store_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Without their secrets. They may be in their stored form already."""
    return {key: _store(key, value) for key, value in arguments.items()}


def without_secrets(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A config or a policy's description, less the secrets that covey 0.2.0 and before kept in it."""
    tables = {
        name: store_arguments(stored[name]) for name in ARGUMENT_TABLES if type(stored.get(name)) is dict
    }
    return {**stored, **tables, **{name: redacted(stored[name]) for name in stored.keys() & {"wrappers"}}}


def _store(key: str, value: Any, hides: bool = True) -> Any:
    if isinstance(value, _FromVariable):
        return {VARIABLE: value.variable}
    if isinstance(value, _NoSecret) or _is_marked(value, _PLAIN):
        return {_PLAIN: _store(key, value.value if isinstance(value, _NoSecret) else value[_PLAIN], False)}
    if references.is_unsaved(value) or _is_marked(value, VARIABLE) or _is_marked(value, _PATH):
        return value
    value = _literal(key, value[_LITERAL]) if _is_marked(value, _LITERAL) else value
    value = value.item() if isinstance(value, np.generic) else value
    value = redacted(value, key) if hides else value
    if _is_plain(value):
        return value
    if isinstance(value, PurePath):
        return {_PATH: str(value)}
    with suppress(ValueError, SyntaxError):
        if type(ast.literal_eval(repr(value))) is type(value):
            return {_LITERAL: repr(value)}
    if isinstance(value, type | FunctionType):  # A run notes its code.
        return references.unsaved(value)
    content = unpacked(value, _is_data)
    described = repr(_described(redacted(content, key) if hides else content))
    return references.unsaved(value, hashlib.sha256(described.encode()).hexdigest()[:12])


def _is_data(value: Any) -> bool:
    """A library's object may hold a connection or a counter, so only its `repr` counts."""
    if isinstance(value, enum.Enum | FunctionType):
        return False
    file = getattr(sys.modules.get(module := module_of(type(value))), "__file__", None)
    is_users = module == "__main__" or bool(file and references.is_users(Path(file)))
    return is_users or isinstance(value, argparse.Namespace | SimpleNamespace | UserDict)


def _described(content: Any) -> Any:
    """What is the same in every process, for equal `unpacked` content."""
    if type(content) in (dict, list, tuple):
        return list(map(_described, content.items() if type(content) is dict else content))
    if isinstance(content, np.memmap):  # It may be too large to read, and the envs may write to it.
        sample = content.flat[:: content.size // 4_096 + 1] if content.mode in ("r", "c") else ()
        return content.shape, _described(np.array(sample))
    if isinstance(content, type | FunctionType | enum.Enum):
        return str(content) if isinstance(content, enum.Enum) else content.__name__
    if (text := repr(content)).startswith("<"):  # By convention it has no value, as a file or a lock.
        return type(content).__name__
    if not hasattr(content, "__array__"):
        return redacted(re.sub(r" at 0x\w+", "", text))
    array = np.asarray(content.detach().cpu() if hasattr(content, "detach") else content)
    values = _described(unpacked(array.tolist(), _is_data)) if array.dtype.hasobject else None
    return str(array.dtype), array.shape, values or digest_of([array.ravel().view(np.uint8)])


def are_same_arguments(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """A secret counts as the same whatever its value, and however it was given."""
    before, after = store_arguments(before), store_arguments(after)
    return before.keys() == after.keys() and all(_is_same(before[key], after[key]) for key in before)


def _is_same(before: Any, after: Any) -> bool:
    if references.is_unsaved(before) and references.is_unsaved(after):  # An earlier run has no digest.
        return bool(before == after or after.startswith(f"{before[:-1]} "))
    given = [value for value in (before, after) if not _is_marked(value, VARIABLE)]
    return bool(before == after) if len(given) == 2 else all(map(is_redacted, given))


def read_argument(key: str, value: Any, table: str = "env_args") -> Any:
    """As it was before it was stored. `table` is the setting that has it."""
    if is_redacted(value):
        direct = "--" + table.replace("_", "-").removesuffix("s")
        raise ConfigError(
            f"The env argument '{key}' holds a secret, which is never stored. Give it again, with "
            f"{shlex.join(_flag_for(table, key))} for an environment variable or with {direct} {key}=VALUE "
            f"(in Python, {table}=)."
        )
    if _is_marked(value, _PLAIN):
        return _NoSecret(_read(key, value[_PLAIN], table))
    value = _read(key, value, table)
    keep_secret(key, _secrets_of(key, value))
    return value


def _read(key: str, value: Any, table: str) -> Any:
    if _is_marked(value, _PATH):
        return Path(value[_PATH])
    if _is_marked(value, _LITERAL):
        return _literal(key, value[_LITERAL])
    if references.is_unsaved(value):
        raise ConfigError(f"This run could not store the env argument '{key}'. Pass it again, in {table}=.")
    return _variable(key, str(value[VARIABLE]), table) if _is_marked(value, VARIABLE) else value


def _literal(key: str, text: Any) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ConfigError(f"The env argument '{key}' is no Python literal: {redacted(text)!r}.") from None


def _variable(key: str, name: str, table: str) -> _FromVariable:
    if not os.environ.get(name):
        # The shell may have put the secret in the name's place.
        shown = f"the environment variable {name}" if name.isupper() else "an environment variable"
        raise ConfigError(
            f"The env argument '{key}' comes from {shown}, which is not set. Set it, or name another with "
            f"{shlex.join(_flag_for(table, key))}."
        )
    secret = _FromVariable(os.environ[name])
    secret.variable = name
    return secret
