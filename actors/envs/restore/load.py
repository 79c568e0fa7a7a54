"""Puts the nodes of `save` back into new envs.

No module is imported, and no constructor, `__setattr__` or function that a checkpoint names is called. A
class or function is looked up only among those that the new envs reach by themselves. An object that the
envs have had since they started is filled in where it is, so whatever points to it still does.
"""

import types
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.actors.envs.restore import tables
from covey.actors.envs.restore.objects import kinds
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.save import Node

Steps = Generator[tuple[Any, Any], Any, Any]
"""Builds one node. It yields each saved value that it needs, with what the new env has in that place."""


class Missing(Exception):
    """The new env lacks something that cannot be made."""


@dataclass(frozen=True)
class Existing:
    """What the new envs bring along."""

    scope: Scope
    constants: Mapping[str, Sequence[Any]]
    """By address, the objects that were not saved."""
    origins: Mapping[str, Sequence[Any]]
    """By address, the objects that the envs began with."""
    is_shared: Callable[[Any], bool]
    may_overwrite: Callable[[Any], bool]
    """Not so for what may belong to a cache or a library."""
    kept: Mapping[int, Collection[str]]
    """By the id of an object, attributes that stay as they are."""


class Loader:
    def __init__(
        self, nodes: Sequence[Node], data: Any, existing: Existing, builders: Mapping[str, "Builder"]
    ) -> None:
        self._builders = builders
        self.nodes, self._data, self.existing = nodes, data, existing
        self.made: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._spoken_for = {
            id(object_at(existing.origins, node["origin"])) for node in nodes if "origin" in node
        }
        self.deferred: list[Callable[[], None]] = []
        """Run last. Keys can be hashed only once their own attributes are back."""

    def load(self, saved: Any, fresh: Any = None) -> Any:
        """The value that `saved` stands for. `fresh` is what the new env has in its place."""
        stack: list[Steps] = [self.each([saved], [fresh])]
        result: Any = None
        self.deferred = []
        while stack:
            try:
                saved, fresh = stack[-1].send(result)
            except StopIteration as stop:
                stack.pop()
                result = stop.value
            else:
                stack.append(self._build(saved[0], fresh))
                result = None
            if len(stack) > 8 * len(self.nodes) + 8:
                raise Missing("the checkpoint has a value that contains itself")
        for fill in self.deferred:
            fill()
        return result[0]

    def each(self, saved: Sequence[Any], fresh: Sequence[Any] = ()) -> Steps:
        loaded = list(saved)
        for index, item in enumerate(saved):
            if type(item) is not list:
                continue
            if item[0] in self.made:
                loaded[index] = self.made[item[0]]
            else:
                loaded[index] = yield item, fresh[index] if index < len(fresh) else None
        return loaded

    def items(self, node: Node, key: str, fresh: Sequence[Any]) -> Steps:
        """A container's, which may be stored as a table."""
        if (levels := node.get(f"{key} table")) is None:
            return (yield from self.each(node[key], fresh))
        is_flat = len(levels) == 1 and len(node[key]) == len(fresh)
        return tables.unpack(levels, (yield from self.each(node[key], fresh if is_flat else ())), self._read)

    def _build(self, number: int, fresh: Any) -> Steps:
        node = self.nodes[number]
        made = self._builders[node["kind"]](self, node, number, fresh)
        if type(made) is types.GeneratorType and node["kind"] not in ("opaque", "constant"):
            made = yield from made
        # A tuple that contains itself through a list has been built on the way, and that one counts.
        made = self.made.setdefault(number, made)
        if "attributes" in node and node["kind"] != "object":
            yield from self.set_attributes(node, made, fresh)
        return made

    def set_attributes(self, node: Node, made: Any, fresh: Any) -> Steps:
        kind, kept = kind_of(made), self.existing.kept.get(id(made), ())
        before = kind.attributes(made)
        olds = kind.attributes(fresh) | before if type(fresh) is kind.cls else before
        saved = {name: item for name, item in node["attributes"].items() if name not in kept}
        # Scalars first, for a `__hash__` that is needed on the way.
        _assign(made, kind, {name: item for name, item in saved.items() if type(item) is not list})
        items = yield from self.each(list(saved.values()), [olds.get(name) for name in saved])
        loaded = dict(zip(saved, items, strict=True))
        if not node.get("partial"):
            loaded |= {name: before[name] for name in before if name in kept}
            order = [*node["attributes"], *before]
            loaded = {name: loaded[name] for name in order if name in loaded}
            for name in kind.attributes(made):
                if name in kind.slots:
                    kind.slots[name].__delete__(made)
                elif kind.get_dict:
                    del kind.get_dict(made)[name]
        _assign(made, kind, loaded)

    def is_a(self, value: Any, label: str) -> bool:
        """The label may lack the class's module."""
        return label in (self.existing.scope.local(kind_of(value).label), type(value).__qualname__)

    def kind_for(self, node: Node, fresh: Any) -> Kind:
        if self.is_a(fresh, node["type"]):
            kind = kind_of(fresh)
        elif issubclass(type(cls := self.existing.scope.known.get(node["type"])), type):
            kind = kinds.kind_of_class(cls)  # type: ignore[arg-type]
        else:
            raise Missing(f"a new env knows no class {node['type']}")
        if kind.family != node["kind"].replace("view", "array"):
            raise Missing(f"a {node['type']} is no {node['kind']}")
        return kind

    def reuse(
        self, node: Node, fresh: Any, fits: Callable[[Any], bool] | None = None, must: bool = False
    ) -> Any:
        """The new env's own object for this node, or None if one should be made."""
        existing = self.existing
        origin = object_at(existing.origins, node["origin"]) if "origin" in node else None
        is_free = id(fresh) not in self._spoken_for and (must or existing.may_overwrite(fresh))
        for found in (origin, fresh if is_free else None):
            if found is None or id(found) in self._claimed or not self.is_a(found, node["type"]):
                continue
            if not existing.is_shared(found) and (fits is None or fits(found)):
                self._claimed.add(id(found))
                return found
        return None

    def container(self, node: Node, number: int, fresh: Any, *args: Any, fits: Any = None) -> tuple[Any, Any]:
        """An object to fill, and its built-in base class."""
        made = self.reuse(node, fresh, fits)
        kind = self.kind_for(node, fresh if made is None else made)
        if made is None:
            made = kind.base.__new__(kind.cls)
            kind.base.__init__(made, *args)
        self.made[number] = made
        return made, kind.base

    def bytes_of(self, node: Node) -> bytes:
        return self._read(node["data"])

    def _read(self, place: Sequence[int]) -> bytes:
        start, end, *like = place
        data = np.frombuffer(self._data, np.uint8)
        return (
            tables.with_difference(data[like[0] : sum(like)], data[start:end])
            if like
            else data[start:end].tobytes()
        )


Builder = Callable[[Loader, Node, int, Any], Any]
"""Takes a node, its number, and what the new env has in its place. Gives the value, or `Steps` to it."""


def object_at(objects: Mapping[str, Sequence[Any]], address: Sequence[Any]) -> Any:
    members = objects.get(address[0], ())
    return members[address[1]] if address[1] < len(members) else None


def _assign(target: Any, kind: Kind, attributes: Mapping[str, Any]) -> None:
    for name, item in attributes.items():
        if name in kind.slots:
            kind.slots[name].__set__(target, item)
        elif kind.get_dict:
            dict.__setitem__(kind.get_dict(target), name, item)
