"""Every use of Ray's private API. A new Ray may change any of it, so each has a fallback.

Where no fallback keeps a private Ray on loopback and away from cloud metadata, the run is refused.
"""

import importlib
import inspect
import ipaddress
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from covey.common.errors import ConfigError
from covey.common.interrupts import sheltering

log = logging.getLogger("covey")

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""The environment variable in which Ray describes a job to its entrypoint."""
JOB_CLIENT_LOGGER = "ray.dashboard.modules.dashboard_sdk"
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
"""With this file in its HOME, Ray's API server does not ask cloud metadata addresses where it is."""

_CHANGED = (ImportError, AttributeError, LookupError, TypeError)
"""What a private name raises once it has gone or has another signature."""

_first_token: str | None = None
"""The token that was set when Ray was imported, if covey imported it for a private Ray."""


def _private(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@contextmanager
def _patched(module: str, name: str, value: Any, member: str | None = None) -> Iterator[None]:
    """Replaces a module's global, or a `member` of it."""
    found = _private(module, name)
    owner, attribute = (found, member) if member else (sys.modules[module], name)
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


def _note_fallback(what: str, error: BaseException) -> None:
    log.debug("This version of Ray does not let covey %s (%r), so it does without.", what, error)


def _refusal(problem: str, fix: str = "") -> ConfigError:
    return ConfigError(
        f"Covey will not start a private Ray {sys.modules['ray'].__version__}: {problem}. {fix}Train with "
        "--inline, join a cluster with --address, or install the Ray that covey's constraints.txt names."
    )


def load_private_settings() -> None:
    """Make Ray take the private Ray's settings from the environment. It reads them only once by itself."""
    global _first_token
    if "ray" not in sys.modules:
        _first_token = os.environ["RAY_AUTH_TOKEN"]
    elif not reload_settings():
        if _first_token is None:
            raise _refusal(
                "Ray was imported before covey could confine it to loopback, and cannot be told again",
                "Do not import Ray before the run starts. Or: ",
            )
        os.environ["RAY_AUTH_TOKEN"] = _first_token  # Ray still has it, with the other private settings.
    import ray

    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(address).is_loopback:
        raise _refusal(f"it would listen on {address}, and not on loopback alone")


def reload_settings() -> bool:
    """Have Ray read its settings from the environment again. Returns whether it did."""
    if "ray" not in sys.modules:
        return True
    constant = partial(_private, "ray._private.ray_constants")
    try:
        read = constant("env_bool")
        values = {
            "ENABLE_RAY_CLUSTER": read(
                constant("ENABLE_RAY_CLUSTERS_ENV_VAR"), not constant("IS_WINDOWS_OR_OSX")
            ),
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": read("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True),
        }
        for name in values:
            constant(name)  # Setting one that Ray has renamed would do nothing.
        _private("ray._raylet", "AuthenticationTokenLoader").instance().reset_cache()
        _private("ray._raylet", "Config").initialize("")
    except _CHANGED as error:
        _note_fallback("reload its settings", error)
        return False
    vars(sys.modules["ray._private.ray_constants"]).update(values)
    return True


@contextmanager
def without_idle_services() -> Iterator[None]:
    """Ray has no switch for its API server and monitors. Here they would only slow the start."""
    with ExitStack() as stack:
        for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
            try:
                stack.enter_context(_patched("ray._private.node", "Node", lambda *_, **__: None, starter))
            except _CHANGED as error:
                _note_fallback(f"skip {starter}", error)
                if starter == "start_api_server" and not _reads_bootstrap_file():
                    raise _refusal("nothing keeps it from contacting cloud metadata addresses") from None
        yield


@contextmanager
def leaving_signals_to_the_run() -> Iterator[None]:
    """For `ray.init`. A stop signal would otherwise end Ray, or the driver, before the run has saved."""
    patches = [
        ("ray._private.services", "ConsolePopen", _ShelteredProcess),
        ("ray._private.utils", "set_sigterm_handler", lambda handler: None),
        # That handler takes SIGTERM for a crash.
        ("ray._private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ]
    with ExitStack() as stack:
        for module, name, value in patches:
            try:
                stack.enter_context(_patched(module, name, value))
            except _CHANGED as error:
                _note_fallback(f"replace {name}", error)
        yield


class _ShelteredProcess(subprocess.Popen[Any]):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["process_group"] = 0
        with sheltering():
            super().__init__(*args, **options)

    def terminate(self) -> None:
        self.kill()  # SIGTERM cannot reach it, and it has nothing to save.


def _reads_bootstrap_file() -> bool:
    package = Path(sys.modules["ray"].__path__[0])
    sources = package.glob("dashboard/modules/usage_stats/*.py")
    return any(BOOTSTRAP_FILE.encode() in source.read_bytes() for source in sources)


@contextmanager
def without_death_notices() -> Iterator[None]:
    """Ray prints a page about each worker that dies, even with `log_to_driver=False`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_patched("ray._private.worker", "_worker_logs_enabled", False))
        except _CHANGED as error:
            _note_fallback("hide its notices of dead workers", error)
        yield


@contextmanager
def in_tune_trials(variables: Mapping[str, str]) -> Iterator[None]:
    """Start each trial's process with these environment variables. Tune has no setting for that."""
    module, name = "ray.tune.execution.class_cache", "DEFAULT_ENV_VARS"
    with ExitStack() as stack:
        try:
            stack.enter_context(_patched(module, name, {**_private(module, name), **variables}))
        except _CHANGED as error:
            _note_fallback("set variables in Tune's trials", error)
        yield


@contextmanager
def without_tunes_handlers() -> Iterator[None]:
    """Tune would take SIGUSR1 for good, and answer it by ending the trials without a checkpoint."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_patched("ray.tune.tune", "_setup_signal_catching", threading.Event))
        except _CHANGED as error:
            _note_fallback("keep SIGUSR1 from Tune", error)
        yield


def draining_nodes() -> list[str]:
    try:
        return list(_private("ray._private.state", "state").get_draining_nodes())
    except (*_CHANGED, sys.modules["ray"].exceptions.RaySystemError):  # Such a node is then simply lost.
        return []


def free_resources_by_node() -> list[Mapping[str, float]] | None:
    """None if only the cluster's total can be had, from `ray.available_resources`."""
    by_id = free_resources_by_id()
    return None if by_id is None else list(by_id.values())


def free_resources_by_id() -> dict[str, Mapping[str, float]] | None:
    try:
        return dict(_private("ray._private.state", "available_resources_per_node")())
    except (*_CHANGED, sys.modules["ray"].exceptions.RaySystemError) as error:  # The last under Ray Client.
        _note_fallback("list each node's free resources", error)
        return None


def set_in_job_supervisor(variables: Mapping[str, str]) -> bool:
    """Set environment variables in the process that runs and stops this job. Returns whether it could."""
    import ray

    constant = partial(_private, "ray.dashboard.modules.job.common")
    try:
        job = json.loads(os.environ[JOB_CONFIG])["metadata"][constant("JOB_ID_METADATA_KEY")]
        name = constant("JOB_ACTOR_NAME_TEMPLATE").format(job_id=job)
        supervisor: Any = ray.get_actor(name, constant("SUPERVISOR_ACTOR_RAY_NAMESPACE"))
        ray.get(supervisor.__ray_call__.remote(lambda _: os.environ.update(variables)), timeout=30)
    except (*_CHANGED, ValueError, ray.exceptions.RayError) as error:
        _note_fallback("reach the job's supervisor", error)
        return False
    return True


def job_client(address: str, connect_seconds: float, answer_seconds: float) -> Any:
    """A `JobSubmissionClient` whose requests have deadlines. Ray's own waits without end."""
    from ray.job_submission import JobSubmissionClient

    greeting_seconds = 2 * connect_seconds
    try:
        request = _private("ray.job_submission", "JobSubmissionClient")._do_request
        inspect.signature(request).bind(None, "GET", "/api/version", timeout=None)
    except _CHANGED as error:
        _note_fallback("give each request a deadline", error)
        return _TimedCalls(_within(greeting_seconds, JobSubmissionClient, address), answer_seconds)

    class TimedRequests(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, *args: Any, **options: Any) -> Any:
            answer = greeting_seconds if endpoint == "/api/version" else answer_seconds
            return request(self, method, endpoint, *args, **options | {"timeout": (connect_seconds, answer)})

    return TimedRequests(address)


class _TimedCalls:
    """Gives each call of a client a deadline as a whole, uploads included."""

    def __init__(self, client: Any, seconds: float) -> None:
        self._client, self._seconds = client, seconds

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_within, self._seconds, getattr(self._client, name))


def _within(seconds: float, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    result: Future[Any] = Future()

    def call() -> None:
        try:
            result.set_result(function(*args, **keywords))
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=call, name="covey-job-request", daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError(f"there was no answer within {seconds:g} s")
    return result.result()
