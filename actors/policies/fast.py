"""The fast form of the built-in policies: their layers as plain functions, while the weights stay the same.

On a small network, modules, grad modes and the arithmetic on constants cost more than the layers do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.distributions import ILLEGAL, Gaussian
from covey.actors.policies.encoder import PartEncoder
from covey.actors.policies.networks import DefaultNetwork, ReLU
from covey.actors.policies.normalizer import FAR_OUT
from covey.actors.policies.policy import Policy, Tensors, device_of
from covey.actors.policies.q_policy import QPolicy
from covey.actors.spaces.actions import MASK, Choices
from covey.common.state import Array, Columns

Network = Callable[[Columns], Array]
"""From the inputs to what the policy's head gives."""


def fast_forward(policy: Policy, same_bits: bool) -> "FastQ | FastActorCritic | None":
    """None for a user's policy or network, for memory and for images.

    With `same_bits` the kernels are torch's. NumPy's are about twice as fast, and have other last bits.
    """
    own: Any = policy
    if not _is_plain(own):
        return None
    network = _network(policy, [*own.tower.layers, own.head], same_bits)
    return FastQ(own, network, same_bits) if type(policy) is QPolicy else FastActorCritic(own, network)


def fast_value(policy: ActorCritic) -> Callable[[Tensors], Tensor]:
    """`policy.value`, with NumPy's kernels where there is a fast form. It has no gradient."""
    if not (_is_plain(policy) and policy.value_head and device_of(policy).type == "cpu"):
        return policy.value
    tower: Any = policy.value_tower or policy.tower
    network = _network(policy, [*tower.layers, policy.value_head], same_bits=False)
    return lambda inputs: torch.from_numpy(network({name: one.numpy() for name, one in inputs.items()})[:, 0])


def _is_plain(policy: Any) -> bool:
    is_flat = all(part.channel_axes is None for part in policy.spaces.policy_parts.values())
    return is_flat and type(policy) in (QPolicy, ActorCritic) and type(policy.tower) is DefaultNetwork


def _network(policy: Policy, modules: Sequence[nn.Module], same_bits: bool) -> Network:
    encodings = [(name, _encoding(encoder)) for name, encoder in policy.encoders.by_name.items()]
    layers = [(_torch_layer if same_bits else _numpy_layer)(one) for one in modules]

    def network(inputs: Columns) -> Array:
        parts = [encode(inputs[name]) for name, encode in encodings]
        values: Any = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        if same_bits:  # In new memory, since the bits of a product depend on its alignment.
            values = torch.from_numpy(values).clone(memory_format=torch.contiguous_format)
        for layer in layers:
            values = layer(values)
        return np.asarray(values.numpy() if same_bits else values)

    return network


class FastQ:
    def __init__(self, policy: QPolicy, network: Network, same_bits: bool) -> None:
        self._network, self._policy = network, policy
        self._first = int(policy.dueling)
        # A dueling head moves all values alike, which changes the best one only by rounding.
        self._needs_values = policy.dueling and same_bits

    def choose(self, inputs: Columns, noise: Array, memory: Array | None) -> tuple[Array, None, None]:
        values, mask = self._network(inputs), inputs.get(MASK)
        if self._needs_values:
            legal = None if mask is None else torch.from_numpy(mask)
            scores = self._policy._values_of(torch.from_numpy(values), legal).numpy() + noise
        else:
            scores = values[:, self._first :] + noise
        return (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(1), None, None

    def extras(self, kept: Sequence[None]) -> Columns:
        return {}


_Kept = tuple[Array, Array | None, Array]
"""One step's outputs of the head, mask and noise."""


class FastActorCritic:
    """Log-probabilities wait for `extras`, which computes those of many steps at once."""

    def __init__(self, policy: ActorCritic, network: Network) -> None:
        self._network, self._distribution = network, policy.distribution
        actions = policy.spaces.actions
        self._is_one_choice = isinstance(actions, Choices) and len(actions.sizes) == 1
        is_gaussian = type(policy.distribution) is Gaussian
        self._std = (
            policy.get_parameter("distribution.log_std").detach().exp().numpy() if is_gaussian else None
        )

    def choose(self, inputs: Columns, noise: Array, memory: Array | None) -> tuple[Array, _Kept, None]:
        outputs, mask = self._network(inputs), inputs.get(MASK)
        if self._std is not None:
            action = outputs + self._std * noise
        elif not self._is_one_choice:
            action = self._sample(outputs, mask, noise)[0]
        else:
            action = (outputs + noise if mask is None else np.where(mask, outputs + noise, ILLEGAL)).argmax(1)
        return action, (outputs, mask, noise), None

    def extras(self, kept: Sequence[_Kept]) -> Columns:
        outputs, masks, noise = (
            None if column[0] is None else np.concatenate(column) for column in zip(*kept, strict=True)
        )
        return {"log_prob": self._sample(outputs, masks, noise)[1].reshape(len(kept), -1)}

    @torch.inference_mode()
    def _sample(self, *arrays: Array | None) -> list[Array]:
        tensors: Any = (None if array is None else torch.from_numpy(array) for array in arrays)
        return [result.numpy() for result in self._distribution.sample(*tensors)]


def _encoding(encoder: PartEncoder) -> Callable[[Array], Array]:
    """To [rows, features], with the encoder's own bits."""
    part, normalizer = encoder.part, encoder.normalizer

    def encode(raw: Array) -> Array:
        return encoder.forward(torch.from_numpy(raw)).flatten(1).numpy()

    if len(part.shape) == 1 and normalizer is not None and (constants := normalizer.constants()):
        mean, gain = constants

        def standardize(raw: Array) -> Array:
            values: Array = (raw.astype(np.float32, copy=False) - mean) * gain
            return values if np.abs(values).max(initial=0) <= FAR_OUT else encode(raw)

        return standardize
    if len(part.shape) == 1 and normalizer is None and part.dtype == np.float32 and part.scale == 1:
        return np.asarray
    return encode


def _torch_layer(module: nn.Module) -> Callable[[Tensor], Tensor]:
    if isinstance(module, nn.LayerNorm):
        fixed = module.normalized_shape, module.weight.detach(), module.bias.detach(), module.eps
        return lambda values: nn.functional.layer_norm(values, *fixed)
    if not isinstance(module, nn.Linear):
        return module.forward
    bias, weight, addmm = module.bias.detach(), module.weight.detach().t(), torch.addmm
    return lambda values: addmm(bias, values, weight)


def _numpy_layer(module: nn.Module) -> Callable[[Array], Any]:
    # NumPy is up to four times as fast on operands of one shape as on those that it must broadcast.
    if isinstance(module, ReLU):
        zeros = functools.lru_cache(1)(lambda shape: np.zeros(shape, np.float32))
        return lambda values: np.maximum(values, zeros(values.shape), out=values)
    if isinstance(module, nn.Tanh):
        return lambda values: np.tanh(values, values)
    if not isinstance(module, nn.Linear):
        layer = _torch_layer(module)
        return lambda values: layer(torch.from_numpy(values)).numpy()
    weight, bias = module.weight.detach().numpy().T.copy(), module.bias.detach().numpy()
    biases = functools.lru_cache(1)(lambda rows: bias[None].repeat(rows, 0))

    def linear(values: Array) -> Array:
        product: Array = values.dot(weight)
        product += biases(len(values))
        return product

    return linear
