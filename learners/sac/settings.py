"""SAC (Haarnoja et al., 2018): its settings and its parts. The learning itself is in `learner`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.settings import Count, Real
from covey.common.state import Array
from covey.learners.adders import NStepAdder
from covey.learners.algorithm import Algorithm, FitSettings, Fraction, Learner
from covey.learners.replay.spec import ReplaySpec

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy
    from covey.learners.data.dataset import Dataset
    from covey.learners.fitter import Fitter
    from covey.learners.update.updater import Updater

UPDATES_TO_COMPILE = 15_000
"""By then compiled updates have won back a cold compile."""
MAX_ENTROPY = 0.68
"""The most that a squashed Gaussian has in one dimension. A uniform draw from [-1, 1] has log 2."""


class SACFitSettings(FitSettings):
    online_only: ClassVar[tuple[str, ...]] = ("samples_per_insert", "warmup_steps")

    epochs: Annotated[Count, Field(ge=1, le=1_000_000)] | None = None
    """Each draws as many samples as the data has steps. Default: enough for 5,000 updates, from 2 to 500."""
    cloning_weight: Annotated[Real, Field(ge=0, le=1_000)] = 0.4
    """How strongly the policy is held to the recorded actions; 0 for plain SAC."""

    def sized(self, algorithm: SAC, steps: int) -> Self:
        enough = math.ceil(5_000 / math.ceil(steps / algorithm.batch_size))
        return self.replace(epochs=self.epochs or min(500, max(2, enough)))


class SAC(Algorithm):
    """Soft actor-critic from replay, for Box actions with bounds."""

    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 50_000, "envs_per_actor": 4, "rollout_steps": 8}
    fixed_settings: ClassVar[tuple[str, ...]] = (
        *Algorithm.fixed_settings,
        *("gamma", "n_step", "prioritized", "quantiles"),
    )
    initial_settings: ClassVar[tuple[str, ...]] = ("initial_temperature",)
    fit_settings: ClassVar[type[FitSettings] | None] = SACFitSettings
    takes_float64: ClassVar[bool] = True

    max_grad_norm: float = 0.0
    adam_epsilon: float = 1e-8
    hidden: tuple[int, ...] = (256, 256)
    layer_norm: bool = True
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    normalize_rewards: bool = True
    batch_size: Annotated[Count, Field(ge=1, le=65_536)] = 256
    """Transitions in one update."""
    replay_capacity: Annotated[Count, Field(ge=1, le=10**10)] = 300_000
    """Transitions that all shards together hold."""
    samples_per_insert: Annotated[Real, Field(gt=0, le=100_000)] = 256.0
    """How often a transition is replayed, on average. At batch_size, that is one update a step."""
    warmup_steps: Annotated[Count, Field(ge=0)] = 1_000
    """Steps of the untrained, nearly uniform policy before learning starts. They count against the budget."""
    n_step: Annotated[Count, Field(ge=1, le=1_000)] = 3
    """The most rewards in a target. A sum ends before an action that the policy would hardly take."""
    polyak_rate: Annotated[Real, Field(gt=0, le=1)] = 0.005
    """The share of the critics' weights that enters their targets at each update."""
    temperature: Annotated[Real, Field(ge=0)] | None = None
    """A fixed weight of the entropy bonus, in normalized rewards. Default: it is learned."""
    initial_temperature: Annotated[Real, Field(gt=0)] = 0.02
    """Where a learned temperature starts."""
    target_entropy: Real = -1.0
    """The entropy that a learned temperature aims for, for each dimension of the action. Below 0.68."""
    quantiles: Annotated[Count, Field(ge=0, le=1_000)] = 0
    """Each critic learns so many quantiles of the return, as in TQC; 0 for its mean alone."""
    dropped_quantiles: Annotated[Count, Field(ge=0)] = 2
    """For each critic, how many of the highest quantiles a target leaves out."""
    prioritized: bool = False
    """Replay transitions in proportion to their TD error."""
    priority_exponent: Fraction = 0.6
    """How strongly priorities count; 0 is uniform."""
    importance_exponent: Fraction = 0.4
    """How much of the bias of priorities is corrected at the start."""
    importance_exponent_end: Fraction = 1.0
    """Where importance_exponent has risen to after anneal_steps."""

    def unused(self) -> dict[str, str]:
        """The critics have `hidden` layers also after your own network."""
        unused = {} if self.quantiles else {"dropped_quantiles": "without quantiles"}
        if self.temperature is not None:
            unused |= dict.fromkeys(("initial_temperature", "target_entropy"), "with a fixed temperature")
        if not self.prioritized:
            of_priorities = ("priority_exponent", "importance_exponent", "importance_exponent_end")
            unused |= dict.fromkeys(of_priorities, "unless prioritized is on")
        return unused

    def fit(self, spaces: Spaces, anneal_steps: int) -> Self:
        space = spaces.action_space
        if not isinstance(space, Box):
            raise ConfigError(
                f"SAC needs Box actions, and this env has {space}. Use PPO, or DQN for a Discrete."
            )
        if not spaces.actions.is_bounded:
            raise ConfigError(
                f"SAC squashes its actions into their bounds, and {space} lacks some. One near its type's "
                "largest value counts as none. Give the env's action space finite bounds, or use PPO."
            )
        if self.target_entropy >= MAX_ENTROPY:
            raise ConfigError(
                f"target_entropy = {self.target_entropy} is out of reach, so the temperature would grow "
                f"without end. It is for each dimension of the action: keep it below {MAX_ENTROPY}."
            )
        if self.quantiles and self.dropped_quantiles >= self.quantiles:
            raise ConfigError(
                f"dropped_quantiles = {self.dropped_quantiles} would leave none of {self.quantiles} "
                "quantiles. Lower it, or raise quantiles."
            )
        return self

    def repays_compiling(self, steps: int) -> bool:
        return (steps - self.warmup_steps) * self.samples_per_insert / self.batch_size >= UPDATES_TO_COMPILE

    def replay(self) -> ReplaySpec:
        exponent = self.priority_exponent if self.prioritized else None
        sizes = self.replay_capacity, self.batch_size, self.samples_per_insert, self.warmup_steps
        return ReplaySpec(*sizes, exponent, between=self.n_step - 1)

    def adder(self, spaces: Spaces, streams: Array) -> NStepAdder:
        depth, stacked = spaces.frame_stack, tuple(spaces.parts)
        return NStepAdder(streams, self.n_step, self.gamma, depth, stacked, between=True)

    def policy(self, spaces: Spaces) -> Policy:
        from covey.learners.sac.policy import SACPolicy

        return SACPolicy(self.architecture(spaces), self.quantiles)

    def learner(self, updater: Updater, generator: np.random.Generator) -> Learner:
        from covey.learners.sac.learner import SACLearner

        return SACLearner(self, updater, generator)

    def fitter(
        self, settings: SACFitSettings, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> Fitter:
        from covey.learners.fitter import ReplayFitter
        from covey.learners.sac.learner import SACLearner
        from covey.learners.update.updater import Updater

        assert settings.epochs is not None
        updater = Updater(policy, self)
        learner = SACLearner(self, updater, generator, settings.cloning_weight)
        return ReplayFitter(self, updater, dataset, settings.epochs, generator, learner)
