"""Playing a slice of a batch, to the same bits as when the whole batch is played.

The last bits of a matrix product depend on the batch's size and on a row's place in it, and not on the other
rows' values. So the policy always gets the whole batch's shape, with blanks for the rows that are elsewhere.
Only the built-in CNNs, which cost the most, leave the blanks out: see `narrowing`.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from covey.actors.collect.narrowing import Narrowing
from covey.actors.envs.backends.step import Step
from covey.actors.player import Choice, Player
from covey.actors.policies.policy import Policy, device_of, to_tensors
from covey.actors.rollout import MEMORY
from covey.actors.spaces import Spaces
from covey.common.state import Array, Columns, take


class SlicePlayer:
    """What `collect` needs of a `Player`. Noise is the whole batch's, and all else is of these rows."""

    def __init__(self, player: Player, rows: slice, size: int) -> None:
        self._player, self._rows, self._size = player, rows, size
        self.has_memory, self.draw_noise = player.has_memory, player.draw_noise
        self._narrowing = Narrowing(player.policy, rows)

    def _padded(self, values: Array, blank: float) -> Array:
        whole = np.full((self._size, *values.shape[1:]), blank, values.dtype)
        whole[self._rows] = values
        return whole

    def padded_inputs(self, inputs: Columns) -> Columns:
        whole = self._player.policy.spaces.empty(self._size)
        for name, column in inputs.items():
            if name in whole:
                whole[name][self._rows] = column
            else:
                whole[name] = self._padded(column, 0)
        return whole

    def act(self, inputs: Columns, noise: Array | None) -> Choice:
        with self._narrowing.active():
            choice = self._player.act(self.padded_inputs(inputs), noise)
        return Choice(choice.action[self._rows], choice.kept)

    def extras(self, choices: Sequence[Choice]) -> Columns:
        return {name: grid[:, self._rows] for name, grid in self._player.extras(choices).items()}

    def memory_of(self, rows: int) -> Array:
        return self._player.memory_of(self._size)[self._rows]

    def reset(self, rows: Array) -> None:
        self._player.reset(self._padded(rows, True))

    def observe(self, step: Step) -> Array | None:
        flags = {
            name: self._padded(getattr(step, name), False) for name in ("terminated", "truncated", "valid")
        }
        memory = self._player.observe(Step({}, self._padded(step.reward, 0), finals={}, **flags))
        return None if memory is None else memory[self._rows]


def mixes_rows(policy: Policy, inputs: Columns) -> bool:
    """Whether one half of a batch gets other results when the other half is blank."""
    inputs = _varied(policy.spaces, inputs)
    size = len(next(iter(inputs.values())))
    noise = np.zeros((size, policy.noise_size), np.float32)

    def results(rows: slice) -> list[Array]:
        whole = Player(policy, same_bits=True)
        player = SlicePlayer(whole, rows, size)
        choice = player.act(take(inputs, rows), noise)
        found = [choice.action, *(grid[0] for grid in player.extras([choice]).values())]
        seen = player.padded_inputs(take(inputs, rows))
        seen |= {MEMORY: whole.memory_of(size)} if whole.has_memory else {}
        with torch.no_grad(), suppress(NotImplementedError):  # A greedy action hides most changes.
            found.append(policy.value(to_tensors(seen, device_of(policy))).cpu().numpy()[rows])
        return found

    together = results(slice(0, size))
    return not all(
        np.array_equal(own, among[rows], equal_nan=True)
        for rows in (slice(0, size // 2), slice(size // 2, size))
        for own, among in zip(results(rows), together, strict=True)
    )


def _varied(spaces: Spaces, inputs: Columns) -> Columns:
    """Envs often start alike, and then look like blanks."""
    space, generator = copy.deepcopy(spaces.observation_space), np.random.default_rng(0)
    space.seed(0)
    varied = {name: np.array(column) for name, column in inputs.items()}
    for name, part in spaces.parts.items():
        column = varied[name]
        if column.dtype.kind == "f":  # A sample within float32's widest bounds would overflow.
            column += generator.standard_normal(column.shape) * (1 + abs(column))
        else:
            column[:] = [part.read(space.sample()) for _ in column]
    return varied
