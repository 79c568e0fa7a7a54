"""Reading one env's share of a vector env's info."""

from collections.abc import Mapping
from typing import Any

from covey.actors.envs.arrays import on_host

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
    if not (isinstance(value, list | tuple) or getattr(value, "shape", None)):
        return on_host(value)  # It holds for the whole batch.
    return on_host(value[index]) if index < len(value) else None  # A simulator's may be of anything.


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
    return on_host(row_in(info[key], index))


def row_in(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: row_in(part, index) for key, part in batch.items()}
    return tuple(row_in(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def last_info(info: Mapping[str, Any], index: int) -> dict[str, Any] | None:
    """Likewise its last info, if the env keeps that apart."""
    last: dict[str, Any] | None = info_of(info, index, "final_info")
    return last
