"""Puts the nodes of `save` back into new envs.

No module is imported, and no constructor, `__setattr__` or function that a checkpoint names is called. A
class or function is looked up only among those that the new envs reach by themselves. An object that the
envs have had since they started is filled in where it is, so whatever points to it still does.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.restore import tables
from covey.actors.envs.restore.codecs.codec import CODECS, Building, Missing, Node, Parts
from covey.actors.envs.restore.fingerprint import Fingerprint
from covey.actors.envs.restore.objects.kinds import kind_of
from covey.actors.envs.restore.objects.values import SCALARS
from covey.actors.envs.restore.saved import Saved
from covey.common import secrets

Steps = Generator[tuple[int, Any], Any, Any]
"""Builds a value. It yields each node that it needs, with what the new env has in that place."""


class Loader:
    def __init__(
        self,
        saved: Saved,
        start: Fingerprint,
        now: Fingerprint,
        kept: Mapping[int, Collection[str]],
        spared: Collection[str],
    ) -> None:
        """`kept` has, by the id of an object, attributes that stay as they are.

        `spared` has the attributes whose objects may belong to a cache or a library, and are not overwritten.
        """
        self._nodes, self._data = saved.nodes, np.frombuffer(saved.data, np.uint8)
        self._start, self._now, self._scope, self._kept, self._spared = start, now, now.scope, kept, spared
        self._made: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._spoken_for = {id(self._origin(node)) for node in saved.nodes}
        self._later: list[Callable[[], None]] = []

    def load(self, saved: Any, fresh: Any = None) -> Any:
        """The value that `saved` stands for. `fresh` is what the new env has in its place."""
        stack: list[Steps] = [self._each([saved], [fresh])]
        result: Any = None
        self._later = []
        while stack:
            try:
                stack.append(self._build(*stack[-1].send(result)))
                result = None
            except StopIteration as stop:
                stack.pop()
                result = stop.value
            if len(stack) > 8 * len(self._nodes) + 8:
                raise Missing("the checkpoint has a value that contains itself")
        for fill in self._later:
            fill()
        return result[0]

    def _each(self, saved: Sequence[Any], fresh: Sequence[Any]) -> Steps:
        loaded = list(saved)
        for index, item in enumerate(saved):
            if type(item) is list:
                if item[0] not in self._made:
                    self._made[item[0]] = yield item[0], fresh[index] if index < len(fresh) else None
                loaded[index] = self._made[item[0]]
        return loaded

    def _members(self, node: Node, key: str, fresh: Sequence[Any]) -> Steps:
        """A container's keys or items, which may be stored as a table."""
        saved, levels = node[key], node.get(f"{key} table")
        if levels is None:
            return (yield from self._each(saved, fresh))
        is_flat = len(levels) == 1 and len(saved) == len(fresh)
        return tables.unpack(levels, (yield from self._each(saved, fresh if is_flat else ())), self._read)

    def _build(self, number: int, fresh: Any) -> Steps:
        node = self._nodes[number]
        if node["kind"] not in CODECS or (node.get("foreign") and self._is_shared_as_saved(node, fresh)):
            return self._found(node, fresh)
        codec, origin = CODECS[node["kind"]], self._origin(node)
        model = origin if self._scope.is_a(origin, node.get("type")) else fresh
        job = Building(
            node, model, self._scope, self._later, self._read(node["data"]) if "data" in node else b""
        )
        if "arguments" in node:
            job.arguments = yield from self._each(node["arguments"], self._parts(node, model).arguments)
            if number in self._made:  # They have led back to it, as for a tuple through a list.
                return self._made[number]
        must = bool(node.get("partial")) or kind_of(fresh).is_env or hasattr(type(fresh), "__del__")
        for made in self._candidates(node, fresh, must and node["kind"] == "object"):
            if kind_of(made).family == node["kind"] and codec.fits(made, job):
                self._claimed.add(id(made))
                model = made
                break
        else:
            if (made := codec.make(job)) is None:
                return self._found(node, fresh)
        self._made[number] = made
        if "items" in node:
            old = self._parts(node, model)
            old = old if old.items or model is fresh else self._parts(node, fresh)
            if "keys" in node:
                job.keys = yield from self._members(node, "keys", old.keys)
                old.items = _items_at(job.keys, old)
            job.items = yield from self._members(node, "items", old.items)
        codec.fill(made, job)
        if "attributes" in node:
            yield from self._set_attributes(node, made, fresh)
        return made

    def _parts(self, node: Node, old: Any) -> Parts:
        kind = kind_of(old)
        is_alike = kind.family == node["kind"]
        return CODECS[kind.family].take_apart(old, kind, self._scope) if is_alike else Parts()

    def _found(self, node: Node, fresh: Any) -> Any:
        """What was not saved, since the new process has it too."""
        if node["kind"] == "secret":
            if (text := secrets.revealed(node)) is None:
                raise Missing("it holds a secret that no env argument gives again")
            return text
        if node["kind"] == "constant":
            if (found := self._now.object_at(*node["address"])) is None:
                raise Missing(f"a new env lacks a part of {node['address'][0].rpartition('/')[2]}")
            return found
        found = next(self._candidates(node, fresh, must=True), fresh)
        if not self._scope.is_a(found, node["type"]):
            raise Missing(f"it holds a {node['type'].removeprefix('builtins.')} that a replay does not make")
        self._claimed.add(id(found))
        return found

    def _origin(self, node: Node) -> Any:
        return self._start.object_at(*node["origin"]) if "origin" in node else None

    def _candidates(self, node: Node, fresh: Any, must: bool) -> Iterator[Any]:
        """The new env's own objects that the node may become."""
        address = None if id(fresh) in self._start.addresses else self._now.addresses.get(id(fresh))
        is_free = id(fresh) not in self._spoken_for and (must or (address and address[0] not in self._spared))
        for found in (self._origin(node), fresh if is_free else None):
            is_taken = found is None or id(found) in self._claimed or self._now.is_constant(found)
            if not is_taken and self._scope.is_a(found, node["type"]):
                yield found

    def _is_shared_as_saved(self, node: Node, value: Any) -> bool:
        now = kind_of(value).attributes(value)
        scalars = {name: item for name, item in node["attributes"].items() if type(item) is not list}
        is_shared = self._now.is_constant(value) and self._scope.is_a(value, node["type"])
        return is_shared and all(repr(now.get(name)) == repr(item) for name, item in scalars.items())

    def _set_attributes(self, node: Node, made: Any, fresh: Any) -> Steps:
        kind, saved = kind_of(made), node["attributes"]
        before = kind.attributes(made)
        olds = kind.attributes(fresh) | before if type(fresh) is kind.cls else before
        unsaved = before if node.get("partial") else node.get("left out", ())
        kept = {*self._kept.get(id(made), ()), *(unsaved - saved.keys())}
        wanted = {name: item for name, item in saved.items() if name not in kept}
        # Scalars first, for a `__hash__` that is needed on the way.
        kind.assign(made, {name: item for name, item in wanted.items() if type(item) is not list})
        items = yield from self._each(list(wanted.values()), [olds.get(name) for name in wanted])
        loaded = dict(zip(wanted, items, strict=True)) | {name: before[name] for name in kept & before.keys()}
        kind.clear(made)
        kind.assign(made, {name: loaded[name] for name in (*saved, *before) if name in loaded})

    def _read(self, place: Sequence[int]) -> bytes:
        start, end, *like = place
        if like:
            return tables.with_difference(self._data[like[0] : sum(like)], self._data[start:end])
        return self._data[start:end].tobytes()


def _items_at(keys: Sequence[Any], old: Parts) -> Sequence[Any]:
    """What `old` has under each plain key, and otherwise in the same position."""
    by_key = {key: item for key, item in zip(old.keys, old.items, strict=False) if type(key) in SCALARS}
    in_order = zip(keys, [*old.items, *[None] * len(keys)], strict=False)
    return [by_key.get(key) if type(key) in SCALARS else item for key, item in in_order]
