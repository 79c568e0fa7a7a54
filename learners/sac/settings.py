"""SAC (Haarnoja et al., 2018): its settings and its parts. The learning itself is in `learner`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.settings import INITIAL, Count, Real
from covey.learners.algorithm import OF_THE_WEIGHTS, FitSettings, Learner
from covey.learners.replay_settings import ReplayFitSettings, ReplaySettings

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy
    from covey.learners.data.dataset import Dataset
    from covey.learners.sources.dataset import Fitter
    from covey.learners.update.updater import Updater

UPDATES_TO_COMPILE = 25_000
"""By then compiled updates have won back a cold compile."""
_OF_LAYERS = ("hidden", "activation", "layer_norm")
MAX_ENTROPY = 0.68
"""The most that a squashed Gaussian has in one dimension. A uniform draw from [-1, 1] has log 2."""


class SACFitSettings(ReplayFitSettings):
    online_only: ClassVar[tuple[str, ...]] = (*ReplayFitSettings.online_only, "actor_every")

    cloning_weight: Annotated[Real, Field(ge=0, le=1_000)] = 0.4
    """By what share the pull towards the recorded actions exceeds that of the critics; 0 for no pull."""


class SAC(ReplaySettings):
    """Soft actor-critic from replay, for Box actions with bounds."""

    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 50_000, "envs_per_actor": 4, "rollout_steps": 8}
    tuning_defaults: ClassVar[Mapping[str, Any]] = {"initial_temperature": 0.02}
    fit_settings: ClassVar[type[FitSettings] | None] = SACFitSettings
    takes_float64: ClassVar[bool] = True
    supports_memory: ClassVar[bool] = True

    anneal_rate_to: float = 0.02
    max_grad_norm: float = 0.0
    adam_epsilon: float = 1e-8
    hidden: tuple[int, ...] = (128, 128, 128)
    layer_norm: bool = True
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    replay_capacity: int = 300_000
    batch_size: int = 128
    samples_per_insert: float = 128.0
    polyak_rate: float = 0.015
    n_step: int = 3
    sequence_length: int = 20
    burn_in: int = 4
    temperature: Annotated[Real, Field(ge=0)] | None = None
    """A fixed weight of the entropy bonus, in normalized rewards. Default: it is learned."""
    initial_temperature: Annotated[Real, Field(gt=0), INITIAL] = 0.1
    """Where a learned temperature starts."""
    target_entropy: Real = -1.0
    """The entropy that a learned temperature aims for, for each dimension of the action. Below 0.68."""
    actor_every: Annotated[Count, Field(ge=1, le=1_000)] = 3
    """Updates of the critics for each of the actor, the temperature and the targets."""
    unit_weights: Annotated[bool, OF_THE_WEIGHTS] = True
    """Keep the weights of each unit of a normalized hidden layer at a norm of 1."""
    categorical: Annotated[bool | None, OF_THE_WEIGHTS] = None
    """Each critic learns the return's distribution, and has batch norm, as in XQC. Default: on, unless there
    are quantiles or normalize_rewards is off."""
    quantiles: Annotated[Count, Field(ge=0, le=1_000), OF_THE_WEIGHTS] = 0
    """Each critic learns so many quantiles of the return, as in TQC; 0 for its mean alone."""
    dropped_quantiles: Annotated[Count, Field(ge=0)] = 2
    """For each critic, how many of the highest quantiles a target leaves out."""

    @property
    def is_categorical(self) -> bool:
        fits = self.normalize_rewards and not self.quantiles
        return fits if self.categorical is None else self.categorical

    def unused(self) -> dict[str, str]:
        """The critics have `hidden` layers also after your own network."""
        unused = {name: why for name, why in super().unused().items() if name not in _OF_LAYERS}
        if not self.quantiles:
            unused["dropped_quantiles"] = "without quantiles"
        if self.temperature is not None:
            unused |= dict.fromkeys(("initial_temperature", "target_entropy"), "with a fixed temperature")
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
        if self.categorical and (self.quantiles or not self.normalize_rewards):
            raise ConfigError(
                "A categorical critic needs normalize_rewards, and takes the place of quantiles. Turn "
                "it off with --no-categorical."
            )
        return super(SAC, self.replace(categorical=self.is_categorical)).fit(spaces, anneal_steps)

    def repays_compiling(self, steps: int) -> bool:
        return self.updates_in(steps) >= UPDATES_TO_COMPILE

    def policy(self, spaces: Spaces) -> Policy:
        from covey.learners.sac.policy import SACPolicy

        return SACPolicy(self.architecture(spaces), self.quantiles, self.is_categorical)

    def learner(self, updater: Updater, generator: np.random.Generator) -> Learner:
        from covey.learners.sac.learner import SACObjective
        from covey.learners.sources.replay import ReplayLearner

        return ReplayLearner(self, updater, SACObjective(self, updater, generator))

    def fitter(
        self, settings: SACFitSettings, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> Fitter:
        from covey.learners.sac.learner import SACObjective
        from covey.learners.sources.dataset import ReplayFitter
        from covey.learners.sources.replay import ReplayLearner
        from covey.learners.update.updater import Updater

        assert settings.epochs is not None
        updater, own = Updater(policy, self), self.replace(actor_every=1)  # A fit has few updates.
        learner = ReplayLearner(own, updater, SACObjective(own, updater, generator, settings.cloning_weight))
        return ReplayFitter(self, updater, dataset, settings.epochs, generator, learner)
