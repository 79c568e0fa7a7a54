"""Reading one env's share of a vector env's info."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_LAST_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
"""Gymnasium's key, that of gymnax and ManiSkill, and that of Stable-Baselines3."""


def on_host(value: Any) -> Any:
    """With its torch tensors on the CPU, where NumPy can read them. JAX's arrays it can read anywhere."""
    if type(value) is tuple or type(value) is list:
        return type(value)([part if type(part) is np.ndarray else on_host(part) for part in value])
    if isinstance(value, dict):
        return value and {key: on_host(part) for key, part in value.items()}
    torch = sys.modules.get("torch")  # The driver does without it.
    return value.detach().cpu() if torch and isinstance(value, torch.Tensor) else value


def info_of(info: Mapping[str, Any], index: Any, key: str) -> Any:
    """One env's value, where `_key` says which envs gave one."""
    given = info.get(f"_{key}")
    if key not in info or (given is not None and not given[index]):
        return None
    value = info[key]
    if isinstance(value, Mapping):
        return own_info(value, index)
    is_batched = isinstance(value, list | tuple) or getattr(value, "shape", None)
    return on_host(value[index] if is_batched else value)


def own_info(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    values = {key: info_of(info, index, key) for key in info if not str(key).startswith("_")}
    return {key: value for key, value in values.items() if value is not None}


def last_observations(info: Mapping[str, Any]) -> str | None:
    """The key under which an env that resets within the step gives them, if it does."""
    return next((key for key in _LAST_OBSERVATION if info.get(key) is not None), None)


def last_observation(info: Mapping[str, Any], index: int) -> Any:
    """Of an env whose episode has just ended, or None. They may be batched, or listed one by one."""
    key = last_observations(info)
    if key is None or (f"_{key}" in info and not info[f"_{key}"][index]):
        return None
    return on_host(_row(info[key], index))


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items()}
    return tuple(_row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def last_info(info: Mapping[str, Any], index: int) -> dict[str, Any] | None:
    """Likewise its last info, if the env keeps that apart."""
    last: dict[str, Any] | None = info_of(info, index, "final_info")
    return last
