"""Running means and variances for normalization: measured by the actors, merged by the learner."""

from typing import Any, NamedTuple

import numpy as np

from covey.actors.rollout import Rollout
from covey.common.state import Array

RETURN = "return"


def is_far_from_zero(mean: Any, variance: Any) -> Any:
    """Whether values, as float32, would keep under 12 bits of how they vary. For arrays or tensors."""
    return mean * mean > 2**24 * variance


class Moments(NamedTuple):
    samples: float
    mean: Array
    variance: Array

    @classmethod
    def of(cls, rows: Array) -> "Moments":
        rows = rows.astype(np.float64)
        return cls(len(rows), rows.mean(axis=0), rows.var(axis=0))

    @classmethod
    def of_observations(cls, rows: Any) -> "Moments":
        """As a normalizer will see them: float64 is rounded to float32, unless that would lose too much."""
        if not isinstance(rows, np.ndarray):  # A tensor, which is measured where it is.
            if rows.device.type != "cpu":
                mean, variance = rows.double().mean(0), rows.double().var(0, correction=0)
                return cls(len(rows), mean.cpu().numpy(), variance.cpu().numpy())
            rows = rows.cpu().numpy()
        if rows.dtype != np.float64:
            return cls.of(rows)
        shifted = cls.of(rows - rows[0])  # So a constant has a variance of exactly 0.
        mean, variance = rows[0] + shifted.mean, shifted.variance
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = cls.of(rows.astype(np.float32))
        is_lossy = is_far_from_zero(mean, variance) | (variance < 1e-30) | (variance > 1e30)
        return cls(
            len(rows), np.where(is_lossy, mean, rounded.mean), np.where(is_lossy, variance, rounded.variance)
        )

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
