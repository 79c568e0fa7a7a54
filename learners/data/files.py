"""Parquet files as batches of rows: one file or a folder of parts, on a disk or in a store."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, fs, parquet

from covey.actors.spaces.nesting import dotted
from covey.actors.spaces.observations import BadValue, require
from covey.common.errors import ConfigError
from covey.common.locations import Location, open_uri, split_query, without_password
from covey.common.state import Array
from covey.learners.data import schema

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def locate(location: Location) -> tuple[Any, str]:
    """A pyarrow filesystem, and the path in it."""
    if "://" in (text := os.fspath(location)):
        return open_uri(text)
    return fs.LocalFileSystem(), str(Path(text).expanduser().absolute())


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    where: str

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with self.filesystem.open_input_file(self.path) as source:
                # Buffered, a huge row group is streamed and not loaded whole.
                yield parquet.ParquetFile(
                    source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                )
        except (pa.ArrowException, OSError) as error:
            raise ConfigError(f"Cannot read {self.where} as Parquet: {error}") from None

    def columns(self) -> list[str]:
        """Empty if there are no rows."""
        with self._opened() as file:
            return list(file.schema_arrow.names) if file.metadata.num_rows else []

    def recording(self) -> schema.Recording | None:
        with self._opened() as file:
            return schema.Recording.from_metadata(file.schema_arrow.metadata, self.where)

    def batches(self, size: int) -> Iterator["ArrowRows"]:
        self.recording()  # It refuses a newer format.
        names = self.columns()
        if not names:
            return
        # A folder's name may stand for the column, as in `eps_id=7/part-0.parquet`.
        partitions = re.findall(rf"/{schema.EPISODE}=([^/]+)(?=/)", self.path)
        episode = partitions[-1] if partitions and schema.EPISODE not in names else None
        schema.require_columns([*names, schema.EPISODE] if episode else names, schema.REQUIRED, self.where)
        wanted = [name for name in schema.COLUMNS if name in names]
        first_row = 0
        with self._opened() as file:
            for rows in file.iter_batches(size, columns=wanted, use_threads=False):
                if episode:
                    value = None if episode == _NULL_PARTITION else episode
                    rows = rows.append_column(schema.EPISODE, pa.array([value] * len(rows), pa.string()))
                if len(rows):
                    yield ArrowRows(rows, self.where, first_row)
                first_row += len(rows)


def files_at(location: Location) -> list[File]:
    """A folder's parts come in natural order, so that part-10 follows part-9."""
    (filesystem, path), shown = locate(location), without_password(location)
    try:
        kind = filesystem.get_file_info(path).type
        if kind == fs.FileType.File:
            return [File(filesystem, path, shown)]
        if kind == fs.FileType.NotFound:
            hint = f" For a Minari dataset, give {schema.MINARI}{shown}." * bool(re.search(r"-v\d+$", shown))
            raise ConfigError(f"There is no file or folder {shown}.{hint}")
        found = filesystem.get_file_info(fs.FileSelector(path, recursive=True))
    except OSError as error:
        raise ConfigError(f"Cannot read {shown}: {error}") from None
    names = [info.path.removeprefix(f"{path}/") for info in found if info.is_file]
    # Writers mark their unfinished and auxiliary files with a leading dot or underscore.
    parts = [name for name in names if re.search(r"\.(parquet|parq|pq)$", name, re.IGNORECASE)]
    parts = [name for name in parts if not re.search(r"(^|/)[._]", name)]
    if not parts:
        raise ConfigError(f"{shown} holds no .parquet files.")
    folder = split_query(shown)[0].rstrip("/")
    return [File(filesystem, f"{path}/{name}", f"{folder}/{name}") for name in sorted(parts, key=_naturally)]


def _naturally(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


class ArrowRows:
    def __init__(self, rows: Any, where: str, first_row: int) -> None:
        self._rows, self.where, self.first_row = rows, where, first_row
        self.names = rows.schema.names

    def numbers(self, column: str, shape: tuple[int, ...] = (), path: tuple[Any, ...] = ()) -> Array:
        values = self._plain(self._rows[column], column)
        for depth, key in enumerate(path, 1):
            field = dotted(column, path[:depth])
            values = self._plain(_child(values, key, field), field)
        field = dotted(column, path)
        lengths: list[int] = []
        while isinstance(values.type, _LISTS):
            found = compute.list_value_length(values).to_numpy().reshape(len(self._rows), -1)
            inner = values.type.value_type
            is_innermost = not isinstance(getattr(inner, "storage_type", inner), _LISTS)
            rest = shape[len(lengths) :]
            lengths.append(math.prod(rest if is_innermost else rest[:1]))  # Any inner axes may be flat.
            require(found == lengths[-1], field, f"must have shape {shape}, and has a list of length", found)
            values = self._plain(values.flatten(), field)
        if pa.types.is_decimal(values.type):
            values = values.cast(pa.float64())
        kind = values.type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            raise BadValue(field, f"holds {kind}, not numbers")
        if math.prod(lengths) != math.prod(shape):
            raise BadValue(field, f"holds one number, and must have shape {shape}")
        numbers: Array = values.to_numpy(zero_copy_only=False).reshape(len(self._rows), *shape)
        return numbers

    def episodes(self) -> Array:
        ids = self._present(self._rows[schema.EPISODE], schema.EPISODE)
        return np.array([str(value) for value in ids.to_pylist()], object)

    def _present(self, values: Any, field: str) -> Any:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if isinstance(values, pa.DictionaryArray):
            values = values.dictionary_decode()
        if values.null_count:
            position = compute.index(values.is_null(), True).as_py()
            raise BadValue(field, "is null", position // (len(values) // len(self._rows)))
        return values

    def _plain(self, values: Any, field: str) -> Any:
        values = self._present(values, field)
        if re.match("(large_|fixed_size_)?(string|binary)", str(values.type)):
            raise BadValue(field, schema.NOT_NUMBERS)
        return values


def _child(values: Any, key: Any, field: str) -> Any:
    """A Tuple is a struct with the fields 0, 1 and so on, or a list."""
    if isinstance(values, pa.StructArray) and values.type.get_field_index(str(key)) >= 0:
        return values.field(str(key))
    if isinstance(values.type, _LISTS) and isinstance(key, int):
        lengths = compute.list_value_length(values).to_numpy()
        require(lengths > key, field, "is missing from a list of length", lengths)
        return compute.list_element(values, key)
    raise BadValue(field, "is missing")
