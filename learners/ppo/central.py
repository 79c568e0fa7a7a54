"""A critic that sees the env's whole state, as in MAPPO (Yu et al., 2022). It stays in the learner."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from covey.actors.envs.agents.roster import STATE
from covey.actors.moments import Moments
from covey.actors.policies.networks import offset_first_layer, orthogonal
from covey.actors.policies.normalizer import Normalizer
from covey.actors.policies.policy import Tensors, in_batches
from covey.learners.adders import Segment
from covey.learners.ppo.settings import PPO
from covey.learners.update.updater import Updater


class _Critic(nn.Module):
    """It also sees the agent's observation, since agents that share a state can differ in value."""

    def __init__(self, settings: PPO, updater: Updater) -> None:
        super().__init__()
        spaces = updater.policy.spaces
        architecture = settings.architecture(spaces)
        self.tower = architecture.features()
        self.normalizer = Normalizer((spaces.state_size,), compress=spaces.encoding.compress)
        width = self.tower.width + spaces.state_size
        self.layers = architecture.layers(width)
        self.head = nn.Linear([width, *architecture.hidden][-1], 1)
        orthogonal(self, 2**0.5)
        orthogonal(self.head, 1)
        if spaces.encoding.compress:
            offset_first_layer(self.layers)

    def forward(self, encoded: list[Tensor], state: Tensor) -> Tensor:
        features = torch.cat([self.tower(encoded), self.normalizer(state)], 1)
        return self.head.forward(self.layers(features)).squeeze(1)


class CentralValue:
    """Its values give the advantages. The policy's value head learns the same returns without the state."""

    def __init__(
        self, settings: PPO, updater: Updater, penalty: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> None:
        self._policy, self._critic, self._penalty = updater.policy, _Critic(settings, updater), penalty
        self._optimizer = updater.add_optimizer("central_value", self._critic)

    def absorb(self, segment: Segment) -> None:
        self._critic.normalizer.absorb(Moments.of_observations(segment.inputs[STATE][segment.valid]))

    def _own(self, inputs: Tensors) -> Tensors:
        return {name: inputs[name] for name in (*self._policy.spaces.parts, STATE)}

    def _value(self, inputs: Tensors) -> Tensor:
        return self._critic.forward(self._policy.encode(inputs), inputs[STATE])

    @torch.no_grad()
    def values(self, inputs: Tensors) -> Tensor:
        return in_batches(self._value, self._own(inputs), self._policy.spaces)

    def learn(self, indices: Tensor, weights: Tensor, inputs: Tensors, rows: Tensors) -> None:
        """On the policy's own minibatches."""
        self._optimizer.steps(
            self._loss, indices, weights, shared=(self._own(inputs), rows["value"], rows["return"])
        )

    def _loss(
        self, index: Tensor, weight: Tensor, inputs: Tensors, old_values: Tensor, returns: Tensor
    ) -> tuple[Tensor, Tensors]:
        index = index.flatten()
        value = self._value({name: column.index_select(0, index) for name, column in inputs.items()})
        loss = self._penalty(value, old_values[index], returns[index]).dot(weight)
        return loss, {"losses/central_value_loss": loss}
