"""A hash of everything that envs can reach, attribute by attribute.

It hashes the parts that the codecs give, and also much that cannot be saved. An object's first meeting gives
it an address, and later ones hash that address, which covers what is shared with what.
"""

import itertools
import logging
import marshal
import mmap
import operator
import os
import pathlib
import random
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any

import gymnasium as gym
import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.envs.restore import tables
from covey.actors.envs.restore.codecs.codec import CODECS, Parts
from covey.actors.envs.restore.objects import kinds, native, sets
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.native import Visibility
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.objects.sets import Hashing
from covey.actors.envs.restore.objects.values import SCALARS
from covey.common.references import module_of

MAX_VALUES = 2_000_000
"""In one attribute, not counting those in tables of plain numbers and strings."""
LARGE_BYTES, LARGE_VALUES, LARGE_LENGTH = 16_384, 2_048, 256
"""From these sizes on, a constant is worth leaving out of checkpoints."""
ORDER, TEXT_ORDER = " (order)", " (order of strings)"
"""Suffixes of the digests that cover the hash tables of an attribute's sets."""
SHARED, TABLES = "shared/", "tables"
AMBIENT = SHARED + "global generators"

Attribute = tuple[str, str]
"""An owner's label, and the name of one of its attributes."""
Address = tuple[str, int]
"""The attribute through which an object was first reached, and its number there."""

_NAMED_DEPTH = 3
_SAMPLE_BYTES = 2**20
_NO_IDENTITY = {"value", "enum", "code", "handle", "tuple", "text", "method"}


@dataclass(slots=True)
class Owner:
    """An env, a wrapper, or an object a few attributes below one. Each of its attributes has a digest."""

    value: Any
    env: int
    depth: int
    saves_itself: bool
    attributes: dict[str, Any]


class Fingerprint:
    def __init__(
        self,
        envs: Sequence[Any],
        shared: Mapping[str, Mapping[str, Any]],
        constants: Mapping[str, Any],
        scope: Scope,
        with_cached: bool = False,
    ) -> None:
        """`shared` variables and large `constants` go first, so their digests do not depend on the envs."""
        self.digests: dict[str, dict[str, int]] = {}
        """By owner and attribute."""
        self.owners: dict[str, Owner] = {}
        self.addresses: dict[int, Address] = {}
        self.members: dict[str, list[Any]] = {}
        """The objects at each address."""
        self.opaque: dict[Attribute, tuple[Visibility, str]] = {}
        """For each attribute that holds something that cannot be saved, the least visible such thing."""
        self.code: dict[int, Any] = {}
        """The classes, functions and modules that were met."""
        self.large: list[tuple[str, Any]] = []
        self.met_again: set[int] = set()
        """The ids of the objects that are held in several places."""
        self.sets: dict[Attribute, Hashing] = {}
        """For each attribute that holds sets, what their order depends on."""
        self.cached: list[tuple[str, Any]] = []
        """The `cached_property` values of shared objects, which fill late and so are left to the audit."""
        self.unsampled: list[tuple[Attribute, Any]] = []
        """The generators of shared spaces that have not been drawn from, and so are left to it too."""
        self.scope, self._with_cached = scope, with_cached
        self._waiting: list[str] = []
        self._layers = [0] * len(envs)
        self._owner: Owner | None = None
        self._attribute, self._label, self._left = ("", ""), "", 0
        self._found: list[Any] = []
        self._orders: dict[str, list[Any]] = {}
        self._hashed: dict[Any, tuple[Any, Any]] = {}

        # Each worker saves the global generators itself.
        torch = sys.modules.get("torch")
        ambient = [getattr(method, "__self__", None) for method in (random.getstate, np.random.get_state)]
        ambient.append(torch and torch.default_generator)
        self.members[AMBIENT] = ambient
        self.addresses = {id(item): (AMBIENT, index) for index, item in enumerate(ambient) if item}
        for index, env in enumerate(envs):
            while kind_of(env).is_env and id(env) not in self.addresses:
                attributes = self.owners[self._add_layer(env, index)].attributes
                env = attributes.get("env")
        for label, variables in shared.items():
            self._hash_all(SHARED + label, {name: _without_folder(v) for name, v in variables.items()})
        self._hash_all(TABLES, constants)
        for label in self._waiting:  # It grows on the way.
            self._owner = self.owners[label]
            self._hash_all(label, self._owner.attributes)
        self._hashed.clear()  # It would keep the envs' objects alive.
        self.referenced = {self.addresses[key][0] for key in self.met_again}

    def object_at(self, label: str, index: int) -> Any:
        members = self.members.get(label, ())
        return members[index] if index < len(members) else None

    def is_constant(self, value: Any) -> bool:
        """Whether it is shared or a large constant, so that new envs have it too."""
        return self.addresses.get(id(value), ("",))[0].startswith((SHARED, TABLES))

    def release_weakly_held(self) -> None:
        """Let go of the user's objects that the envs hold weakly, so that they can end as they would."""
        for label, members in list(self.members.items()):
            watched = [item for item in members if weakref.getweakrefcount(item)]
            if label[0].isdigit() and any(map(_is_users_part, watched)):
                for member in self.members.pop(label):
                    self.addresses.pop(id(member), None)
                owner, _, name = label.rpartition(".")
                self.owners.pop(label, None)
                if owner in self.owners:
                    self.owners[owner].attributes.pop(name, None)

    def _add_layer(self, env: Any, index: int) -> str:
        label = f"{index}/{self._layers[index]}/{type(env).__name__}"
        self._layers[index] += 1
        self._add_owner(label, env, index, 0, kinds.has_state_dict(env))
        return label

    def _add_owner(self, label: str, value: Any, env: int, depth: int, saves_itself: bool) -> None:
        kind = kind_of(value)
        self.code[id(kind.cls)] = kind.cls
        self.owners[label] = Owner(value, env, depth, saves_itself, kind.attributes(value))
        self.addresses[id(value)], self.members[label] = (label, 0), [value]
        self._waiting.append(label)
        if kind.family != "object":  # An env that is also a dict, or a compiled class.
            self.opaque[label, "its base class"] = Visibility.HIDDEN, kind.base.__name__

    def _hash_all(self, owner: str, attributes: Mapping[str, Any]) -> None:
        digests = self.digests[owner] = {}
        for name, value in attributes.items():
            cls = type(value)
            if cls in SCALARS and (cls is not str or len(value) < LARGE_BYTES):
                digests[str(name)] = _digest(value)
                continue
            self._attribute, self._label = (owner, str(name)), f"{owner}.{name}"
            self._found, self._left = [], MAX_VALUES
            try:
                digests[str(name)] = _digest(self._tokens(value))
            except Exception as error:  # Whatever an env holds, the checkpoint goes on.
                digests[str(name)] = 0
                self._note(Visibility.UNREADABLE, str(error) if self._left < 0 else cls.__name__)
            if owner == TABLES and id(value) not in self.addresses:
                self._register(value)
            if self._found:
                self.members[self._label] = self._found
            while self._orders:
                aspect, orders = self._orders.popitem()
                digests[f"{name}{aspect}"] = _digest(orders)

    def _tokens(self, root: Any) -> list[Any]:
        """Breadth first, without recursion. Every token says how many values follow from it."""
        owner, addresses, kind = self._owner, self.addresses, kind_of(root)
        if owner and owner.depth < _NAMED_DEPTH and id(root) not in addresses and _has_own_names(kind):
            self._add_owner(self._label, root, owner.env, owner.depth + 1, owner.saves_itself)
            return [self.scope.local(kind.label)]
        tokens: list[Any] = []
        queue = [root]
        for value in queue:
            cls = type(value)
            if cls in SCALARS and (cls is not str or len(value) < LARGE_LENGTH):
                tokens.append(value)
                continue
            if address := addresses.get(id(value)):
                self.met_again.add(id(value))
                tokens.append(address)
                continue
            kind = kind_of(value)
            if kind.is_env and owner:
                tokens.append((self._add_layer(value, owner.env), 0))
                continue
            if kind.is_env and self._attribute[0] == TABLES:
                raise ValueError("an env is no constant")
            if kind.family not in _NO_IDENTITY and kind.base is not frozenset:
                self._register(value)
            token, inside = self._read(value, kind)
            queue += inside
            names: Any = ()
            if kind.has_attributes:
                self.code[id(cls)] = cls
                attributes = kind.attributes(value)
                if not owner and issubclass(cls, gym.Space) and not _has_been_sampled(attributes):
                    unused = attributes.pop("_np_random", None)  # Every env that shares a space seeds it.
                    if unused and "spaces" not in attributes:
                        self.unsampled.append((self._attribute, unused.bit_generator))
                if kind.cached and self._label.startswith(SHARED) and not self._with_cached:
                    filled = kind.cached & attributes.keys()
                    self.cached += [(f"{cls.__name__}.{name}", attributes.pop(name)) for name in filled]
                names = tuple(attributes), kind.get_dict is not None and kind.get_dict(value) is value
                queue += attributes.values()
            tokens.append([self.scope.local(kind.label), token, len(inside), names])
            if len(queue) > self._left:
                self._left = -1
                raise OverflowError(f"structure of more than {MAX_VALUES:,} values")
        return tokens

    def _register(self, value: Any) -> None:
        self.addresses[id(value)] = self._label, len(self._found)
        self._found.append(value)

    def _note(self, visibility: Visibility, what: str) -> None:
        """The attribute that is being read holds `what`, which cannot be saved."""
        if self._attribute not in self.opaque or visibility > self.opaque[self._attribute][0]:
            self.opaque[self._attribute] = visibility, what

    def _note_large(self, value: Any) -> None:
        if self._owner:
            self.large.append((f"{self._label}#{len(self.large)}", value))

    def _read(self, value: Any, kind: Kind) -> tuple[Any, Sequence[Any]]:
        """A token, and the values inside."""
        family = kind.family
        if family == "object":
            return None, ()
        if family == "handle":
            return None, self._read_handle(value)
        if family in ("native", "iterator"):
            visibility, inside = native.read(value)
            if visibility or family == "native":
                self._note(visibility, kind.cls.__name__)
            return None, inside
        if id(value) in self._hashed:
            return self._hashed[id(value)][0], ()
        parts = CODECS[family].take_apart(value, kind, self.scope)
        if family in ("code", "function", "enum"):
            code = kind.cls if family == "enum" else value
            self.code[id(code)] = code
        elif family == "array":
            self._look_at_array(value, parts)
        elif family == "tensor":
            self._look_at_tensor(value, parts)
        elif family == "set":
            parts = Parts(items=self._sorted(parts.items or parts.arguments, parts.fields["table"]))
        if parts.data is not None and parts.data.nbytes >= LARGE_BYTES:
            self._note_large(value)
        token = parts.fields, None if parts.data is None else _content(parts.data)
        if family == "text" and parts.data is not None:  # It has no address to show that it was read.
            self._hashed[id(value)] = token, value
        members = [*parts.keys, *parts.items] or parts.arguments
        rest = parts.arguments if parts.items else ()
        table = self._as_table(members) if len(members) >= 16 else None
        if len(members) >= LARGE_LENGTH if table is None else table[0] >= LARGE_VALUES:
            self._note_large(value)
        return (token, [*members, *rest]) if table is None else ((token, table), rest)

    def _read_handle(self, value: Any) -> list[Any]:
        self._note(Visibility.FULL, type(value).__name__)
        attached = [*value.handlers, *value.filters] if isinstance(value, logging.Logger) else []
        buffers = [item.buffer for item in attached if isinstance(item, BufferingHandler)]
        return [*(item for item in attached if self.scope.follows(type(item).__module__)), *buffers]

    def _look_at_array(self, value: Any, parts: Parts) -> None:
        """Leaves out what makes no difference, and adds what a restore may lose."""
        array = np.asarray(value)
        dtype = array.dtype
        strides = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1]
        parts.fields.update(strides=array.size and strides, writeable=None)
        if dtype.kind not in "biuf":
            parts.fields["dtype"] = repr(dtype)
        if parts.arguments:
            return
        if dtype.hasobject:
            if array.nbytes >= LARGE_BYTES:
                self._note_large(value)
            if dtype.names:
                parts.items = [item for name in dtype.names for item in array[name].ravel().tolist()]
        elif type(value.base) is mmap.mmap and not array.flags.writeable:
            flat = array.ravel("K")  # A file that may be larger than memory, and that the env cannot change.
            ends = _SAMPLE_BYTES // array.itemsize
            parts.data = np.concatenate([flat[:ends], flat[ends:][-ends:]])
        elif kinds.is_borrowed(value):
            parts.fields["is borrowed"] = True
            self._note(Visibility.FULL, "view of another object's memory")

    def _look_at_tensor(self, value: Any, parts: Parts) -> None:
        """Tensors that share memory without being views come back apart, which has to show."""
        parts.fields["device"] = None
        if parts.data is not None and value.numel():
            memory = value.device, value.untyped_storage().data_ptr()
            if (first := self._hashed.setdefault(memory, (None, value))[1]) is not value:
                parts.data, parts.arguments = None, [first]

    def _sorted(self, members: Sequence[Any], table: sets.Table | None) -> list[Any]:
        """A set's members by what they hold. Their order in it gets a digest of its own."""
        hashing, keys = sets.hashing_of(members), list(map(self._sort_key, members))
        order = sorted(range(len(members)), key=keys.__getitem__)
        if len(members) > 1:
            self.sets[self._attribute] = max(hashing, self.sets.get(self._attribute, hashing))
        if hashing is not Hashing.ADDRESS:
            aspect = ORDER if hashing is Hashing.VALUE else TEXT_ORDER
            self._orders.setdefault(aspect, []).append((order, table and tuple(table)))
        return [members[index] for index in order]

    def _sort_key(self, value: Any, depth: int = 4) -> str:
        if type(value) in SCALARS:
            return hex(value) if type(value) is int else repr(value)
        kind = kind_of(value)
        if kind.family in ("value", "text", "enum", "code"):
            token, inside = self._read(value, kind)
            return repr((token, [self._sort_key(part, depth) for part in inside]))
        if not depth or id(value) in self.addresses:
            return repr(self.addresses.get(id(value)))
        if kind.family in ("tuple", "set"):
            keys = [self._sort_key(part, depth - 1) for part in kind.base.__iter__(value)]
            return f"({','.join(keys if kind.family == 'tuple' else sorted(keys))})"
        keys = [self._sort_key(part, depth // 3) for part in kind.attributes(value).values()]
        return self.scope.local(kind.label) + repr(keys)

    def _as_table(self, items: Sequence[Any]) -> tuple[int, int] | None:
        """The size and digest of nested lists, tuples and dicts of scalars, at the speed of C."""
        if (table := tables.survey(items)) is None:
            return None
        count, mutable, numpy_types = table
        new = list(zip(itertools.repeat(self._label, len(mutable)), itertools.count(len(self._found))))
        addresses = list(map(self.addresses.setdefault, map(id, mutable), new))
        self._found += mutable
        self.met_again.update(map(id, itertools.compress(mutable, map(operator.is_not, addresses, new))))
        return count, _digest((items, numpy_types, addresses != new and addresses))


def digest_of_value(value: Any, scope: Scope) -> int:
    return Fingerprint([], {"": {"value": value}}, {}, scope).digests[SHARED]["value"]


def _digest(plain: Any) -> int:
    return digest_of(marshal.dumps(plain, 2))


def _content(array: Any) -> Any:
    """A digest of an array's values, without the padding that records and long doubles have."""
    dtype = array.dtype
    if dtype.names:
        return [_content(array[name]) for name in dtype.names]
    if dtype.char == "G":
        return _content(array.real), _content(array.imag)
    if not array.nbytes:
        return None
    data = array.ravel("K").view(np.uint8)
    if dtype.char == "g" and np.finfo(dtype).nmant == 63:
        data = data.reshape(-1, dtype.itemsize)[:, :10].ravel()
    return digest_of(data)


def _is_users_part(value: Any) -> bool:
    return _has_own_names(kind_of(value)) and not kinds.is_installed(module_of(type(value)))


def _has_own_names(kind: Kind) -> bool:
    return kind.family == "object" and not kind.is_env and not kind.label.startswith("gymnasium.spaces.")


def has_been_drawn_from(bits: Any) -> bool:
    return _digest(bits.state) != _digest(type(bits)(bits.seed_seq).state)


def _has_been_sampled(space: Mapping[str, Any]) -> bool:
    generator = space.get("_np_random")  # That of a Dict or a Tuple only seeds the parts.
    return generator is not None and "spaces" not in space and has_been_drawn_from(generator.bit_generator)


def is_absolute_path(value: Any) -> bool:
    if type(value) is str:
        return os.path.isabs(value) and len(value) > 1 and value.isprintable()
    return type(value) is type(pathlib.Path()) and value.is_absolute()


def _without_folder(value: Any) -> Any:
    """A project may be moved, and its module's paths with it."""
    return "a path" if is_absolute_path(value) and os.path.exists(value) else value
