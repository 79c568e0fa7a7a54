"""The built-in policies, with memory. Their `inputs` hold it, for one step or for sequences."""

from typing import Any

import torch
from torch import Tensor

from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.memory.tower import NextMemory
from covey.actors.policies.policy import Architecture, Tensors
from covey.actors.policies.q_policy import QPolicy
from covey.actors.rollout import MEMORY
from covey.actors.spaces.actions import MASK

RESCALING_EPSILON = 1e-3


class RecurrentActorCritic(ActorCritic):
    """Each tower has a cell of its own."""

    tower: Any
    value_tower: Any

    def __init__(self, architecture: Architecture, shared: bool = False, initial_std: float = 1.0) -> None:
        super().__init__(architecture, shared, initial_std)
        self.next_memory = NextMemory(self.tower, 2 - shared, self.spaces.actions)

    def initial_memory(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.next_memory.size)

    def remembers_reward(self) -> bool:
        return bool(self.tower.previous_size)

    def step(self, inputs: Tensors, noise: Tensor, memory: Tensor) -> tuple[Tensor, Tensors, Tensor]:
        inputs, encoded = inputs | {MEMORY: memory}, self.encode(inputs)
        features, *states = self.tower.forward(encoded, inputs)
        action, log_prob = self.distribution.sample(self.head.forward(features), inputs.get(MASK), noise)
        if self.value_tower is not None:
            states.append(self.value_tower.forward(encoded, inputs, 1)[1])
        return action, {"log_prob": log_prob}, self.next_memory.forward(states, action)

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        return self.step(inputs, noise, inputs[MEMORY])[:2]

    def value(self, inputs: Tensors) -> Tensor:
        tower, place = (self.tower, 0) if self.value_tower is None else (self.value_tower, 1)
        return self.value_head.forward(tower.forward(self.encode(inputs), inputs, place)[0]).squeeze(1)

    def assess(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoded = self.encode(inputs)
        features, _ = self.tower.forward(encoded, inputs)
        log_prob, entropy = self.distribution.assess(self.head.forward(features), inputs.get(MASK), action)
        if self.value_tower is not None:
            features, _ = self.value_tower.forward(encoded, inputs, 1)
        return log_prob, entropy, self.value_head.forward(features).squeeze(1)


class RecurrentQPolicy(QPolicy):
    """With `rescaled`, its action values are those of `rescale`."""

    tower: Any

    def __init__(self, architecture: Architecture, dueling: bool = False, rescaled: bool = False) -> None:
        super().__init__(architecture, dueling)
        self.next_memory, self.rescaled = NextMemory(self.tower, 1, self.spaces.actions), rescaled

    def initial_memory(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.next_memory.size)

    def remembers_reward(self) -> bool:
        return bool(self.tower.previous_size)

    def unroll(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """The action values of each row, and the cell's last state."""
        features, state = self.tower.forward(self.encode(inputs), inputs)
        return self._values_of(self.head.forward(features), inputs.get(MASK)), state

    def action_values(self, inputs: Tensors) -> Tensor:
        return self.unroll(inputs)[0]

    def step(self, inputs: Tensors, noise: Tensor, memory: Tensor) -> tuple[Tensor, Tensors, Tensor]:
        values, state = self.unroll(inputs | {MEMORY: memory})
        action = (values + noise).argmax(1)
        return action, {}, self.next_memory.forward([state], action)

    def value(self, inputs: Tensors) -> Tensor:
        return self.unrescale(super().value(inputs))

    def rescale(self, values: Tensor) -> Tensor:
        """If `rescaled`, squashes large values as a square root does (Pohlen et al., 2018)."""
        if not self.rescaled:
            return values
        return values.sign() * ((values.abs() + 1).sqrt() - 1) + RESCALING_EPSILON * values

    def unrescale(self, values: Tensor) -> Tensor:
        """The inverse of `rescale`, in a form that loses no digits in float32."""
        if not self.rescaled:
            return values
        size = values.abs() + 1 + RESCALING_EPSILON
        root = 2 * size / ((1 + 4 * RESCALING_EPSILON * size).sqrt() + 1)
        return values.sign() * (root * root - 1)
