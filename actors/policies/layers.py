"""A built-in policy's layers as plain functions, for as long as its weights stay the same.

On a small network, modules, grad modes and the arithmetic on constants cost more than the layers do.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.networks import PartEncoder, ReLU, Tanh
from covey.actors.policies.normalizer import FAR_OUT
from covey.common.state import Array, Columns

Network = Callable[[Columns], Array]
"""From the inputs to what the policy's head gives."""


def in_torch(encoders: list[PartEncoder], modules: list[nn.Module]) -> Network:
    """With the modules' own bits."""
    encodings = [(encoder.part.name, _encoding(encoder)) for encoder in encoders]
    layers = list(map(_torch_layer, modules))

    def network(inputs: Columns) -> Array:
        # In new memory, since the bits of a product depend on its alignment.
        values = torch.cat([torch.from_numpy(encode(inputs[name])) for name, encode in encodings], 1)
        for layer in layers:
            values = layer(values)
        return values.numpy()

    return network


def in_numpy(encoders: list[PartEncoder], modules: list[nn.Module]) -> Network:
    """About twice as fast, with other last bits."""
    encodings = [(encoder.part.name, _encoding(encoder)) for encoder in encoders]
    layers = list(map(_numpy_layer, modules))

    def network(inputs: Columns) -> Array:
        parts = [encode(inputs[name]) for name, encode in encodings]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        for layer in layers:
            values = layer(values)
        return values

    return network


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
    if isinstance(module, Tanh):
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
