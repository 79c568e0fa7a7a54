"""From a group of raw observation parts to the tensors that a network takes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.policies.normalizer import Normalizer
from covey.actors.spaces.observations import Encoding, Part


class Encoder(nn.ModuleList):
    """Encodes the `parts` of one observation group, which are named as in the inputs."""

    def __init__(self, parts: Mapping[str, Part], normalize: bool, encoding: Encoding) -> None:
        encoders = {name: PartEncoder(part, normalize, encoding) for name, part in parts.items()}
        super().__init__(encoders.values())
        self.by_name = encoders

    def forward(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [encoder.forward(inputs[name]) for name, encoder in self.by_name.items()]

    def normalizers(self) -> dict[str, Normalizer]:
        return {name: one.normalizer for name, one in self.by_name.items() if one.normalizer is not None}


class PartEncoder(nn.Module):
    """One part as a tensor of its `encoded_shape`. Images stay bytes until here, on the device."""

    offsets: Tensor

    def __init__(self, part: Part, normalize: bool, encoding: Encoding) -> None:
        super().__init__()
        self.part = part
        self._shape = part.encoded_shape
        self.normalizer = None
        if normalize and part.continuous:
            self.normalizer = Normalizer(part.shape, encoding.any_scale, encoding.compress)
        if part.sizes is not None and part.start is not None:
            sizes = part.sizes.ravel()
            offsets = np.cumsum(sizes) - sizes - part.start.ravel()
            self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        part, normalizer = self.part, self.normalizer
        if part.raw_bounds is not None:
            return raw.float() if part.dtype.kind == "f" else raw.long()
        if part.sizes is not None:
            hot = raw.reshape(raw.shape[0], -1).long() + self.offsets
            return torch.zeros(raw.shape[0], *self._shape, device=raw.device).scatter(1, hot, 1.0)
        if normalizer is not None:
            raw = normalizer.forward(raw)
        if part.channel_axes is not None:
            channels = tuple(axis + 1 for axis in part.channel_axes)
            raw = raw.movedim(channels, tuple(range(1, len(channels) + 1))).reshape(-1, *self._shape)
            raw = _channels_last(raw)
        values = raw.float()
        if normalizer is None and part.scale != 1:
            values = values * part.scale if raw.is_floating_point() else values.mul_(part.scale)
        return values if part.shape else values.unsqueeze(1)


def _channels_last(images: Tensor) -> Tensor:
    if images.shape[1] <= 4 and images.is_contiguous():  # For few channels this is twice as fast.
        return torch.stack(images.unbind(1), 3).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=torch.channels_last)
