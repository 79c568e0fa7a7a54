"""The policy of value-based algorithms such as DQN."""

import math

import torch
from torch import Tensor, nn

from covey.actors.policies.policy import Architecture, Policy, Tensors
from covey.actors.spaces.actions import MASK


class QPolicy(Policy):
    """Epsilon-greedy over action values, with dueling heads (Wang et al., 2016) if asked."""

    def __init__(self, architecture: Architecture, dueling: bool = False) -> None:
        super().__init__(architecture)
        self.tower = architecture.tower()
        self.dueling = dueling
        self.head = nn.Linear(self.tower.width, self.spaces.actions.size + dueling)

    def action_values(self, inputs: Tensors) -> Tensor:
        """[batch, actions], with minus infinity for illegal actions."""
        return self._values_of(self.head.forward(self.tower.forward(self.encode(inputs))), inputs.get(MASK))

    def action_quantiles(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """[batch, actions, quantiles], finite also for illegal actions, and the `action_values`."""
        values = self.action_values(inputs)
        return torch.where(values.isneginf(), 0, values).unsqueeze(2), values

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
        return (self.action_values(inputs) + noise).argmax(1), {}

    def value(self, inputs: Tensors) -> Tensor:
        return self.action_values(inputs).amax(1)


class QuantileQPolicy(QPolicy):
    """It learns quantiles of each action's return (Dabney et al., 2018), and acts on their mean."""

    def __init__(self, architecture: Architecture, dueling: bool = False, quantiles: int = 32) -> None:
        super().__init__(architecture, dueling)
        self._shape = (quantiles, self.head.out_features)
        self.head = nn.Linear(self.tower.width, math.prod(self._shape))

    def action_values(self, inputs: Tensors) -> Tensor:
        # The mean of the quantiles is linear in the head's weights, which are fewer to average.
        weight, bias = (
            self.head.weight.view(*self._shape, -1).mean(0),
            self.head.bias.view(self._shape).mean(0),
        )
        outputs = nn.functional.linear(self.tower.forward(self.encode(inputs)), weight, bias)
        return self._values_of(outputs, inputs.get(MASK))

    def action_quantiles(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        outputs, mask = self.head.forward(self.tower.forward(self.encode(inputs))), inputs.get(MASK)
        count, width = self._shape
        each_mask = None if mask is None else mask.repeat_interleave(count, 0)
        quantiles = self._values_of(outputs.view(-1, width), each_mask).view(len(outputs), count, -1)
        return torch.where(quantiles.isneginf(), 0, quantiles).transpose(1, 2), quantiles.mean(1)
