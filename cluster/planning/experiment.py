"""From the user's settings to a checked description of the run, before anything starts."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import probe
from covey.actors.envs.source import EnvSource
from covey.actors.spaces import Spaces
from covey.cluster.planning.presets import Preset, find_preset
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.reading import find_policy
from covey.cluster.rundir.storage import lasting_name
from covey.common import references
from covey.common.errors import ConfigError
from covey.common.metrics import Metric
from covey.common.settings import plain, require_known
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm
from covey.learners.policy_file import FORMAT, Description, PolicyFile
from covey.learners.registry import BUILT_IN, algorithm_name, find_algorithm, stored_settings


@dataclass(frozen=True)
class Experiment:
    """Everything that a worker is built from."""

    algorithm: Algorithm
    run: RunConfig
    recipe: EnvRecipe
    metrics: tuple[Metric, ...] = ()

    @property
    def spaces(self) -> Spaces:
        return self.recipe.spaces

    def stored(self) -> dict[str, Any]:
        """The resolved settings as plain values: the content of `config.toml`."""
        run = self.run.values() | {"env_args": store_arguments(self.run.env_args)}
        run.pop("dir", None)  # A run can be moved, and a URI can hold a password.
        run |= {name: lasting_name(str(run[name])) for name in ("init_from", "prefill") if name in run}
        names = {"algorithm": algorithm_name(type(self.algorithm)), "env": self.recipe.source.reference}
        return names | plain(run) | stored_settings(self.algorithm)

    def policy_file(self, weights: Columns, steps: int) -> bytes:
        stored = self.stored()
        description = Description(
            format=FORMAT,
            settings=stored_settings(self.algorithm),
            spaces=self.spaces.to_json(),
            steps=steps,
            **{key: stored[key] for key in ("algorithm", "env", "env_args", "action_mask")},
        )
        return PolicyFile(description, weights).to_bytes()


def plan(
    given: Mapping[str, Any], resumed: Mapping[str, Any] | None = None, metrics: Sequence[Metric] = ()
) -> Experiment:
    """`given` has the user's settings, `algorithm` and `env`.

    It wins over those of the run that is `resumed` or started from, they over a preset, and that over the
    defaults.
    """
    settings = _merged(resumed or handed_down(given), given)
    kind, env = find_algorithm(settings.pop("algorithm")), settings.pop("env")
    _require_applicable(settings, kind)
    chosen = RunConfig.checked_alone(_own(RunConfig, settings))
    source = EnvSource.find(env, chosen.env_args)
    if resumed:
        preset = _kept_preset(resumed, chosen.preset)
    else:
        preset = find_preset(chosen.preset, algorithm_name(kind), source)
    defaults = {**kind.run_defaults, **(kind.async_defaults if chosen.is_async else {}), **preset.settings}
    values = defaults | settings | {"preset": preset.name}
    algorithm, run = _build(kind, values, given), _build(RunConfig, values, given)
    algorithm.network_factory()

    found = probe(source, run.envs_per_actor, run.action_mask, run.frame_stack)
    if found.vector_size not in (None, run.envs_per_actor) and "envs_per_actor" in settings:
        raise ConfigError(
            f"{source.name} makes a vector of {found.vector_size} envs, but envs_per_actor is "
            f"{run.envs_per_actor}. Leave that out, or let the factory take a num_envs argument."
        )
    run = run.replace(envs_per_actor=found.vector_size or run.envs_per_actor)
    run = run.replace(**_fitted(run, algorithm, found.spaces, source))
    algorithm = algorithm.normalizing(found.spaces).fit(found.spaces, run.anneal_steps or run.steps)
    _require_consistent(run, algorithm)
    return Experiment(
        algorithm, run, EnvRecipe(source, found.spaces, run.native_envs, run.action_mask), tuple(metrics)
    )


def _merged(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**inherited, **given}
    before = inherited.get("schedule")
    if "lag" not in given and str(given.get("schedule") or before).lower() != str(before).lower():
        settings.pop("lag", None)  # It means another thing in each schedule.
    if isinstance(given.get("env_args"), dict) and given["env_args"]:
        settings["env_args"] = inherited.get("env_args", {}) | given["env_args"]
    if "algorithm" not in settings or "env" not in settings:
        require_known(settings, ["algorithm", "env", *_all_names()])
        raise ConfigError("Name an algorithm and an env, as in `covey train ppo CartPole-v1`.")
    return settings


def _kept_preset(resumed: Mapping[str, Any], choice: str) -> Preset:
    """Its name alone. The run has saved the values, whatever has become of the preset since."""
    name = resumed.get("preset", "off")
    if choice not in ("auto", name):
        raise ConfigError(
            f"Cannot resume: preset was '{name}', and is now '{choice}'. A preset applies when a run is "
            "created; to change a setting, give that setting."
        )
    return Preset(name)


def handed_down(given: Mapping[str, Any]) -> dict[str, Any]:
    """What a new run takes from the policy of `init_from`: all that its weights mean something by."""
    if not given.get("init_from"):
        return {}
    source = find_policy(str(given["init_from"])).description
    kind = find_algorithm(given.get("algorithm", source.algorithm))
    kept = {
        name: source.settings[name]
        for name in (*kind.fixed_settings, "gamma", "network")
        if name in source.settings
    }
    kept |= {"algorithm": kind, "action_mask": source.action_mask}
    if "env" not in given or references.is_named_by(given["env"], source.env):
        kept |= {"env": source.env, "env_args": source.env_args}
    return kept


def initial_weights(experiment: Experiment) -> Columns | None:
    if experiment.run.init_from is None:
        return None
    file, now = find_policy(experiment.run.init_from), stored_settings(experiment.algorithm)
    Spaces.from_json(file.description.spaces).require_same(
        experiment.spaces, ("observation_space", "action_space")
    )
    for name in Algorithm.fixed_settings:
        if (before := file.description.settings.get(name)) != now.get(name):
            raise ConfigError(
                f"init_from has {name} = {before}, and this run {now.get(name)}. Leave {name} out."
            )
    return file.weights


def _all_names() -> set[str]:
    return {name for kind in BUILT_IN.values() for name in kind.model_fields} | RunConfig.model_fields.keys()


def _require_applicable(settings: Mapping[str, Any], kind: type[Algorithm]) -> None:
    if clashes := RunConfig.model_fields.keys() & kind.model_fields.keys():
        raise ConfigError(
            f"{kind.__name__} declares {', '.join(sorted(clashes))}, which runs have too. Rename it."
        )
    known = [*RunConfig.model_fields, *kind.model_fields]
    for name in settings:
        if name not in known and name in _all_names():
            raise ConfigError(f"{name} is not a setting of {kind.__name__}. Leave it out.")
    require_known(settings, known)


def _own(kind: type[Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in settings.items() if name in kind.model_fields and value is not None
    }


def _build(kind: type[Any], settings: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """A setting that cannot apply is an error if the user gave it, and is otherwise dropped."""
    own = _own(kind, settings)
    moot = kind.checked_alone(own).unused().keys() - given.keys()
    return kind(**{name: value for name, value in own.items() if name not in moot})


def _fitted(run: RunConfig, algorithm: Algorithm, spaces: Spaces, source: EnvSource) -> dict[str, Any]:
    """Values for the settings whose default depends on the run. They are saved, and never fitted again."""
    tenth = min(250_000, max(5_000, run.steps // 10))
    eval_every = run.eval_every or (tenth if run.stop_at_return is None else tenth // 5)
    has_images = any(
        part.channel_axes is not None and math.prod(part.shape) > 4_096 for part in spaces.parts.values()
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    replay = algorithm.replay()
    fitted = {
        "anneal_steps": run.steps,
        "frame_stack": spaces.frame_stack,
        "clip_rewards": source.is_atari,
        "shards": 1 if replay else None,
        "learner_threads": min(cores, 8) if has_images or max(algorithm.hidden, default=0) >= 1_024 else 1,
        "eval_every": eval_every,
        "checkpoint_every": tenth // eval_every * eval_every or tenth,
        "log_every": max(1_000, run.steps // 1_000),
    }
    return {name: value for name, value in fitted.items() if getattr(run, name) is None}


def _require_consistent(run: RunConfig, algorithm: Algorithm) -> None:
    replay = algorithm.replay()
    if replay is None:
        for name in ("shards", "checkpoint_replay", "sample_slack", "prefill"):
            if getattr(run, name) != RunConfig.model_fields[name].default:
                raise ConfigError(
                    f"{name} has no effect with {type(algorithm).__name__}, which has no replay. "
                    "Leave it out."
                )
        return
    if run.is_async and run.lag != RunConfig.model_fields["lag"].default:
        raise ConfigError("lag has no effect on a replay with schedule = 'async'. sample_slack limits that.")
    least = math.ceil(run.envs_per_actor * run.rollout_steps * replay.samples_per_insert) + replay.batch_size
    if run.sample_slack is not None and run.sample_slack < least:
        raise ConfigError(
            f"sample_slack = {run.sample_slack:,} would deadlock: actors would lack room for a rollout, "
            f"and the learner a whole minibatch. Give at least {least:,}."
        )
    limits = {
        "the number of envs": run.total_envs,
        "the batch size": replay.batch_size,
        "the replay capacity": replay.capacity,
    }
    for what, limit in limits.items():
        if (run.shards or 1) > limit:
            raise ConfigError(f"shards = {run.shards} is more than {what}, {limit}. Use fewer shards.")
