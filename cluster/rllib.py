"""A policy as an RLlib module, for RLlib's env runners to act with."""

import copy
from typing import Any

import numpy as np
import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.policies.policy import Policy, Tensors
from covey.actors.spaces.actions import MASK, Continuous
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError, EnvError
from covey.common.state import Array

POLICY_KEY, STOCHASTIC_KEY = "covey_policy", "covey_stochastic"
EPSILON = 0.05
"""How often DQN acts at random when RLlib explores, as in `policy.act`."""


def wrap(policy: Policy, stochastic: bool) -> "PolicyModule":
    return PolicyModule(
        observation_space=policy.spaces.observation_space,
        action_space=policy.spaces.action_space,
        inference_only=True,
        model_config={POLICY_KEY: policy, STOCHASTIC_KEY: stochastic},
    )


class PolicyModule(TorchRLModule, ValueFunctionAPI):
    """The policy travels in `model_config`, so a module built from this one's spec has its weights."""

    def setup(self) -> None:
        assert isinstance(self.model_config, dict)
        self.policy: Policy = copy.deepcopy(self.model_config[POLICY_KEY])
        self._is_stochastic: bool = self.model_config[STOCHASTIC_KEY]
        # An env runner seeds torch from the config's seed and its own index.
        self._player = Player(self.policy, NormalNoise(torch.initial_seed()))

    def configure(self, config: Any) -> Any:
        """Make an `AlgorithmConfig`'s env runners act with this module, and return the config."""
        config.rl_module(rl_module_spec=RLModuleSpec.from_module(self))
        config.environment(normalize_actions=False, clip_actions=False)
        if self.policy.spaces.masked:
            config.env_runners(env_to_module_connector=lambda env, spaces, device: _MaskFromInfo())
        return config

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self.policy.value(self._inputs(batch)) * self.policy.reward_scale()

    def _forward_inference(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return self._act(batch, explores=self._is_stochastic)

    def _forward_exploration(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return self._act(batch, explores=True)

    def _forward_train(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        raise ConfigError("This module only acts. To train the policy further, use `covey resume`.")

    @torch.no_grad()
    def _act(self, batch: dict[str, Any], explores: bool) -> dict[str, Any]:
        policy, inputs = self.policy.eval(), self._inputs(batch)
        first = next(iter(inputs.values()))
        noise = torch.zeros(len(first), policy.noise_size)
        if explores:
            noise = torch.from_numpy(self._player.draw_noise(np.full(len(first), EPSILON)))
        action, _ = policy(inputs, noise.to(first.device))
        actions = policy.spaces.actions
        decoded = actions.decode_parts(action.cpu().numpy())
        own = actions.nest([torch.tensor(values) for values in decoded])
        if not actions.has_box:
            return {Columns.ACTIONS: own}
        # By default RLlib stretches `actions` to the bounds. If told not to, it takes `actions_for_env`.
        squashed = [
            torch.tensor(_squashed(values, part.actions) if isinstance(part.actions, Continuous) else values)
            for part, values in zip(actions.parts, decoded, strict=True)
        ]
        return {Columns.ACTIONS: actions.nest(squashed), Columns.ACTIONS_FOR_ENV: own}

    def _inputs(self, batch: dict[str, Any]) -> Tensors:
        spaces, inputs = self.policy.spaces, {}
        for name, part in spaces.parts.items():
            column = part.within(batch[Columns.OBS])
            if column.shape[1:] != part.shape:
                raise ConfigError(
                    f"{name} has shape {tuple(column.shape[1:])}, but the policy takes {part.shape}. Give it "
                    "the env's own observations, with no connector that flattens them."
                )
            inputs[name] = (
                column.float() if column.is_floating_point() and part.dtype != np.float64 else column
            )
        if spaces.masked:
            if MASK not in batch:
                raise ConfigError(
                    f"This policy was trained with action masks, and the batch has no '{MASK}'. "
                    "module.configure(config) adds the connector that takes it from the env's info."
                )
            inputs[MASK] = batch[MASK].bool()
        return inputs


def _squashed(actions: Array, box: Continuous) -> Array:
    """What RLlib's `unsquash_action` turns into these. Its `normalize_action` is not always that."""
    space = box.space
    if space.is_bounded() and space.dtype in (np.float32, np.float64):
        half = box.high / 2 - box.low / 2
        return np.asarray((actions - box.low) / np.where(half > 0, half, 1) - 1, space.dtype)
    return actions - space.low if space.is_bounded() and space.low.dtype.kind in "iu" else actions


class _MaskFromInfo(ConnectorV2):
    """RLlib hands a module no infos."""

    def __call__(self, *, rl_module: Any, batch: dict[str, Any], episodes: Any, **_: Any) -> dict[str, Any]:
        spaces = rl_module.policy.spaces
        for episode in self.single_agent_episode_iterator(episodes):
            masks = {MASK: np.ones((1, spaces.choices.size), np.bool_)}
            try:
                spaces.write_mask(masks, 0, episode.get_infos(-1).get(MASK), terminated=episode.is_done)
                spaces.choices.check_masks(masks[MASK])
            except BadValue as bad:
                raise EnvError(f"At step {episode.t} of an episode, the {bad}.") from None
            self.add_batch_item(batch, MASK, masks[MASK][0], episode)
        return batch
