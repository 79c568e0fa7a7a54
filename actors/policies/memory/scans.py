"""A GRU and an LSTM over whole sequences, with the state zeroed wherever an episode starts.

Torch's own cannot reset in mid-sequence, and autograd through a loop of cells is three times as slow as
these hand-written backward passes. Each pass is one operator, so that a compiled update stays small.

`gates` [steps, batch, gates * size] is the inputs' share of each gate, `keep` [steps, batch, 1] is 0 where an
episode starts, and `weight` [size, gates * size] is the recurrent one. No gradient flows into `state`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _steps(*sequences: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(sequence.unbind() for sequence in sequences), strict=True)


def _slope(sigmoid: Tensor) -> Tensor:
    return sigmoid * (1 - sigmoid)


def _weight_gradient(before: Tensor, gates: Tensor) -> Tensor:
    return before.flatten(0, 1).t() @ gates.flatten(0, 1)


def _gru_forward(gates: Tensor, state: Tensor, keep: Tensor, weight: Tensor) -> list[Tensor]:
    """The gates are reset, update and candidate."""
    size = len(weight)
    both, candidate = (
        part.clone(memory_format=torch.contiguous_format) for part in torch.split(gates, 2 * size, 2)
    )
    before, after, recurrent = (
        torch.empty_like(candidate),
        torch.empty_like(candidate),
        gates.new_empty(gates.shape),
    )
    rows = _steps(
        keep,
        before,
        after,
        recurrent,
        *torch.split(recurrent, 2 * size, 2),
        both,
        *both.chunk(2, 2),
        candidate,
    )
    for kept, old, new, product, for_both, for_candidate, gate, reset, update, proposed in rows:
        torch.mm(torch.mul(state, kept, out=old), weight, out=product)
        gate.add_(for_both).sigmoid_()
        state = torch.lerp(proposed.addcmul_(reset, for_candidate).tanh_(), old, update, out=new)
    return [after, state.clone(), before, recurrent, both, candidate]


def _gru_backward(gradient: Tensor, keep: Tensor, weight: Tensor, saved: list[Tensor]) -> list[Tensor]:
    before, recurrent, both, candidate = saved
    size, (reset, update) = len(weight), both.chunk(2, 2)
    by_candidate = (1 - update) * (1 - candidate * candidate)
    by_reset = by_candidate * recurrent[..., 2 * size :] * _slope(reset)
    # Each is multiplied by its step's gradient, in place, once that is known.
    products = torch.stack([by_reset, (before - candidate) * _slope(update), by_candidate * reset], 2)
    total, back = gradient.clone(memory_format=torch.contiguous_format), weight.t().contiguous()
    carried = later_keep = torch.zeros_like(total[0])
    rows = _steps(keep, total, total.unsqueeze(2), products, products.flatten(2), update)
    for kept, own, spread, product, flat, updated in reversed(list(rows)):
        own.addcmul_(carried, later_keep)
        product.mul_(spread)
        carried, later_keep = (own * updated).addmm_(flat, back), kept
    products = products.flatten(2)
    return [
        torch.cat([products[..., : 2 * size], total * by_candidate], 2),
        _weight_gradient(before, products),
    ]


def _lstm_forward(gates: Tensor, state: Tensor, keep: Tensor, weight: Tensor) -> list[Tensor]:
    """The gates are candidate, input, forget and output. The state is the output, and then the cell."""
    size, active = len(weight), gates.clone(memory_format=torch.contiguous_format)
    output, cell = state.chunk(2, 1)
    outputs, before, cells_before, squashed = (gates.new_empty(*gates.shape[:2], size) for _ in range(4))
    rows = _steps(
        keep, outputs, before, cells_before, squashed, active, active[..., size:], *active.chunk(4, 2)
    )
    for kept, new, old, old_cell, tanh, gate, sigmoids, proposed, admit, forget, show in rows:
        gate.addmm_(torch.mul(output, kept, out=old), weight)
        sigmoids.sigmoid_()
        cell = (torch.mul(cell, kept, out=old_cell) * forget).addcmul_(admit, proposed.tanh_())
        output = torch.mul(show, torch.tanh(cell, out=tanh), out=new)
    return [outputs, torch.cat([output, cell], 1), before, cells_before, squashed, active]


def _lstm_backward(gradient: Tensor, keep: Tensor, weight: Tensor, saved: list[Tensor]) -> list[Tensor]:
    before, cells_before, squashed, active = saved
    proposed, admit, forget, show = active.chunk(4, 2)
    by_cell = [admit * (1 - proposed * proposed), proposed * _slope(admit), cells_before * _slope(forget)]
    # Each is multiplied by the gradient of its step's cell or output, in place, once that is known.
    gates = torch.stack([*by_cell, squashed * _slope(show)], 2)
    cells, back = show * (1 - squashed * squashed), weight.t().contiguous()
    carried = later_keep = later_cell = later_forget = torch.zeros_like(before[0])
    rows = _steps(
        keep,
        gradient,
        cells,
        cells.unsqueeze(2),
        gates[:, :, :3],
        gates[:, :, 3],
        gates.flatten(2),
        forget * keep,
    )
    for kept, own, cell, spread, of_cell, of_output, flat, forgot in reversed(list(rows)):
        total = own.addcmul(carried, later_keep)
        cell.mul_(total).addcmul_(later_cell, later_forget)
        of_cell.mul_(spread)
        of_output.mul_(total)
        carried, later_keep, later_cell, later_forget = flat @ back, kept, cell, forgot
    return [gates.flatten(2), _weight_gradient(before, gates.flatten(2))]


_LIBRARY: Any = torch.library.Library("covey", "DEF")  # type: ignore[no-untyped-call]
for _kind, _forward, _backward in (
    ("gru", _gru_forward, _gru_backward),
    ("lstm", _lstm_forward, _lstm_backward),
):
    _LIBRARY.define(
        f"{_kind}(Tensor gates, Tensor state, Tensor keep, Tensor weight) -> ({', '.join(['Tensor'] * 6)})"
    )
    _LIBRARY.define(
        f"{_kind}_backward(Tensor gradient, Tensor keep, Tensor weight, Tensor[] saved) -> (Tensor, Tensor)"
    )
    _LIBRARY.impl(_kind, _forward, "CompositeExplicitAutograd")
    _LIBRARY.impl(f"{_kind}_backward", _backward, "CompositeExplicitAutograd")


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kind: str, gates: Tensor, state: Tensor, keep: Tensor, weight: Tensor) -> Any:
        outputs, last, *saved = getattr(torch.ops.covey, kind)(gates, state, keep, weight)
        context.kind = kind
        context.save_for_backward(keep, weight, *saved)
        context.mark_non_differentiable(last)
        return outputs, last

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        keep, weight, *saved = context.saved_tensors
        backward = getattr(torch.ops.covey, f"{context.kind}_backward")
        of_gates, of_weight = backward(gradients[0], keep, weight, saved)
        return None, of_gates, None, None, of_weight


def scan(kind: str, gates: Tensor, state: Tensor, keep: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs [steps, batch, size] of a "gru" or an "lstm", and its last state."""
    return _Scan.apply(kind, gates, state, keep, weight)  # type: ignore[no-any-return, no-untyped-call]
