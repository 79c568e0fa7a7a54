"""A trained policy as users hold it: one observation in, one action out."""

import warnings
from typing import Any

import numpy as np
import torch

from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.policies.policy import to_tensors
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue
from covey.common.errors import CheckpointError, ConfigError
from covey.common.seeding import Globals
from covey.common.state import Columns, require_like
from covey.learners.algorithm import encoded_for
from covey.learners.policy_file import PolicyFile, weights_sha256
from covey.learners.registry import find_algorithm


class TrainedPolicy:
    """Made by `covey.load_policy`. It runs on the CPU, and needs no Ray."""

    def __init__(
        self, file: PolicyFile, where: str, network: Any = None, algorithm: Any = None, seed: int = 0
    ) -> None:
        described = file.description
        settings = described.settings | ({} if network is None else {"network": network})
        try:
            spaces = Spaces.from_json(described.spaces)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"In {where}, the field 'spaces' cannot be read: {error!r}.") from None
        with Globals(0).active():
            built = find_algorithm(algorithm or described.algorithm)(**settings)
            self._module = built.policy(encoded_for(built, spaces)).eval()
        require_like(file.weights, self._module.get_weights(), where)
        self._module.set_weights(file.weights)
        self._file = file
        self._player = Player(self._module, NormalNoise(seed))
        self.observation_space, self.action_space = spaces.observation_space, spaces.action_space
        self.steps = described.steps
        """How many env steps it was trained for."""

    @property
    def weights_sha256(self) -> str:
        return weights_sha256(self._file.weights)

    @torch.inference_mode()
    def act(self, observation: Any, mask: Any = None, *, greedy: bool = True, epsilon: float = 0.05) -> Any:
        """An action of the env's own space, and a legal one if `mask` is `info["action_mask"]`.

        With `greedy=False`, PPO samples from its distribution, and DQN acts at random with chance `epsilon`.
        """
        noise = None if greedy else self._player.draw_noise(np.array([float(epsilon)]))
        choice = self._player.act(self._inputs(observation, mask), noise)
        return self._module.spaces.actions.decode(choice.action)[0]

    @torch.inference_mode()
    def value(self, observation: Any, mask: Any = None) -> float:
        """The expected discounted return, in the env's own units: V for PPO, the best Q for DQN."""
        inputs = to_tensors(self._inputs(observation, mask))
        return float(self._module.value(inputs)) * self._module.reward_scale()

    def _inputs(self, observation: Any, mask: Any) -> Columns:
        spaces = self._module.spaces
        if spaces.masked and mask is None:
            warnings.warn(
                "This policy was trained with action masks. Without mask=info['action_mask'], every action "
                "counts as legal.",
                stacklevel=4,
            )
        try:
            inputs = spaces.empty(1)
            for name, part in spaces.parts.items():
                inputs[name][0] = part.read(observation)
            if mask is not None:
                inputs[MASK] = np.array([spaces.choices.read_mask(mask)])
            spaces.check(inputs)
        except BadValue as bad:
            raise ConfigError(f"The {bad}. Give one observation, as the env returns it.") from None
        return inputs
