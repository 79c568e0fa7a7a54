"""Train mode and eval mode: which modules have them, and which must stay in eval mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

_MODELESS = (
    nn.Linear,
    nn.Conv2d,
    nn.Sequential,
    nn.ModuleList,
    nn.Flatten,
    nn.LayerNorm,
    nn.Tanh,
    nn.ELU,
    nn.SiLU,
    nn.ParameterDict,
)


def has_modes(module: nn.Module) -> bool:
    """False if it is known to compute the same in both modes, so that the cost of switching can be saved."""
    kinds = {type(part) for part in module.modules()}
    return not all(kind in _MODELESS or kind.__module__.startswith("covey.") for kind in kinds)


def frozen_blocks(module: nn.Module, parent_trains: bool = False) -> list[nn.Module]:
    """The parts that are in eval mode and have nothing to train. Call it before the mode is first set.

    A layer without parameters, such as dropout, counts only if it was put into eval mode on its own.
    """
    if (known := getattr(module, "covey_frozen_blocks", None)) is not None:
        return list(known)
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if not module.training and not any(trains) and (trains or parent_trains):
        return [module]
    return [block for child in module.children() for block in frozen_blocks(child, module.training)]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode in this block. After it, each part has the mode that it had."""
    in_training = [part for part in module.modules() if part.training] if module.training else []
    if in_training:
        module.eval()
    try:
        yield
    finally:
        if in_training:
            module.train()
            for part in set(module.modules()).difference(in_training):  # Frozen blocks.
                part.training = False


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics."""
    return [part for part in module.modules() if getattr(part, "track_running_stats", False)]


@contextmanager
def averaging(layers: Sequence[nn.Module]) -> Iterator[None]:
    """In this block the layers learn their statistics, and batch norm weighs all batches so far alike.

    A moving average would follow the policy's own drift, which hides the drift from it and undoes learning.
    """
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    momenta = {layer: layer.momentum for layer in layers if isinstance(layer, kinds)}
    try:
        for layer in layers:
            layer.train()
        for layer in momenta:
            layer.momentum = None
        yield
    finally:
        for layer in layers:
            layer.eval()
        for layer, momentum in momenta.items():
            layer.momentum = momentum
