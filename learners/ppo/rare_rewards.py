"""What keeps PPO from fleeing a rare reward, and from running into a rare penalty.

Standardized advantages, Adam and clipping make each round a step of about one size. So the many rounds
without a rare outcome outvote the few with it, however much that outweighs them. Here they count for what
they hold: after a round with such an outcome, quieter ones take smaller steps for a while.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

OUTLIER = 30
"""An outcome is rare if one step holds over a 30th of a round's advantages, and 30 times their mean size."""
FADING = 0.95
"""In each round. It is slower while less is at stake than was beside the outlier: a policy that shuns a
penalty gathers no evidence that it has gone."""


class RareRewards:
    def __init__(self, device: torch.device) -> None:
        self.state = torch.zeros(3, dtype=torch.float64, device=device)
        """What is left of the mean and the root mean square of the advantages in rounds with an outlier. Then
        the largest mean that those rounds had beside their outliers."""

    def shares(self, advantages: Tensor, reward_scale: float) -> Tensor:
        """The factors for this round's step and for its standardized advantages, up to 1."""
        sizes = (advantages - advantages.median()).abs().double() * reward_scale
        now = torch.stack([sizes.mean(), sizes.square().mean().sqrt()]).nan_to_num(posinf=0)
        is_outlier = sizes > now[0] * max(OUTLIER, len(sizes) / OUTLIER)
        peak, usual, has_outlier = self.state[:2], self.state[2:], is_outlier.any()
        usual = torch.maximum(
            usual * (now < peak).any(), (sizes * ~is_outlier).mean().nan_to_num(posinf=0) * has_outlier
        )
        exposure = torch.where(now[0] < usual, now[0] / usual, 1)
        peak = torch.maximum(FADING**exposure * peak, now * has_outlier)
        self.state = torch.cat([peak, usual])
        return torch.where(now < peak, now / peak, 1).float()


@contextmanager
def shortened(network: nn.Module, share: Tensor) -> Iterator[None]:
    """Only that share is kept of how far the network's weights move in this block."""
    weights = [one.detach() for one in network.parameters() if one.requires_grad]
    before = [one.clone() for one in weights]
    yield
    for own, start in zip(weights, before, strict=True):
        own.copy_(start.lerp_(own, share))
