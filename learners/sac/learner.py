"""SAC's objective. An update moves the critics, and every few move the targets, actor and temperature."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.critic import BatchNorm, Critic, Norm
from covey.actors.policies.networks import DefaultNetwork
from covey.actors.policies.policy import Tensors
from covey.common.state import Array, Columns, State
from covey.learners.algorithm import Progress
from covey.learners.losses import categorical, offline, sac
from covey.learners.sac.policy import SACPolicy
from covey.learners.sac.settings import SAC
from covey.learners.sources.replay import Minibatch, periods, rows_of
from covey.learners.update.target import TargetNetwork
from covey.learners.update.updater import Updater

TWIN_NOISE = 0.01
STATISTICS_EVERY = 24
"""Updates after which batch norm's statistics take in a minibatch, as `STATISTICS_SHARE` of themselves."""
STATISTICS_SHARE = 0.25


Judge = Callable[[], tuple[Tensor, Tensor]]


class _Errors(NamedTuple):
    losses: Tensor
    """The sum of both critics', [rows]."""
    means: Tensor
    """Each critic's value, [rows, 2]."""
    target: Tensor
    """Its mean, [rows]."""


def _make_twin(twin: Critic, trained: Critic) -> None:
    """A copy, with a little of its own first weights, since equal critics would stay equal."""
    own = [parameter.detach().clone() for parameter in twin.layers.parameters()]
    twin.load_state_dict(trained.state_dict())
    for parameter, noise in zip(twin.layers.parameters(), own, strict=True):
        parameter.data += TWIN_NOISE * noise


def _normalized_weights(*networks: nn.Module) -> list[Tensor]:
    """Those of covey's own hidden layers that a norm follows, which hides their size."""
    return [
        layer.weight
        for network in networks
        for layer, after in itertools.pairwise(network.children())
        if isinstance(layer, nn.Linear) and isinstance(after, nn.LayerNorm | BatchNorm)
    ]


@torch.no_grad()
def _to_unit_norm(weights: list[Tensor]) -> None:
    """Weights that grow would turn each step into a smaller one, until the network can hardly learn."""
    for weight in weights:
        weight.div_(torch.linalg.vector_norm(weight, dim=1, keepdim=True))


class SACObjective:
    def __init__(
        self, settings: SAC, updater: Updater, generator: np.random.Generator, cloning_weight: float = 0
    ) -> None:
        self._settings, self._updater, self._generator = settings, updater, generator
        self._policy = policy = cast(SACPolicy, updater.policy)
        self._source, self._cloning_weight = settings.source(), cloning_weight
        # The twin is no part of the policy: it is checkpointed, but never sent to the actors.
        twin = policy.new_critic(settings.architecture(policy.spaces))
        if updater.starts_trained:  # The lower of two values counts, and a new critic's is noise.
            _make_twin(twin, policy.critic)
        if settings.has_memory:  # The actors store no state for a core that they do not have.
            twin.tower = policy.critic.tower
        self._critics = nn.ModuleList([policy.critic, twin])
        self._critic_optimizer = updater.add_optimizer("critics", policy.critic, twin)
        self._targets = TargetNetwork(self._critics)
        self._log = nn.ParameterDict({"temperature": torch.tensor(math.log(settings.initial_temperature))})
        self._temperature_optimizer = updater.add_optimizer(
            "temperature",
            self._log,
            learning_rate=min(10, settings.learning_rate * settings.actor_every),
            weight_decay=0,
        )
        hidden = policy.tower.layers if isinstance(policy.tower, DefaultNetwork) else policy.layers
        self._unit_critic, self._unit_actor = (
            _normalized_weights(*layers) if settings.unit_weights else []
            for layers in ((policy.critic.layers, twin.layers), (hidden,))
        )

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
        optimizer, groups, outputs = self._critic_optimizer, (inputs, batch, context), []
        for span, is_whole in periods(len(batch["reward"]), optimizer.updates, self._settings.actor_every):
            stacked, temperature = (rows_of(group, span) for group in groups), self._temperature()
            outputs.append(
                optimizer.steps(self._critic_loss, *stacked, shared=[temperature], cut=self._source.cut)
            )
            if is_whole:
                self._follow_the_critics(*(rows_of(group, span.stop - 1) for group in groups), temperature)
        return outputs

    def _follow_the_critics(self, *minibatch: Any) -> None:
        settings, updates = self._settings, self._critic_optimizer.updates
        _to_unit_norm(self._unit_critic)
        self._targets.polyak(1 - (1 - settings.polyak_rate) ** settings.actor_every)
        is_first = updates == settings.actor_every
        if settings.is_categorical and (is_first or updates % STATISTICS_EVERY < settings.actor_every):
            self._absorb(
                self._source(self._policy, settings, *minibatch[:3]), 1.0 if is_first else STATISTICS_SHARE
            )
        entropy = self._updater.step(self._actor_loss, *minibatch, cut=self._source.cut)["losses/entropy"]
        _to_unit_norm(self._unit_actor)
        if settings.temperature is None:
            self._temperature_optimizer.step(self._temperature_loss, entropy)

    @torch.no_grad()
    def _absorb(self, steps: Minibatch, share: float) -> None:
        """Outside the loss and on a whole minibatch, so that several learners keep the same statistics."""
        action, _ = self._policy.sample(steps.next(self._policy.tower), steps.batch["next_noise"])
        self._jointly(self._critics, steps, action, functools.partial(BatchNorm.absorb, share=share))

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

    def _jointly(
        self, critics: nn.ModuleList, steps: Minibatch, next_action: Tensor, norm: Norm = BatchNorm.in_batch
    ) -> list[tuple[Tensor, ...]]:
        """Each critic's outputs for the steps and for their successors. Batch norm needs both in one batch,
        or the policy's actions would be far out for it (Bhatt et al., 2024).
        """
        encoders, goes_on, outputs = self._policy.critic_encoders, steps.batch["discount"] > 0, []

        def joined(now: Tensor, after: Tensor) -> Tensor:
            """What follows an episode's end can be anything, and must not sway the statistics."""
            return torch.cat([now, torch.where(goes_on.view(-1, *[1] * (now.ndim - 1)), after, now).detach()])

        groups = (encoders.forward(steps.raw(encoders.by_name, is_next)) for is_next in (False, True))
        group, actions = list(map(joined, *groups)), joined(steps.batch["action"], next_action)
        for critic in cast(list[Critic], critics):
            now = steps.now(critic.tower)
            with torch.no_grad():
                after = steps.next(critic.tower)
            outputs.append(critic(joined(now, after), actions, group=group, norm=norm).chunk(2))
        return outputs

    def _critic_loss(
        self, inputs: Tensors, batch: Tensors, context: Tensors, temperature: Tensor
    ) -> tuple[Tensor, Tensors]:
        settings, policy = self._settings, self._policy
        steps = self._source(policy, settings, inputs, batch, context)

        @functools.cache
        def judge() -> tuple[Tensor, Tensor]:
            is_typical, log_prob = policy.is_typical(steps.now(policy.tower), batch["action"])
            return is_typical, -temperature * log_prob

        with torch.no_grad():
            action, log_prob = policy.sample(steps.next(policy.tower), batch["next_noise"])
        errors = self._categorical_errors if settings.is_categorical else self._plain_errors
        losses, means, target = errors(steps, action, temperature * log_prob.unsqueeze(1), judge)
        loss = steps.share_of((batch["weight"] * losses).mean()) / 2
        return loss, {
            "losses/critic_loss": loss,
            "losses/q_values": steps.mean(means),
            "priority": steps.priorities((means - target.unsqueeze(1)).abs().mean(1)),
        }

    def _plain_errors(self, steps: Minibatch, next_action: Tensor, cost: Tensor, judge: Judge) -> _Errors:
        """`cost` [rows, 1] is the entropy bonus of `next_action`, negated."""
        settings = self._settings
        with torch.no_grad():
            ahead = self._values(self._targets.network, steps, next_action, is_next=True)
            kept = settings.quantiles and 2 * (settings.quantiles - settings.dropped_quantiles)
            target = steps.returns(steps.batch["reward"], sac.lower_value(ahead, kept) - cost, judge)
        values = self._values(self._critics, steps, steps.batch["action"])
        losses = sac.critic_loss(values, target, settings.quantiles > 0)
        return _Errors(losses, torch.stack(values, 1).mean(2), target.mean(1))

    def _categorical_errors(
        self, steps: Minibatch, next_action: Tensor, cost: Tensor, judge: Judge
    ) -> _Errors:
        atoms, values_of = cast(Tensor, self._policy.atoms), self._policy.values_of
        with torch.no_grad():
            first, second = (after for _, after in self._jointly(self._targets.network, steps, next_action))
            lower = torch.where(values_of(first) <= values_of(second), first, second).softmax(1)
            returns = steps.returns(steps.batch["reward"], atoms - cost, judge)
            target = categorical.projected(returns, steps.at_bootstrap(lower, judge), atoms)
        first, second = (now for now, _ in self._jointly(self._critics, steps, next_action))
        losses = categorical.cross_entropy(first, target) + categorical.cross_entropy(second, target)
        means = torch.cat([values_of(first.detach()), values_of(second.detach())], 1)
        return _Errors(losses, means, (target * atoms).sum(1))

    def _actor_loss(
        self, inputs: Tensors, batch: Tensors, context: Tensors, temperature: Tensor
    ) -> tuple[Tensor, Tensors]:
        """The gradient flows through the critics, which this step does not move."""
        steps = self._source(self._policy, self._settings, inputs, batch, context)
        policy, features = self._policy, steps.now(self._policy.tower)
        action, log_prob = policy.sample(features, batch["noise"])
        values = [policy.values_of(outputs) for outputs in self._values(self._critics, steps, action)]
        losses, value = sac.actor_loss(values, log_prob, temperature, self._settings.quantiles > 0)
        loss = steps.mean(losses)
        if self._cloning_weight:
            (slope,) = torch.autograd.grad(value.sum(), action, retain_graph=True)
            distance = steps.mean((policy.greedy(features) - batch["action"]).square())
            pull = offline.cloning_pull(steps.mean(slope.square()), distance, self._cloning_weight)
            loss = loss + policy.noise_size * pull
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
