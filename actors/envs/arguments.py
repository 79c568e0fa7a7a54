"""Env arguments as TOML and JSON can hold them, and back, with their types."""

import ast
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from covey.common import references
from covey.common.errors import ConfigError

_LITERAL, _PATH = "$python", "$path"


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
