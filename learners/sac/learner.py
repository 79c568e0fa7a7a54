"""SAC's update: the critics, then the actor, then the temperature, then the critics' targets."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.policy import Tensors
from covey.common.state import State, concatenate
from covey.learners.algorithm import Learned, Progress
from covey.learners.cuts import cut_sums
from covey.learners.losses import quantile_loss
from covey.learners.replay.spec import Sample, importance_weights
from covey.learners.sac.policy import Critic, SACPolicy
from covey.learners.sac.settings import SAC
from covey.learners.update.target import TargetNetwork
from covey.learners.update.updater import Updater


def _rows(shares: Sequence[dict[str, np.ndarray]], piece: slice) -> dict[str, np.ndarray]:
    return concatenate([{name: rows[piece] for name, rows in share.items()} for share in shares], axis=1)


class SACLearner:
    def __init__(
        self, settings: SAC, updater: Updater, generator: np.random.Generator, cloning_weight: float = 0
    ) -> None:
        self._settings, self._updater, self._generator = settings, updater, generator
        self._policy, self._cloning_weight = cast(SACPolicy, updater.policy), cloning_weight
        # The twin is no part of the policy: it is checkpointed, but never sent to the actors.
        twin = Critic(settings.architecture(self._policy.spaces), settings.quantiles)
        self._critics = nn.ModuleList([self._policy.critic, twin])
        self._critic_optimizer = updater.add_optimizer("critics", self._policy.critic, twin)
        self._targets = TargetNetwork(self._critics)
        self._log = nn.ParameterDict({"temperature": torch.tensor(math.log(settings.initial_temperature))})
        self._temperature_optimizer = updater.add_optimizer("temperature", self._log, weight_decay=0)

    def learn(self, data: Sequence[Sample], progress: Progress) -> Learned:
        if not data:  # The replay is still warming up.
            return Learned()
        settings, errors = self._settings, []
        data = [cut_sums(sample, self._policy, settings.gamma, self._is_typical) for sample in data]
        # Each shard gives its share of every minibatch: arrays are [updates, share, ...].
        items = concatenate([sample.items for sample in data], axis=1)
        exponent = progress.anneal(settings.importance_exponent, settings.importance_exponent_end)
        items["weight"] = importance_weights(data, exponent if settings.prioritized else 0.0)
        items["reward"] = items["reward"] / np.float32(self._policy.reward_scale())
        # Another algorithm may have recorded an action before it was clipped.
        items["action"] = items["action"].reshape(*items["reward"].shape, -1).clip(-1, 1)
        for name in ("noise", "next_noise"):
            items[name] = self._generator.standard_normal(items["action"].shape, np.float32)
        shares = [sample.inputs for sample in data], [sample.next_inputs for sample in data], [items]
        for piece in self._updater.upload_slices(*shares[0]):  # A round of images is large.
            uploaded = self._updater.upload(*(_rows(group, piece) for group in shares))
            for update in range(len(uploaded[2]["reward"])):
                minibatch = ({name: rows[update] for name, rows in group.items()} for group in uploaded)
                errors.append(self._update(*minibatch))
        if not settings.prioritized:
            return Learned()
        return Learned({"replay/importance_exponent": exponent}, torch.stack(errors))

    def _is_typical(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each action is among the policy's likeliest 95% or so, and its entropy bonus."""
        size = self._policy.noise_size
        noise, log_prob = self._policy.noise_for(self._policy.encode(inputs), action.reshape(-1, size))
        # Two standard deviations above the mean of a chi-squared distribution.
        is_typical = noise.square().sum(1) <= size + 2 * math.sqrt(2 * size)
        return is_typical, -self._temperature() * log_prob * self._policy.reward_scale()

    def _update(self, inputs: Tensors, next_inputs: Tensors, batch: Tensors) -> Tensor:
        """Returns the TD errors."""
        errors = self._critic_optimizer.step(
            self._critic_loss, inputs, next_inputs, batch, self._temperature()
        )["error"]
        entropy = self._updater.step(self._actor_loss, inputs, batch, self._temperature())["losses/entropy"]
        if self._settings.temperature is None:
            self._temperature_optimizer.step(self._temperature_loss, entropy)
        self._targets.polyak(self._settings.polyak_rate)
        return errors

    def _temperature(self) -> Tensor:
        learned: Tensor = self._log["temperature"].detach().exp()
        fixed = self._settings.temperature
        return learned if fixed is None else torch.full_like(learned, fixed)

    def _critic_loss(
        self, inputs: Tensors, next_inputs: Tensors, batch: Tensors, temperature: Tensor
    ) -> tuple[Tensor, Tensors]:
        settings = self._settings
        with torch.no_grad():
            after = self._policy.encode(next_inputs)
            action, log_prob = self._policy.sample(after, batch["next_noise"])
            next_values = torch.cat([critic(after, action) for critic in self._targets.network], 1)
            # Against overestimation: the lower critic, or the lower quantiles (Kuznetsov et al., 2020).
            if settings.quantiles:
                next_values = next_values.sort(1).values[
                    :, : 2 * (settings.quantiles - settings.dropped_quantiles)
                ]
            else:
                next_values = next_values.amin(1, keepdim=True)
            soft_values = next_values - temperature * log_prob.unsqueeze(1)
            target = batch["reward"].unsqueeze(1) + batch["discount"].unsqueeze(1) * soft_values
        encoded = self._policy.encode(inputs)
        values = [critic(encoded, batch["action"]) for critic in self._critics]
        losses = [
            quantile_loss(own, target) if settings.quantiles else (own - target).square().squeeze(1)
            for own in values
        ]
        loss = (batch["weight"] * (losses[0] + losses[1])).mean() / 2
        means = torch.stack(values).mean(2)
        error = (means - target.mean(1)).abs().mean(0)
        return loss, {"losses/critic_loss": loss, "losses/q_values": means.mean(), "error": error}

    def _actor_loss(self, inputs: Tensors, batch: Tensors, temperature: Tensor) -> tuple[Tensor, Tensors]:
        """The gradient flows through the critics, which this step does not move."""
        encoded = self._policy.encode(inputs)
        action, log_prob = self._policy.sample(encoded, batch["noise"])
        values = torch.cat([critic(encoded, action) for critic in self._critics], 1)
        value = values.mean(1) if self._settings.quantiles else values.amin(1)
        loss = (temperature * log_prob - value).mean()
        if self._cloning_weight:  # In proportion to the values, as in TD3+BC (Fujimoto and Gu, 2021).
            distance = (action - batch["action"]).square().mean()
            loss = loss + self._cloning_weight * value.detach().abs().mean() * distance
        return loss, {
            "losses/actor_loss": loss,
            "losses/entropy": -log_prob.mean(),
            "charts/temperature": temperature,
        }

    def _temperature_loss(self, entropy: Tensor) -> tuple[Tensor, Tensors]:
        """The temperature rises while the entropy is below its target."""
        target = self._settings.target_entropy * self._policy.noise_size
        return self._log["temperature"] * (entropy - target), {}

    def get_state(self) -> State:
        return {"targets": self._targets.get_state()}

    def set_state(self, state: State) -> None:
        self._targets.set_state(state["targets"])
