"""Make an env once, in the driver, to learn its spaces before anything starts."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FrameStackObservation

from covey.actors.diagnosis import wrapper_warnings
from covey.actors.envs.adapters.masks import MaskInInfo, mask_origins
from covey.actors.envs.agents.others import Masks
from covey.actors.envs.agents.probing import spaces_of_game
from covey.actors.envs.agents.roster import Roster, Seating
from covey.actors.envs.agents.zoo import is_game
from covey.actors.envs.episodes import close_quietly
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
    roster: Roster | None = None


def probe(
    source: EnvSource,
    count: int = 1,
    action_mask: bool = True,
    frame_stack: int | None = None,
    seating: Seating | None = None,
) -> Probe:
    with Globals(0).active():
        with source.explaining_arguments():
            env = source.make(count)
        try:
            if is_game(env):
                env.reset(seed=0)  # Some have their spaces only then.
                roster = Roster.of(env, source.name, seating or Seating())
                masks = Masks(roster, source.mask_from, action_mask)
                return Probe(
                    spaces_of_game(env, source.name, roster, masks, frame_stack or 1), None, (), roster
                )
            observation_space, action_space = (
                _space(env, source, name) for name in ("observation", "action")
            )
            stack = frame_stack or _declared_stack(env)
            _require_usable(env, observation_space, action_space)
            other_masks = mask_origins(env)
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
    warnings = wrapper_warnings(env)
    if action_mask and not spaces.masked and other_masks:
        warnings += (
            "The env seems to have an action mask, which is not applied. To apply it, give "
            f"--action-mask-from {other_masks[0]}. --no-action-mask ends this warning.",
        )
    return Probe(spaces, env.num_envs if isinstance(env, VectorEnv) else None, warnings)


def _require_usable(env: AnyEnv, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
    """Refuses a space before the env has to give a value."""
    try:
        Spaces(observation_space, action_space)
    except ConfigError as refusal:
        is_minigrid = any(base.__name__ == "MiniGridEnv" for base in type(env.unwrapped).__mro__)
        if is_minigrid and str(refusal).startswith("observation.mission"):
            raise ConfigError(
                "observation.mission is text, which covey cannot feed to a network. Add --wrapper "
                "minigrid.wrappers:ImgObsWrapper to keep only the view, or minigrid.wrappers:FlatObsWrapper "
                "if the task depends on the mission."
            ) from None
        raise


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
    while isinstance(env, (*transparent, MaskInInfo)):
        env = env.env
    return env.stack_size if isinstance(env, FrameStackObservation) else 1
