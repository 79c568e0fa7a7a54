"""Make an env once, in the driver, to learn its spaces before anything starts."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FrameStackObservation

from covey.actors.diagnosis import wrapper_warnings
from covey.actors.envs.plain import close_quietly
from covey.actors.envs.source import AnyEnv, EnvSource
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.common.errors import ConfigError
from covey.common.seeding import Globals


@dataclass(frozen=True)
class Probe:
    spaces: Spaces
    vector_size: int | None
    """How many envs the source makes at once, if it makes vector envs."""
    warnings: tuple[str, ...] = ()


def probe(
    source: EnvSource, count: int = 1, action_mask: bool = True, frame_stack: int | None = None
) -> Probe:
    with Globals(0).active():
        with source.explaining_arguments():
            env = source.make(count)
        if not isinstance(env, gym.Env | VectorEnv):
            raise ConfigError(
                f"{source.name} gave a {type(env).__name__}, not a gymnasium.Env or a Gymnasium vector env. "
                "An env of the old `gym` package has to be ported or wrapped first."
            )
        try:
            observation_space, action_space = (
                _space(env, source, name) for name in ("observation", "action")
            )
            stack = frame_stack or _declared_stack(env)
            Spaces(observation_space, action_space)  # Refuses a space before the env has to give a value.
            reset = env.reset(seed=0)
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            raise ConfigError(
                f"{source.name} needs Gymnasium's signature, reset(self, *, seed=None, options=None)."
            ) from None
        finally:
            close_quietly(env)
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], dict)):
        raise ConfigError(f"{source.name}.reset() must return (observation, info), with info a dict.")
    spaces = Spaces(observation_space, action_space, action_mask and reset[1].get(MASK) is not None, stack)
    return Probe(spaces, env.num_envs if isinstance(env, VectorEnv) else None, wrapper_warnings(env))


def _space(env: AnyEnv, source: EnvSource, name: str) -> gym.Space[Any]:
    attribute = f"single_{name}_space" if isinstance(env, VectorEnv) else f"{name}_space"
    space = getattr(env, attribute, None)
    if not isinstance(space, gym.Space):
        raise ConfigError(f"{source.name} has no {attribute}. Set it to a Gymnasium space in __init__.")
    return space


def _declared_stack(env: Any) -> int:
    """The depth of a FrameStackObservation whose observations no outer wrapper can have changed."""
    if type(env) is SyncVectorEnv:
        env = env.envs[0]
    transparent = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.RecordEpisodeStatistics)
    while isinstance(env, transparent):
        env = env.env
    return env.stack_size if isinstance(env, FrameStackObservation) else 1
