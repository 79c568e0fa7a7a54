"""Puts the nodes of `save` back into new envs.

No module is imported, and no constructor, `__setattr__` or function that a checkpoint names is called. A
class or function is looked up only among those that the new envs reach by themselves. An object that the
envs have had since they started is filled in where it is, so whatever points to it still does.
"""

import array
import collections
import enum
import sys
import types
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.actors.envs.restore import kinds, sets, values
from covey.actors.envs.restore.kinds import Kind, kind_of
from covey.actors.envs.restore.save import Node
from covey.actors.envs.restore.scope import Scope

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
    def __init__(self, nodes: Sequence[Node], data: Any, existing: Existing) -> None:
        self._nodes, self._data, self._existing = nodes, data, existing
        self._made: dict[int, Any] = {}
        self._claimed: set[int] = set()
        self._spoken_for = {id(_at(existing.origins, node["origin"])) for node in nodes if "origin" in node}
        self._last: list[Callable[[], None]] = []

    def load(self, saved: Any, fresh: Any = None) -> Any:
        """The value that `saved` stands for. `fresh` is what the new env has in its place."""
        stack: list[Steps] = [self._each([saved], [fresh])]
        result: Any = None
        self._last = []
        while stack:
            try:
                saved, fresh = stack[-1].send(result)
            except StopIteration as stop:
                stack.pop()
                result = stop.value
            else:
                stack.append(self._build(saved[0], fresh))
                result = None
            if len(stack) > 8 * len(self._nodes) + 8:
                raise Missing("the checkpoint has a value that contains itself")
        for fill in self._last:  # Keys can be hashed only once their own attributes are back.
            fill()
        return result[0]

    def _each(self, saved: Sequence[Any], fresh: Sequence[Any] = ()) -> Steps:
        loaded = list(saved)
        for index, item in enumerate(saved):
            if type(item) is not list:
                continue
            if item[0] in self._made:
                loaded[index] = self._made[item[0]]
            else:
                loaded[index] = yield item, fresh[index] if index < len(fresh) else None
        return loaded

    def _build(self, number: int, fresh: Any) -> Steps:
        node = self._nodes[number]
        made = getattr(self, f"_{node['kind']}_node")(node, number, fresh)
        if type(made) is types.GeneratorType and node["kind"] not in ("opaque", "constant"):
            made = yield from made
        # A tuple that contains itself through a list has been built on the way, and that one counts.
        made = self._made.setdefault(number, made)
        if "attributes" in node and node["kind"] != "object":
            yield from self._attributes(node, made, fresh)
        return made

    def _attributes(self, node: Node, made: Any, fresh: Any) -> Steps:
        kind, kept = kind_of(made), self._existing.kept.get(id(made), ())
        before = kind.attributes(made)
        olds = kind.attributes(fresh) | before if type(fresh) is kind.cls else before
        saved = {name: item for name, item in node["attributes"].items() if name not in kept}
        # Scalars first, for a `__hash__` that is needed on the way.
        _assign(made, kind, {name: item for name, item in saved.items() if type(item) is not list})
        items = yield from self._each(list(saved.values()), [olds.get(name) for name in saved])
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

    def _is_a(self, value: Any, label: str) -> bool:
        """Format 1 has the class's name without its module."""
        return label in (self._existing.scope.local(kind_of(value).label), type(value).__qualname__)

    def _agrees(self, value: Any, node: Node) -> bool:
        """Whether an object of format 1 has the saved scalars."""
        now = kind_of(value).attributes(value)
        scalars = {name: item for name, item in node["attributes"].items() if type(item) is not list}
        return self._is_a(value, node["type"]) and all(repr(now.get(n)) == repr(scalars[n]) for n in scalars)

    def _class(self, node: Node, fresh: Any) -> Kind:
        if self._is_a(fresh, node["type"]):
            kind = kind_of(fresh)
        elif issubclass(type(cls := self._existing.scope.known.get(node["type"])), type):
            kind = kinds.kind_of_class(cls)  # type: ignore[arg-type]
        else:
            raise Missing(f"a new env knows no class {node['type']}")
        if kind.family != node["kind"].replace("view", "array"):
            raise Missing(f"a {node['type']} is no {node['kind']}")
        return kind

    def _reuse(
        self, node: Node, fresh: Any, fits: Callable[[Any], bool] | None = None, must: bool = False
    ) -> Any:
        """The new env's own object for this node, or None if one should be made."""
        existing = self._existing
        origin = _at(existing.origins, node["origin"]) if "origin" in node else None
        is_free = id(fresh) not in self._spoken_for and (must or existing.may_overwrite(fresh))
        for found in (origin, fresh if is_free else None):
            if found is None or id(found) in self._claimed or not self._is_a(found, node["type"]):
                continue
            if not existing.is_shared(found) and (fits is None or fits(found)):
                self._claimed.add(id(found))
                return found
        return None

    def _container(
        self, node: Node, number: int, fresh: Any, *args: Any, fits: Any = None
    ) -> tuple[Any, Any]:
        """An object to fill, and its built-in base class."""
        made = self._reuse(node, fresh, fits)
        kind = self._class(node, fresh if made is None else made)
        if made is None:
            made = kind.base.__new__(kind.cls)
            kind.base.__init__(made, *args)
        self._made[number] = made
        return made, kind.base

    def _bytes(self, node: Node) -> bytes:
        start, end = node["data"]
        return bytes(self._data[start:end])

    # One builder for each kind of node.

    def _constant_node(self, node: Node, number: int, fresh: Any) -> Any:
        found = _at(self._existing.constants, node["address"])
        if found is None:
            raise Missing(f"a new env lacks a part of {node['address'][0].rpartition('/')[2]}")
        return found

    def _opaque_node(self, node: Node, number: int, fresh: Any) -> Any:
        found = self._reuse(node, fresh, must=True)
        if found is None and not self._is_a(fresh, node["type"]):
            raise Missing(f"it holds a {node['type'].removeprefix('builtins.')} that a replay does not make")
        return fresh if found is None else found

    def _code_node(self, node: Node, number: int, fresh: Any) -> Any:
        if node.get("as_fresh") or (_is_code(fresh) and self._existing.scope.name_of(fresh) == node["name"]):
            if fresh is not None:
                return fresh
        elif node["name"] in self._existing.scope.known:
            return self._existing.scope.known[node["name"]]
        raise Missing(f"a new env knows no {node['name']}")

    def _object_node(self, node: Node, number: int, fresh: Any) -> Steps:
        if node.get("foreign") and self._existing.is_shared(fresh) and self._agrees(fresh, node):
            return fresh
        must = node.get("partial") or kind_of(fresh).is_env or hasattr(type(fresh), "__del__")
        made = self._reuse(node, fresh, must=bool(must))
        kind = self._class(node, fresh if made is None else made)
        if made is None:
            made = kind.base.__new__(kind.cls)
        self._made[number] = made
        if "attributes" in node:
            yield from self._attributes(node, made, fresh)
        return made

    def _value_node(self, node: Node, number: int, fresh: Any) -> Steps:
        return values.build(node["type"], (yield from self._each(node["parts"])))

    def _text_node(self, node: Node, number: int, fresh: Any) -> Steps:
        kind = self._class(node, fresh)
        if "number" in node:
            (content,) = yield from self._each([node["number"]])
        else:
            content = self._bytes(node)
            content = content.decode(errors="surrogatepass") if kind.base is str else content
        return kind.base.__new__(kind.cls, content)

    def _enum_node(self, node: Node, number: int, fresh: Any) -> Steps:
        cls: Any = self._class(node, fresh).cls
        if "name" in node:
            return cls._member_map_[node["name"]]
        (bits,) = yield from self._each([node["bits"]])
        if not issubclass(cls, enum.Flag):
            raise Missing(f"{node['type']} has no member {bits!r}")
        return cls(bits)

    def _function_node(self, node: Node, number: int, fresh: Any) -> Steps:
        def fits(function: Any) -> bool:
            return bool(self._existing.scope.name_of(function) == node["name"])

        made = self._reuse(node, fresh, fits)
        model = made or (fresh if type(fresh) is types.FunctionType and fits(fresh) else None)
        olds = (model and model.__closure__) or ()
        # The cells are filled afterwards, since they may hold the function itself.
        cells, unfilled = [], []
        for index, (cell_number,) in enumerate(node["cells"]):
            cell, old = self._nodes[cell_number], olds[index] if olds else None
            if cell["kind"] == "constant":
                self._made[cell_number] = self._constant_node(cell, cell_number, old)
            elif cell_number not in self._made:
                self._made[cell_number] = self._reuse(cell, old, must=made is not None) or types.CellType()
                unfilled.append((cell, self._made[cell_number], old))
            cells.append(self._made[cell_number])
        if made is None or any(cell is not old for cell, old in zip(cells, olds, strict=True)):
            body = (
                (model.__code__, model.__globals__)
                if model
                else self._existing.scope.bodies.get(node["name"])
            )
            if body is None:
                raise Missing(f"a new env knows no function {node['name']}")
            made = types.FunctionType(*body, closure=tuple(cells))
        self._made[number] = made
        for cell, target, old in unfilled:
            for item in (yield from self._each(cell["items"], kinds.contents_of(old) if old else ())):
                target.cell_contents = item
        before = [model.__defaults__, model.__kwdefaults__, vars(model)] if model else []
        made.__defaults__, made.__kwdefaults__, own = yield from self._each(node["parts"], before)
        made.__dict__ = {} if own is None else own
        return made

    def _cell_node(self, node: Node, number: int, fresh: Any) -> Any:
        raise Missing("it holds a closure's cell by itself")

    def _method_node(self, node: Node, number: int, fresh: Any) -> Steps:
        olds = [fresh.__func__, fresh.__self__] if type(fresh) is types.MethodType else []
        return types.MethodType(*(yield from self._each(node["parts"], olds)))

    def _list_node(self, node: Node, number: int, fresh: Any) -> Steps:
        limit = node["maxlen"]
        made, base = self._container(
            node,
            number,
            fresh,
            *(() if limit is None else ((), limit)),
            fits=lambda old: kind_of(old).base is list or old.maxlen == limit,
        )
        items = yield from self._each(node["items"], _items_of(made) or _items_of(fresh))
        base.clear(made)
        base.extend(made, items)
        return made

    def _tuple_node(self, node: Node, number: int, fresh: Any) -> Steps:
        return tuple.__new__(
            self._class(node, fresh).cls, (yield from self._each(node["items"], _items_of(fresh)))
        )

    def _dict_node(self, node: Node, number: int, fresh: Any) -> Steps:
        made, base = self._container(node, number, fresh)
        model = fresh if kind_of(fresh).family == "dict" and not dict.__len__(made) else made
        old_keys, old_items = list(dict.keys(model)), list(dict.values(model))
        by_key = {key: item for key, item in dict.items(model) if type(key) in values.SCALARS}
        olds = [
            by_key.get(key) if type(key) is not list else old_items[index] if index < len(old_items) else None
            for index, key in enumerate(node["keys"])
        ]
        keys = yield from self._each(node["keys"], old_keys)
        items = yield from self._each(node["items"], olds)
        if "default" in node:
            (factory,) = yield from self._each([node["default"]], [getattr(model, "default_factory", None)])
            vars(collections.defaultdict)["default_factory"].__set__(made, factory)

        def fill() -> None:
            base.clear(made)
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(made, key, item)

        self._last.append(fill)
        return made

    def _set_node(self, node: Node, number: int, fresh: Any) -> Steps:
        kind, table = self._class(node, fresh), node["table"] and sets.Table(*node["table"])
        if kind.base is frozenset:
            members = yield from self._each(node["items"], _items_of(fresh))
            made = sets.frozen(members, table)
            return made if kind.cls is frozenset else frozenset.__new__(kind.cls, made)
        target, _ = self._container(node, number, fresh)
        members = yield from self._each(node["items"], _items_of(target))
        self._last.append(lambda: sets.refill(target, members, table))
        return target

    def _buffer_node(self, node: Node, number: int, fresh: Any) -> Any:
        data: Any = self._bytes(node)
        made, kind = self._reuse(node, fresh), self._class(node, fresh)
        if code := node["typecode"]:
            data = array.array(code, data)
        if made is None:
            made = kind.base.__new__(kind.cls, *([code] if code else []))
        kind.base.__setitem__(made, slice(None), data)
        return made

    def _array_node(self, node: Node, number: int, fresh: Any) -> Steps:
        dtype, shape = values.make_dtype(node["dtype"]), tuple(node["shape"])

        def fits(old: Any) -> bool:
            return _has_form(old, node) and kinds.memory_owner(old) is old

        made = self._reuse(node, fresh, fits)
        if made is None:
            cls: Any = self._class(node, fresh).cls
            try:
                made = np.ndarray.__new__(
                    cls, shape, dtype, strides=None if dtype.hasobject else node["strides"]
                )
            except ValueError:  # It lay in another object's memory, with gaps.
                made = np.ndarray.__new__(cls, shape, dtype)
            if dtype.hasobject and not _has_form(made, node):
                made = np.ndarray.__new__(cls, shape, dtype, order="F")
        self._made[number] = made
        if "items" in node:
            content = np.empty(len(node["items"]), dtype)
            olds = fresh.ravel().tolist() if type(fresh) is np.ndarray and fresh.dtype.hasobject else []
            for index, item in enumerate((yield from self._each(node["items"], olds))):
                content[index] = item
        else:
            content = np.frombuffer(self._bytes(node), dtype) if made.nbytes else np.empty(shape, dtype)
        if made.base is None:
            made.flags.writeable = True
        if made.flags.writeable:
            np.asarray(made)[...] = content.reshape(shape)
            if not node["writeable"]:
                self._last.append(lambda: made.setflags(write=False))
        return made

    def _view_node(self, node: Node, number: int, fresh: Any) -> Steps:
        old_owner = kinds.memory_owner(fresh) if kind_of(fresh).family == "array" else None
        (owner,) = yield from self._each([node["of"]], [old_owner])
        dtype, offset = values.make_dtype(node["dtype"]), node["offset"]

        def fits(old: Any) -> bool:
            is_placed = kinds.memory_owner(old) is owner and kinds.offset_in(owner, old) == offset
            return is_placed and _has_form(old, node)

        if (made := self._reuse(node, fresh, fits)) is not None:
            return made
        is_aligned = all(step % dtype.itemsize == 0 for step in (offset, *node["strides"]))
        if (dtype.hasobject or owner.dtype.hasobject) and not (dtype == owner.dtype == object and is_aligned):
            raise Missing("it holds a view of records or strings that cannot be made again")
        cls: Any = self._class(node, fresh).cls
        memory = owner if owner.flags.forc else np.asarray(owner).ravel("K")
        made = np.ndarray.__new__(cls, node["shape"], dtype, memory, offset, node["strides"])
        if not node["writeable"]:
            made.setflags(write=False)
        return made

    def _tensor_node(self, node: Node, number: int, fresh: Any) -> Steps:
        torch, (shape, strides, offset) = _torch(), node["geometry"]
        dtype, is_tensor = vars(torch).get(node["dtype"]), kind_of(fresh).family == "tensor"
        if "of" in node:
            (base,) = yield from self._each([node["of"]], [fresh._base if is_tensor else None])
            return base.as_strided(shape, strides, offset)
        data = torch.from_numpy(np.frombuffer(self._bytes(node), np.uint8).copy())

        def fits(old: Any) -> bool:
            geometry = [list(old.shape), list(old.stride()), old.storage_offset()]
            form = old.dtype, geometry, old.untyped_storage().nbytes()
            return old._base is None and form == (dtype, node["geometry"], len(data))

        made = self._reuse(node, fresh, fits)
        if made is None:
            memory = data.to(node["device"], copy=True).untyped_storage()
            made = torch.empty(0, dtype=dtype, device=node["device"]).set_(memory, offset, shape, strides)
            made = torch.nn.Parameter(made, False) if node["type"].endswith(".Parameter") else made
        else:
            kinds.tensor_bytes(made).copy_(data)
        self._made[number] = made
        if made.is_leaf:
            (made.grad,) = yield from self._each([node["grad"]])
            made.requires_grad_(node["requires_grad"])
        return made

    def _generator_node(self, node: Node, number: int, fresh: Any) -> Steps:
        old = fresh.bit_generator if kind_of(fresh).family == "generator" else None
        (bits,) = yield from self._each([node["bits"]], [old])
        return self._reuse(node, fresh, lambda own: own.bit_generator is bits) or np.random.Generator(bits)

    def _bit_generator_node(self, node: Node, number: int, fresh: Any) -> Steps:
        old = fresh.seed_seq if kind_of(fresh).family == "bit_generator" else None
        (seed,) = yield from self._each([node["seed"]], [old])
        made = self._reuse(node, fresh, lambda own: own.seed_seq is seed) or _new_bits(
            node["state"], seed or 0
        )
        made.state = node["state"]
        return made

    def _seed_sequence_node(self, node: Node, number: int, fresh: Any) -> Any:
        made = np.random.SeedSequence(**node["state"])

        def fits(own: Any) -> bool:
            return bool((own.pool == made.pool).all()) and own.n_children_spawned == made.n_children_spawned

        return self._reuse(node, fresh, fits) or made

    def _legacy_generator_node(self, node: Node, number: int, fresh: Any) -> Any:
        made = self._reuse(node, fresh) or np.random.RandomState(_new_bits(node["state"], 0))
        np.random.RandomState.set_state(made, node["state"])
        return made

    def _python_generator_node(self, node: Node, number: int, fresh: Any) -> Any:
        made, base = self._container(node, number, fresh, 0)
        base.setstate(made, tuple(node["state"]))
        return made

    def _torch_generator_node(self, node: Node, number: int, fresh: Any) -> Any:
        made = self._reuse(node, fresh) or _torch().Generator(node["device"])
        return made.set_state(_torch().from_numpy(np.frombuffer(self._bytes(node), np.uint8).copy()))

    def _iterator_node(self, node: Node, number: int, fresh: Any) -> Steps:
        arguments, state = yield from self._each(node["parts"])
        if node["name"] != "repeat" and not all(map(_is_plainly_iterable, arguments[:1])):
            return self._opaque_node(node, number, fresh)  # Making it would run the env's `__iter__`.
        return values.build_iterator(node["name"], arguments, state)


def _at(objects: Mapping[str, Sequence[Any]], address: Sequence[Any]) -> Any:
    members = objects.get(address[0], ())
    return members[address[1]] if address[1] < len(members) else None


def _is_code(value: Any) -> bool:
    return kind_of(value).family in ("code", "function")


def _is_plainly_iterable(value: Any) -> bool:
    return type(value) in (list, tuple, range, str, int, float, *values.ITERATORS)


def _assign(target: Any, kind: Kind, attributes: Mapping[str, Any]) -> None:
    for name, item in attributes.items():
        if name in kind.slots:
            kind.slots[name].__set__(target, item)
        elif kind.get_dict:
            dict.__setitem__(kind.get_dict(target), name, item)


def _items_of(value: Any) -> list[Any]:
    kind = kind_of(value)
    return list(kind.base.__iter__(value)) if kind.family in ("list", "tuple", "set") else []


def _has_form(old: Any, node: Node) -> bool:
    form = values.make_dtype(node["dtype"]), tuple(node["shape"]), tuple(node["strides"])
    return bool((old.dtype, old.shape, old.strides) == form)


def _new_bits(state: Mapping[str, Any], seed: Any) -> Any:
    return {cls.__name__: cls for cls in kinds.BIT_GENERATORS}[state["bit_generator"]](seed)


def _torch() -> Any:
    if "torch" not in sys.modules:
        raise Missing("it holds a tensor, and a new env has not imported torch")
    return sys.modules["torch"]
