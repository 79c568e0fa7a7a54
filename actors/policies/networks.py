"""Towers, which turn encoded observations into features: the default networks, and the user's."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.modes import frozen_blocks
from covey.actors.spaces.observations import Part
from covey.common.errors import ConfigError

Shape = tuple[int, ...]
NetworkFactory = Callable[[Any], nn.Module]
Tensors = dict[str, Tensor]

NO_STATE = torch.zeros(0)


class Tower(nn.Module):
    """A network and the core that follows it. This one has no core, so its state is empty."""

    width: int
    """Of its features."""
    state_size = previous_size = 0
    offset = 0
    """The column of the policy's memory at which its state begins."""

    def step(
        self, encoded: Sequence[Tensor], inputs: Tensors, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features [rows, width], and the state after the rows. It starts from `inputs[MEMORY]` unless
        it is given a `state`. The rows are one step, or sequences as `actors.rollout` describes.
        """
        return self.forward(encoded), NO_STATE


class ReLU(nn.Module):
    """In place, and without the layers of Python in torch's own."""

    def forward(self, values: Tensor) -> Tensor:
        return values.relu_()


class ChannelsLast(nn.Module):
    """The order in which the convolutions leave their features, so that flattening copies nothing."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "silu": nn.SiLU,
}


def mlp(inputs: int, hidden: Sequence[int], activation: str, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), *[nn.LayerNorm(width)] * layer_norm, ACTIVATIONS[activation]()]
        inputs = width
    return nn.Sequential(*layers)


def cnn(shape: Shape) -> tuple[nn.Sequential, int]:
    """A network that fits the image, and its width: Mnih et al.'s from 64 pixels, MinAtar's below 16."""
    channels, height, width = shape
    if min(height, width) >= 64:
        plan, features = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
    elif min(height, width) >= 16:
        plan, features = [(32, 4, 2), (64, 3, 2)], 256
    else:
        plan, features = [(16, 3, 1)], 128
    layers: list[nn.Module] = []
    while plan or (height * width > 144 and min(height, width) >= 3):
        filters, kernel, stride = plan.pop(0) if plan else (64, 3, 2)
        layers += [nn.Conv2d(channels, filters, kernel, stride), ReLU()]
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return nn.Sequential(
        *layers, ChannelsLast(), nn.Flatten(), nn.Linear(channels * height * width, features), ReLU()
    ), features


class DefaultNetwork(Tower):
    """A CNN for each image, all parts side by side, and then the hidden layers."""

    def __init__(
        self, parts: Sequence[Part], hidden: Sequence[int], activation: str, layer_norm: bool = False
    ) -> None:
        super().__init__()
        branches = [
            (nn.Flatten(), math.prod(part.encoded_shape))
            if part.channel_axes is None
            else cnn(part.encoded_shape)
            for part in parts
        ]
        joined = sum(width for _, width in branches)
        self.branches = nn.ModuleList(branch for branch, _ in branches)
        self.layers = mlp(joined, hidden, activation, layer_norm)
        self.width = hidden[-1] if hidden else joined
        self._is_flat = len(parts) == 1 and len(parts[0].encoded_shape) == 1

    def forward(self, encoded: Sequence[Tensor]) -> Tensor:
        if self._is_flat:
            features = encoded[0]
        else:
            features = torch.cat(
                [branch(part) for branch, part in zip(self.branches, encoded, strict=True)], 1
            )
        for layer in self.layers:
            features = layer.forward(features)  # The hooks of __call__ cost as much as a small layer.
        return features


class UserNetwork(Tower):
    """The user's module. It gets one tensor, or for a nested observation a dict of them by dotted key."""

    covey_keeps_weights = True

    def __init__(self, parts: Sequence[Part], factory: NetworkFactory) -> None:
        super().__init__()
        self._keys = [".".join(map(str, part.path)) for part in parts] if parts[0].path else None
        self.module = factory(self._arrange([part.encoded_shape for part in parts]))
        if not isinstance(self.module, nn.Module):
            raise ConfigError(f"network must return a torch.nn.Module, not a {type(self.module).__name__}.")
        self.covey_frozen_blocks = frozen_blocks(self.module, parent_trains=True)
        """For `frozen_blocks`, which could no longer tell after the trial below."""
        modes = {layer: layer.training for layer in self.module.modules()}
        trial = self._arrange([_trial_batch(part) for part in parts])
        with torch.no_grad():
            features = self.module.eval()(trial)
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ConfigError(
                f"The network must give features [batch, width], but for a batch of 2 gave {found}."
            )
        self.width = features.shape[1]
        # Only the state dict travels from the learner to the actors and into files.
        twin = factory(self._arrange([part.encoded_shape for part in parts])).eval()
        twin.load_state_dict(self.module.state_dict())
        with torch.no_grad():
            if not torch.allclose(twin(trial), features, atol=1e-5, equal_nan=True):
                raise ConfigError(
                    "Two copies of the network with one state_dict give different outputs in eval mode. "
                    "Keep random tensors with register_buffer, and layers in an nn.ModuleList."
                )
        if _tensors(self.module) & _tensors(twin):  # The factory hands out one module again and again.
            self.module, self.covey_frozen_blocks = copy.deepcopy((self.module, self.covey_frozen_blocks))
            for layer, was_training in modes.items():  # The original is the user's, and is left as it was.
                layer.training = was_training

    def _arrange(self, values: Sequence[Any]) -> Any | Mapping[str, Any]:
        return values[0] if self._keys is None else dict(zip(self._keys, values, strict=True))

    def forward(self, encoded: Sequence[Tensor]) -> Any:
        return self.module(self._arrange(encoded))


def _trial_batch(part: Part) -> Tensor:
    shape = (2, *part.encoded_shape)
    values = torch.linspace(0, 1, math.prod(shape)).reshape(shape)
    if part.raw_bounds is None:
        return values
    inside = np.clip(values.numpy(), *part.raw_bounds)
    return torch.tensor(inside.astype(np.float32 if part.dtype.kind == "f" else np.int64))


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}


def orthogonal(module: nn.Module, gain: float) -> None:
    """Initialize covey's own layers orthogonally (Saxe et al., 2014). A user's network is left as built."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, gain)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    elif not getattr(module, "covey_keeps_weights", False):
        for child in module.children():
            orthogonal(child, gain)


def offset_first_layer(layers: nn.Sequential) -> None:
    """Give a normalized first layer biases, against which an input's size shows.

    With biases of 0, layer norm leaves only an input's direction, so that 1 and 2 in it look the same. Values
    far out take as much to stand against as nine other inputs give, so the biases make up for those missing.
    """
    if len(layers) > 1 and isinstance(first := layers[0], nn.Linear) and isinstance(layers[1], nn.LayerNorm):
        missing = max(1, 10 - first.in_features)
        nn.init.normal_(first.bias, std=float((missing * first.weight.detach().square().mean()).sqrt()))
