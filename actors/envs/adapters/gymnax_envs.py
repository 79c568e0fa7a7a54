"""An env of gymnax, which is a few pure JAX functions, as a Gymnasium vector env that saves itself."""

import dataclasses
import functools
import importlib
import inspect
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from covey.common.errors import ConfigError, require_extra, suggest


def import_gymnax() -> Any:
    require_extra("An env of gymnax", "gymnax", "gymnax")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or one worker takes the whole GPU.
    return importlib.import_module("gymnax")


@dataclass(frozen=True)
class GymnaxMaker:
    """Makes the task that `gymnax:ID` names. An argument is one of its parameters, or of its constructor."""

    task: str

    @classmethod
    def find(cls, task: str) -> "GymnaxMaker":
        tasks = import_gymnax().registered_envs
        if task not in tasks:
            raise ConfigError(f"gymnax has no env '{task}'.{suggest(task, tasks)}")
        return cls(task)

    @property
    def __name__(self) -> str:
        return self.task

    def __call__(self, num_envs: int, **args: Any) -> "GymnaxEnv":
        env, params = _made(self.task)
        fields = [field.name for field in dataclasses.fields(params)]
        if limit := args.pop("max_episode_steps", None):
            args["max_steps_in_episode"] = 2**30 if limit == -1 else limit
        known = [*fields, *inspect.signature(type(env)).parameters]
        for name in args.keys() - known:
            raise ConfigError(
                f"{self.task} takes no argument '{name}'.{suggest(name, known)} It takes {', '.join(known)}."
            )
        if own := {name: args.pop(name) for name in sorted(args.keys() - fields)}:
            env, params = import_gymnax().make(self.task, **own)
        return GymnaxEnv(env, _changed(params, args), num_envs)


def _changed(params: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        if np.asarray(value).dtype.kind not in "biuf":
            raise ConfigError(f"gymnax's parameter {name} takes numbers, not {value!r}.")
    return params.replace(
        **{name: np.array(one) if isinstance(one, list) else one for name, one in values.items()}
    )


@functools.cache
def _made(task: str) -> tuple[Any, Any]:
    """One object for all copies, so that they share what is compiled."""
    return tuple(import_gymnax().make(task))


def as_gymnax(made: Any, count: int) -> "GymnaxEnv | None":
    """For a factory that gives a gymnax env, alone or with its parameters as `gymnax.make` does."""
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not (hasattr(env, "step_env") and hasattr(env, "default_params")):
        return None
    return GymnaxEnv(env, env.default_params if params is None else params, count)


class GymnaxEnv(VectorEnv[Any, Any, Any]):
    def __init__(self, env: Any, params: Any, count: int) -> None:
        self.num_envs, self.params = count, params
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = _space(env.observation_space(params))
        self.single_action_space = _space(env.action_space(params))
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self._reset, self._step = _compiled(env, count)
        self._state: Any = None
        """The key of the random draws, and the states of all envs."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        import jax

        key = self._state[0] if seed is None and self._state else jax.random.PRNGKey(seed or 0)
        self._state, observation = self._reset(key, self.params)
        return jax.device_get(observation), {}

    def step(self, actions: Any) -> Any:
        import jax

        self._state, outcome = self._step(*self._state, actions, self.params)
        return jax.tree.map(np.asarray, outcome)

    def set_params(self, **values: Any) -> None:
        """For a run's loop to call."""
        self.params = _changed(self.params, values)

    def state_dict(self) -> dict[str, Any]:
        import jax

        return {"leaves": [np.array(leaf) for leaf in jax.tree.leaves(self._state)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import jax

        self._state = jax.tree.unflatten(jax.tree.structure(self._state), jax.device_put(state["leaves"]))


@functools.lru_cache(maxsize=8)
def _compiled(env: Any, count: int) -> tuple[Any, Any]:
    import jax

    def firm(state: Any) -> Any:
        """JAX's weak types do not survive a checkpoint, and would change how a step rounds."""
        return jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)

    def reset(key: Any, params: Any) -> Any:
        keys = jax.random.split(key, 1 + count)
        observation, state = jax.vmap(env.reset, (0, None))(keys[1:], params)
        return (keys[0], firm(state)), observation

    def step(key: Any, before: Any, actions: Any, params: Any) -> Any:
        keys = jax.random.split(key, 1 + count)
        observation, state, reward, *ends, info = jax.vmap(env.step, (0, 0, 0, None))(
            keys[1:], before, actions, params
        )
        if len(ends) == 1:  # Before gymnax 1.0, a time limit counted as an end like any other.
            is_late = before.time + 1 >= params.max_steps_in_episode
            ends = [ends[0] & ~is_late, ends[0] & is_late]
        return (keys[0], firm(state)), (observation, reward.reshape(count), *ends, info)

    return jax.jit(reset), jax.jit(step)


def _space(space: Any) -> spaces.Space[Any]:
    if isinstance(children := getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _space(child) for key, child in children.items()})
    if children is not None:
        return spaces.Tuple(map(_space, children))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    shape, dtype = tuple(np.atleast_1d(space.shape).tolist()), np.dtype(space.dtype)
    low, high = (np.broadcast_to(np.asarray(bound, dtype), shape).copy() for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=dtype.type)
