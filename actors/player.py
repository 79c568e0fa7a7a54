"""The one place where a policy chooses actions: in training, evaluation, recording and serving."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from covey.actors.noise import NoiseSource
from covey.actors.policies.policy import Policy, Tensors, to_tensors
from covey.common.state import Array, Columns

if TYPE_CHECKING:
    from covey.actors.envs.batch import EnvBatch
    from covey.actors.envs.step import Step


class Choice(NamedTuple):
    action: Array
    """[batch, ...], as the policy gives it. `spaces.actions.decode` turns it into the env's."""
    extras: Tensors
    """What else the policy gave, such as `log_prob`."""


class Player:
    """Plays a policy on a batch of envs, one row each, and lives as long as they do.

    Each method builds on the one before: `forward` on tensors, `act` on arrays, `play` on envs.
    """

    def __init__(self, policy: Policy, source: NoiseSource | None = None) -> None:
        """`source` gives standard normal draws. Without one, the player is greedy."""
        self.policy, self.source = policy, source

    @torch.inference_mode()
    def draw_noise(self, epsilon: Array) -> Tensor:
        """Noise [..., batch, noise_size], given the chance of a random action [..., batch].

        A whole rollout's noise is drawn in one call, which is faster than a call for each step.
        """
        shape = (*epsilon.shape, self.policy.noise_size)
        if self.source is None:
            return torch.zeros(shape)
        normal = torch.tensor(self.source.draw(shape))
        return self.policy.explore(normal, torch.tensor(epsilon, dtype=torch.float32))

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The actions and extras. Export traces this, so it stays within torch."""
        chosen: tuple[Tensor, Tensors] = self.policy(inputs, noise)
        return chosen

    def act(self, inputs: Columns, noise: Tensor | None = None) -> Choice:
        """`noise` is one step of `draw_noise`. Without it, the actions are greedy."""
        with torch.inference_mode():
            if noise is None:
                noise = torch.zeros(len(next(iter(inputs.values()))), self.policy.noise_size)
            action, extras = self.forward(to_tensors(inputs), noise)
        return Choice(action.numpy(), extras)

    def play(self, envs: "EnvBatch", noise: Tensor | None = None) -> tuple[Choice, "Step"]:
        """Act on what the envs show, and step them."""
        choice = self.act(envs.inputs, noise)
        return choice, envs.step(choice.action)
