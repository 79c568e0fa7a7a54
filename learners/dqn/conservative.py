"""DQN's objective offline, where nothing corrects a value that is too high for an action never taken.

So a critic learns the values, and the policy chooses among the recorded actions by them, as in
critic-regularized regression (Wang et al., 2020). A penalty on one network that does both, as in CQL, raises
the common action's value in every step, and small data then gives a policy far worse than its own.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from covey.actors.policies.modes import evaluating
from covey.actors.policies.policy import Tensors
from covey.actors.policies.q_policy import QPolicy
from covey.learners.data.dataset import Dataset
from covey.learners.dqn.learner import QObjective
from covey.learners.dqn.settings import DQN
from covey.learners.losses import offline
from covey.learners.losses.q_learning import of_action
from covey.learners.sources.replay import Minibatch, rows_of
from covey.learners.update.updater import Updater

POLICY_EVERY = 3
"""Updates of the critic for each of the policy, which would otherwise learn the data's noise by heart."""


class ConservativeObjective(QObjective):
    def __init__(self, settings: DQN, updater: Updater, dataset: Dataset, conservatism: float) -> None:
        # Without layer norm, values grow past any return where the data is thin. With it, they are slow to
        # reach the size of raw rewards.
        has_norm = settings.normalize_rewards and settings.network is None
        built = settings.replace(layer_norm=True) if has_norm else settings
        critic = cast(QPolicy, built.policy(dataset.spaces))
        critic.absorb(dataset.moments)
        super().__init__(settings.replace(double=True), updater, critic)
        self._conservatism = conservatism

    def update(self, inputs: Tensors, batch: Tensors, context: Tensors) -> list[Tensors]:
        outputs = super().update(inputs, batch, context)
        noise = torch.cat([span["losses/td_loss"] for span in outputs]).mean()
        some = (rows_of(group, slice(None, None, POLICY_EVERY)) for group in (inputs, batch, context))
        self._updater.steps(self._policy_loss, *some, shared=[noise], cut=self._settings.source().cut)
        return outputs

    def _policy_loss(
        self, inputs: Tensors, batch: Tensors, context: Tensors, noise: Tensor
    ) -> tuple[Tensor, Tensors]:
        """The greedy action's value follows the critic's, and the others lie below it as logits do."""
        steps = self._settings.source()(self._policy, self._settings, inputs, batch, context)
        quantiles, values = self._quantiles_now(self._policy, steps)
        greedy = values.argmax(1, keepdim=True)

        def mean(of_rows: Tensor) -> Tensor:
            """As in the data, also if the replay draws by priority."""
            return of_rows.dot(batch["weight"]) / batch["weight"].sum()

        with torch.no_grad(), evaluating(self._online):
            judged = self._quantiles_now(self._online, steps)[0]
            expected = of_action(judged, greedy)
            advantage = (of_action(judged, batch["action"]) - expected).mean(1)
            merit = offline.merit(advantage, noise, mean, self._conservatism)
        penalty = mean(merit * offline.conservative_loss(values, batch["action"]))
        # The error moves all actions alike. Else a low value would sink the greedy one below the unrecorded.
        level = quantiles.mean(1)
        own = level + (of_action(quantiles, greedy) - level).detach()
        error = mean((own - expected).square().mean(1))
        return error + 2 * penalty, {"losses/conservative_loss": penalty}

    def _quantiles_now(self, network: QPolicy, steps: Minibatch) -> Sequence[Tensor]:
        if self._has_plain_rows:
            return network.action_quantiles(steps.inputs)
        return steps.now_and_next(network.tower, network.quantiles_from)[0]
