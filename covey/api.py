"""Training and using policies from Python."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.actors.envs.adapters.wrappers import WrapperLike
from covey.actors.envs.agents.roster import Seating
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import probe
from covey.actors.envs.source import EnvLike
from covey.actors.episode_limits import FIRST_LIMIT, LAST_LIMIT
from covey.actors.spaces import Spaces
from covey.cluster.planning.envs.seating import against_opponent, find_opponent, require_able
from covey.cluster.planning.experiment import source_of
from covey.cluster.planning.merging import given_settings, over_stored
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.run import Run, running
from covey.cluster.rundir.reading import is_run, open_policy, open_run
from covey.cluster.rundir.storage import open_storage
from covey.cluster.studies.folder import is_sweep
from covey.cluster.studies.runs import require_runs
from covey.cluster.verification import Verification, verify_run
from covey.common import references
from covey.common.errors import ConfigError, require_extra
from covey.common.locations import Location, without_password
from covey.common.metrics import Metric, metrics_of_info
from covey.common.seeding import Globals
from covey.common.settings import parse_count
from covey.common.trust import opened_with, remember, trusting
from covey.learners.algorithm import Algorithm

if TYPE_CHECKING:
    from covey.actors.evaluation import Evaluation
    from covey.actors.opponents import Contestant
    from covey.cluster.checkpoints.retention import Retention
    from covey.cluster.observers.events import Result
    from covey.cluster.observers.hub import ObserverLike
    from covey.common.interrupts import Interrupter
    from covey.learners.trained import TrainedPolicy


AlgorithmLike = Algorithm | type[Algorithm] | str


def start(
    algorithm: AlgorithmLike | None = None,
    env: EnvLike | None = None,
    *,
    config: Location | None = None,
    resume: bool = False,
    from_step: int | None = None,
    observers: Sequence[ObserverLike] = (),
    metrics: Sequence[Metric] = (),
    interrupter: Interrupter | None = None,
    retention: Retention | None = None,
    trust: bool = False,
    **settings: Any,
) -> AbstractContextManager[Run]:
    """Open a run to drive yourself: `with covey.start(...) as run: for report in run: ...`.

    Args:
        algorithm: Such as `covey.PPO(gamma=0.98)` or "ppo".
        env: A Gymnasium id, a reference such as "file.py:Class", a class, or a function that makes an env.
        config: A TOML file of settings. Keywords win over it.
        resume: Continue the run in `dir` if there is one, from its newest checkpoint or from `from_step`.
        observers: `covey.extend.Observer`s, or functions of a `Report`.
        metrics: Your own `Metric`s.
        interrupter: A handle by which another thread can stop the run.
        retention: Chooses the checkpoints to keep, in place of `keep_last` and `keep_best`.
        trust: Run the code that a stored run or policy names, even if you have never named it yourself.
        settings: Any setting of the run or of the algorithm.
    """
    with trusting(trust):
        given = given_settings(algorithm, env, config, **settings)
    if from_step is not None and not resume:
        raise ConfigError("from_step has no effect without resume. Leave it out.")
    if not all(isinstance(metric, Metric) for metric in metrics):
        raise ConfigError("metrics must be a list of covey.Metric.")
    from_step = (
        None if from_step is None else parse_count(from_step, "The step to resume from is a checkpoint's")
    )
    return opened_with(trust, running(given, resume, from_step, observers, metrics, interrupter, retention))


def train(algorithm: AlgorithmLike | None = None, env: EnvLike | None = None, **settings: Any) -> Result:
    """Train to the end. It takes all that `start` takes."""
    with start(algorithm, env, **settings) as run:
        run._finish(is_watched=bool(settings.get("observers")))
    return run.result


def resume(dir: Location, **settings: Any) -> Result:
    """Continue a run. Settings, such as a larger `steps`, win over the saved ones."""
    if is_sweep(open_storage(dir)):
        raise ConfigError("That is a sweep. Continue it with covey.sweep(dir=..., resume=True).")
    open_run(dir)
    return train(dir=dir, resume=True, **settings)


def verify(
    dir: Location, *, from_step: int | None = None, trust: bool = False, **settings: Any
) -> Verification:
    """Play a run again up to its last checkpoint, and compare every round. The run is left as it is.

    Args:
        from_step: A checkpoint's step, or 0 for the start. By default the checkpoint before the last.
        trust: As for `start`.
        settings: As for `resume`: such as `inline`, or an `env` that the run has no reference to.
    """
    if from_step is not None:
        from_step = parse_count(from_step, "The step to verify from is a checkpoint's")
    given = given_settings(settings.pop("algorithm", None), settings.pop("env", None), **settings)
    with trusting(trust):
        return verify_run(open_run(dir), given, from_step)


def status(dir: Location) -> dict[str, Any]:
    """What `covey status --json` prints. For a folder, `runs` has each run's status and `dir`."""
    runs = require_runs(dir)
    if is_run(open_storage(dir)):
        return runs[0].status
    return {"runs": [{"dir": run.dir, **run.status} for run in runs]}


def load_policy(
    path: Location,
    checkpoint: str | int = "last",
    *,
    network: Any = None,
    algorithm: type[Algorithm] | str | None = None,
    seed: int = 0,
    memory: Any = None,
    trust: bool = False,
) -> TrainedPolicy:
    """The policy of a run, or of a `.safetensors` file. It needs no Ray.

    Args:
        checkpoint: "last", "best", or a checkpoint's step.
        network: Your own network, if the run has no import reference to it. Likewise `algorithm`, and
            `memory` for your own cell.
        seed: For the actions that it samples.
        trust: Run the code that it names, even if you have never named that yourself. This also covers its
            env, when the policy is evaluated or recorded.
    """
    own = {"network": network, "algorithm": algorithm, "memory": memory}
    given = {name: value for name, value in own.items() if value is not None}
    remember(given)
    with trusting(trust):
        file = open_policy(path, checkpoint, replaced=given)
    from covey.learners.trained import TrainedPolicy

    policy = TrainedPolicy(file, without_password(path), network, algorithm, seed, memory)
    policy._is_trusted = trust
    return policy


def as_trained(
    policy: TrainedPolicy | Location, trust: bool, checkpoint: str | int = "last", **code: Any
) -> TrainedPolicy:
    """`code` is what the user has given of `network`, `algorithm` and `memory`."""
    if isinstance(policy, str | os.PathLike):
        return load_policy(policy, checkpoint, trust=trust, **code)
    from covey.learners.trained import TrainedPolicy

    if not isinstance(policy, TrainedPolicy):
        raise ConfigError(
            f"Give a run, a policy file or a policy such as result.policy, not a {type(policy).__name__}."
        )
    if checkpoint != "last" or code:
        raise ConfigError(
            "checkpoint, network, algorithm and memory have no effect on a policy that is already loaded. "
            "Leave them out, or give the run's directory."
        )
    return policy


def evaluate(
    policy: TrainedPolicy | Location,
    env: EnvLike | None = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    metrics: Sequence[Metric] = (),
    video: Location | None = None,
    stochastic: bool | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    info_metrics: Sequence[str] | None = None,
    envs: int | None = None,
    render: bool = False,
    opponent: TrainedPolicy | Location | None = None,
    autoreset: str | None = None,
    env_secrets: Mapping[str, str] | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play episodes. What is left as None is as in the run's evaluations.

    Args:
        env: By default the one that the policy was trained on, with its `env_args` and `eval_env_args`.
        max_steps: The step at which an episode is cut short; by default only if it seems endless. The
            result's `capped` counts those, whose returns hold only what was earned up to the cut.
        video: A `.gif` or `.mp4` file to write the first episode to.
        stochastic: Sample the actions, in place of taking the best. DQN acts at random 5% of the time.
        wrappers: In place of the run's, which apply to any `env`.
        info_metrics: Entries of an episode's last info, whose means go into the result's `metrics`.
        envs: The most envs that are open at once.
        render: Show the episodes, one after another.
        opponent: In a PettingZoo env, who plays the other agents: "random", "self", or a policy, run or
            policy file. The result's `outcomes` then has the wins, draws and losses by seat.
        autoreset: As the run's setting, for another `env`.
        env_secrets: Env arguments, each with the name of the environment variable that holds it.
        trust: As for `load_policy`.
    """
    episodes, limit, seed = playing_counts(episodes, FIRST_LIMIT if max_steps is None else max_steps, seed)
    max_steps = None if max_steps is None else limit
    suffix = None if video is None else Path(video).suffix.lower()
    if video is not None and (suffix not in (".gif", ".mp4") or not Path(video).parent.is_dir()):
        raise ConfigError(f"video must be a .gif or .mp4 file in a folder that exists, not {video}.")
    if suffix == ".mp4":
        require_extra("An .mp4 video", "video", "av")
    trained = as_trained(policy, trust=trust)
    from covey.actors import rendering
    from covey.actors.evaluation import run_episodes

    module, described = trained._module, trained._file.description
    at_once = (
        described.eval_envs if envs is None else parse_count(envs, "envs is a whole number of at least 1", 1)
    )
    stochastic = described.eval_stochastic if stochastic is None else stochastic
    keys = _checked("info_metrics", described.info_metrics if info_metrics is None else info_metrics)
    metrics = [*metrics, *metrics_of_info(keys, metrics)]
    with trusting(trust or trained._is_trusted):
        recipe = recipe_for(
            trained, env, env_args, env_secrets, wrappers, True, autoreset, min(episodes, at_once)
        )
        recipe, rival = with_opponent(trained, recipe, opponent)
    with closing(recipe.source):
        with Globals(0).active():
            played, look = rendering.on_screen(recipe) if render else (recipe, None)
        with Globals(seed % 2**32).active(), rendering.drawing(f"Rendering {recipe.source.name}"):
            result = run_episodes(
                module,
                played,
                episodes,
                seed,
                max_steps,
                metrics=metrics,
                stochastic=stochastic,
                at_once=1 if render else at_once,
                look=look,
                opponent=rival,
            )
        if video is not None:
            limit = limit if result.capped else max_steps or LAST_LIMIT
            with Globals(seed % 2**32).active():
                film = rendering.render_video(str(suffix), module, recipe, seed, limit, stochastic, rival)
            Path(video).write_bytes(film)
    return result


def _checked(setting: str, value: Any) -> Any:
    return getattr(RunConfig(**{setting: value}), setting)


def playing_counts(episodes: Any, max_steps: Any, seed: Any) -> tuple[int, int, int]:
    return (
        parse_count(episodes, "episodes is a whole number of at least 1", 1),
        parse_count(max_steps, "max_steps is a whole number of at least 1", 1),
        parse_count(seed, "seed is a whole number of at least 0"),
    )


def recipe_for(
    trained: TrainedPolicy,
    env: EnvLike | None,
    env_args: Mapping[str, Any] | None,
    env_secrets: Mapping[str, str] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    evaluation: bool = False,
    autoreset: str | None = None,
    count: int = 1,
) -> EnvRecipe:
    """An env that the policy fits. Only the one that it was trained on inherits its `env_args`.

    `count` is the size of a simulator that exists only once.
    """
    own, described = trained._module.spaces, trained._file.description
    is_same = env is None or references.is_named_by(env, described.env)
    inherited = described.env_args | (described.eval_env_args if evaluation else {}) if is_same else {}
    stored = described.model_dump(include={"env", "env_entry_point", "wrappers"}) | {"env_args": inherited}
    named = {} if wrappers is None else {"wrappers": wrappers}
    given = given_settings(None, env, env_args=dict(env_args or {}), env_secrets=env_secrets, **named)
    chosen = over_stored(given, stored, "this policy's env")
    chosen |= {"action_mask_from": described.action_mask_from}
    chosen |= {"autoreset": autoreset or (described.autoreset if is_same else None)}
    chosen |= {"single_instance": described.single_instance if is_same else described.single_instance or None}
    source = source_of(chosen.pop("env"), RunConfig(**chosen))
    source = replace(source, evaluation=evaluation, first_env_index=described.spare_env_index)
    seating = Seating(described.train_agents, agent_id=described.agent_id)
    found = probe(source, count, action_mask=described.action_mask, frame_stack=1, seating=seating)
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=3)
    spaces = found.spaces
    if own.is_seen_in(spaces):  # An env to play in may lack what only the critic saw.
        own = replace(
            own, observation_space=spaces.observation_space, encoding=replace(own.encoding, critic_only=())
        )
    own.require_same(spaces, ("observation_space", "action_space"))
    spaces = Spaces(own.observation_space, own.action_space, spaces.masked, own.frame_stack, own.encoding)
    return EnvRecipe(found.source, spaces, use_mask=described.action_mask, roster=found.roster)


def with_opponent(
    trained: TrainedPolicy, recipe: EnvRecipe, opponent: TrainedPolicy | Location | None
) -> tuple[EnvRecipe, Contestant | None]:
    """With the seats of `opponent`, or else of the one that the run's evaluations had, and who takes them."""
    from covey.actors.opponents import Contestant
    from covey.learners.trained import TrainedPolicy, opponent_for

    if recipe.roster is None and opponent is not None:
        raise ConfigError(f"opponent is for PettingZoo envs, and {recipe.source.name} has one agent.")
    opponent = trained._file.description.eval_opponent if opponent is None else opponent
    if recipe.roster is None or opponent is None:
        return recipe, None
    recipe = replace(recipe, roster=(roster := against_opponent(recipe.roster)))
    if isinstance(opponent, TrainedPolicy):
        require_able(opponent._file, roster)
        return recipe, Contestant(opponent._module, opponent._file.description.agent_id)
    choice = _checked("opponent", opponent)
    return recipe, opponent_for(trained._module, recipe, choice, find_opponent(choice, roster))
