"""Every use of torch's private API, each with a public fallback for a version that has changed it.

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


def _ones() -> list[Tensor]:
    return [torch.ones(2, dtype=torch.float32, device="cpu")]


@functools.cache
def _works(trial: Callable[[], bool]) -> bool:
    """Tried once, on tensors of its own, so that a call which fails halfway spoils nothing."""
    try:
        works = trial()
    except (*_CHANGED, RuntimeError):
        log.debug("A private call of torch failed.", exc_info=True)
        works = False
    if not works:
        name = trial.__name__.removeprefix("_try_")
        log.info("Torch %s has changed its %s, so covey uses a slower way.", torch.__version__, name)
    return works


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """All their values as one vector."""
    return _flatten(tensors) if _works(_try_flatten) else torch.cat([one.reshape(-1) for one in tensors])


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-untyped-call]
    return flat


def _try_flatten() -> bool:
    return _flatten(_ones() * 2).shape == (4,)


def lerp_each(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move each target, in place, `weight` of the way to its end."""
    if targets and _works(_try_foreach_lerp):
        torch._foreach_lerp_(targets, ends, weight)
    else:
        for target, end in zip(targets, ends, strict=True):
            target.lerp_(end, weight)


def _try_foreach_lerp() -> bool:
    torch._foreach_lerp_(targets := _ones(), [5 * targets[0]], 0.25)
    return targets[0].tolist() == [2, 2]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets and _works(_try_foreach_copy):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _try_foreach_copy() -> bool:
    torch._foreach_copy_(targets := _ones(), [5 * targets[0]])
    return targets[0].tolist() == [5, 5]


def has_onednn_product() -> bool:
    return torch.backends.mkldnn.is_available() and _works(_try_onednn_product)  # type: ignore[no-untyped-call]


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.mm` of float32 on a CPU, by oneDNN and not by BLAS. It has no gradient."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
    return product


def _try_onednn_product() -> bool:
    (ones,) = _ones()
    return onednn_product(ones[None], 3 * ones[:, None]).tolist() == [[6]]


def has_fused_adam() -> bool:
    """If not, the caller does Adam's arithmetic itself."""
    return _works(_try_fused_adam)


def fused_adam(
    state: Sequence[Tensor],
    gradient: Tensor,
    *,
    rate: float,
    betas: tuple[float, float],
    epsilon: float,
    weight_decay: float,
    decoupled: bool,
    divisor: Tensor | None,
    skip: Tensor,
) -> None:
    """One step on `gradient / divisor`, in place, unless `skip` is 1.

    `state` is the weights, the two moments, and the step count, which already includes this step.
    """
    weights, mean, variance, step = state
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(
        [weights],
        [gradient],
        [mean],
        [variance],
        [],
        [step],
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
        found_inf=skip,
    )


def _try_fused_adam() -> bool:
    (ones,), results = _ones(), []
    for decoupled in (False, True):
        state = [ones.clone(), 0 * ones, 0 * ones, ones[0].clone()]
        fused_adam(
            state,
            ones.clone(),
            rate=0.25,
            betas=(0.5, 0.5),
            epsilon=1e-12,
            weight_decay=0.0,
            decoupled=decoupled,
            divisor=2 * ones[0],
            skip=0 * ones[0],
        )
        results += state[:2]
    return torch.allclose(torch.stack(results)[:, 0], ones.new_tensor([0.75, 0.25] * 2))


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
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()
    except _CHANGED:
        log.debug("Torch cannot say whether there is a C++ compiler. Compiling will show.", exc_info=True)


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
