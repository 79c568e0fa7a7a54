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
from covey.actors.policies.policy import Policy, Tensors, to_tensors
from covey.common.state import Array, Columns, take
from covey.learners.adders import Segment, SegmentAdder
from covey.learners.algorithm import Learned
from covey.learners.data.dataset import Dataset
from covey.learners.fitter import Fitter
from covey.learners.ppo.settings import PPO
from covey.learners.returns import gae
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
        self._learner = settings.replace(epochs=1).learner(self.updater, generator)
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
        for rollout in self.dataset.windows():
            segment, progress = SegmentAdder().add(rollout), self.begin_round(rollout.steps)
            if epoch < self._clone_epochs:
                self._imitate(segment)
                yield Learned()
            else:
                segment = replace(segment, extras={"log_prob": self._behaviour(segment)})
                yield self._learner.learn([segment], progress)

    def _imitate(self, segment: Segment) -> None:
        """The value is learned alongside, so that the first clipped epoch has advantages to go by."""
        inputs, device = take(segment.inputs, np.s_[:, 0]), self.updater.device
        columns = {"action": segment.action[:, 0], "return": self._returns(segment, inputs)}
        order = self._generator.permutation(len(segment.action))
        for rows in np.array_split(order, math.ceil(len(order) / self._settings.minibatch_size)):
            batch = (to_tensors(take(part, rows), device) for part in (inputs, columns))
            self.updater.step(self._clone_loss, *batch)

    def _clone_loss(self, inputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensors]:
        log_prob, entropy, value = self._policy.assess(inputs, batch["action"])
        clone_loss, value_loss = -log_prob.mean(), (value - batch["return"]).square().mean()
        return clone_loss + self._settings.value_weight * value_loss, {
            "losses/clone_loss": clone_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropy.mean(),
        }

    def _returns(self, segment: Segment, inputs: Columns) -> Array:
        settings, truncated = self._settings, segment.truncated[:, 0]
        values = self._values(inputs)
        next_values = np.roll(values, -1)
        if truncated.any():
            next_values[truncated] = self._values(segment.bootstrap)
        reward, terminated = segment.reward[:, 0] / self._policy.reward_scale(), segment.terminated[:, 0]
        returns: Array = values + gae(
            reward, values, next_values, terminated, truncated, settings.gamma, settings.gae_lambda
        )
        return returns

    @torch.no_grad()
    def _values(self, inputs: Columns) -> Array:
        return torch.cat([self._policy.value(piece) for piece in self._pieces(inputs)]).cpu().numpy()

    @torch.no_grad()
    def _behaviour(self, segment: Segment) -> Array:
        """What ratios are taken against: the logged log-probability, or the clone's where there is none."""
        columns = take(segment.inputs | {"action": segment.action}, np.s_[:, 0])
        pieces = [self._clone.assess(piece, piece["action"])[0] for piece in self._pieces(columns)]
        cloned: Array = torch.cat(pieces).cpu().numpy()[:, None]
        logged = segment.extras.get("log_prob", cloned)
        return np.where(np.isnan(logged), cloned, np.maximum(logged, cloned - math.log(MAX_RATIO)))

    def _pieces(self, columns: Columns) -> Iterator[Tensors]:
        size = self._policy.spaces.inference_batch_size
        for first in range(0, len(next(iter(columns.values()))), size):
            yield to_tensors(take(columns, slice(first, first + size)), self.updater.device)
