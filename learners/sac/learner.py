"""SAC's objective. An update moves the critics, the actor, the temperature and then the targets."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.critic import Critic
from covey.actors.policies.policy import Tensors
from covey.common.state import Array, Columns, State
from covey.learners.algorithm import Progress
from covey.learners.losses import sac
from covey.learners.sac.policy import SACPolicy
from covey.learners.sac.settings import SAC
from covey.learners.sources.replay import Minibatch, rows_of
from covey.learners.update.target import TargetNetwork
from covey.learners.update.updater import Updater

TWIN_NOISE = 0.01


def _make_twin(twin: Critic, trained: Critic) -> None:
    """A copy, with a little of its own first weights, since equal critics would stay equal."""
    own = [parameter.detach().clone() for parameter in twin.layers.parameters()]
    twin.load_state_dict(trained.state_dict())
    for parameter, noise in zip(twin.layers.parameters(), own, strict=True):
        parameter.data += TWIN_NOISE * noise


class SACObjective:
    def __init__(
        self, settings: SAC, updater: Updater, generator: np.random.Generator, cloning_weight: float = 0
    ) -> None:
        self._settings, self._updater, self._generator = settings, updater, generator
        self._policy = policy = cast(SACPolicy, updater.policy)
        self._source, self._cloning_weight = settings.source(), cloning_weight
        # The twin is no part of the policy: it is checkpointed, but never sent to the actors.
        twin = Critic(settings.architecture(policy.spaces), policy.noise_size, max(1, settings.quantiles))
        if updater.starts_trained:  # The lower of two values counts, and a new critic's is noise.
            _make_twin(twin, policy.critic)
        if settings.has_memory:  # The actors store no state for a core that they do not have.
            twin.tower = policy.critic.tower
        self._critics = nn.ModuleList([policy.critic, twin])
        self._critic_optimizer = updater.add_optimizer("critics", policy.critic, twin)
        self._targets = TargetNetwork(self._critics)
        self._log = nn.ParameterDict({"temperature": torch.tensor(math.log(settings.initial_temperature))})
        self._temperature_optimizer = updater.add_optimizer("temperature", self._log, weight_decay=0)

    def begin_round(self, progress: Progress) -> None:
        """Nothing falls due by the round."""

    def judge(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor]:
        policy = self._policy
        features = policy.tower(policy.encode(inputs))
        is_typical, log_prob = policy.is_typical(features, action.reshape(-1, policy.noise_size))
        return is_typical, -self._temperature() * log_prob * policy.reward_scale()

    def prepare(self, batch: Columns, steps: Array) -> Columns:
        shape = (*batch["reward"].shape, self._policy.noise_size)
        return batch | {
            # Another algorithm may have recorded an action before it was clipped.
            "action": batch["action"].reshape(shape).clip(-1, 1),
            "weight": batch["weight"] * np.float32(shape[1] / steps),
            **{name: self._generator.standard_normal(shape, np.float32) for name in ("noise", "next_noise")},
        }

    def update(self, inputs: Tensors, batch: Tensors, context: Tensors) -> list[Tensors]:
        outputs, cut = [], self._source.cut
        for row in range(len(batch["reward"])):
            minibatch = [*(rows_of(group, row) for group in (inputs, batch, context)), self._temperature()]
            priority = self._critic_optimizer.step(self._critic_loss, *minibatch, cut=cut)["priority"]
            entropy = self._updater.step(self._actor_loss, *minibatch, cut=cut)["losses/entropy"]
            if self._settings.temperature is None:
                self._temperature_optimizer.step(self._temperature_loss, entropy)
            self._targets.polyak(self._settings.polyak_rate)
            outputs.append({"priority": priority[None]})
        return outputs

    def _temperature(self) -> Tensor:
        learned: Tensor = self._log["temperature"].detach().exp()
        fixed = self._settings.temperature
        return learned if fixed is None else torch.full_like(learned, fixed)

    def _values(
        self, critics: nn.ModuleList, steps: Minibatch, action: Tensor, is_next: bool = False
    ) -> list[Tensor]:
        encoders, features = self._policy.critic_encoders, steps.next if is_next else steps.now
        group = encoders.forward(steps.raw(encoders.by_name, is_next))
        return [critic(features(critic.tower), action, group=group) for critic in cast(list[Critic], critics)]

    def _critic_loss(
        self, inputs: Tensors, batch: Tensors, context: Tensors, temperature: Tensor
    ) -> tuple[Tensor, Tensors]:
        settings, policy = self._settings, self._policy
        steps = self._source(policy, settings, inputs, batch, context)

        def judge() -> tuple[Tensor, Tensor]:
            is_typical, log_prob = policy.is_typical(steps.now(policy.tower), batch["action"])
            return is_typical, -temperature * log_prob

        with torch.no_grad():
            action, log_prob = policy.sample(steps.next(policy.tower), batch["next_noise"])
            ahead = self._values(self._targets.network, steps, action, is_next=True)
            kept = settings.quantiles and 2 * (settings.quantiles - settings.dropped_quantiles)
            target = steps.returns(batch["reward"], sac.soft_value(ahead, log_prob, temperature, kept), judge)
        values = self._values(self._critics, steps, batch["action"])
        losses = batch["weight"] * sac.critic_loss(values, target, settings.quantiles > 0)
        loss = steps.share_of(losses.mean()) / 2
        means = torch.stack(values).mean(2)
        return loss, {
            "losses/critic_loss": loss,
            "losses/q_values": steps.mean(means.t()),
            "priority": steps.priorities((means - target.mean(1)).abs().mean(0)),
        }

    def _actor_loss(
        self, inputs: Tensors, batch: Tensors, context: Tensors, temperature: Tensor
    ) -> tuple[Tensor, Tensors]:
        """The gradient flows through the critics, which this step does not move."""
        steps = self._source(self._policy, self._settings, inputs, batch, context)
        action, log_prob = self._policy.sample(steps.now(self._policy.tower), batch["noise"])
        values = self._values(self._critics, steps, action)
        losses, value = sac.actor_loss(values, log_prob, temperature, self._settings.quantiles > 0)
        loss = steps.mean(losses)
        if self._cloning_weight:  # In proportion to the values, as in TD3+BC (Fujimoto and Gu, 2021).
            distance = steps.mean((action - batch["action"]).square())
            loss = loss + self._cloning_weight * steps.mean(value.detach().abs()) * distance
        entropy, temperature = -steps.mean(log_prob), steps.share_of(temperature)
        return loss, {"losses/actor_loss": loss, "losses/entropy": entropy, "charts/temperature": temperature}

    def _temperature_loss(self, entropy: Tensor) -> tuple[Tensor, Tensors]:
        """The temperature rises while the entropy is below its target."""
        target = self._settings.target_entropy * self._policy.noise_size
        return self._log["temperature"] * (entropy - target), {}

    def get_state(self) -> State:
        return {"targets": self._targets.get_state()}

    def set_state(self, state: State) -> None:
        self._targets.set_state(state["targets"])
