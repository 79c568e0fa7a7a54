"""A network with a recurrent cell after it, and the layout of a policy's memory.

A memory is one vector: the state of each tower's cell, and with `feed_previous`, the previous action and
reward. Inputs are for one step, or for sequences, as `actors.rollout` describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.memory.cells import CellFactory, make_cell
from covey.actors.policies.networks import DefaultNetwork, UserNetwork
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


class RecurrentTower(nn.Module):
    """Its features are the cell's output beside the network's own, so what needs no memory is learned as
    fast as without it.
    """

    def __init__(
        self, network: DefaultNetwork | UserNetwork, recurrence: Recurrence, actions: Actions
    ) -> None:
        super().__init__()
        self.network = network
        self.previous_size = actions.size + 1 if recurrence.feed_previous else 0
        self.cell = make_cell(recurrence.cell, network.width + self.previous_size, recurrence.size)
        self.width = self.cell.width + network.width

    def forward(
        self, encoded: Sequence[Tensor], inputs: dict[str, Tensor], place: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The features of each row, and the last state. `place` counts the towers before it in the memory."""
        features, memory, size = self.network.forward(encoded), inputs[MEMORY], self.cell.state_size
        state, seen = memory[:, place * size : (place + 1) * size], features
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


class NextMemory(nn.Module):
    """Puts the towers' states and the action together. The reward's place is left for the player to fill."""

    dimension: Tensor
    choice: Tensor

    def __init__(self, tower: RecurrentTower, towers: int, actions: Actions) -> None:
        super().__init__()
        self._feeds_previous, self._width = bool(tower.previous_size), actions.width
        self.size = towers * tower.cell.state_size + tower.previous_size
        sizes = actions.choices.sizes if actions.choices else np.zeros(0, np.int64)
        dimension = np.repeat(np.arange(len(sizes)), sizes)
        choice = np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes)[dimension]
        self._choices = len(sizes)
        self.register_buffer("dimension", torch.tensor(dimension), persistent=False)
        self.register_buffer("choice", torch.tensor(choice, dtype=torch.float32), persistent=False)

    def forward(self, states: list[Tensor], action: Tensor) -> Tensor:
        if not self._feeds_previous:
            return torch.cat(states, 1)
        flat, parts = action.float().reshape(action.shape[0], self._width), list(states)
        if self._choices:
            parts.append((flat.index_select(1, self.dimension) == self.choice).float())
        if self._choices < self._width:
            parts.append(flat[:, self._choices :])
        return torch.cat([*parts, torch.zeros_like(flat[:, :1])], 1)
