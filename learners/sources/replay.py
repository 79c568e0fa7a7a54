"""The learner of every built-in algorithm with a replay, between a source of minibatches and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

from covey.actors.policies.networks import Tower
from covey.actors.policies.policy import Policy, Tensors
from covey.actors.spaces.actions import MASK
from covey.common.state import Array, Columns, State, concatenate
from covey.learners.algorithm import Learned, Progress
from covey.learners.losses import Cut
from covey.learners.replay.spec import Sample, importance_weights
from covey.learners.replay_settings import ReplaySettings
from covey.learners.update.updater import Updater

Column = TypeVar("Column", Array, Tensor)
Head = Callable[[Tensor, Tensor | None], Sequence[Tensor]]


class Objective(Protocol):
    """An algorithm's losses, with the target networks and optimizers that they need."""

    def begin_round(self, progress: Progress) -> None: ...

    def judge(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor]:
        """For `cut_sums`."""

    def prepare(self, batch: Columns, steps: Array) -> Columns:
        """A round's `batch` as the losses take it. `steps` [updates, 1] counts the rows that are steps."""

    def update(self, inputs: Tensors, batch: Tensors, context: Tensors) -> list[Tensors]:
        """An update for each minibatch. Gives outputs [updates, ...], with a "priority" if that is needed."""

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


@dataclass
class Minibatch(ABC):
    """What a loss sees of a minibatch from a replay: rows of steps, whichever way those were stored.

    `batch` has each row's `action`, `reward`, `discount` and importance `weight`. `inputs` and `context` are
    the source's own. `policy` encodes them.
    """

    policy: Policy
    settings: ReplaySettings
    inputs: Tensors
    batch: Tensors
    context: Tensors
    cut: ClassVar[Cut]
    """For a loss that takes those three first. A part's `batch` gains `share`, its fraction of the rows."""

    @staticmethod
    @abstractmethod
    def upload(
        data: Sequence[Sample],
        weights: Array,
        settings: ReplaySettings,
        updater: Updater,
        objective: Objective,
    ) -> Iterator[list[Tensors]]:
        """`inputs`, `batch` and `context` of a round's minibatches, in pieces of [updates, ...]."""

    @abstractmethod
    def now(self, tower: Tower) -> Tensor:
        """The tower's features of each row's observation."""

    @abstractmethod
    def next(self, tower: Tower) -> Tensor:
        """The tower's features of the observation that each row bootstraps from."""

    def raw(self, names: Iterable[str], is_next: bool = False) -> Tensors:
        """Those parts of each row's observation, or of the one that it bootstraps from."""
        return {name: (self.context if is_next else self.inputs)[name] for name in names}

    def now_and_next(self, tower: Tower, head: Head) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """What `head` makes of both, given their features and their action masks."""
        return head(self.now(tower), self.inputs.get(MASK)), head(self.next(tower), self.context.get(MASK))

    @abstractmethod
    def returns(
        self, reward: Tensor, next_value: Tensor, judge: Callable[[], tuple[Tensor, Tensor | None]]
    ) -> Tensor:
        """N-step returns [rows, quantiles], given each row's own `reward` [rows] and `next_value`.

        If the sums have yet to be cut, `judge` says of each row whether the policy would take its action, and
        may give a bonus for it.
        """

    def at_bootstrap(self, of_next: Tensor, judge: Callable[[], tuple[Tensor, Tensor | None]]) -> Tensor:
        """For each row, the row of `of_next` at which its sum in `returns` ends."""
        return of_next

    def mean(self, values: Tensor) -> Tensor:
        """Over the rows that are steps, and over any further axes."""
        return self.share_of(values.mean())

    def share_of(self, mean: Tensor) -> Tensor:
        """What a mean over these rows adds to that over the whole minibatch."""
        return mean * self.batch["share"] if "share" in self.batch else mean

    def priorities(self, errors: Tensor) -> Tensor:
        """The replay's items', from the rows' TD errors."""
        return errors.abs()


class ReplayLearner:
    def __init__(self, settings: ReplaySettings, updater: Updater, objective: Objective) -> None:
        self._settings, self._updater, self.objective = settings, updater, objective
        self._source = settings.source()

    def learn(self, data: Sequence[Sample], progress: Progress) -> Learned:
        settings, objective = self._settings, self.objective
        objective.begin_round(progress)
        if not data:  # The replay is still warming up.
            return Learned()
        exponent = progress.anneal(settings.importance_exponent, settings.importance_exponent_end)
        weights = importance_weights(data, exponent if settings.prioritized else 0.0)
        pieces = self._source.upload(data, weights, settings, self._updater, objective)
        outputs = [span for piece in pieces for span in objective.update(*piece)]
        if not settings.prioritized:
            return Learned()
        priorities = torch.cat([span["priority"] for span in outputs])
        return Learned({"replay/importance_exponent": exponent}, priorities)

    def get_state(self) -> State:
        return self.objective.get_state()

    def set_state(self, state: State) -> None:
        self.objective.set_state(state)


def periods(updates: int, done: int, every: int) -> Iterator[tuple[slice, bool]]:
    """The next `updates` after those `done`, in stretches, and whether each ends at a multiple of `every`."""
    first = 0
    while first < updates:
        end = min(updates, first + every - (done + first) % every)
        yield slice(first, end), (done + end) % every == 0
        first = end


def rows_of(columns: dict[str, Column], rows: slice | int) -> dict[str, Column]:
    return {name: column[rows] for name, column in columns.items()}


def join_shards(shares: Sequence[Columns], updates: slice = slice(None)) -> Columns:
    """Each shard gives its share of every minibatch, as arrays [updates, share, ...]."""
    shares = [rows_of(share, updates) for share in shares]
    return shares[0] if len(shares) == 1 else concatenate(shares, axis=1)
