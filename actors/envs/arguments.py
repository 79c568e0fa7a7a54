"""Env arguments: a copy for each env, and the form in which TOML and JSON hold them."""

import ast
import copy
import logging
import mmap
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np

from covey.common import references
from covey.common.errors import ConfigError
from covey.common.references import module_of

_LITERAL, _PATH = "$python", "$path"

log = logging.getLogger("covey")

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
        copies: dict[int, Any] = {}
        for value in _parts_of(dict(arguments)):
            if isinstance(value, np.memmap) or module_of(type(value)).startswith("multiprocessing."):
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


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    return type(value) in (bool, int, float, str)


def store_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _store(value) for key, value in arguments.items()}


def _store(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if _is_plain(value):
        return value
    if isinstance(value, PurePath):
        return {_PATH: str(value)}
    try:
        again = ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return references.unsaved(value)
    return {_LITERAL: repr(value)} if type(again) is type(value) else references.unsaved(value)


def read_argument(key: str, value: Any) -> Any:
    if references.is_unsaved(value):
        raise ConfigError(f"This run could not store the env argument '{key}'. Pass it again, in env_args=.")
    if isinstance(value, Mapping) and value.keys() == {_PATH}:
        return Path(value[_PATH])
    if isinstance(value, Mapping) and value.keys() == {_LITERAL}:
        try:
            return ast.literal_eval(value[_LITERAL])
        except (ValueError, SyntaxError):
            raise ConfigError(
                f"The env argument '{key}' is no Python literal: {value[_LITERAL]!r}."
            ) from None
    return value
