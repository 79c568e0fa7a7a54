"""Cutting n-step sums where they leave the policy that is being learned.

A sum charges its first action for those that follow. That is fair only while the policy would take them too,
and the policy keeps changing, so it is asked each time that an item is drawn.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.policy import Policy, Tensors, device_of, to_tensors
from covey.common.state import Array, Columns, take
from covey.learners.replay.spec import Sample

Judge = Callable[[Tensors, Tensor], tuple[Tensor, Tensor]]
"""From rows of inputs and actions: whether the policy would act so, and what to add to the step's reward."""


def cut_sums(sample: Sample, policy: Policy, gamma: float, judge: Judge) -> Sample:
    """The sample with each sum ending before the first of its later actions that `judge` rejects."""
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
