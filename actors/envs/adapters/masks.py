"""Moves an action mask from where an env keeps it to `info["action_mask"]`, where covey reads it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from covey.actors.envs.adapters.wrappers import wrap_each
from covey.actors.spaces.actions import MASK
from covey.common.errors import ConfigError

INFO, OBSERVATION, METHOD = "info", "observation", "method"
_METHOD_NAME = "action_masks"

Path = tuple[Any, ...]


def with_mask_in_info(env: Any, origin: str) -> Any:
    """`origin` is the setting `action_mask_from`."""
    if origin == INFO:
        return env
    if type(env) is SyncVectorEnv:
        return wrap_each(env, lambda single: with_mask_in_info(single, origin))
    if origin == METHOD and not _has_method(env):
        raise ConfigError(
            f"action_mask_from is '{METHOD}', but the env has no {_METHOD_NAME}(). Add it, or leave that out."
        )
    if isinstance(env, VectorEnv):
        return _VectorMaskInInfo(
            env, None if origin == METHOD else mask_path(env.single_observation_space, origin)
        )
    return MaskInInfo(env, None if origin == METHOD else mask_path(env.observation_space, origin))


def mask_origins(env: Any) -> list[str]:
    """The values of `action_mask_from`, besides `info`, that this env seems made for."""
    env = env.envs[0] if type(env) is SyncVectorEnv else env
    is_vector = isinstance(env, VectorEnv)
    if isinstance(env.single_action_space if is_vector else env.action_space, spaces.Box):
        return []
    paths = list(_paths(env.single_observation_space if is_vector else env.observation_space))
    found = [
        OBSERVATION if path == (MASK,) else _dotted(path)
        for path in paths
        if path[-1] in (MASK, _METHOD_NAME, "legal_actions", "legal_moves")
    ]
    return [*found, METHOD] if not is_vector and _has_method(env) else found


def mask_path(space: spaces.Space[Any], origin: str) -> Path:
    """The keys that lead to the mask in an observation."""
    wanted = f"{OBSERVATION}.{MASK}" if origin == OBSERVATION else origin
    paths = {_dotted(path): path for path in _paths(space)}
    if wanted not in paths:
        raise ConfigError(
            f"action_mask_from is '{origin}', but there is no {wanted}. The observation has: "
            f"{', '.join(paths) or 'no keys'}."
        )
    return paths[wanted]


def mask_in(observation: Any, path: Path) -> Any:
    for key in path:
        observation = observation[key]
    return observation


def _paths(space: spaces.Space[Any], path: Path = ()) -> Iterator[Path]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield (*path, key)
            yield from _paths(child, (*path, key))


def _dotted(path: Path) -> str:
    return ".".join(map(str, (OBSERVATION, *path)))


def _has_method(env: Any) -> bool:
    if isinstance(env, VectorEnv):  # One that has `call` is taken at its word.
        return hasattr(env.unwrapped, _METHOD_NAME) or hasattr(env.unwrapped, "call")
    return bool(env.has_wrapper_attr(_METHOD_NAME)) and callable(env.get_wrapper_attr(_METHOD_NAME))


def gymnasium_form(mask: Any, space: spaces.Space[Any]) -> Any:
    """For a MultiBinary, sb3-contrib has two flags a bit. Gymnasium has 0 for off, 1 for on, 2 for free."""
    if not isinstance(space, spaces.MultiBinary) or np.size(mask) != 2 * np.prod(space.shape):
        return mask
    off, on = np.asarray(mask, np.bool_).reshape(-1, 2).T
    return np.select([off & on, on, off], [2, 1, 0], -1)


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Takes the mask from `path` in the observation, or with None from `action_masks()`."""

    def __init__(self, env: gym.Env[Any, Any], path: Path | None) -> None:
        super().__init__(env)
        self._path = path

    def _mask(self, observation: Any) -> Any:
        if self._path is None:
            return gymnasium_form(self.env.get_wrapper_attr(_METHOD_NAME)(), self.action_space)
        return mask_in(observation, self._path)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**info, MASK: self._mask(observation)}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:  # A game that is over may have no answer.
            info = {**info, MASK: self._mask(observation)}
        return observation, reward, terminated, truncated, info


class _VectorMaskInInfo(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], path: Path | None) -> None:
        super().__init__(env)
        self._path = path
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if path is None and mode is not None and AutoresetMode(mode) is AutoresetMode.SAME_STEP:
            raise ConfigError(
                f"With SAME_STEP autoreset, {_METHOD_NAME}() cannot give an episode's last mask. Use another "
                "mode, or return the mask in info."
            )

    def _with_masks(self, observations: Any, info: dict[str, Any]) -> dict[str, Any]:
        info = {key: value for key, value in info.items() if key != f"_{MASK}"}
        if self._path is None:
            inner: Any = self.env.unwrapped
            own = getattr(inner, _METHOD_NAME, None)
            masks = own() if own else inner.call(_METHOD_NAME)
            return info | {MASK: [gymnasium_form(mask, self.single_action_space) for mask in masks]}
        if "final_obs" in info:
            finals = [None if last is None else mask_in(last, self._path) for last in info["final_obs"]]
            others = {key: value for key, value in info.get("final_info", {}).items() if key != f"_{MASK}"}
            info["final_info"] = others | {MASK: finals}
        space, batch = mask_in(self.observation_space, self._path), mask_in(observations, self._path)
        return info | {MASK: list(iterate(space, batch))}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, info = self.env.reset(seed=seed, options=options)
        return observations, self._with_masks(observations, info)

    def step(self, actions: Any) -> Any:
        observations, *outcome, info = self.env.step(actions)
        return observations, *outcome, self._with_masks(observations, info)
