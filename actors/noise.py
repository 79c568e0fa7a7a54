"""Where noise comes from, in training and in serving."""

import functools
import math
import statistics
from typing import Protocol, Self

import numpy as np

from covey.common.state import Array, State


class NoiseSource(Protocol):
    def draw(self, shape: tuple[int, ...]) -> Array:
        """Fresh float32 noise."""


class NormalNoise:
    """Seeded standard normal noise of high quality. Training uses it."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = np.random.default_rng(seed)

    def draw(self, shape: tuple[int, ...]) -> Array:
        return self._generator.standard_normal(shape, np.float32)

    def get_state(self) -> State:
        return dict(self._generator.bit_generator.state)

    def set_state(self, state: State) -> None:
        self._generator.bit_generator.state = state


class ColouredNoise:
    """Draws [steps, ...] whose power falls as 1 / frequency ** exponent (Hollenstein et al., 2024).

    Each is still standard normal. They are correlated within one call, and not from one to the next.
    """

    def __init__(self, source: NoiseSource, exponent: float) -> None:
        self._source, self._exponent = source, exponent

    def draw(self, shape: tuple[int, ...]) -> Array:
        steps = shape[0]
        gain = np.abs(np.fft.fftfreq(steps)).clip(min=1 / steps) ** (-self._exponent / 2)
        gain = (gain / np.sqrt(np.mean(gain**2)))[: steps // 2 + 1].reshape(-1, *[1] * (len(shape) - 1))
        spectrum = np.fft.rfft(self._source.draw(shape), axis=0)
        return np.fft.irfft(spectrum * gain, steps, axis=0).astype(np.float32)


class FastNormalNoise:
    """Seeded noise from 65,536 equally likely quantiles of the standard normal, which end at 4.3."""

    def __init__(self, seed: int = 0) -> None:
        self._bits = np.random.SFC64(seed)
        self._quantiles = _normal_quantiles()

    def draw(self, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        indices = self._bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return self._quantiles.take(indices).reshape(shape)


@functools.cache
def _normal_quantiles() -> Array:
    quantile = statistics.NormalDist().inv_cdf
    return np.array([quantile((rank + 0.5) / 2**16) for rank in range(2**16)], np.float32)


class ConstantNoise:
    """The same value everywhere. Zeros make a stochastic policy greedy."""

    def __init__(self, value: float) -> None:
        self.value = float(value)

    @classmethod
    def zeros(cls) -> Self:
        return cls(0.0)

    @classmethod
    def ones(cls) -> Self:
        return cls(1.0)

    def draw(self, shape: tuple[int, ...]) -> Array:
        return np.full(shape, self.value, np.float32)
