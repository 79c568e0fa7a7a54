"""The stages of an update, on one flat vector: gradient, reduce, apply. None ever waits for the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.learners.algorithm import Algorithm
from covey.learners.update import torch_internals

BETA1, BETA2 = 0.9, 0.999


def gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([one.reshape(-1) for one in gradients])


class Reduced(NamedTuple):
    gradient: Tensor
    norm: Tensor
    divisor: Tensor | None
    """What clips the gradient to `max_grad_norm`, if there is one."""


def reduce(parts: Sequence[Tensor], settings: Algorithm) -> Reduced:
    """The sum of a minibatch's gradients, in their order."""
    total = functools.reduce(torch.add, parts)
    norm, limit = torch.linalg.vector_norm(total), settings.max_grad_norm
    return Reduced(total, norm, (norm / limit).clamp_min_(1) if limit else None)


class Adam(NamedTuple):
    """Kingma and Ba (2015), in place. A gradient that is not finite changes nothing."""

    weights: Tensor
    mean: Tensor
    variance: Tensor
    step: Tensor

    @classmethod
    def of(cls, weights: Tensor) -> "Adam":
        return cls(weights, torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(()))

    def apply(self, reduced: Reduced, rate: float, settings: Algorithm) -> None:
        """In torch's fused kernel."""
        skip = torch.nan_to_num(reduced.norm - reduced.norm, nan=1.0)  # 1 if the norm is not finite, else 0.
        self.step.add_(1).sub_(skip)
        torch_internals.fused_adam(decoupled=settings.optimizer == "adamw")(
            *([self.weights], [reduced.gradient], [self.mean], [self.variance], [], [self.step]),
            lr=rate,
            beta1=BETA1,
            beta2=BETA2,
            weight_decay=settings.weight_decay,
            eps=settings.adam_epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=reduced.divisor,
            found_inf=skip,
        )

    def apply_plainly(self, reduced: Reduced, rate: Tensor, settings: Algorithm) -> None:
        """The same in plain arithmetic, which a compiler can fuse with the backward pass."""
        (gradient, norm, divisor), weights, step = reduced, self.weights, self.step + 1
        if divisor is not None:
            gradient = gradient / divisor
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
