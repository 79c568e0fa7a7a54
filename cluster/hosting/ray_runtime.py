"""Workers as Ray actors. Ray's own restarts and retries stay off: they repeat calls and lose state."""

import contextlib
import io
import logging
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import ray
from ray import exceptions

from covey.cluster.hosting.node_health import NodeHealth
from covey.cluster.hosting.placement import ElasticPlacement, FixedPlacement
from covey.cluster.hosting.user_code import UserCode
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers.runtime import EVERY_ROUND, Call, Handle, Host, LocalHandle, Reply, WorkerLost
from covey.common.errors import TrainingError
from covey.common.interrupts import keep_shelter_from_children

MAX_PRINTED_LINES = 100
FEW_CALLS = 8
"""Among more, it pays to ask for all that have ended, and not only for the first."""
_IN_THIS_PROCESS: dict[str, Handle] = {}
"""By name. Through Ray, a worker that called its own process would wait for itself."""


class _WorkerError(Exception):
    """Carries a worker's exception to the driver, even one that does not survive pickling."""

    def unpack(self) -> Exception:
        name, pickled, trace = self.args
        try:
            error: Exception = pickle.loads(pickled)
        except Exception:
            error = TrainingError(trace.strip().splitlines()[-1])
        error.add_note(f"\nIn {name}:\n{trace.rstrip()}")
        return error


class _LogBuffer(logging.Handler):
    """A worker's log lines, until the next reply takes them to the driver."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, self.format(record)))


class _Tee:
    """Passes writes on to Ray's own log file, and keeps the first lines for the driver."""

    def __init__(self, stream: Any, log: _LogBuffer) -> None:
        self._stream, self._log, self._line = stream, log, ""

    def write(self, text: str) -> int:
        *complete, self._line = (self._line[-1_000:] + text).split("\n")
        room = MAX_PRINTED_LINES - len(self._log.lines)
        self._log.lines += [(logging.INFO, line) for line in complete[: max(0, room)] if line.strip()]
        return int(self._stream.write(text) or 0)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Packer(pickle.Pickler):
    """Takes the references out of a value, since Ray resolves only those that are arguments themselves."""

    def __init__(self, value: Any) -> None:
        super().__init__(buffer := io.BytesIO())
        self.references: list[Any] = []
        self.dump(value)
        self.packed = buffer.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not ray.ObjectRef:
            return None
        self.references.append(value)
        return len(self.references) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, resolved: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._resolved = resolved

    def persistent_load(self, index: int) -> Any:
        return self._resolved[index]


class Worker:
    """The Ray actor. It hosts a worker of any role."""

    def __init__(self, name: str, code: UserCode) -> None:
        keep_shelter_from_children()
        if home := os.environ.pop("COVEY_HOME", None):
            os.environ["HOME"] = home
        # Torch's threads would spin for milliseconds on a core that an actor needs. Read when torch loads.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        code.install()
        self._name, self._host, self._log = name, Host(), _LogBuffer()
        _IN_THIS_PROCESS[name] = LocalHandle(self._host)
        logger = logging.getLogger("covey")
        logger.addHandler(self._log)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        sys.stdout, sys.stderr = _Tee(sys.stdout, self._log), _Tee(sys.stderr, self._log)

    def call_packed(self, request: bytes, *resolved: Any) -> Any:
        """As `call`, with the reply and all arguments but the references as bytes. See `_RayHandle`."""
        recovery, method, payloads, args = _Unpacker(request, resolved).load()
        result = self.call(recovery, method, payloads, *args)
        return (cloudpickle.dumps(result[0]), *result[1:]) if payloads else cloudpickle.dumps(result)

    def call(self, recovery: int, method: str, payloads: int, *args: Any) -> Any:
        try:
            reply, *rest = self._host.call(recovery, method, payloads, *args)
        except Exception as error:
            pickled = b""
            with contextlib.suppress(Exception):  # The traceback's text then stands in for it.
                pickled = cloudpickle.dumps(error)
            raise _WorkerError(self._name, pickled, traceback.format_exc()) from None
        if method == "reset":  # A host can hold several nodes.
            node = f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"
            reply = replace(reply, value=reply.value | {"node": node})
        if self._log.lines:
            reply, self._log.lines = replace(reply, log=self._log.lines), []
        return (reply, *rest) if payloads else reply


@contextlib.contextmanager
def _translated(name: str, timeout: float, health: NodeHealth) -> Iterator[None]:
    """Turns Ray's errors into `WorkerLost`, or into the exception that the worker raised."""
    health.poll()
    try:
        yield
    except exceptions.GetTimeoutError:
        health.check()
        raise WorkerLost(f"{name} did not answer within {timeout:g} s") from None
    except exceptions.RayError as error:
        health.check()
        cause: BaseException = error
        while isinstance(cause, exceptions.RayTaskError):  # A failed argument fails the call that awaits it.
            cause = cause.cause
        if isinstance(cause, _WorkerError):
            raise cause.unpack() from None
        if not isinstance(cause, _WORKER_LOST_ERRORS):
            raise
        raise WorkerLost(
            f"{name} or a worker that it depends on was lost ({type(cause).__name__})"
        ) from error


_WORKER_LOST_ERRORS = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
)


@dataclass(frozen=True)
class _RayCall:
    name: str
    reference: Any
    payloads: Sequence[Any]
    health: NodeHealth

    def result(self, timeout: float) -> Reply:
        with _translated(self.name, timeout, self.health):
            answer = ray.get(self.reference, timeout=timeout)
        reply: Reply = pickle.loads(answer) if isinstance(answer, bytes) else answer
        return reply


@dataclass(frozen=True)
class _RayHandle:
    name: str
    actor: Any
    health: NodeHealth

    def call(self, recovery: int, method: str, *args: Any, payloads: int = 0) -> Call:
        if own := _IN_THIS_PROCESS.get(self.name):
            return own.call(recovery, method, *args, payloads=payloads)
        self.health.poll()
        if method.rpartition(":")[2] in EVERY_ROUND:
            # Ray serializes each argument apart, at many times pickle's cost, but passes bytes as they are.
            packer = _Packer((recovery, method, payloads, args))
            remote, args = self.actor.call_packed, (packer.packed, *packer.references)
        else:
            remote, args = self.actor.call, (recovery, method, payloads, *args)
        if not payloads:
            return _RayCall(self.name, remote.remote(*args), (), self.health)
        reply, *rest = remote.options(num_returns=1 + payloads).remote(*args)
        return _RayCall(self.name, reply, rest, self.health)


class _DriverHandle:
    """A worker in the driver's own process, whose payloads lie in the object store like any other's."""

    def __init__(self, runtime: "RayRuntime", timeout: float) -> None:
        self._own, self._runtime, self._timeout = LocalHandle(Host()), runtime, timeout

    def call(self, recovery: int, method: str, *args: Any, payloads: int = 0) -> Call:
        if method.rpartition(":")[2] in EVERY_ROUND:
            packer = _Packer(args)
            args = _Unpacker(packer.packed, self._runtime.fetch(packer.references, self._timeout)).load()
        done = self._own.call(recovery, method, *args, payloads=payloads)
        return replace(done, payloads=list(map(self._runtime.put, done.payloads)))


class RayRuntime:
    def __init__(
        self,
        placement: FixedPlacement | ElasticPlacement,
        code: UserCode,
        worker_variables: Mapping[str, str],
        health: NodeHealth,
        connection: contextlib.ExitStack,
        run: RunConfig,
    ) -> None:
        """`connection` ends whatever covey started for this run."""
        self._run = run
        self.placement, self._code = placement, ray.put(code)
        self._health, self._connection = health, connection
        options: Any = {"max_restarts": 0, "max_task_retries": 0, "enable_task_events": False}
        if worker_variables:
            options["runtime_env"] = {"env_vars": dict(worker_variables)}
        self._class: Any = ray.remote(**options)(Worker)

    def spawn(self, name: str, role: str) -> Handle:
        self._health.check()
        if role == "actor" and self._run.single_instance:  # Its env is here, and cannot move.
            return _DriverHandle(self, self._run.round_timeout)
        placed = self._class.options(**self.placement.reservation.options(name, role))
        return _RayHandle(name, placed.remote(name, self._code), self._health)

    def kill(self, handle: _RayHandle | _DriverHandle) -> None:
        if isinstance(handle, _RayHandle):
            self._health.ask_head(lambda: ray.kill(handle.actor))

    def put(self, value: Any) -> Any:
        self._health.poll()
        return ray.put(value)

    def fetch(self, payload: Any, timeout: float) -> Any:
        with _translated("the object store", timeout, self._health):
            return ray.get(payload, timeout=timeout)

    def ready(self, calls: Sequence[Any], timeout: float) -> list[int]:
        self._health.poll()
        if made_here := [place for place, call in enumerate(calls) if not isinstance(call, _RayCall)]:
            return made_here
        references = [call.reference for call in calls]
        done = set(ray.wait(references, timeout=timeout)[0])
        if done and len(references) > FEW_CALLS:
            done = set(ray.wait(references, num_returns=len(references), timeout=0)[0])
        return [place for place, reference in enumerate(references) if reference in done]

    def close(self) -> None:
        self._connection.close()
