"""A target network: a copy that lags behind the network that is trained."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

from covey.actors.policies.normalizer import Normalizer
from covey.common.state import State

Module = TypeVar("Module", bound=nn.Module)


class TargetNetwork(Generic[Module]):
    """`network` is a copy of `online`, in eval mode and without gradients. It changes only in place."""

    def __init__(self, online: Module) -> None:
        self._online = online
        self.network = copy.deepcopy(online).requires_grad_(False).eval()
        self._normalizers = [part for part in self.network.modules() if isinstance(part, Normalizer)]
        self._parameters = list(zip(self.network.parameters(), online.parameters(), strict=True))
        self._has_buffers = any(True for _ in online.buffers())

    def copy(self) -> None:
        """Take the online network's weights."""
        self.polyak(1.0)

    @torch.no_grad()
    def polyak(self, rate: float) -> None:
        """Move the parameters `rate` of the way to the online network's. Buffers are copied."""
        if not 0 <= rate <= 1:
            raise ValueError(f"The Polyak rate must be from 0 to 1, not {rate}.")
        for target, end in self._parameters:
            target.lerp_(end, rate)
        if not self._has_buffers:
            return
        for own, online in zip(self.network.buffers(), self._online.buffers(), strict=True):
            own.copy_(online)
        self._refresh()

    def get_state(self) -> State:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.network.state_dict().items()}

    def set_state(self, state: State) -> None:
        for name, tensor in self.network.state_dict().items():
            tensor.copy_(torch.tensor(state[name]))
        self._refresh()

    def _refresh(self) -> None:
        for normalizer in self._normalizers:
            normalizer.refresh()
