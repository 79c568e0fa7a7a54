"""Playing some rows of a batch, to the same bits as when all are played.

The last bits of a matrix product depend on the batch's size and on a row's place in it, and not on the other
rows' values. So the policy always gets the whole batch's shape, with blanks for the rows that are elsewhere.
"""

from collections.abc import Sequence

import numpy as np

from covey.actors.envs.step import Step
from covey.actors.player import Choice, Player
from covey.actors.policies.policy import Policy
from covey.common.state import Array, Columns, take


class SomeRows:
    """What `collect` needs of a `Player`. Noise is the whole batch's, and all else is of these rows."""

    def __init__(self, player: Player, rows: slice, size: int) -> None:
        self._player, self._rows, self._size = player, rows, size
        self.has_memory, self.draw_noise = player.has_memory, player.draw_noise

    def _padded(self, values: Array, blank: float) -> Array:
        whole = np.full((self._size, *values.shape[1:]), blank, values.dtype)
        whole[self._rows] = values
        return whole

    def act(self, inputs: Columns, noise: Array | None) -> Choice:
        whole = self._player.policy.spaces.blank(self._size)
        for name, column in inputs.items():
            if name in whole:
                whole[name][self._rows] = column
            else:
                whole[name] = self._padded(column, 0)
        choice = self._player.act(whole, noise)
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
    """Whether the first row's results change when the others are blank."""
    size = len(next(iter(inputs.values())))
    noise = np.zeros((size, policy.noise_size), np.float32)
    results = []
    for rows in (slice(0, size), slice(0, 1)):
        player = SomeRows(Player(policy, same_bits=True), rows, size)
        choice = player.act(take(inputs, rows), noise)
        results.append([choice.action[0], *(grid[0, 0] for grid in player.extras([choice]).values())])
    return not all(np.array_equal(one, other, equal_nan=True) for one, other in zip(*results, strict=True))
