"""DQN on recorded experience, which passes through a replay as an actor's would."""

import functools
from typing import Any, cast

import numpy as np
from torch import Tensor

from covey.actors.policies.policy import Policy, Tensors
from covey.actors.policies.q_policy import QPolicy
from covey.learners.data.dataset import Dataset
from covey.learners.dqn.settings import DQN
from covey.learners.fitter import ReplayFitter
from covey.learners.losses import Loss
from covey.learners.update.updater import Updater


class ConservativeUpdater(Updater):
    """Adds the penalty of conservative Q-learning (Kumar et al., 2020) to DQN's loss.

    Nothing in the data corrects a value that is too high for an action that was never taken.
    """

    def __init__(self, policy: Policy, settings: DQN, weight: float) -> None:
        super().__init__(policy, settings)
        self._weight = weight

    def step(self, loss_function: Loss, *batch: Any) -> Tensors:
        penalized = functools.partial(self._with_penalty, loss_function)
        return super().step(penalized if self._weight else loss_function, *batch)

    def _with_penalty(
        self, loss_function: Loss, inputs: Tensors, batch: Tensors, *more: Any
    ) -> tuple[Tensor, Tensors]:
        loss, outputs = loss_function(inputs, batch, *more)
        values = cast(QPolicy, self.policy).action_values(inputs)
        penalty = -values.log_softmax(1).gather(1, batch["action"].view(-1, 1)).mean()
        return loss + self._weight * penalty, outputs | {"losses/conservative_loss": penalty}


class DQNFitter(ReplayFitter):
    def __init__(
        self,
        settings: DQN,
        policy: Policy,
        dataset: Dataset,
        generator: np.random.Generator,
        epochs: int,
        conservatism: float,
    ) -> None:
        super().__init__(
            settings, ConservativeUpdater(policy, settings, conservatism), dataset, epochs, generator
        )
