"""Finds where an env's code depends on the order of a set, and whether that order is the same in every run.

Strings hash differently in each process unless PYTHONHASHSEED is set, and plain objects hash by their
address. A set of them is harmless as long as the code only asks what is in it. This reads the source, and
goes by names alone, so it errs towards finding too much.
"""

import ast
import dis
import functools
import linecache
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from covey.actors.envs.restore.kinds import kind_of
from covey.actors.envs.restore.scope import Scope
from covey.actors.envs.restore.sets import Hashing, hashing_of

_SAMPLE = 16
_MAKE_SETS = {"union", "intersection", "difference", "symmetric_difference"}
_TAKE_SETS = {*_MAKE_SETS, *(f"{name}_update" for name in _MAKE_SETS), "issubset", "issuperset", "isdisjoint"}
_IGNORE_ORDER = {
    "len",
    "sorted",
    "set",
    "frozenset",
    "any",
    "all",
    "bool",
    "isinstance",
    "min",
    "max",
    "print",
}
_GIVE_NUMBERS = {"len", "int", "float", "bool", "range", "abs", "round", "sum", "ord", "index"}
_GIVE_TEXT = {"str", "chr", "repr", "format", "join", "split"}
_GIVE_VALUES = {"get", "pop", "setdefault", "values"}
_GIVE_CONTENT = {*_MAKE_SETS, "keys", "items", "copy", "tolist"}
_ADD = {"add", "update", "append", "extend"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp)


class Use(NamedTuple):
    """A place where the order of a set is read."""

    what: str
    where: str
    hashing: Hashing


def find_uses(scope: Scope, variables: Iterable[tuple[str, Any]]) -> list[Use]:
    """`variables` are the names and values of all attributes and globals that the envs reach."""
    trees: dict[ast.AST, str] = {}
    unread = []
    for body, namespace in scope.bodies.values():
        if scope.follows(namespace.get("__name__")):
            source = "".join(linecache.getlines(body.co_filename, namespace))
            found = _parse(source).get(body.co_firstlineno, [])
            trees |= dict.fromkeys(found, body.co_filename)
            trees |= dict.fromkeys(_parse(source).get(0, []), body.co_filename)
            unread += [] if found or body.co_name.startswith("<") else [body]
    if not trees and not unread:
        return []
    names = _Names(scope, variables)
    nodes = [node for tree in trees for node in _nodes_of(tree)]
    while names.learn(nodes):
        pass
    uses = [
        Use(ast.unparse(node), f"{os.path.basename(file)}:{node.lineno}", names.hashing_at(node))
        for tree, file in trees.items()
        if not isinstance(tree, ast.Assign | ast.AnnAssign) or names.are_reached(tree)
        for node in _nodes_of(tree)
        if isinstance(node, ast.expr) and names.reads_order(node) and getattr(tree, "name", "") != "__hash__"
    ]
    return list(dict.fromkeys([*uses, *(use for body in unread for use in _guess(body, names))]))


def _guess(body: types.CodeType, names: "_Names") -> Iterator[Use]:
    """Without its source, any set in a function may be read in order."""
    for name in sorted(names.sets.intersection(body.co_names)):
        yield Use(name, body.co_qualname, names.hashing(ast.Name(name)))
    if "set" in body.co_names or any(step.opname == "BUILD_SET" for step in dis.get_instructions(body)):
        named = [names.hashing(ast.Name(name)) for name in body.co_names]
        constants = [item for item in body.co_consts if type(item) in (str, tuple, frozenset)]
        yield Use("a set", body.co_qualname, max(hashing_of(constants), *named, Hashing.VALUE))


@functools.lru_cache(maxsize=256)
def _parse(source: str) -> dict[int, list[ast.AST]]:
    """The functions by their first line, and under 0 the assignments outside them."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # A notebook's cell, or a file that has changed.
        return {}
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(module):
        for child in ast.iter_child_nodes(node):
            child.parent = node  # type: ignore[attr-defined]
            if isinstance(node, ast.Module | ast.ClassDef) and isinstance(child, ast.Assign | ast.AnnAssign):
                found.setdefault(0, []).append(child)
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found.setdefault([*getattr(node, "decorator_list", ()), node][0].lineno, []).append(node)
    return found


@functools.lru_cache(maxsize=4096)
def _nodes_of(tree: ast.AST) -> list[ast.AST]:
    return list(ast.walk(tree))


def _parent(node: ast.AST) -> Any:
    return getattr(node, "parent", None)


def _name(node: ast.AST) -> str:
    """`a` in `a`, `self.a`, `a[0]` and `a()`."""
    while isinstance(node, ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _assignments(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            else:
                yield target, node.value
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.Return) and node.value:
        function: Any = node
        while not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            function = _parent(function)
        yield ast.Name(function.name), node.value


class _Names:
    """What is known of each name: whether it is a set, and how the things in it hash."""

    def __init__(self, scope: Scope, variables: Iterable[tuple[str, Any]]) -> None:
        self.sets: set[str] = set()
        self._scope = scope
        self._hold_sets: set[str] = set()
        self._reached: set[str] = set()
        self._values: dict[str, Hashing] = {}
        self._keys: dict[str, Hashing] = {}
        self._members: dict[str, Hashing] = {}
        """For the sets that have been seen with members, which settles it."""
        for name, value in variables:
            self._reached.add(name)
            self._look(name, value, 0)

    def _look(self, name: str, value: Any, depth: int) -> None:
        kind, inside = kind_of(value), []
        if kind.family == "set":
            (self._hold_sets if depth else self.sets).add(name)
            if members := list(kind.base.__iter__(value)):
                self._members[name] = max(hashing_of(members), self._members.get(name, Hashing.VALUE))
        elif kind.family == "dict":
            _raise(self._keys, name, hashing_of(_some(dict.keys(value))))
            inside = _some(dict.values(value))
        elif kind.family in ("list", "tuple"):
            inside = _some(kind.base.__iter__(value))
        elif kind.cls is np.ndarray:
            inside = value.flat[:_SAMPLE].tolist() if value.dtype.kind in "OSTU" else []
        elif kind.family in ("value", "text", "enum") or self._scope.follows(kind.cls.__module__):
            _raise(self._values, name, hashing_of([] if kind.cls.__hash__ is None else [value]))
        for item in inside if depth < 3 else []:
            self._look(name, item, depth + 1)

    def learn(self, nodes: list[ast.AST]) -> bool:
        """Carry what is known along assignments and loops. Returns whether anything was new."""
        before = len(self.sets), len(self._hold_sets), sum(self._values.values())
        for node in nodes:
            for target, value in _assignments(node):
                self._take(target, value)
                if self._is_set(value):
                    (self._hold_sets if isinstance(target, ast.Subscript) else self.sets).add(_name(target))
                elif self._holds_sets(value):
                    self._hold_sets.add(_name(target))
            if isinstance(node, ast.For | ast.comprehension):
                self._take(node.target, node.iter)
                if self._holds_sets(node.iter):
                    self.sets.add(_name(getattr(node.target, "elts", [node.target])[-1]))
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _name(node) in _ADD:
                for argument in node.args:
                    self._take(node.func.value, argument)
        self.sets.discard("")
        return before != (len(self.sets), len(self._hold_sets), sum(self._values.values()))

    def _take(self, target: ast.AST, value: ast.AST) -> None:
        for part in getattr(target, "elts", [target]):
            if name := _name(part):
                _raise(self._values, name, self.hashing(value))

    def are_reached(self, statement: ast.AST) -> bool:
        return any(_name(target) in self._reached for target, _ in _assignments(statement))

    def hashing_at(self, node: ast.AST) -> Hashing:
        """In `self.names = list(set(given))`, what the target holds tells what the set held."""
        if _name(node) == "hash":
            return max(map(self.hashing, node.args), default=Hashing.VALUE)  # type: ignore[attr-defined]
        call = _parent(node)
        is_copied = isinstance(call, ast.Call) and _name(call) in ("list", "tuple")
        targets = [_name(target) for target, _ in _assignments(_parent(call))] if is_copied else []
        return max([self.hashing(node), *(self._values.get(name, Hashing.VALUE) for name in targets)])

    def hashing(self, node: ast.AST, keys: bool = True) -> Hashing:
        name, parts = _name(node), list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Constant):
            return Hashing.HASH_SEED if isinstance(node.value, str | bytes) else Hashing.VALUE
        if isinstance(node, ast.Name | ast.Attribute):
            known = max(self._values.get(name, 0), self._keys.get(name, 0) if keys else 0)
            return self._members.get(name, Hashing(known))
        if isinstance(node, ast.Subscript):
            return self.hashing(node.value, keys=False)
        if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Call) and name in _GIVE_TEXT):
            return Hashing.HASH_SEED
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and name in _GIVE_NUMBERS):
            return Hashing.VALUE
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute) and name in _GIVE_VALUES:
                return self.hashing(node.func.value, keys=False)
            is_content = isinstance(node.func, ast.Attribute) and name in _GIVE_CONTENT
            parts = [*node.args, node.func.value if is_content else node.func]  # type: ignore[attr-defined]
        elif isinstance(node, _COMPREHENSIONS):
            parts = [node.elt]
        elif isinstance(node, ast.IfExp):
            parts = [node.body, node.orelse]
        return max(map(self.hashing, parts), default=Hashing.VALUE)

    def _holds_sets(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return _name(node) in ("values", "items") and self._holds_sets(node.func.value)
        if isinstance(node, ast.Dict | ast.List | ast.Tuple | ast.ListComp | ast.DictComp):
            return any(map(self._is_set, ast.iter_child_nodes(node)))
        return isinstance(node, ast.Name | ast.Attribute) and _name(node) in self._hold_sets

    def _is_set(self, node: ast.AST) -> bool:
        name = _name(node)
        if isinstance(node, ast.Name | ast.Attribute):
            return name in self.sets and getattr(_parent(node), "func", None) is not node
        if isinstance(node, ast.Subscript):
            return name in self._hold_sets
        if isinstance(node, ast.Call):
            on = getattr(node.func, "value", node.func)
            return (
                (isinstance(node.func, ast.Name) and name in ("set", "frozenset"))
                or name in self.sets
                or (name in (*_MAKE_SETS, "copy") and self._is_set(on))
                or (name in _GIVE_VALUES - {"values"} and self._holds_sets(on))
            )
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr | ast.BitAnd | ast.BitXor | ast.Sub):
            return any(self._is_set(side) or _name(side) == "keys" for side in (node.left, node.right))
        if isinstance(node, ast.BoolOp | ast.IfExp):
            sides = node.values if isinstance(node, ast.BoolOp) else [node.body, node.orelse]
            return any(map(self._is_set, sides))
        return isinstance(node, ast.Set | ast.SetComp)

    def reads_order(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "hash":
            return True
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return is_read and self._is_set(node) and not self._ignores_order(node)

    def _ignores_order(self, node: ast.AST) -> bool:
        """Whether what is done with `node` gives the same for any order of its members."""
        parent = _parent(node)
        if isinstance(parent, ast.Attribute):
            return parent.attr != "pop"
        if isinstance(parent, ast.Call):
            name, on = _name(parent), getattr(parent.func, "value", parent.func)
            is_kept_as_set = name in _TAKE_SETS or (name == "update" and self._is_set(on))
            is_default = name in ("get", "setdefault") and self._holds_sets(on)
            return is_kept_as_set or is_default or (name in _IGNORE_ORDER and not parent.keywords)
        if isinstance(parent, ast.comprehension) and parent.iter is node:
            loop = _parent(parent)
            if isinstance(loop, ast.SetComp) or not isinstance(loop, _COMPREHENSIONS):
                return isinstance(loop, ast.SetComp)
            counts = _name(_parent(loop)) == "sum" and isinstance(loop.elt, ast.Constant | ast.Compare)
            return counts or (isinstance(_parent(loop), ast.Call) and self._ignores_order(loop))
        if isinstance(parent, ast.Dict | ast.List | ast.Tuple | ast.ListComp | ast.DictComp):
            return isinstance(_parent(parent), ast.Assign | ast.AnnAssign)
        if isinstance(parent, ast.AugAssign):
            return self._is_set(parent.target)
        if isinstance(parent, ast.Assign):
            return not any(isinstance(target, ast.Tuple | ast.List) for target in parent.targets)
        return not isinstance(
            parent, ast.For | ast.Starred | ast.keyword | ast.YieldFrom | ast.FormattedValue
        )


def _some(items: Iterable[Any]) -> list[Any]:
    return [item for item, _ in zip(items, range(_SAMPLE), strict=False)]


def _raise(known: dict[str, Hashing], name: str, hashing: Hashing) -> None:
    known[name] = max(hashing, known.get(name, Hashing.VALUE))
