"""DQN (Mnih et al., 2015): its settings and its parts. The learning itself is in `learner`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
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
from covey.learners.adders import NStepAdder
from covey.learners.algorithm import Adder, FitSettings, Fraction, Learner
from covey.learners.memory import MemorySettings
from covey.learners.replay.spec import ReplaySpec, Sequences
from covey.learners.sequences import SequenceAdder

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy
    from covey.learners.data.dataset import Dataset
    from covey.learners.fitter import Fitter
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


class DQNFitSettings(FitSettings):
    online_only: ClassVar[tuple[str, ...]] = (
        *("samples_per_insert", "warmup_steps"),
        *("epsilon_schedule", "epsilon_start", "epsilon_end", "epsilon_steps", "epsilon_hold"),
    )

    epochs: Annotated[Count, Field(ge=1, le=1_000_000)] | None = None
    """Each draws as many samples as the data has steps. Default: enough for 5,000 updates, from 2 to 500."""
    conservatism: Annotated[Real, Field(ge=0, le=1_000)] = 0.5
    """The weight of the penalty on the values of actions that the data does not show; 0 for plain DQN."""

    def sized(self, algorithm: DQN, steps: int) -> Self:
        enough = math.ceil(5_000 / math.ceil(steps / algorithm.batch_size))
        return self.replace(epochs=self.epochs or min(500, max(2, enough)))


class DQN(MemorySettings):
    """Deep Q-learning from replay, for Discrete actions."""

    run_defaults: ClassVar[Mapping[str, Any]] = {"steps": 100_000, "envs_per_actor": 8, "rollout_steps": 16}
    async_defaults: ClassVar[Mapping[str, Any]] = {"prioritized": True, "epsilon_schedule": "ladder"}
    fixed_settings: ClassVar[tuple[str, ...]] = (
        *MemorySettings.fixed_settings,
        *(
            "dueling",
            "gamma",
            "n_step",
            "prioritized",
            "quantiles",
            "sequence_length",
            "burn_in",
            "value_rescaling",
        ),
    )
    memory_settings: ClassVar[tuple[str, ...]] = (
        *MemorySettings.memory_settings,
        "burn_in",
        "value_rescaling",
    )
    supports_memory: ClassVar[bool] = True
    fit_settings: ClassVar[type[FitSettings] | None] = DQNFitSettings
    takes_float64: ClassVar[bool] = True

    max_grad_norm: float = 10.0
    hidden: tuple[int, ...] = (128, 128)
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    normalize_rewards: bool = True
    batch_size: Annotated[Count, Field(ge=1, le=65_536)] = 128
    """Transitions in one update. With memory, the default is 512."""
    replay_capacity: Annotated[Count, Field(ge=1, le=10**10)] = 100_000
    """Transitions that all shards together hold."""
    samples_per_insert: Annotated[Real, Field(gt=0, le=10_000)] = 16.0
    """How often a transition is replayed, on average."""
    warmup_steps: Annotated[Count, Field(ge=0)] = 1_000
    """Steps of random actions before learning starts. They count against the budget."""
    n_step: Annotated[Count, Field(ge=1, le=1_000)] = 5
    """The most rewards in a target. A sum ends before an action that the policy would not take."""
    double: bool = True
    """Let the online network choose the target's action (Double Q)."""
    dueling: bool = True
    """Learn a state value and advantages."""
    loss: Literal["huber", "squared"] = "squared"
    """The loss on the TD error. Huber's is steadier against outliers, and so underrates a rare reward."""
    quantiles: Annotated[Count, Field(ge=0, le=1_000)] = 0
    """Learn so many quantiles of each action's return, as QR-DQN does; 0 for its mean alone."""
    munchausen: bool = False
    """Add the scaled log-probability of the action under a softmax of the values to its reward."""
    munchausen_temperature: Annotated[Real, Field(gt=0, le=100)] = 0.03
    """Of that softmax, in normalized rewards."""
    munchausen_weight: Fraction = 0.9
    """The weight of that log-probability."""
    prioritized: bool = False
    """Replay transitions in proportion to their TD error."""
    priority_exponent: Fraction = 0.6
    """How strongly priorities count; 0 is uniform."""
    importance_exponent: Fraction = 0.4
    """How much of the bias of priorities is corrected at the start."""
    importance_exponent_end: Fraction = 1.0
    """Where importance_exponent has risen to after anneal_steps."""
    target_update: Literal["updates", "episodes", "polyak"] = "updates"
    """Copy to the target network every target_every updates or finished episodes, or average into it."""
    target_every: Annotated[Count, Field(ge=0)] = 100
    """Updates or episodes between copies; 0 for never. The default is lower if the budget would otherwise
    hold too few copies for values to converge."""
    polyak_rate: Annotated[Real, Field(gt=0, le=1)] = 0.005
    """The share of the online weights that enters the target at each update."""
    epsilon_schedule: Literal["linear", "exponential", "ladder"] = "linear"
    """How the chance of a random action falls. The ladder is Ape-X's: a constant of its own for each env."""
    epsilon_start: Fraction = 1.0
    """Epsilon when the warm-up ends."""
    epsilon_end: Fraction = 0.02
    """Where epsilon settles."""
    epsilon_steps: Annotated[Count, Field(ge=1)] | None = None
    """The length of the linear fall, or the exponential's time constant. Default: a fifth of anneal_steps."""
    epsilon_hold: Annotated[Count, Field(ge=1, le=100_000)] = 16
    """Steps for which every second env keeps a random action, up to the rollout's end; 1 for none."""
    sequence_length: int = 40
    """Steps in a sequence of the replay, with its burn-in."""
    burn_in: Annotated[Count, Field(ge=0, le=10_000)] = 8
    """Steps at a sequence's start that only refresh the stored memory."""
    value_rescaling: bool = False
    """Learn values squashed as by a square root, for rewards of very different sizes."""

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.prioritized:
            unused |= dict.fromkeys(
                ("priority_exponent", "importance_exponent", "importance_exponent_end"),
                "unless prioritized is on",
            )
        if not self.munchausen:
            unused |= dict.fromkeys(
                ("munchausen_temperature", "munchausen_weight"), "unless munchausen is on"
            )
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
        if self.has_memory and (self.quantiles or self.munchausen):
            name = "quantiles" if self.quantiles else "munchausen"
            raise ConfigError(f"{name} does not work with memory. Leave one of them out.")
        derived = {}
        if self.epsilon_steps is None and self.epsilon_schedule != "ladder":
            derived["epsilon_steps"] = max(1, anneal_steps // 5)
        if self.has_memory and not self._is_chosen("batch_size"):
            derived["batch_size"] = 512
        fitted = self.replace(**derived) if derived else self
        if self.target_update == "updates" and not self._is_chosen("target_every"):
            fitted = fitted.replace(target_every=fitted._target_period(anneal_steps))
        if self.has_memory:
            fitted._require_whole_sequences()
        return fitted

    def _target_period(self, steps: int) -> int:
        """A value looks as little as one step further with each copy, and needs about 5 / (1 - gamma)."""
        updates = max(steps, DQN.run_defaults["steps"]) * self.samples_per_insert / self.batch_size
        return min(self.target_every, max(MIN_TARGET_PERIOD, round(updates * (1 - self.gamma) / 5)))

    def _is_chosen(self, name: str) -> bool:
        return name in self.model_fields_set or getattr(self, name) != DQN.model_fields[name].default

    def _require_whole_sequences(self) -> None:
        length, burn_in, _ = self._sequences()
        for name, least in (("replay_capacity", length), ("batch_size", length - burn_in)):
            if getattr(self, name) < least:
                raise ConfigError(
                    f"{name} = {getattr(self, name)} counts steps, and one sequence takes {least}. "
                    f"Raise {name}, or lower sequence_length."
                )

    def epsilon(self, steps: Array, envs: Array, total_envs: int) -> Array:
        since = np.maximum(0, steps - self.warmup_steps) / (self.epsilon_steps or 1)
        if self.epsilon_schedule == "ladder":
            epsilon = 0.4 ** (1 + 7 * envs / max(1, total_envs - 1))
        else:
            left = np.exp(-since) if self.epsilon_schedule == "exponential" else np.maximum(0, 1 - since)
            epsilon = self.epsilon_end + (self.epsilon_start - self.epsilon_end) * left
        return np.where(steps < self.warmup_steps, 1.0, epsilon)

    def noise(self, normal: NoiseSource, envs: Array) -> NoiseSource:
        # One draw decides both whether to explore and how, so holding it leaves epsilon as it is.
        return HeldNoise(normal, np.where(envs % 2, self.epsilon_hold, 1))

    def measure_returns(self, sums: Array) -> Moments | None:
        # Dividing by the spread of rare rewards magnifies them, and the Huber loss then takes them for
        # outliers. So their own size stands for the spread, and a rollout without any says nothing.
        earned = sums[sums != 0]
        if self.numerics_version == 1 or max(1, len(earned)) >= RARE * len(sums):
            return Moments.of(sums)
        return Moments(len(sums), np.zeros(()), np.mean(earned**2)) if len(earned) else None

    def repays_compiling(self, steps: int) -> bool:
        return (steps - self.warmup_steps) * self.samples_per_insert / self.batch_size >= UPDATES_TO_COMPILE

    def replay(self) -> ReplaySpec:
        spec = ReplaySpec(
            capacity=self.replay_capacity,
            batch_size=self.batch_size,
            samples_per_insert=self.samples_per_insert,
            warmup=self.warmup_steps,
            priority_exponent=self.priority_exponent if self.prioritized else None,
        )
        if not self.has_memory:
            return replace(spec, between=self.n_step - 1)
        # Room for the stored state, which is an LSTM's at most unless the cell is the user's.
        return spec.of_sequences(self._sequences(), extra_bytes=8 * self.memory_size)

    def _sequences(self) -> Sequences:
        """They overlap by half, or by more if some steps would otherwise be only in a burn-in."""
        length = self.sequence_length
        if self.burn_in >= length:
            raise ConfigError(
                f"burn_in = {self.burn_in} leaves nothing to learn from in a sequence of {length} steps. "
                "Lower burn_in, or raise sequence_length."
            )
        return Sequences(length, self.burn_in, period=max(1, min(length // 2, length - self.burn_in)))

    def adder(self, spaces: Spaces, streams: Array) -> Adder:
        depth, stacked = spaces.frame_stack, tuple(spaces.parts)
        if not self.has_memory:
            return NStepAdder(streams, self.n_step, self.gamma, depth, stacked, between=True)
        length, _, period = self._sequences()
        return SequenceAdder(streams, length, period, depth, stacked, self.previous_size(spaces))

    def policy(self, spaces: Spaces) -> Policy:
        from covey.actors.policies.memory.policies import RecurrentQPolicy
        from covey.actors.policies.q_policy import QPolicy, QuantileQPolicy

        if self.quantiles:
            return QuantileQPolicy(self.architecture(spaces), self.dueling, self.quantiles)
        if not self.has_memory:
            return QPolicy(self.architecture(spaces), self.dueling)
        return RecurrentQPolicy(self.architecture(spaces), self.dueling, self.value_rescaling)

    def appraise(self, policy: Policy, rollout: Rollout) -> Columns:
        from covey.learners.dqn.learner import appraise

        return {} if self.has_memory else appraise(policy, rollout)

    def learner(self, updater: Updater, generator: np.random.Generator) -> Learner:
        from covey.learners.dqn.distributional import DistributionalLearner
        from covey.learners.dqn.learner import DQNLearner
        from covey.learners.dqn.r2d2 import R2D2Learner

        if self.quantiles or self.munchausen:
            return DistributionalLearner(self, updater)
        return (R2D2Learner if self.has_memory else DQNLearner)(self, updater)

    def fitter(
        self, settings: DQNFitSettings, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> Fitter:
        from covey.learners.dqn.fitter import DQNFitter

        return DQNFitter(self, policy, dataset, generator, **settings.values())
