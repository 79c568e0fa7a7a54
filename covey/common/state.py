"""State as arrays and plain values, and its form on disk: safetensors, with the rest as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from covey.common.errors import CheckpointError

Array = NDArray[Any]
Columns = dict[str, Array]
State = dict[str, Any]
"""Dicts with string keys and lists, nested, down to arrays, numbers, strings and None."""

_TENSOR = "$tensor"


def take(columns: Mapping[str, Array], rows: Any) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def concatenate(pieces: Sequence[Mapping[str, Array]], axis: int = 0) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces], axis=axis) for name in pieces[0]}


def stack(rows: Sequence[Mapping[str, Array]]) -> Columns:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class _Fields(dict[str, Any]):
    """A dict read from a file, which names the file when a field is not there."""

    where = ""

    def __missing__(self, key: str) -> NoReturn:
        raise CheckpointError(f"{self.where} lacks the field '{key}'.")


def encode(state: Mapping[str, Any]) -> bytes:
    tensors: Columns = {}
    return write_tensors(tensors, _outline(state, "", tensors))


# These two are not nested: a recursive closure is a reference cycle, and would keep its arrays alive.


def _outline(value: Any, path: str, tensors: Columns) -> Any:
    if isinstance(value, np.ndarray):
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = np.asarray(value, order="C")
        return {_TENSOR: name}
    if isinstance(value, Mapping):
        return {key: _outline(item, f"{path}/{key}".lstrip("/"), tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _fill(value: Any, tensors: Columns, where: str) -> Any:
    if isinstance(value, list):
        return [_fill(item, tensors, where) for item in value]
    if not isinstance(value, dict):
        return value
    if _TENSOR in value:
        if value[_TENSOR] not in tensors:
            raise CheckpointError(f"{where} lacks the tensor '{value[_TENSOR]}'.")
        return tensors[value[_TENSOR]]
    fields = _Fields({key: _fill(item, tensors, where) for key, item in value.items()})
    fields.where = where
    return fields


def decode(data: bytes, where: str) -> State:
    tensors, outline = read_tensors(data, where)
    state: State = _fill(outline, tensors, where)
    return state


def write_tensors(tensors: Columns, description: Any) -> bytes:
    return safetensors.numpy.save(tensors, metadata={"covey": json.dumps(description)})


def read_tensors(data: bytes, where: str) -> tuple[Columns, Any]:
    try:
        tensors = safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{where} is cut short or is no safetensors file ({error}).") from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    try:
        return tensors, json.loads(header["__metadata__"]["covey"])
    except (KeyError, ValueError):
        raise CheckpointError(f"{where} has no readable 'covey' metadata; covey did not write it.") from None


def require_like(saved: Any, template: Any, where: str, path: str = "") -> None:
    """Raise, naming the field, unless `saved` has the fields, types and shapes of `template`."""
    if isinstance(template, Mapping) and isinstance(saved, Mapping):
        for key, item in template.items():
            field = f"{path}/{key}".lstrip("/")
            if key not in saved:
                kind = "tensor" if isinstance(item, np.ndarray) else "field"
                raise CheckpointError(f"{where} lacks the {kind} '{field}'.")
            require_like(saved[key], item, where, field)
    elif template is not None and _kind(saved) != _kind(template):
        raise CheckpointError(f"In {where}, '{path}' is {_kind(saved)}, but must be {_kind(template)}.")


def _kind(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    if isinstance(value, int | float | np.number):
        return "a number"
    return "a list" if isinstance(value, list | tuple) else f"a {type(value).__name__}"


def as_json(state: Any) -> Any:
    """A NumPy generator's state, which takes lists in place of its arrays."""
    if isinstance(state, dict):
        return {key: as_json(item) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return [as_json(item) for item in state]
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
