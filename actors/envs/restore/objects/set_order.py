"""Finds where an env's code depends on the order of a set, and whether that order is the same in every run.

Strings hash differently in each process unless PYTHONHASHSEED is set, and plain objects hash by their
address. A set of them is harmless as long as the code only asks what is in it. This reads the source one
function at a time, and knows attributes and globals by their names alone.
"""

import ast
import functools
import itertools
import linecache
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from covey.actors.envs.restore.objects.kinds import kind_of
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.objects.sets import Hashing, hashing_of
from covey.common.references import module_of

_SAMPLE = 16
_MAKE_SETS = {"union", "intersection", "difference", "symmetric_difference"}
_TAKE_SETS = {*_MAKE_SETS, *(f"{name}_update" for name in _MAKE_SETS), "issubset", "issuperset", "isdisjoint"}
_IGNORE_ORDER = {
    *("len", "sorted", "set", "frozenset", "any", "all"),
    *("bool", "isinstance", "min", "max", "print"),
}
_GIVE_NUMBERS = {"len", "int", "float", "bool", "range", "abs", "round", "sum", "ord", "index"}
_GIVE_TEXT = {"str", "chr", "repr", "format", "join", "split"}
_GIVE_VALUES = {"get", "pop", "setdefault", "values"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp)
_SET_OPERATORS = (ast.BitOr, ast.BitAnd, ast.BitXor, ast.Sub)

ByName = MutableMapping[str, Hashing]


class Use(NamedTuple):
    """A place where the order of a set is read."""

    what: str
    where: str
    hashing: Hashing


def find_uses(scope: Scope, variables: Iterable[tuple[str, Any]]) -> list[Use]:
    """`variables` are the names and values of all attributes and globals that the envs reach."""
    seen, reached = _Names(), set()
    for name, value in variables:
        reached.add(name)
        seen.look_at(name, value, scope)
    signs = {"set", "frozenset", "hash", "keys", *seen.sets, *seen.hold_sets}
    pieces: dict[ast.AST, str] = {}
    uses = []
    for body, namespace in scope.bodies.values():
        if not scope.follows(namespace.get("__name__")):
            continue
        by_line = _parse("".join(linecache.getlines(body.co_filename, namespace)))
        constants = [piece for piece in by_line.get(0, []) if reached.intersection(_targets(piece))]
        pieces |= dict.fromkeys([*by_line.get(body.co_firstlineno, []), *constants], body.co_filename)
        if not by_line:  # Without its source, a function may read any set that it names.
            uses += [
                Use(name, body.co_qualname, seen.sets[name]) for name in body.co_names if name in seen.sets
            ]
    for piece, file in pieces.items():
        if signs & _names_in(piece) and getattr(piece, "name", "") != "__hash__":
            uses += seen.within_a_function().uses_in(piece, os.path.basename(file))
    return list(dict.fromkeys(uses))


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
def _names_in(piece: ast.AST) -> set[str]:
    return {"set" if isinstance(node, ast.Set | ast.SetComp) else _name(node) for node in ast.walk(piece)}


def _parent(node: ast.AST) -> Any:
    return getattr(node, "parent", None)


def _name(node: Any) -> str:
    """`a` in `a`, `self.a`, `a[0]` and `a()`."""
    while isinstance(node, ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _assignments(node: Any) -> Iterator[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            else:
                yield target, node.value
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value


def _targets(node: Any) -> list[str]:
    return [_name(target) for target, _ in _assignments(node)]


def _note(known: ByName, name: str, hashing: Hashing) -> None:
    known[name] = max(hashing, known.get(name, Hashing.VALUE))


@dataclass
class _Names:
    """How the things under each name hash."""

    sets: ByName = field(default_factory=dict)
    hold_sets: ByName = field(default_factory=dict)
    """For a list or dict of sets, how their members hash."""
    values: ByName = field(default_factory=dict)
    keys: ByName = field(default_factory=dict)

    def within_a_function(self) -> "_Names":
        return _Names(*(ChainMap({}, known) for known in vars(self).values()))

    def look_at(self, name: str, value: Any, scope: Scope, depth: int = 0) -> None:
        kind = kind_of(value)
        inside: Iterable[Any] = ()
        if kind.family == "set":
            _note(self.hold_sets if depth else self.sets, name, hashing_of(kind.base.__iter__(value)))
        elif kind.family == "dict":
            _note(self.keys, name, hashing_of(itertools.islice(dict.keys(value), _SAMPLE)))
            inside = dict.values(value)
        elif kind.family in ("list", "tuple"):
            inside = kind.base.__iter__(value)
        elif kind.cls is np.ndarray:
            inside = value.flat[:_SAMPLE].tolist() if value.dtype.kind in "OSTU" else ()
        elif kind.family in ("value", "text", "enum") or scope.follows(module_of(kind.cls)):
            _note(self.values, name, hashing_of([] if kind.cls.__hash__ is None else [value]))
        for item in itertools.islice(inside, _SAMPLE if depth < 2 else 0):
            self.look_at(name, item, scope, depth + 1)

    def uses_in(self, piece: ast.AST, file: str) -> Iterator[Use]:
        nodes = list(ast.walk(piece))
        for node in nodes:
            self._learn(node)
        for node in nodes:
            if not isinstance(node, ast.expr) or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                continue
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "hash":
                yield Use(ast.unparse(node), f"{file}:{node.lineno}", self._content(*node.args))
            elif (members := self._members(node)) is not None and not self._ignores_order(node):
                # In `self.names = list(set(given))`, what the target holds tells what the set held.
                copies = _targets(_parent(_parent(node))) if _name(_parent(node)) in ("list", "tuple") else []
                members = max([members, *(self.values.get(name, members) for name in copies)])
                yield Use(ast.unparse(node), f"{file}:{node.lineno}", members)

    def _learn(self, node: ast.AST) -> None:
        for target, value in _assignments(node):
            if (members := self._members(value)) is not None:
                _note(
                    self.hold_sets if isinstance(target, ast.Subscript) else self.sets, _name(target), members
                )
            elif isinstance(target, ast.Name):
                _note(self.values, target.id, self._content(value))
        if isinstance(node, ast.For | ast.comprehension):
            last = _name(getattr(node.target, "elts", [node.target])[-1])
            source = getattr(getattr(node.iter, "func", None), "value", node.iter)  # `a` in `a.values()`.
            if _name(source) in self.hold_sets and not isinstance(source, ast.Subscript):
                _note(self.sets, last, self.hold_sets[_name(source)])
            elif isinstance(node.target, ast.Name):
                _note(self.values, last, self._content(node.iter))
        elif isinstance(node, ast.Call) and _name(node) in ("add", "update"):
            name = _name(getattr(node.func, "value", None))
            if name in self.sets:
                _note(self.sets, name, self._content(*node.args))

    def _members(self, node: ast.AST) -> Hashing | None:
        """How the members of an expression hash. None if it is no set."""
        name, parts = _name(node), []
        if isinstance(node, ast.Name | ast.Attribute):
            return None if getattr(_parent(node), "func", None) is node else self.sets.get(name)
        if isinstance(node, ast.Subscript):
            return self.hold_sets.get(name)
        if isinstance(node, ast.Set | ast.SetComp):
            return self._content(node)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            return self._content(*node.args) if name in ("set", "frozenset") else None
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if name in ("get", "pop", "setdefault") and not isinstance(node.func.value, ast.Subscript):
                return self.hold_sets.get(_name(node.func.value))
            parts = [node.func.value, *node.args] if name in (*_MAKE_SETS, "copy") else []
        elif isinstance(node, ast.BinOp) and isinstance(node.op, _SET_OPERATORS):
            parts = [node.left, node.right]
        elif isinstance(node, ast.BoolOp | ast.IfExp):
            parts = node.values if isinstance(node, ast.BoolOp) else [node.body, node.orelse]
        found = [self._content(part) if _name(part) == "keys" else self._members(part) for part in parts]
        return max((members for members in found if members is not None), default=None)

    def _content(self, *nodes: ast.AST, keys: bool = True) -> Hashing:
        """How the things that these expressions give, or hold, hash."""
        worst = Hashing.VALUE
        for node in nodes:
            name, found = _name(node), Hashing.VALUE
            call = name if isinstance(node, ast.Call) else None
            receiver = getattr(getattr(node, "func", None), "value", None)
            if isinstance(node, ast.Name | ast.Attribute):
                found = max(
                    known.get(name, found) for known in (self.sets, self.values, self.keys if keys else {})
                )
            elif (
                isinstance(node, ast.JoinedStr)
                or call in _GIVE_TEXT
                or type(getattr(node, "value", 0)) is str
            ):
                found = Hashing.HASH_SEED
            elif isinstance(node, ast.Subscript):
                found = self._content(node.value, keys=False)
            elif receiver and call in (*_GIVE_VALUES, "keys", "items", "copy", "tolist"):
                found = self._content(receiver, keys=call not in _GIVE_VALUES)
            elif isinstance(node, _COMPREHENSIONS):
                found = self._content(node.elt)
            elif isinstance(node, ast.IfExp):
                found = self._content(node.body, node.orelse)
            elif not isinstance(node, ast.Compare) and call not in _GIVE_NUMBERS:
                found = self._content(*ast.iter_child_nodes(node))
            worst = max(worst, found)
        return worst

    def _ignores_order(self, node: ast.AST) -> bool:
        """Whether what is done with a set gives the same for any order of its members."""
        parent = _parent(node)
        if isinstance(parent, ast.Attribute):
            return parent.attr != "pop"
        if isinstance(parent, ast.Call):
            name, receiver = _name(parent), getattr(parent.func, "value", parent.func)
            stays_a_set = name in _TAKE_SETS or (name == "update" and self._members(receiver) is not None)
            return (
                stays_a_set
                or name in ("get", "setdefault")
                or (name in _IGNORE_ORDER and not parent.keywords)
            )
        if isinstance(parent, ast.comprehension) and parent.iter is node:
            loop = _parent(parent)
            if not isinstance(loop, ast.ListComp | ast.GeneratorExp):
                return isinstance(loop, ast.SetComp)
            counts = _name(_parent(loop)) == "sum" and isinstance(loop.elt, ast.Constant | ast.Compare)
            return counts or (isinstance(_parent(loop), ast.Call) and self._ignores_order(loop))
        if isinstance(parent, ast.AugAssign):
            return self._members(parent.target) is not None
        if isinstance(parent, ast.Assign):
            return not any(isinstance(target, ast.Tuple | ast.List) for target in parent.targets)
        return not isinstance(
            parent, ast.For | ast.Starred | ast.keyword | ast.YieldFrom | ast.FormattedValue
        )
