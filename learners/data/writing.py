"""Transitions to Parquet. The file appears whole or not at all, and never in place of another."""

import functools
import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs, parquet

from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK, Continuous
from covey.actors.spaces.encoding import BoxScale
from covey.common.errors import ConfigError
from covey.common.locations import Location, has_real_folders, without_password
from covey.common.state import Array, Columns
from covey.learners.data import schema
from covey.learners.data.files import locate
from covey.learners.data.schema import NEXT


def write_transitions(
    location: Location, batches: Iterable[Columns], spaces: Spaces, recording: schema.Recording
) -> None:
    """`batches` hold a policy's inputs and actions, as `validation.transitions` gives them when reading."""
    with _new_file(location) as stream:
        tables = (_table(rows, spaces).replace_schema_metadata(recording.to_metadata()) for rows in batches)
        first = next(tables)
        with parquet.ParquetWriter(
            stream,
            first.schema,
            compression="zstd",
            use_dictionary=[schema.EPISODE],
            write_page_checksum=True,
        ) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


@contextmanager
def _new_file(location: Location) -> Iterator[Any]:
    (filesystem, path), shown = locate(location), without_password(location)
    folder, _, name = path.rpartition("/")
    partial = f"{folder}/.{name}.{uuid.uuid4().hex}.partial"

    def require_free() -> None:
        if filesystem.get_file_info(path).type != fs.FileType.NotFound:
            raise ConfigError(f"{shown} exists, and covey never overwrites a recording. Choose another name.")

    try:
        require_free()
        if has_real_folders(filesystem):
            filesystem.create_dir(folder or "/")
        stream = filesystem.open_output_stream(partial, compression=None)
    except OSError as error:
        raise ConfigError(f"Cannot write {shown}: {error}") from None
    try:
        with stream:
            yield stream
        if filesystem.type_name == "local":
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
        require_free()
        filesystem.move(partial, path)
    except BaseException:
        with suppress(OSError):  # It must not hide why the recording failed.
            filesystem.delete_file(partial)
        raise


def _table(rows: Columns, spaces: Spaces) -> Any:
    pieces = list(zip(spaces.actions.parts, spaces.actions.split(rows["action"]), strict=True))
    columns = {
        schema.EPISODE: pa.array(rows["episode"].astype(str)),
        schema.STEP: _lists(rows["step"]),
        schema.OBS: _nested([(part.path, rows[name]) for name, part in spaces.parts.items()]),
        schema.ACTIONS: _nested([(part.path, part.actions.decode(own)) for part, own in pieces]),
        schema.REWARDS: _lists(rows["reward"]),
        schema.NEW_OBS: _nested([(part.path, rows[NEXT + name]) for name, part in spaces.parts.items()]),
        schema.TERMINATEDS: _lists(rows["terminated"]),
        schema.TRUNCATEDS: _lists(rows["truncated"]),
    }
    if "log_prob" in rows:
        log_prob, samples = rows["log_prob"], []
        for part, own in pieces:
            if isinstance(part.actions, Continuous):
                scale = BoxScale(part.actions)
                samples.append((part.path, scale.to_env(own).reshape(-1, *part.shape)))
                log_prob = log_prob - scale.log_volume
        if samples:
            columns[schema.UNCLIPPED] = _nested(samples)
        columns[schema.LOG_PROB] = _lists(log_prob.astype(np.float32))
    if spaces.masked:
        columns |= {schema.MASKS: _lists(rows[MASK]), schema.NEW_MASKS: _lists(rows[NEXT + MASK])}
    return pa.table(columns)


def _lists(values: Array) -> Any:
    """A fixed-size list for each axis after the first."""
    return functools.reduce(pa.FixedSizeListArray.from_arrays, values.shape[:0:-1], pa.array(values.ravel()))


def _nested(leaves: Sequence[tuple[tuple[Any, ...], Array]]) -> Any:
    if not leaves[0][0]:
        return _lists(leaves[0][1])
    keys = dict.fromkeys(path[0] for path, _ in leaves)
    children = [_nested([(path[1:], values) for path, values in leaves if path[0] == key]) for key in keys]
    return pa.StructArray.from_arrays(children, names=list(map(str, keys)))
