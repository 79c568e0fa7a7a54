"""What a user should know about an env's observations and rewards before training on it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.envs.check import random_actions
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import Part
from covey.common.errors import ConfigError
from covey.common.seeding import Globals

STACK_TRIAL_STEPS = 8


def _layers(env: Any) -> Iterator[Any]:
    """The env and all that it wraps."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from _layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from _layers(env.envs[0])


def wrapper_warnings(env: Any) -> tuple[str, ...]:
    """For wrappers whose running statistics stay in the env, where no saved policy has them."""
    harms = {
        "NormalizeObservation": (
            "Its statistics are not saved with the policy, which will play badly in a fresh env",
            "--normalize-observations",
        ),
        "NormalizeReward": ("Returns and evaluations will not be the env's own", "--normalize-rewards"),
    }
    return tuple(
        f"The env is wrapped in {name}. {harm}. Remove it: covey's own {switch} does the same."
        for name, (harm, switch) in harms.items()
        if any(
            isinstance(layer, getattr(wrappers, name) | getattr(wrappers.vector, name))
            for layer in _layers(env)
        )
    )


def network_inputs(spaces: Spaces) -> list[str]:
    """A line for each observation part, on what a network is given."""
    raw = spaces.encoded(replace(spaces.encoding, raw=True))
    lines = []
    for name, part in spaces.parts.items():
        line = f"{name}: float32 {part.encoded_shape}, {_treatment(part)}"
        if part.dtype.kind != "f":
            line += f"; with --raw-observations, int64 {raw.parts[name].encoded_shape}"
        lines.append(line)
    return lines


def _treatment(part: Part) -> str:
    if part.sizes is not None:
        return "one-hot"
    plain = "as it is" if part.scale == 1 else f"divided by {1 / part.scale:g}"
    return f"standardized (for your own network, {plain})" if part.continuous else plain


def require_stacked(recipe: EnvRecipe) -> None:
    """Raise unless a few random steps each shift the observation by one frame, as `frame_stack` declares."""
    spaces, generator = recipe.spaces, np.random.default_rng(0)
    with Globals(0).active(), closing(EnvBatch(recipe, 1, 0, "the check of frame_stack")) as envs:
        envs.start()
        for _ in range(STACK_TRIAL_STEPS):
            before = envs.inputs
            step = envs.step(random_actions(spaces, before, envs.count, generator))
            rows = step.valid & ~(step.terminated | step.truncated)
            for name in spaces.parts:
                if not np.array_equal(before[name][rows, 1:], step.inputs[name][rows, :-1]):
                    raise ConfigError(
                        f"frame_stack={spaces.frame_stack} declares that {name} is a stack of frames, "
                        "but a step did not shift it by one. To stack frames, wrap the env in "
                        "gymnasium.wrappers.FrameStackObservation, and leave frame_stack out."
                    )
