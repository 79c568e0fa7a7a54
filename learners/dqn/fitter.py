"""DQN on recorded experience, which passes through a replay as an actor's would."""

import functools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.policy import Policy, Tensors
from covey.actors.policies.q_policy import QPolicy
from covey.common.metrics import Tally
from covey.learners.data.dataset import Dataset
from covey.learners.dqn.settings import DQN
from covey.learners.fitter import Fitter
from covey.learners.losses import Loss
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.update.updater import Updater, rows_at_once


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


class DQNFitter(Fitter):
    def __init__(
        self,
        settings: DQN,
        policy: Policy,
        dataset: Dataset,
        generator: np.random.Generator,
        epochs: int,
        conservatism: float,
    ) -> None:
        super().__init__(settings, ConservativeUpdater(policy, settings, conservatism), dataset, epochs)
        spec, spaces = settings.replay(), dataset.spaces
        self._settings, self._holds_all = settings, dataset.steps <= spec.capacity
        self._learner = settings.learner(self.updater, generator)
        self._adder = settings.adder(spaces, np.zeros(1, np.int64))
        capacity, seed = min(spec.capacity, dataset.steps), int(generator.integers(2**30))
        self._shard = Shard(
            ShardSpec(capacity, 1, seed, spec.priority_exponent, spaces.frame_stack, tuple(spaces.parts))
        )
        # Short rounds keep the samples small and the priorities fresh.
        self._round_steps = settings.batch_size * max(1, 2 * rows_at_once(spaces) // settings.batch_size)

    def announce(self) -> None:
        super().announce()
        self._dataset.warn_of_missing_next_masks()

    def epoch(self, index: int) -> Iterator[Tally]:
        if not self._holds_all:
            for steps in self._fill():
                yield from self._learn(steps)
        else:
            yield from self._learn(self._dataset.steps if index else sum(self._fill()))

    def _fill(self) -> Iterator[int]:
        """Inserts the data in pieces that the replay can hold, and gives the size of each."""
        for rollout in self._dataset.windows(self._shard.table.capacity):
            self._shard.add(None, self._adder.add_whole(rollout))
            yield rollout.steps

    def _learn(self, steps: int) -> Iterator[Tally]:
        batch_size = self._settings.batch_size
        for first in range(0, steps, self._round_steps):
            share = min(self._round_steps, steps - first)
            sample = self._shard.sample(math.ceil(share / batch_size), batch_size)
            learned = self._learner.learn([sample], self._begin_round(share))
            if learned.priorities is not None:
                priorities = torch.as_tensor(learned.priorities).cpu().numpy()
                is_finite = np.isfinite(priorities)
                self._shard.table.update_priorities(sample.keys[is_finite], priorities[is_finite])
            yield self._finish_round(learned.metrics)
