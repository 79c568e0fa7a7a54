"""Reading objects whose state is not in their attributes: simulators, files, iterators, compiled classes."""

import enum
import gc
import inspect
import io
import mmap
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.envs.restore.objects.kinds import kind_of, name_of, package_of
from covey.common.references import module_of


class Visibility(enum.IntEnum):
    """How much of an object a fingerprint covers."""

    FULL = 0
    SIMULATOR = 1
    """Enough to tell that a replay went right, but only a replay brings back the rest."""
    HIDDEN = 2
    """Only its attributes, if it has any. A replay has to reach the same observation and return."""
    UNREADABLE = 3
    """Nothing, though it is known to hold state. Only `load_state_dict` can vouch for it."""


T = TypeVar("T")
Reading = tuple[Visibility, list[Any]]

_MUJOCO_STATE = (
    *("time", "qpos", "qvel", "act", "qacc_warmstart", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("mocap_pos", "mocap_quat", "userdata", "eq_active", "plugin_state", "xpos"),
)
_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))


def _mujoco_data(data: Any) -> Reading:
    return Visibility.SIMULATOR, [np.asarray(getattr(data, name, 0)).tobytes() for name in _MUJOCO_STATE]


def _box2d_world(world: Any) -> Reading:
    bodies = [
        (*body.position, body.angle, *body.linearVelocity, body.angularVelocity, body.mass, body.awake)
        for body in world.bodies
    ]
    return Visibility.SIMULATOR, [*world.gravity, bodies]


def _frame(frame: Any) -> Reading:
    columns = [frame] if frame.ndim == 1 else [column for _, column in frame.items()]
    parts = [np.asarray(part) for part in (*frame.axes, *columns)]
    names = [name for axis in frame.axes for name in axis.names] + ([frame.name] if frame.ndim == 1 else [])
    return Visibility.FULL, [*parts, frame.attrs, names] if frame.attrs or any(names) else parts


def _polars(frame: Any) -> Reading:
    columns = frame.get_columns() if hasattr(frame, "get_columns") else [frame]
    return Visibility.FULL, [(column.name, str(column.dtype), _polars_digest(column)) for column in columns]


def _polars_digest(column: Any) -> int:
    is_numbers = column.dtype.is_integer() or column.dtype.is_float()
    return digest_of(column.to_numpy().tobytes() if is_numbers else ascii(column.to_list()).encode())


def _sqlite(connection: Any) -> Reading:
    """Only a database in memory is read. A file may be huge, so its changed rows are only counted."""
    sqlite = sys.modules["sqlite3"]
    try:
        cursor = sqlite.Cursor(connection)
        cursor.row_factory = None
        if any(file for _, _, file in cursor.execute("PRAGMA database_list").fetchall()):
            return Visibility.HIDDEN, [connection.total_changes]
        rows = []
        for (table,) in cursor.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            quoted = table.replace('"', '""')
            rows.append((table, cursor.execute(f'SELECT * FROM "{quoted}"').fetchall()))
    except sqlite.Error:  # It is closed, or belongs to another thread.
        return Visibility.HIDDEN, []
    return Visibility.FULL, [digest_of(ascii(rows).encode())]


def _pixels(core: Any) -> Reading:
    image = sys.modules["PIL.Image"].new(core.mode, core.size)
    image.im = core
    return Visibility.FULL, [core.mode, core.size, digest_of(image.tobytes())]


def _surface(surface: Any) -> Reading:
    """The process's one window shows whichever env has drawn last."""
    is_window = surface is sys.modules["pygame"].display.get_surface()
    return Visibility.FULL, [] if is_window else [surface.get_size(), surface.get_buffer().raw]


def _c_library(library: Any) -> Reading:
    """It gains an attribute for each function that is called. C's own generators are known to keep state."""
    return Visibility.HIDDEN, sorted(vars(library).keys() & {"rand", "random", "drand48", "lrand48"})


_READERS: dict[str, Callable[[Any], Reading]] = {
    "mujoco.MjData": _mujoco_data,
    "mujoco.MjModel": lambda model: (Visibility.SIMULATOR, [model.__getstate__()]),
    "Box2D.b2World": _box2d_world,
    "Box2D.b2Vec2": lambda vector: (Visibility.FULL, [vector.x, vector.y]),
    "ale_py.ALEInterface": lambda ale: (
        Visibility.SIMULATOR,
        [ale.getRAM().tobytes(), ale.getEpisodeFrameNumber()],
    ),
    "pygame.Surface": _surface,
    "builtins.ImagingCore": _pixels,
    "h5py.FileID": lambda file: (Visibility.HIDDEN, [file.valid and file.get_filesize()]),
    "ctypes.CDLL": _c_library,
    "pandas.DataFrame": _frame,
    "pandas.Series": _frame,
    "pandas.Index": lambda index: (Visibility.FULL, [np.asarray(index)]),
    "polars.DataFrame": _polars,
    "polars.Series": _polars,
    "sqlite3.Connection": _sqlite,
    "_hashlib.HASH": lambda hasher: (Visibility.FULL, [hasher.digest()]),
    "_blake2.blake2b": lambda hasher: (Visibility.FULL, [hasher.digest()]),
    "_blake2.blake2s": lambda hasher: (Visibility.FULL, [hasher.digest()]),
    "random.SystemRandom": lambda source: (Visibility.UNREADABLE, []),
    "_queue.SimpleQueue": lambda queue: (Visibility.FULL if queue.empty() else Visibility.UNREADABLE, []),
    "_thread._local": lambda local: (Visibility.FULL, [dict(local.__dict__)]),
    "_contextvars.ContextVar": lambda variable: (Visibility.FULL, [variable.get(None)]),
    "_csv.writer": lambda writer: (Visibility.FULL, []),
}


_IS_RUNNING: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("subprocess.Popen", "multiprocessing.BaseProcess", "ray.ActorHandle"), lambda _: True),
    **dict.fromkeys(("concurrent.ProcessPoolExecutor", "grpc.Channel", "zmq.Socket"), lambda _: True),
    "multiprocessing._ConnectionBase": lambda connection: not connection.closed,
    "threading.Thread": lambda thread: thread.is_alive(),
    "socket.socket": lambda socket: socket.getpeername() is not None,
}


def _by_class(table: dict[str, Callable[[Any], T]], value: Any) -> Callable[[Any], T] | None:
    names = (f"{package_of(module_of(base))}.{base.__name__}" for base in type(value).__mro__)
    return next((table[name] for name in names if name in table), None)


def is_running(value: Any) -> bool:
    """Whether it stands for another thread or process, which may remember anything."""
    try:
        return bool((check := _by_class(_IS_RUNNING, value)) and check(value))
    except OSError:  # A socket that is not connected.
        return False


def wrapped_by(value: Any) -> Any:
    """The function inside a cache or a compiler, such as `functools.cache` and `numba.njit`, or None."""
    kind = kind_of(value)
    if kind.family != "native" or not callable(value) or not kind.get_dict:
        return None
    return kind.get_dict(value).get("__wrapped__")


def read(value: Any) -> Reading:
    """How far the object can be seen into, and the values that make up what is seen."""
    cls, kind = type(value), kind_of(value)
    if reader := _by_class(_READERS, value):
        return reader(value)
    if any(package_of(module_of(base)) == "Box2D" for base in cls.__mro__):
        # The world is read instead, since touching a body that it has destroyed would crash the process.
        return Visibility.SIMULATOR, [{k: v for k, v in kind.attributes(value).items() if k != "this"}]
    if (function := wrapped_by(value)) is not None:
        return Visibility.FULL, [function]
    if cls is types.GeneratorType:
        frame = value.gi_frame
        if frame is None:
            return Visibility.FULL, []
        # The referents include what a `for` in it loops over, which is none of its variables.
        held = [item for item in gc.get_referents(value) if type(item) is not types.FrameType]
        return Visibility.FULL, [frame.f_lasti, *held]
    if cls in (types.BuiltinFunctionType, types.MethodWrapperType):
        return Visibility.FULL, [value.__name__, value.__self__]
    if cls in _VIEWS or cls in (staticmethod, classmethod, property):
        return Visibility.FULL, gc.get_referents(value)
    if issubclass(cls, weakref.ref):
        return Visibility.FULL, [weakref.ref.__call__(value)]
    if cls in weakref.ProxyTypes:
        return Visibility.FULL, []  # What it stands for lives only while something else holds it.
    if issubclass(cls, io.IOBase) and package_of(module_of(cls)) == "_io":
        return _file(value)
    if cls is mmap.mmap:
        return Visibility.HIDDEN, [value.tell()]
    if issubclass(cls, BaseException):
        return Visibility.FULL, [value.args, kind.attributes(value)]
    return _by_protocol(value)


def _file(file: Any) -> Reading:
    if type(file) in (io.StringIO, io.BytesIO):
        return Visibility.FULL, [] if file.closed else [file.getvalue(), file.tell()]
    if file.closed or not file.readable():
        return Visibility.FULL, []  # A log.
    return (Visibility.FULL, [file.tell()]) if file.seekable() else (Visibility.HIDDEN, [])


def _by_protocol(value: Any) -> Reading:
    """Ask as pickle would, but only a library's own code. Nothing is ever built from the answer."""
    kind = kind_of(value)
    base, own = kind.base, [kind.attributes(value)] if kind.cls is not kind.base else []
    if base is not object and package_of(module_of(base)) not in ("_socket", "_ssl", "_ctypes"):
        owner = kind.cls if base.__name__ == "pybind11_object" else base
        for name in ("__getstate__", "__reduce__"):
            method = inspect.getattr_static(owner, name, None)
            if method is None or method is vars(object).get(name):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    state = method.__get__(value)()
            except (TypeError, NotImplementedError, RuntimeError):  # Ways to say that it cannot be pickled.
                continue
            if name == "__reduce__" and type(state) is tuple:
                state = (name_of(state[0]), *state[1:])
            return Visibility.FULL, [state, *own]
    try:
        with memoryview(value) as view:
            if not set(view.format) & set("&PzZX"):  # Addresses differ between processes.
                return Visibility.FULL, [view.tobytes()]
    except (TypeError, ValueError, BufferError):
        pass  # It shows no memory either.
    return Visibility.UNREADABLE if hasattr(kind.cls, "__next__") else Visibility.HIDDEN, own
