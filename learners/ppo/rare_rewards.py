"""What keeps PPO from fleeing a rare reward, and from running into a rare penalty.

Standardized advantages, Adam and clipping make each round a step of about one size. So the many rounds
without a rare outcome outvote the few with it, however much that outweighs them. Here they count for what
they hold: once such an outcome has recurred, quieter rounds take smaller steps for a while.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

OUTLIER = 30
"""An outcome is rare if one step holds over a 30th of a round's advantages, and 30 times their mean size."""
FADING = 0.95
"""In each round."""


class Memory(NamedTuple):
    """Each is a pair: the mean size and the root mean square of a round's advantages, in the env's units."""

    seen: Tensor
    """What is left of the rounds with an outlier."""
    peak: Tensor
    """The part of that which a second such round has borne out. An outcome that came once may be a glitch."""
    quiet: Tensor
    """Of the last round without an outlier."""
    at_stake: Tensor
    """The most that `quiet` was when an outlier came. While rounds hold less, `seen` and `peak` fade more
    slowly: a policy that shuns a penalty gathers no evidence that it has gone."""


class RareRewards:
    def __init__(self, device: torch.device) -> None:
        self.state = torch.zeros(len(Memory._fields), 2, dtype=torch.float64, device=device)

    def shares(self, advantages: Tensor, reward_scale: float) -> Tensor:
        """The factors for this round's step and for its standardized advantages, up to 1."""
        sizes = (advantages - advantages.median()).abs().double() * reward_scale
        now = torch.stack([sizes.mean(), sizes.square().mean().sqrt()]).nan_to_num(posinf=0)
        has_outlier = sizes.max() > now[0] * max(OUTLIER, len(sizes) / OUTLIER)
        seen, peak, quiet, at_stake = self.state.unbind()
        at_stake = torch.maximum(at_stake * (quiet < seen).any(), quiet * has_outlier)
        fading = FADING ** torch.where(now < at_stake, now / at_stake, 1)[0]
        peak = torch.maximum(fading * peak, torch.minimum(fading * seen, now * has_outlier))
        seen = torch.maximum(fading * seen, now * has_outlier)
        self.state = torch.stack(Memory(seen, peak, torch.where(has_outlier, quiet, now), at_stake))
        return torch.where(now < peak, now / peak, 1).float()


@contextmanager
def shortened(network: nn.Module, share: Tensor) -> Iterator[None]:
    """Only that share is kept of how far the network's weights move in this block."""
    weights = [one.detach() for one in network.parameters() if one.requires_grad]
    before = [one.clone() for one in weights]
    yield
    for own, start in zip(weights, before, strict=True):
        own.copy_(start.lerp_(own, share))
