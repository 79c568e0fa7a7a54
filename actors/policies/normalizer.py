"""Running statistics as part of a policy, so that they travel and are saved with its weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.moments import Moments, is_far_from_zero
from covey.common.state import Array

EPSILON = 1e-8
"""Added to a variance, so that a value which never varies gives 0."""
MAX_FLOAT32_VARIANCE = 1e30
FAR_OUT = 10
"""In standard deviations."""


class Normalizer(nn.Module):
    """Standardizes in float32, which is fast. An element that float32 would spoil is *extreme*: it is far
    from 0 for its spread, or its spread is tiny or huge. With `any_scale`, those are done in float64.

    Values beyond `FAR_OUT` are clipped. With `compress` they grow as their logarithm, and so stay distinct.
    """

    samples: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...], any_scale: bool = False, compress: bool = False) -> None:
        super().__init__()
        self.register_buffer("samples", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self._any_scale, self._compress, self.has_extremes = any_scale, compress, False
        self.register_load_state_dict_post_hook(Normalizer.refresh)  # type: ignore[no-untyped-call]

    def forward(self, values: Tensor) -> Tensor:
        """From [batch, *shape] of any dtype to float32."""
        standardized = (values.float() - self.mean.float()) * torch.rsqrt(self.variance.float() + EPSILON)
        # A compiled update outlives the statistics that it was traced with, so it takes no shortcut.
        if self.has_extremes or (self._any_scale and _is_traced_for_training(values)):
            standardized = torch.where(self._is_extreme(), self._precisely(values), standardized)
        clipped = standardized.clamp(-FAR_OUT, FAR_OUT)
        if not self._compress:
            return clipped
        # The upper limit keeps an overflow finite.
        return clipped.addcmul(clipped, (standardized.abs() / FAR_OUT).clamp(1.0, 1e30).log())

    def constants(self) -> tuple[Array, Array] | None:
        """The mean and gain that `forward` now uses. None if it takes more than those."""
        if self.has_extremes:
            return None
        return self.mean.float().numpy(), torch.rsqrt(self.variance.float() + EPSILON).numpy()

    def _is_extreme(self) -> Tensor:
        mean, variance = self.mean, self.variance
        is_off_scale = (variance < EPSILON) | (variance > MAX_FLOAT32_VARIANCE)
        is_extreme: Tensor = (variance > 0) & (is_off_scale | is_far_from_zero(mean, variance))
        return is_extreme

    def _precisely(self, values: Tensor) -> Tensor:
        gain = torch.rsqrt(self.variance + self.variance.clamp_max(EPSILON))
        gain = torch.where(self.variance > 0, gain, 0.0)
        if values.dtype != torch.float32:
            return ((values.double() - self.mean) * gain).float()
        # The values never become float64, which the runtimes of an exported policy may lack.
        rounded = self.mean.float()
        return (values - rounded - (self.mean - rounded.double()).float()) * gain.clamp_max(1e38).float()

    def refresh(self, *_: Any) -> None:
        """Call it after the statistics have been overwritten in place."""
        self.has_extremes = self._any_scale and not self.mean.is_meta and bool(self._is_extreme().any())

    def spread(self) -> Tensor:
        """The standard deviation, kept away from 0 for values that hardly vary."""
        spread = torch.sqrt(self.variance + 0.01 * self.mean**2).float()
        return torch.where(spread > 1e-8, spread, 1.0)

    def absorb(self, moments: Moments) -> None:
        own = Moments(float(self.samples), self.mean.cpu().numpy(), self.variance.cpu().numpy())
        for buffer, value in zip((self.samples, self.mean, self.variance), own.merge(moments), strict=True):
            buffer.copy_(torch.tensor(np.asarray(value, np.float64)))
        self.refresh()


def _is_traced_for_training(values: Tensor) -> bool:
    return torch.overrides.has_torch_function((values,)) and not torch.compiler.is_exporting()
