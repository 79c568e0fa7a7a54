"""A tower whose core is a recurrent cell, and the layout of a policy's memory.

A memory is one vector: the state of each tower's cell, and with `feed_previous`, the previous action and
reward. Without a cell it is empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.memory.cells import CellFactory, make_cell
from covey.actors.policies.networks import Tensors, Tower
from covey.actors.rollout import MEMORY, PREVIOUS, STARTS
from covey.actors.spaces.actions import Actions

MIN_WIDTH_TO_NORMALIZE = 16
"""Layer normalization drops the mean and the scale of the features, which would be most of a few."""


@dataclass(frozen=True)
class Recurrence:
    cell: str | CellFactory
    """ "gru", "lstm", or what makes the user's from the widths of its input and its output."""
    size: int = 64
    feed_previous: bool = False


def symlog(values: Tensor) -> Tensor:
    """Keeps rewards and amounts of any scale within a network's reach (Hafner et al., 2023)."""
    return values.sign() * (1 + values.abs()).log()


class RecurrentTower(Tower):
    """Its features are the cell's output beside the network's own, so what needs no memory is learned as
    fast as without it.
    """

    def __init__(self, network: Tower, recurrence: Recurrence, actions: Actions) -> None:
        super().__init__()
        self.network = network
        self.previous_size = actions.size + 1 if recurrence.feed_previous else 0
        self.cell = make_cell(recurrence.cell, network.width + self.previous_size, recurrence.size)
        self.width, self.state_size = self.cell.width + network.width, self.cell.state_size

    def step(
        self, encoded: Sequence[Tensor], inputs: Tensors, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        seen = features = self.network.forward(encoded)
        memory = inputs[MEMORY]
        if state is None:
            state = memory[:, self.offset : self.offset + self.state_size]
        if seen.shape[1] >= MIN_WIDTH_TO_NORMALIZE:
            seen = nn.functional.layer_norm(seen, seen.shape[1:])
        if self.previous_size:
            previous = inputs[PREVIOUS] if STARTS in inputs else memory[:, -self.previous_size :]
            seen = torch.cat([seen, symlog(previous)], 1)
        if STARTS in inputs:
            grid = (-1, len(memory))
            keep = (~inputs[STARTS]).to(seen.dtype).view(*grid, 1)
            outputs, state = self.cell.unroll(seen.unflatten(0, grid), state, keep)
            outputs = outputs.flatten(0, 1)
        else:
            outputs, state = self.cell.step(seen, state)
        return torch.cat([outputs, features], 1), state


class MemoryLayout(nn.Module):
    """Gives each of a policy's towers its columns of the memory. The first tower is the one that acts."""

    dimension: Tensor
    choice: Tensor

    def __init__(self, towers: Sequence[Tower], actions: Actions) -> None:
        super().__init__()
        self._others, self._width = list(towers[1:]), actions.width
        self.size = self.previous_size = towers[0].previous_size if towers else 0
        for tower in towers:
            tower.offset = self.size - self.previous_size
            self.size += tower.state_size
        self._choices = actions.choices.width if actions.choices else 0
        if self.previous_size and actions.choices:
            dimension = np.repeat(np.arange(self._choices), actions.choices.sizes)
            choice = np.arange(actions.choices.size) - actions.choices.offsets[dimension]
            self.register_buffer("dimension", torch.tensor(dimension), persistent=False)
            self.register_buffer("choice", torch.tensor(choice, dtype=torch.float32), persistent=False)

    def forward(self, state: Tensor, action: Tensor, encoded: Sequence[Tensor], inputs: Tensors) -> Tensors:
        """The next memory as an extra, given the first tower's state. The player fills in the reward."""
        if not self.size:
            return {}
        parts = [state, *(tower.step(encoded, inputs)[1] for tower in self._others)]
        if self.previous_size:
            flat = action.float().reshape(action.shape[0], self._width)
            if self._choices:
                parts.append((flat.index_select(1, self.dimension) == self.choice).float())
            if self._choices < self._width:
                parts.append(flat[:, self._choices :])
            parts.append(torch.zeros_like(flat[:, :1]))
        return {MEMORY: torch.cat(parts, 1)}
