"""The settings that follow from a batched simulator, or from an env that exists only once."""

from collections.abc import Collection
from typing import Any

from covey.actors.envs.probe import Probe
from covey.cluster.planning.merging import run_values
from covey.cluster.planning.run_config import ON_RAY, RunConfig
from covey.common.errors import ConfigError
from covey.common.settings import having
from covey.learners.algorithm import Algorithm

MANY_ENVS = 256


def suited_to(
    found: Probe, run: RunConfig, algorithm: Algorithm, chosen: Collection[str]
) -> tuple[RunConfig, Algorithm, list[str]]:
    """With the sentences that say what was decided. `chosen` names what the user or the run has set."""
    name, kind, notes = found.source.name, type(algorithm), []
    defaults: dict[str, Any] = {}
    if found.source.instance:
        steps, run = run.envs_per_actor * run.rollout_steps, _for_one_instance(run, found, chosen)
        defaults["rollout_steps"] = steps // run.envs_per_actor  # A round keeps its size.
        notes.append(f"{name} exists only once, so scores are those of its latest training episodes.")
    if (found.vector_size or 0) >= MANY_ENVS:
        defaults |= algorithm.defaults_for(
            run.total_envs, run.rollout_steps if "rollout_steps" in chosen else None
        )
        defaults |= {"learner_threads": 4} if run.learners == 1 else {}
    if found.critic_groups and not run.init_from:  # A policy to start from has settled the matter.
        algorithm = hiding(algorithm, found.critic_groups)
        notes += [f"The actor does not see the observation's {key}." for key in algorithm.critic_only or ()]
    if found.can_step_on_device and found.arrays.device.startswith("cuda"):
        defaults["actor_device"] = "cuda"
        is_alone = run.actors == run.learners == 1 and not run.rules.inexact_because and run.device != "cpu"
        if is_alone and all(
            getattr(run, one) == RunConfig.model_fields[one].default for one in having(RunConfig, ON_RAY)
        ):
            defaults["inline"] = True  # In one process, a rollout never leaves the GPU.
    defaults = {key: value for key, value in defaults.items() if key not in chosen}
    of_run = run_values(defaults, kind)
    own = {key: value for key, value in defaults.items() if key not in of_run}
    return run.replace(**of_run) if of_run else run, algorithm.replace(**own) if own else algorithm, notes


def hiding(algorithm: Algorithm, groups: tuple[str, ...]) -> Algorithm:
    """With a simulator's own groups among `critic_only`, unless the user has made that empty."""
    if not groups or algorithm.critic_only == ():
        return algorithm
    return algorithm.replace(critic_only=tuple(dict.fromkeys([*(algorithm.critic_only or ()), *groups])))


def _for_one_instance(run: RunConfig, found: Probe, chosen: Collection[str]) -> RunConfig:
    envs = found.vector_size or (found.roster.team_size if found.roster else 1)
    if "envs_per_actor" in chosen and run.envs_per_actor != envs:
        raise ConfigError(f"{found.source.name} exists only once. Leave envs_per_actor out.")
    if run.rules.inexact_because:
        raise ConfigError(
            f"{found.source.name} exists only once, so there is no second actor for the {run.schedule} "
            "schedule to go on with. Leave schedule out."
        )
    return run.replace(single_instance=True, envs_per_actor=envs)
