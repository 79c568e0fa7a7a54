"""Moves an action mask from where an env keeps it to `info["action_mask"]`, where covey reads it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from covey.actors.envs.adapters.wrappers import layers_of, wrap_each
from covey.actors.envs.arrays import ArrayKind, is_tensor
from covey.actors.envs.backends.vector_info import (
    info_of,
    last_info,
    last_observation,
    last_observations,
    own_info,
)
from covey.actors.spaces.actions import MASK, Choices, flatten_mask
from covey.actors.spaces.nesting import Nested, Path, children, dotted, value_at
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError

INFO, OBSERVATION, METHOD = "info", "observation", "method"
_METHOD_NAME = "action_masks"
_KEYS = (MASK, _METHOD_NAME, "legal_actions", "legal_moves")
_dotted = partial(dotted, OBSERVATION)


def with_mask_in_info(env: Any, origin: str) -> Any:
    """`origin` is the setting `action_mask_from`."""
    if origin == INFO:
        return env
    if type(env) is SyncVectorEnv:
        return wrap_each(env, lambda single: with_mask_in_info(single, origin))
    place = _intact_path(env, origin) if origin.startswith(OBSERVATION) else origin.partition(".")[2] or None
    return _VectorMaskInInfo(env, place) if isinstance(env, VectorEnv) else MaskInInfo(env, place)


def _intact_path(env: Any, origin: str) -> Path:
    for layer in layers_of(env):
        for path in _paths(_observation_space(layer)):
            if _dotted(path) == _spelled_out(origin):
                _refuse_changed_mask(env, path)
    return mask_path(_observation_space(env), origin)


def _spelled_out(origin: str) -> str:
    return f"{OBSERVATION}.{MASK}" if origin == OBSERVATION else origin


def find_mask_origin(env: Any, info: dict[str, Any], choices: Choices) -> str:
    """The value of `action_mask_from` for an env whose `info`, of a reset, has no `action_mask`."""
    if paths := _masks_in(_observation_space(env), choices):
        return OBSERVATION if paths[0] == (MASK,) else _dotted(paths[0])
    if _has_masks(env, choices):
        return METHOD
    info = own_info(info, 0) if isinstance(env, VectorEnv) else info
    if key := next((key for key in _KEYS if _are_flags(info.get(key), key, choices)), None):
        return f"{INFO}.{key}"
    for layer in layers_of(env):
        for path in _masks_in(space := _observation_space(layer), choices):
            _refuse_changed_mask(env, path)
        for path in _paths(space):
            if path[-1] in (MASK, _METHOD_NAME):
                _refuse_changed_mask(env, path)
                raise ConfigError(
                    f"The env's {_dotted(path)} is not a mask of {choices.mask_entries} entries, as its "
                    "actions need. Make it one, or pass --no-action-mask to keep it as a mere input."
                )
    return INFO


def _masks_in(space: Any, choices: Choices) -> list[Path]:
    """The likeliest first."""
    named = (path for path in _paths(space) if path[-1] in _KEYS)
    fitting = (path for path in named if _is_mask(value_at(space, path), path[-1], choices))
    return sorted(fitting, key=lambda path: (_KEYS.index(path[-1]), len(path)))


def _are_flags(value: Any, key: str, choices: Choices) -> bool:
    """Whether it is a mask. Under a vaguer name, [0, 1] may as well be a list of moves."""
    try:
        choices.read_mask(value)
    except (BadValue, TypeError, ValueError):
        return False
    return value is not None and (key == _METHOD_NAME or not np.array_equal(flatten_mask(value), [0, 1]))


def _observation_space(env: Any) -> Any:
    return getattr(
        env, "single_observation_space" if isinstance(env, VectorEnv) else "observation_space", None
    )


def _is_mask(space: Any, key: str, choices: Choices) -> bool:
    """By its size. Under a vaguer name, also by its bounds, which set it apart from a list of moves."""
    is_named = key in (MASK, _METHOD_NAME)
    if isinstance(space, Nested):
        return is_named and spaces.flatdim(space) <= choices.size
    highest = space.high.max() if isinstance(space, spaces.Box) else np.max(getattr(space, "nvec", 2)) - 1
    return math.prod(space.shape) == choices.mask_entries and (is_named or bool(highest <= 1))


def _refuse_changed_mask(env: Any, path: Path) -> None:
    """If a wrapper has stacked, flattened or dropped the mask along with the rest of the observation."""

    def shape_in(layer: Any) -> Any:
        space = _observation_space(layer)
        return value_at(space, path).shape if path in _paths(space) else "gone"

    wrappers = [layer for layer in layers_of(env) if isinstance(layer, gym.Wrapper | VectorWrapper)]
    for wrapper in reversed(wrappers):
        inside, outside = shape_in(wrapper.env), shape_in(wrapper)
        if inside not in ("gone", outside, shape_in(env)):
            harm = "hides it" if outside == "gone" else f"gives it the shape {outside}"
            raise ConfigError(
                f"The env's mask is {_dotted(path)}, but the wrapper {type(wrapper).__name__} {harm}. Leave "
                f"the wrapper out, or also give the mask in info['{MASK}'] or by {_METHOD_NAME}(). "
                "--no-action-mask does without it."
            )


def described_origin(origin: str) -> str:
    if origin.startswith(INFO):
        return f"info['{origin.partition('.')[2] or MASK}']"
    return f"{_METHOD_NAME}()" if origin == METHOD else _spelled_out(origin)


def mask_path(space: spaces.Space[Any], origin: str) -> Path:
    """The keys that lead to the mask in an observation."""
    wanted = _spelled_out(origin)
    paths = {_dotted(path): path for path in _paths(space)}
    if wanted not in paths:
        raise ConfigError(
            f"action_mask_from is '{origin}', but there is no {wanted}. The observation has: "
            f"{', '.join(paths) or 'no keys'}."
        )
    return paths[wanted]


def _paths(space: Any, path: Path = ()) -> Iterator[Path]:
    if isinstance(space, Nested):
        for key, child in children(space).items():
            yield (*path, key)
            yield from _paths(child, (*path, key))


def _has_masks(env: Any, choices: Choices) -> bool:
    """Whether it has `action_masks`, as a method or as a value that fits."""
    inner = env.unwrapped
    if not isinstance(env, VectorEnv):
        found = _attribute_of(env)
        return callable(found) or _are_flags(found, _METHOD_NAME, choices)
    is_gymnasiums = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    return hasattr(inner, _METHOD_NAME) or (
        is_gymnasiums and all(inner.call("has_wrapper_attr", _METHOD_NAME))
    )


def _attribute_of(env: Any) -> Any:
    try:
        return env.get_wrapper_attr(_METHOD_NAME)
    except AttributeError:
        if any(isinstance(getattr(type(layer), _METHOD_NAME, None), property) for layer in layers_of(env)):
            raise  # The property's own fault.
        return None


def _masks_of(env: Any) -> Any:
    """What its `action_masks` gives. Before the first reset, a value of that name may not be there yet."""
    if isinstance(env, VectorEnv):
        found = getattr(env.unwrapped, _METHOD_NAME, None)
        if found is None and hasattr(env.unwrapped, "call"):
            return env.unwrapped.call(_METHOD_NAME)
    else:
        found = _attribute_of(env)
    if found is None:
        raise ConfigError(
            f"action_mask_from is '{METHOD}', but the env has no {_METHOD_NAME}(). Add it, or leave that out."
        )
    return found() if callable(found) else found


def gymnasium_form(mask: Any, space: spaces.Space[Any]) -> Any:
    """For a MultiBinary, sb3-contrib has two flags a bit. Gymnasium has 0 for off, 1 for on, 2 for free."""
    if not isinstance(space, spaces.MultiBinary) or np.size(mask) != 2 * np.prod(space.shape):
        return mask
    off, on = np.asarray(mask, np.bool_).reshape(-1, 2).T
    return np.select([off & on, on, off], [2, 1, 0], -1)


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Takes the mask from a path in the observation, from a key in info, or with None from `action_masks`."""

    def __init__(self, env: gym.Env[Any, Any], path: Path | str | None) -> None:
        super().__init__(env)
        self._path = path

    def _mask(self, observation: Any, info: dict[str, Any]) -> Any:
        if self._path is None:
            return gymnasium_form(_masks_of(self.env), self.action_space)
        return info.get(self._path) if isinstance(self._path, str) else value_at(observation, self._path)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**info, MASK: self._mask(observation, info)}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:  # A game that is over may have no answer.
            info = {**info, MASK: self._mask(observation, info)}
        return observation, reward, terminated, truncated, info


def _last_info_with_mask(info: dict[str, Any], row: int, path: Path) -> dict[str, Any] | None:
    own, observation = last_info(info, row), last_observation(info, row)
    if observation is None:
        return own
    return (own_info(info, row) if own is None else own) | {MASK: value_at(observation, path)}


class _VectorMaskInInfo(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], path: Path | str | None) -> None:
        super().__init__(env)
        self._path = path

    def _whole(self, observations: Any, info: dict[str, Any]) -> dict[str, Any] | None:
        """The new entries of info, if the masks are tensors. Those stay whole, and on their device."""
        path, last, key = self._path, info.get("final_info", {}), last_observations(info)
        if not (ArrayKind.found_in(observations).library == "torch" and isinstance(last, dict)):
            return None
        if path is None:
            masks, final = _masks_of(self.env), None
        elif isinstance(path, str):
            masks, final = info.get(path), last.get(path)
        else:
            masks = value_at(observations, path)
            final = value_at(info[key], path) if key and isinstance(info[key], dict | tuple) else None
        if not is_tensor(masks) or isinstance(self.single_action_space, spaces.MultiBinary):
            return None
        return {MASK: masks} | ({} if final is None else {"final_info": (last or info) | {MASK: final}})

    def _with_masks(self, observations: Any, info: dict[str, Any]) -> dict[str, Any]:
        info = {key: value for key, value in info.items() if key != f"_{MASK}"}
        path, rows = self._path, range(self.num_envs)
        if (batch := self._whole(observations, info)) is not None:
            return info | batch
        if path is None:
            masks = _masks_of(self.env)
            return info | {MASK: [gymnasium_form(mask, self.single_action_space) for mask in masks]}
        if isinstance(path, str):
            if "final_info" in info:
                lasts = [last_info(info, row) for row in rows]
                info["final_info"] = [last and last | {MASK: last.get(path)} for last in lasts]
            return info | {MASK: [info_of(info, row, path) for row in rows]}
        if last_observations(info):
            info["final_info"] = [_last_info_with_mask(info, row, path) for row in rows]
        space, batch = value_at(self.observation_space, path), value_at(observations, path)
        return info | {MASK: list(iterate(space, batch))}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, info = self.env.reset(seed=seed, options=options)
        return observations, self._with_masks(observations, info)

    def step(self, actions: Any) -> Any:
        observations, *outcome, info = self.env.step(actions)
        return observations, *outcome, self._with_masks(observations, info)
