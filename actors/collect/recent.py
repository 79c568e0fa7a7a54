"""The latest episodes of each training env, which score a policy where no other env can be made."""

import numpy as np

from covey.actors.envs.backends.step import running_totals
from covey.actors.rollout import Rollout
from covey.common.state import Array


class RecentEpisodes:
    """Each env counts alike. The latest episodes of all envs together would mostly be short ones."""

    def __init__(self, envs: int, least: int, saved: Array | None = None) -> None:
        self.totals = np.zeros((2, 1 + -(-least // envs), envs))
        """Returns and lengths: of each env's running episode, and then of its earlier ones, newest first."""
        if saved is not None:
            kept = min(saved.shape[1], self.totals.shape[1])
            self.totals[:, :kept] = saved[:, :kept]

    def add(self, rollout: Rollout) -> None:
        self.totals[:, 0] *= rollout.continues
        ended = rollout.ended
        grids = (rollout.reward, rollout.valid)
        sums = [
            running_totals(grid, rollout.valid & ~ended, own[0])
            for grid, own in zip(grids, self.totals, strict=True)
        ]
        for row in np.flatnonzero(ended.any(axis=1)):
            envs = ended[row]
            self.totals[:, 2:, envs] = self.totals[:, 1:-1, envs]
            self.totals[:, 1, envs] = [one[row, envs] for one in sums]

    def latest(self) -> tuple[tuple[float, ...], tuple[int, ...], tuple[int, ...]]:
        """Returns, lengths, and the numbers of those that stand for an env which has yet to end one."""
        counts = self.totals[1] > 0
        counts[0] = ~counts[1]
        returns, lengths = self.totals[:, counts]
        return tuple(returns.tolist()), tuple(map(int, lengths)), tuple(range(int(counts[0].sum())))
