"""Every use of Ray's private API. A new Ray may change any of it, so each has a fallback.

Where no fallback keeps a private Ray on loopback and away from cloud metadata, the run is refused.
"""

import ipaddress
import json
import logging
import os
import pkgutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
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

_first_token: str | None = None
"""The token that was set when Ray was imported, if covey imported it for a private Ray."""


def _private(name: str) -> Any:
    """The object with this dotted name, or None if this Ray lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        log.debug("This version of Ray has no %s, so covey does without.", name)
        return None


@contextmanager
def _replaced(name: str, value: Any) -> Iterator[bool]:
    """Yields whether Ray has that name."""
    owner, _, attribute = name.rpartition(".")
    if (before := _private(name)) is None:
        yield False
        return
    setattr(_private(owner), attribute, value)
    try:
        yield True
    finally:
        setattr(_private(owner), attribute, before)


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
    constants, native = _private("ray._private.ray_constants"), _private("ray._raylet")
    try:
        defaults = {
            "ENABLE_RAY_CLUSTER": (constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not constants.IS_WINDOWS_OR_OSX),
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True),
        }
        for name, (variable, default) in defaults.items():
            getattr(constants, name)  # Setting one that Ray has renamed would do nothing.
            setattr(constants, name, constants.env_bool(variable, default))
        native.AuthenticationTokenLoader.instance().reset_cache()
        native.Config.initialize("")
    except (AttributeError, TypeError) as error:
        log.debug("This version of Ray cannot reload its settings: %r.", error)
        return False
    return True


@contextmanager
def starting_privately() -> Iterator[None]:
    """Around `ray.init`: no API server and no monitors, and stop signals are left to the run.

    Ray has no switch for those services, which would only slow the start. A stop signal would end Ray, or
    the driver, before the run has saved.
    """
    get_node = "ray._private.services.get_node"
    with (
        _replaced(get_node, partial(_once_registered, _private(get_node))),
        # Ray then starts its node's agent without the parts that serve a dashboard.
        _replaced("ray._private.utils.get_dashboard_dependency_error", ImportError),
        _replaced("ray._private.node.Node.start_api_server", _do_nothing) as has_no_server,
        _replaced("ray._private.node.Node.start_monitor", _do_nothing),
        _replaced("ray._private.node.Node.start_log_monitor", _do_nothing),
        _replaced("ray._private.services.ConsolePopen", _ShelteredProcess),
        _replaced("ray._private.utils.set_sigterm_handler", _do_nothing),
        # That handler takes SIGTERM for a crash.
        _replaced("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        if not (has_no_server or _reads_bootstrap_file()):
            raise _refusal("nothing keeps it from contacting cloud metadata addresses")
        yield


def _once_registered(get_node: Callable[..., Any], address: str, *args: Any) -> Any:
    """Ray's own wait for its node looks only once a second. If this one is in vain, that reports it."""
    with suppress(AttributeError, TypeError):
        head, deadline = _private("ray._raylet.GcsClient")(address=address), time.monotonic() + 5
        while not head.get_all_node_info(timeout=30) and time.monotonic() < deadline:
            time.sleep(0.02)
    return get_node(address, *args)


def _do_nothing(*args: Any, **options: Any) -> None:
    pass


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


def job_config() -> Any:
    """For `ray.init`. Workers get the current folder on their import path only if the driver has it there.

    Ray would always put it first, and the workers would then import the Python files of a received run.
    """
    from ray.job_config import JobConfig

    class DriversPath(JobConfig):
        def _serialize(self) -> Any:
            own = {os.path.abspath(folder) for folder in sys.path}
            self._py_driver_sys_path = [folder for folder in self._py_driver_sys_path if folder in own]
            return super()._serialize()

    return DriversPath()


def without_death_notices() -> AbstractContextManager[bool]:
    """Ray prints a page about each worker that dies, even with `log_to_driver=False`."""
    return _replaced("ray._private.worker._worker_logs_enabled", False)


@contextmanager
def running_tune(variables: Mapping[str, str]) -> Iterator[None]:
    """Tune starts each trial's process with these environment variables, and leaves SIGUSR1 alone.

    It has no setting for either, and would answer that signal by ending the trials without a checkpoint.
    """
    defaults = "ray.tune.execution.class_cache.DEFAULT_ENV_VARS"
    with (
        _replaced(defaults, {**(_private(defaults) or {}), **variables}),
        _replaced("ray.tune.tune._setup_signal_catching", threading.Event),
    ):
        yield


def _cluster_state(query: str) -> Any:
    """None if this Ray cannot answer, as under Ray Client."""
    try:
        return _private(f"ray._private.state.{query}")()
    except (TypeError, sys.modules["ray"].exceptions.RaySystemError):
        return None


def draining_nodes() -> list[str]:
    """Without an answer, a draining node is simply lost later."""
    return list(_cluster_state("state.get_draining_nodes") or ())


def free_resources_by_node() -> list[Mapping[str, float]] | None:
    by_id = free_resources_by_id()
    return None if by_id is None else list(by_id.values())


def free_resources_by_id() -> dict[str, Mapping[str, float]] | None:
    """None if only the cluster's total can be had, from `ray.available_resources`."""
    return _cluster_state("available_resources_per_node")  # type: ignore[no-any-return]


def set_in_job_supervisor(variables: Mapping[str, str]) -> bool:
    """Set environment variables in the process that runs and stops this job. Returns whether it could."""
    import ray

    jobs = _private("ray.dashboard.modules.job.common")
    try:
        job = json.loads(os.environ[JOB_CONFIG])["metadata"][jobs.JOB_ID_METADATA_KEY]
        name = jobs.JOB_ACTOR_NAME_TEMPLATE.format(job_id=job)
        supervisor: Any = ray.get_actor(name, jobs.SUPERVISOR_ACTOR_RAY_NAMESPACE)
        ray.get(supervisor.__ray_call__.remote(lambda _: os.environ.update(variables)), timeout=30)
    except (AttributeError, LookupError, TypeError, ValueError, ray.exceptions.RayError) as error:
        log.debug("Cannot reach the job's supervisor: %r.", error)
        return False
    return True
