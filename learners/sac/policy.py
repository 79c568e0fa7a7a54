"""SAC's networks: a squashed Gaussian, and a critic of observation and action."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.actors.policies.policy import Architecture, Policy, Tensors

LOG_STD_RANGE = (-10, 2)
EDGE = 1 - 1e-6
"""No finite noise gives an action on its bound."""


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions in [-1, 1] from standard normal `noise`, all [batch, size], and their log-densities [batch]."""
    unsquashed = mean + log_std.exp() * noise
    # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
    log_density = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_slope
    return unsquashed.tanh(), log_density.sum(1)


class Critic(nn.Module):
    """The action joins the observation's features before the hidden layers."""

    def __init__(self, architecture: Architecture, quantiles: int) -> None:
        super().__init__()
        self.tower = architecture.features()
        width = self.tower.width + architecture.spaces.actions.size
        self.layers = architecture.layers(width)
        self.head = nn.Linear([width, *architecture.hidden][-1], max(1, quantiles))

    def forward(self, encoded: list[Tensor], action: Tensor) -> Tensor:
        """[batch, quantiles], or [batch, 1] for the mean alone."""
        return self.head.forward(self.layers(torch.cat([self.tower(encoded), action], 1)))


class SACPolicy(Policy):
    """It holds one of the two critics, for `value`. Covey maps actions in [-1, 1] to the env's bounds."""

    def __init__(self, architecture: Architecture, quantiles: int = 0) -> None:
        super().__init__(architecture)
        self.tower, self.critic = architecture.tower(), Critic(architecture, quantiles)
        self.head = nn.Linear(self.tower.width, 2 * self.noise_size)
        # A standard Gaussian is nearly uniform once it is squashed.
        for parameter in self.head.parameters():
            parameter.data *= 0.01

    def _gaussian(self, encoded: list[Tensor]) -> tuple[Tensor, Tensor]:
        outputs = self.head.forward(self.tower(encoded))
        return outputs[:, : self.noise_size], outputs[:, self.noise_size :].clamp(*LOG_STD_RANGE)

    def sample(self, encoded: list[Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
        return squashed_gaussian(*self._gaussian(encoded), noise)

    def noise_for(self, encoded: list[Tensor], action: Tensor) -> tuple[Tensor, Tensor]:
        """The noise from which `sample` makes `action`, and the action's log-density."""
        mean, log_std = self._gaussian(encoded)
        noise = (action.clamp(-EDGE, EDGE).atanh() - mean) / log_std.exp()
        return noise, squashed_gaussian(mean, log_std, noise)[1]

    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        return normal

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        action, log_prob = self.sample(self.encode(inputs), noise)
        return action, {"log_prob": log_prob}

    def value(self, inputs: Tensors) -> Tensor:
        encoded = self.encode(inputs)
        greedy, _ = self.sample(encoded, self.head.bias.new_zeros(1, self.noise_size))
        return self.critic.forward(encoded, greedy).mean(1)
