"""The settings that DQN and SAC share, and the replay and the adder that follow from them."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

from covey.actors.spaces import Spaces
from covey.common.errors import ConfigError
from covey.common.settings import FIXED, Count, Real
from covey.common.state import Array
from covey.learners.adders import NStepAdder
from covey.learners.algorithm import Adder, FitSettings, Fraction
from covey.learners.memory import NEEDS_MEMORY, MemorySettings
from covey.learners.replay.spec import ReplaySpec, Sequences
from covey.learners.sequence_adder import SequenceAdder

if TYPE_CHECKING:
    from covey.learners.sources.replay import Minibatch


class ReplayFitSettings(FitSettings):
    online_only: ClassVar[tuple[str, ...]] = ("samples_per_insert", "warmup_steps", "her", "her_share")

    epochs: Annotated[Count, Field(ge=1, le=1_000_000)] | None = None
    """Each draws as many samples as the data has steps. Default: enough for 5,000 updates, from 2 to 500."""

    def sized(self, algorithm: "ReplaySettings", steps: int) -> Self:
        enough = math.ceil(5_000 / math.ceil(steps / algorithm.batch_size))
        return self.replace(epochs=self.epochs or min(500, max(2, enough)))


class ReplaySettings(MemorySettings):
    """An algorithm that learns from a replay: of n-step transitions, or with memory, of sequences."""

    gamma: Annotated[float, FIXED] = 0.99  # The replay holds discounted sums.
    normalize_rewards: bool = True
    batch_size: Annotated[Count, Field(ge=1, le=65_536)] = 256
    """Transitions in one update."""
    replay_capacity: Annotated[Count, Field(ge=1, le=10**10)] = 100_000
    """Transitions that all shards together hold."""
    samples_per_insert: Annotated[Real, Field(gt=0, le=100_000)] = 16.0
    """How often a transition is replayed, on average. At batch_size, that is one update a step."""
    warmup_steps: Annotated[Count, Field(ge=0)] = 1_000
    """Steps of exploring before learning starts. They count against the budget."""
    n_step: Annotated[Count, Field(ge=1, le=1_000), FIXED] = 5
    """The most rewards in a target. A sum ends before an action that the policy would not take."""
    prioritized: Annotated[bool, FIXED] = False
    """Replay transitions in proportion to their TD error."""
    priority_exponent: Fraction = 0.6
    """How strongly priorities count; 0 is uniform."""
    importance_exponent: Fraction = 0.4
    """How much of the bias of priorities is corrected at the start."""
    importance_exponent_end: Fraction = 1.0
    """Where importance_exponent has risen to after anneal_steps."""
    her: Annotated[bool, FIXED] = False
    """In a goal env, replay steps with goals that their episodes reached later (hindsight replay)."""
    her_share: Annotated[Real, Field(gt=0, le=1)] = 0.8
    """The share of each minibatch that gets such a goal."""
    polyak_rate: Annotated[Real, Field(gt=0, le=1)] = 0.005
    """The share of the online weights that enters the target at each update."""
    sequence_length: Annotated[int, FIXED] = 40
    """Steps in a sequence of the replay, with its burn-in."""
    burn_in: Annotated[Count, Field(ge=0, le=10_000), FIXED, NEEDS_MEMORY] = 8
    """Steps at a sequence's start that only refresh the stored memory."""

    def unused(self) -> dict[str, str]:
        of_priorities = ("priority_exponent", "importance_exponent", "importance_exponent_end")
        idle = () if self.prioritized else of_priorities
        of_hindsight = {} if self.her else {"her_share": "unless her is on"}
        return super().unused() | dict.fromkeys(idle, "unless prioritized is on") | of_hindsight

    def fit(self, spaces: Spaces, anneal_steps: int) -> Self:
        if self.has_memory and self.her:
            raise ConfigError(
                "her cannot be used with memory, since what was remembered depends on the goal that the "
                "episode really had. Leave one out; FrameStackObservation also shows the recent past."
            )
        if self.has_memory:
            length, burn_in, _ = self._sequences()
            for name, least in (("replay_capacity", length), ("batch_size", length - burn_in)):
                if getattr(self, name) < least:
                    raise ConfigError(
                        f"{name} = {getattr(self, name)} counts steps, and one sequence takes {least}. "
                        f"Raise {name}, or lower sequence_length."
                    )
        return self

    def defaults_for(self, envs: int, rollout_steps: int | None) -> dict[str, Any]:
        """Eight large updates for each step of the simulator, and a replay that holds whole episodes."""
        batch_size = max(self.batch_size, min(envs, 2_048))
        return {
            "rollout_steps": 1,
            "batch_size": batch_size,
            "samples_per_insert": 8 * batch_size / envs,
            "replay_capacity": max(self.replay_capacity, 250 * envs),
            "warmup_steps": max(self.warmup_steps, 10 * envs),
            "steps": 2_000 * envs,
        }

    def updates_in(self, steps: int) -> float:
        return (steps - self.warmup_steps) * self.samples_per_insert / self.batch_size

    def replay(self) -> ReplaySpec:
        sizes = self.replay_capacity, self.batch_size, self.samples_per_insert, self.warmup_steps
        spec = ReplaySpec(*sizes, self.priority_exponent if self.prioritized else None)
        if not self.has_memory:
            return replace(spec, between=self.n_step - 1, relabelled=self.her * self.her_share)
        # Room for the stored state: two GRUs' or an LSTM's.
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
            return NStepAdder(
                streams, self.n_step, self.gamma, depth, stacked, between=True, marks_starts=self.her
            )
        length, _, period = self._sequences()
        return SequenceAdder(streams, length, period, depth, stacked, self.previous_size(spaces))

    def source(self) -> "type[Minibatch]":
        """What turns the replay's samples into minibatches."""
        from covey.learners.sources.sequences import SequenceBatch
        from covey.learners.sources.transitions import TransitionBatch

        return SequenceBatch if self.has_memory else TransitionBatch
