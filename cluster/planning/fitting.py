"""From the user's settings and data to a checked description of a fit, before anything is written."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space

from covey.actors.envs.arguments import without_secrets
from covey.actors.envs.probe import probe
from covey.actors.spaces import Spaces
from covey.cluster.planning.data_setting import stored_path
from covey.cluster.planning.envs.seating import require_several_agents, seating_of, with_mask_origin
from covey.cluster.planning.envs.simulators import hiding
from covey.cluster.planning.experiment import source_of, stored_run_settings, with_stored_env
from covey.cluster.planning.merging import build, require_applicable, run_values
from covey.cluster.planning.run_config import FITS, FITS_WITH_ENV, RunConfig
from covey.cluster.rundir.reading import is_fit
from covey.common import references
from covey.common.errors import ConfigError
from covey.common.settings import Settings, having, plain, require_defaults
from covey.common.settings.foreign_names import translate
from covey.learners.algorithm import Algorithm, FitSettings, adapted, fit_settings_of
from covey.learners.data import schema
from covey.learners.data.dataset import Dataset
from covey.learners.data.reading import Data, column_names, describe, paths_in, recordings_in
from covey.learners.memory import cell_factory
from covey.learners.registry import BUILT_IN, algorithm_name, find_algorithm, stored_settings
from covey.migrations.settings import fit_data

RUN_SETTINGS = having(RunConfig, FITS)
USAGE = "Name an algorithm and the data, as in `covey fit ppo episodes.parquet`."
NO_ENV = "<not saved: it was fitted without one>"


@dataclass(frozen=True)
class FitPlan:
    algorithm: Algorithm
    settings: FitSettings
    run: RunConfig
    dataset: Dataset
    data: Data
    env: str
    agents: Sequence[str] = ()

    @property
    def spaces(self) -> Spaces:
        return self.dataset.spaces

    @property
    def spare_env_index(self) -> int:
        return self.run.total_envs + self.run.eval_envs

    def stored(self) -> dict[str, Any]:
        run = stored_run_settings(self.run, self.algorithm)
        own = stored_settings(self.algorithm)
        return {
            "algorithm": algorithm_name(type(self.algorithm)),
            "env": self.env,
            "data": _stored_data(self.data),
            "steps": self.dataset.steps,
            **{name: value for name, value in run.items() if name in RUN_SETTINGS},
            **plain(self.settings.values()),
            **{name: value for name, value in own.items() if name not in self.settings.online_only},
        }


def _stored_data(data: Data) -> str | list[str]:
    if (items := paths_in(data)) is None:
        return describe(data)
    paths = [stored_path(os.fspath(item)) for item in items]
    return paths[0] if len(paths) == 1 and ", " not in paths[0] else paths


def refusals(kind: type[Algorithm]) -> dict[str, str]:
    """The settings that exist but cannot apply to a fit of this algorithm, each with the words for why."""
    fitting = fit_settings_of(kind)
    own = {*kind.model_fields, *fitting.model_fields}
    others: tuple[type[Settings], ...] = (*BUILT_IN.values(), *map(fit_settings_of, BUILT_IN.values()))
    foreign = {name for other in others for name in other.model_fields} - own
    online = (RunConfig.model_fields.keys() - {*RUN_SETTINGS, *own}) | set(fitting.online_only)
    return dict.fromkeys(foreign, f"is not a setting of {kind.__name__}") | dict.fromkeys(
        online, "is for training online, and cannot apply to a fit"
    )


def plan_fit(given: Mapping[str, Any], data: Data | None) -> FitPlan:
    """`given` has the user's settings, `algorithm`, and perhaps `env` or the two spaces."""
    settings = _without_findings(given)
    if settings.get("algorithm") is None:
        raise ConfigError(USAGE)
    kind, env = find_algorithm(settings.pop("algorithm")), settings.pop("env", None)
    named_data = None if "data" in kind.model_fields else settings.pop("data", None)
    if (data := named_data if data is None else data) is None:
        raise ConfigError(USAGE)
    pair = [settings.pop(name) for name in ("observation_space", "action_space") if name in settings]
    settings = {
        name: value for name, value in settings.items() if value is not None or name in kind.model_fields
    }
    for name, reason in refusals(kind).items():
        if settings.get(name) is not None:
            fix = translate(name, kind.model_fields, only_known=True) or " Leave it out."
            raise ConfigError(f"{name} {reason}.{fix}")
    fitting = fit_settings_of(kind)
    require_applicable(settings, kind, [*RUN_SETTINGS, *fitting.model_fields])
    algorithm, own = build(kind, settings, given), build(fitting, settings, given)
    run_settings = {name: value for name, value in settings.items() if name in RUN_SETTINGS}
    run = build(RunConfig, run_values(run_settings, kind), given)
    algorithm.network_factory()
    cell_factory(algorithm)

    if pair and (env is not None or len(pair) != 2 or not all(isinstance(space, Space) for space in pair)):
        raise ConfigError("Give either env, or both observation_space and action_space as Gymnasium spaces.")
    has_masks = schema.MASKS in column_names(data)
    task = _task_of_data(data, pair, run, has_masks) if env is None else _task_of_env(env, run, has_masks)
    clip_rewards = task.is_atari if run.clip_rewards is None else run.clip_rewards
    run = task.run.replace(
        frame_stack=task.spaces.frame_stack,
        clip_rewards=clip_rewards,
        learner_threads=run.learner_threads or 1,
    )
    algorithm = hiding(algorithm, task.critic_groups)
    algorithm, spaces = adapted(algorithm, task.spaces)
    # Once to refuse the spaces before the data is read, and again when its length is known.
    dataset = Dataset(data, spaces, algorithm.fit(spaces, 1), clip_rewards, run.clip_actions)
    algorithm = algorithm.fit(spaces, dataset.steps)
    return FitPlan(algorithm, own.sized(algorithm, dataset.steps), run, dataset, data, task.env, task.agents)


def _without_findings(given: Mapping[str, Any]) -> dict[str, Any]:
    """A fit's own `config.toml` also says what the fit found, which is no setting."""
    settings = dict(given)
    if is_fit(given):
        del settings["steps"]
        if given["data"] == describe([{}]):  # Trajectories in memory are not stored.
            del settings["data"]
        else:
            settings["data"] = fit_data(given["data"])
        if references.is_unsaved(given.get("env")):
            for name in ("env", *having(RunConfig, FITS_WITH_ENV)):
                settings.pop(name, None)
    return settings


class _Task(NamedTuple):
    """What the policy will be for."""

    spaces: Spaces
    run: RunConfig
    """With the env's arguments and wrappers."""
    env: str = NO_ENV
    is_atari: bool = False
    agents: Sequence[str] = ()
    critic_groups: tuple[str, ...] = ()


def _task_of_env(env: Any, run: RunConfig, has_masks: bool) -> _Task:
    source = source_of(env, run)
    found = probe(source, 1, run.action_mask, run.frame_stack, seating_of(run), True, finds_autoreset=False)
    source.close()
    spaces, roster = found.spaces, found.roster
    if roster is None:
        require_several_agents(run, source.name)
    if found.source.mask_from != source.mask_from and not has_masks:
        # The data has no masks to learn with, but the policy still plays with the env's.
        spaces = Spaces(spaces.observation_space, spaces.action_space, False, spaces.frame_stack)
    run = with_stored_env(run, source).replace(action_mask_from=found.source.mask_from)
    run = with_mask_origin(run, roster) if roster else run
    return _Task(
        spaces, run, source.reference, source.is_atari, roster.names if roster else (), found.critic_groups
    )


def _task_of_data(data: Data, pair: list[Any], run: RunConfig, has_masks: bool) -> _Task:
    """Without the `pair` of spaces, it is the recording's env, as that was wrapped."""
    complaint = "has no effect without env. Name the env too, or leave it out."
    require_defaults(run, having(RunConfig, FITS_WITH_ENV), complaint)
    masked = run.action_mask and has_masks
    if pair:
        return _Task(Spaces(pair[0], pair[1], masked, run.frame_stack or 1), run)
    if not (recordings := recordings_in(data)):
        raise ConfigError(
            f"There is no record of the spaces in {describe(data)}. Name an env that has them with --env, "
            "or in Python pass observation_space= and action_space=."
        )
    first = recordings[0]
    if any(other.spaces != first.spaces for other in recordings):
        raise ConfigError(
            f"The parts of {describe(data)} were recorded in different spaces. Choose with --env."
        )
    try:
        own = Spaces.from_json(first.spaces)
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"In {describe(data)}, the field 'spaces' cannot be read: {error!r}.") from None
    spaces = Spaces(own.observation_space, own.action_space, masked, run.frame_stack or own.frame_stack)
    recorded = without_secrets(first.model_dump(include=set(having(RunConfig, FITS_WITH_ENV))))
    if not masked:
        del recorded["action_mask_from"]
    return _Task(spaces, run.replace(**recorded), first.env, first.is_atari, first.agents)
