"""Tracing a function of tensors into a graph, and compiling that."""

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
from covey.learners.update.compiling import rewrites

# Even in its deterministic mode, torch times the block sizes of pointwise kernels. They can round apart.
_GPU_OPTIONS = {"triton.autotune_pointwise": False}


@dataclass(frozen=True)
class Trace:
    """The operations of one call. Its arguments are `fixed`, then the call's own."""

    module: fx.GraphModule
    fixed: list[Tensor]
    """The same tensors in every call, whose contents may change: the state, and all that was closed over."""
    outputs: list[Tensor]
    """Those of the traced call."""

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
    outputs: list[Tensor] = []

    def keeping_outputs(*tensors: Tensor) -> list[Tensor]:
        outputs[:] = function(*tensors)
        return outputs

    record = torch_internals.tracer(keeping_outputs, rewrites.for_cpu() if own[0].is_cpu else {})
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
    return Trace(fx.GraphModule(torch.nn.Module(), graph), [*state, *tensors], outputs)


def compile_graph(module: fx.GraphModule, arguments: list[Tensor]) -> Callable[..., Any]:
    """Torch keeps the code on disk, so a later run with the same graph only loads it."""
    options = {
        "cpp_wrapper": arguments[0].is_cpu,  # No Python between the kernels. A CUDA graph has none either.
        "cpp.threads": torch.get_num_threads(),
        "cpp.use_decompose_tanh": True,
        "cpp.vec_isa_ok": True,  # Trying each instruction set out takes longer than compiling the update.
        "compile_threads": 1,  # More would leave a pool of processes behind.
        "fallback_random": True,  # Dropout draws from the generator that is checkpointed.
        "deterministic": True,  # No choice of kernels by timing them.
    } | (rewrites.OPTIONS if arguments[0].is_cpu else _GPU_OPTIONS)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # They concern the compiler's internals.
        return torch_internals.compile_module(module, arguments, options)
