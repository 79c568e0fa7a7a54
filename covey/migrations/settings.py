"""The settings that earlier releases stored, in runs' configs and in policy files."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from covey.common.state import State

_MAYBE_IGNORED = ("layer_norm", "central_value", "memory")
"""Covey 0.2.0 stored these, but ignored them if a user's subclass declared them again."""
_PLAIN_SAC: State = {"actor_every": 1, "unit_weights": False, "categorical": False}
_OF_ALGORITHMS: dict[tuple[str, ...], State] = {
    ("gae_lambda", "anneal_clip_to", "initial_std", "rollout_steps"): {"noise_exponent": 0.0},
    ("replay_capacity", "quantiles", "initial_temperature"): _PLAIN_SAC,
    ("replay_capacity", "quantiles", "temperature"): _PLAIN_SAC,
}
"""How PPO and SAC learned up to covey 0.2.0, by settings that tell them and their subclasses from others."""


def upgraded_settings(stored: Mapping[str, Any]) -> State:
    """A run's or a policy's settings. Those that its release lacked say what that release did."""
    if "policy" in stored:  # Several policies are newer than all of this, and have their settings in tables.
        return dict(stored)
    older: State = {"observation_outliers": "clip"}  # Up to covey 0.2.0.
    if not stored.keys() & {"numerics_version", "shift_actions"}:  # Covey 0.1.0.
        older |= {"raw_observations": False, "layer_norm": False, "numerics_version": 1}
        older |= {"compile": False} if "rollout_steps" in stored else {}
    for marks, values in _OF_ALGORITHMS.items():
        older |= values if stored.keys() >= set(marks) else {}
    if "data" in stored and "rollout_steps" not in stored:  # A fit's actor learns at every update, as it did.
        older.pop("actor_every", None)
    return with_todays_names({**older, **stored})


def is_of_an_earlier_release(config: Mapping[str, Any]) -> bool:
    return "numerics_version" in config or "shift_actions" not in config


def with_todays_names(settings: Mapping[str, Any]) -> State:
    """Covey 0.2.0 wrote `numerics_version` into every config. Version 1 stood for the scaling of 0.1.0."""
    renamed = dict(settings)
    if (version := renamed.pop("numerics_version", None)) is None:
        return renamed
    return dict.fromkeys(("any_observation_scale", "shift_actions"), version != 1) | renamed


def upgraded_config(
    stored: Mapping[str, Any], read_policy_settings: Callable[[], Mapping[str, Any]]
) -> State:
    """A run's config. Its policy is read only if that alone can tell how the run was built."""
    config = upgraded_settings(stored)
    if ":" in str(config.get("algorithm")) and config.get("observation_outliers") == "clip":
        built = read_policy_settings()
        config |= {name: built[name] for name in _MAYBE_IGNORED if name in config and name in built}
    return config


def policy_from_2(fields: State) -> State:
    """`fields` has the policy's description, and its tensors under "weights"."""
    if not isinstance(fields.get("settings"), dict):  # The reader says what is wrong.
        return fields
    algorithm, settings = fields.get("algorithm"), upgraded_settings(fields["settings"])
    if built_in := re.fullmatch(r"covey\.learners\.[\w.]+:(DQN|PPO|SAC)", str(algorithm)):
        algorithm = built_in[1].lower()
    if ":" in str(algorithm):
        settings = _as_built(settings, fields["weights"], bool(fields.get("agents")))
    return {**fields, "algorithm": algorithm, "settings": settings}


def _as_built(settings: Mapping[str, Any], tensors: Collection[str], has_agents: bool) -> State:
    """The settings, less the features that their policy was built without. `tensors` are its names."""
    built = dict(settings)
    hidden = re.compile(r"((?:tower|tower\.network|critic)\.layers)\.0\.weight")
    blocks = [match[1] for name in tensors if (match := hidden.fullmatch(name))]
    if built.get("layer_norm") is True and any(f"{block}.1.weight" not in tensors for block in blocks):
        built["layer_norm"] = False
    if built.get("central_value") is True and not has_agents:  # Among agents, the run gains the critic.
        built["central_value"] = False
    cell = built.get("memory")
    if isinstance(cell, str) and cell not in ("gru", "lstm") and "tower.layers" in blocks:
        built["memory"] = "none"
    return built


def fit_data(stored: str | list[str]) -> list[str]:
    """The paths in a fit's stored config. Format 1 joined several into one string."""
    return stored.split(", ") if isinstance(stored, str) else stored
