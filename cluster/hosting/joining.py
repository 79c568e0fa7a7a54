"""Joining a running cluster. Ray alone would try a wrong address for minutes."""

import logging
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from covey.cluster.hosting.job import ask_for_time_to_stop, is_job
from covey.cluster.hosting.local_ray import caller_has_ray
from covey.cluster.hosting.ray_internals import job_config, without_death_notices
from covey.cluster.hosting.submission.shipping import stage_covey
from covey.common.errors import ConfigError
from covey.common.interrupts import impatiently

ANSWER_SECONDS = 5.0
TOKEN_ADVICE = (
    "Put the cluster's token in RAY_AUTH_TOKEN, or its file's path in RAY_AUTH_TOKEN_PATH. For a cluster "
    "without one, set RAY_AUTH_MODE=disabled."
)

_HOST_AND_PORT = re.compile(r"(?:\[([\da-fA-F:]+)\]|([\w.-]+)):(\d{1,5})")
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"


def require_address(address: str) -> None:
    """Checks that it can be joined. No message repeats the address, which may hold a password."""
    if "://" in address:
        raise ConfigError(
            "address takes the head's HOST:PORT, as in head:6379, and not a URL. From outside the cluster, "
            "use `covey submit --address http://head:8265 -- train ...`."
        )
    parts = _HOST_AND_PORT.fullmatch(address)
    if address not in ("auto", "local") and not (parts and int(parts[3]) < 2**16):
        raise ConfigError(
            "address must be the head's HOST:PORT, as in head:6379, or 'auto' for the cluster that this "
            "machine is in, or 'local'. A token goes in RAY_AUTH_TOKEN."
        )
    if caller_has_ray():
        raise ConfigError("Ray is already initialised here, so address cannot apply. Leave it out.")


@contextmanager
def joined(address: str, stop_reason: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    import ray

    from covey.cluster.hosting.node_health import NodeHealth

    with ExitStack() as stack:
        stack.enter_context(without_death_notices())
        with impatiently(), tempfile.TemporaryDirectory() as folder, ExitStack() as on_failure:
            on_failure.callback(ray.shutdown)
            # A job's workers get the covey of its driver through the job's own runtime env, or the image.
            shipped = None if is_job() else {"py_modules": stage_covey(Path(folder))}
            try:
                if not is_job():
                    _require_reachable(address)
                quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
                ray.init(address, runtime_env=shipped, job_config=job_config(), **quiet)
            except ray.exceptions.AuthenticationError:
                raise ConfigError(f"The Ray cluster at {address} did not let us in. {TOKEN_ADVICE}") from None
            except (OSError, ValueError, RuntimeError) as error:
                raise ConfigError(
                    f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Give the address "
                    "that `ray start --head` printed, or --address local to train on this machine."
                ) from None
            stack.callback(NodeHealth("", stop_reason).leave)
            on_failure.pop_all()
        if is_job():
            ask_for_time_to_stop()
        yield


def _require_reachable(address: str) -> None:
    if parts := _HOST_AND_PORT.fullmatch(address):
        with socket.create_connection((parts[1] or parts[2], int(parts[3])), ANSWER_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_HTTP2_GREETING)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    raise ConnectionError("that is not Ray's own port; the dashboard's is for `covey submit`")
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise ConnectionError(
            "this machine is none of its nodes. Use `covey submit`, or make it one with "
            "`ray start --address HOST:PORT --num-cpus 0`"
        )
