"""The formats of stored files, and the one place where older ones are upgraded as they are read.

To change what is stored, raise its number in `NEWEST` (once between two releases) and add a function to
`_UPGRADES`. A key that is only added to a learner's or an adder's state needs no function: see
`with_new_keys`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from covey.common.errors import CheckpointError
from covey.common.state import State

Part = Literal["manifest", "learner", "actor", "schedule", "shard", "policy", "recording"]

CHECKPOINT_FORMAT = 3
NEWEST: dict[Part, int] = {
    "manifest": CHECKPOINT_FORMAT,
    "learner": CHECKPOINT_FORMAT,
    "actor": CHECKPOINT_FORMAT,
    "schedule": CHECKPOINT_FORMAT,
    "shard": CHECKPOINT_FORMAT,
    "policy": 3,
    "recording": 1,
}

FORMAT_1_RUN_SETTINGS = frozenset(
    """
    steps anneal_steps seed dir preset init_from prefill env_args native_envs action_mask frame_stack
    clip_rewards actors envs_per_actor rollout_steps shards schedule lag sample_slack device compile
    deterministic inline address actor_cpus learner_cpus shard_cpus actor_resources learner_resources
    shard_resources wait_for_resources actor_threads learner_threads eval_every eval_episodes eval_max_steps
    eval_lag eval_video stop_at_return checkpoint_every checkpoint_replay keep_last keep_best keep_metric
    round_timeout storage_timeout max_recoveries log_every log_file tensorboard progress
    """.split()  # noqa: SIM905
)
"""An algorithm may not declare these. It keeps any name that a later run setting takes."""


class NewerFormat(CheckpointError):
    """Not damage: falling back to an older checkpoint would throw a newer covey's work away."""


class Stored(BaseModel):
    """JSON that covey wrote, and checks field by field when it reads it."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


StoredKind = TypeVar("StoredKind", bound=Stored)


def _manifest_from_1(fields: State) -> State:
    return {"lost_transitions": 0, "stale_transitions": 0, "sources": {}, **fields}


def _manifest_from_2(fields: State) -> State:
    return _upgrading(fields, "config")


def _policy_from_2(fields: State) -> State:
    return _upgrading(fields, "settings")


def _upgrading(fields: State, key: str) -> State:
    return {**fields, key: upgraded_settings(fields[key])} if isinstance(fields.get(key), dict) else fields


def upgraded_settings(stored: Mapping[str, Any]) -> State:
    """A run's or a policy's settings. Those that its release lacked say what that release did."""
    older: State = {"observation_outliers": "clip"}  # Up to covey 0.2.0.
    if "numerics_version" not in stored:  # Covey 0.1.0.
        older |= {"raw_observations": False, "layer_norm": False, "numerics_version": 1}
        older |= {"compile": False} if "rollout_steps" in stored else {}
    return {**older, **stored}


def may_differ_from_policy(algorithm: Any, settings: Mapping[str, Any]) -> bool:
    """Whether upgraded settings need `as_built`."""
    return ":" in str(algorithm) and settings.get("observation_outliers") == "clip"


def as_built(settings: Mapping[str, Any], tensors: Collection[str], has_agents: bool) -> State:
    """The settings, less the features that their policy was built without. `tensors` are its names.

    Covey 0.2.0 stored these three, but ignored them, if a user's subclass declared them again.
    """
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


_UPGRADES: dict[tuple[Part, int], Callable[[State], State]] = {
    ("manifest", 1): _manifest_from_1,
    ("manifest", 2): _manifest_from_2,
    ("policy", 2): _policy_from_2,
}
"""By part and format, what turns it into the next format. Where there is none, nothing changed."""


def upgraded(part: Part, state: State, format: int) -> State:
    for older in range(format, NEWEST[part]):
        if upgrade := _UPGRADES.get((part, older)):
            state = upgrade(state)
    return state


def with_new_keys(saved: Any, fresh: Any, format: int) -> Any:
    """A state from a checkpoint of `format`, with the keys that were added since taken from `fresh`."""
    if format == CHECKPOINT_FORMAT or not (isinstance(saved, Mapping) and isinstance(fresh, Mapping)):
        return saved
    return {**fresh, **{key: with_new_keys(item, fresh.get(key), format) for key, item in saved.items()}}


def parse_stored(kind: type[StoredKind], part: Part, fields: Any, where: str) -> StoredKind:
    """JSON that names its own format, upgraded and checked. Its `format` stays the one it was written in."""
    format = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(format, int):
        if format > NEWEST[part]:
            raise NewerFormat(
                f"{where} has format {format}, and this covey reads up to {NEWEST[part]}. Upgrade covey."
            )
        fields = upgraded(part, fields, max(1, format))
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise CheckpointError(f"{where} lacks the field '{field}'.") from None
        raise CheckpointError(
            f"In {where}, the field '{field}' is {problem['input']!r:.40}. {problem['msg']}."
        ) from None


def is_fit(config: Mapping[str, Any]) -> bool:
    """Whether `covey fit` stored this config. A training run's algorithm may have a setting named `data`."""
    return "data" in config and "steps" in config and "rollout_steps" not in config


def fit_data(stored: str | list[str]) -> list[str]:
    """The paths in a fit's stored config. Format 1 joined several into one string."""
    return stored.split(", ") if isinstance(stored, str) else stored
