"""A critic that is given more than the policy's observation: an action, or the critic's own group."""

import torch
from torch import Tensor, nn

from covey.actors.policies.policy import Architecture


class Critic(nn.Module):
    """`more` further inputs join its tower's features before the hidden layers."""

    def __init__(self, architecture: Architecture, more: int, outputs: int = 1) -> None:
        super().__init__()
        self.tower = architecture.features()
        width = self.tower.width + more
        self.layers = architecture.layers(width)
        self.head = nn.Linear([width, *architecture.hidden][-1], outputs)

    def forward(self, features: Tensor, *more: Tensor) -> Tensor:
        """[batch, outputs], from the `features` of its tower."""
        return self.head.forward(self.layers(torch.cat([features, *more], 1)))
