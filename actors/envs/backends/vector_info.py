"""Reading one env's share of a vector env's info."""

from collections.abc import Mapping
from typing import Any

_LAST_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
"""Gymnasium's key, that of gymnax and ManiSkill, and that of Stable-Baselines3."""


def info_of(info: Mapping[str, Any], index: Any, key: str) -> Any:
    """One env's value, where `_key` says which envs gave one."""
    given = info.get(f"_{key}")
    if key not in info or (given is not None and not given[index]):
        return None
    value = info[key]
    if isinstance(value, Mapping):
        return own_info(value, index)
    return value[index] if isinstance(value, list | tuple) or getattr(value, "shape", None) else value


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
    return _row(info[key], index)


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items()}
    return tuple(_row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def last_info(info: Mapping[str, Any], index: int) -> dict[str, Any] | None:
    """Likewise its last info, if the env keeps that apart."""
    last: dict[str, Any] | None = info_of(info, index, "final_info")
    return last
