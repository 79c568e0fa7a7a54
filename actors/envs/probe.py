"""Make an env once, in the driver, to learn its spaces before anything starts."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FrameStackObservation

from covey.actors.envs.adapters.foreign import FOR_SEVERAL_AGENTS
from covey.actors.envs.adapters.masks import MaskInInfo, find_mask_origin
from covey.actors.envs.adapters.simulators import critic_groups
from covey.actors.envs.adapters.wrappers import wrapper_warnings
from covey.actors.envs.agents.others import Masks
from covey.actors.envs.agents.probing import spaces_of_game
from covey.actors.envs.agents.roster import Roster, Seating
from covey.actors.envs.agents.zoo import is_game
from covey.actors.envs.arrays import ArrayKind, is_tensor
from covey.actors.envs.backends.autoreset import TRIAL_ENVS, declared_mode, find_mode, mode_of
from covey.actors.envs.backends.seeded import close_quietly
from covey.actors.envs.backends.vector import start_seed
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.envs.entropy import Entropy
from covey.actors.envs.goals import Goals, require_intact
from covey.actors.envs.source import AnyEnv, EnvSource
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.common.errors import ConfigError
from covey.common.seeding import Globals, derive_seed

STACK_TRIAL_STEPS = 8


@dataclass(frozen=True)
class Probe:
    source: EnvSource
    """With what was found of where the mask is, and of the autoreset mode."""
    spaces: Spaces
    vector_size: int | None
    """How many envs the source makes at once, if it makes vector envs."""
    warnings: tuple[str, ...] = ()
    """Why no new run should train on this env."""
    roster: Roster | None = None
    arrays: ArrayKind = field(default_factory=ArrayKind)
    can_step_on_device: bool = False
    critic_groups: tuple[str, ...] = ()
    """The observation's keys that the env's library keeps from the actor."""


def probe(
    source: EnvSource,
    count: int = 1,
    action_mask: bool = True,
    frame_stack: int | None = None,
    seating: Seating | None = None,
    finds_mask: bool = False,
    finds_autoreset: bool = True,
    seed: int = 0,
    needs_goals: bool = False,
) -> Probe:
    """With `finds_mask`, a mask that is not in info is looked for elsewhere. Stored runs say where it is.

    An env that exists only once stays open, and has been made and reset as a run of this `seed` would.
    """
    with source.explaining_arguments():
        source.parameters  # noqa: B018  It imports the env's code, and so torch, in time to be seeded.
    with Globals(derive_seed(seed, "probe")).active(), Entropy(seed, 0):
        with source.explaining_arguments():
            env = source.make(count, seed=derive_seed(seed, "factory", 0))
        try:
            if is_game(env):
                if needs_goals:
                    raise ConfigError(
                        f"her needs a goal env, and {source.name} is PettingZoo's. Leave it out."
                    )
                return _probe_game(env, source, action_mask, frame_stack or 1, seating or Seating())
            spaces, observation, info = _spaces_of(env, source, action_mask, frame_stack, start_seed(seed))
            origin = source.mask_from
            if finds_mask and action_mask and not spaces.masked and spaces.actions.choices:
                origin = find_mask_origin(env, info, spaces.choices)
            found, is_undeclared = Probe(source, spaces, None, wrapper_warnings(env)), False
            if isinstance(env, VectorEnv):
                found, is_undeclared = _with_vector(found, env, observation, info), declared_mode(env) is None
                if not is_undeclared:
                    mode_of(env, source.autoreset)  # Refuses a contradiction.
            if needs_goals:
                Goals(env, source.name, spaces, found.arrays)
                require_intact(env, source.name, spaces, may_step=not (source.instance or spaces.masked))
        finally:
            close_quietly(env)
    if origin != source.mask_from:
        source = replace(source, mask_from=origin)
        return probe(source, count, action_mask, frame_stack, finds_autoreset=finds_autoreset, seed=seed)
    if is_undeclared and finds_autoreset and source.autoreset is None:
        with Globals(0).active():
            return replace(found, source=replace(source, autoreset=_tried_mode(source, spaces)))
    return found


def _with_vector(found: Probe, env: VectorEnv[Any, Any, Any], observation: Any, info: Any) -> Probe:
    arrays, spaces = ArrayKind.found_in(observation), found.spaces
    # Resetting by hand takes a read-back in each step, and other forms of a mask are read row by row.
    has_plain_mask = not spaces.masked or (
        is_tensor(info[MASK]) and info[MASK].shape == (env.num_envs, spaces.choices.size)
    )
    can = arrays.library == "torch" and has_plain_mask and declared_mode(env) is not AutoresetMode.DISABLED
    return replace(
        found,
        vector_size=env.num_envs,
        arrays=arrays,
        can_step_on_device=can,
        critic_groups=critic_groups(env),
    )


def _probe_game(env: Any, source: EnvSource, action_mask: bool, frame_stack: int, seating: Seating) -> Probe:
    _reset(env, source, 0)  # Some have their spaces only then.
    roster = Roster.of(env, source.name, seating)
    masks = Masks(roster, source.mask_from, action_mask)
    return Probe(source, spaces_of_game(env, source.name, roster, masks, frame_stack), None, (), roster)


def _spaces_of(
    env: AnyEnv, source: EnvSource, action_mask: bool, frame_stack: int | None, seed: int
) -> tuple[Spaces, Any, Any]:
    """With the observation and the info of a reset."""
    observation_space, action_space = (_space(env, source, name) for name in ("observation", "action"))
    _require_usable(env, observation_space, action_space)
    reset = _reset(env, source, seed)
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], dict)):
        raise ConfigError(f"{source.name}.reset() must return (observation, info), with info a dict.")
    is_masked = action_mask and reset[1].get(MASK) is not None
    return Spaces(observation_space, action_space, is_masked, frame_stack or _declared_stack(env)), *reset


def _reset(env: Any, source: EnvSource, seed: int) -> Any:
    try:
        return env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise ConfigError(
            f"{source.name} needs Gymnasium's signature, reset(self, *, seed=None, options=None)."
        ) from None


def _tried_mode(source: EnvSource, spaces: Spaces) -> str:
    """On a copy of its own, whose size does not depend on the run's."""
    if source.instance:
        raise ConfigError(
            f"{source.name} declares no autoreset mode, and there is no copy of it to try. Give --autoreset "
            "same-step if the step that ends an episode already shows the next one, and else next-step."
        )
    env: Any = source.make(TRIAL_ENVS)
    try:
        return find_mode(env, spaces, source.name)
    finally:
        close_quietly(env)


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
    if isinstance(space, list | tuple | dict):
        raise ConfigError(
            f"The {attribute} of {source.name} is a {type(space).__name__} of spaces, and not one space. "
            f"{FOR_SEVERAL_AGENTS}. If they are for one, join them in a Tuple or Dict space."
        )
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


def require_stacked(recipe: EnvRecipe) -> None:
    """Raise unless a few random steps each shift the observation by one frame, as `frame_stack` declares."""
    spaces, generator = recipe.spaces, np.random.default_rng(0)
    with Globals(0).active(), closing(EnvBatch(recipe, 1, 0, "the check of frame_stack")) as envs:
        envs.reset()
        for _ in range(STACK_TRIAL_STEPS):
            before = envs.inputs
            step = envs.step(envs.random_actions(generator))
            rows = step.valid & ~(step.terminated | step.truncated)
            for name in spaces.parts:
                if not np.array_equal(before[name][rows, 1:], step.inputs[name][rows, :-1]):
                    raise ConfigError(
                        f"frame_stack={spaces.frame_stack} declares that {name} is a stack of frames, "
                        "but a step did not shift it by one. To stack frames, wrap the env in "
                        "gymnasium.wrappers.FrameStackObservation, and leave frame_stack out."
                    )
