"""The codecs of arrays, tensors and random generators."""

import sys
from typing import Any

import numpy as np

from covey.actors.envs.restore.codecs.codec import Building, Codec, Missing, Parts
from covey.actors.envs.restore.objects import kinds, values
from covey.actors.envs.restore.objects.kinds import Kind, kind_of
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.tables import without_filler
from covey.common.state import as_json


class Arrays(Codec, family="array"):
    """A view's argument is the owner of its memory."""

    fixed = ("dtype", "shape", "strides", "offset")

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        array = np.asarray(value)
        fields = {
            "dtype": values.describe_dtype(array.dtype),
            "shape": array.shape,
            "strides": array.strides,
            "writeable": array.flags.writeable,
        }
        if array.base is not None and (owner := kinds.memory_owner(value)) is not value:
            return Parts(fields | {"offset": kinds.offset_in(owner, value)}, arguments=[owner])
        if array.dtype.kind == "O":
            used, filler = without_filler(array)
            return Parts(fields | {"filler": filler}, items=used)
        if array.dtype.hasobject:
            return Parts(fields, items=array.ravel().tolist())
        return Parts(fields, data=array)

    def make(self, job: Building) -> Any:
        dtype, shape, strides = values.make_dtype(job.node["dtype"]), job.node["shape"], job.node["strides"]
        if job.arguments:
            return self._view(job, dtype, *job.arguments)
        if dtype.hasobject:
            made = job.new(shape, dtype)
            return made if list(made.strides) == strides else job.new(shape, dtype, order="F")
        try:
            return job.new(shape, dtype, strides=strides)
        except ValueError:  # It lay in another object's memory, with gaps.
            return job.new(shape, dtype)

    def _view(self, job: Building, dtype: np.dtype[Any], owner: Any) -> Any:
        offset, strides = job.node["offset"], job.node["strides"]
        if kind_of(owner).family == "buffer":
            owner = np.frombuffer(owner, np.uint8)
        is_aligned = all(step % dtype.itemsize == 0 for step in (offset, *strides))
        if (dtype.hasobject or owner.dtype.hasobject) and not (dtype == owner.dtype == object and is_aligned):
            raise Missing("it holds a view of records or strings that cannot be made again")
        memory = owner if owner.flags.forc else np.asarray(owner).ravel("K")
        return job.new(job.node["shape"], dtype, memory, offset, strides)

    def fill(self, made: Any, job: Building) -> None:
        if not job.node["writeable"]:
            job.later.append(lambda: made.setflags(write=False))
        if made.base is None:
            made.flags.writeable = True
        array = np.asarray(made)
        if job.arguments or not array.flags.writeable or not array.nbytes:
            return
        if array.dtype.hasobject:
            content = np.empty(array.size, array.dtype)
            content[: len(job.items)] = np.fromiter(job.items, array.dtype, len(job.items))
            if job.node.get("filler"):
                (content[len(job.items) :],) = job.node["filler"]
        else:
            content = np.frombuffer(job.data, array.dtype)
        array[...] = content.reshape(array.shape)


class Tensors(Codec, family="tensor"):
    """A view's argument is its base."""

    fixed = ("dtype", "geometry")

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        fields = {
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "geometry": [list(value.shape), list(value.stride()), value.storage_offset()],
            "requires_grad": value.requires_grad,
        }
        grad = [value.grad if value.is_leaf else None]
        if value._base is not None:
            return Parts(fields, items=grad, arguments=[value._base])
        return Parts(fields, items=grad, data=_storage(value).cpu().numpy())

    def make(self, job: Building) -> Any:
        torch, device, (shape, strides, offset) = _torch(), job.node["device"], job.node["geometry"]
        if job.arguments:
            return job.arguments[0].as_strided(shape, strides, offset)
        memory = _as_tensor(job.data).to(device, copy=True).untyped_storage()
        made = torch.empty(0, dtype=vars(torch).get(job.node["dtype"]), device=device)
        made.set_(memory, offset, shape, strides)
        return torch.nn.Parameter(made, False) if job.node["type"].endswith(".Parameter") else made

    def fits(self, old: Any, job: Building) -> bool:
        return not job.arguments and len(_storage(old)) == len(job.data) and super().fits(old, job)

    def fill(self, made: Any, job: Building) -> None:
        if not job.arguments:
            _storage(made).copy_(_as_tensor(job.data))
            if made.is_leaf:
                (made.grad,) = job.items
                made.requires_grad_(job.node["requires_grad"])


class Generators(Codec, family="generator"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts(arguments=[value.bit_generator])

    def make(self, job: Building) -> Any:
        return np.random.Generator(*job.arguments)


class BitGenerators(Codec, family="bit_generator"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts({"state": as_json(value.state)}, arguments=[value.seed_seq])

    def make(self, job: Building) -> Any:
        return _bits_of(job)(job.arguments[0] or 0)

    def fill(self, made: Any, job: Building) -> None:
        made.state = job.node["state"]


class SeedSequences(Codec, family="seed_sequence"):
    fixed = ("state",)

    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts({"state": as_json(value.state)})

    def make(self, job: Building) -> Any:
        return np.random.SeedSequence(**job.node["state"])


class LegacyGenerators(Codec, family="legacy_generator"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts({"state": as_json(kind.base.get_state(value, legacy=False))})

    def make(self, job: Building) -> Any:
        return np.random.RandomState(_bits_of(job)(0))

    def fill(self, made: Any, job: Building) -> None:
        np.random.RandomState.set_state(made, job.node["state"])


class PythonGenerators(Codec, family="python_generator"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts({"state": kind.base.getstate(value)})

    def fill(self, made: Any, job: Building) -> None:
        kind_of(made).base.setstate(made, tuple(job.node["state"]))


class TorchGenerators(Codec, family="torch_generator"):
    def take_apart(self, value: Any, kind: Kind, scope: Scope) -> Parts:
        return Parts({"device": str(value.device)}, data=value.get_state().numpy())

    def make(self, job: Building) -> Any:
        return _torch().Generator(job.node["device"])

    def fill(self, made: Any, job: Building) -> None:
        made.set_state(_as_tensor(job.data))


def _bits_of(job: Building) -> Any:
    return {cls.__name__: cls for cls in kinds.BIT_GENERATORS}[job.node["state"]["bit_generator"]]


def _torch() -> Any:
    if "torch" not in sys.modules:
        raise Missing("it holds a tensor, and a new env has not imported torch")
    return sys.modules["torch"]


def _as_tensor(data: bytes) -> Any:
    return _torch().from_numpy(np.frombuffer(data, np.uint8).copy())


def _storage(tensor: Any) -> Any:
    """All the memory under it, as a uint8 tensor that shares that."""
    return _torch().empty(0, dtype=_torch().uint8, device=tensor.device).set_(tensor.untyped_storage())
