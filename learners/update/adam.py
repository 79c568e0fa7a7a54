"""Clipping and Adam (Kingma and Ba, 2015) over one flat vector. Neither ever waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from covey.learners.algorithm import Algorithm
from covey.learners.update import torch_internals

BETA1, BETA2 = 0.9, 0.999


class Adam(NamedTuple):
    """Changed in place. A gradient that is not finite changes nothing."""

    weights: Tensor
    mean: Tensor
    variance: Tensor
    step: Tensor

    @classmethod
    def of(cls, weights: Tensor) -> "Adam":
        return cls(weights, torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(()))

    def descend(self, gradient: Tensor, rate: float, settings: Algorithm) -> Tensor:
        """In torch's fused kernel. Returns the gradient's norm."""
        if not torch_internals.has_fused_adam():
            return self.descend_plainly(gradient, rate, settings)
        norm: Tensor = torch.linalg.vector_norm(gradient)
        skip = torch.nan_to_num(norm - norm, nan=1.0)  # 1 if the norm is not finite, else 0.
        self.step.add_(1).sub_(skip)
        torch_internals.fused_adam(
            self,
            gradient,
            rate=rate,
            betas=(BETA1, BETA2),
            epsilon=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            decoupled=settings.optimizer == "adamw",
            divisor=_clip_divisor(norm, settings) if settings.max_grad_norm else None,
            skip=skip,
        )
        return norm

    def descend_plainly(self, gradient: Tensor, rate: float | Tensor, settings: Algorithm) -> Tensor:
        """The same in plain arithmetic, which a compiler can fuse with the backward pass."""
        norm: Tensor = torch.linalg.vector_norm(gradient)
        weights, step = self.weights, self.step + 1
        if settings.max_grad_norm:
            gradient = gradient / _clip_divisor(norm, settings)
        if settings.weight_decay and settings.optimizer == "adamw":
            weights = weights * (1 - rate * settings.weight_decay)
        elif settings.weight_decay:
            gradient = gradient + settings.weight_decay * weights
        mean = BETA1 * self.mean + (1 - BETA1) * gradient
        variance = BETA2 * self.variance + (1 - BETA2) * gradient.square()
        # A reduction is computed once. The compiler would repeat a bare power for every few weights.
        first, second = ((1 - beta ** step.double()).float().expand(16).amax() for beta in (BETA1, BETA2))
        weights = weights - rate / first * mean / ((variance / second).sqrt() + settings.adam_epsilon)
        for old, new in zip(self, (weights, mean, variance, step), strict=True):
            old.copy_(torch.where(norm.isfinite(), new, old))
        return norm


def _clip_divisor(norm: Tensor, settings: Algorithm) -> Tensor:
    return (norm / settings.max_grad_norm).clamp_min_(1)
