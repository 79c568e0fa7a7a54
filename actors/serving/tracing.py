"""From a policy's graph to the bytes of one ONNX file that game runtimes load."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from onnxscript import opset18 as op

from covey.actors.policies.policy import to_tensors
from covey.actors.serving.graph import PolicyGraph
from covey.common.errors import ConfigError
from covey.common.state import Columns

OPSET, IR_VERSION = 18, 8
"""The newest opset that tract-based runtimes take, and the file format that came with it."""
BATCH = "batch"


def to_onnx(graph: PolicyGraph, example: Columns, metadata: Mapping[str, str]) -> bytes:
    """`example` needs two rows or more, or the batch size is taken for a constant."""
    with _quiet():
        model = _trace(graph, example)
    _strip(model.graph)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = BATCH
    model.ir_version = IR_VERSION
    onnx.helper.set_model_props(model, dict(metadata))
    return bytes(model.SerializeToString())


def _trace(graph: PolicyGraph, example: Columns) -> onnx.ModelProto:
    tensors = to_tensors(example)
    try:
        program = torch.onnx.export(
            graph.eval(),
            tuple(tensors[name] for name in graph.inputs),
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            opset_version=OPSET,
            dynamic_shapes=(tuple({0: BATCH} for _ in graph.inputs),),
            custom_translation_table={torch.ops.aten.special_log_ndtr.default: _log_normal_cdf},
            external_data=False,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ConfigError(
            f"The policy's network cannot be written as ONNX: {_first_cause(error)} Use operations that "
            "ONNX has, and no branch on a tensor's values, or export it as .safetensors."
        ) from error
    assert program is not None
    # With no limit on the input, normalizers of any size fold from float64 into float32 constants.
    onnxscript.optimizer.optimize(program.model, input_size_limit=2**31, output_size_limit=2**31)
    model: onnx.ModelProto = program.model_proto
    return model


def _log_normal_cdf(normal: Any) -> Any:
    """ONNX has only Erf. The clip keeps the Gumbel noise finite where that rounds to -1 or 1."""

    def constant(value: float) -> Any:
        return op.Constant(value_float=value)

    erf = op.Erf(op.Mul(normal, constant(math.sqrt(0.5))))
    chance = op.Mul(op.Add(erf, constant(1.0)), constant(0.5))
    return op.Log(op.Clip(chance, constant(2.0**-24), constant(1 - 2.0**-24)))


def _first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300].rstrip(".") + "."


def _strip(graph: onnx.GraphProto) -> None:
    """The exporter's notes hold stack traces with local paths, and shapes that tract cannot parse."""
    del graph.value_info[:]
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip(attribute.g)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints, logs and warns about its own workings. Its failures are raised."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
