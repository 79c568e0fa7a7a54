"""PPO (Schulman et al., 2017): its settings and its parts. The learning itself is in `learner`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from covey.actors.noise import ColouredNoise, NoiseSource
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.settings import FIXED, INITIAL, Count, Real
from covey.common.state import Array
from covey.learners.adders import SegmentAdder
from covey.learners.algorithm import OF_THE_WEIGHTS, FitSettings, Fraction, Learner, Progress
from covey.learners.memory import MemorySettings

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy
    from covey.learners.data.dataset import Dataset
    from covey.learners.sources.dataset import Fitter
    from covey.learners.update.updater import Updater

UPDATES_TO_COMPILE = 20_000
"""By then compiled updates have won back a cold compile, even of the smallest network."""
INITIAL_STD, INITIAL_STD_OF_MANY, MANY = 0.5, 0.3, 4
"""A body with many joints is thrown over by their summed noise, and settles on a poor gait."""
NOISE_EXPONENT = 0.5
BOX_GAE_LAMBDA = 0.9
EARLY_ENTROPY_WEIGHT = 0.3
EARLY_ENTROPY_STEPS = 100_000
"""The longest that the early bonus lasts, so that a long run loses little of its budget to it."""
CLONE_UPDATES = 10_000
"""A clone is right on most rows long before it is on the few that decide an episode."""


class PPOFitSettings(FitSettings):
    online_only: ClassVar[tuple[str, ...]] = (
        "target_kl",
        "vtrace",
        "central_value",
        "early_entropy_weight",
        "noise_exponent",
    )

    clone_epochs: Annotated[Count, Field(ge=1, le=1_000_000)] | None = None
    """Passes that clone the logged actions. Default: enough for 10,000 updates, from 2 to 2,000."""

    def sized(self, algorithm: PPO, steps: int) -> Self:
        enough = math.ceil(CLONE_UPDATES / math.ceil(steps / algorithm.minibatch_size))
        return self.replace(clone_epochs=self.clone_epochs or min(2_000, max(2, enough)))


class PPO(MemorySettings):
    """Proximal policy optimization, for Discrete, MultiDiscrete, MultiBinary and Box actions."""

    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 200_000, "envs_per_actor": 16, "rollout_steps": 64}
    async_defaults: ClassVar[Mapping[str, Any]] = {"lag": 4}
    tuning_defaults: ClassVar[Mapping[str, Any]] = {"early_entropy_weight": 0.0}
    fit_settings: ClassVar[type[FitSettings] | None] = PPOFitSettings
    takes_float64: ClassVar[bool] = True
    takes_tensors: ClassVar[bool] = True
    supports_memory: ClassVar[bool] = True

    layer_norm: bool = True
    normalize_rewards: bool = True
    sequence_length: Annotated[int, FIXED] = 32
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 for one step, 1 for the whole return. With Box actions, 0.9."""
    vtrace: bool = False
    """Correct returns and advantages for how far the policy has moved since a rollout, by V-trace."""
    epochs: Annotated[Count, Field(ge=1, le=1_000)] = 8
    """Passes over each round's data."""
    minibatch_size: Annotated[Count, Field(ge=1, le=10**7)] = 256
    """The most rows in one update. A round is split into equal minibatches."""
    clip: Annotated[Real, Field(gt=0, le=10)] = 0.2
    """How far the probability ratio may move from 1 before it stops paying."""
    anneal_clip_to: Fraction = 1.0
    """The clip range falls linearly to this fraction of itself over anneal_steps."""
    value_clip: Annotated[Real, Field(ge=0)] = 0.0
    """How far a value may move in one round before it stops paying; 0 for no limit."""
    value_weight: Annotated[Real, Field(ge=0)] = 0.5
    """The weight of the value's squared error in the loss."""
    entropy_weight: Annotated[Real, Field(ge=0)] = 0.0
    """The weight of the entropy bonus."""
    early_entropy_weight: Annotated[Real, Field(ge=0)] | None = None
    """A further bonus that falls to 0 over a quarter of anneal_steps, or 100k if that is less. Default: 0.3
    for discrete actions, unless you set entropy_weight or turn normalize_advantages off."""
    normalize_advantages: bool = True
    """Standardize the advantages of each round."""
    target_kl: Annotated[Real, Field(ge=0)] = 0.0
    """Skip a round's remaining epochs once an epoch's mean KL divergence is above this; 0 for never."""
    shared_tower: Annotated[bool, OF_THE_WEIGHTS] = False
    """One network for the policy and the value, in place of one each."""
    central_value: Annotated[bool, FIXED] = False
    """In a PettingZoo env, take advantages from a critic that also sees the env's state(), as MAPPO does."""
    initial_std: Annotated[Real | None, Field(gt=0, le=100), INITIAL] = None
    """For Box actions, the Gaussian's spread at the start, where [-1, 1] spans the bounds. Default: 0.5,
    and 0.3 with four dimensions or more."""
    noise_exponent: Annotated[Real | None, Field(ge=0, le=4)] = None
    """How far exploration noise is correlated in time: 0 for white noise, and 1 for pink. Default: 0.5 if
    all actions are a Box, and else 0."""

    def fit(self, spaces: Spaces, anneal_steps: int) -> Self:
        if self.initial_std not in (None, 1) and not spaces.actions.has_box:
            raise ConfigError(
                "initial_std has no effect unless the actions are a Box, or hold one. Leave it out."
            )
        if self.needs_state() and not spaces.state_size:
            raise ConfigError("central_value is for PettingZoo envs, which have a state(). Leave it out.")
        if spaces.actions.has_box:
            colour = self.noise_exponent
            colour = NOISE_EXPONENT * (spaces.actions.choices is None) if colour is None else colour
            decay = self.gae_lambda if self._is_chosen("gae_lambda", PPO) else BOX_GAE_LAMBDA
            std = self.initial_std or (INITIAL_STD if spaces.actions.box_size < MANY else INITIAL_STD_OF_MANY)
            return self.replace(initial_std=std, noise_exponent=colour, gae_lambda=decay)
        is_open = self.early_entropy_weight is None and not self._is_chosen("entropy_weight", PPO)
        if is_open and self.normalize_advantages:
            return self.replace(early_entropy_weight=EARLY_ENTROPY_WEIGHT)
        return self

    def early_entropy(self, progress: Progress) -> float:
        """Without it, a policy settles on the first thing that pays, and never finds what pays more."""
        length = min(progress.anneal_steps / 4, EARLY_ENTROPY_STEPS)
        return (self.early_entropy_weight or 0.0) * max(0.0, 1 - progress.steps / length)

    def defaults_for(self, envs: int, rollout_steps: int | None) -> dict[str, Any]:
        """As many rounds and updates as with few envs, on short rollouts and large minibatches."""
        rollout_steps = rollout_steps or 24
        size = envs * rollout_steps
        return {"rollout_steps": rollout_steps, "minibatch_size": math.ceil(size / 4), "steps": 200 * size}

    def noise(self, normal: NoiseSource, envs: Array) -> NoiseSource:
        return ColouredNoise(normal, self.noise_exponent) if self.noise_exponent else normal

    def needs_state(self) -> bool:
        return self.central_value

    def repays_compiling(self, steps: int) -> bool:
        return steps * self.epochs / self.minibatch_size >= UPDATES_TO_COMPILE

    def adder(self, spaces: Spaces, streams: Array) -> SegmentAdder:
        return SegmentAdder(self.sequence_length, self.previous_size(spaces))

    def policy(self, spaces: Spaces) -> Policy:
        from covey.actors.policies.actor_critic import ActorCritic

        return ActorCritic(self.architecture(spaces), self.shared_tower, self.initial_std or INITIAL_STD)

    def learner(self, updater: Updater, generator: np.random.Generator) -> Learner:
        from covey.learners.ppo.learner import PPOLearner

        return PPOLearner(self, updater, generator)

    def fitter(
        self, settings: PPOFitSettings, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> Fitter:
        from covey.learners.ppo.fitter import PPOFitter

        return PPOFitter(self, policy, dataset, generator, **settings.values())
