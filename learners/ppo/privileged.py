"""A critic that sees the env's whole state, as in MAPPO (Yu et al., 2022). It stays in the learner."""

from dataclasses import replace

import torch
from torch import Tensor

from covey.actors.moments import Moments
from covey.actors.policies.critic import Critic
from covey.actors.policies.networks import offset_first_layer, orthogonal
from covey.actors.policies.policy import Tensors, in_batches
from covey.learners.adders import Segment
from covey.learners.losses.ppo import clipped_value_loss
from covey.learners.ppo.settings import PPO
from covey.learners.sources.rollout import BY_SEQUENCES, select
from covey.learners.update.updater import Updater


class CentralValue:
    """Its values give the advantages. The policy's value head learns the same returns without the state.

    It sees both observation groups, since agents that share a state can differ in value.
    """

    def __init__(self, settings: PPO, updater: Updater) -> None:
        self._policy, self._clip = updater.policy, settings.value_clip
        architecture = replace(settings.architecture(self._policy.spaces), recurrence=None)
        self._encoder = architecture.encoder("critic")
        self._critic = Critic(architecture, self._policy.spaces.state_size)
        orthogonal(self._critic, 2**0.5)
        orthogonal(self._critic.head, 1)
        if self._policy.spaces.encoding.compress:
            offset_first_layer(self._critic.layers)
        self._optimizer = updater.add_optimizer("central_value", self._critic, self._encoder)

    def absorb(self, segment: Segment) -> None:
        for name, normalizer in self._encoder.normalizers().items():
            normalizer.absorb(Moments.of_observations(segment.inputs[name][segment.valid]))

    def _own(self, inputs: Tensors) -> Tensors:
        return {name: inputs[name] for name in (*self._policy.spaces.parts, *self._encoder.by_name)}

    def _value(self, inputs: Tensors) -> Tensor:
        features = self._critic.tower(self._policy.encode(inputs))
        return self._critic.forward(features, *self._encoder.forward(inputs)).squeeze(1)

    @torch.no_grad()
    def values(self, inputs: Tensors) -> Tensor:
        return in_batches(self._value, self._own(inputs), self._policy.spaces)

    def learn(self, indices: Tensor, weights: Tensor, inputs: Tensors, rows: Tensors) -> None:
        """On the policy's own minibatches."""
        shared = self._own(inputs), rows["value"], rows["return"]
        self._optimizer.steps(self._loss, indices, weights, shared=shared, cut=BY_SEQUENCES)

    def _loss(
        self, index: Tensor, weight: Tensor, inputs: Tensors, old_values: Tensor, returns: Tensor
    ) -> tuple[Tensor, Tensors]:
        value, rows = self._value(select(inputs, index)), index.flatten()
        loss = clipped_value_loss(value, old_values[rows], returns[rows], self._clip).dot(weight)
        return loss, {"losses/central_value_loss": loss}
