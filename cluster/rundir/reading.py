"""Reading a run directory: its config, its status and its policies."""

import json
import logging
import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from covey.actors.envs.arguments import secret_flags, without_secrets
from covey.cluster.rundir.lock import is_held
from covey.cluster.rundir.manifest import BEST, POLICY, at_step, committed, readable_manifests
from covey.cluster.rundir.storage import Storage, holds, open_folder_of, open_storage, path_of
from covey.cluster.rundir.user_files import relocated, remember_paths
from covey.common import references, trust
from covey.common.errors import CheckpointError, ConfigError
from covey.common.locations import Location, as_argument, split_query, without_password
from covey.common.settings import parse_count
from covey.common.settings.config_file import format_config, parse_config
from covey.learners.policy_file import PolicyFile, weights_sha256
from covey.migrations.settings import upgraded_config

log = logging.getLogger("covey")

CONFIG = "config.toml"
STATUS = "status.json"

NOT_STARTED: dict[str, Any] = {
    "state": "running",
    "reason": "",
    **dict.fromkeys(("steps", "updates", "episodes", "recoveries", "env_errors"), 0),
    **dict.fromkeys(("lost_transitions", "stale_transitions"), 0),
    "exact": True,
    "inexact_because": [],
}


def is_run(storage: Storage) -> bool:
    return holds(storage, CONFIG)


def is_fit(config: Mapping[str, Any]) -> bool:
    """Whether `covey fit` stored this config. A training run's algorithm may have a setting named `data`."""
    return "data" in config and "steps" in config and "rollout_steps" not in config


def open_run(location: Location) -> Storage:
    storage = open_storage(location)
    if not is_run(storage):
        raise ConfigError(
            f"{storage.location} is not a run: it has no {CONFIG}. Give the --dir of `covey train`."
        )
    return storage


def read_run_config(storage: Storage) -> dict[str, Any]:
    """For showing. Only `read_whole_config` has the secrets that an older covey stored."""
    return without_secrets(read_whole_config(storage))


def read_whole_config(storage: Storage) -> dict[str, Any]:
    where = path_of(storage, CONFIG)
    config = parse_config(storage.read(CONFIG), where)
    if "algorithm" not in config:
        raise ConfigError(
            f"{where} is empty or cut short: it names no algorithm. Put it back from a copy. The field "
            "'config' in a checkpoint's manifest.json has the same settings."
        )
    config = upgraded_config(
        config, lambda: read_policy(storage).description.settings if storage.exists(POLICY) else {}
    )
    return relocated(storage, config)


def write_run_config(storage: Storage, config: Mapping[str, Any]) -> None:
    storage.write(CONFIG, format_config(config))
    remember_paths(storage, config)


def how_to_go_on(config: Mapping[str, Any], location: str) -> str:
    """The command that continues the run, or trains on from the fit."""
    location = as_argument(location)
    if not is_fit(config):
        return shlex.join(["covey", "resume", location, *secret_flags(config)])
    env = [config["algorithm"], "ENV"] if references.is_unsaved(config["env"]) else []
    return shlex.join(["covey", "train", *env, "--init-from", location])


def refuse_to_resume_a_fit(config: Mapping[str, Any], location: str) -> None:
    if is_fit(config):
        raise ConfigError(
            f"{location} was fitted to data, and has no checkpoint to resume. To learn on from its policy, "
            f"run `{how_to_go_on(config, location)}`. For more epochs, run `covey fit` with a new --dir."
        )


def read_written_status(storage: Storage) -> dict[str, Any]:
    try:
        written: dict[str, Any] = json.loads(storage.read(STATUS))
    except (FileNotFoundError, ValueError):  # It is rewritten often, and so is not synced.
        written = {}
    return NOT_STARTED | written


def read_status(storage: Storage) -> dict[str, Any]:
    was_held = is_held(storage)  # First, or a run that finishes between the two reads would look crashed.
    status = read_written_status(storage)
    if status["state"] == "running" and not (was_held or is_held(storage)):
        status |= {"state": "failed", "reason": "its process ended without a word"}
    if status["state"] != "running":
        for key in ("pid", "workers", "evaluator"):
            status.pop(key, None)
    else:
        status.setdefault("workers", [])
    config = read_run_config(storage)
    return {
        **status,
        **_saved_beyond(storage, status["steps"]),
        "algorithm": config.get("algorithm"),
        "env": config.get("env"),
        "budget": config.get("steps"),
        "checkpoints": sorted({place.steps for place in committed(storage)}),
        "weights_sha256": None,
        **_of_the_policy(storage),
    }


def _saved_beyond(storage: Storage, steps: int) -> dict[str, Any]:
    """The counters of the newest checkpoint past `steps`. A full disk or a crash leaves the status behind."""
    for place in reversed([place for place in committed(storage) if place.steps > steps]):
        try:
            saved = place.manifest(storage)
        except CheckpointError:  # It has just been pruned, or is damaged, which a resume reports.
            continue
        counters = saved.model_dump(include=set(NOT_STARTED))
        return counters | {"exact": not saved.inexact, "inexact_because": saved.inexact}
    return {}


def _of_the_policy(storage: Storage) -> dict[str, Any]:
    if not storage.exists(POLICY):
        return {}
    try:
        file = read_policy(storage)
    except CheckpointError as error:
        log.warning("%s `covey resume` writes it again.", error)
        return {}
    return {"weights_sha256": weights_sha256(file.weights), "policy_steps": file.description.steps}


def read_policy(storage: Storage, checkpoint: str | int = "final") -> PolicyFile:
    word = str(checkpoint).lower()
    if word == "last" and (last := _displaced_policy(storage)):
        return _relocated(storage, last)
    name = {"final": POLICY, "last": POLICY, "best": BEST}.get(word)
    if name is None:
        steps = parse_count(checkpoint, "checkpoint is 'final', 'last', 'best' or a step")
        return _relocated(storage, at_step(storage, steps).manifest(storage).policy.policy(storage))
    if not storage.exists(name):
        when = (
            "with the first checkpoint" if name == POLICY else "with the first checkpoint after an evaluation"
        )
        raise CheckpointError(f"{storage.location} has no {name}. It is written {when}.")
    return _relocated(storage, PolicyFile.from_bytes(storage.read(name), path_of(storage, name)))


def _displaced_policy(storage: Storage) -> PolicyFile | None:
    """The last policy, if the run has handed over an earlier one."""
    if newest := next(readable_manifests(storage), None):
        manifest = newest[1]
        return manifest.policy.policy(storage) if manifest.hands_over_best or manifest.passed else None
    if hands_over_earlier(status := read_status(storage)):
        raise CheckpointError(
            f"{storage.location} has no checkpoint, and so only the policy of step "
            f"{status['policy_steps']:,}, which it handed over. Leave out the choice of a checkpoint."
        )
    return None


def hands_over_earlier(status: Mapping[str, Any]) -> bool:
    """Whether a run with this status has ended with its best policy in place of its last."""
    best = status.get("best_steps", status["steps"])
    return bool(status["state"] == "finished" and status.get("policy_steps") == best < status["steps"])


def find_policy(location: Location, checkpoint: str | int = "final") -> PolicyFile:
    """`location` is a run, or a policy file."""
    if not split_query(location)[0].endswith(".safetensors"):
        return read_policy(open_run(location), checkpoint)
    if checkpoint not in ("final", "last"):
        raise ConfigError("A policy file has no checkpoints to choose from. Give the run's directory.")
    storage, name = open_folder_of(location)
    if not storage.exists(name):
        raise ConfigError(f"There is no file {path_of(storage, name)}.")
    return _relocated(storage, PolicyFile.from_bytes(storage.read(name), path_of(storage, name)))


def open_policy(
    location: Location, checkpoint: str | int = "final", replaced: Collection[str] = ()
) -> PolicyFile:
    """As `find_policy`, for one that is to be built. `replaced` has the settings that the user gives anew."""
    file = find_policy(location, checkpoint)
    named = file.description.settings | {"algorithm": file.description.algorithm}
    code = {name: named.get(name) for name in ("algorithm", "network", "memory") if name not in replaced}
    code["policy"] = named.get("policy")
    trust.require_trusted(code, without_password(location))
    return file


def _relocated(storage: Storage, file: PolicyFile) -> PolicyFile:
    described = file.description
    moved = relocated(storage, described.model_dump(include={*references.CODE_SETTINGS, "eval_opponent"}))
    return replace(
        file,
        description=described.model_copy(update=moved | {"settings": relocated(storage, described.settings)}),
    )
