"""N-step transitions from a replay, whose sums are cut where they leave the policy that is being learned."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.networks import Tower
from covey.actors.policies.policy import Policy, Tensors, device_of, to_tensors
from covey.common.state import Array, Columns, take
from covey.learners.losses import Cut
from covey.learners.replay.spec import Sample
from covey.learners.replay_settings import ReplaySettings
from covey.learners.sources.replay import Minibatch, Objective, join_shards, rows_of
from covey.learners.update.updater import Updater

Judge = Callable[[Tensors, Tensor], tuple[Tensor, Tensor]]
"""From rows of inputs and actions: whether the policy would act so, and what to add to the step's reward."""


def _take(span: slice, inputs: Tensors, batch: Tensors, *rest: Any) -> tuple[Any, ...]:
    share = {"share": (span.stop - span.start) / len(batch["weight"])}
    others = (rows_of(one, span) if isinstance(one, dict) else one for one in rest)
    return rows_of(inputs, span), rows_of(batch, span) | share, *others


class TransitionBatch(Minibatch):
    """`context` has the observations that the rows bootstrap from."""

    cut = Cut(lambda inputs, batch, *_: len(batch["weight"]), _take)

    @staticmethod
    def upload(
        data: Sequence[Sample],
        weights: Array,
        settings: ReplaySettings,
        updater: Updater,
        objective: Objective,
    ) -> Iterator[list[Tensors]]:
        data = [cut_sums(sample, updater.policy, settings.gamma, objective.judge) for sample in data]
        items = join_shards([sample.items for sample in data])
        batch = {name: items[name] for name in ("action", "discount")}
        batch |= {"reward": items["reward"] / np.float32(updater.policy.reward_scale()), "weight": weights}
        batch = objective.prepare(batch, np.full((len(weights), 1), weights.shape[1]))
        seen, after = [sample.inputs for sample in data], [sample.next_inputs for sample in data]
        for piece in updater.upload_slices(*seen):  # A round of images is large.
            yield updater.upload(join_shards(seen, piece), rows_of(batch, piece), join_shards(after, piece))

    @functools.cached_property
    def _encoded(self) -> list[Tensor]:
        return self.policy.encode(self.inputs)

    @functools.cached_property
    def _next_encoded(self) -> list[Tensor]:
        return self.policy.encode(self.context)

    def now(self, tower: Tower) -> Tensor:
        return tower.step(self._encoded, self.inputs)[0]

    def next(self, tower: Tower) -> Tensor:
        return tower.step(self._next_encoded, self.context)[0]

    def returns(self, reward: Tensor, next_value: Tensor, judge: object) -> Tensor:
        return reward.unsqueeze(1) + self.batch["discount"].unsqueeze(1) * next_value


def cut_sums(sample: Sample, policy: Policy, gamma: float, judge: Judge) -> Sample:
    """The sample with each sum ending before the first of its later actions that `judge` rejects.

    A sum charges its first action for those that follow. That is fair only while the policy would take them
    too, and the policy keeps changing, so it is asked each time that an item is drawn.
    """
    between, shape = sample.between, sample.keys.shape
    if between is None:
        return sample
    reward, discount = sample.items["reward"].flatten(), sample.items["discount"].flatten()
    after = {
        name: column.reshape(-1, *column.shape[2:]).copy() for name, column in sample.next_inputs.items()
    }
    bonus, rows = np.zeros_like(reward), np.arange(len(reward))
    for step in range(between.action.shape[1]):
        rows = rows[between.steps[rows] > step]
        if not len(rows):
            break
        inputs = take(take(between.inputs, step), rows)
        follows, earned = _judged(policy, judge, inputs, between.action[rows, step])
        cut, rows, weight = rows[~follows], rows[follows], gamma ** (step + 1)
        reward[cut], discount[cut] = between.reward[cut, step], weight
        for name, column in after.items():
            column[cut] = inputs[name][~follows]
        bonus[rows] += weight * earned[follows]
    return replace(
        sample,
        next_inputs={name: column.reshape(*shape, *column.shape[1:]) for name, column in after.items()},
        items=sample.items | {"reward": (reward + bonus).reshape(shape), "discount": discount.reshape(shape)},
        between=None,
    )


@torch.no_grad()
def _judged(policy: Policy, judge: Judge, inputs: Columns, action: Array) -> tuple[Array, Array]:
    device, size = device_of(policy), policy.spaces.inference_batch_size
    pieces = [
        judge(to_tensors(take(inputs, rows), device), torch.tensor(action[rows], device=device))
        for rows in (slice(first, first + size) for first in range(0, len(action), size))
    ]
    follows, earned = (torch.cat(column).cpu().numpy() for column in zip(*pieces, strict=True))
    return follows, earned
