"""The built-in CNNs on fewer rows than the whole batch's, where a trial shows that to give the same bits.

A kernel's order of summing follows from the shapes alone, so one trial on random values settles it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from covey.actors.policies.networks import DefaultNetwork, cnn
from covey.actors.policies.policy import Policy, device_of

Stage = Callable[[Tensor], Tensor]


class Narrowing:
    def __init__(self, policy: Policy, rows: slice) -> None:
        towers = [one for one in policy.modules() if type(one) is DefaultNetwork]
        is_open = device_of(policy).type == "cpu" and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        self._places = [
            (tower.branches, index, branch, _Narrowed(branch, rows))
            for tower in towers
            for index, branch in enumerate(tower.branches)
            if is_open and isinstance(branch, nn.Sequential)
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        """In this block, the policy's results are right only in the rows."""
        for branches, index, _, narrowed in self._places:
            branches[index] = narrowed
        try:
            yield
        finally:
            for branches, index, branch, _ in self._places:
                branches[index] = branch


class _Narrowed(nn.Module):
    def __init__(self, network: nn.Sequential, rows: slice) -> None:
        super().__init__()
        self._network, self._rows = network, range(rows.start, rows.stop)
        self._stages = _stages(network)

    def forward(self, images: Tensor) -> Tensor:
        windows = _windows(images.shape, images.stride(), self._rows, torch.get_num_threads())
        if windows is None:
            return self._network.forward(images)  # type: ignore[no-any-return, no-untyped-call]
        for stage, window in zip(self._stages, windows, strict=True):
            images = _within(window, stage, images)
        return images


def _stages(network: nn.Sequential) -> tuple[Stage, Stage]:
    """The convolutions, and the layer over their features."""
    *layers, linear, activation = network

    def convolve(values: Tensor) -> Tensor:
        for layer in layers:
            if isinstance(layer, nn.Conv2d):  # For one small image, torch would choose another kernel.
                geometry = (0, 0), layer.stride, layer.dilation, layer.groups
                values = torch.mkldnn_convolution(values, layer.weight, layer.bias, *geometry)
            else:
                values = layer.forward(values)
        return values

    return convolve, lambda values: activation.forward(linear.forward(values))


def _within(window: slice, stage: Stage, values: Tensor) -> Tensor:
    own = stage(values[window])
    whole = own.new_zeros(len(values), own.shape[1])
    whole[window] = own
    return whole


@functools.cache
@torch.inference_mode()
def _windows(shape: torch.Size, stride: tuple[int, ...], rows: range, threads: int) -> list[slice] | None:
    """For each stage, the fewest rows around `rows` that give them their bits. None if no rows do."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network, images = cnn(shape[1:])[0], torch.empty_strided(shape, stride).uniform_()
    features = network[:-2](images)
    widths = (2**power for power in range(shape[0].bit_length() + 1))
    blocks = [slice(rows.start // width * width, -(-rows.stop // width) * width) for width in widths]
    found = []
    for stage, given, expected in zip(
        _stages(network), (images, features), (features, network(images)), strict=True
    ):
        fitting = (one for one in blocks if torch.equal(_within(one, stage, given)[rows], expected[rows]))
        if (window := next(fitting, None)) is None:
            return None
        found.append(window)
    return found
