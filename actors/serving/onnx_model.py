"""Any ONNX model, run by onnxruntime."""

import json
import os
from typing import Any

import numpy as np

from covey.actors.serving.model import SAMPLES_KEY, SPACES_KEY, Specs, TensorSpec
from covey.actors.spaces import Spaces
from covey.common.errors import CheckpointError, ConfigError, require_extra
from covey.common.state import Columns

_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name
    for name in ("float16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}
_FATAL = 4


class OnnxModel:
    def __init__(self, source: str | bytes) -> None:
        """`source` is a file's path, or its contents."""
        require_extra("Running an ONNX model", "onnx", "onnxruntime")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Covey contacts nobody.
        import onnxruntime

        where = source if isinstance(source, str) else "the model"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Idle threads spin, on cores that the caller's game needs.
        options.log_severity_level = _FATAL  # Errors are raised as well.
        try:
            self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no narrower base.
            raise CheckpointError(f"Cannot load {where} as ONNX: {error}") from error
        inputs = self._session.get_inputs()
        self.inputs: Specs = {port.name: _spec(port, where) for port in inputs}
        self.outputs: Specs = {port.name: _spec(port, where) for port in self._session.get_outputs()}
        self.rows = _fixed_rows(inputs, where)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.spaces = _spaces(metadata.get(SPACES_KEY), where)
        self.samples_unasked = SAMPLES_KEY in metadata

    def run(self, inputs: Columns) -> Columns:
        return dict(zip(self.outputs, self._session.run(None, inputs), strict=True))


def _spec(port: Any, where: str) -> TensorSpec:
    if port.type not in _DTYPES:
        raise ConfigError(f"In {where}, '{port.name}' is a {port.type}. Only tensors of numbers are served.")
    shape = tuple(size if isinstance(size, int) else None for size in port.shape[1:])
    return TensorSpec(shape, np.dtype(_DTYPES[port.type]))


def _fixed_rows(inputs: list[Any], where: str) -> int | None:
    fixed = {port.shape[0] for port in inputs if port.shape and isinstance(port.shape[0], int)}
    if len(fixed) > 1 or not all(port.shape for port in inputs):
        shapes = ", ".join(f"'{port.name}' is {port.shape}" for port in inputs)
        raise ConfigError(f"The first axis of every input must be the batch, but in {where} {shapes}.")
    return fixed.pop() if fixed else None


def _spaces(text: str | None, where: str) -> Spaces | None:
    try:
        return None if text is None else Spaces.from_json(json.loads(text))
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"In {where}, the metadata '{SPACES_KEY}' cannot be read: {error!r}.") from None
