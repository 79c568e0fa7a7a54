"""DQN (Mnih et al., 2015): its settings and its parts. The learning itself is in `learner`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field

from covey.actors.moments import Moments
from covey.actors.noise import NoiseSource
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.settings import Count, Real
from covey.common.state import Array, Columns
from covey.learners.algorithm import OF_THE_WEIGHTS, FitSettings, Fraction, Learner
from covey.learners.replay_settings import ReplayFitSettings, ReplaySettings

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy
    from covey.learners.data.dataset import Dataset
    from covey.learners.sources.dataset import Fitter
    from covey.learners.update.updater import Updater

RARE = 0.1
"""A rollout's rewards are rare if its episodes have earned something at under this share of its steps."""
MIN_TARGET_PERIOD = 5
UPDATES_TO_COMPILE = 50_000
"""By then compiled updates have won back a cold compile, even of the smallest network."""


class HeldNoise:
    """Draws [steps, envs, size] in which each env repeats its noise for `lengths` [envs] steps at a time."""

    def __init__(self, source: NoiseSource, lengths: Array) -> None:
        self._source, self._lengths = source, lengths

    def draw(self, shape: tuple[int, ...]) -> Array:
        steps = np.arange(shape[0])[:, None]
        held: Array = self._source.draw(shape)[steps - steps % self._lengths, np.arange(shape[1])]
        return held


class DQNFitSettings(ReplayFitSettings):
    online_only: ClassVar[tuple[str, ...]] = (
        *ReplayFitSettings.online_only,
        *("epsilon_schedule", "epsilon_start", "epsilon_end", "epsilon_steps", "epsilon_hold"),
        "random_warmup",
    )

    conservatism: Annotated[Real, Field(ge=0, le=1_000)] = 0.5
    """How much better an action must look to win over a more common one; 0 for plain DQN."""


class DQN(ReplaySettings):
    """Deep Q-learning from replay, for Discrete actions."""

    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 100_000, "envs_per_actor": 8, "rollout_steps": 16}
    async_defaults: ClassVar[Mapping[str, Any]] = {"prioritized": True, "epsilon_schedule": "ladder"}
    tuning_defaults: ClassVar[Mapping[str, Any]] = {
        "random_warmup": False,
        "epsilon_start": 0.1,
        "learning_rate": 3e-4,
    }
    supports_memory: ClassVar[bool] = True
    fit_settings: ClassVar[type[FitSettings] | None] = DQNFitSettings
    takes_float64: ClassVar[bool] = True

    max_grad_norm: float = 10.0
    hidden: tuple[int, ...] = (128, 128)
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    batch_size: int = 128
    """Transitions in one update. With memory, the default is 512."""
    double: bool = True
    """Let the online network choose the target's action (Double Q)."""
    dueling: Annotated[bool, OF_THE_WEIGHTS] = True
    """Learn a state value and advantages."""
    loss: Literal["huber", "squared"] = "squared"
    """The loss on the TD error. Huber's is steadier against outliers, and so underrates a rare reward."""
    quantiles: Annotated[Count, Field(ge=0, le=1_000), OF_THE_WEIGHTS] = 0
    """Learn so many quantiles of each action's return, as QR-DQN does; 0 for its mean alone."""
    munchausen: bool = False
    """Add the scaled log-probability of the action under a softmax of the values to its reward."""
    munchausen_temperature: Annotated[Real, Field(gt=0, le=100)] = 0.03
    """Of that softmax, in normalized rewards."""
    munchausen_weight: Fraction = 0.9
    """The weight of that log-probability."""
    target_update: Literal["updates", "episodes", "polyak"] = "updates"
    """Copy to the target network every target_every updates or finished episodes, or average into it."""
    target_every: Annotated[Count, Field(ge=0)] = 100
    """Updates or episodes between copies; 0 for never. The default is lower if the budget would otherwise
    hold too few copies for values to converge."""
    epsilon_schedule: Literal["linear", "exponential", "ladder"] = "linear"
    """How the chance of a random action falls. The ladder is Ape-X's: a constant of its own for each env."""
    random_warmup: bool = True
    """Act at random during the warm-up. Off, the warm-up explores as the steps just after it do."""
    epsilon_start: Fraction = 1.0
    """Epsilon when the warm-up ends."""
    epsilon_end: Fraction = 0.02
    """Where epsilon settles."""
    epsilon_steps: Annotated[Count, Field(ge=1)] | None = None
    """The length of the linear fall, or the exponential's time constant. Default: a fifth of anneal_steps."""
    epsilon_hold: Annotated[Count, Field(ge=1, le=100_000)] = 16
    """Steps for which every second env keeps a random action, up to the rollout's end; 1 for none."""
    value_rescaling: Annotated[bool, OF_THE_WEIGHTS] = False
    """Learn values squashed as by a square root, for rewards of very different sizes."""

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.munchausen:
            unused |= dict.fromkeys(
                ("munchausen_temperature", "munchausen_weight"), "unless munchausen is on"
            )
        if self.own_logits:
            unused |= dict.fromkeys(("dueling", "quantiles"), "with own_logits")
        idle = "target_every" if self.target_update == "polyak" else "polyak_rate"
        unused[idle] = f"with target_update = '{self.target_update}'"
        if self.epsilon_schedule == "ladder":
            unused |= dict.fromkeys(
                ("epsilon_start", "epsilon_end", "epsilon_steps"), "with the epsilon ladder"
            )
        return unused

    def fit(self, spaces: Spaces, anneal_steps: int) -> Self:
        if not isinstance(spaces.action_space, Discrete):
            raise ConfigError(
                f"DQN needs Discrete actions, and this env has {spaces.action_space}. Use PPO, or SAC for "
                "a Box."
            )
        derived = {}
        if self.epsilon_steps is None and self.epsilon_schedule != "ladder":
            derived["epsilon_steps"] = max(1, anneal_steps // 5)
        if self.has_memory and not self._is_chosen("batch_size", DQN):
            derived["batch_size"] = 512
        fitted = self.replace(**derived) if derived else self
        if self.target_update == "updates" and not self._is_chosen("target_every", DQN):
            fitted = fitted.replace(target_every=fitted._target_period(anneal_steps))
        return super(DQN, fitted).fit(spaces, anneal_steps)

    def _target_period(self, steps: int) -> int:
        """A value looks as little as one step further with each copy, and needs about 5 / (1 - gamma)."""
        updates = max(steps, DQN.run_defaults["steps"]) * self.samples_per_insert / self.batch_size
        return min(self.target_every, max(MIN_TARGET_PERIOD, round(updates * (1 - self.gamma) / 5)))

    def epsilon(self, steps: Array, envs: Array, total_envs: int) -> Array:
        since = np.maximum(0, steps - self.warmup_steps) / (self.epsilon_steps or 1)
        if self.epsilon_schedule == "ladder":
            epsilon = 0.4 ** (1 + 7 * envs / max(1, total_envs - 1))
        else:
            left = np.exp(-since) if self.epsilon_schedule == "exponential" else np.maximum(0, 1 - since)
            epsilon = self.epsilon_end + (self.epsilon_start - self.epsilon_end) * left
        return np.where(steps < self.warmup_steps * self.random_warmup, 1.0, epsilon)

    def noise(self, normal: NoiseSource, envs: Array) -> NoiseSource:
        # One draw decides both whether to explore and how, so holding it leaves epsilon as it is.
        return HeldNoise(normal, np.where(envs % 2, self.epsilon_hold, 1))

    def measure_returns(self, sums: Array) -> Moments | None:
        # Dividing by the spread of rare rewards magnifies them, and the Huber loss then takes them for
        # outliers. So their own size stands for the spread, and a rollout without any says nothing.
        earned = sums[sums != 0]
        if max(1, len(earned)) >= RARE * len(sums):
            return Moments.of(sums)
        return Moments(len(sums), np.zeros(()), np.mean(earned**2)) if len(earned) else None

    def repays_compiling(self, steps: int) -> bool:
        return self.updates_in(steps) >= UPDATES_TO_COMPILE

    def policy(self, spaces: Spaces) -> Policy:
        from covey.actors.policies.q_policy import QPolicy, QuantileQPolicy

        architecture = self.architecture(spaces)
        if self.quantiles:
            return QuantileQPolicy(architecture, self.dueling, self.quantiles, self.value_rescaling)
        return QPolicy(architecture, self.dueling and not self.own_logits, self.value_rescaling)

    def appraise(self, policy: Policy, rollout: Rollout) -> Columns:
        from covey.learners.dqn.learner import appraise

        return {} if self.has_memory else appraise(policy, rollout)

    def learner(self, updater: Updater, generator: np.random.Generator) -> Learner:
        from covey.learners.dqn.learner import QObjective
        from covey.learners.sources.replay import ReplayLearner

        return ReplayLearner(self, updater, QObjective(self, updater))

    def fitter(
        self, settings: DQNFitSettings, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> Fitter:
        from covey.learners.dqn.conservative import ConservativeObjective
        from covey.learners.dqn.learner import QObjective
        from covey.learners.sources.dataset import ReplayFitter
        from covey.learners.sources.replay import ReplayLearner
        from covey.learners.update.updater import Updater

        assert settings.epochs is not None
        learning = self
        if settings.conservatism and self.prioritized:  # Or the policy would clone the replay's choices.
            learning = self.replace(importance_exponent=1.0, importance_exponent_end=1.0)
        learner = learning.learner(updater := Updater(policy, self), generator)
        if settings.conservatism:
            if not isinstance(learner, ReplayLearner) or type(learner.objective) is not QObjective:
                raise ConfigError(
                    f"{type(self).__name__} has a learner of its own, which covey cannot keep to the "
                    "recorded actions. Pass conservatism=0."
                )
            learner.objective = ConservativeObjective(self, updater, dataset, settings.conservatism)
        return ReplayFitter(self, updater, dataset, settings.epochs, generator, learner)
