"""A policy is an encoder, towers whose cores carry its memory, and heads. It is a pure function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.envs.agents.roster import STATE
from covey.actors.moments import RETURN, Moments
from covey.actors.policies.encoder import Encoder
from covey.actors.policies.memory.core import MemoryLayout, Recurrence, RecurrentTower
from covey.actors.policies.networks import NO_STATE, DefaultNetwork, NetworkFactory, UserNetwork, mlp
from covey.actors.policies.networks import Tensors as Tensors
from covey.actors.policies.normalizer import Normalizer
from covey.actors.rollout import MEMORY
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import Part
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns

Group = Literal["policy", "critic"]
"""The observation groups: what the policy sees, and what only a critic sees besides."""


def to_tensors(columns: Mapping[str, Array], device: torch.device | None = None) -> Tensors:
    """Copies. Arrays from Ray are read-only and loosely aligned, and alignment changes the bits."""
    return {name: torch.asarray(column, copy=True, device=device) for name, column in columns.items()}


def device_of(module: nn.Module) -> torch.device:
    first = next(module.parameters(), None)
    return torch.device("cpu") if first is None else first.device


def with_memory(inputs: Tensors, memory: Tensor) -> Tensors:
    """An empty memory is left out, so that the inputs of a policy without one are the observation alone."""
    return inputs | {MEMORY: memory} if memory.shape[1] else inputs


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
    own_logits: bool = False

    def parts(self, group: Group = "policy") -> dict[str, Part]:
        """The critic's are the observation's entries for it, and any state of the whole env."""
        spaces = self.spaces
        if group == "policy":
            return spaces.policy_parts
        state = Part((), (spaces.state_size,), np.dtype(np.float32), continuous=True)
        return spaces.critic_parts | ({STATE: state} if spaces.state_size else {})

    def encoder(self, group: Group = "policy") -> Encoder:
        """A new encoder. The critic's group is always standardized."""
        return Encoder(
            self.parts(group), self.normalize_observations or group == "critic", self.spaces.encoding
        )

    def tower(self) -> Any:
        """A new network from the encoded parts to `width` features."""
        parts = list(self.parts().values())
        network = (
            DefaultNetwork(parts, self.hidden, self.activation, self.layer_norm)
            if self.network is None
            else UserNetwork(parts, self.network)
        )
        return RecurrentTower(network, self.recurrence, self.spaces.actions) if self.recurrence else network

    def head(self, tower: Any, outputs: int) -> Any:
        """From a tower's features to so many logits or action values, unless it gives those itself."""
        if not self.own_logits:
            return nn.Linear(tower.width, outputs)
        if tower.width != outputs:
            raise ConfigError(
                f"With own_logits the network must give [batch, {outputs}], a number for each action, and "
                f"it gave [batch, {tower.width}]."
            )
        return nn.Identity()

    def features(self) -> Any:
        """A tower without the hidden layers: the CNNs or the user's network, and the core."""
        return replace(self, hidden=()).tower()

    def layers(self, inputs: int) -> nn.Sequential:
        """The hidden layers alone, for so many input features."""
        return mlp(inputs, self.hidden, self.activation, self.layer_norm)


class Policy(nn.Module, ABC):
    """Acting, evaluation and export share `step`, and so `forward`. Noise of zeros is greedy.

    `inputs` holds a batch of each observation part by name, and `action_mask` if there is one.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.spaces = architecture.spaces
        self.noise_size = self.spaces.actions.size
        self.encoders = architecture.encoder()
        self.value_parts = self.spaces.policy_parts
        """The parts of the observation that `value` needs."""
        self.returns = Normalizer(()) if architecture.normalize_rewards else None
        self._layout = MemoryLayout([], self.spaces.actions)

    @abstractmethod
    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        """Turn standard normal draws [..., noise_size] into noise for `forward`, a whole round's at once."""

    @abstractmethod
    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The actions, and anything else that the learner will need to know about them."""

    @abstractmethod
    def value(self, inputs: Tensors) -> Tensor:
        """The value of each row, in units of `reward_scale`."""

    def initial_memory(self, rows: int) -> Tensor:
        """Zeros [rows, size], where the size is 0 without memory."""
        return torch.zeros(rows, self._layout.size)

    def step(self, inputs: Tensors, noise: Tensor, memory: Tensor) -> tuple[Tensor, Tensors, Tensor]:
        """What `forward` gives, and the next memory.

        `forward` finds the memory among its inputs, as `value` does, and gives the next among its extras.
        """
        action, extras = self(with_memory(inputs, memory), noise)
        return action, extras, extras.pop(MEMORY) if MEMORY in extras else NO_STATE

    def remembers_reward(self) -> bool:
        """Whether the last column of its memory is to be filled with each step's reward."""
        return bool(self._layout.previous_size)

    def encode(self, inputs: Tensors) -> list[Tensor]:
        return self.encoders.forward(inputs)

    def reward_scale(self) -> float:
        """What a learner divides rewards by."""
        return 1.0 if self.returns is None else float(self.returns.spread())

    def normalizers(self) -> dict[str, Normalizer]:
        return self.encoders.normalizers() | ({} if self.returns is None else {RETURN: self.returns})

    def absorb(self, moments: Mapping[str, Moments]) -> None:
        for name, normalizer in self.normalizers().items():
            if name in moments:
                normalizer.absorb(moments[name])

    def get_weights(self) -> Columns:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(torch.from_numpy(np.array(weights[name])))
        for normalizer in self.normalizers().values():
            normalizer.refresh()
