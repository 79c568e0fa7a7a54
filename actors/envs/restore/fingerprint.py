"""A hash of everything that envs can reach, attribute by attribute.

Hashing is one-way, so this reads much that cannot be saved. It shares no traversal with `save`, so what that
one loses shows up here. An object's first meeting gives it an address, and later ones hash that address,
which covers what is shared with what.
"""

import itertools
import marshal
import operator
import os
import pathlib
import random
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.envs.restore.objects import kinds
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.native import Visibility
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.objects.sets import Hashing
from covey.actors.envs.restore.objects.values import SCALARS
from covey.actors.envs.restore.readers import LARGE_BYTES, LARGE_LENGTH, Readers
from covey.actors.envs.restore.tables import LEAST_ITEMS, NUMPY_SCALARS
from covey.common.references import module_of

MAX_VALUES = 2_000_000
"""In one attribute, not counting those in tables of plain numbers and strings."""
MAX_TABLE_VALUES = 30_000_000
MAX_TABLE_TEXT = 2**30
SHARED, TABLES = "shared/", "tables"
AMBIENT = SHARED + "global generators"

Address = tuple[str, int]
"""The attribute through which an object was first reached, and its number there."""

_NAMED_DEPTH = 3
_TABLE_DEPTH = 8
_NO_IDENTITY = {"value", "enum", "code", "handle", "tuple", "text", "method"}
_PLAIN_CONTAINERS = {list, tuple, dict}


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
        tables: Mapping[str, Any],
        scope: Scope,
        with_cached: bool = False,
    ) -> None:
        """`shared` variables and constant `tables` go first, so their digests do not depend on the envs."""
        self.digests: dict[str, dict[str, int]] = {}
        """By owner and attribute."""
        self.owners: dict[str, Owner] = {}
        self.addresses: dict[int, Address] = {}
        self.members: dict[str, list[Any]] = {}
        """The objects at each address."""
        self.opaque: dict[tuple[str, str], tuple[Visibility, str]] = {}
        """For each attribute that holds something that cannot be saved, the least visible such thing."""
        self.code: dict[int, Any] = {}
        """The classes, functions and modules that were met."""
        self.large: list[tuple[str, Any]] = []
        self.referenced: set[str] = set()
        """The attributes whose objects were met again from elsewhere."""
        self.met_again: set[int] = set()
        """The ids of those objects."""
        self.sets: dict[tuple[str, str], Hashing] = {}
        """For each attribute that holds sets, what their order depends on."""
        self.cached: list[tuple[str, Any]] = []
        """The `cached_property` values of shared objects, which fill late and so are left to the audit."""
        self.unsampled: list[tuple[tuple[str, str], Any]] = []
        """The generators of shared spaces that have not been drawn from, and so are left to it too."""
        self._scope, self._with_cached = scope, with_cached
        self._waiting: list[str] = []
        self._layers = [0] * len(envs)
        self._owner: Owner | None = None
        self._attribute, self._label, self._left = ("", ""), "", 0
        self._found: list[Any] = []
        self._readers = Readers(self, scope)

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
        self._hash_all(TABLES, tables)
        for label in self._waiting:  # It grows on the way.
            self._owner = self.owners[label]
            self._hash_all(label, self._owner.attributes)
        del self._readers  # That cycle would keep the envs' objects alive until some later collection.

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
                digests[str(name)] = digest_of(marshal.dumps(value, 2))
                continue
            self._attribute, self._label = (owner, str(name)), f"{owner}.{name}"
            self._found, self._left = [], MAX_VALUES
            try:
                digests[str(name)] = digest_of(marshal.dumps(self._tokens(value), 2))
            except Exception as error:  # Whatever an env holds, the checkpoint goes on.
                digests[str(name)] = 0
                self.note(Visibility.UNREADABLE, str(error) if self._left < 0 else cls.__name__)
            if owner == TABLES and id(value) not in self.addresses:
                self._register(value)
            if self._found:
                self.members[self._label] = self._found
            while self._readers.orders:
                aspect, tables = self._readers.orders.popitem()
                digests[f"{name}{aspect}"] = digest_of(marshal.dumps(tables, 2))

    def _tokens(self, root: Any) -> list[Any]:
        """Breadth first, without recursion. Every token says how many values follow from it."""
        owner, addresses, kind = self._owner, self.addresses, kind_of(root)
        if owner and owner.depth < _NAMED_DEPTH and id(root) not in addresses and _has_own_names(kind):
            self._add_owner(self._label, root, owner.env, owner.depth + 1, owner.saves_itself)
            return [self._scope.local(kind.label)]
        tokens: list[Any] = []
        queue = [root]
        for value in queue:
            cls = type(value)
            if cls in SCALARS and (cls is not str or len(value) < LARGE_LENGTH):
                tokens.append(value)
                continue
            if address := addresses.get(id(value)):
                self.referenced.add(address[0])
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
            token, inside = self._readers.read(value, kind)
            queue += inside
            names: Any = ()
            if (kind.get_dict or kind.slots) and kind.family not in kinds.WITHOUT_ATTRIBUTES:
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
            tokens.append([self._scope.local(kind.label), token, len(inside), names])
            if len(queue) > self._left:
                self._left = -1
                raise OverflowError(f"structure of more than {MAX_VALUES:,} values")
        return tokens

    def _register(self, value: Any) -> None:
        self.addresses[id(value)] = self._label, len(self._found)
        self._found.append(value)

    def note(self, visibility: Visibility, what: str) -> None:
        """The attribute that is being read holds `what`, which cannot be saved."""
        if self._attribute not in self.opaque or visibility > self.opaque[self._attribute][0]:
            self.opaque[self._attribute] = visibility, what

    def note_set(self, hashing: Hashing) -> None:
        self.sets[self._attribute] = max(hashing, self.sets.get(self._attribute, hashing))

    def note_large(self, value: Any) -> None:
        if self._owner:
            self.large.append((f"{self._label}#{len(self.large)}", value))

    def as_table(self, items: list[Any]) -> tuple[int, int] | None:
        """The size and digest of nested lists, tuples and dicts of scalars, at the speed of C."""
        level, mutable, count, text, numpys = items, [], 0, 0, []
        for _ in range(_TABLE_DEPTH):
            count += len(level)
            types = set(map(type, level))
            if not types <= SCALARS | _PLAIN_CONTAINERS:
                if len(items) < LEAST_ITEMS or not types <= SCALARS | _PLAIN_CONTAINERS | NUMPY_SCALARS:
                    return None
                numpys.append(_numpy_types(level))  # Marshal takes only their bytes.
            of = {cls: _only(cls, level, types) for cls in types & {str, *_PLAIN_CONTAINERS}}
            text += sum(map(len, of.pop(str, ())))
            if text > MAX_TABLE_TEXT or count + sum(map(len, _chain(of.values()))) > MAX_TABLE_VALUES:
                return None
            if not of:
                break
            lists, tuples, dicts = (of.get(cls, []) for cls in (list, tuple, dict))
            mutable += lists + dicts
            level = [*_chain(lists), *_chain(tuples), *_chain(dicts), *_chain(map(dict.values, dicts))]
        else:
            return None
        before = len(self.addresses)
        new = zip(itertools.repeat(self._label), itertools.count(len(self._found)))
        addresses = list(map(self.addresses.setdefault, map(id, mutable), new))
        self._found += mutable
        if len(self.addresses) - before == len(mutable):
            addresses = []  # None was met before.
        self.referenced.update(label for label, _ in addresses)
        firsts = zip(itertools.repeat(self._label), itertools.count(len(self._found) - len(mutable)))
        self.met_again.update(map(id, itertools.compress(mutable, map(operator.ne, addresses, firsts))))
        return count, digest_of(marshal.dumps((items, addresses, *numpys), 2))


_chain = itertools.chain.from_iterable


def digest_of_value(value: Any, scope: Scope) -> int:
    return Fingerprint([], {"": {"value": value}}, {}, scope).digests[SHARED]["value"]


def _numpy_types(level: list[Any]) -> Any:
    types = list(map(type, level))
    numbers = {cls: number for number, cls in enumerate(dict.fromkeys(types))}
    times = itertools.compress(level, map({np.datetime64, np.timedelta64}.__contains__, types))
    return (
        list(map(repr, numbers)),
        bytes(map(numbers.__getitem__, types)),
        [time.dtype.str for time in times],
    )


def _is_users_part(value: Any) -> bool:
    return _has_own_names(kind_of(value)) and not kinds.is_installed(module_of(type(value)))


def _has_own_names(kind: Kind) -> bool:
    return kind.family == "object" and not kind.is_env and not kind.label.startswith("gymnasium.spaces.")


def has_been_drawn_from(bits: Any) -> bool:
    return marshal.dumps(bits.state, 2) != marshal.dumps(type(bits)(bits.seed_seq).state, 2)


def _has_been_sampled(space: Mapping[str, Any]) -> bool:
    generator = space.get("_np_random")  # That of a Dict or a Tuple only seeds the parts.
    return generator is not None and "spaces" not in space and has_been_drawn_from(generator.bit_generator)


def _only(cls: type, level: list[Any], types: Iterable[type]) -> list[Any]:
    return level if types == {cls} else [item for item in level if type(item) is cls]


def is_absolute_path(value: Any) -> bool:
    if type(value) is str:
        return os.path.isabs(value) and len(value) > 1 and value.isprintable()
    return type(value) is type(pathlib.Path()) and value.is_absolute()


def _without_folder(value: Any) -> Any:
    """A project may be moved, and its module's paths with it."""
    return "a path" if is_absolute_path(value) and os.path.exists(value) else value
