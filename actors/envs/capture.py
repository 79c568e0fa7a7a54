"""An env's attributes as plain data, and back into a fresh env of the same kind.

Pickle is no use here: it is unsafe to open, and silently wrong for MuJoCo and Atari. This walk accepts
only what it fully understands, and it never looks a class up by name: it fills in objects that the fresh
env already has.
"""

import collections
import copy
import enum
import random
import types
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from covey.common.state import State

MAX_VALUES = 5_000
MAX_BYTES = 16 * 2**20

_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, dict)}
_CONSTANTS = (type, types.ModuleType, np.dtype, np.ufunc, EnvSpec, range)


class NotPlain(Exception):
    """Something in the env cannot be saved as plain data, or put back."""


def capture(env: object) -> State:
    node: State = _Capture().visit(env, type(env).__name__)
    return node


def matches(env: object, saved: State) -> bool:
    try:
        return _same(capture(env), saved)
    except NotPlain:
        return False


def restore_verified(env: object, saved: State) -> bool:
    """Fill in `env`, and say whether it now reads back the same. If not, it is half changed."""
    try:
        _Restore().visit(saved, env)
    except NotPlain:
        return False
    return matches(env, saved)


def has_objects(node: Any) -> bool:
    """Whether it holds objects other than envs and spaces."""
    if isinstance(node, dict):
        return node.get("foreign") is True or any(map(has_objects, node.values()))
    return isinstance(node, list) and any(map(has_objects, node))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, np.ndarray | float):
        return np.array_equal(one, other, equal_nan=True)
    return bool(one == other)


def numbers(env: Any) -> dict[str, str]:
    """The plain numbers on an env and its wrappers: a check on a restore that went another way."""
    return {
        f"{type(layer).__name__}.{name}": repr(value)
        for layer in _layers(env)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | np.number)
    }


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _layers(env.env)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, gym.Space):  # Bounds are large and constant; only the generators move.
        return {name: vars(value)[name] for name in ("_np_random", "spaces") if name in vars(value)}
    # Objects first: they are filled in where the fresh env has them, and containers may refer to them.
    return dict(sorted(vars(value).items(), key=lambda item: (not _has_only_fields(item[1]), item[0])))


def _has_only_fields(value: Any) -> bool:
    """Whether `vars` shows all that the object holds, as it does not for slots or a C base."""
    kind = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return hasattr(value, "__dict__") and not has_slots and kind.__basicsize__ == _Capture.__basicsize__


def _constant_name(value: Any) -> str | None:
    if isinstance(value, _CONSTANTS):
        return str(getattr(value, "__name__", "constant"))
    if isinstance(value, types.FunctionType) and not value.__closure__:
        return value.__qualname__
    return None


class _Capture:
    def __init__(self) -> None:
        self._values = self._bytes = 0
        self._seen: dict[int, tuple[int, Any]] = {}
        self._memory_owners: set[int] = set()

    def visit(self, value: Any, path: str) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or self._bytes > MAX_BYTES:
            raise NotPlain(f"it holds more than {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB")
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"kind": "number", "dtype": value.dtype.name, "value": value.item()}
        if isinstance(value, enum.Enum):
            return {"kind": "enum", "type": type(value).__qualname__, "name": value.name}
        if (name := _constant_name(value)) is not None:
            return {"kind": "constant", "name": name}
        if type(value) is tuple:
            return {"kind": "tuple", "items": self._items(value, path)}
        # Two names for one mutable object must stay one object.
        if id(value) in self._seen:
            return {"kind": "same", "as": self._seen[id(value)][0]}
        number = len(self._seen)
        self._seen[id(value)] = (number, value)
        return {"id": number, **self._mutable(value, path)}

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self.visit(item, f"{path}[{index}]") for index, item in enumerate(values)]

    def _mutable(self, value: Any, path: str) -> State:
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "biuf":
            return self._array(value, path)
        if kind is list:
            return {"kind": "list", "items": self._items(value, path)}
        if kind is collections.deque:
            return {"kind": "deque", "items": self._items(value, path), "maxlen": value.maxlen}
        if kind in (dict, collections.OrderedDict):
            keys, items = self._items(value, path), self._items(value.values(), path)
            return {"kind": "dict", "ordered": kind is not dict, "keys": keys, "items": items}
        if kind is collections.defaultdict and value.default_factory in _DEFAULTS.values():
            keys, items = self._items(value, path), self._items(value.values(), path)
            return {
                "kind": "dict",
                "ordered": False,
                "default": value.default_factory.__name__,
                "keys": keys,
                "items": items,
            }
        if kind is np.random.Generator:
            return {"kind": "generator", "state": value.bit_generator.state}
        if kind is np.random.RandomState:
            return {"kind": "legacy generator", "state": value.get_state(legacy=False)}
        if kind is random.Random:
            return {"kind": "python generator", "state": value.getstate()}
        if _has_only_fields(value):
            fields = {name: self.visit(item, f"{path}.{name}") for name, item in _fields(value).items()}
            is_foreign = "." in path and not isinstance(value, gym.Env | gym.vector.VectorEnv | gym.Space)
            return {"kind": "object", "type": kind.__qualname__, "foreign": is_foreign, "fields": fields}
        raise NotPlain(f"{path} is a {kind.__name__}")

    def _array(self, array: Any, path: str) -> State:
        owner = array if array.base is None else array.base
        if not isinstance(owner, np.ndarray) or owner.base is not None or id(owner) in self._memory_owners:
            raise NotPlain(f"{path} shares its memory with something else")
        self._memory_owners.add(id(owner))
        self._bytes += array.nbytes
        return {"kind": "array", "value": array.copy(), "order": "F" if np.isfortran(array) else "C"}


class _Restore:
    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def visit(self, node: Any, fresh: Any) -> Any:
        """The value that `node` describes. `fresh` is what the new env has in the same place."""
        if not isinstance(node, dict):
            return node
        match node["kind"]:
            case "same":
                return self._made[node["as"]]
            case "number":
                return np.dtype(node["dtype"]).type(node["value"])
            case "enum" if type(fresh).__qualname__ == node["type"] and isinstance(fresh, enum.Enum):
                return type(fresh)[node["name"]]
            case "constant" if _constant_name(fresh) == node["name"]:
                return fresh
            case "tuple":
                return tuple(self._items(node, fresh))
            case "list" | "deque":
                made = self._keep(
                    node, [] if node["kind"] == "list" else collections.deque(maxlen=node["maxlen"])
                )
                made.extend(self._items(node, fresh))
                return made
            case "dict":
                return self._dict(node, fresh if isinstance(fresh, dict) else {})
            case "array":
                return self._keep(node, np.array(node["value"], order=node["order"]))
            case "generator" | "legacy generator" | "python generator":
                return self._keep(node, _generator(node["kind"], node["state"]))
            case "object" if type(fresh).__qualname__ == node["type"]:
                return self._object(node, fresh)
        raise NotPlain(f"a fresh env has no {node.get('type', node.get('name'))} where the saved one had")

    def _keep(self, node: State, made: Any) -> Any:
        self._made[node["id"]] = made
        return made

    def _items(self, node: State, fresh: Any) -> list[Any]:
        olds = list(fresh) if isinstance(fresh, list | tuple | collections.deque) else []
        olds += [None] * (len(node["items"]) - len(olds))
        return [self.visit(item, old) for item, old in zip(node["items"], olds, strict=False)]

    def _dict(self, node: State, fresh: dict[Any, Any]) -> Any:
        made: Any = collections.OrderedDict() if node["ordered"] else {}
        made = self._keep(
            node, collections.defaultdict(_DEFAULTS[node["default"]]) if "default" in node else made
        )
        keys = [self.visit(key, None) for key in node["keys"]]
        for key, item in zip(keys, node["items"], strict=True):
            made[key] = self.visit(item, fresh.get(key))
        return made

    def _object(self, node: State, fresh: Any) -> Any:
        if node["foreign"]:
            fresh = copy.copy(fresh)  # It may be a module's constant, which every env shares.
        if any(made is fresh for made in self._made.values()):
            raise NotPlain(f"a fresh env has one {node['type']} where the saved one had two")
        self._keep(node, fresh)
        olds = _fields(fresh)
        for name in olds.keys() - node["fields"].keys():
            del vars(fresh)[name]
        for name, item in node["fields"].items():
            vars(fresh)[name] = self.visit(item, olds.get(name))
        return fresh


def _generator(kind: str, state: Any) -> Any:
    if kind == "python generator":
        made = random.Random()
        made.setstate((state[0], tuple(state[1]), state[2]))
        return made
    name = state["bit_generator"]
    if name not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        raise NotPlain(f"it has a {name} generator")
    bits = getattr(np.random, name)(0)
    if kind == "generator":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy
