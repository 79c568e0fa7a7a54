"""PPO on recorded experience: first clone the logged actions, then improve on them within the clip range."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.policy import Policy, Tensors, in_batches
from covey.common.state import Array
from covey.learners.adders import SegmentAdder
from covey.learners.algorithm import Learned
from covey.learners.data.dataset import Dataset
from covey.learners.losses.offline import cloning_loss
from covey.learners.ppo.settings import PPO
from covey.learners.returns import gae
from covey.learners.sources.dataset import Fitter
from covey.learners.sources.rollout import RolloutSource, flat_rows, select
from covey.learners.update.updater import Updater

log = logging.getLogger("covey")

MAX_RATIO = 10.0
"""The most that the clone's probability may be over the logged one, or a few rare actions dominate."""


class PPOFitter(Fitter):
    def __init__(
        self,
        settings: PPO,
        policy: Policy,
        dataset: Dataset,
        generator: np.random.Generator,
        clone_epochs: int,
    ) -> None:
        super().__init__(settings, Updater(policy, settings), dataset, clone_epochs + settings.epochs)
        self._settings, self._generator, self._clone_epochs = settings, generator, clone_epochs
        self._policy = cast(ActorCritic, policy)
        # Its advantages come from the value that cloning has taught, and so from no privileged critic.
        one_epoch = settings.replace(epochs=1, early_entropy_weight=0, critic_only=())
        self._learner = one_epoch.learner(self.updater, generator)
        self._clone = self._policy

    def announce(self) -> None:
        super().announce()
        if self.dataset.unlogged:
            log.info(
                "%s steps have no log-probability, or an action that may have been clipped. Their ratios are "
                "taken against the clone.",
                f"{self.dataset.unlogged:,}",
            )

    def learn(self, epoch: int) -> Iterator[Learned]:
        if epoch == self._clone_epochs:
            self._clone = copy.deepcopy(self._policy)
        adder = SegmentAdder(
            self._settings.sequence_length, self._settings.previous_size(self.dataset.spaces)
        )
        for rollout in self.windows():
            source, progress = RolloutSource(adder.add(rollout)), self.begin_round(rollout.steps)
            (inputs,) = self.updater.upload(source.inputs | flat_rows({"action": source.segment.action}))
            if epoch < self._clone_epochs:
                self._imitate(source, inputs)
                yield Learned()
            else:
                segment = replace(source.segment, extras={"log_prob": self._behaviour(source, inputs)})
                yield self._learner.learn([segment], progress)

    def _imitate(self, source: RolloutSource, inputs: Tensors) -> None:
        """The value is learned alongside, so that the first clipped epoch has advantages to go by."""
        rows = {"return": self._returns(source, inputs), "valid": source.segment.valid.ravel()}
        (length, count), (batch,) = source.sequences.shape, self.updater.upload(rows)
        minibatches = math.ceil(count / max(1, self._settings.minibatch_size // length))
        for chosen in np.array_split(self._generator.permutation(count), minibatches):
            index = torch.tensor(source.sequences[:, chosen], device=self.updater.device)
            self.updater.step(self._clone_loss, select(inputs, index), select(batch, index))

    def _clone_loss(self, inputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensors]:
        log_prob, entropy, value = self._policy.assess(inputs, inputs["action"])
        by_row = (*cloning_loss(log_prob, value, batch["return"]), entropy)
        clone_loss, value_loss, entropy = (
            (one * batch["valid"]).sum() / batch["valid"].sum() for one in by_row
        )
        return clone_loss + self._settings.value_weight * value_loss, {
            "losses/clone_loss": clone_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropy,
        }

    @torch.no_grad()
    def _returns(self, source: RolloutSource, inputs: Tensors) -> Array:
        settings, policy, segment = self._settings, self._policy, source.segment
        values = source.evaluate(policy.value, inputs, policy.spaces).cpu().numpy()
        reward, terminated = segment.reward[:, 0] / policy.reward_scale(), segment.terminated[:, 0]
        truncated = segment.truncated[:, 0]
        next_values = np.roll(values, -1)
        if truncated.any():
            (bootstrap,) = self.updater.upload(segment.bootstrap)
            next_values[truncated] = in_batches(policy.value, bootstrap, policy.spaces).cpu().numpy()
        returns: Array = values + gae(
            reward, values, next_values, terminated, truncated, settings.gamma, settings.gae_lambda
        )
        return returns

    def _behaviour(self, source: RolloutSource, inputs: Tensors) -> Array:
        """What ratios are taken against: the logged log-probability, or the clone's where there is none."""
        spaces = self._policy.spaces
        log_prob = source.evaluate(lambda rows: self._clone.assess(rows, rows["action"])[0], inputs, spaces)
        cloned: Array = log_prob.cpu().numpy()[:, None]
        logged = source.segment.extras.get("log_prob", cloned)
        return np.where(np.isnan(logged), cloned, np.maximum(logged, cloned - math.log(MAX_RATIO)))
