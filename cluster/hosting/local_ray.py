"""A private Ray on this machine: loopback only, behind a token, silent to other hosts, gone afterwards."""

import logging
import math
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

from covey.cluster.hosting import ray_internals
from covey.common.interrupts import sheltering

_LONGEST_TEMP_ROOT = 20
"""Ray puts sockets some 70 characters below the temporary folder, and a socket's path must fit 107 bytes."""

_NO_METRICS = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}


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


def fixed_hash_seed() -> dict[str, str]:
    """The variable that makes every worker hash strings alike, and so order a set of them alike."""
    own = os.environ.get("PYTHONHASHSEED", "").strip()
    return {"PYTHONHASHSEED": own if own.isascii() and own.isdigit() and int(own) < 2**32 else "0"}


def caller_has_ray() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def private_folder() -> str:
    """For Ray's files, and to be the HOME of its processes."""
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="covey-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
    Path(folder, ray_internals.BOOTSTRAP_FILE).write_text("{}")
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
def local_ray(
    cpus: int, needed: Mapping[str, float] | None = None, crash_message: str = ""
) -> Iterator[None]:
    """It declares the custom resources among those `needed`, so that a cluster's config runs here too.

    `crash_message` is printed if this process dies meanwhile, as when Ray's native code ends it.
    """
    custom = {
        name: math.ceil(n) for name, n in (needed or {}).items() if name not in ("CPU", "GPU", "memory")
    }
    with ExitStack() as stack:
        folder = private_folder()
        tell_janitor = stack.enter_context(janitor_of(folder, crash_message))
        stack.callback(ray_internals.reload_settings)  # The caller may go on to start a Ray of their own.
        stack.enter_context(environment(private_settings(folder) | _NO_METRICS))
        ray_internals.load_private_settings()
        import ray

        stack.enter_context(ray_internals.without_death_notices())
        stack.callback(ray.shutdown)
        stack.callback(tell_janitor)  # Before the shutdown, after which workers are no longer descendants.
        homes = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "COVEY_HOME": str(Path.home())}
        # Workers inherit this environment, so the ones that Ray starts ahead can be used.
        with environment(homes | fixed_hash_seed()), ray_internals.starting_privately():
            ray.init(
                address="local",
                num_cpus=cpus,
                resources=dict(custom),
                job_config=ray_internals.job_config(),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        tell_janitor()
        yield


@contextmanager
def janitor_of(folder: str, crash_message: str = "") -> Iterator[Callable[[], None]]:
    """Starts janitor.py. Yields a function that sends it the ids of Ray's current processes."""
    script = str(Path(__file__).with_name("janitor.py"))
    command = [sys.executable, "-P", script, folder, str(os.getpid()), crash_message]
    with sheltering():
        janitor = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)

    def tell() -> None:
        for process in psutil.Process().children(recursive=True):
            if process.pid != janitor.pid and _belongs_to(process, folder):
                print(process.pid, file=janitor.stdin, flush=True)

    try:
        yield tell
    finally:
        janitor.communicate("done\n", timeout=60)


def _belongs_to(process: psutil.Process, folder: str) -> bool:
    """Whether it is, or descends from, a process that was started with this Ray's folder."""
    try:
        ancestry = [process, *process.parents()]
        below_driver = ancestry[: ancestry.index(psutil.Process())]
        return any(folder in word for member in below_driver for word in member.cmdline())
    except (psutil.Error, ValueError):
        return False
