"""A critic that is given more than the policy's observation: an action, or the critic's own group."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from covey.actors.policies.networks import DefaultNetwork
from covey.actors.policies.policy import Architecture


class Critic(nn.Module):
    """`more` further inputs and the critic's group join its tower's features before the hidden layers.

    So the group never reaches a memory, which the actor has to keep without it.
    """

    def __init__(self, architecture: Architecture, more: int, outputs: int = 1) -> None:
        super().__init__()
        self.tower = architecture.features()
        parts = list(architecture.parts("critic").values())
        self.group = DefaultNetwork(parts, (), architecture.activation) if parts else None
        width = self.tower.width + more + (self.group.width if self.group else 0)
        self.layers = architecture.layers(width)
        self.head = nn.Linear([width, *architecture.hidden][-1], outputs)

    def forward(self, features: Tensor, *more: Tensor, group: Sequence[Tensor] = ()) -> Tensor:
        """[batch, outputs], from the `features` of its tower and the encoded parts of its `group`."""
        privileged = [self.group.forward(group)] if self.group else []
        return self.head.forward(self.layers(torch.cat([features, *more, *privileged], 1)))
