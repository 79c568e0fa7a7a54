"""A goal env's own `compute_reward` and `compute_terminated`, as functions of batches of goals."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from covey.actors.envs.adapters.wrappers import layers_of
from covey.actors.envs.arrays import ArrayKind, on_host
from covey.actors.envs.calls import attribute_of
from covey.actors.rollout import ACHIEVED, GOALS
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.state import Array

TRIAL_ROWS = 11


class Goals:
    """Refuses an env that is no goal env. `kind` is that of the arrays that it takes."""

    def __init__(self, env: Any, name: str, spaces: Spaces, kind: ArrayKind) -> None:
        self._name, self._kind = name, kind
        refusal = f"her needs a goal env, and {name} is none: "
        if missing := [goal for goal in GOALS if goal not in spaces.parts]:
            raise ConfigError(
                f"{refusal}its observation has no array under {missing[0].partition('.')[2]}. Give a Dict "
                "with achieved_goal and desired_goal, or leave her out."
            )
        if (shapes := [spaces.parts[goal].shape for goal in GOALS])[0] != shapes[1]:
            raise ConfigError(f"{refusal}its two goals have the shapes {shapes[0]} and {shapes[1]}.")
        if not callable(reward := attribute_of(env, "compute_reward")):
            raise ConfigError(
                f"{refusal}it has no compute_reward(achieved_goal, desired_goal, info). Add that, or leave "
                "her out."
            )
        self._trial = _trial_goals(spaces)
        self.reward = self._for_batches(reward, "compute_reward")
        self.terminated: Callable[[Array, Array], Array] = lambda achieved, _: np.zeros(len(achieved))
        if callable(terminated := attribute_of(env, "compute_terminated")):
            with suppress(NotImplementedError):  # That of an abstract base.
                self.terminated = self._for_batches(terminated, "compute_terminated")

    def _for_batches(self, function: Callable[..., Any], name: str) -> Callable[[Array, Array], Array]:
        """Many take one pair only, or give one answer for a whole batch. Those are called row by row."""

        def at_once(achieved: Array, desired: Array) -> Array:
            return np.asarray(on_host(function(*self._kind.of((achieved, desired)), {})), np.float64)

        def by_rows(achieved: Array, desired: Array) -> Array:
            return np.fromiter(map(at_once, achieved, desired), np.float64, len(achieved))

        results, errors = {}, []
        for way in (at_once, by_rows):
            try:
                if (result := way(*self._trial)).shape == (TRIAL_ROWS,):
                    results[way] = result
            except NotImplementedError:
                if name == "compute_terminated":
                    raise
            except Exception as error:
                errors.append(error)
        if not results:
            raised = f", but it raised {errors[-1]!r}" if errors else ""
            raise ConfigError(
                f"her calls {self._name}.{name}(achieved_goal, desired_goal, info) with an empty info, and "
                f"needs a number for each pair of goals{raised}. What does not depend on the goals may be "
                "left out of it, and is kept from the step."
            )
        is_alike = np.allclose(results.get(at_once, np.nan), results.get(by_rows, np.nan), atol=1e-6)
        chosen = at_once if is_alike or by_rows not in results else by_rows
        if not np.array_equal(chosen(*self._trial), results[chosen], equal_nan=True):
            raise ConfigError(
                f"{self._name}.{name} gives other results for the same goals. For her, add noise in step()."
            )
        return chosen


def require_intact(env: Any, name: str, spaces: Spaces, may_step: bool) -> None:
    """Refuses wrappers that change rewards or goals where `compute_reward` cannot know of it."""
    layers = list(layers_of(env))
    owner = next((layer for layer in layers if hasattr(layer, "compute_reward")), env)
    outside = layers[: layers.index(owner)]
    changed = any(isinstance(layer, gym.RewardWrapper | gym.vector.VectorRewardWrapper) for layer in outside)
    if outside and may_step and isinstance(env, gym.Env) and not changed:
        inner, step = list[Any](), owner.step

        def noting(action: Any) -> Any:
            inner.append(copy.deepcopy(outcome := step(action)))
            return outcome

        owner.step = noting
        action = spaces.actions.random(None, 1, np.random.default_rng(0))
        observation, reward, *_ = env.step(spaces.actions.unpack(spaces.actions.pack(action))[0])
        goals = (
            (spaces.parts[goal].within(observation), spaces.parts[goal].within(inner[-1][0]))
            for goal in GOALS
        )
        changed = reward != inner[-1][1] or not all(
            np.allclose(outer[-1] if spaces.frame_stack > 1 else outer, own) for outer, own in goals
        )
    if changed:
        raise ConfigError(
            f"A wrapper changes the rewards or the goals of {name}, and its compute_reward would not match "
            "them. For her, give that wrapper a compute_reward of its own, or leave it out."
        )


def _trial_goals(spaces: Spaces) -> tuple[Array, Array]:
    """Random ones, of which every third is reached."""
    part = spaces.parts[ACHIEVED]
    space = copy.deepcopy(part.within(spaces.observation_space))
    space.seed(0)
    goals = np.array([space.sample() for _ in range(2 * TRIAL_ROWS)], part.dtype)
    achieved, desired = np.split(goals[:, -1] if spaces.frame_stack > 1 else goals, 2)
    desired[::3] = achieved[::3]
    return achieved, desired
