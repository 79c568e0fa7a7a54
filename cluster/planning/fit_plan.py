"""From the user's settings and data to a checked description of a fit, before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.probe import probe
from covey.actors.envs.source import EnvSource
from covey.actors.spaces import Spaces
from covey.cluster.planning.run_config import RunConfig
from covey.common.errors import ConfigError
from covey.common.settings import Settings, require_known
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm, FitSettings, fit_settings_of
from covey.learners.data import schema
from covey.learners.data.dataset import Dataset
from covey.learners.data.reading import Data, describe, header
from covey.learners.policy_file import FORMAT, Description, PolicyFile
from covey.learners.registry import BUILT_IN, algorithm_name, find_algorithm, stored_settings

RUN_SETTINGS = (
    *("seed", "dir", "env_args", "action_mask", "frame_stack", "clip_rewards"),
    *("device", "deterministic", "learner_threads", "log_file", "tensorboard", "progress"),
)
"""Those that a fit has a use for."""
NO_ENV = "<not saved: it was fitted without one>"


@dataclass(frozen=True)
class FitPlan:
    algorithm: Algorithm
    method: FitSettings
    run: RunConfig
    dataset: Dataset
    data: str
    env: str
    env_args: dict[str, Any]

    def stored(self) -> dict[str, Any]:
        """The content of `config.toml`."""
        names = {"algorithm": algorithm_name(type(self.algorithm)), "env": self.env, "data": self.data}
        run = {name: value for name, value in self.run.values().items() if name in RUN_SETTINGS}
        run.pop("dir", None)  # A run can be moved, and a URI can hold a password.
        own = {
            name: value
            for name, value in stored_settings(self.algorithm).items()
            if name not in self.method.online_only
        }
        return (
            names
            | {"steps": self.dataset.steps}
            | run
            | {"env_args": self.env_args}
            | self.method.values()
            | own
        )

    def policy_file(self, weights: Columns) -> PolicyFile:
        description = Description(
            format=FORMAT,
            algorithm=algorithm_name(type(self.algorithm)),
            settings=stored_settings(self.algorithm),
            spaces=self.dataset.spaces.to_json(),
            env=self.env,
            env_args=self.env_args,
            action_mask=self.run.action_mask,
            steps=self.dataset.steps,
        )
        return PolicyFile(description, weights)


def refusals(kind: type[Algorithm]) -> dict[str, str]:
    """The settings that exist but cannot apply to a fit of this algorithm, each with the words for why."""
    method = fit_settings_of(kind)
    others: tuple[type[Settings], ...] = (*BUILT_IN.values(), *map(fit_settings_of, BUILT_IN.values()))
    foreign = {name for other in others for name in other.model_fields} - {
        *kind.model_fields,
        *method.model_fields,
    }
    online = {*RunConfig.model_fields, *method.online_only} - set(RUN_SETTINGS)
    return dict.fromkeys(foreign, f"is not a setting of {kind.__name__}") | dict.fromkeys(
        online, "is for training online, and cannot apply to a fit"
    )


def plan_fit(given: Mapping[str, Any], data: Data) -> FitPlan:
    """`given` has the user's settings, `algorithm`, and perhaps `env` or the two spaces."""
    settings = {name: value for name, value in given.items() if value is not None}
    if "algorithm" not in settings:
        raise ConfigError("Name an algorithm and the data, as in `covey fit ppo episodes.parquet`.")
    kind, env = find_algorithm(settings.pop("algorithm")), settings.pop("env", None)
    pair = [settings.pop(name) for name in ("observation_space", "action_space") if name in settings]
    for name, reason in refusals(kind).items():
        if name in settings:
            raise ConfigError(f"{name} {reason}. Leave it out.")
    require_known(settings, [*RUN_SETTINGS, *kind.model_fields, *fit_settings_of(kind).model_fields])
    algorithm, method, run = (_build(part, settings) for part in (kind, fit_settings_of(kind), RunConfig))
    algorithm.network_factory()

    spaces, reference, env_args, is_atari = _setting(data, env, pair, run)
    clip_rewards = is_atari if run.clip_rewards is None else run.clip_rewards
    run = run.replace(
        frame_stack=spaces.frame_stack, clip_rewards=clip_rewards, learner_threads=run.learner_threads or 1
    )
    algorithm.fit(spaces, 1)
    algorithm = algorithm.normalizing(spaces)
    dataset = Dataset(data, spaces, algorithm, clip_rewards)
    method = method.sized(algorithm, dataset.steps)
    return FitPlan(algorithm, method, run, dataset, describe(data), reference, env_args)


def _build(kind: type[Any], settings: Mapping[str, Any]) -> Any:
    return kind(**{name: value for name, value in settings.items() if name in kind.model_fields})


def _setting(
    data: Data, env: Any, pair: list[Any], run: RunConfig
) -> tuple[Spaces, str, dict[str, Any], bool]:
    """The spaces, the env that the policy is for with its arguments, and whether that is Atari."""
    if pair and (env is not None or len(pair) != 2 or not all(isinstance(space, Space) for space in pair)):
        raise ConfigError("Give either env, or both observation_space and action_space as Gymnasium spaces.")
    columns, recordings = header(data)
    if env is not None:
        source = EnvSource.find(env, run.env_args)
        spaces = probe(source, action_mask=run.action_mask, frame_stack=run.frame_stack).spaces
        return spaces, source.reference, store_arguments(run.env_args), source.is_atari
    if run.env_args:
        raise ConfigError("env_args has no effect without env. Name the env too, or leave it out.")
    masked = run.action_mask and schema.MASKS in columns
    if pair:
        return Spaces(pair[0], pair[1], masked, run.frame_stack or 1), NO_ENV, {}, False
    if not recordings:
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
        spaces = Spaces.from_json(first.spaces)
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"In {describe(data)}, the field 'spaces' cannot be read: {error!r}.") from None
    spaces = Spaces(
        spaces.observation_space, spaces.action_space, masked, run.frame_stack or spaces.frame_stack
    )
    return spaces, first.env, first.env_args, first.is_atari
