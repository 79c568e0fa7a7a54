"""A critic that sees more than the actor: entries of the observation (Pinto et al., 2018), or the env's whole
state as in MAPPO (Yu et al., 2022). It stays in the learner.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from covey.actors.moments import Moments
from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.critic import Critic
from covey.actors.policies.networks import DefaultNetwork, offset_first_layer, orthogonal
from covey.actors.policies.policy import Tensors
from covey.learners.adders import Segment
from covey.learners.losses.ppo import clipped_value_loss
from covey.learners.ppo.settings import PPO
from covey.learners.sources.rollout import BY_SEQUENCES, select
from covey.learners.update.updater import Updater


class PrivilegedCritic:
    """Its values give the advantages. The policy's value head learns the same returns without the group.

    It sees both observation groups, since agents that share a state can differ in value. With entries of its
    own it also sees what the actor remembers, on which the actor's next steps depend.
    """

    def __init__(self, settings: PPO, policy: ActorCritic, updater: Updater) -> None:
        self._policy, self._clip = policy, settings.value_clip
        self._sees_memory = settings.has_memory and bool(settings.critic_only)
        architecture = replace(settings.architecture(policy.spaces), recurrence=None)
        self._encoder = architecture.encoder("critic")
        self._critic = Critic(architecture, policy.tower.width if self._sees_memory else 0)
        orthogonal(self._critic, 2**0.5)
        orthogonal(self._critic.head, 1)
        if policy.spaces.encoding.compress:
            offset_first_layer(self._critic.layers)
        # The group gets a say only as it proves to matter. At random it would be noise in the advantages.
        first = next(
            layer for layer in (*self._critic.layers, self._critic.head) if isinstance(layer, nn.Linear)
        )
        first.weight.data[:, -cast(DefaultNetwork, self._critic.group).width :] = 0
        self._optimizer = updater.add_optimizer("central_value", self._critic, self._encoder)

    def absorb(self, segment: Segment) -> None:
        for name, normalizer in self._encoder.normalizers().items():
            normalizer.absorb(Moments.of_observations(segment.inputs[name][segment.valid]))

    def value(self, inputs: Tensors) -> Tensor:
        encoded = self._policy.encode(inputs)
        with torch.no_grad():
            remembered = [self._policy.tower.step(encoded, inputs)[0]] if self._sees_memory else []
        features, group = self._critic.tower(encoded), self._encoder.forward(inputs)
        return self._critic.forward(features, *remembered, group=group).squeeze(1)

    def learn(self, indices: Tensor, weights: Tensor, inputs: Tensors, rows: Tensors) -> None:
        """On the policy's own minibatches."""
        shared = inputs, rows["value"], rows["return"]
        self._optimizer.steps(self._loss, indices, weights, shared=shared, cut=BY_SEQUENCES)

    def _loss(
        self, index: Tensor, weight: Tensor, inputs: Tensors, old_values: Tensor, returns: Tensor
    ) -> tuple[Tensor, Tensors]:
        value, rows = self.value(select(inputs, index)), index.flatten()
        loss = clipped_value_loss(value, old_values[rows], returns[rows], self._clip).dot(weight)
        return loss, {"losses/central_value_loss": loss}
