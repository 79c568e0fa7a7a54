"""What a fingerprint reads of each family of values: a token, and the values inside."""

import itertools
import logging
import marshal
import mmap
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.envs.restore import tables
from covey.actors.envs.restore.objects import kinds, native, sets, values
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.native import Visibility
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.objects.sets import Hashing
from covey.actors.envs.restore.objects.values import SCALARS

LARGE_BYTES, LARGE_VALUES, LARGE_LENGTH = 16_384, 2_048, 256
"""From these sizes on, a constant is worth leaving out of checkpoints."""
ORDER, TEXT_ORDER = " (order)", " (order of strings)"
"""Suffixes of the digests that cover the hash tables of an attribute's sets."""
_SAMPLE_BYTES = 2**20


class Walk(Protocol):
    """The part of `Fingerprint` that readers report to."""

    code: dict[int, Any]
    addresses: dict[int, tuple[str, int]]

    def note(self, visibility: Visibility, what: str) -> None: ...

    def note_large(self, value: Any) -> None: ...

    def note_set(self, hashing: Hashing) -> None: ...

    def as_table(self, items: list[Any]) -> tuple[int, int] | None: ...


class Readers:
    def __init__(self, walk: Walk, scope: Scope) -> None:
        self.orders: dict[str, list[Any]] = {}
        """By suffix, the hash tables of the sets that were read. The walk empties it."""
        self._walk, self._scope = walk, scope
        self._hashed: dict[Any, tuple[Any, Any]] = {}

    def read(self, value: Any, kind: Kind) -> Any:
        return _READERS[kind.family](self, value, kind)

    def _object(self, value: Any, kind: Kind) -> Any:
        return None, ()

    def _handle(self, value: Any, kind: Kind) -> Any:
        self._walk.note(Visibility.FULL, kind.cls.__name__)
        attached = [*value.handlers, *value.filters] if isinstance(value, logging.Logger) else []
        return None, [item for item in attached if self._scope.follows(type(item).__module__)]

    def _value(self, value: Any, kind: Kind) -> Any:
        if kind.base is np.generic:
            return (values.describe_dtype(value.dtype), _content(np.asarray(value))), ()
        parts = values.take_apart(kind.base, value)
        if kind.base is values.JaxArray:
            if value.nbytes >= LARGE_BYTES:
                self._walk.note_large(value)
            return digest_of(parts.pop()), parts
        return None, parts

    def _text(self, value: Any, kind: Kind) -> Any:
        if kind.base in (int, float):
            return kind.base.__pos__(value), ()
        if id(value) not in self._hashed:
            data = str.encode(value, errors="surrogatepass") if kind.base is str else value
            self._hashed[id(value)] = digest_of(data), value
            if len(data) >= LARGE_BYTES:
                self._walk.note_large(value)
        return self._hashed[id(value)][0], ()

    def _enum(self, value: Any, kind: Kind) -> Any:
        self._walk.code[id(kind.cls)] = kind.cls
        return (value._name_, value._value_ if type(value._value_) is int else None), ()

    def _code(self, value: Any, kind: Kind) -> Any:
        self._walk.code[id(value)] = value
        return self._scope.name_of(value), ()

    def _function(self, value: Any, kind: Kind) -> Any:
        self._walk.code[id(value)] = value
        if self._scope.is_library_function(value):
            return self._scope.name_of(value), ()
        inside = [value.__defaults__, value.__kwdefaults__, vars(value) or None, *(value.__closure__ or ())]
        return self._scope.name_of(value), inside

    def _method(self, value: Any, kind: Kind) -> Any:
        return None, (value.__func__, value.__self__)

    def _partial(self, value: Any, kind: Kind) -> Any:
        return None, (value.func, value.args, value.keywords)

    def _cell(self, value: Any, kind: Kind) -> Any:
        return None, kinds.contents_of(value)

    def _list(self, value: Any, kind: Kind) -> Any:
        limit = getattr(kind.base, "maxlen", None)
        return self._items(value, list(kind.base.__iter__(value)), limit and limit.__get__(value))

    _tuple = _list

    def _dict(self, value: Any, kind: Kind) -> Any:
        factory = getattr(kind.base, "default_factory", None)
        inside = [*kind.base.keys(value), *kind.base.values(value)]
        token, inside = self._items(value, inside, None)
        return token, [*inside, factory.__get__(value)] if factory else inside

    def _set(self, value: Any, kind: Kind) -> Any:
        members = list(kind.base.__iter__(value))
        hashing = sets.hashing_of(members)
        keys = [self._sort_key(member) for member in members]
        order = sorted(range(len(members)), key=keys.__getitem__)
        if len(members) > 1:
            self._walk.note_set(hashing)
        if hashing is not Hashing.ADDRESS:
            table = sets.table_of(value)
            aspect = ORDER if hashing is Hashing.VALUE else TEXT_ORDER
            self.orders.setdefault(aspect, []).append((order, table and tuple(table)))
        return self._items(value, [members[index] for index in order], None)

    def _sort_key(self, value: Any, depth: int = 4) -> str:
        """Orders a set's members by what they hold, since their hashes differ between processes."""
        if type(value) in SCALARS:
            return hex(value) if type(value) is int else repr(value)
        kind = kind_of(value)
        if kind.family in ("value", "text", "enum", "code"):
            token, inside = _READERS[kind.family](self, value, kind)
            return repr((token, [self._sort_key(part, depth) for part in inside]))
        if not depth or id(value) in self._walk.addresses:
            return repr(self._walk.addresses.get(id(value)))
        if kind.family in ("tuple", "set"):
            keys = [self._sort_key(part, depth - 1) for part in kind.base.__iter__(value)]
            return f"({','.join(keys if kind.family == 'tuple' else sorted(keys))})"
        return self._scope.local(kind.label) + repr(
            [self._sort_key(part, depth // 3) for part in kind.attributes(value).values()]
        )

    def _items(self, container: Any, items: list[Any], token: Any) -> Any:
        table = self._walk.as_table(items) if len(items) >= 16 else None
        if len(items) >= LARGE_LENGTH if table is None else table[0] >= LARGE_VALUES:
            self._walk.note_large(container)
        return (token, table), items if table is None else []

    def _buffer(self, value: Any, kind: Kind) -> Any:
        with memoryview(value) as view:
            if view.nbytes >= LARGE_BYTES:
                self._walk.note_large(value)
            return (view.format, digest_of(view)), ()

    def _array(self, value: Any, kind: Kind) -> Any:
        array = value if kind.cls is np.ndarray else np.asarray(value)
        dtype = array.dtype
        strides = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1]
        form = dtype.str if dtype.kind in "biuf" else repr(dtype), array.shape, array.size and strides
        owner = value if array.base is None else kinds.memory_owner(value)
        if owner is not value:
            return (form, kinds.offset_in(owner, value)), (owner,)
        if array.nbytes >= LARGE_BYTES:
            self._walk.note_large(value)
        if dtype.kind == "O":
            used, filler = tables.without_filler(array)
            return self._items(value, used, (form, filler) if filler else form)
        if dtype.hasobject:
            columns = [array[name] for name in dtype.names] if dtype.names else [array]
            return self._items(value, [*_chain(column.ravel().tolist() for column in columns)], form)
        if type(value.base) is mmap.mmap and not array.flags.writeable:
            flat = array.ravel("K")  # A file that may be larger than memory, and that the env cannot change.
            ends = _SAMPLE_BYTES // array.itemsize
            return (form, _content(flat[:ends]), _content(flat[-ends:])), ()
        if is_borrowed := kinds.is_borrowed(value):
            self._walk.note(Visibility.FULL, "view of another object's memory")
        return (form, is_borrowed, _content(array)), ()

    def _tensor(self, value: Any, kind: Kind) -> Any:
        memory = value.device, value.untyped_storage().data_ptr()
        form = (
            str(value.dtype),
            tuple(value.shape),
            value.stride(),
            value.storage_offset(),
            value.requires_grad,
        )
        inside = [value._base, value.grad if value.is_leaf else None]
        if value._base is not None or not value.numel():
            return form, inside
        if memory in self._hashed:
            return form, [*inside, self._hashed[memory][1]]
        data = kinds.tensor_bytes(value).cpu().numpy()
        if data.nbytes >= LARGE_BYTES:
            self._walk.note_large(value)
        self._hashed[memory] = None, value
        return (form, digest_of(data)), inside

    def _generator(self, value: Any, kind: Kind) -> Any:
        return None, (value.bit_generator,)

    def _bit_generator(self, value: Any, kind: Kind) -> Any:
        return digest_of(marshal.dumps(value.state, 2)), (value.seed_seq,)

    def _seed_sequence(self, value: Any, kind: Kind) -> Any:
        return (repr(value.spawn_key), value.n_children_spawned, digest_of(value.pool)), ()

    def _legacy_generator(self, value: Any, kind: Kind) -> Any:
        return digest_of(marshal.dumps(kind.base.get_state(value, legacy=False), 2)), ()

    def _python_generator(self, value: Any, kind: Kind) -> Any:
        return digest_of(marshal.dumps(kind.base.getstate(value), 2)), ()

    def _torch_generator(self, value: Any, kind: Kind) -> Any:
        return digest_of(value.get_state().numpy()), ()

    def _iterator(self, value: Any, kind: Kind) -> Any:
        visibility, inside = native.read(value)
        if visibility:
            self._walk.note(visibility, kind.cls.__name__)
        return None, inside

    def _native(self, value: Any, kind: Kind) -> Any:
        visibility, inside = native.read(value)
        self._walk.note(visibility, kind.cls.__name__)
        return None, inside


_READERS: dict[str, Callable[[Readers, Any, Kind], Any]] = {
    family: getattr(Readers, f"_{family}") for family in kinds.FAMILIES
}
_chain = itertools.chain.from_iterable


def _content(array: Any) -> Any:
    """A digest of an array's values, without the padding that records and long doubles have."""
    dtype = array.dtype
    if dtype.names:
        return [_content(array[name]) for name in dtype.names]
    if dtype.char == "G":
        return _content(array.real), _content(array.imag)
    if dtype.kind not in "biufc" and not array.nbytes:
        return None
    data = array.ravel("K").view(np.uint8)
    if dtype.char == "g" and np.finfo(dtype).nmant == 63:
        data = data.reshape(-1, dtype.itemsize)[:, :10].ravel()
    return digest_of(data)
