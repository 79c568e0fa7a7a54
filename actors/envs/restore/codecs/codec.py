"""What a codec gives and gets."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.actors.envs.restore.objects.kinds import Kind, kind_of, kind_of_class
from covey.actors.envs.restore.objects.scope import Scope

Node = dict[str, Any]
"""A saved value: its `kind` and `type`, its codec's fields, and what stands for its other `Parts`."""


class Missing(Exception):
    """The new env lacks something that cannot be made."""


@dataclass(slots=True)
class Parts:
    """All of a value but its attributes."""

    fields: Node = field(default_factory=dict)
    """Those that JSON can hold."""
    keys: Sequence[Any] = ()
    items: Sequence[Any] = ()
    """What it is filled with, once it exists. They may lead back to it."""
    arguments: Sequence[Any] = ()
    """What it is made from."""
    data: Any = None
    """An array of its bytes or numbers."""


@dataclass(slots=True)
class Building:
    """A node, with those of its parts that have been loaded."""

    node: Node
    model: Any
    """What the new env has in its place."""
    scope: Scope
    later: list[Callable[[], None]]
    """Run last. Keys can be hashed only once their own attributes are back."""
    data: bytes
    arguments: Sequence[Any] = ()
    keys: Sequence[Any] = ()
    items: Sequence[Any] = ()

    @property
    def kind(self) -> Kind:
        label = self.node["type"]
        cls: Any = type(self.model) if self.scope.is_a(self.model, label) else self.scope.known.get(label)
        if not issubclass(type(cls), type):
            raise Missing(f"a new env knows no class {label}")
        if kind_of_class(cls).family != self.node["kind"]:
            raise Missing(f"a {label} is no {self.node['kind']}")
        return kind_of_class(cls)

    def new(self, *arguments: Any, **keywords: Any) -> Any:
        """An instance of the node's class, made without any of that class's own code."""
        kind = self.kind
        return kind.base.__new__(kind.cls, *arguments, **keywords)


class Codec:
    """As it is, that of an object that has nothing but attributes."""

    fixed: tuple[str, ...] = ()
    """The fields that `fill` cannot change."""

    def __init_subclass__(cls, family: str) -> None:
        CODECS[family] = cls()

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts()

    def make(self, job: Building) -> Any:
        return job.new(*job.arguments)

    def fits(self, old: Any, job: Building) -> bool:
        """Whether filling the new env's own object gives the saved one."""
        parts = self.take_apart(old, kind_of(old), job.scope)
        if [*map(id, parts.arguments)] != [*map(id, job.arguments)]:
            return False
        own, saved = ([*map(fields.get, self.fixed)] for fields in (parts.fields, job.node))
        return own == saved or json.dumps(own) == json.dumps(saved)  # JSON has made lists of tuples.

    def fill(self, made: Any, job: Building) -> None:
        pass


CODECS = {"object": Codec()}
"""By family. What has none is opaque."""
