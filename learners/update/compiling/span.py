"""A traced update that picks its own minibatch and stores its own outputs, so that a span of updates
needs no Python between them. On a GPU each update is the replay of one CUDA graph.
"""

import gc
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from covey.learners.update import torch_internals
from covey.learners.update.compiling import graphs

log = logging.getLogger("covey")
aten = torch.ops.aten

BUFFER_BYTES = 2**22
MAX_UPDATES = 256
"""Limits on what the buffers hold. A longer span goes through them in pieces."""


class Span:
    """The update's own tensors are `minibatch`, of which each update gets another, and then `shared`."""

    def __init__(
        self, trace: graphs.Trace, minibatch: Sequence[Tensor], shared: Sequence[Tensor], fuses: bool = True
    ) -> None:
        size = sum(tensor.nbytes for tensor in (*minibatch, *trace.outputs))
        self._capacity = max(1, min(MAX_UPDATES, BUFFER_BYTES // size)) if minibatch else 1
        self._cursor = trace.fixed[0].new_zeros(1, dtype=torch.int64)
        self._minibatches, self._outputs = (
            [tensor.new_zeros(self._capacity, *tensor.shape) for tensor in group]
            for group in (minibatch, trace.outputs)
        )
        self._fixed = [*trace.fixed, self._cursor, *self._minibatches, *self._outputs]
        module = _at_cursor(trace.module, len(trace.fixed), len(minibatch), self._outputs)
        update = graphs.compile_graph(module, [*self._fixed, *shared]) if fuses else module.forward
        is_captured = not self._cursor.is_cpu and _is_capturable(trace)
        self._repeat = (_CudaGraph if is_captured else _Loop)(update, self._fixed)

    @torch.no_grad()
    def run(self, count: int, stacked: Sequence[Tensor], shared: Sequence[Tensor]) -> list[Tensor]:
        """`count` updates, on the rows of `stacked`. Returns new tensors of [count, ...]."""
        pieces = []
        for first in range(0, count, self._capacity):
            size = min(self._capacity, count - first)
            for buffer, tensor in zip(self._minibatches, stacked, strict=True):
                buffer[:size] = tensor if size == count else tensor[first : first + size]
            self._cursor.zero_()
            self._repeat(size, shared)
            pieces.append([buffer[:size].clone() for buffer in self._outputs])
        return pieces[0] if len(pieces) == 1 else [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def _is_capturable(trace: graphs.Trace) -> bool:
    """A CUDA graph replays only the GPU's work, so what comes from the host would keep its first value."""
    devices = [node.kwargs.get("device") for node in trace.module.graph.nodes]
    if torch.device("cpu") not in (*devices, *(tensor.device for tensor in trace.fixed)):
        return True
    log.warning(
        "The compiled update cannot be a CUDA graph, and runs without one: the loss or the network uses a "
        "tensor on the CPU. Make that on the learner's device, or pass it to step."
    )
    return False


def _at_cursor(update: fx.GraphModule, fixed: int, minibatch: int, buffers: list[Tensor]) -> fx.GraphModule:
    """From `update(*fixed, *minibatch, *shared) -> outputs` to a graph that returns nothing.

    That takes `(*fixed, cursor, *stacked minibatches, *stacked outputs, *shared)`, and moves the cursor on.
    """
    graph, old, outputs = fx.Graph(), update.graph.find_nodes(op="placeholder"), len(buffers)
    new = [graph.placeholder(f"tensor_{index}") for index in range(len(old) + 1 + outputs)]
    cursor, *rest = new[fixed:]
    stacks, results, shared = rest[:minibatch], rest[minibatch:][:outputs], rest[minibatch + outputs :]
    rows = [graph.call_function(aten.index.Tensor, (stack, [cursor])) for stack in stacks]
    picked = [graph.call_function(aten.squeeze.dim, (row, 0)) for row in rows]
    given = graph.graph_copy(update.graph, dict(zip(old, [*new[:fixed], *picked, *shared], strict=True)))
    assert isinstance(given, Sequence)
    for buffer, result, output in zip(buffers, results, given, strict=True):
        row = graph.call_function(aten.unsqueeze.default, (output, 0))
        (_put_row if buffer.is_cpu else _select_row)(buffer, result, cursor, row)
    graph.call_function(aten.add_.Tensor, (cursor, 1))
    graph.output([])
    return fx.GraphModule(torch.nn.Module(), graph)


def _put_row(like: Tensor, rows: fx.Node, cursor: fx.Node, row: fx.Node) -> None:
    rows.graph.call_function(aten.index_put_.default, (rows, [cursor], row))


def _select_row(like: Tensor, rows: fx.Node, cursor: fx.Node, row: fx.Node) -> None:
    """The same in arithmetic, which fuses. A GPU's deterministic `index_put_` sorts, in many launches."""
    call = rows.graph.call_function
    numbers = call(aten.arange.default, (len(like),), {"device": like.device})
    column = call(aten.view.default, (numbers, [-1, *[1] * (like.dim() - 1)]))
    call(
        aten.copy_.default, (rows, call(aten.where.self, (call(aten.eq.Tensor, (column, cursor)), row, rows)))
    )


class _Loop:
    def __init__(self, update: Callable[..., object], fixed: Sequence[Tensor]) -> None:
        self._update, self._fixed = update, fixed
        self._again: Callable[[list[Tensor]], object] | None = None

    def __call__(self, count: int, shared: Sequence[Tensor]) -> None:
        if not count:
            return
        arguments = [*self._fixed, *shared]
        # The first goes through torch's wrappers, which tell autograd that the weights have changed.
        if self._again is None:
            self._again = torch_internals.call_and_unwrap(self._update, arguments)
        else:
            self._update(*arguments)
        for _ in range(count - 1):
            self._again(arguments.copy())  # The call empties its list.


class _CudaGraph:
    """The first update runs as it is, which warms the kernels up. Then it is captured."""

    def __init__(self, update: Callable[..., object], fixed: Sequence[Tensor]) -> None:
        self._update, self._fixed = update, fixed
        self._shared: list[Tensor] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, count: int, shared: Sequence[Tensor]) -> None:
        if self._shared is None:
            self._shared = [tensor.clone() for tensor in shared]
            self._update(*self._fixed, *self._shared)
            self._capture(self._shared)
            count -= 1
        else:
            for own, given in zip(self._shared, shared, strict=True):
                own.copy_(given)
        for _ in range(count):
            if self._graph is None:
                self._update(*self._fixed, *self._shared)
            else:
                self._graph.replay()

    def _capture(self, shared: Sequence[Tensor]) -> None:
        # A graph that dies frees its stream's cuBLAS workspace, even under others (pytorch issue 193402).
        # So each has its own stream. Torch reuses streams, so the graphs of earlier settings must die first.
        gc.collect()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                self._update(*self._fixed, *shared)
        except RuntimeError as error:  # The same kernels then run one by one, to the same bits.
            torch.cuda.set_stream(stream)  # A failed capture leaves its own stream current.
            log.warning("The compiled update cannot be a CUDA graph, and runs without one: %s", error)
        else:
            self._graph = graph
