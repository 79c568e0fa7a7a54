"""SAC's networks: a squashed Gaussian, and a critic of observation and action."""

import math

from torch import Tensor, nn
from torch.nn import functional

from covey.actors.policies.critic import Critic
from covey.actors.policies.memory.core import MemoryLayout
from covey.actors.policies.normalizer import Normalizer
from covey.actors.policies.policy import Architecture, Policy, Tensors
from covey.learners.losses import categorical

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


class SACPolicy(Policy):
    """It holds one of the two critics, for `value`. Covey maps actions in [-1, 1] to the env's bounds."""

    atoms: Tensor | None
    """Those of a categorical critic."""

    def __init__(self, architecture: Architecture, quantiles: int = 0, is_categorical: bool = False) -> None:
        super().__init__(architecture)
        self._outputs = categorical.ATOMS if is_categorical else max(1, quantiles)
        self.register_buffer("atoms", categorical.atoms() if is_categorical else None, persistent=False)
        # A core comes before the hidden layers, as in the critic.
        self.tower = architecture.features() if architecture.recurrence else architecture.tower()
        self.layers = architecture.layers(self.tower.width) if architecture.recurrence else nn.Sequential()
        self.critic = self.new_critic(architecture)
        self.critic_encoders, self.value_parts = architecture.encoder("critic"), self.spaces.parts
        self._layout = MemoryLayout([self.tower, self.critic.tower], self.spaces.actions)
        width = architecture.hidden[-1] if len(self.layers) else self.tower.width
        self.head = nn.Linear(width, 2 * self.noise_size)
        # A standard Gaussian is nearly uniform once it is squashed.
        for parameter in self.head.parameters():
            parameter.data *= 0.01

    def new_critic(self, architecture: Architecture) -> Critic:
        critic = Critic(architecture, self.noise_size, self._outputs, batch_norm=self.atoms is not None)
        if self.atoms is not None:
            critic.head.bias.data = categorical.first_logits()
        return critic

    def values_of(self, outputs: Tensor) -> Tensor:
        """From a critic's outputs to its quantiles [rows, quantiles], or its mean [rows, 1]."""
        return outputs if self.atoms is None else (outputs.softmax(1) * self.atoms).sum(1, keepdim=True)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head.forward(self.layers(features))
        return outputs[:, : self.noise_size], outputs[:, self.noise_size :].clamp(*LOG_STD_RANGE)

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return squashed_gaussian(*self._gaussian(features), noise)

    def greedy(self, features: Tensor) -> Tensor:
        return self._gaussian(features)[0].tanh()

    def is_typical(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each action is among the policy's likeliest 95% or so, and its log-density."""
        (mean, log_std), size = self._gaussian(features), self.noise_size
        noise = (action.clamp(-EDGE, EDGE).atanh() - mean) / log_std.exp()
        # Two standard deviations above the mean of a chi-squared distribution.
        is_typical = noise.square().sum(1) <= size + 2 * math.sqrt(2 * size)
        return is_typical, squashed_gaussian(mean, log_std, noise)[1]

    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        return normal

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, state = self.tower.step(encoded := self.encode(inputs), inputs)
        action, log_prob = self.sample(features, noise)
        return action, {"log_prob": log_prob, **self._layout.forward(state, action, encoded, inputs)}

    def value(self, inputs: Tensors) -> Tensor:
        encoded = self.encode(inputs)
        greedy, _ = self.sample(
            self.tower.step(encoded, inputs)[0], self.head.bias.new_zeros(1, self.noise_size)
        )
        features, group = self.critic.tower.step(encoded, inputs)[0], self.critic_encoders.forward(inputs)
        return self.values_of(self.critic.forward(features, greedy, group=group)).mean(1)

    def normalizers(self) -> dict[str, Normalizer]:
        return super().normalizers() | self.critic_encoders.normalizers()
