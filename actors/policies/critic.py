"""A critic that is given more than the policy's observation: an action, or the critic's own group."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.actors.policies.networks import ACTIVATIONS, DefaultNetwork
from covey.actors.policies.policy import Architecture


class BatchNorm(nn.Module):
    """It has no modes. `forward` uses the statistics that it has absorbed, and changes nothing."""

    EPSILON = 1e-3
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(
            self.bias, values - self.mean, self.weight * (self.variance + self.EPSILON).rsqrt()
        )

    def in_batch(self, values: Tensor) -> Tensor:
        """By the statistics of these rows."""
        return functional.batch_norm(values, None, None, self.weight, self.bias, True, eps=self.EPSILON)

    def absorb(self, values: Tensor, share: float) -> Tensor:
        """As `in_batch`. The statistics of these rows make up that share of its own from now on."""
        for own, new in zip((self.variance, self.mean), torch.var_mean(values, 0, correction=0), strict=True):
            own.lerp_(torch.where(new.isfinite(), new, own), share)
        return self.in_batch(values)


Norm = Callable[[BatchNorm, Tensor], Tensor]
"""One of the ways in which a `BatchNorm` can be applied."""


def _batch_normed(inputs: int, hidden: Sequence[int], activation: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, width in itertools.pairwise([inputs, *hidden]):
        layers += [nn.Linear(before, width, bias=False), BatchNorm(width), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers)


class Critic(nn.Module):
    """`more` further inputs and the critic's group join its tower's features before the hidden layers.

    So the group never reaches a memory, which the actor has to keep without it.
    """

    def __init__(
        self, architecture: Architecture, more: int, outputs: int = 1, batch_norm: bool = False
    ) -> None:
        super().__init__()
        self.tower = architecture.features()
        parts = list(architecture.parts("critic").values())
        self.group = DefaultNetwork(parts, (), architecture.activation) if parts else None
        width = self.tower.width + more + (self.group.width if self.group else 0)
        hidden, activation = architecture.hidden, architecture.activation
        self.layers = _batch_normed(width, hidden, activation) if batch_norm else architecture.layers(width)
        self.head = nn.Linear([width, *hidden][-1], outputs)

    def forward(
        self, features: Tensor, *more: Tensor, group: Sequence[Tensor] = (), norm: Norm = BatchNorm.forward
    ) -> Tensor:
        """[batch, outputs], from the `features` of its tower and the encoded parts of its `group`."""
        privileged = [self.group.forward(group)] if self.group else []
        values = torch.cat([features, *more, *privileged], 1)
        for layer in self.layers:
            values = norm(layer, values) if isinstance(layer, BatchNorm) else layer.forward(values)
        return self.head.forward(values)
