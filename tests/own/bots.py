"""Policies as users write them."""

import numpy as np


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def first_free(observation, mask):
    return int(np.flatnonzero(mask)[0])


def any_free(observation, mask, rng):
    return rng.choice(np.flatnonzero(mask))


def winner(observation, mask):
    """Tic-tac-toe: it completes a line, or else blocks one, or else prefers the middle and the corners."""
    lines = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
    for marks in observation["observation"].reshape(9, 2).T:
        for line in lines:
            if marks[list(line)].sum() == 2 and (free := [cell for cell in line if mask[cell]]):
                return free[0]
    return next(cell for cell in (4, 0, 2, 6, 8, 1, 3, 5, 7) if mask[cell])


_generator = np.random.default_rng(0)


def forgetful(observation, mask):
    return _generator.choice(np.flatnonzero(mask))
