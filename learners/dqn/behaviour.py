"""A model of the policy that made a dataset (Fujimoto et al., 2019): it tells what the data lacks."""

import math

from torch import Tensor, nn

from covey.actors.policies.policy import Tensors
from covey.actors.policies.q_policy import QPolicy
from covey.learners.dqn.settings import DQN
from covey.learners.update.updater import Updater

SELDOM = 0.05
"""The data lacks an action that it takes less often than this share of its likeliest one."""


class BehaviourModel:
    def __init__(self, settings: DQN, updater: Updater, policy: QPolicy) -> None:
        self._settings, self._policy = settings, policy
        architecture, actions = settings.architecture(policy.spaces), policy.spaces.actions.size
        # The replay holds no state for a second core.
        self._tower = policy.tower if settings.has_memory else architecture.tower()
        self._head = nn.Linear(self._tower.width, actions)
        # Every action is lacking until the data has shown otherwise.
        nn.init.zeros_(self._head.weight)
        nn.init.constant_(self._head.bias, math.log(SELDOM / actions) - 1)
        own = [self._head] if settings.has_memory else [self._tower, self._head]
        self._optimizer = updater.add_optimizer("behaviour", *own)

    def lacking(self, inputs: Tensors, batch: Tensors, context: Tensors) -> Tensor:
        """Learns from the minibatches, and marks the actions that are lacking: [updates, rows, actions]."""
        return self._optimizer.steps(self._loss, inputs, batch, context)["lacking"]

    def _loss(self, inputs: Tensors, batch: Tensors, context: Tensors) -> tuple[Tensor, Tensors]:
        steps = self._settings.source()(self._policy, self._settings, inputs, batch, context)
        # Each action has a rate of its own, as in Poisson regression, so that all can start low.
        logs = self._head.forward(steps.now(self._tower))
        loss = steps.mean(logs.exp().sum(1) - logs.gather(1, batch["action"]).squeeze(1))
        likeliest = logs.amax(1, keepdim=True).clamp_min(-math.log(logs.shape[1]))
        lacking = logs < likeliest + math.log(SELDOM)
        return loss, {"losses/behaviour_loss": loss, "lacking": lacking}
