"""DQN with quantiles (Dabney et al., 2018), Munchausen's bonus (Vieillard et al., 2020), or both."""

import torch
from torch import Tensor
from torch.nn import functional

from covey.actors.policies.policy import Tensors
from covey.learners.dqn.learner import DQNLearner, rows_of
from covey.learners.losses import quantile_loss

LOWEST_BONUS = -1
QUANTILE_THRESHOLD = 1.0


def soft_policy(values: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A softmax's probabilities, and `temperature` times their logs. Both are 0 for an illegal action."""
    log_probs = (values / temperature).log_softmax(1)
    return log_probs.exp(), torch.where(values.isfinite(), temperature * log_probs, 0)


class DistributionalLearner(DQNLearner):
    """Without quantiles, an action's value is its one quantile."""

    def _update(self, inputs: Tensors, next_inputs: Tensors, batches: Tensors) -> list[Tensors]:
        return [
            self._updater.steps(
                self._loss, *(rows_of(group, period) for group in (inputs, batches, next_inputs))
            )
            for period in self._target_periods(len(batches["action"]))
        ]

    @torch.no_grad()
    def _target_quantiles(self, inputs: Tensors, batch: Tensors, next_inputs: Tensors) -> Tensor:
        settings, network = self._settings, self._target.network
        quantiles, target_values = network.action_quantiles(next_inputs)
        values = self._as_acting(next_inputs) if settings.double else target_values
        reward = batch["reward"].unsqueeze(1)
        if settings.munchausen:
            temperature, weight = settings.munchausen_temperature, settings.munchausen_weight
            chances, logs = soft_policy(values, temperature)
            # The target's values hold its own bonus. Left in, that would count as a loss wherever Double Q
            # prefers another action.
            logs = logs.lerp(soft_policy(target_values, temperature)[1], weight)
            next_value = (chances.unsqueeze(2) * (quantiles - logs.unsqueeze(2))).sum(1)
            own_logs = soft_policy(network.action_values(inputs), temperature)[1].gather(1, batch["action"])
            reward = reward + weight * own_logs.clamp_min(LOWEST_BONUS)
        else:
            next_value = _of_action(quantiles, values.argmax(1, keepdim=True))
        return reward + batch["discount"].unsqueeze(1) * next_value

    def _loss(
        self, inputs: Tensors, batch: Tensors, next_inputs: Tensors | None = None
    ) -> tuple[Tensor, Tensors]:
        assert next_inputs is not None
        target = self._target_quantiles(inputs, batch, next_inputs)
        own = _of_action(self._online.action_quantiles(inputs)[0], batch["action"])
        value, target_value = own.mean(1), target.mean(1)
        penalty = functional.huber_loss if self._settings.loss == "huber" else functional.mse_loss
        losses = penalty(value, target_value, reduction="none")
        if self._settings.quantiles:
            # The quantile loss only spreads them around their mean. Left to move that too, it overrates a
            # rare reward, and with a threshold low enough to prevent that, it learns slowly.
            spread = own - (value - value.detach()).unsqueeze(1)
            losses = losses + quantile_loss(spread, target, QUANTILE_THRESHOLD)
        loss = losses.dot(batch["weight"])
        return loss, {"losses/td_loss": loss, "losses/q_values": value, "target": target_value}


def _of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """From [batch, actions, quantiles] and [batch, 1] to [batch, quantiles]."""
    return quantiles.gather(1, action.unsqueeze(2).expand(-1, 1, quantiles.shape[2])).squeeze(1)
