"""What a user should know about an env's observations and rewards before training on it."""

import itertools
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from covey.actors.envs.adapters.wrappers import layers_of
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import Part
from covey.common.errors import ConfigError
from covey.common.seeding import Globals

STACK_TRIAL_STEPS = 8


_STATISTICS = {
    "obs_rms": (
        "observations by running statistics, which a saved policy lacks, so it would play badly elsewhere",
        "--normalize-observations",
    ),
    "return_rms": (
        "rewards by running statistics, so returns and evaluations would not be the env's own",
        "--normalize-rewards",
    ),
}
"""By the attribute that holds them, in Gymnasium's wrappers and in the many copies of those."""


def wrapper_warnings(env: Any) -> tuple[str, ...]:
    """For wrappers whose running statistics stay in the env. Those that are frozen do no harm."""
    found: dict[str, str] = {}
    for layer, attribute in itertools.product(layers_of(env), _STATISTICS):
        if isinstance(layer, AsyncVectorEnv):
            if any(layer.call("has_wrapper_attr", attribute)):
                found.setdefault(attribute, "A wrapper in the AsyncVectorEnv")
        elif attribute in vars(layer) and getattr(layer, "update_running_mean", True):
            found.setdefault(attribute, type(layer).__name__)
    return tuple(
        "{} scales the {}. Remove it: covey's own {} does the same.".format(name, *_STATISTICS[attribute])
        for attribute, name in found.items()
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
