"""A private Ray on this machine: loopback only, behind a token, silent to other hosts, gone afterwards."""

import importlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

_LONGEST_TEMP_ROOT = 20
"""Ray puts sockets some 70 characters below it, and a socket's path must fit 107 bytes."""


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def caller_has_ray() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def private_folder() -> str:
    """For Ray's files, and to be the HOME of its processes."""
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="covey-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
    # With this file in its HOME, Ray does not ask cloud metadata addresses where it is.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def private_settings(folder: str) -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this binds everything to 127.0.0.1.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_TMPDIR": folder,
    }


@contextmanager
def local_ray(cpus: int, resources: Mapping[str, float] | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        folder = private_folder()
        tell_janitor = stack.enter_context(janitor_of(folder))
        stack.callback(_reread_environment)
        stack.enter_context(environment(private_settings(folder)))
        _reread_environment()
        import ray

        stack.enter_context(without_chatter())
        stack.callback(ray.shutdown)
        stack.callback(tell_janitor)  # First, since a worker whose raylet has gone is no descendant.
        homes = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "COVEY_HOME": str(Path.home())}
        with environment(homes), _without_idle_services():
            ray.init(
                address="local",
                num_cpus=cpus,
                resources=dict(resources or {}),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _system_config={"enable_metrics_collection": False, "task_events_report_interval_ms": 0},
            )
        tell_janitor()
        yield


@contextmanager
def _without_idle_services() -> Iterator[None]:
    """Ray has no switch for its API server and monitors. Here nothing uses them, and they slow the start."""
    node = importlib.import_module("ray._private.node").Node
    idle = ("start_api_server", "start_monitor", "start_log_monitor")
    starters = {name: getattr(node, name) for name in idle if hasattr(node, name)}
    try:
        for name in starters:
            setattr(node, name, lambda *args, **keywords: None)
        yield
    finally:
        for name, starter in starters.items():
            setattr(node, name, starter)


def _reread_environment() -> None:
    """Ray reads these settings once. It may have been imported before, and may be used again after."""
    if "ray" not in sys.modules:
        return
    raylet, constants = (
        importlib.import_module(f"ray.{name}") for name in ("_raylet", "_private.ray_constants")
    )
    vars(constants).update(
        ENABLE_RAY_CLUSTER=constants.env_bool(
            constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not constants.IS_WINDOWS_OR_OSX
        ),
        RAY_ENABLE_UV_RUN_RUNTIME_ENV=constants.env_bool("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True),
    )
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def janitor_of(folder: str) -> Iterator[Callable[[], None]]:
    """Gives a function that tells it of Ray's processes as they are now."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), folder]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)

    def tell() -> None:
        family = psutil.Process().children(recursive=True)
        for member in family:
            if member.pid != janitor.pid and _belongs_to(member, folder):
                print(member.pid, file=janitor.stdin, flush=True)

    try:
        yield tell
    finally:
        janitor.communicate("done\n", timeout=60)


@contextmanager
def without_chatter() -> Iterator[None]:
    """Ray prints a page about each worker that dies, whatever it is told. Covey reports that itself."""
    worker = vars(importlib.import_module("ray._private.worker"))
    before, worker["_worker_logs_enabled"] = worker.get("_worker_logs_enabled", True), False
    try:
        yield
    finally:
        worker["_worker_logs_enabled"] = before


def _belongs_to(process: psutil.Process, folder: str) -> bool:
    """Whether it is, or descends from, a process that was started with this Ray's folder."""
    try:
        line = [process, *process.parents()]
        ours = line[: line.index(psutil.Process())]
        return any(folder in word for member in ours for word in member.cmdline())
    except (psutil.Error, ValueError):
        return False
