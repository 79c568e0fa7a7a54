"""Builds arrays, tensors and random generators from their nodes."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.actors.envs.restore.load import Builder, Loader, Missing, Steps
from covey.actors.envs.restore.objects import kinds, values
from covey.actors.envs.restore.objects.kinds import kind_of
from covey.actors.envs.restore.save import Node
from covey.actors.envs.restore.tables import without_filler


def _array(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    dtype, shape = values.make_dtype(node["dtype"]), tuple(node["shape"])

    def fits(old: Any) -> bool:
        return _has_form(old, node) and kinds.memory_owner(old) is old

    made = loader.reuse(node, fresh, fits)
    if made is None:
        cls: Any = loader.kind_for(node, fresh).cls
        try:
            made = np.ndarray.__new__(cls, shape, dtype, strides=None if dtype.hasobject else node["strides"])
        except ValueError:  # It lay in another object's memory, with gaps.
            made = np.ndarray.__new__(cls, shape, dtype)
        if dtype.hasobject and not _has_form(made, node):
            made = np.ndarray.__new__(cls, shape, dtype, order="F")
    loader.made[number] = made
    if "items" in node:
        content = np.empty(made.size, dtype)
        olds = without_filler(fresh)[0] if type(fresh) is np.ndarray and fresh.dtype.hasobject else []
        items = yield from loader.items(node, "items", olds)
        if "filler" in node:
            content[len(items) :] = node["filler"]
        content[: len(items)] = np.fromiter(items, dtype, len(items))
    else:
        content = np.frombuffer(loader.bytes_of(node), dtype) if made.nbytes else np.empty(shape, dtype)
    if made.base is None:
        made.flags.writeable = True
    if made.flags.writeable:
        np.asarray(made)[...] = content.reshape(shape)
        if not node["writeable"]:
            loader.deferred.append(lambda: made.setflags(write=False))
    return made


def _view(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    old_owner = kinds.memory_owner(fresh) if kind_of(fresh).family == "array" else None
    (owner,) = yield from loader.each([node["of"]], [old_owner])
    dtype, offset = values.make_dtype(node["dtype"]), node["offset"]

    def fits(old: Any) -> bool:
        is_placed = kinds.memory_owner(old) is owner and kinds.offset_in(owner, old) == offset
        return is_placed and _has_form(old, node)

    if (made := loader.reuse(node, fresh, fits)) is not None:
        return made
    if kind_of(owner).family == "buffer":
        owner = np.frombuffer(owner, np.uint8)
    is_aligned = all(step % dtype.itemsize == 0 for step in (offset, *node["strides"]))
    if (dtype.hasobject or owner.dtype.hasobject) and not (dtype == owner.dtype == object and is_aligned):
        raise Missing("it holds a view of records or strings that cannot be made again")
    cls: Any = loader.kind_for(node, fresh).cls
    memory = owner if owner.flags.forc else np.asarray(owner).ravel("K")
    made = np.ndarray.__new__(cls, node["shape"], dtype, memory, offset, node["strides"])
    if not node["writeable"]:
        made.setflags(write=False)
    return made


def _tensor(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    torch, (shape, strides, offset) = _torch(), node["geometry"]
    dtype, is_tensor = vars(torch).get(node["dtype"]), kind_of(fresh).family == "tensor"
    if "of" in node:
        (base,) = yield from loader.each([node["of"]], [fresh._base if is_tensor else None])
        return base.as_strided(shape, strides, offset)
    data = torch.from_numpy(np.frombuffer(loader.bytes_of(node), np.uint8).copy())

    def fits(old: Any) -> bool:
        geometry = [list(old.shape), list(old.stride()), old.storage_offset()]
        form = old.dtype, geometry, old.untyped_storage().nbytes()
        return old._base is None and form == (dtype, node["geometry"], len(data))

    made = loader.reuse(node, fresh, fits)
    if made is None:
        memory = data.to(node["device"], copy=True).untyped_storage()
        made = torch.empty(0, dtype=dtype, device=node["device"]).set_(memory, offset, shape, strides)
        made = torch.nn.Parameter(made, False) if node["type"].endswith(".Parameter") else made
    else:
        kinds.tensor_bytes(made).copy_(data)
    loader.made[number] = made
    if made.is_leaf:
        (made.grad,) = yield from loader.each([node["grad"]])
        made.requires_grad_(node["requires_grad"])
    return made


def _generator(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    old = fresh.bit_generator if kind_of(fresh).family == "generator" else None
    (bits,) = yield from loader.each([node["bits"]], [old])
    return loader.reuse(node, fresh, lambda own: own.bit_generator is bits) or np.random.Generator(bits)


def _bit_generator(loader: Loader, node: Node, number: int, fresh: Any) -> Steps:
    old = fresh.seed_seq if kind_of(fresh).family == "bit_generator" else None
    (seed,) = yield from loader.each([node["seed"]], [old])
    made = loader.reuse(node, fresh, lambda own: own.seed_seq is seed) or _new_bits(node["state"], seed or 0)
    made.state = node["state"]
    return made


def _seed_sequence(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    made = np.random.SeedSequence(**node["state"])

    def fits(own: Any) -> bool:
        return bool((own.pool == made.pool).all()) and own.n_children_spawned == made.n_children_spawned

    return loader.reuse(node, fresh, fits) or made


def _legacy_generator(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    made = loader.reuse(node, fresh) or np.random.RandomState(_new_bits(node["state"], 0))
    np.random.RandomState.set_state(made, node["state"])
    return made


def _python_generator(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    made, base = loader.container(node, number, fresh, 0)
    base.setstate(made, tuple(node["state"]))
    return made


def _torch_generator(loader: Loader, node: Node, number: int, fresh: Any) -> Any:
    made = loader.reuse(node, fresh) or _torch().Generator(node["device"])
    return made.set_state(_torch().from_numpy(np.frombuffer(loader.bytes_of(node), np.uint8).copy()))


def _has_form(old: Any, node: Node) -> bool:
    form = values.make_dtype(node["dtype"]), tuple(node["shape"]), tuple(node["strides"])
    return bool((old.dtype, old.shape, old.strides) == form)


def _new_bits(state: Mapping[str, Any], seed: Any) -> Any:
    return {cls.__name__: cls for cls in kinds.BIT_GENERATORS}[state["bit_generator"]](seed)


def _torch() -> Any:
    if "torch" not in sys.modules:
        raise Missing("it holds a tensor, and a new env has not imported torch")
    return sys.modules["torch"]


BUILDERS: dict[str, Builder] = {
    "array": _array,
    "view": _view,
    "tensor": _tensor,
    "generator": _generator,
    "bit_generator": _bit_generator,
    "seed_sequence": _seed_sequence,
    "legacy_generator": _legacy_generator,
    "python_generator": _python_generator,
    "torch_generator": _torch_generator,
}
