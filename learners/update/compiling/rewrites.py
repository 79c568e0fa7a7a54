"""Other forms of some operations, from which the compiler makes faster code for a CPU."""

from typing import Any

import torch
from torch import Tensor

from covey.learners.update import torch_internals

aten = torch.ops.aten

THIN = 8
LARGE = 2**22
"""Multiplications in a product, from which oneDNN repays its longer start."""

OPTIONS = {
    "pattern_matcher": False,  # It would undo `_addmm`.
    "cpp.enable_floating_point_contract_flag": "fast",
}


# The compiler takes oneDNN's product only with constant weights, but it calls an operator of ours as it is.
_LIBRARY: Any = torch.library.Library("covey", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("mm(Tensor left, Tensor right) -> Tensor")
_LIBRARY.impl("mm", torch_internals.onednn_product, "CPU")
_LIBRARY.impl("mm", lambda left, right: left.new_empty(left.shape[0], right.shape[1]), "Meta")


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    """The sum then joins the activation's loop, and BLAS need not read a copy of the bias."""
    return NotImplemented if factors else torch.mm(left, right) + bias


def _mm(left: Tensor, right: Tensor) -> Any:
    if right.shape[1] <= THIN < left.shape[0] and left.stride(0) == 1:
        # BLAS is three times as fast at a first layer's thin gradient if it computes the transpose.
        return torch.mm(right.t(), left.t()).t()
    return NotImplemented


def _mm_with_onednn(left: Tensor, right: Tensor) -> Any:
    # oneDNN would copy a transposed `left` in a pass of its own. The compiler fuses that copy.
    if is_large(left, right.shape[1]):
        return torch.ops.covey.mm(left.contiguous(), right)
    return _mm(left, right)


def is_large(left: Tensor, columns: int) -> bool:
    return left.numel() * columns >= LARGE and left.dtype == torch.float32 and left.dim() == 2


def has_onednn() -> bool:
    """On AMD's processors BLAS leaves AVX-512 unused, and oneDNN is twice as fast."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def for_cpu() -> dict[Any, Any]:
    """By the operation that each takes the place of."""
    mm = _mm_with_onednn if has_onednn() else _mm
    return {aten.addmm.default: _addmm, aten.mm.default: mm}
