"""Env arguments: a copy for each env, and the form in which TOML and JSON hold them."""

import ast
import copy
import logging
import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import IO, Any, TypeVar

import numpy as np

from covey.common import references
from covey.common.config_file import ARGUMENT_TABLES, VARIABLE
from covey.common.errors import ConfigError
from covey.common.references import module_of
from covey.common.secrets import is_redacted, keep_secret, redacted, secrets_in

_LITERAL, _PATH = "$python", "$path"
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

log = logging.getLogger("covey")

T = TypeVar("T")

COPY_ON_WRITE_BYTES = 2**24


class ArgumentCopier:
    """Gives each env arguments of its own, since envs that shared a list would change it for each other."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        """By the id of a large array, its content. Copies share this memory until they are written to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentCopier, ()

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()

    def copy(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        for key, value in arguments.items():  # This may be a worker, which has not met them yet.
            keep_secret(key, _secrets_of(key, value))
        copies: dict[int, Any] = {}
        for value in _parts_of(dict(arguments)):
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


def secret_flags(stored: Mapping[str, Any]) -> list[str]:
    """The words of a command that give the secrets which these stored arguments lack."""
    lacking = [key for key, value in stored.items() if is_redacted(value)]
    return [word for key in lacking for word in ("--env-secret", f"{key}={_variable_for(key)}")]


def _secrets_of(key: str, value: Any) -> list[str]:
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


def _store(key: str, value: Any) -> Any:
    if isinstance(value, _FromVariable):
        return {VARIABLE: value.variable}
    if references.is_unsaved(value) or _is_marked(value, VARIABLE):
        return value
    value = _literal(key, value[_LITERAL]) if _is_marked(value, _LITERAL) else value
    value = redacted(value.item() if isinstance(value, np.generic) else value, key)
    if _is_plain(value):
        return value
    if isinstance(value, PurePath):
        return {_PATH: str(value)}
    try:
        again = ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return references.unsaved(value)
    return {_LITERAL: repr(value)} if type(again) is type(value) else references.unsaved(value)


def are_same_arguments(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """A secret counts as the same whatever its value, and however it was given."""
    before, after = store_arguments(before), store_arguments(after)
    return before.keys() == after.keys() and all(_is_same(before[key], after[key]) for key in before)


def _is_same(*values: Any) -> bool:
    given = [value for value in values if not _is_marked(value, VARIABLE)]
    return bool(given[0] == given[1]) if len(given) == 2 else all(map(is_redacted, given))


def read_argument(key: str, value: Any) -> Any:
    if references.is_unsaved(value):
        raise ConfigError(f"This run could not store the env argument '{key}'. Pass it again, in env_args=.")
    if is_redacted(value):
        raise ConfigError(
            f"The env argument '{key}' holds a secret, which is never stored. Give it again, with "
            f"--env-secret {key}={_variable_for(key)} for an environment variable or with --env-arg "
            "(in Python, env_secrets= or env_args=)."
        )
    if _is_marked(value, _PATH):
        value = Path(value[_PATH])
    elif _is_marked(value, _LITERAL):
        value = _literal(key, value[_LITERAL])
    elif _is_marked(value, VARIABLE):
        value = _variable(key, str(value[VARIABLE]))
    keep_secret(key, _secrets_of(key, value))
    return value


def read_wrappers(wrappers: Sequence[T]) -> Sequence[T]:
    """Their arguments can hold secrets too."""
    for place, wrapper in enumerate(wrappers):
        if is_redacted(wrapper):
            raise ConfigError(
                f"The wrapper {wrapper} takes a secret, which is never stored. Give all the wrappers again, "
                "with --wrapper or as wrappers=."
            )
        keep_secret(f"wrapper {place}", secrets_in(wrapper))
    return wrappers


def _literal(key: str, text: Any) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ConfigError(f"The env argument '{key}' is no Python literal: {redacted(text)!r}.") from None


def _variable(key: str, name: str) -> _FromVariable:
    if not os.environ.get(name):
        # The shell may have put the secret in the name's place.
        shown = f"the environment variable {name}" if name.isupper() else "an environment variable"
        raise ConfigError(
            f"The env argument '{key}' comes from {shown}, which is not set. Set it, or name another with "
            f"--env-secret {key}=VARIABLE."
        )
    secret = _FromVariable(os.environ[name])
    secret.variable = name
    return secret
