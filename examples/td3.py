"""TD3 (Fujimoto et al., 2018), as a replay algorithm of your own, for bounded Box actions.

    covey train examples/td3.py:TD3 Pendulum-v1

It shows a policy of your own, a second optimizer, target networks and an offline fitter.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import Field
from torch import Tensor, nn

from covey import ConfigError
from covey.extend import (
    Algorithm,
    Architecture,
    Count,
    Dataset,
    FitSettings,
    Fraction,
    Learned,
    NStepAdder,
    Policy,
    Progress,
    ReplayFitter,
    ReplaySpec,
    Sample,
    Spaces,
    State,
    TargetNetwork,
    Tensors,
    Updater,
    concatenate,
)


class Critic(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.tower = architecture.tower()
        width = self.tower.width + architecture.spaces.actions.size
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, encoded: list[Tensor], action: Tensor) -> Tensor:
        return self.head(torch.cat([self.tower(encoded), action], 1)).squeeze(1)


class TD3Policy(Policy):
    """It holds one of the two critics, for `value`. Covey maps actions in [-1, 1] to the env's bounds."""

    def __init__(self, architecture: Architecture, exploration_std: float) -> None:
        super().__init__(architecture)
        self.exploration_std = exploration_std
        self.tower, self.critic = architecture.tower(), Critic(architecture)
        self.head = nn.Linear(self.tower.width, self.spaces.actions.size)

    def best_action(self, encoded: list[Tensor]) -> Tensor:
        return self.head(self.tower(encoded)).tanh()

    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        return normal * self.exploration_std

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        return (self.best_action(self.encode(inputs)) + noise).clamp(-1, 1), {}

    def value(self, inputs: Tensors) -> Tensor:
        encoded = self.encode(inputs)
        return self.critic(encoded, self.best_action(encoded))


class TD3FitSettings(FitSettings):
    online_only: ClassVar[tuple[str, ...]] = ("exploration_std", "samples_per_insert")

    epochs: Annotated[Count, Field(ge=1)] = 50
    """Each draws as many samples as the data has steps."""


class TD3(Algorithm):
    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 30_000, "envs_per_actor": 8, "rollout_steps": 16}
    fixed_settings: ClassVar[tuple[str, ...]] = (*Algorithm.fixed_settings, "gamma")
    fit_settings: ClassVar[type[FitSettings]] = TD3FitSettings
    takes_float64: ClassVar[bool] = True

    normalize_rewards: bool = True
    exploration_std: Fraction = 0.3
    """The spread of the actors' noise, where [-1, 1] spans the bounds."""
    polyak_rate: Fraction = 0.01
    """The share of the online weights that enters the targets at each update of the actor."""
    samples_per_insert: Annotated[Count, Field(ge=1)] = 32
    """How often a transition is replayed, on average."""

    def fit(self, spaces: Spaces, anneal_steps: int) -> Self:
        if not (isinstance(spaces.action_space, Box) and spaces.action_space.is_bounded()):
            raise ConfigError(f"TD3 needs bounded Box actions, and this env has {spaces.action_space}.")
        return self

    def policy(self, spaces: Spaces) -> TD3Policy:
        return TD3Policy(self.architecture(spaces), self.exploration_std)

    def replay(self) -> ReplaySpec:
        return ReplaySpec(100_000, batch_size=128, samples_per_insert=self.samples_per_insert, warmup=256)

    def adder(self, spaces: Spaces, streams: np.ndarray) -> NStepAdder:
        return NStepAdder(streams, 3, self.gamma, spaces.frame_stack, stacked=tuple(spaces.parts))

    def learner(self, updater: Updater, generator: np.random.Generator) -> "TD3Learner":
        return TD3Learner(self, updater)

    def fitter(
        self, settings: TD3FitSettings, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> ReplayFitter:
        return ReplayFitter(self, Updater(policy, self), dataset, settings.epochs, generator)


class TD3Learner:
    def __init__(self, settings: TD3, updater: Updater) -> None:
        self.settings, self.updater, self.policy = settings, updater, updater.policy
        # The twin is no part of the policy: it is checkpointed, but never sent to the actors.
        self.twin = Critic(settings.architecture(self.policy.spaces))
        self.critics = updater.add_optimizer("critics", self.policy.critic, self.twin)
        self.targets = {"policy": TargetNetwork(self.policy), "twin": TargetNetwork(self.twin)}

    def learn(self, data: Sequence[Sample], progress: Progress) -> Learned:
        if not data:  # The replay is still warming up.
            return Learned()
        # Each shard gives its share of every minibatch: arrays are [updates, share, ...].
        inputs, next_inputs, items = (
            concatenate([getattr(sample, name) for sample in data], axis=1)
            for name in ("inputs", "next_inputs", "items")
        )
        items["reward"] = items["reward"] / np.float32(self.policy.reward_scale())
        uploaded = self.updater.upload(inputs, next_inputs, items)
        for update in range(len(items["reward"])):
            minibatch = [{name: column[update] for name, column in group.items()} for group in uploaded]
            self.critics.step(self.critic_loss, *minibatch)
            if self.critics.updates % 2 == 0:
                self.updater.step(self.actor_loss, minibatch[0])
                for target in self.targets.values():
                    target.polyak(self.settings.polyak_rate)
        return Learned()

    def critic_loss(self, inputs: Tensors, next_inputs: Tensors, items: Tensors) -> tuple[Tensor, Tensors]:
        old_policy, old_twin = self.targets["policy"].network, self.targets["twin"].network
        after = self.policy.encode(next_inputs)
        action = old_policy.best_action(after)
        action = (action + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
        next_value = torch.minimum(old_policy.critic(after, action), old_twin(after, action))
        target = items["reward"] + items["discount"] * next_value
        encoded = self.policy.encode(inputs)
        values = torch.stack([critic(encoded, items["action"]) for critic in (self.policy.critic, self.twin)])
        loss = (values - target).square().mean()
        return loss, {"losses/critic_loss": loss}

    def actor_loss(self, inputs: Tensors) -> tuple[Tensor, Tensors]:
        """The gradient flows through the critic, which this step does not move."""
        loss = -self.policy.value(inputs).mean()
        return loss, {"losses/actor_loss": loss}

    def get_state(self) -> State:
        return {name: target.get_state() for name, target in self.targets.items()}

    def set_state(self, state: State) -> None:
        for name, target in self.targets.items():
            target.set_state(state[name])
