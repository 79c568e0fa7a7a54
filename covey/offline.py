"""Recording episodes, and learning from recorded ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from covey.actors.envs.adapters.wrappers import WrapperLike
from covey.actors.envs.arguments import store_arguments
from covey.actors.envs.registry import entry_point_of
from covey.actors.envs.source import EnvLike
from covey.actors.scripted import Scripted
from covey.api import AlgorithmLike, as_playable, playing_counts
from covey.cluster.observers.hub import ObserverLike, as_observer
from covey.cluster.planning.fitting import plan_fit
from covey.cluster.planning.merging import given_settings
from covey.cluster.rundir.storage import open_storage
from covey.common.errors import ConfigError
from covey.common.locations import Location, split_query
from covey.common.seeding import Globals
from covey.common.settings import Settings
from covey.common.trust import trusting
from covey.learners.algorithm import Fraction
from covey.learners.data.reading import Data
from covey.learners.data.schema import FORMAT, Recording
from covey.learners.data.writing import write_transitions
from covey.seats import Entrant, recipe_for, with_opponent

if TYPE_CHECKING:
    from gymnasium import Space

    from covey.actors.evaluation import Evaluation
    from covey.cluster.observers.events import Result
    from covey.common.interrupts import Interrupter


class _Exploration(Settings):
    epsilon: Fraction = 0.1


def record(
    policy: Any,
    path: Location,
    env: EnvLike | None = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    epsilon: float | None = None,
    greedy: bool = False,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int = 30_000,
    wrappers: Sequence[WrapperLike] | None = None,
    opponent: Any = None,
    policy_name: str | None = None,
    agents: Sequence[str] | None = None,
    autoreset: str | None = None,
    env_secrets: Mapping[str, str] | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play episodes into a new Parquet file, each cut short after `max_steps`. Gives their returns.

    Args:
        policy: As for `evaluate`, and so are `policy_name` and `agents`.
        path: A path or a pyarrow filesystem URI, ending in `.parquet`.
        env: By default the one that the policy was trained on, with its `env_args`.
        epsilon: For DQN, the chance of a random action; 0.1 by default. PPO and SAC sample their actions.
        greedy: Always take the best action.
        wrappers: In place of the run's.
        opponent: As for `evaluate`. Each learning agent's part in a game is an episode of the file.
        autoreset: As for `evaluate`.
        env_secrets: As for `evaluate`, and so is `trust`.
    """
    episodes, max_steps, seed = playing_counts(episodes, max_steps, seed)
    chance = (_Exploration() if epsilon is None else _Exploration(epsilon=epsilon)).epsilon
    if not split_query(path)[0].lower().endswith(".parquet"):
        raise ConfigError("A recording's name must end in .parquet.")
    playable = as_playable(policy, trust, policy_name)
    if not isinstance(playable, Scripted):
        playable._require_one("A recording")
    entrant = Entrant.of(playable, agents)
    if isinstance(entrant.policy, Scripted) and (greedy or epsilon is not None):
        raise ConfigError("epsilon and greedy have no effect on your own policy. Leave them out.")
    from covey.actors.policies.actor_critic import ActorCritic
    from covey.learners.data.recording import Recorder

    if epsilon is not None and (greedy or isinstance(entrant.policy, ActorCritic)):
        reason = "with greedy" if greedy else "with PPO, which samples from its own distribution"
        raise ConfigError(f"epsilon has no effect {reason}. Leave it out.")
    with trusting(trust or entrant.is_trusted):
        recipe = recipe_for(entrant, env, env_args, env_secrets, wrappers, autoreset=autoreset)
        recipe, rival = with_opponent(entrant, recipe, opponent)
    source, spaces = recipe.source, recipe.spaces
    recording = Recording(
        format=FORMAT,
        spaces=spaces.to_json(),
        env=source.reference,
        env_args=store_arguments(source.args),
        is_atari=source.is_atari,
        wrappers=[wrapper.reference for wrapper in source.wrappers],
        env_entry_point=entry_point_of(source.reference),
        action_mask_from=source.mask_from,
        agents=list(recipe.roster.names) if recipe.roster else [],
        **entrant.described.model_dump(include={"train_agents", "agent_id"}),
    )
    recorder = Recorder(entrant.policy, recipe, seed, None if greedy else chance, rival)
    with (
        closing(source),
        Globals(seed % 2**32).active(),
        closing(recorder.batches(episodes, max_steps)) as batches,
    ):
        write_transitions(path, batches, spaces, recording)
    return recorder.played


def fit(
    algorithm: AlgorithmLike | None = None,
    data: Data | None = None,
    env: EnvLike | None = None,
    *,
    observation_space: Space[Any] | None = None,
    action_space: Space[Any] | None = None,
    config: Location | None = None,
    observers: Sequence[ObserverLike] = (),
    interrupter: Interrupter | None = None,
    trust: bool = False,
    **settings: Any,
) -> Result:
    """Learn from recorded experience, in this process. The result is a run, like that of `train`.

    Args:
        algorithm: Such as `covey.PPO(gamma=0.98)` or "dqn". None if `config` names it.
        data: A Parquet file, a folder of them, "minari:ID", a list of such, or a list of trajectories.
            None if `config` names it.
        env: Only asked for its spaces. Give it, or the two spaces, unless `record` or Minari wrote the data.
        config: A TOML file of settings. Keywords win over it.
        observers: They get a `Report` for each epoch, whose `steps` is the epoch's number.
        interrupter: A handle by which another thread can stop the fit.
        trust: Run the code that a dataset or a stored config names, even if you have never named it yourself.
        settings: Any setting of the algorithm or the fit, and those of a run that can apply.
    """
    spaces = {"observation_space": observation_space, "action_space": action_space}
    settings |= {name: space for name, space in spaces.items() if space is not None}
    with trusting(trust):
        given = given_settings(algorithm, env, config, **settings)
    watchers = [as_observer(observer) for observer in observers]
    from covey.cluster.fit import run_fit
    from covey.cluster.rundir.claim import require_empty

    if isinstance(given.get("dir"), str) and given["dir"]:  # Before the data is read, which may take long.
        require_empty(open_storage(given["dir"]))
    with trusting(trust):
        plan = plan_fit(given, data)
    return run_fit(plan, watchers, interrupter)
