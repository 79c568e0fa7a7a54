"""Builds Python's own values, containers, objects and functions from their nodes."""

import array
import collections
import enum
import types
from typing import Any

from covey.actors.envs.restore.load import Builder, Loader, Missing, Steps, object_at
from covey.actors.envs.restore.objects import kinds, sets, values
from covey.actors.envs.restore.objects.kinds import kind_of
from covey.actors.envs.restore.save import Node
from covey.common import secrets


def _constant(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    found = object_at(loader.existing.constants, node["address"])
    if found is None:
        raise Missing(f"a new env lacks a part of {node['address'][0].rpartition('/')[2]}")
    return found


def _opaque(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    found = loader.reuse(node, fresh, must=True)
    if found is None and not loader.is_a(fresh, node["type"]):
        raise Missing(f"it holds a {node['type'].removeprefix('builtins.')} that a replay does not make")
    return fresh if found is None else found


def _code(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    if node.get("as_fresh") or (_is_code(fresh) and loader.existing.scope.name_of(fresh) == node["name"]):
        if fresh is not None:
            return fresh
    elif node["name"] in loader.existing.scope.known:
        return loader.existing.scope.known[node["name"]]
    raise Missing(f"a new env knows no {node['name']}")


def _object(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    if node.get("foreign") and loader.existing.is_shared(fresh) and _agrees(loader, fresh, node):
        return fresh
    must = node.get("partial") or kind_of(fresh).is_env or hasattr(type(fresh), "__del__")
    made = loader.reuse(node, fresh, must=bool(must))
    kind = loader.kind_for(node, fresh if made is None else made)
    if made is None:
        made = kind.base.__new__(kind.cls)
    loader.made[number] = made
    if "attributes" in node:
        yield from loader.set_attributes(node, made, fresh)
    return made


def _value(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    return values.build(node["type"], (yield from loader.each(node["parts"])))


def _text(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    kind = loader.kind_for(node, fresh)
    if "number" in node:
        (content,) = yield from loader.each([node["number"]])
    else:
        content = loader.bytes_of(node)
        content = content.decode(errors="surrogatepass") if kind.base is str else content
    return kind.base.__new__(kind.cls, content)


def _secret(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    text = secrets.revealed(node["pieces"])
    return text.encode(errors="surrogateescape") if node["is_bytes"] else text


def _enum(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    cls: Any = loader.kind_for(node, fresh).cls
    if "name" in node:
        return cls._member_map_[node["name"]]
    (bits,) = yield from loader.each([node["bits"]])
    if not issubclass(cls, enum.Flag):
        raise Missing(f"{node['type']} has no member {bits!r}")
    return cls(bits)


def _function(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    def fits(function: Any) -> bool:
        return bool(loader.existing.scope.name_of(function) == node["name"])

    made = loader.reuse(node, fresh, fits)
    model = made or (fresh if type(fresh) is types.FunctionType and fits(fresh) else None)
    olds = (model and model.__closure__) or ()
    # The cells are filled afterwards, since they may hold the function itself.
    cells, unfilled = [], []
    for index, (cell_number,) in enumerate(node["cells"]):
        cell, old = loader.nodes[cell_number], olds[index] if olds else None
        if cell["kind"] == "constant":
            loader.made[cell_number] = _constant(loader, cell, cell_number, old)
        elif cell_number not in loader.made:
            loader.made[cell_number] = loader.reuse(cell, old, must=made is not None) or types.CellType()
            unfilled.append((cell, loader.made[cell_number], old))
        cells.append(loader.made[cell_number])
    if made is None or any(cell is not old for cell, old in zip(cells, olds, strict=True)):
        body = (
            (model.__code__, model.__globals__) if model else loader.existing.scope.bodies.get(node["name"])
        )
        if body is None:
            raise Missing(f"a new env knows no function {node['name']}")
        made = types.FunctionType(*body, closure=tuple(cells))
    loader.made[number] = made
    for cell, target, old in unfilled:
        for item in (yield from loader.each(cell["items"], kinds.contents_of(old) if old else ())):
            target.cell_contents = item
    before = [model.__defaults__, model.__kwdefaults__, vars(model)] if model else []
    made.__defaults__, made.__kwdefaults__, own = yield from loader.each(node["parts"], before)
    made.__dict__ = {} if own is None else own
    return made


def _cell(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    raise Missing("it holds a closure's cell by itself")


def _method(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    olds = [fresh.__func__, fresh.__self__] if type(fresh) is types.MethodType else []
    return types.MethodType(*(yield from loader.each(node["parts"], olds)))


def _partial(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    made = loader.reuse(node, fresh)
    kind = loader.kind_for(node, made or fresh)
    model: Any = made or (fresh if type(fresh) is kind.cls else None)
    olds = [model.func, model.args, model.keywords] if model else []
    made = loader.made[number] = made or kind.base.__new__(kind.cls, int)
    parts = yield from loader.each(node["parts"], olds)
    kind.base.__setstate__(made, (*parts, vars(made)))
    return made


def _list(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    limit = node["maxlen"]
    made, base = loader.container(
        node,
        number,
        fresh,
        *(() if limit is None else ((), limit)),
        fits=lambda old: kind_of(old).base is list or old.maxlen == limit,
    )
    items = yield from loader.items(node, "items", _items_of(made) or _items_of(fresh))
    base.clear(made)
    base.extend(made, items)
    return made


def _tuple(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    return tuple.__new__(
        loader.kind_for(node, fresh).cls, (yield from loader.each(node["items"], _items_of(fresh)))
    )


def _dict(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    made, base = loader.container(node, number, fresh)
    model = fresh if kind_of(fresh).family == "dict" and not dict.__len__(made) else made
    old_keys, old_items = list(dict.keys(model)), list(dict.values(model))
    by_key = {key: item for key, item in dict.items(model) if type(key) in values.SCALARS}
    keys = yield from loader.items(node, "keys", old_keys)
    olds = [
        by_key.get(key)
        if type(key) in values.SCALARS
        else old_items[index]
        if index < len(old_items)
        else None
        for index, key in enumerate(keys)
    ]
    items = yield from loader.items(node, "items", olds)
    if "default" in node:
        (factory,) = yield from loader.each([node["default"]], [getattr(model, "default_factory", None)])
        vars(collections.defaultdict)["default_factory"].__set__(made, factory)

    def fill() -> None:
        base.clear(made)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(made, key, item)

    loader.deferred.append(fill)
    return made


def _set(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    kind, table = loader.kind_for(node, fresh), node["table"] and sets.Table(*node["table"])
    if kind.base is frozenset:
        members = yield from loader.each(node["items"], _items_of(fresh))
        made = sets.frozen(members, table)
        return made if kind.cls is frozenset else frozenset.__new__(kind.cls, made)
    target, _ = loader.container(node, number, fresh)
    members = yield from loader.each(node["items"], _items_of(target))
    loader.deferred.append(lambda: sets.refill(target, members, table))
    return target


def _buffer(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    data: Any = loader.bytes_of(node)
    made, kind = loader.reuse(node, fresh), loader.kind_for(node, fresh)
    if code := node["typecode"]:
        data = array.array(code, data)
    if made is None:
        made = kind.base.__new__(kind.cls, *([code] if code else []))
    try:
        kind.base.__setitem__(made, slice(None), data)
    except BufferError:  # An array shows its memory, so it cannot change its size.
        return _buffer(loader, {key: item for key, item in node.items() if key != "origin"}, number, None)
    return made


def _iterator(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    arguments, state = yield from loader.each(node["parts"])
    if node["name"] != "repeat" and not all(map(_is_plainly_iterable, arguments[:1])):
        return _opaque(loader, node, number, fresh)  # Making it would run the env's `__iter__`.
    return values.build_iterator(node["name"], arguments, state)


def _agrees(loader: Loader, value: Any, node: Node) -> bool:
    """Whether the object has the node's class and scalars."""
    now = kind_of(value).attributes(value)
    scalars = {name: item for name, item in node["attributes"].items() if type(item) is not list}
    return loader.is_a(value, node["type"]) and all(repr(now.get(n)) == repr(scalars[n]) for n in scalars)


def _is_code(value: Any) -> bool:
    return kind_of(value).family in ("code", "function")


def _is_plainly_iterable(value: Any) -> bool:
    return type(value) in (list, tuple, range, str, int, float, *values.ITERATORS)


def _items_of(value: Any) -> list[Any]:
    kind = kind_of(value)
    return list(kind.base.__iter__(value)) if kind.family in ("list", "tuple", "set") else []


BUILDERS: dict[str, Builder] = {
    "constant": _constant,
    "opaque": _opaque,
    "code": _code,
    "object": _object,
    "value": _value,
    "text": _text,
    "secret": _secret,
    "enum": _enum,
    "function": _function,
    "cell": _cell,
    "method": _method,
    "partial": _partial,
    "list": _list,
    "tuple": _tuple,
    "dict": _dict,
    "set": _set,
    "buffer": _buffer,
    "iterator": _iterator,
}
