"""Running statistics as part of a policy, so that they travel and are saved with its weights."""

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.moments import Moments


class Normalizer(nn.Module):
    samples: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("samples", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean.float()) * torch.rsqrt(self.variance.float() + 1e-8)).clamp(-10, 10)

    def spread(self) -> Tensor:
        """The standard deviation, kept away from 0 for values that hardly vary."""
        spread = torch.sqrt(self.variance + 0.01 * self.mean**2).float()
        return torch.where(spread > 1e-8, spread, 1.0)

    def absorb(self, moments: Moments) -> None:
        own = Moments(float(self.samples), self.mean.cpu().numpy(), self.variance.cpu().numpy())
        for buffer, value in zip((self.samples, self.mean, self.variance), own.merge(moments), strict=True):
            buffer.copy_(torch.tensor(np.asarray(value, np.float64)))
