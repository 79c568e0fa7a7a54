"""TOML config files, as people save them."""

import codecs
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from covey.common import references
from covey.common.errors import ConfigError
from covey.common.settings import spell

_BARE_VALUE = re.compile(r"""(\s*[\w"'.-]+\s*=\s*)([\w.+/:~-]+)(\s*(?:#.*)?)""")
NONE = {"$python": "None"}
"""TOML has no null."""
ARGUMENT_TABLES = ("env_args", "eval_env_args")
VARIABLE = "$env"
"""The key under which an env argument names the environment variable that holds it."""


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(path).expanduser()
    try:
        settings = parse_config(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None

    def beside(place: str) -> str:  # A file named in a config may lie beside the config.
        is_there = place.endswith(".py") and (path.parent / place).is_file()
        return str(path.parent / place) if is_there else place

    return references.with_places(settings, beside)


def parse_config(data: bytes, where: str) -> dict[str, Any]:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        lines = re.split(r"\r\n|\r|\n", data.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{where} is not UTF-8 (line {line}). Save it as UTF-8.") from None
    settings: dict[str, Any] = {}
    for key, value in _parse_leniently(lines, where).items():
        if spell(key) in settings:
            raise ConfigError(f"{where} sets {spell(key)} twice, in two spellings. Remove one.")
        if value == NONE:
            value = None
        elif isinstance(value, dict) and spell(key) not in (*ARGUMENT_TABLES, "env_secrets", "vary"):
            raise ConfigError(
                f"{where} has a table [{key}]. Settings stand at the top; only [env_args], "
                "[eval_env_args], [env_secrets] and a sweep's [vary] are tables."
            )
        settings[spell(key)] = value
    return settings


def _parse_leniently(lines: list[str], where: str) -> dict[str, Any]:
    """TOML, in which a lone word or number such as `ppo`, `True` or `500k` needs no quotes."""
    while True:  # Each pass mends a line, or raises.
        try:
            return tomllib.loads("\n".join(lines) + "\n")
        except tomllib.TOMLDecodeError as error:
            located = re.search(r"at line (\d+)", str(error))
            number = int(located[1]) - 1 if located else len(lines)
            bare = _BARE_VALUE.fullmatch(lines[number]) if number < len(lines) else None
            if bare is None or _is_toml(bare[2]):
                shown = f": {lines[number].strip()[:80]}" if number < len(lines) else ""
                raise ConfigError(f"{where} is not valid TOML. {error}{shown}") from None
            lines[number] = bare[1] + _as_toml(bare[2]) + bare[3]


def _is_toml(value: str) -> bool:
    try:
        return bool(tomllib.loads(f"value = {value}"))
    except tomllib.TOMLDecodeError:
        return False


def _as_toml(word: str) -> str:
    if word.lower() in ("true", "false"):
        return word.lower()
    if re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+)([eE][+-]?\d+)?", word):
        return repr(float(word))
    return f'"{word}"'


def format_config(settings: Mapping[str, Any]) -> bytes:
    storable = {name: NONE if value is None else value for name, value in settings.items() if value != {}}
    text = tomli_w.dumps(storable)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = text[: error.end].rpartition("\n")[2]
        raise ConfigError(f"A run stores its settings as UTF-8, and {line!a} is not. Rename it.") from None
