"""TOML config files."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from covey.common import references
from covey.common.errors import ConfigError
from covey.common.secrets import redacted
from covey.common.settings import spell

NONE = {"$python": "None"}
"""TOML has no null."""
ARGUMENT_TABLES = ("env_args", "eval_env_args")
_TABLES = (*ARGUMENT_TABLES, *references.OPPONENT_SETTINGS, "env_secrets", "policy", "vary")
VARIABLE = "$env"
"""The key under which an env argument names the environment variable that holds it."""


def read_config(path: Path) -> dict[str, Any]:
    try:
        settings = parse_config(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None

    def beside(place: str) -> str:  # A file named in a config may lie beside the config.
        is_there = place.endswith(".py") and (path.parent / place).is_file()
        return str(path.parent / place) if is_there else place

    return references.with_places(settings, beside)


def parse_config(data: bytes, where: str) -> dict[str, Any]:
    try:
        parsed = tomllib.loads(text := data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{where} is not UTF-8 (line {line}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        shown = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise ConfigError(
            f"{where} is not valid TOML. {error}: {redacted(shown).strip()[:80]}. Any text needs quotes."
        ) from None
    settings: dict[str, Any] = {}
    for key, value in parsed.items():
        if spell(key) in settings:
            raise ConfigError(f"{where} sets {spell(key)} twice, in two spellings. Remove one.")
        if value == NONE:
            value = None
        elif isinstance(value, dict) and spell(key) not in _TABLES:
            raise ConfigError(
                f"{where} has a table [{key}]. Settings stand at the top; only [env_args], "
                "[eval_env_args], [env_secrets], [policy.NAME], [opponent] and a sweep's [vary] are tables."
            )
        settings[spell(key)] = _in_tables(value, NONE, None) if spell(key) == "policy" else value
    return settings


def _in_tables(value: Any, old: Any, new: Any) -> Any:
    if value == old:
        return new
    return (
        {key: _in_tables(one, old, new) for key, one in value.items()} if isinstance(value, dict) else value
    )


def with_flat_policies(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each policy's own settings as policy.NAME.SETTING."""
    tables = settings.get("policy") or {}
    own = {f"policy.{name}.{key}": value for name, table in tables.items() for key, value in table.items()}
    return {name: value for name, value in settings.items() if name != "policy"} | own


def format_config(settings: Mapping[str, Any]) -> bytes:
    storable = {name: NONE if value is None else value for name, value in settings.items() if value != {}}
    storable |= {"policy": _in_tables(settings["policy"], None, NONE)} if settings.get("policy") else {}
    text = tomli_w.dumps(storable)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = text[: error.end].rpartition("\n")[2]
        raise ConfigError(f"A run stores its settings as UTF-8, and {line!a} is not. Rename it.") from None
