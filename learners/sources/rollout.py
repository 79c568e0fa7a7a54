"""A round's rollout as minibatches. Each holds whole sequences, which without memory are one step long."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.policy import Tensors, in_batches
from covey.actors.rollout import MEMORY
from covey.actors.spaces import Spaces
from covey.common.state import Columns, take
from covey.learners.adders import Segment
from covey.learners.losses import Cut

_SEQUENCE = "sequence.number"
"""For each row, which of the stored memories its sequence starts from."""


class RolloutSource:
    def __init__(self, segment: Segment) -> None:
        steps, envs = segment.valid.shape
        length = 1 if segment.memory is None else math.ceil(steps / len(segment.memory))
        self.segment = segment = _padded(segment, -steps % length)
        self.sequences = (
            np.arange(segment.valid.size).reshape(-1, length, envs).swapaxes(0, 1).reshape(length, -1)
        )
        """[steps, sequences]: their rows."""
        self.inputs = flat_rows(segment.inputs)
        """What `select` and `evaluate` take, once it is on the device."""
        if segment.memory is not None:
            numbers = np.empty(segment.valid.size, np.int64)
            numbers[self.sequences] = np.arange(self.sequences.shape[1])
            self.inputs |= flat_rows({MEMORY: segment.memory}) | {_SEQUENCE: numbers}

    def shuffle(self, generator: np.random.Generator, minibatch_size: int, epochs: int) -> Columns:
        """`indices` [epochs, minibatches, steps, sequences], and `weights` [epochs, minibatches, rows].

        Each minibatch's weights sum to 1. The shapes depend on the settings alone: the sequences with a valid
        row are dealt out evenly, and what room is left is filled with rows that weigh nothing.
        """
        valid, (length, total) = self.segment.valid.ravel(), self.sequences.shape
        count = math.ceil(total / max(1, minibatch_size // length))
        size, usable = math.ceil(total / count), np.flatnonzero(valid[self.sequences].any(0))
        places = np.arange(size * count).reshape(size, count).T[: len(usable)]
        chosen = np.array([generator.permutation(usable) for _ in range(epochs)])[:, places % len(usable)]
        indices = np.moveaxis(self.sequences[:, chosen], 0, 2)
        counts = (valid[indices] & (places < len(usable))[:, None]).reshape(epochs, len(places), -1)
        return {"indices": indices, "weights": (counts / counts.sum(2, keepdims=True)).astype(np.float32)}

    @torch.no_grad()
    def evaluate(self, function: Callable[[Tensors], Tensor], inputs: Tensors, spaces: Spaces) -> Tensor:
        """`function` of every row, computed on as many sequences at a time as keeps its memory small."""
        if MEMORY not in inputs:
            return in_batches(function, inputs, spaces)
        results = inputs[MEMORY].new_empty(self.sequences.size)
        at_once = max(1, spaces.inference_batch_size // len(self.sequences))
        for index in torch.split(torch.tensor(self.sequences, device=results.device), at_once, 1):
            results[index.flatten()] = function(select(inputs, index))
        return results


def select(columns: Tensors, index: Tensor) -> Tensors:
    """The rows `index` [steps, sequences], step after step, with the memory before each sequence."""
    rows = index.flatten()
    chosen = {
        name: one.index_select(0, rows) for name, one in columns.items() if name not in (MEMORY, _SEQUENCE)
    }
    if MEMORY in columns:
        chosen[MEMORY] = columns[MEMORY].index_select(0, columns[_SEQUENCE][index[0]])
    return chosen


def _take(span: slice, index: Tensor, weight: Tensor, *shared: Any) -> tuple[Any, ...]:
    return index[:, span], weight.view_as(index)[:, span].flatten(), *shared


BY_SEQUENCES = Cut(lambda index, *_: index.shape[1], _take)
"""For a loss that takes a minibatch's `indices` and `weights` first, and sums its rows by those weights."""


def flat_rows(grids: Columns) -> Columns:
    return {name: grid.reshape(-1, *grid.shape[2:]) for name, grid in grids.items()}


def _padded(segment: Segment, missing: int) -> Segment:
    """With so many more steps, which are not valid."""
    if not missing:
        return segment

    steps = len(segment.valid)
    rows = np.minimum(np.arange(steps + missing), steps - 1)
    flags = ("reward", "terminated", "truncated", "valid")
    return replace(
        segment,
        inputs=take(segment.inputs, rows),
        extras=take(segment.extras, rows),
        action=segment.action[rows],
        **{name: np.pad(getattr(segment, name), [(0, missing), (0, 0)]) for name in flags},  # type: ignore[arg-type]
    )
