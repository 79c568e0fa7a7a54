"""Trajectories in memory as batches of rows. Each is a dict of columns, or a list of steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from covey.actors.spaces.nesting import dotted
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.state import Array
from covey.learners.data import schema

_NEEDED = (schema.OBS, schema.ACTIONS, schema.REWARDS, schema.TERMINATEDS)


class Trajectory:
    def __init__(self, trajectory: Any, where: str) -> None:
        self._columns, self._where = _columns_of(trajectory, where), where

    def columns(self) -> list[str]:
        return list(self._columns)

    def recording(self) -> None:
        return None

    def batches(self, size: int) -> Iterator["ListRows"]:
        for first in range(0, len(self._columns.get(schema.ACTIONS, ())), size):
            yield ListRows(self._columns, self._where, first, size)


def _columns_of(trajectory: Any, where: str) -> dict[str, Sequence[Any]]:
    """All that a file would have but the episode's id, with equal lengths. Nothing, if it has no steps."""
    columns = _given(trajectory, where)
    has_steps = any(len(column) > (name == schema.OBS) for name, column in columns.items())
    if not columns or (schema.ACTIONS in columns and not has_steps):
        return {}
    schema.require_columns(columns, _NEEDED, where)
    steps = len(columns[schema.ACTIONS])
    if schema.NEW_OBS not in columns:
        if len(columns[schema.OBS]) != steps + 1:
            raise ConfigError(
                f"{where} has no column '{schema.NEW_OBS}'. Add it, or end '{schema.OBS}' with the last "
                f"observation, so that it has {steps + 1} for the {steps} actions."
            )
        columns[schema.OBS], columns[schema.NEW_OBS] = columns[schema.OBS][:-1], columns[schema.OBS][1:]
    columns.setdefault(schema.TRUNCATEDS, [False] * steps)
    known = {name: columns[name] for name in schema.COLUMNS if name in columns}
    for name, column in known.items():
        if len(column) != steps:
            raise ConfigError(
                f"In {where}, column '{name}' has {len(column)} rows, and '{schema.ACTIONS}' has {steps}. "
                "Give each column one value for each step."
            )
    return known


def _given(trajectory: Any, where: str) -> dict[str, Sequence[Any]]:
    if isinstance(trajectory, Mapping):
        return {name: _rows(column, name, where) for name, column in trajectory.items()}
    if isinstance(trajectory, Sequence) and all(isinstance(step, Mapping) for step in trajectory):
        names = dict.fromkeys(name for step in trajectory for name in step)
        return {name: [step.get(name) for step in trajectory] for name in names}
    raise ConfigError(
        f"{where} is a {type(trajectory).__name__} that covey cannot read. Give a dict of columns, or a list "
        f"of steps that are dicts, with the keys {', '.join(_NEEDED)} and {schema.NEW_OBS}."
    )


def _rows(column: Any, name: str, where: str) -> Sequence[Any]:
    if name not in schema.COLUMNS:
        return ()
    if isinstance(column, list | tuple) or (isinstance(column, np.ndarray) and column.ndim):
        return column  # type: ignore[return-value]
    if hasattr(column, "__array__") and np.ndim(column):
        return list(np.asarray(column))
    raise ConfigError(
        f"In {where}, column '{name}' is a {type(column).__name__}. Give a list or an array, with one "
        "value for each step."
    )


class ListRows:
    """A column has a value for each row. A nested one may also be given by leaf, as in `obs.image`."""

    def __init__(self, columns: Mapping[str, Sequence[Any]], where: str, first_row: int, size: int) -> None:
        self._columns = {name: column[first_row : first_row + size] for name, column in columns.items()}
        self.where, self.first_row = where, first_row
        self.names = columns.keys()

    def numbers(self, column: str, shape: tuple[int, ...] = (), path: tuple[Any, ...] = ()) -> Array:
        field = dotted(column, path)
        values, path = (
            (self._columns[field], ()) if field in self.names else (self._columns.get(column, ()), path)
        )
        if len(values) < len(self._columns[schema.REWARDS]):
            raise BadValue(field, "is missing", len(values))
        is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
        if is_numeric and not path and np.shape(values)[1:] == shape:
            return np.asarray(values)
        return np.array([_leaf(value, path, shape, field, row) for row, value in enumerate(values)])

    def episodes(self) -> Array:
        own = self._columns.get(schema.EPISODE, [""] * len(self._columns[schema.REWARDS]))
        return np.array([f"{self.where} {episode}" for episode in own], object)


def _leaf(value: Any, path: tuple[Any, ...], shape: tuple[int, ...], field: str, row: int) -> Array:
    try:
        for key in path:
            value = value[key]
        leaf = np.asarray(value)
    except (KeyError, IndexError, TypeError):
        raise BadValue(field, "is missing", row) from None
    except ValueError:
        raise BadValue(field, f"is ragged, and must have shape {shape}", row) from None
    if leaf.dtype.kind == "O" and all(isinstance(item, Decimal) for item in leaf.flat):
        leaf = leaf.astype(np.float64)
    if leaf.dtype.kind in "SU":
        raise BadValue(field, schema.NOT_NUMBERS, row)
    if leaf.dtype.kind not in "biuf":
        raise BadValue(field, "is null" if value is None else f"is not numeric ({value!r:.60})", row)
    if leaf.shape != shape and (leaf.ndim > 1 or leaf.size != math.prod(shape)):
        raise BadValue(field, f"has shape {leaf.shape}, and must have {shape}", row)
    return leaf.reshape(shape)
