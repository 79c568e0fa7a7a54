"""Running means and variances for normalization: measured by the actors, merged by the learner."""

from typing import NamedTuple

import numpy as np

from covey.actors.rollout import Rollout
from covey.common.state import Array

RETURN = "return"


class Moments(NamedTuple):
    samples: float
    mean: Array
    variance: Array

    @classmethod
    def of(cls, rows: Array) -> "Moments":
        rows = rows.astype(np.float64)
        return cls(len(rows), rows.mean(axis=0), rows.var(axis=0))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets together (Chan, Golub and LeVeque, 1979)."""
        samples = self.samples + other.samples
        share, shift = other.samples / samples, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * shift**2
        return Moments(samples, self.mean + share * shift, variance)


def discounted_so_far(rollout: Rollout, carried: Array, gamma: float) -> Array:
    """Each row's discounted sum of its episode's rewards. Updates `carried` [envs] for the next rollout."""
    sums = np.empty(rollout.reward.shape)
    carried *= rollout.continues
    goes_on = rollout.valid & ~rollout.ended
    for row, reward in enumerate(rollout.reward):
        sums[row] = gamma * carried + reward
        carried[:] = sums[row] * goes_on[row]
    return sums
