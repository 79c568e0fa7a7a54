"""Recurrent cells. A state is one tensor [batch, state_size], of zeros at an episode's start.

`step` takes inputs [batch, width]. `unroll` takes [steps, batch, width], and `keep` [steps, batch, 1], which
is 0 where an episode starts. Both give the outputs and the state after them.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from covey.actors.policies.memory.scans import scan
from covey.common.errors import ConfigError

CellFactory = Callable[[int, int], nn.Module]


class _Gated(nn.Module):
    def __init__(self, inputs: int, size: int, gates: int) -> None:
        super().__init__()
        self.width = size
        self.input_weight, self.recurrent_weight = (
            nn.Parameter(torch.cat([nn.init.orthogonal_(torch.empty(rows, size)) for _ in range(gates)], 1))
            for rows in (inputs, size)
        )
        self.bias = nn.Parameter(torch.zeros(gates * size))

    def gates(self, inputs: Tensor) -> Tensor:
        return inputs @ self.input_weight + self.bias


def _spread_of_time_scales(size: int) -> Tensor:
    """Biases with which the units forget over 1 to 50 steps (Tallec and Ollivier, 2018)."""
    return torch.linspace(0, 4, size)


class GRU(_Gated):
    """Cho et al. (2014), with the reset gate after the product, as in torch."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, 3)
        self.state_size = size
        self.bias.data[size : 2 * size] = _spread_of_time_scales(size)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        size, gates, recurrent = self.width, self.gates(inputs), state @ self.recurrent_weight
        both = (gates[:, : 2 * size] + recurrent[:, : 2 * size]).sigmoid()
        candidate = (gates[:, 2 * size :] + both[:, :size] * recurrent[:, 2 * size :]).tanh()
        state = candidate + both[:, size:] * (state - candidate)
        return state, state

    def unroll(self, inputs: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        return scan("gru", self.gates(inputs), state, keep, self.recurrent_weight)


class LSTM(_Gated):
    """Hochreiter and Schmidhuber (1997), with a forget gate."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, 4)
        self.state_size = 2 * size
        self.bias.data[size : 2 * size] = -_spread_of_time_scales(size)
        self.bias.data[2 * size : 3 * size] = _spread_of_time_scales(size)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        size = self.width
        gates = self.gates(inputs) + state[:, :size] @ self.recurrent_weight
        opened = gates[:, size:].sigmoid()
        cell = opened[:, size : 2 * size] * state[:, size:] + opened[:, :size] * gates[:, :size].tanh()
        output = opened[:, 2 * size :] * cell.tanh()
        return output, torch.cat([output, cell], 1)

    def unroll(self, inputs: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        return scan("lstm", self.gates(inputs), state, keep, self.recurrent_weight)


class UserCell(nn.Module):
    """The user's module, called as torch's cells are: `module(inputs, state)` gives the next state.

    A state is a tensor [batch, size], or if the module has `state_sizes`, a tuple of tensors of those widths.
    It is also the output, or its first tensor is.
    """

    covey_keeps_weights = True

    def __init__(self, factory: CellFactory, inputs: int, size: int) -> None:
        super().__init__()
        self.module = _made_by(factory, inputs, size)
        is_lstm = isinstance(self.module, nn.LSTMCell)
        sizes = (size, size) if is_lstm else getattr(self.module, "state_sizes", None)
        self._is_tuple, self._sizes = sizes is not None, list(sizes or [size])
        self.width, self.state_size = self._sizes[0], sum(self._sizes)
        modes = {layer: layer.training for layer in self.module.modules()}
        after = self._try_out(self.module.eval(), inputs)
        for layer, was_training in modes.items():
            layer.training = was_training
        # Only the state dict travels from the learner to the actors and into files.
        with torch.random.fork_rng(devices=[]):
            twin = _made_by(factory, inputs, size).eval()
        twin.load_state_dict(self.module.state_dict())
        if not torch.allclose(self._try_out(twin, inputs), after, atol=1e-5, equal_nan=True):
            raise ConfigError(
                "Two copies of the memory's cell with one state_dict give different outputs in eval mode. "
                "Keep random tensors with register_buffer, and layers in an nn.ModuleList."
            )

    @torch.no_grad()
    def _try_out(self, module: nn.Module, inputs: int) -> Tensor:
        self._checked_step(module, 1, inputs)  # This also gives lazy layers their weights.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # A cell may add noise.
            return self._checked_step(module, 2, inputs)

    def _checked_step(self, module: nn.Module, rows: int, inputs: int) -> Tensor:
        seen, joined = (
            torch.linspace(0, 1, rows * width).view(rows, width) for width in (inputs, self.state_size)
        )
        state = self._split(joined)
        rule = (
            f"The memory's cell is called as cell(inputs, state) with shapes {(rows, inputs)} and "
            f"{_shapes(state)}, and must return the next state in the same form. For a tuple of tensors, "
            "give it `state_sizes`."
        )
        try:
            returned = module(seen, state)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(f"{rule} It raised: {error}") from error
        if _shapes(returned) != _shapes(state):
            raise ConfigError(f"{rule} It returned {_shapes(returned)}.")
        after: Tensor = torch.cat(returned, 1) if self._is_tuple else returned
        if after.dtype != joined.dtype:
            raise ConfigError(f"The memory's cell must return {joined.dtype}, not {after.dtype}.")
        return after

    def _split(self, state: Tensor) -> Any:
        return tuple(torch.split(state, self._sizes, 1)) if self._is_tuple else state

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        after = self.module(inputs, self._split(state))
        return (after[0], torch.cat(after, 1)) if self._is_tuple else (after, after)

    def unroll(self, inputs: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for row, kept in zip(inputs.unbind(), keep.unbind(), strict=True):
            output, state = self.step(row, state * kept)
            outputs.append(output)
        return torch.stack(outputs), state.detach()


def _made_by(factory: CellFactory, inputs: int, size: int) -> nn.Module:
    try:
        made = factory(inputs, size)
    except TypeError as error:
        raise ConfigError(
            f"memory is called with the input's width and memory_size, here ({inputs}, {size}). "
            f"It raised: {error}"
        ) from error
    if not isinstance(made, nn.Module):
        raise ConfigError(f"memory must return a torch.nn.Module, not a {type(made).__name__}.")
    return copy.deepcopy(made)  # A factory may hand out one module again and again.


def _shapes(state: Any) -> Any:
    if isinstance(state, tuple | list):
        return tuple(map(_shapes, state))
    return tuple(state.shape) if isinstance(state, Tensor) else type(state).__name__


def make_cell(kind: str | CellFactory, inputs: int, size: int) -> GRU | LSTM | UserCell:
    if isinstance(kind, str):
        return GRU(inputs, size) if kind == "gru" else LSTM(inputs, size)
    return UserCell(kind, inputs, size)
