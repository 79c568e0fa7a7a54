"""Merging settings. A flag, a key of a file and a keyword all come through here. The later one wins:

1. the declared default, and the algorithm's `run_defaults` and defaults for the schedule   (`with_defaults`)
2. the preset
3. the run that is resumed, or the policy of `init_from`                                    (`with_inherited`)
4. the config file                                                                          (`given_settings`)
5. the values of an algorithm object
6. flags and keywords

`build` then hands each class of settings its own.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from covey.actors.envs.arguments import from_variables
from covey.actors.envs.registry import entry_point_of
from covey.cluster.planning.presets import Preset
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.manifest import BEST, POLICY, committed
from covey.cluster.rundir.reading import CONFIG, STATUS, open_policy
from covey.cluster.rundir.storage import LocalStorage
from covey.cluster.rundir.user_files import PATHS, relocated
from covey.common import references, trust
from covey.common.errors import ConfigError
from covey.common.locations import Location
from covey.common.settings import RESERVED_NAMES, Settings, require_known
from covey.common.settings.config_file import ARGUMENT_TABLES, read_config
from covey.common.settings.foreign_names import translate
from covey.learners.algorithm import Algorithm
from covey.learners.registry import BUILT_IN, find_algorithm
from covey.migrations.settings import is_of_an_earlier_release, upgraded_settings, with_todays_names

Kind = TypeVar("Kind", bound=Settings)

_STORED_BESIDE = {CONFIG: (STATUS, PATHS, POLICY, BEST), "sweep.toml": ("stops.json", "sweep.log")}
_ALWAYS_STORED = {"clip_rewards", "frame_stack", "learner_threads", "log_file", "progress", "tensorboard"}
"""Every run and fit stores these, and nobody writes them all by hand."""


@dataclass(frozen=True)
class ConfigFile:
    where: str
    settings: dict[str, Any]
    is_stored: bool
    """Whether a run or a sweep wrote it. Any other speaks for the user."""

    @classmethod
    def read(cls, location: Location) -> "ConfigFile":
        path = Path(location).expanduser()
        folder, settings = LocalStorage(path.parent), read_config(path)
        # Any one sign will do, since a sender may have left out some of the files.
        is_stored = any(map(folder.exists, _STORED_BESIDE.get(path.name, ()))) or (
            path.name == CONFIG and bool(committed(folder) or settings.keys() >= _ALWAYS_STORED)
        )
        is_older = is_stored and path.name == CONFIG and is_of_an_earlier_release(settings)
        settings = upgraded_settings(settings) if is_older else with_todays_names(settings)
        return cls(str(path), relocated(folder, settings) if is_stored else settings, is_stored)


def given_settings(
    algorithm: Any = None, env: Any = None, config: Location | ConfigFile | None = None, /, **keywords: Any
) -> dict[str, Any]:
    """All that the user has said, with `algorithm` and `env` among it."""
    given = {}
    if isinstance(algorithm, Algorithm):
        given = {name: getattr(algorithm, name) for name in algorithm.model_fields_set}
        algorithm = type(algorithm)
    given |= {name: value for name, value in (("algorithm", algorithm), ("env", env)) if value is not None}
    given = _named_by_user(given | keywords)
    if config is not None:
        file = config if isinstance(config, ConfigFile) else ConfigFile.read(config)
        if file.is_stored:
            merged = over_stored(given, file.settings, file.where)
            moot = _moot(merged) - given.keys() if Path(file.where).name == CONFIG else set()
            given = {name: value for name, value in merged.items() if name not in moot}
        else:
            given = _overlaid(_named_by_user(file.settings), given)
    return {name: os.fspath(one) if isinstance(one, os.PathLike) else one for name, one in given.items()}


def _moot(settings: Mapping[str, Any]) -> set[str]:
    """The algorithm's settings that the others leave without effect."""
    if "algorithm" not in settings:
        return set()
    kind = find_algorithm(settings["algorithm"])
    return set(kind.checked_alone(_values_of(kind, settings)).unused())


def _named_by_user(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the secrets among the env arguments. Stored files may name the same code from now on."""
    settings = dict(settings)
    if secrets := settings.pop("env_secrets", None):
        settings = _overlaid(settings, {"env_args": from_variables(secrets)})
    if entry_point := entry_point_of(settings.get("env")):
        settings["env_entry_point"] = entry_point
    trust.remember(settings)
    return settings


def over_stored(given: Mapping[str, Any], stored: Mapping[str, Any], where: str) -> dict[str, Any]:
    """`given` wins. What is left of `stored` may name only code that is trusted."""
    kept = dict(stored)
    if given.get("env", kept.get("env")) != kept.get("env"):
        kept.pop("env_entry_point", None)
    merged = _overlaid(kept, given)
    # An entry point is checked if it turns out to be needed.
    exempt = {*given, "env_entry_point"} - {*ARGUMENT_TABLES}
    trust.require_trusted({name: merged[name] for name in kept if name not in exempt}, where)
    return merged


def with_inherited(given: Mapping[str, Any], resumed: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`resumed` is the config of the run that goes on. Without one, `init_from` is inherited from."""
    inherited = dict(resumed or _from_initial_policy(given))
    before = inherited.get("schedule")
    if str(given.get("schedule") or before).lower() != str(before).lower():
        inherited.pop("lag", None)  # It means another thing in each schedule.
    for name in ARGUMENT_TABLES:
        if given.get(name) == {}:  # The one way to be rid of them.
            inherited.pop(name, None)
    return over_stored(given, inherited, "this run" if resumed else "the policy of init_from")


def with_defaults(settings: Mapping[str, Any], kind: type[Algorithm], preset: Preset) -> dict[str, Any]:
    rules = RunConfig.checked_alone(run_values(settings, kind)).rules
    return {**kind.run_defaults, **rules.defaults(kind), **preset.settings, **settings, "preset": preset.name}


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` wins, and in env arguments it does so key by key."""
    merged = {**under, **over}
    for name in ARGUMENT_TABLES:
        if isinstance(under.get(name), dict) and isinstance(over.get(name), dict):
            merged[name] = under[name] | over[name]
    return merged


def _from_initial_policy(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the weights of `init_from` depend on, and its env unless another is named."""
    if not given.get("init_from"):
        return {}
    source = open_policy(str(given["init_from"]), replaced=given).description
    kind = find_algorithm(given.get("algorithm", source.algorithm))
    own = _of_the_weights(kind, source.settings)
    if source.policies:
        tables = source.settings["policy"]
        own = {
            "policy": {
                name: _of_the_weights(find_algorithm(one["algorithm"]), one) for name, one in tables.items()
            }
        }
    of_run = {"action_mask", "action_mask_from", "wrappers", "agent_id"}
    if "env" not in given or references.is_named_by(given["env"], source.env):
        of_run |= {"env", "env_args", "env_entry_point", "train_agents", "autoreset", "single_instance"}
    run = source.model_dump(include=of_run - kind.model_fields.keys(), exclude_none=True)
    return {"algorithm": kind, **own, **run}


def _of_the_weights(kind: type[Algorithm], settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {*kind.fixed_settings, *kind.initial_settings, "gamma", "network", "algorithm", "agents"}
    inherited = {name: value for name, value in settings.items() if name in kept}
    usual = {
        name
        for name in kind.tuning_defaults.keys() & inherited
        if inherited[name] == kind.model_fields[name].default
    }
    return {**kind.tuning_defaults, **{name: value for name, value in inherited.items() if name not in usual}}


def built_in_names() -> set[str]:
    return {name for kind in BUILT_IN.values() for name in kind.model_fields} | RunConfig.model_fields.keys()


def require_applicable(settings: Mapping[str, Any], kind: type[Algorithm], known: Collection[str]) -> None:
    """Each setting is the algorithm's, or among the `known` others."""
    if clashes := RESERVED_NAMES & kind.model_fields.keys():
        raise ConfigError(
            f"{kind.__name__} declares {', '.join(sorted(clashes))}, which runs have too. Rename it."
        )
    known = [*known, *kind.model_fields]
    for name in settings:
        if name not in known and name in built_in_names():
            fix = translate(name, known, only_known=True) or " Leave it out."
            raise ConfigError(f"{name} is not a setting of {kind.__name__}.{fix}")
    require_known(settings, known)


def run_values(settings: Mapping[str, Any], kind: type[Algorithm]) -> dict[str, Any]:
    """The run's own. Where an algorithm's setting has the name of a newer run setting, it keeps that name."""
    return {
        name: value
        for name, value in _values_of(RunConfig, settings).items()
        if name not in kind.model_fields
    }


def _values_of(kind: type[Settings], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if name in kind.model_fields and (value is not None or kind.keeps_none(name))
    }


def build(kind: type[Kind], settings: Mapping[str, Any], given: Collection[str]) -> Kind:
    """A setting that cannot apply is an error if the user has `given` it, and is otherwise dropped."""
    own = _values_of(kind, settings)
    dropped = kind.checked_alone(own).unused().keys() - set(given)
    return kind(**{name: value for name, value in own.items() if name not in dropped})
