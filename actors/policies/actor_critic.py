"""The policy of policy-gradient algorithms such as PPO."""

from torch import Tensor, nn

from covey.actors.policies.distributions import distribution_of
from covey.actors.policies.memory.core import MemoryLayout
from covey.actors.policies.networks import DefaultNetwork, offset_first_layer, orthogonal
from covey.actors.policies.policy import Architecture, Policy, Tensors
from covey.actors.spaces.actions import MASK


class ActorCritic(Policy):
    """A distribution over actions and a value function, on one tower or two. Each has its own core."""

    def __init__(self, architecture: Architecture, shared: bool = False, initial_std: float = 1.0) -> None:
        super().__init__(architecture)
        actions = self.spaces.actions
        self.tower = architecture.tower()
        self.value_tower = None if shared else architecture.tower()
        self._layout = MemoryLayout(
            [self.tower, self.value_tower] if self.value_tower else [self.tower], actions
        )
        self.head = architecture.head(self.tower, actions.size)
        self.value_head = None if architecture.own_logits else nn.Linear(self.tower.width, 1)
        self.distribution = distribution_of(actions, initial_std)
        for module, gain in (
            (self.tower, 2**0.5),
            (self.value_tower, 2**0.5),
            (self.head, 0.01),
            (self.value_head, 1),
        ):
            if module is not None:
                orthogonal(module, gain)
        if architecture.normalize_observations and self.spaces.encoding.compress:
            for module in self.modules():
                if isinstance(module, DefaultNetwork):
                    offset_first_layer(module.layers)

    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        return self.distribution.perturbation(normal)

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        encoded = self.encode(inputs)
        features, state = self.tower.step(encoded, inputs)
        action, log_prob = self.distribution.sample(self.head.forward(features), inputs.get(MASK), noise)
        return action, {"log_prob": log_prob, **self._layout.forward(state, action, encoded, inputs)}

    def value(self, inputs: Tensors) -> Tensor:
        tower = self.tower if self.value_tower is None else self.value_tower
        return self._value_from(tower.step(self.encode(inputs), inputs)[0], inputs.get(MASK))

    def _value_from(self, features: Tensor, mask: Tensor | None) -> Tensor:
        if self.value_head is not None:
            return self.value_head.forward(features).squeeze(1)
        # The mean of a network's own logits does not depend on their order, nor the policy on their mean.
        if mask is None:
            return features.mean(1)
        return features.masked_fill(~mask, 0).sum(1) / mask.sum(1).clamp(min=1)

    def assess(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log-probabilities, the entropies and the values, each [batch]."""
        encoded = self.encode(inputs)
        features, log_prob, entropy = self.assess_actor(encoded, inputs, action)
        if self.value_tower is not None:
            features, _ = self.value_tower.step(encoded, inputs)
        return log_prob, entropy, self._value_from(features, inputs.get(MASK))

    def assess_actor(
        self, encoded: list[Tensor], inputs: Tensors, action: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actor's part of `assess`, after its tower's features."""
        features, _ = self.tower.step(encoded, inputs)
        return features, *self.distribution.assess(self.head.forward(features), inputs.get(MASK), action)
