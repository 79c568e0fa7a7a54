"""Policies: pure functions of observation, mask and explicit noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.moments import RETURN, Moments
from covey.actors.policies.memory.tower import Recurrence, RecurrentTower
from covey.actors.policies.networks import DefaultNetwork, NetworkFactory, PartEncoder, UserNetwork, mlp
from covey.actors.policies.normalizer import Normalizer
from covey.actors.spaces import Spaces
from covey.common.state import Array, Columns

Tensors = dict[str, Tensor]


def to_tensors(columns: Mapping[str, Array], device: torch.device | None = None) -> Tensors:
    """Copies. Arrays from Ray are read-only and loosely aligned, and alignment changes the bits."""
    return {name: torch.asarray(column, copy=True, device=device) for name, column in columns.items()}


def device_of(module: nn.Module) -> torch.device:
    first = next(module.parameters(), None)
    return torch.device("cpu") if first is None else first.device


def in_batches(function: Callable[[Tensors], Tensor], inputs: Tensors, spaces: Spaces) -> Tensor:
    """`function(inputs)`, computed on `spaces.inference_batch_size` rows at a time."""
    pieces = zip(
        *(torch.split(column, spaces.inference_batch_size) for column in inputs.values()), strict=True
    )
    return torch.cat([function(dict(zip(inputs, piece, strict=True))) for piece in pieces])


@dataclass(frozen=True)
class Architecture:
    spaces: Spaces
    hidden: Sequence[int] = (64, 64)
    activation: str = "tanh"
    network: NetworkFactory | None = None
    normalize_observations: bool = False
    normalize_rewards: bool = False
    recurrence: Recurrence | None = None
    layer_norm: bool = False

    def tower(self) -> Any:
        """A new network from the encoded parts to `width` features."""
        parts = list(self.spaces.parts.values())
        network = (
            DefaultNetwork(parts, self.hidden, self.activation, self.layer_norm)
            if self.network is None
            else UserNetwork(parts, self.network, unshare=self.spaces.encoding.version > 1)
        )
        return RecurrentTower(network, self.recurrence, self.spaces.actions) if self.recurrence else network

    def features(self) -> Any:
        """A tower without the hidden layers and the memory: the CNNs, or the user's network."""
        return replace(self, hidden=(), recurrence=None).tower()

    def layers(self, inputs: int) -> nn.Sequential:
        """The hidden layers alone, for so many input features."""
        return mlp(inputs, self.hidden, self.activation, self.layer_norm)


class Policy(nn.Module, ABC):
    """Acting, evaluation and export share `forward`. Noise of zeros gives the greedy action.

    `inputs` holds a batch of each observation part by name, and `action_mask` if there is one.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.spaces = architecture.spaces
        self.noise_size = self.spaces.actions.size
        encoders = {
            name: PartEncoder(part, architecture.normalize_observations, self.spaces.encoding)
            for name, part in self.spaces.parts.items()
        }
        self._encoders = list(encoders.items())
        self.encoders = nn.ModuleList(encoders.values())
        self.returns = Normalizer(()) if architecture.normalize_rewards else None

    @abstractmethod
    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        """Turn standard normal draws [..., noise_size] into noise for `forward`, a whole round's at once."""

    @abstractmethod
    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The actions, and anything else that the learner will need to know about them."""

    @abstractmethod
    def value(self, inputs: Tensors) -> Tensor:
        """The value of each row, in units of `reward_scale`."""

    def initial_memory(self, rows: int) -> Tensor | None:
        """Zeros [rows, size] if it has memory. It then has `step(inputs, noise, memory)`, which gives what
        `forward` does and the next memory, and `value` finds the memory in its inputs.
        """
        return None

    def remembers_reward(self) -> bool:
        """Whether the last column of its memory is to be filled with each step's reward."""
        return False

    def encode(self, inputs: Tensors) -> list[Tensor]:
        return [encoder.forward(inputs[name]) for name, encoder in self._encoders]

    def reward_scale(self) -> float:
        """What a learner divides rewards by."""
        return 1.0 if self.returns is None else float(self.returns.spread())

    def normalizers(self) -> dict[str, Normalizer]:
        named = {name: encoder.normalizer for name, encoder in self._encoders} | {RETURN: self.returns}
        return {name: normalizer for name, normalizer in named.items() if normalizer is not None}

    def absorb(self, moments: Mapping[str, Moments]) -> None:
        normalizers = self.normalizers()
        for name, measured in moments.items():
            normalizers[name].absorb(measured)

    def get_weights(self) -> Columns:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(torch.from_numpy(np.array(weights[name])))
        for normalizer in self.normalizers().values():
            normalizer.refresh()
