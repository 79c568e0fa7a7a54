"""The policy of value-based algorithms such as DQN."""

import math

import torch
from torch import Tensor, nn

from covey.actors.policies.memory.core import MemoryLayout
from covey.actors.policies.policy import Architecture, Policy, Tensors
from covey.actors.spaces.actions import MASK

RESCALING_EPSILON = 1e-3


class QPolicy(Policy):
    """Epsilon-greedy over action values, with dueling heads (Wang et al., 2016) if asked.

    If it is `rescaled`, its action values are squashed by `rescale`.
    """

    def __init__(self, architecture: Architecture, dueling: bool = False, rescaled: bool = False) -> None:
        super().__init__(architecture)
        self.tower = architecture.tower()
        self._layout = MemoryLayout([self.tower], self.spaces.actions)
        self.dueling, self.rescaled = dueling, rescaled
        self.head = architecture.head(self.tower, self.spaces.actions.size + dueling)

    def _features(self, inputs: Tensors) -> Tensor:
        return self.tower.step(self.encode(inputs), inputs)[0]  # type: ignore[no-any-return]

    def action_values(self, inputs: Tensors) -> Tensor:
        """[batch, actions], with minus infinity for illegal actions."""
        return self.values_from(self._features(inputs), inputs.get(MASK))

    def action_quantiles(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """[batch, actions, quantiles], finite also for illegal actions, and the `action_values`."""
        return _one_quantile(self.action_values(inputs))

    def values_from(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """`action_values`, from the tower's features."""
        return self._values_of(self.head.forward(features), mask)

    def quantiles_from(self, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """`action_quantiles`, from the tower's features."""
        return _one_quantile(self.values_from(features, mask))

    def _values_of(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """The action values, from what the head gives."""
        if self.dueling:
            state_value, advantages = values[:, :1], values[:, 1:]
            if mask is None or not self.spaces.masked:
                baseline = advantages.mean(1, keepdim=True)
            else:
                baseline = (advantages * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
            values = advantages + (state_value - baseline)
        return values if mask is None else torch.where(mask, values, -math.inf)

    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        # The largest of n draws tells whether to explore, and nothing about which of them it is, since
        # its CDF to the nth power is uniform. Noise that dwarfs the values then picks a legal action evenly.
        chance = torch.special.log_ndtr(normal.amax(-1)) * normal.shape[-1]
        explores: Tensor = chance <= epsilon.log()
        return normal * (explores * 1e30).unsqueeze(-1)

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        if not self._layout.size:  # Through `action_values`, which a subclass may have changed.
            return (self.action_values(inputs) + noise).argmax(1), {}
        features, state = self.tower.step(encoded := self.encode(inputs), inputs)
        action = (self.values_from(features, inputs.get(MASK)) + noise).argmax(1)
        return action, self._layout.forward(state, action, encoded, inputs)

    def value(self, inputs: Tensors) -> Tensor:
        return self.unrescale(self.action_values(inputs).amax(1))

    def rescale(self, values: Tensor) -> Tensor:
        """If `rescaled`, squashes large values as a square root does (Pohlen et al., 2018)."""
        if not self.rescaled:
            return values
        return values.sign() * ((values.abs() + 1).sqrt() - 1) + RESCALING_EPSILON * values

    def unrescale(self, values: Tensor) -> Tensor:
        """The inverse of `rescale` for finite values, in a form that loses no digits in float32."""
        if not self.rescaled:
            return values
        size = values.abs() + 1 + RESCALING_EPSILON
        root = 2 * size / ((1 + 4 * RESCALING_EPSILON * size).sqrt() + 1)
        return values.sign() * (root * root - 1)


def _one_quantile(values: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(values.isneginf(), 0, values).unsqueeze(2), values


class QuantileQPolicy(QPolicy):
    """It learns quantiles of each action's return (Dabney et al., 2018), and acts on their mean."""

    def __init__(
        self, architecture: Architecture, dueling: bool = False, quantiles: int = 32, rescaled: bool = False
    ) -> None:
        super().__init__(architecture, dueling, rescaled)
        self._shape = (quantiles, self.head.out_features)
        self.head = nn.Linear(self.tower.width, math.prod(self._shape))

    def action_quantiles(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return self.quantiles_from(self._features(inputs), inputs.get(MASK))

    def values_from(self, features: Tensor, mask: Tensor | None) -> Tensor:
        # The mean of the quantiles is linear in the head's weights, which are fewer to average.
        weight, bias = self.head.weight.view(*self._shape, -1), self.head.bias.view(self._shape)
        return self._values_of(nn.functional.linear(features, weight.mean(0), bias.mean(0)), mask)

    def quantiles_from(self, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        outputs, (count, width) = self.head.forward(features), self._shape
        each_mask = None if mask is None else mask.repeat_interleave(count, 0)
        quantiles = self._values_of(outputs.view(-1, width), each_mask).view(len(outputs), count, -1)
        return torch.where(quantiles.isneginf(), 0, quantiles).transpose(1, 2), quantiles.mean(1)
