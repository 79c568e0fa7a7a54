"""The codecs of Python's own values, containers and functions."""

import array
import collections
import enum
import types
from typing import Any

import numpy as np

from covey.actors.envs.restore.codecs.codec import Building, Codec, Missing, Parts
from covey.actors.envs.restore.objects import native, sets, values
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.scope import Scope


class Values(Codec, family="value"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        data = np.asarray(value) if kind.base in (np.generic, values.JaxArray) else None
        return Parts({"type": kind.base.__name__}, arguments=values.CODECS[kind.base][0](value), data=data)

    def make(self, job: Building) -> Any:
        return values.MAKERS[job.node["type"]](*job.arguments, *([job.data] if "data" in job.node else []))


class Texts(Codec, family="text"):
    """Also subclasses of numbers."""

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        if kind.base in (int, float):
            return Parts(arguments=[kind.base.__pos__(value)])
        data = str.encode(value, errors="surrogatepass") if kind.base is str else value
        return Parts(data=np.frombuffer(data, np.uint8))

    def make(self, job: Building) -> Any:
        content = job.data.decode(errors="surrogatepass") if job.kind.base is str else job.data
        return job.new(*job.arguments or [content])


class Enums(Codec, family="enum"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        is_member = type(value)._member_map_.get(value._name_) is value
        return Parts({"name": value._name_}, arguments=[] if is_member else [value._value_])

    def make(self, job: Building) -> Any:
        cls: Any = job.kind.cls
        if job.arguments and not issubclass(cls, enum.Flag):
            raise Missing(f"{job.node['type']} has no member {job.arguments[0]!r}")
        return cls(*job.arguments) if job.arguments else cls._member_map_[job.node["name"]]


class Code(Codec, family="code"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts({"name": scope.name_of(value)})

    def make(self, job: Building) -> Any:
        name, model = job.node["name"], job.model
        is_same = kind_of(model).family in ("code", "function") and job.scope.name_of(model) == name
        found = model if is_same or job.node.get("as_fresh") else job.scope.known.get(name)
        if found is None:
            raise Missing(f"a new env knows no {name}")
        return found


class Functions(Codec, family="function"):
    fixed = ("name",)

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        if scope.is_library_function(value):
            return Parts({"kind": "code", "name": scope.name_of(value)})
        items = [value.__defaults__, value.__kwdefaults__, vars(value) or None]
        return Parts({"name": scope.name_of(value)}, items=items, arguments=value.__closure__ or ())

    def make(self, job: Building) -> Any:
        name, model = job.node["name"], job.model
        is_same = type(model) is types.FunctionType and job.scope.name_of(model) == name
        body = (model.__code__, model.__globals__) if is_same else job.scope.bodies.get(name)
        if body is None:
            raise Missing(f"a new env knows no function {name}")
        return types.FunctionType(body[0], body[1], closure=tuple(job.arguments))

    def fill(self, made: Any, job: Building) -> None:
        made.__defaults__, made.__kwdefaults__, own = job.items
        made.__dict__ = {} if own is None else own


class Cells(Codec, family="cell"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        try:
            return Parts(items=[value.cell_contents])
        except ValueError:  # The variable has no value yet.
            return Parts()

    def fill(self, made: Any, job: Building) -> None:
        if job.items:
            (made.cell_contents,) = job.items


class Methods(Codec, family="method"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts(arguments=[value.__func__, value.__self__])


class Partials(Codec, family="partial"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts(items=[value.func, value.args, value.keywords])

    def make(self, job: Building) -> Any:
        return job.new(int)

    def fill(self, made: Any, job: Building) -> None:
        kind_of(made).base.__setstate__(made, (*job.items, vars(made)))


class Tuples(Codec, family="tuple"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts(arguments=list(tuple.__iter__(value)))

    def make(self, job: Building) -> Any:
        return job.new(job.arguments)


class Lists(Codec, family="list"):
    """Also deques."""

    fixed = ("maxlen",)

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        fields = {} if kind.base is list else {"maxlen": kind.base.maxlen.__get__(value)}
        return Parts(fields, items=list(kind.base.__iter__(value)))

    def make(self, job: Building) -> Any:
        made = job.new()
        if job.node.get("maxlen") is not None:
            collections.deque.__init__(made, (), job.node["maxlen"])
        return made

    def fill(self, made: Any, job: Building) -> None:
        kind_of(made).base.clear(made)
        kind_of(made).base.extend(made, job.items)


class Dicts(Codec, family="dict"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        base = kind.base
        factory = [base.default_factory.__get__(value)] if hasattr(base, "default_factory") else []
        return Parts(keys=list(base.keys(value)), items=list(base.values(value)), arguments=factory)

    def fits(self, old: Any, job: Building) -> bool:
        return True

    def fill(self, made: Any, job: Building) -> None:
        base = kind_of(made).base
        if job.arguments:
            base.default_factory.__set__(made, *job.arguments)

        def refill() -> None:
            base.clear(made)
            for key, item in zip(job.keys, job.items, strict=True):
                base.__setitem__(made, key, item)

        job.later.append(refill)


class Sets(Codec, family="set"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        fields, members = {"table": sets.table_of(value)}, list(kind.base.__iter__(value))
        return Parts(fields, items=members) if kind.base is set else Parts(fields, arguments=members)

    def make(self, job: Building) -> Any:
        return job.new() if job.kind.base is set else job.new(sets.frozen(job.arguments, _table(job)))

    def fill(self, made: Any, job: Building) -> None:
        if kind_of(made).base is set:
            job.later.append(lambda: sets.refill(made, job.items, _table(job)))


class Buffers(Codec, family="buffer"):
    fixed = ("typecode",)

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        typecode = None if kind.base is bytearray else value.typecode
        return Parts({"typecode": typecode}, data=np.frombuffer(value, np.uint8))

    def make(self, job: Building) -> Any:
        return job.new(*job.node["typecode"] or ())

    def fits(self, old: Any, job: Building) -> bool:
        try:
            if is_alike := super().fits(old, job):
                self.fill(old, job)
        except BufferError:  # An array shows its memory, so it cannot change its size.
            return False
        return is_alike

    def fill(self, made: Any, job: Building) -> None:
        code = job.node["typecode"]
        kind_of(made).base.__setitem__(made, slice(None), array.array(code, job.data) if code else job.data)


class Iterators(Codec, family="iterator"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        _, ((_, arguments, *state), *_) = native.read(value)
        return Parts({"name": values.ITERATORS[kind.cls].__name__}, arguments=[arguments, tuple(state)])

    def make(self, job: Building) -> Any:
        """None where that would run the env's `__iter__`."""
        name, (arguments, state) = job.node["name"], job.arguments
        plain = (list, tuple, range, str, int, float, *values.ITERATORS)
        if name != "repeat" and arguments and type(arguments[0]) not in plain:
            return None
        made = {make.__name__: make for make in values.ITERATORS.values()}[name](*arguments)
        if type(made) not in values.ITERATORS:
            raise TypeError(f"a {type(made).__name__} is no plain iterator")
        if state:
            made.__setstate__(*state)
        return made


def _table(job: Building) -> sets.Table | None:
    return sets.Table(*job.node["table"]) if job.node["table"] else None
