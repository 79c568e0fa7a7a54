"""What keeps PPO from fleeing a rare reward, and from running into a rare penalty.

Standardized advantages, Adam and clipping make each round a step of about one size. So the many rounds
without a rare outcome outvote the few with it, however much that outweighs them. Here they count for what
they hold: after a round with such an outcome, quieter ones take smaller steps for a while.
"""

from typing import NamedTuple

import torch
from torch import Tensor

OUTLIER = 30
"""An outcome is rare if one step holds over a 30th of a round's advantages, and 30 times their mean size."""
FADING = 0.95
"""In each round."""


class Sizes(NamedTuple):
    """Of a round's advantages around their median, in the env's units."""

    mean: float = 0.0
    root_mean_square: float = 0.0
    has_outlier: bool = False

    @classmethod
    def of(cls, advantages: Tensor, reward_scale: float) -> "Sizes":
        sizes = (advantages - advantages.median()).abs().double() * reward_scale
        mean, square, largest = torch.stack([sizes.mean(), sizes.square().mean(), sizes.max()]).tolist()
        return cls(mean, square**0.5, largest > mean * max(OUTLIER, len(sizes) / OUTLIER))


class RareRewards:
    def __init__(self) -> None:
        self.peak = [0.0, 0.0]
        """What is left of the `mean` and the `root_mean_square` of the rounds with an outlier."""

    def shares(self, sizes: Sizes) -> tuple[float, float]:
        """The factors for this round's learning rate and for its standardized advantages, up to 1."""
        now = sizes.mean, sizes.root_mean_square
        self.peak = [
            max(FADING * peak, size if sizes.has_outlier else 0.0)
            for peak, size in zip(self.peak, now, strict=True)
        ]
        rate, advantage = (
            size / peak if size < peak else 1.0 for size, peak in zip(now, self.peak, strict=True)
        )
        return rate, advantage
