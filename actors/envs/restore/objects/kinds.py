"""What kind of thing an object is, and its attributes, found without running any of the env's code."""

import array
import collections
import enum
import functools
import io
import random
import sys
import sysconfig
import threading
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from covey.actors.envs.restore.objects import values
from covey.common.references import module_of

BIT_GENERATORS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)

_FAMILIES: dict[type, str] = {
    object: "object",
    types.SimpleNamespace: "object",
    list: "list",
    collections.deque: "list",
    tuple: "tuple",
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), "dict"),
    set: "set",
    frozenset: "set",
    **dict.fromkeys((int, float, str, bytes), "text"),
    bytearray: "buffer",
    array.array: "buffer",
    np.ndarray: "array",
    np.random.Generator: "generator",
    np.random.RandomState: "legacy_generator",
    random.Random.__mro__[1]: "python_generator",
    **dict.fromkeys(BIT_GENERATORS, "bit_generator"),
    np.random.SeedSequence: "seed_sequence",
    types.FunctionType: "function",
    types.MethodType: "method",
    functools.partial: "partial",
    types.CellType: "cell",
    **dict.fromkeys(values.ITERATORS, "iterator"),
}
"""By the built-in class that a class rests on."""
_WITHOUT_ATTRIBUTES = {"value", "enum", "code", "handle", "function", "method", "native"}

_CODE = (
    *(type, types.ModuleType, types.CodeType, types.GenericAlias, types.UnionType, np.ufunc, type(np.sum)),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, type(np.random.Generator.random)),
)
_HANDLES = {
    *(
        "_thread.lock",
        "_thread.RLock",
        "threading.Condition",
        "_abc._abc_data",
        "tempfile.TemporaryDirectory",
    ),
    *("logging.Logger", "logging.RootLogger", "logging.StreamHandler", "logging.FileHandler"),
    *("torch.utils.tensorboard.writer.SummaryWriter", "wandb.sdk.wandb_run.Run", "rich.console.Console"),
    *("tkinter.Tk", "pygame.time.Clock", "pygame.font.Font"),
    "gymnasium.envs.mujoco.mujoco_rendering.MujocoRenderer",
}
"""The only types that a fingerprint leaves out: locks, logs and windows. Their subclasses count."""
_NATIVE = (
    *("subprocess.", "multiprocessing.", "concurrent.", "asyncio.", "ctypes.", "ray.", "grpc.", "zmq."),
    *("Box2D.", "pandas.", "polars.dataframe.frame.", "polars.series.series.", "jax.", "jaxlib."),
)
"""Python classes whose attributes are not all their state, and must not be overwritten."""
_GAMES = ("pettingzoo.utils.env.AECEnv", "pettingzoo.utils.env.ParallelEnv")


@dataclass(frozen=True, slots=True)
class Kind:
    cls: type
    label: str
    family: str
    base: Any
    """The built-in or compiled class that holds whatever the attributes do not show."""
    is_env: bool
    slots: dict[str, Any]
    get_dict: Callable[[Any], dict[str, Any]] | None
    has_attributes: bool
    """Whether they are saved and hashed as such."""
    cached: frozenset[str]
    """The attributes that a `functools.cached_property` fills when they are first read."""

    def attributes(self, value: Any) -> dict[str, Any]:
        found = dict(self.get_dict(value)) if self.get_dict else {}
        for name, slot in self.slots.items():
            try:
                found[name] = slot.__get__(value)
            except AttributeError:  # The slot is empty.
                continue
        return found

    def assign(self, value: Any, attributes: dict[str, Any]) -> None:
        for name, item in attributes.items():
            if name in self.slots:
                self.slots[name].__set__(value, item)
            elif self.get_dict:
                dict.__setitem__(self.get_dict(value), name, item)

    def clear(self, value: Any) -> None:
        for name in self.attributes(value):
            if name in self.slots:
                self.slots[name].__delete__(value)
            elif self.get_dict:
                del self.get_dict(value)[name]


_kinds: dict[int, Kind] = {}


def kind_of(value: Any) -> Kind:
    kind = _kinds.get(id(type(value)))
    return kind or kind_of_class(type(value))


def kind_of_class(cls: type) -> Kind:
    if id(cls) not in _kinds:
        if len(_kinds) > 10_000:  # An env may make classes as it goes.
            _kinds.clear()
        _kinds[id(cls)] = _classify(cls)
    return _kinds[id(cls)]


def _classify(cls: type) -> Kind:
    names = [f"{module_of(base)}.{base.__qualname__}" for base in cls.__mro__]
    in_python = [base for base in cls.__mro__ if _is_in_python(base)]
    base = next(base for base in cls.__mro__ if not _is_in_python(base))
    is_env = issubclass(cls, gym.Env | VectorEnv) or any(name in _GAMES for name in names)
    slots = {
        name: slot
        for owner in in_python
        for name, slot in vars(owner).items()
        if type(slot) is types.MemberDescriptorType
    }
    getters = [vars(owner).get("__dict__") for owner in cls.__mro__]
    descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
    get_dict = next((getter.__get__ for getter in getters if isinstance(getter, descriptors)), None)
    family = _family(cls, base, names, is_env)
    if family == "value":
        base = values.codec_of(cls) or base
    members = [member for owner in in_python for member in vars(owner).items()]
    cached = frozenset(name for name, member in members if type(member) is functools.cached_property)
    has_attributes = bool(get_dict or slots) and family not in _WITHOUT_ATTRIBUTES
    return Kind(cls, name_of(cls), family, base, is_env, slots, get_dict, has_attributes, cached)


def _family(cls: type, base: type, names: list[str], is_env: bool) -> str:
    if values.codec_of(cls):
        return "value"
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, _CODE) or names[0].startswith("typing."):
        return "code"
    if cls is EnvSpec or names[0] in _HANDLES:
        return "handle"
    if "torch.Tensor" in names:
        return "tensor"
    if "torch._C.Generator" in names:
        return "torch_generator"
    if is_env and base is object:
        return "object"
    frees_something = any(
        "__del__" in vars(owner) and is_installed(module_of(owner)) for owner in cls.__mro__
    )
    if frees_something or issubclass(cls, threading.Thread | io.IOBase | random.SystemRandom):
        return "native"
    return "native" if any(name.startswith(_NATIVE) for name in names) else _FAMILIES.get(base, "native")


def _is_in_python(cls: type) -> bool:
    """Whether the class itself adds nothing to its instances but attributes."""
    heap_type, immutable_type = 1 << 9, 1 << 8
    if cls.__base__ is None or not cls.__flags__ & heap_type or cls.__flags__ & immutable_type:
        return False
    members = list(vars(cls).values())
    compiled = (types.MethodDescriptorType, types.WrapperDescriptorType)
    if any(type(member) in compiled and member.__objclass__ is cls for member in members):
        return False
    pointers = 2 + sum(type(member) is types.MemberDescriptorType for member in members)
    return cls.__basicsize__ - cls.__base__.__basicsize__ <= pointers * tuple.__itemsize__


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.cache
def is_installed(module: str) -> bool:
    """Whether a module is Python's, covey's or a library's, and so not the user's own."""
    package = package_of(module)
    if package in ("__main__", "__mp_main__"):
        return False
    if package in ("covey", "gymnasium"):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    file = file or getattr(sys.modules.get(package), "__file__", None)
    if not file:
        return package in sys.stdlib_module_names or package.startswith(("pybind11", "_cython"))
    in_library = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(in_library) or Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def module_label(module: Any) -> str:
    """The same however the module was loaded: by its name or its path, from here or after a move."""
    name = str(module)
    if is_installed(name):
        return "covey" if package_of(name) == "covey" else name  # Its files are free to move.
    file = getattr(sys.modules.get(name), "__file__", None)
    return Path(file).stem if file and name.startswith("_covey_file_") else name.rpartition(".")[2]


def name_of(code: Any) -> str:
    """A name for a class, function or module that is the same in every process."""
    if type(code) is types.FunctionType:
        return function_name(code.__code__, code.__globals__)
    if issubclass(type(code), type):
        return f"{module_label(module_of(code))}.{code.__qualname__}"
    if issubclass(type(code), types.ModuleType):
        return module_label(vars(code).get("__name__"))
    return str(getattr(code, "__qualname__", None) or getattr(code, "__name__", type(code).__name__))


def function_name(code: types.CodeType, namespace: dict[str, Any]) -> str:
    name = f"{module_label(namespace.get('__name__'))}.{code.co_qualname}"
    return f"{name}#{_checksum(code):x}" if "<" in name else name  # Lambdas have only their code to go by.


@functools.lru_cache(maxsize=4096)
def _checksum(code: types.CodeType) -> int:
    constants = [
        _checksum(item)
        if type(item) is types.CodeType
        else sorted(map(repr, item))
        if type(item) is frozenset
        else item
        for item in code.co_consts
    ]
    return zlib.crc32(code.co_code + ascii((constants, code.co_names, code.co_freevars)).encode())


def memory_owner(view: Any) -> Any:
    """The outermost array whose memory `view` shows, or the `bytearray` or `array.array` under that."""
    owner = view
    while True:
        base = np.ndarray.base.__get__(owner)
        if type(base).__name__ == "DummyArray":  # What `as_strided` puts in between.
            base = base.base
        if not issubclass(type(base), np.ndarray):
            lender = _lender_of(owner)
            return lender if kind_of(lender).family == "buffer" else owner
        owner = base


def offset_in(owner: Any, view: Any) -> int:
    """In bytes."""
    owner = np.frombuffer(owner, np.uint8) if kind_of(owner).family == "buffer" else owner
    start, origin = (np.asarray(each).__array_interface__["data"][0] for each in (view, owner))
    return int(start - origin) if view.size else 0


def is_borrowed(owner: Any) -> bool:
    """Whether the array's memory belongs to something else that can change it, such as a tensor."""
    if not owner.flags.writeable or _lender_of(owner) is None:
        return False
    # What a count includes differs between Pythons, so it is set against a lender that nothing else holds.
    counts = [sys.getrefcount(_lender_of(array)) for array in (owner, np.frombuffer(bytearray(8)))]
    return kind_of(_lender_of(owner)).family == "tensor" or counts[0] > counts[1]


def _lender_of(array: Any) -> Any:
    base = np.ndarray.base.__get__(array)
    return base.obj if type(base) is memoryview else base


def has_state_dict(env: Any) -> bool:
    """Whether an env saves itself. What it inherits from `nn.Module` covers only its weights."""
    methods = [getattr(type(env), name, None) for name in ("state_dict", "load_state_dict")]
    return all(map(callable, methods)) and package_of(getattr(methods[0], "__module__", "")) != "torch"
