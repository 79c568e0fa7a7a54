"""What a fit adds to an algorithm's settings, and which of those it has no use for."""

import math
from typing import Annotated, ClassVar, Self

from pydantic import Field

from covey.common.errors import ConfigError
from covey.common.settings import Count, Real, Settings
from covey.learners.algorithm import Algorithm
from covey.learners.dqn.settings import DQN
from covey.learners.ppo.settings import PPO

Epochs = Annotated[Count, Field(ge=1, le=1_000_000)]


class Method(Settings):
    """How an algorithm learns from recorded experience."""

    idle: ClassVar[tuple[str, ...]] = ()
    """The algorithm's settings that apply only to learning online."""

    def sized(self, algorithm: Algorithm, steps: int) -> Self:
        """With the defaults filled in that depend on the amount of data."""
        raise NotImplementedError


class DQNMethod(Method):
    idle: ClassVar[tuple[str, ...]] = (
        "samples_per_insert",
        "warmup_steps",
        *(name for name in DQN.model_fields if name.startswith("epsilon_")),
    )

    epochs: Epochs | None = None
    """Each draws as many samples as the data has steps. Default: enough for 5,000 updates, from 2 to 500."""
    conservatism: Annotated[Real, Field(ge=0, le=1_000)] = 0.5
    """The weight of the penalty on the values of actions that the data does not show; 0 for plain DQN."""

    def sized(self, algorithm: Algorithm, steps: int) -> Self:
        assert isinstance(algorithm, DQN)
        return self.replace(epochs=self.epochs or _epochs_for(5_000, steps / algorithm.batch_size, 500))


class PPOMethod(Method):
    idle: ClassVar[tuple[str, ...]] = ("target_kl",)

    clone_epochs: Epochs | None = None
    """Passes that clone the logged actions. Default: enough for 1,000 updates, from 2 to 200."""

    def sized(self, algorithm: Algorithm, steps: int) -> Self:
        assert isinstance(algorithm, PPO)
        wanted = _epochs_for(1_000, steps / algorithm.minibatch_size, 200)
        return self.replace(clone_epochs=self.clone_epochs or wanted)


def _epochs_for(updates: int, batches: float, most: int) -> int:
    return min(most, max(2, math.ceil(updates / math.ceil(batches))))


def method_of(kind: type[Algorithm]) -> type[Method]:
    if issubclass(kind, DQN | PPO):
        return DQNMethod if issubclass(kind, DQN) else PPOMethod
    raise ConfigError(f"Only DQN, PPO and their subclasses can be fitted to data, not {kind.__name__}.")
