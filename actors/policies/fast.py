"""How the built-in policies choose actions with few calls, and leave for later what can wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from covey.actors.policies import layers
from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.distributions import ILLEGAL, Gaussian
from covey.actors.policies.networks import DefaultNetwork
from covey.actors.policies.policy import Policy
from covey.actors.policies.q_policy import QPolicy
from covey.actors.spaces.actions import MASK, Choices
from covey.common.state import Array, Columns


def fast_forward(policy: Policy, same_bits: bool) -> "FastQ | FastActorCritic | None":
    """None for a user's policy or network, and for images. It holds as long as the weights stay the same."""
    tower: Any = getattr(policy, "tower", None)
    is_flat = all(part.channel_axes is None for part in policy.spaces.parts.values())
    if not (is_flat and type(tower) is DefaultNetwork and type(policy) in (QPolicy, ActorCritic)):
        return None
    own: Any = policy
    same_bits = same_bits or policy.spaces.encoding.version == 1
    build = layers.in_torch if same_bits else layers.in_numpy
    network = build(list(own.encoders), [*tower.layers, own.head])
    return FastQ(own, network, same_bits) if type(policy) is QPolicy else FastActorCritic(own, network)


class FastQ:
    def __init__(self, policy: QPolicy, network: layers.Network, same_bits: bool) -> None:
        self._network, self._policy = network, policy
        self._first = int(policy.dueling)
        # A dueling head moves all values alike, which changes the best one only by rounding.
        self._needs_values = policy.dueling and same_bits

    def choose(self, inputs: Columns, noise: Array) -> tuple[Array, None]:
        values, mask = self._network(inputs), inputs.get(MASK)
        if self._needs_values:
            legal = None if mask is None else torch.from_numpy(mask)
            return (self._policy._values_of(torch.from_numpy(values), legal).numpy() + noise).argmax(1), None
        scores = values[:, self._first :] + noise
        return (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(1), None

    def extras(self, kept: Sequence[None]) -> Columns:
        return {}


_Kept = tuple[Array, Array | None, Array]
"""One step's outputs of the head, mask and noise."""


class FastActorCritic:
    """Log-probabilities wait for `extras`, which computes those of many steps at once."""

    def __init__(self, policy: ActorCritic, network: layers.Network) -> None:
        self._network, self._distribution = network, policy.distribution
        actions = policy.spaces.actions
        self._is_one_choice = isinstance(actions, Choices) and len(actions.sizes) == 1
        is_gaussian = type(policy.distribution) is Gaussian
        self._std = (
            policy.get_parameter("distribution.log_std").detach().exp().numpy() if is_gaussian else None
        )

    def choose(self, inputs: Columns, noise: Array) -> tuple[Array, _Kept]:
        outputs, mask = self._network(inputs), inputs.get(MASK)
        if self._std is not None:
            action = outputs + self._std * noise
        elif not self._is_one_choice:
            action = self._sample(outputs, mask, noise)[0]
        else:
            action = (outputs + noise if mask is None else np.where(mask, outputs + noise, ILLEGAL)).argmax(1)
        return action, (outputs, mask, noise)

    def extras(self, kept: Sequence[_Kept]) -> Columns:
        outputs, masks, noise = (
            None if column[0] is None else np.concatenate(column) for column in zip(*kept, strict=True)
        )
        return {"log_prob": self._sample(outputs, masks, noise)[1].reshape(len(kept), -1)}

    @torch.inference_mode()
    def _sample(self, *arrays: Array | None) -> list[Array]:
        tensors: Any = (None if array is None else torch.from_numpy(array) for array in arrays)
        return [result.numpy() for result in self._distribution.sample(*tensors)]
