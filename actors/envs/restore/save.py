"""Objects as a flat list of nodes that JSON can hold, with the bytes of their arrays beside it.

A value is a JSON scalar, or `[n]` for node n. The list is flat so that nothing recurses, however deeply the
objects are linked. What cannot be saved becomes an `opaque` node, which a replay has to bring back.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from covey.actors.envs.restore import tables
from covey.actors.envs.restore.fingerprint import Address
from covey.actors.envs.restore.objects import kinds, native, sets, values
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.readers import LARGE_BYTES, LARGE_LENGTH
from covey.common import secrets
from covey.common.state import as_json

MAX_NODES = 2_000_000
MAX_BYTES = 2**30

Node = dict[str, Any]


class TooLarge(Exception):
    """More than a checkpoint should hold of an actor's envs."""


class Saver:
    def __init__(
        self, constant_at: Callable[[Any], Address | None], scope: Scope, alone: Collection[int] = ()
    ) -> None:
        """`constant_at` gives the address of an object that new envs have too, and that is not saved.

        `alone` has the ids of the objects that are held in one place only.
        """
        self._alone = alone
        self.is_replayed = False
        """If so, a restore has to find each object in the place where the replay has put it."""
        self._first_of_size: dict[int, int] = {}
        self.nodes: list[Node] = []
        self.data = bytearray()
        self._constant_at, self._scope = constant_at, scope
        self._numbers: dict[int, list[int]] = {}
        self._objects: list[Any] = []

    def add(self, root: Any, origins: Mapping[int, Address]) -> Any:
        """Returns the value that stands for `root`. `origins` has the objects that the envs began with."""
        saved = self._refer(root)
        while len(self.nodes) < len(self._objects):
            value = self._objects[len(self.nodes)]
            node = self._node(value)
            if origin := origins.get(id(value)):
                node["origin"] = origin
            self.nodes.append(node)
            if len(self._objects) > MAX_NODES:
                raise TooLarge(f"it holds more than {MAX_NODES:,} objects")
        return saved

    def forget(self) -> None:
        """What is added from now on shares no objects with what came before."""
        self._numbers.clear()
        self._alone = ()

    def _refer(self, value: Any) -> Any:
        cls = type(value)
        if (
            (cls is float and value == value)
            or (cls is int and -(2**64) < value < 2**128)
            or (cls is str and len(value) < LARGE_LENGTH and not secrets.holds_secret(value))
            or cls is bool
            or value is None
        ):
            return value
        number = self._numbers.get(id(value))
        if number is None:
            number = self._numbers[id(value)] = [len(self._objects)]
            self._objects.append(value)
        return number

    def _all(self, items: Iterable[Any]) -> list[Any]:
        return list(map(self._refer, items))

    def _items(self, items: list[Any], key: str = "items") -> Node:
        if len(items) < tables.LEAST_ITEMS:
            return {key: self._all(items)}
        levels, others = tables.pack(
            items, self._alone, self._bytes, lambda text: not secrets.holds_secret(text)
        )
        if self.is_replayed and others and len(levels) > 1:  # A nested table does not tell places.
            return {key: self._all(items)}
        return {key: self._all(others), f"{key} table": levels}

    def _bytes(self, data: Any) -> list[int]:
        """Its start and end. Envs hold large arrays that are nearly alike, so it may be a difference."""
        start, new = len(self.data), np.frombuffer(data, np.uint8)
        first = self._first_of_size.setdefault(len(new), start) if len(new) >= LARGE_BYTES else start
        like = [] if first == start else [first, len(new)]
        if like:
            new = tables.difference(new, np.frombuffer(self.data[first : first + len(new)], np.uint8))
        self._make_room(len(new))
        self.data += new.data
        return [start, len(self.data), *like]

    def _make_room(self, size: int) -> None:
        if len(self.data) + size > MAX_BYTES:
            raise TooLarge(f"more than {MAX_BYTES >> 20:,} MiB of it has changed")

    def _node(self, value: Any) -> Node:
        if address := self._constant_at(value):
            return {"kind": "constant", "address": address}
        if type(value) in (str, bytes) and secrets.holds_secret(value):
            is_bytes = type(value) is bytes
            text = value.decode(errors="surrogateescape") if is_bytes else value
            return {"kind": "secret", "pieces": secrets.concealed(text), "is_bytes": is_bytes}
        kind = kind_of(value)
        if type(value) not in (dict, list, tuple, set) and secrets.holds_secret(value):  # As in a bytearray.
            return {"kind": "opaque", "type": self._scope.local(kind.label)}
        try:
            node: Node = {"kind": kind.family, "type": self._scope.local(kind.label)} | _WRITERS[kind.family](
                self, value, kind
            )
            if (kind.get_dict or kind.slots) and kind.family not in kinds.WITHOUT_ATTRIBUTES:
                attributes = kind.attributes(value)
                node["attributes"] = dict(zip(map(str.__str__, attributes), self._all(attributes.values())))  # noqa: B905
        except TooLarge:
            raise
        except Exception:  # Whatever an env holds, the checkpoint goes on. The fingerprint judges the loss.
            return {"kind": "opaque", "type": self._scope.local(kind.label)}
        return node

    # One writer for each family.

    def _object(self, value: Any, kind: Kind) -> Node:
        return {}

    def _native(self, value: Any, kind: Kind) -> Node:
        return {"kind": "opaque"}

    _handle = _native

    def _value(self, value: Any, kind: Kind) -> Node:
        return {"type": kind.base.__name__, "parts": self._all(values.take_apart(kind.base, value))}

    def _text(self, value: Any, kind: Kind) -> Node:
        if kind.base in (int, float):
            return {"number": self._refer(kind.base.__pos__(value))}
        return {"data": self._bytes(str.encode(value, errors="surrogatepass") if kind.base is str else value)}

    def _enum(self, value: Any, kind: Kind) -> Node:
        is_member = kind.cls._member_map_.get(value._name_) is value  # type: ignore[attr-defined]
        return {"name": value._name_} if is_member else {"bits": self._refer(value._value_)}

    def _code(self, value: Any, kind: Kind) -> Node:
        return {"name": self._scope.name_of(value)}

    def _function(self, value: Any, kind: Kind) -> Node:
        if self._scope.is_library_function(value):
            return {"kind": "code", "name": self._scope.name_of(value)}
        parts = self._all([value.__defaults__, value.__kwdefaults__, vars(value) or None])
        return {
            "name": self._scope.name_of(value),
            "parts": parts,
            "cells": self._all(value.__closure__ or ()),
        }

    def _method(self, value: Any, kind: Kind) -> Node:
        return {"parts": self._all([value.__func__, value.__self__])}

    def _partial(self, value: Any, kind: Kind) -> Node:
        return {"parts": self._all([value.func, value.args, value.keywords])}

    def _cell(self, value: Any, kind: Kind) -> Node:
        return {"items": self._all(kinds.contents_of(value))}

    def _list(self, value: Any, kind: Kind) -> Node:
        limit = getattr(kind.base, "maxlen", None)
        return self._items(list(kind.base.__iter__(value))) | {"maxlen": limit and limit.__get__(value)}

    def _tuple(self, value: Any, kind: Kind) -> Node:
        return {"items": self._all(tuple.__iter__(value))}

    def _dict(self, value: Any, kind: Kind) -> Node:
        node = self._items(list(kind.base.keys(value)), "keys") | self._items(list(kind.base.values(value)))
        factory = getattr(kind.base, "default_factory", None)
        return node | {"default": self._refer(factory.__get__(value))} if factory else node

    def _set(self, value: Any, kind: Kind) -> Node:
        return {"items": self._all(kind.base.__iter__(value)), "table": sets.table_of(value)}

    def _buffer(self, value: Any, kind: Kind) -> Node:
        return {"data": self._bytes(value), "typecode": None if kind.base is bytearray else value.typecode}

    def _array(self, value: Any, kind: Kind) -> Node:
        array = np.asarray(value)
        node = {
            "dtype": values.describe_dtype(array.dtype),
            "shape": array.shape,
            "strides": array.strides,
            "writeable": array.flags.writeable,
        }
        if (owner := kinds.memory_owner(value)) is not value:
            return node | {"kind": "view", "of": self._refer(owner), "offset": kinds.offset_in(owner, value)}
        self._make_room(array.nbytes)
        if array.dtype.kind == "O":
            used, filler = tables.without_filler(array)
            return node | self._items(used) | ({"filler": filler[0]} if filler else {})
        if array.dtype.hasobject:
            return node | {"items": self._all(array.ravel().tolist())}
        return node | {"data": self._bytes(array.tobytes())}

    def _tensor(self, value: Any, kind: Kind) -> Node:
        node = {
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "geometry": [list(value.shape), list(value.stride()), value.storage_offset()],
            "requires_grad": value.requires_grad,
        }
        if value._base is not None:
            return node | {"of": self._refer(value._base)}
        data = self._bytes(kinds.tensor_bytes(value).cpu().numpy())
        return node | {"data": data, "grad": self._refer(value.grad if value.is_leaf else None)}

    def _generator(self, value: Any, kind: Kind) -> Node:
        return {"bits": self._refer(value.bit_generator)}

    def _bit_generator(self, value: Any, kind: Kind) -> Node:
        return {"state": as_json(value.state), "seed": self._refer(value.seed_seq)}

    def _seed_sequence(self, value: Any, kind: Kind) -> Node:
        return {"state": as_json(value.state)}

    def _legacy_generator(self, value: Any, kind: Kind) -> Node:
        return {"state": as_json(kind.base.get_state(value, legacy=False))}

    def _python_generator(self, value: Any, kind: Kind) -> Node:
        return {"state": kind.base.getstate(value)}

    def _torch_generator(self, value: Any, kind: Kind) -> Node:
        return {"device": str(value.device), "data": self._bytes(value.get_state().numpy())}

    def _iterator(self, value: Any, kind: Kind) -> Node:
        _, ((_, arguments, *state), *_) = native.read(value)
        name = values.ITERATORS[kind.cls].__name__
        return {"name": name, "parts": self._all([arguments, tuple(state)])}


_WRITERS: dict[str, Callable[[Saver, Any, Kind], Node]] = {
    family: getattr(Saver, f"_{family}") for family in kinds.FAMILIES
}
