"""The Python values that a loss can reach. A trace turns them into constants, so changes must be noticed."""

import collections
import copy
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

MAX_DEPTH, MAX_ITEMS = 4, 64
_PLAIN = (int, float, str, np.number, type(None))
_CONTAINERS = (list, dict, set, collections.deque)


class _ById:
    """Equal only for the very same object, which it keeps alive, so that its id is not used again."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ById) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def signature(value: Any, tensors: list[Tensor], first_axis: int = 0) -> Any:
    """What a graph is specialized on. It also gathers the tensors, in the order of `replace_tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape[first_axis:], value.dtype
    if isinstance(value, dict):
        return *value, *[signature(item, tensors, first_axis) for item in value.values()]
    if isinstance(value, tuple | list):
        return tuple([signature(item, tensors, first_axis) for item in value])
    return identity(value)


def tensors_of(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    signature(value, tensors)
    return tensors


def replace_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of nested dicts, lists and tuples, with the next of `tensors` in place of each tensor."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, dict):
        replaced = copy.copy(value)
        replaced.update({key: replace_tensors(item, tensors) for key, item in value.items()})
        return replaced
    if isinstance(value, tuple | list):
        items = [replace_tensors(item, tensors) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _parts(function: Any) -> list[Any] | None:
    """What a function is made of. None for anything else."""
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *itertools.chain(*function.keywords.items())]
    if isinstance(function, FunctionType):
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return [function.__code__, *(function.__defaults__ or ()), *cells]
    return None


def identity(value: Any, depth: int = MAX_DEPTH) -> Any:
    """The same for two functions that are made of the same things, as a lambda in a loop is."""
    if isinstance(value, _PLAIN):
        return value
    parts = _parts(value) if depth else None
    return _ById(value) if parts is None else tuple([identity(part, depth - 1) for part in parts])


def reachable(
    value: Any, skip: Collection[int], path: str = "", depth: int = MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """By path, the numbers and which tensors and networks can be reached. `skip` has ids to leave alone."""
    if id(value) in skip or isinstance(value, type | ModuleType):
        return
    if isinstance(value, (*_PLAIN, Tensor, nn.Module)):
        yield path, identity(value)
    if isinstance(value, np.ndarray) and value.size <= MAX_ITEMS:
        yield path, value.tobytes()
    for name, item in itertools.islice(_members(value), MAX_ITEMS if depth else 0):
        yield from reachable(item, skip, f"{path}.{name}", depth - 1)


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        for prefix, module in value.named_modules():
            own = vars(module).items()
            yield from ((f"{prefix}.{name}", item) for name, item in own if isinstance(item, float | Tensor))
    elif isinstance(value, Mapping):
        yield from value.items()
    elif (parts := value if isinstance(value, list | tuple) else _parts(value)) is not None:
        yield from enumerate(parts)
    else:
        yield from getattr(value, "__dict__", {}).items()


def python_state(network: nn.Module) -> dict[str, Any]:
    """By path, the network's plain attributes and the lengths of its containers."""
    return {
        f"{prefix}.{name}".lstrip("."): len(value) if isinstance(value, _CONTAINERS) else repr(value)
        for prefix, module in network.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, (*_PLAIN, *_CONTAINERS))
    }
