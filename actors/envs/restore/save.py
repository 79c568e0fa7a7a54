"""Objects as a flat list of nodes that JSON can hold, with the bytes of their arrays beside it.

A value is a JSON scalar, or `[n]` for node n. The list is flat so that nothing recurses, however deeply the
objects are linked. What cannot be saved becomes an `opaque` node, which a replay has to bring back.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.restore import tables
from covey.actors.envs.restore.codecs.codec import CODECS, Node
from covey.actors.envs.restore.fingerprint import LARGE_BYTES, LARGE_LENGTH, Address
from covey.actors.envs.restore.objects.kinds import kind_of
from covey.actors.envs.restore.objects.scope import Scope
from covey.common import secrets

MAX_NODES = 2_000_000
MAX_BYTES = 2**30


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
            or (cls is int and -(2**64) < value < 2**128 and not secrets.holds_secret(value))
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

    def _all(self, items: Sequence[Any]) -> list[Any]:
        return list(map(self._refer, items))

    def _members(self, key: str, items: Sequence[Any]) -> Node:
        if len(items) >= tables.LEAST_ITEMS:
            levels, others = tables.pack(items, self._alone, self._bytes)
            if not (self.is_replayed and others and len(levels) > 1):  # A nested table does not tell places.
                return {key: self._all(others), f"{key} table": levels}
        return {key: self._all(items)} if items else {}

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
        if type(value) in (str, bytes, int) and secrets.holds_secret(value):
            return {"kind": "secret", **secrets.concealed(value)}
        kind = kind_of(value)
        opaque = {"kind": "opaque", "type": self._scope.local(kind.label)}
        has_secret = type(value) not in (dict, list, tuple, set) and secrets.holds_secret(value)
        if kind.family not in CODECS or has_secret:  # As in a bytearray.
            return opaque
        try:
            parts = CODECS[kind.family].take_apart(value, kind, self._scope)
            node: Node = {**opaque, "kind": kind.family, **parts.fields}
            node |= self._members("keys", parts.keys) | self._members("items", parts.items)
            if parts.arguments:
                node["arguments"] = self._all(parts.arguments)
            if parts.data is not None:
                self._make_room(parts.data.nbytes)
                node["data"] = self._bytes(parts.data.tobytes())
            if kind.has_attributes:
                attributes = kind.attributes(value).items()
                node["attributes"] = {str.__str__(name): self._refer(item) for name, item in attributes}
        except TooLarge:
            raise
        except Exception:  # Whatever an env holds, the checkpoint goes on. The fingerprint judges the loss.
            return opaque
        return node
