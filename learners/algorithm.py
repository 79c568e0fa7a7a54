"""What an algorithm is: settings that build a policy, an adder, a learner and perhaps a replay.

This module and the built-in algorithms' settings load without torch, which keeps the driver small
and mistakes quick to report.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from covey.actors.moments import Moments
from covey.actors.noise import NoiseSource
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import Encoding
from covey.common import references
from covey.common.errors import ConfigError, suggest
from covey.common.settings import FIXED, RESERVED_NAMES, Count, Items, Names, Real, Settings, Trait
from covey.common.settings.foreign_names import counterpart, translate
from covey.common.state import Array, Columns, State
from covey.learners.replay.spec import ReplaySpec

if TYPE_CHECKING:
    from torch import Tensor

    from covey.actors.policies.policy import Architecture, Policy
    from covey.learners.data.dataset import Dataset
    from covey.learners.sources.dataset import Fitter
    from covey.learners.update.updater import Updater

MAX_HIDDEN_WEIGHTS = 100_000_000
OF_THE_WEIGHTS = Trait("It says what the weights mean, so init_from cannot change it.", (FIXED,))
OF_THE_RATE = Trait("It reaches the updates through `Algorithm.rate`, so steering it builds no worker again.")


@dataclass(frozen=True)
class Progress:
    """Where the run stands when a round begins. Schedules are functions of this."""

    steps: int
    episodes: int
    anneal_steps: int

    def anneal(self, start: float, end: float) -> float:
        fraction = min(1.0, self.steps / self.anneal_steps)
        return start * (1 - fraction) + end * fraction


class Adder(Protocol):
    """Turns one actor's rollouts into training items."""

    def add(self, rollout: Rollout) -> Any:
        """A `Push` if the algorithm has a replay; otherwise whatever its learner takes."""

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


@dataclass(frozen=True)
class Learned:
    metrics: Mapping[str, float | Tensor] = field(default_factory=dict)
    """By TensorBoard tag, besides those that the losses gave. One that is not finite is left out."""
    priorities: Array | Tensor | None = None
    """For a prioritized replay, [updates, batch]."""


class Learner(Protocol):
    """Updates the policy, through the `Updater` that it was built with."""

    def learn(self, data: Sequence[Any], progress: Progress) -> Learned:
        """`data` has each actor's items, or each shard's `Sample`, in order."""

    def get_state(self) -> State:
        """Whatever it has besides the policy and the optimizer."""

    def set_state(self, state: State) -> None: ...


def _widths(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _bounded(widths: tuple[int, ...]) -> tuple[int, ...]:
    if sum(before * after for before, after in itertools.pairwise(widths)) > MAX_HIDDEN_WEIGHTS:
        raise ValueError(f"must come to at most {MAX_HIDDEN_WEIGHTS:,} weights")
    return widths


_Widths = Annotated[
    tuple[Annotated[Count, Field(ge=1, le=16_384)], ...],
    BeforeValidator(_widths),
    AfterValidator(_bounded),
    Field(max_length=32),
]
Fraction = Annotated[Real, Field(ge=0, le=1)]


class FitSettings(Settings):
    """The settings that an algorithm has besides its own when it learns offline, in `covey.fit`."""

    online_only: ClassVar[tuple[str, ...]] = ()
    """The algorithm's settings that cannot apply offline, and which a fit therefore refuses."""

    def sized(self, algorithm: Any, steps: int) -> Self:
        """With the defaults filled in that depend on the dataset, which has `steps` steps."""
        return self


class Algorithm(Settings):
    """The settings that all algorithms share, and the parts that each must build."""

    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults for run settings, such as `rollout_steps`."""
    async_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults under the async schedule, for settings of the run or of the algorithm."""
    tuning_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults for a run that starts from a trained policy, which it should not first unlearn."""
    fixed_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that saved state depends on, which a resume cannot change. `FIXED` fields join them."""
    initial_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that only say how a new policy starts, which `Run.change_settings` therefore refuses."""
    fit_settings: ClassVar[type[FitSettings] | None] = None
    """The settings of its `fitter`. None if it cannot learn offline."""
    takes_float64: ClassVar[bool] = False
    """Whether its parts can take float64 inputs, as they can if only `Policy.encode` reads them. A subclass
    that builds a part of its own has to say so again."""
    takes_tensors: ClassVar[bool] = False
    """Whether its adder and learner can take a rollout that is still on a device. Likewise."""

    gamma: Fraction = 0.99
    """The discount per step."""
    learning_rate: Annotated[Real, Field(gt=0, le=10), OF_THE_RATE] = 1e-3
    """The optimizer's step size at the start."""
    anneal_rate_to: Annotated[Fraction, OF_THE_RATE] = 0.1
    """The learning rate falls linearly to this fraction of itself over anneal_steps; 1 keeps it constant."""
    optimizer: Literal["adam", "adamw"] = "adam"
    """Adam, or AdamW with its decoupled weight decay."""
    weight_decay: Fraction = 0.0
    """The optimizer's weight decay."""
    adam_epsilon: Annotated[Real, Field(gt=0, le=1)] = 1e-5
    """The term that keeps Adam's denominator from 0."""
    max_grad_norm: Annotated[Real, Field(ge=0)] = 0.5
    """Gradients are scaled down to this norm; 0 for no limit."""
    hidden: Annotated[_Widths, FIXED] = (64, 64)
    """The widths of the hidden layers, which follow the CNN if there are images."""
    activation: Annotated[Literal["relu", "tanh", "elu", "silu"], FIXED] = "tanh"
    """The hidden layers' activation."""
    layer_norm: Annotated[bool, FIXED] = False
    """Normalize each hidden layer before its activation."""
    network: Any = None
    """Your own network, in place of the CNN and hidden layers."""
    own_logits: Annotated[bool, OF_THE_WEIGHTS] = False
    """Your network gives each discrete action's logit or value itself, and covey adds no head."""
    critic_only: Annotated[Names | None, Items("KEY", is_repeated=False), FIXED] = None
    """Entries of the observation that a critic sees and the actor does not, by dotted key. DQN does without
    them. The critic group of Isaac Lab or rsl_rl joins them, unless the list is empty."""
    normalize_observations: Annotated[bool | None, FIXED] = None
    """Standardize Box observations, other than pixels, by their running mean and variance. Default: on,
    unless the network is your own."""
    observation_outliers: Annotated[Literal["compress", "clip"], FIXED] = "compress"
    """Standardized values beyond 10 grow as their logarithm, and so stay distinct, or are clipped to 10."""
    normalize_rewards: Annotated[bool, FIXED] = False
    """Divide rewards by the running spread of the discounted return."""
    raw_observations: Annotated[bool, FIXED] = False
    """Give your own network the env's values in their own shape, with integers as int64: no scaling, no
    one-hot."""
    any_observation_scale: Annotated[bool, FIXED] = True
    """Standardize observations of any size and offset, and grids of whole numbers too. Off, that is done in
    float32, and such grids stay as they are."""
    shift_actions: Annotated[bool, FIXED] = True
    """Move a Box action that has one bound inside that bound. Off, it is only clipped to it."""

    def _check_each(self, settings: Mapping[str, Any]) -> None:
        for name in settings:
            if name not in type(self).model_fields:
                raise _not_its_setting(name, type(self))
        super()._check_each(settings)

    def _is_chosen(self, name: str, built_in: type[Algorithm]) -> bool:
        """Whether the user gave this setting, or their subclass of `built_in` has another default."""
        return name in self.model_fields_set or getattr(self, name) != built_in.model_fields[name].default

    @abstractmethod
    def policy(self, spaces: Spaces) -> Policy: ...

    @abstractmethod
    def adder(self, spaces: Spaces, streams: Array) -> Adder:
        """`streams` has a number for each of the actor's envs, by which replay knows its frames."""

    @abstractmethod
    def learner(self, updater: Updater, generator: np.random.Generator) -> Learner:
        """`generator` is seeded and checkpointed for the learner."""

    def fitter(
        self, settings: Any, policy: Policy, dataset: Dataset, generator: np.random.Generator
    ) -> Fitter:
        """What trains `policy` offline on `dataset`. `settings` is an instance of `fit_settings`."""
        raise _no_fitter(type(self))

    def repays_compiling(self, steps: int) -> bool:
        """Whether a run of `steps` should compile its update, if the user has not said.

        A subclass that builds a policy or a learner of its own has to say so again.
        """
        return False

    def defaults_for(self, envs: int, rollout_steps: int | None) -> dict[str, Any]:
        """Settings of its own or of the run that suit hundreds of `envs`. The user's own win over them."""
        return {}

    def needs_state(self) -> bool:
        """Whether a rollout's inputs should also have a PettingZoo env's `state()`, flat, under "state"."""
        return False

    def replay(self) -> ReplaySpec | None:
        """None if the actors' items go straight to the learner."""
        return None

    def epsilon(self, steps: Array, envs: Array, total_envs: int) -> Array | None:
        """The chance of a random action at `steps` [rows, 1] for `envs` [envs], if the policy explores so."""
        return None

    def noise(self, normal: NoiseSource, envs: Array) -> NoiseSource:
        """The draws that `envs` explore with, made from `normal`. It may keep nothing between rollouts."""
        return normal

    def appraise(self, policy: Policy, rollout: Rollout) -> Columns:
        """Under async, the extras from which the adder makes a prioritized replay's first priorities."""
        return {}

    def measure_returns(self, sums: Array) -> Moments | None:
        """What `normalize_rewards` takes from a rollout, given each step's discounted return so far."""
        return Moments.of(sums)

    def fit(self, spaces: Spaces, anneal_steps: int) -> Self:
        """Refuse spaces that this cannot learn in, and fill in settings that depend on the run.

        It is called before any run, online or offline. Learning from data is `fitter`'s job.
        """
        return self

    def normalizing(self, spaces: Spaces) -> Self:
        """With `normalize_observations` decided."""
        can = any(part.continuous for part in spaces.policy_parts.values())
        if self.normalize_observations is None:  # A user's network may count on the env's own numbers.
            return self.replace(normalize_observations=can and self.network is None)
        if self.normalize_observations and not can:
            raise ConfigError(
                "normalize_observations has no effect on pixels and discrete or raw parts. Leave it out."
            )
        return self

    def unused(self) -> dict[str, str]:
        norm = ["layer_norm"] if self.layer_norm else []  # Turning it off is always allowed.
        if self.network is None:
            return {} if self.hidden else dict.fromkeys(norm, "without hidden layers")
        return dict.fromkeys(["hidden", "activation", *norm], "with your own network")

    def rate(self, progress: Progress) -> float:
        return self.learning_rate * progress.anneal(1.0, self.anneal_rate_to)

    def architecture(self, spaces: Spaces) -> Architecture:
        from covey.actors.policies.policy import Architecture

        return Architecture(
            spaces,
            self.hidden,
            self.activation,
            self.network_factory(),
            bool(self.normalize_observations),
            self.normalize_rewards,
            layer_norm=self.layer_norm,
            own_logits=self.own_logits,
        )

    def network_factory(self) -> Callable[[Any], Any] | None:
        if references.is_unsaved(self.network):
            raise ConfigError(
                f"This run's network has no import reference: {self.network}. Pass it again, as network= "
                "in Python or as --network file.py:Name."
            )
        factory = references.load(self.network) if isinstance(self.network, str) else self.network
        is_instance = not isinstance(factory, type) and hasattr(factory, "state_dict")
        if factory is not None and (is_instance or not callable(factory)):
            raise ConfigError(
                "network must be a class or function that takes the input shape and gives a module."
            )
        return factory  # type: ignore[no-any-return]


def encoded_for(algorithm: Algorithm, spaces: Spaces) -> Spaces:
    """`spaces` as this algorithm's policy takes them."""
    any_scale = algorithm.any_observation_scale
    float64 = any_scale and bool(algorithm.normalize_observations) and _takes_float64(type(algorithm))
    compress = algorithm.observation_outliers == "compress"
    raw, hidden = algorithm.raw_observations, algorithm.critic_only or ()
    encoding = Encoding(any_scale, float64, raw, compress, algorithm.shift_actions, hidden)
    return replace(spaces, encoding=encoding)


def adapted(algorithm: Algorithm, spaces: Spaces) -> tuple[Algorithm, Spaces]:
    """The algorithm with `normalize_observations` decided, and an env's spaces encoded for it."""
    for name in ("raw_observations", "own_logits"):
        if getattr(algorithm, name) and algorithm.network is None:
            raise ConfigError(f"{name} has no effect without your own network. Leave it out.")
    if algorithm.own_logits and spaces.actions.has_box:
        raise ConfigError(
            f"own_logits is for discrete actions, and this env has {spaces.action_space}. Leave it out."
        )
    algorithm = algorithm.normalizing(encoded_for(algorithm, spaces))
    return algorithm, encoded_for(algorithm, spaces)


def _takes_float64(kind: type[Algorithm]) -> bool:
    """A subclass's own policy or learner may feed the inputs to float32 layers, whatever its base says."""
    parts = {"policy", "adder", "learner", "fitter", "appraise"}
    return still_holds(kind, "takes_float64", parts) and kind.takes_float64


def takes_tensors(kind: type[Algorithm]) -> bool:
    return still_holds(kind, "takes_tensors", {"adder", "learner", "appraise"}) and kind.takes_tensors


def is_built_in(algorithm: Algorithm) -> bool:
    """Whether all the code that its updates run is covey's."""
    parts = (
        getattr(algorithm, name, None) for name in ("policy", "learner", "architecture", "fitter", "source")
    )
    return all(str(getattr(part, "__module__", "")).startswith("covey.") for part in parts if part)


def compiles_by_default(algorithm: Algorithm, steps: int) -> bool:
    """A subclass's own loss may have effects in Python, which a compiled update would skip."""
    parts = {"policy", "learner", "architecture"}
    return still_holds(type(algorithm), "repays_compiling", parts) and algorithm.repays_compiling(steps)


def still_holds(kind: type[Algorithm], claim: str, parts: set[str]) -> bool:
    """Whether the attribute `claim` was set no earlier in the class's ancestry than any of `parts`."""
    return claim in vars(next(base for base in kind.__mro__ if {claim, *parts} & vars(base).keys()))


def fit_settings_of(kind: type[Algorithm]) -> type[FitSettings]:
    """Refuses an algorithm that cannot learn offline."""
    if kind.fit_settings is None or kind.fitter is Algorithm.fitter:
        raise _no_fitter(kind)
    return kind.fit_settings


def _not_its_setting(name: str, kind: type[Algorithm]) -> ConfigError:
    own = kind.model_fields
    example = f"covey.train({kind.__name__}(...), env, {{}}=...)"
    if name in RESERVED_NAMES:
        return ConfigError(
            f"{name} is a setting of the run, not of {kind.__name__}. It goes to train, as in "
            f"{example.format(name)}."
        )
    known = {*own, *RESERVED_NAMES}
    hint, meant = translate(name, known) or suggest(name, own), counterpart(name, known)
    if meant and meant.setting in RESERVED_NAMES:
        hint += f" It goes to train, as in {example.format(meant.setting)}."
    elif not meant:  # This layer does not know the newer settings of a run.
        hint += " A setting of the run goes to train."
    return ConfigError(f"There is no setting '{name}' in {kind.__name__}.{hint}")


def _no_fitter(kind: type[Algorithm]) -> ConfigError:
    return ConfigError(
        f"{kind.__name__} cannot be fitted to data. Use a built-in one, or give it a `fitter` method and set "
        "its `fit_settings` to covey.extend.FitSettings or a subclass."
    )
