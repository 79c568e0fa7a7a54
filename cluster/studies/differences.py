"""The settings in which runs differ, and those that make no difference to a comparison."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from covey.cluster.planning.run_config import IMMATERIAL, RunConfig
from covey.common.errors import ConfigError
from covey.common.settings import having, plain
from covey.common.settings.config_file import VARIABLE, with_flat_policies
from covey.common.text import showable
from covey.learners.registry import BUILT_IN

_OF_THE_TASK = ("env_", "eval_", "wrappers", "train_agents")
"""Prefixes of the settings that turn one env into another task."""
_AMBIGUOUS = re.compile(r"|-|true|false|-?\d+(\.\d+)?(e[+-]\d+)?|[\s'\"\[].*|.*\s")


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each key of a table is a setting of its own, as in `env_args.size`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= (
            {f"{name}.{key}": item for key, item in value.items()} if type(value) is dict else {name: value}
        )
    return flat


def unflattened(flat: Mapping[str, Any], over: Mapping[str, Any] | None = None) -> dict[str, Any]:
    settings = dict(over or {})
    for name, value in flat.items():
        setting, _, key = name.partition(".")
        if key and not isinstance(settings.get(setting, {}), Mapping):
            raise ConfigError(f"{setting} is no table, so it has no key '{key}'.")
        settings[setting] = {**settings.get(setting, {}), key: value} if key else value
    return settings


def material(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that count in a comparison, flattened. Those that the config lacks get their defaults."""
    kind = BUILT_IN.get(config["algorithm"])
    fields = RunConfig.model_fields | (kind.model_fields if kind else {})
    defaults = plain({name: field.default for name, field in fields.items()})
    settings = {"algorithm": None, "env": None, **defaults, **config}
    if settings["anneal_steps"] == settings["steps"]:
        del settings["anneal_steps"]
    ignored = {"seed", *having(RunConfig, IMMATERIAL)}
    kept = {name: value for name, value in settings.items() if name not in ignored}
    return {name: value for name, value in flattened(with_flat_policies(kept)).items() if value is not None}


def identity(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def differing(several: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names whose values differ, less those that only differ because the algorithm or env does."""

    def differs(name: str, among_same: Collection[str]) -> bool:
        seen: dict[str, set[str]] = {}
        for settings in several:
            family = show([settings.get(key) for key in among_same])
            seen.setdefault(family, set()).add(identity(settings.get(name)))
        return any(len(values) > 1 for values in seen.values())

    def family_of(name: str) -> tuple[str, ...]:
        if name in ("algorithm", "env", "data", "covey_version", "resumed", "steered"):
            return ()
        return ("env", "data") if name.startswith(_OF_THE_TASK) else ("algorithm", "env", "data")

    names = dict.fromkeys(name for settings in several for name in settings)
    return [name for name in names if differs(name, family_of(name))]


def show(value: Any) -> str:
    """A setting's value in short. The folders of a sweep's trials are named by it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, dict) and value.keys() in ({"$python"}, {"$path"}, {"$plain"}, {VARIABLE}):
        return ("$" if VARIABLE in value else "") + show(*value.values())
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, str) and ".py:" in value:
        place, _, name = value.partition(".py:")
        return f"{place.rpartition('/')[2]}.py:{name}"
    return "-" if value is None else str(value)


def label(value: Any) -> str:
    """For a table or a legend. A text is quoted where it could be taken for another value."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(label, value))}]"
    text = show(value)
    if isinstance(value, str) and (showable(text) != text or _AMBIGUOUS.fullmatch(text)):
        return repr(text)
    return showable(text)
