"""A function of tensors as one compiled graph, which on a GPU is replayed as a CUDA graph."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from covey.learners.update import torch_internals

log = logging.getLogger("covey")

Graph = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Takes a call's own tensors, and gives outputs that are the caller's to keep."""


@dataclass(frozen=True)
class Trace:
    """The operations of one call. Its arguments are `fixed`, then the call's own."""

    module: fx.GraphModule
    fixed: list[Tensor]
    """The same tensors in every call, whose contents may change: the state, and all that was closed over."""

    def is_same(self, other: "Trace") -> bool:
        return self.module.code == other.module.code and all(map(_is_same_input, self.fixed, other.fixed))


def _is_same_input(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() or torch.equal(one, other)


class _ForbidConversions(TorchFunctionMode):
    """A tensor that is turned into an array or a list would be a constant in the trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise RuntimeError(f"it takes values out of torch, with {func.__name__}.")
        return func(*args, **(kwargs or {}))


def trace(function: Callable[..., list[Tensor]], state: Sequence[Tensor], own: Sequence[Tensor]) -> Trace:
    """Record `function(*state, *own)`, on copies. A branch on a tensor's value raises."""
    record = torch_internals.tracer(function)
    devices = [tensor.device for tensor in state[:1] if tensor.is_cuda]
    draws = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices), _ForbidConversions():
        module = record(*(tensor.clone() for tensor in (*state, *own)))
    if pickle.dumps((random.getstate(), np.random.get_state())) != pickle.dumps(draws):
        random.setstate(draws[0])
        np.random.set_state(draws[1])
        raise RuntimeError(
            "it draws from random or np.random, which would draw only once. Use torch's draws."
        )
    graph = module.graph
    first_own = graph.find_nodes(op="placeholder")[len(state)]
    closed_over: dict[str, fx.Node] = {}
    # As constants they would be folded into the code, and a target network would never move.
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in closed_over:
            with graph.inserting_before(first_own):
                closed_over[node.target] = graph.placeholder(f"closed_over_{len(closed_over)}")
        node.replace_all_uses_with(closed_over[node.target])
        graph.erase_node(node)
    for node in graph.nodes:
        node.meta.clear()  # The compiler would mistake the tracer's metadata for its own.
    tensors = [getattr(module, name).detach() for name in closed_over]
    return Trace(fx.GraphModule(torch.nn.Module(), graph), [*state, *tensors])


def compile_graph(traced: Trace, own: Sequence[Tensor]) -> Graph:
    """Torch keeps the code on disk, so a later run with the same graph only loads it."""
    is_gpu = traced.fixed[0].is_cuda
    options = {
        "cpp_wrapper": not is_gpu,  # No Python between the kernels. A CUDA graph has none either.
        "cpp.threads": torch.get_num_threads(),
        "cpp.use_decompose_tanh": True,
        "compile_threads": 1,  # More would leave a pool of processes behind.
        "fallback_random": True,  # Dropout draws from the generator that is checkpointed.
        "deterministic": True,  # No choice of kernels by timing them.
    }
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # They concern the compiler's internals.
        compiled = torch_internals.compile_module(traced.module, [*traced.fixed, *own], options)

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            outputs: Sequence[Tensor] = compiled(*traced.fixed, *tensors)
        return outputs

    return _CudaGraph(run) if is_gpu else run


class _CudaGraph:
    """The first call runs as it is, which warms the kernels up. The second is captured."""

    def __init__(self, run: Graph) -> None:
        self._run = run
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_tried = False

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in tensors]
        else:
            torch_internals.copy_each(self._inputs, list(tensors))
            if not self._has_tried:
                self._capture()
        if self._graph is None:
            self._outputs = self._run(self._inputs)
        else:
            self._graph.replay()
        return [output.clone() for output in self._outputs]

    def _capture(self) -> None:
        self._has_tried, graph = True, torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                self._outputs = self._run(self._inputs)
        except RuntimeError as error:  # The same kernels then run one by one, to the same bits.
            log.warning("The compiled update cannot be a CUDA graph, and runs without one: %s", error)
        else:
            self._graph = graph
