"""Every use of torch's private API. Without the compiler's, updates are eager.

The compiler is imported only when it is used, since that takes seconds.
"""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

log = logging.getLogger("covey")

_CHANGED = (AttributeError, ImportError, TypeError)
"""What a call raises once its name or its signature is gone."""


def fused_adam(decoupled: bool) -> Callable[..., None]:
    """The kernel of `torch.optim.Adam` or `AdamW`, whose Python costs a small update 7% more."""
    return torch._fused_adamw_ if decoupled else torch._fused_adam_


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.mm` of float32 on a CPU, by oneDNN and not by BLAS. It has no gradient."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    return product


def watching_kernels(note: Callable[[Any, Any, dict[str, Any], Any], None]) -> AbstractContextManager[Any]:
    """In it, `note` gets each kernel that has run, its arguments and its result, also from autograd."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):  # type: ignore[no-untyped-call]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or it would import the compiler.

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            note(func, args, kwargs or {}, result)
            return result

    return Watching()  # type: ignore[no-untyped-call]


def mutates(kernel: Any) -> bool:
    return bool(kernel._schema.is_mutable)


def writing_into(kernel: Any, results: Sequence[Tensor]) -> Callable[..., Any] | None:
    """The form of a kernel that is given its `results`, if it has one."""
    inputs, packet = [(one.name, one.type) for one in kernel._schema.arguments], kernel.overloadpacket
    for form in (getattr(packet, name) for name in packet.overloads()):
        outputs = [one.name for one in form._schema.arguments if one.is_out]
        others = [(one.name, one.type) for one in form._schema.arguments if not one.is_out]
        if others == inputs and len(outputs) == len(results):
            return functools.partial(form, **dict(zip(outputs, results, strict=True)))
    return None


@contextmanager
def _compiler_api() -> Iterator[None]:
    """There is no public way to compile a whole update, so the caller falls back to eager updates."""
    try:
        yield
    except _CHANGED as error:
        raise RuntimeError(f"covey cannot use the compiler of torch {torch.__version__} ({error})") from error


def import_compiler() -> None:
    try:
        importlib.import_module("torch._inductor.compile_fx")
    except Exception:  # Compiling meets the same fault, and reports it.
        log.debug("Torch's compiler cannot be imported.", exc_info=True)


def require_cpp_compiler() -> None:
    """Fails sooner, and in clearer words, than compiling would."""
    if cache := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        try:  # Torch does this while it is imported, and a failure there leaves it half imported for good.
            os.makedirs(cache, exist_ok=True)
        except OSError as error:
            raise RuntimeError(f"TORCHINDUCTOR_CACHE_DIR cannot be made: {error}") from error
    with _compiler_api():
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()


def tracer(function: Callable[..., Any], rewrites: Mapping[Any, Any]) -> Callable[..., torch.fx.GraphModule]:
    """What runs `function`, and gives its operations as a graph, with `rewrites` in place of their keys."""
    with _compiler_api():
        from torch.fx.experimental.proxy_tensor import make_fx

        return make_fx(function, dict(rewrites))


def compile_module(
    module: torch.fx.GraphModule, inputs: list[Tensor], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """A function of the same tensors. `options` are those of Inductor."""
    with _compiler_api():
        from torch._inductor import config, standalone_compile

        logger = logging.getLogger("torch._inductor")
        level = logger.level
        logger.setLevel(logging.CRITICAL)  # The caller reports a failure.
        try:
            with config.patch(dict(options)):
                # Unlike `compile_fx`, this looks in torch's cache before it generates any code.
                compiled: Any = standalone_compile(module, [*inputs], dynamic_shapes="from_example_inputs")
                return compiled  # type: ignore[no-any-return]
        finally:
            logger.setLevel(level)


def call_and_unwrap(compiled: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[[list[Tensor]], Any]:
    """Call `compiled`, which returns nothing. Gives a quicker way to call it on a list of these tensors.

    Torch's wrappers take as long as a tenth of a small update. They are skipped only if this call shows
    that they merely pass the tensors on.
    """
    calls = []
    try:
        from torch._inductor.output_code import CompiledFxGraph

        original = CompiledFxGraph.__call__

        def spy(graph: Any, inputs: Sequence[Any]) -> Any:
            is_passed_on = list(map(id, inputs)) == list(map(id, tensors))
            outputs = original(graph, inputs)
            calls.append(getattr(graph, "current_callable", None) if is_passed_on and not outputs else None)
            return outputs

        spying: AbstractContextManager[Any] = mock.patch.object(CompiledFxGraph, "__call__", spy)
    except _CHANGED:
        log.debug("Torch's wrappers around the compiled update cannot be skipped.", exc_info=True)
        spying = nullcontext()
    with spying:
        compiled(*tensors)
    return calls[0] if len(calls) == 1 and calls[0] else lambda given: compiled(*given)
