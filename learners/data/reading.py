"""Recorded experience as rollouts. They are the same however the data is split in parts or row groups."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.common.errors import ConfigError
from covey.common.locations import without_password
from covey.common.state import Array, Columns, concatenate, take
from covey.learners.data import schema
from covey.learners.data.files import File, files_at
from covey.learners.data.minari_datasets import MinariData, minari_at
from covey.learners.data.schema import NEXT
from covey.learners.data.trajectories import Trajectory
from covey.learners.data.validation import transitions

Data = str | os.PathLike[str] | Sequence[Any]
"""A Parquet file, a folder of them, a Minari dataset, a list of such, or a list of trajectories."""


def read_rollouts(
    data: Data,
    spaces: Spaces,
    size: int | None = None,
    needs_next_masks: bool = False,
    clip_actions: bool = False,
) -> Iterator[Rollout]:
    """Checked rollouts of one env and at most `size` steps, to be given to an adder in this order.

    A row is `truncated` also where the data does not go on with its episode. `log_prob` is among the
    extras if any row of the rollout has one, and is NaN in the rows that do not. With
    `needs_next_masks`, a row is left out if the data does not say which actions were legal after it.
    """
    size = size or schema.rows_per_batch(spaces)
    batches = (batch for part in _parts(data) for batch in part.batches(size))
    checked: Iterable[Columns] = (transitions(batch, spaces, clip_actions) for batch in batches)
    if spaces.masked:
        checked = _with_next_masks(_windows(checked, size), size, spaces, needs_next_masks)
    continues, is_empty = False, True
    for rows in _windows(checked, size):
        is_linked = _links(rows, spaces)[:size]
        yield _rollout(rows, is_linked, continues, spaces)
        continues, is_empty = bool(is_linked[-1]), False
    if is_empty:
        raise ConfigError(f"There are no steps in {describe(data)}.")


def describe(data: Data) -> str:
    """For messages and settings: without a password."""
    paths = paths_in(data)
    return "the trajectories" if paths is None else ", ".join(map(without_password, paths))


def column_names(data: Data) -> set[str]:
    """The columns that any part of the data has."""
    return {name for part in _parts(data) for name in part.columns()}


def recordings_in(data: Data) -> list[schema.Recording]:
    """The spaces and env of each part that has a record of them."""
    return [found for part in _parts(data) if (found := part.recording())]


def paths_in(data: Data) -> list[Any] | None:
    """None for trajectories."""
    if isinstance(data, str | os.PathLike):
        return [data]
    if not isinstance(data, Sequence):  # An iterator would be spent after one epoch.
        hint = " Put a single trajectory in a list." if isinstance(data, Mapping) else ""
        raise ConfigError(
            "The data must be a Parquet file, a folder of them, minari:ID, or a list of trajectories, "
            f"not a {type(data).__name__}.{hint}"
        )
    return list(data) if data and all(isinstance(item, str | os.PathLike) for item in data) else None


def _parts(data: Data) -> Iterator[File | MinariData | Trajectory]:
    if (paths := paths_in(data)) is None:
        for index, trajectory in enumerate(cast(Sequence[Any], data)):
            yield Trajectory(trajectory, f"trajectory {index}")
    for path in paths or ():
        yield from [dataset] if (dataset := minari_at(path)) else files_at(path)


def _windows(pieces: Iterable[Columns], size: int) -> Iterator[Columns]:
    """Runs of `size` rows, each with the row that follows it if there is one."""
    held: list[Columns] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece["reward"])
        while count > size:
            rows = concatenate(held)
            yield take(rows, slice(size + 1))
            held, count = [take(rows, slice(size, None))], count - size
    if count:
        yield concatenate(held)


def _with_next_masks(
    windows: Iterable[Columns], size: int, spaces: Spaces, are_needed: bool
) -> Iterator[Columns]:
    """Takes each row's next mask from the next row. Without one, a Q target could use an illegal action."""
    total = lacking = 0
    for window in windows:
        masks, linked = window[NEXT + MASK].copy(), np.flatnonzero(_links(window, spaces))
        masks[linked] = window[MASK][linked + 1]
        is_known = np.count_nonzero(masks[:size], axis=1) > 0
        masks[:size][~is_known] = True
        rows = take(window | {NEXT + MASK: masks}, slice(size))
        total, lacking = total + len(is_known), lacking + int((~is_known).sum())
        yield take(rows, is_known) if are_needed else rows
    if are_needed and lacking > total / 2:
        raise ConfigError(
            f"{lacking:,} of the {total:,} rows are not followed by their episode's next step, so the legal "
            f"actions after them are unknown. Add the column '{schema.NEW_MASKS}', or sort the rows by "
            "episode and step."
        )


def _links(rows: Columns, spaces: Spaces) -> Array:
    """Whether each row is followed by its episode's next step, which begins where this one led."""
    step = np.diff(rows["step"])
    is_linked = ~(rows["terminated"] | rows["truncated"])[:-1] & ((step == 1) | np.isnan(step))
    is_linked &= rows["episode"][:-1] == rows["episode"][1:]
    for name in spaces.parts:
        is_same = rows[NEXT + name][:-1] == rows[name][1:]
        is_linked &= is_same.all(axis=tuple(range(1, is_same.ndim)))
    return np.append(is_linked, False)


def _rollout(rows: Columns, is_linked: Array, continues: bool, spaces: Spaces) -> Rollout:
    steps = len(is_linked)
    successors = {name: rows[NEXT + name] for name in spaces.empty(0)}
    inputs = {name: rows[name] for name in successors}
    if len(rows["reward"]) == steps:
        inputs = concatenate([inputs, take(successors, slice(-1, None))])
    action, log_prob, reward, terminated = (
        rows[name][:steps, None] for name in ("action", "log_prob", "reward", "terminated")
    )
    return Rollout(
        inputs={name: column[:, None] for name, column in inputs.items()},
        action=action,
        extras={} if np.isnan(log_prob).all() else {"log_prob": log_prob},
        reward=reward,
        terminated=terminated,
        truncated=~is_linked[:, None] & ~terminated,
        valid=np.ones((steps, 1), np.bool_),
        continues=np.array([continues]),
        finals={
            (row, 0): take(successors, slice(row, row + 1)) for row in np.flatnonzero(~is_linked).tolist()
        },
    )
