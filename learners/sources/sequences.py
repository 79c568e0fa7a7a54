"""Sequences from a replay, with stored state and burn-in, as in R2D2 (Kapturowski et al., 2019)."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.networks import Tower
from covey.actors.policies.policy import Tensors
from covey.actors.rollout import MEMORY, STARTS
from covey.actors.spaces.actions import MASK
from covey.common.state import Array, Columns
from covey.learners.losses import Cut
from covey.learners.replay.spec import Sample
from covey.learners.replay_settings import ReplaySettings
from covey.learners.sequence_adder import SequenceAdder
from covey.learners.sources.replay import Head, Minibatch, Objective, join_shards, rows_of
from covey.learners.update.updater import Updater

_OF_STEPS = ACTION, REWARD, TERMINATED = SequenceAdder.ACTION, SequenceAdder.REWARD, SequenceAdder.TERMINATED
SHARE_OF_LARGEST = 0.9
"""A sequence's priority is this share of its largest error, and the rest of its mean error."""


def _take(span: slice, inputs: Tensors, batch: Tensors, context: Tensors, *rest: Any) -> tuple[Any, ...]:
    count = len(context[MEMORY])
    rows = {name: torch.unflatten(one, 0, (-1, count))[:, span].flatten(0, 1) for name, one in batch.items()}
    whole = {"share": (span.stop - span.start) / count, "steps": batch["valid"].sum()}
    return {name: one[:, span] for name, one in inputs.items()}, rows | whole, rows_of(context, span), *rest


@dataclass
class SequenceBatch(Minibatch):
    """`inputs` has every frame, as [frames, sequences, ...], and `context` the memory before the first.

    The rows are the steps after the burn-in, step after step. `batch["valid"]` is false where a row is an
    episode's last frame, and so no step.
    """

    _features: dict[Tower, Tensor] = field(default_factory=dict)
    cut = Cut(lambda inputs, batch, context, *_: len(context[MEMORY]), _take)

    @staticmethod
    def upload(
        data: Sequence[Sample],
        weights: Array,
        settings: ReplaySettings,
        updater: Updater,
        objective: Objective,
    ) -> Iterator[list[Tensors]]:
        steps = join_shards([{name: one.inputs[name] for name in (*_OF_STEPS, STARTS)} for one in data])
        grids = sequence_steps(_by_frame(steps, settings.burn_in), settings.gamma)
        grids["reward"] = grids["reward"] / np.float32(updater.policy.reward_scale())
        grids["weight"] = grids["valid"] * weights[:, None]
        batch = {name: grid.reshape(len(grid), -1, *grid.shape[3:]) for name, grid in grids.items()}
        batch = objective.prepare(batch, np.maximum(1, batch["valid"].sum(1, keepdims=True)))
        seen = [{name: one.inputs[name] for name in one.inputs if name not in _OF_STEPS} for one in data]
        # Recorded sequences may have no stored state, and start from a blank one.
        blank = updater.policy.initial_memory(1).cpu().numpy()
        memory = [{MEMORY: np.broadcast_to(blank, (*one.keys.shape, blank.size))} | one.items for one in data]
        for piece in updater.upload_slices(*(sample.inputs for sample in data)):
            frames = _by_frame(join_shards(seen, piece))
            yield updater.upload(frames, rows_of(batch, piece), join_shards(memory, piece))

    @functools.cached_property
    def burn_in(self) -> tuple[list[Tensor], Tensors]:
        return self._encoded(slice(self.settings.burn_in))

    @functools.cached_property
    def frames(self) -> tuple[list[Tensor], Tensors]:
        """The frames after the burn-in as rows, encoded and raw: one more than there are steps."""
        return self._encoded(slice(self.settings.burn_in, None))

    def _encoded(self, frames: slice) -> tuple[list[Tensor], Tensors]:
        rows = {name: grid[frames].flatten(0, 1) for name, grid in self.inputs.items()} | self.context
        return self.policy.encode(rows), rows

    def unroll(self, tower: Tower) -> Tensor:
        """The features of `frames`, computed once. The burn-in only refreshes the stored state."""
        if tower not in self._features:
            with torch.no_grad():
                state = tower.step(*self.burn_in)[1] if self.settings.burn_in else None
            self._features[tower] = tower.step(*self.frames, state)[0]
        return self._features[tower]

    def split(self, of_frames: Tensor) -> tuple[Tensor, Tensor]:
        """From a tensor with the rows of `frames`, the part for each step and the part for its successor."""
        sequences = len(self.context[MEMORY])
        return of_frames[:-sequences], of_frames[sequences:]

    def now(self, tower: Tower) -> Tensor:
        return self.split(self.unroll(tower))[0]

    def next(self, tower: Tower) -> Tensor:
        return self.split(self.unroll(tower))[1]

    def raw(self, names: Iterable[str], is_next: bool = False) -> Tensors:
        return {name: self.split(self.frames[1][name])[is_next] for name in names}

    def now_and_next(self, tower: Tower, head: Head) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """One pass gives both the steps and their successors."""
        now, after = zip(*map(self.split, head(self.unroll(tower), self.frames[1].get(MASK))), strict=True)
        return now, after

    def returns(
        self, reward: Tensor, next_value: Tensor, judge: Callable[[], tuple[Tensor, Tensor | None]]
    ) -> Tensor:
        batch, judge = self.batch, functools.cache(judge)
        own, discount = batch["reward"].unsqueeze(1), batch["discount"].unsqueeze(1)
        bonus = judge()[1] if self._passes else None
        own = own if bonus is None else own + bonus.unsqueeze(1)
        return reward.unsqueeze(1) + discount * self._ahead(next_value, judge, lambda on: own + discount * on)

    def at_bootstrap(self, of_next: Tensor, judge: Callable[[], tuple[Tensor, Tensor | None]]) -> Tensor:
        return self._ahead(of_next, functools.cache(judge), lambda later: later)

    @property
    def _passes(self) -> int:
        return min(self.settings.n_step, len(self.batch["reward"]) // len(self.context[MEMORY])) - 1

    def _ahead(
        self,
        of_next: Tensor,
        judge: Callable[[], tuple[Tensor, Tensor | None]],
        back: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Each pass takes in one more step, where the policy follows it. `back` goes back over a step."""
        ahead, sequences = of_next, len(self.context[MEMORY])
        for _ in range(self._passes):
            follows = (judge()[0] & self.batch["valid"])[sequences:].unsqueeze(1)
            later = torch.where(follows, back(ahead)[sequences:], of_next[:-sequences])
            ahead = torch.cat([later, of_next[-sequences:]])
        return ahead

    def mean(self, values: Tensor) -> Tensor:
        valid = self.batch["valid"]
        total = torch.where(valid, values.reshape(len(valid), -1).mean(1), 0).sum()
        return total / (self.batch["steps"] if "steps" in self.batch else valid.sum()).clamp_min(1)

    def priorities(self, errors: Tensor) -> Tensor:
        valid = self.batch["valid"].view(-1, len(self.context[MEMORY]))
        sizes = errors.abs().view_as(valid) * valid
        mean = sizes.sum(0) / valid.sum(0).clamp_min(1)
        return SHARE_OF_LARGEST * sizes.amax(0) + (1 - SHARE_OF_LARGEST) * mean


def sequence_steps(frames: Columns, gamma: float) -> Columns:
    """From frames [updates, steps + 1, ...] to the steps between them, [updates, steps, ...]."""
    return {
        "action": frames[ACTION][:, 1:],
        "reward": frames[REWARD][:, 1:],
        "discount": np.where(frames[TERMINATED][:, 1:], 0, gamma).astype(np.float32),
        "valid": ~frames[STARTS][:, 1:],
    }


def _by_frame(columns: Columns, first: int = 0) -> Columns:
    """From [updates, sequences, frames, ...] to [updates, frames, sequences, ...], from the `first` on."""
    return {name: column[:, :, first:].swapaxes(1, 2) for name, column in columns.items()}
