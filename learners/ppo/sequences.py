"""PPO with memory: minibatches of sequences, each unrolled from the state that the actor stored."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.policy import Tensors
from covey.actors.rollout import MEMORY
from covey.common.state import Array, Columns
from covey.learners.adders import Segment
from covey.learners.ppo.learner import PPOLearner, flat_rows, select_rows


class RecurrentPPOLearner(PPOLearner):
    """A minibatch's indices are [steps, sequences] rows of the round. A sequence's first has its memory."""

    def _joined(self, segment: Segment) -> Segment:
        """Padded to whole sequences, with rows that are not valid."""
        assert segment.memory is not None
        self._length = math.ceil(len(segment.valid) / len(segment.memory))
        self._envs, missing = segment.valid.shape[1], -len(segment.valid) % self._length

        def padded(grid: Array, mode: str = "edge") -> Array:
            widths = [(0, missing), *[(0, 0)] * (grid.ndim - 1)]
            return np.pad(grid, widths, mode)  # type: ignore[call-overload, no-any-return]

        if not missing:
            return segment
        flags = ("reward", "terminated", "truncated", "valid")
        return replace(
            segment,
            inputs={name: padded(grid) for name, grid in segment.inputs.items()},
            extras={name: padded(grid) for name, grid in segment.extras.items()},
            action=padded(segment.action),
            **{name: padded(getattr(segment, name), "constant") for name in flags},  # type: ignore[arg-type]
        )

    def _sequences(self, rows: int) -> Array:
        """The rows of all sequences, [steps, sequences]."""
        return np.arange(rows).reshape(-1, self._length, self._envs).swapaxes(0, 1).reshape(self._length, -1)

    @torch.no_grad()
    def _upload_and_value(self, segment: Segment, *more: Columns) -> tuple[Tensors, Tensor, list[Tensors]]:
        assert segment.memory is not None
        columns = flat_rows(segment.inputs) | flat_rows({MEMORY: segment.memory})
        inputs, order, *others = self._updater.upload(
            columns, {"rows": self._sequences(segment.valid.size)}, *more
        )
        values = inputs[MEMORY].new_empty(segment.valid.size)
        at_once = max(1, self._policy.spaces.inference_batch_size // self._length)
        for index in torch.split(order["rows"], at_once, 1):
            values[index.flatten()] = self._policy.value(self._select(inputs, index))
        return inputs, values, others

    def _shuffle(self, valid: Array) -> tuple[Array, Array]:
        """Indices [minibatches, steps, sequences], and weights [minibatches, rows] that sum to 1."""
        sequences = self._sequences(len(valid))
        chosen, shares = self._deal(
            valid[sequences].max(0), max(1, self._settings.minibatch_size // self._length)
        )
        indices = np.ascontiguousarray(sequences[:, chosen].swapaxes(0, 1))
        counts = (valid[indices] & (shares > 0)[:, None]).reshape(len(indices), -1)
        return indices, (counts / counts.sum(1, keepdims=True)).astype(np.float32)

    def _select(self, inputs: Tensors, index: Tensor) -> Tensors:
        sequences = index[0] // (self._length * self._envs) * self._envs + index[0] % self._envs
        by_row = {name: column for name, column in inputs.items() if name != MEMORY}
        return select_rows(by_row, index) | {MEMORY: inputs[MEMORY].index_select(0, sequences)}
