"""Training and using policies from Python."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.actors.envs.adapters.wrappers import WrapperLike
from covey.actors.envs.agents.roster import RANDOM
from covey.actors.envs.source import EnvLike
from covey.actors.episode_limits import FIRST_LIMIT, LAST_LIMIT
from covey.actors.scripted import Scripted, is_code
from covey.cluster.planning.envs.opponents import file_of
from covey.cluster.planning.merging import given_settings
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.run import Run, running
from covey.cluster.rundir.reading import is_run, open_policy, open_run
from covey.cluster.rundir.storage import open_storage
from covey.cluster.studies.folder import is_sweep
from covey.cluster.studies.runs import require_runs
from covey.cluster.verification import Verification, verify_run
from covey.common.errors import ConfigError, require_extra
from covey.common.locations import Location, without_password
from covey.common.metrics import Metric, metrics_of_info
from covey.common.seeding import Globals
from covey.common.settings import parse_count
from covey.common.trust import opened_with, remember, trusting
from covey.learners.algorithm import Algorithm
from covey.seats import Entrant, recipe_for, with_opponent

if TYPE_CHECKING:
    from covey.actors.evaluation import Evaluation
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
    checkpoint: str | int = "final",
    *,
    policy_name: str | None = None,
    network: Any = None,
    algorithm: type[Algorithm] | str | None = None,
    seed: int = 0,
    memory: Any = None,
    trust: bool = False,
) -> TrainedPolicy:
    """The policy of a run, or of a `.safetensors` file. It needs no Ray.

    Args:
        checkpoint: "final" for the policy that the run hands over, "last", "best", or a checkpoint's step.
        policy_name: Picks one, if the run trained several. Without it, they are in the result's `policies`.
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

    own_file = file if policy_name is None else file.member(policy_name)
    policy = TrainedPolicy(own_file, without_password(path), network, algorithm, seed, memory)
    policy._is_trusted, policy._rest = trust, None if policy_name is None else file
    return policy


def as_trained(
    policy: TrainedPolicy | Location,
    trust: bool,
    checkpoint: str | int = "final",
    policy_name: str | None = None,
    **code: Any,
) -> TrainedPolicy:
    """`code` is what the user has given of `network`, `algorithm` and `memory`."""
    if isinstance(policy, str | os.PathLike):
        return load_policy(policy, checkpoint, policy_name=policy_name, trust=trust, **code)
    from covey.learners.trained import TrainedPolicy

    if not isinstance(policy, TrainedPolicy):
        raise ConfigError(
            f"Give a run, a policy file or a policy such as result.policy, not a {type(policy).__name__}."
        )
    if checkpoint not in ("final", "last") or code:
        raise ConfigError(
            "checkpoint, network, algorithm and memory have no effect on a policy that is already loaded. "
            "Leave them out, or give the run's directory."
        )
    if policy_name is None:
        return policy
    policy._file.member(policy_name)  # Refuses a name that it lacks.
    return policy.policies[policy_name]


def names_own_policy(text: str) -> bool:
    return (text == RANDOM or is_code(text)) and not os.path.exists(text)


def as_playable(policy: Any, trust: bool, policy_name: str | None = None) -> TrainedPolicy | Scripted:
    if policy_name is not None:
        return as_trained(policy, trust, policy_name=policy_name)
    if isinstance(policy, Scripted):
        return policy
    if names_own_policy(policy) if isinstance(policy, str) else is_code(policy) and not file_of(policy):
        return Scripted(None if policy == RANDOM else policy)
    return as_trained(policy, trust)


def evaluate(
    policy: Any,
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
    opponent: Any = None,
    policy_name: str | None = None,
    agents: Sequence[str] | None = None,
    autoreset: str | None = None,
    env_secrets: Mapping[str, str] | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play episodes. What is left as None is as in the run's evaluations.

    Args:
        policy: A run, a policy file or a trained policy. Or your own: a function of an observation, an
            object with `act`, a reference such as "file.py:name", or "random".
        env: By default the one that the policy was trained on, with its `env_args` and `eval_env_args`.
        max_steps: The step at which an episode is cut short; by default only if it seems endless. The
            result's `capped` counts those, whose returns hold only what was earned up to the cut.
        video: A `.gif` or `.mp4` file to write the first episode to.
        stochastic: Sample the actions, in place of taking the best. DQN acts at random 5% of the time.
        wrappers: In place of the run's, which apply to any `env`.
        info_metrics: Entries of an episode's last info, whose means go into the result's `metrics`.
        envs: The most envs that are open at once.
        render: Show the episodes, one after another.
        opponent: In a PettingZoo env, who plays the other agents: "self", what `policy` takes, a list from
            which each game draws one, or either by agent. `outcomes` then has the results by seat.
        policy_name: Picks one of a run's several policies. By default the others then take their own seats.
        agents: Those that your own policy plays, by name or prefix, as with `train_agents`.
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
    entrant = (
        policy if isinstance(policy, Entrant) else Entrant.of(as_playable(policy, trust, policy_name), agents)
    )
    if stochastic is not None and isinstance(entrant.policy, Scripted):
        raise ConfigError("stochastic has no effect on your own policy. Leave it out.")
    from covey.actors import rendering
    from covey.actors.evaluation import run_episodes

    module, described = entrant.policy, entrant.described
    at_once = (
        described.eval_envs if envs is None else parse_count(envs, "envs is a whole number of at least 1", 1)
    )
    stochastic = described.eval_stochastic if stochastic is None else stochastic
    keys = _checked("info_metrics", described.info_metrics if info_metrics is None else info_metrics)
    metrics = [*metrics, *metrics_of_info(keys, metrics)]
    with trusting(trust or entrant.is_trusted):
        recipe = recipe_for(
            entrant, env, env_args, env_secrets, wrappers, True, autoreset, min(episodes, at_once)
        )
        recipe, rival = with_opponent(entrant, recipe, opponent)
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
