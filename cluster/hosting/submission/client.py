"""A command as a Ray job: uploading it, and following it to its end."""

import asyncio
import logging
import secrets
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from covey.cluster.hosting.job import STOP_SECONDS, STOP_WAIT
from covey.cluster.hosting.joining import ANSWER_SECONDS, TOKEN_ADVICE
from covey.cluster.hosting.local_ray import environment, fixed_hash_seed
from covey.cluster.hosting.ray_internals import JOB_CLIENT_LOGGER
from covey.cluster.hosting.submission.shipping import stage_covey
from covey.cluster.hosting.submission.upload import pack
from covey.common.errors import ConfigError, CoveyError

log = logging.getLogger("covey")

REQUEST_SECONDS = 120.0
SLOWEST_UPLOAD = 50_000
"""Bytes a second."""
QUIET_SECONDS = 30.0
"""After this long without output, the log's connection is taken to be dead, and is made again."""
OUTAGE_SECONDS = 120.0
"""How long a job is followed through a server that does not answer."""

_REQUEST_ERRORS = (OSError, RuntimeError, ValueError, KeyError)
"""What Ray's client raises for no answer, an error's status, and an answer that is not Ray's."""


@contextmanager
def _explained(address: str, kind: type[CoveyError], what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise ConfigError(f"The Ray cluster at {address} did not let us in. {TOKEN_ADVICE}") from None
    except _REQUEST_ERRORS as error:
        raise kind(f"{what} at {address}: {str(error).rstrip('.')}. {advice}") from None


def _within(seconds: float, request: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Ray's client has no timeouts, so each request runs on a thread that can be left behind."""
    result: Future[Any] = Future()

    def call() -> None:
        try:
            result.set_result(request(*args, **keywords))
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=call, name="covey-job-request", daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError(f"there was no answer within {seconds:.0f} s")
    return result.result()


def new_job_name() -> str:
    return f"covey-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def submit(
    address: str,
    name: str,
    words: Sequence[str],
    variables: Mapping[str, str],
    root: Path,
    files: Mapping[Path, Path],
    ships_covey: bool,
) -> "Job":
    """Run `python -m *words` among the `files` of `root`. The token travels in a header only."""
    for logger in ("ray", JOB_CLIENT_LOGGER):  # They log every uploaded package.
        logging.getLogger(logger).setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "working_dir.zip")
        pack(root, files, archive)
        runtime_env: dict[str, Any] = {
            "working_dir": str(archive),
            "env_vars": {STOP_WAIT: str(STOP_SECONDS), **fixed_hash_seed(), **variables},
        }
        if ships_covey:
            runtime_env["py_modules"] = stage_covey(Path(folder))
        advice = "Give the address of the head's dashboard, which is on port 8265 as a rule."
        with (  # Ray's client prefers these variables to its argument.
            environment({"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": address}),
            _explained(address, ConfigError, "Found no Ray Jobs server", advice),
        ):
            client = _within(2 * ANSWER_SECONDS, JobSubmissionClient, address)
        advice = f"`ray job list` shows whether it has {name} all the same."
        with _explained(address, CoveyError, "Could not hand the job to the cluster", advice):
            entrypoint = shlex.join(["python", "-P", "-m", *words])
            seconds = REQUEST_SECONDS + archive.stat().st_size / SLOWEST_UPLOAD
            _within(
                seconds, client.submit_job, entrypoint=entrypoint, runtime_env=runtime_env, submission_id=name
            )
    return Job(client, address, name)


class Job:
    def __init__(self, client: JobSubmissionClient, address: str, name: str) -> None:
        self._client, self._address, self.name = client, address, name
        self._shown = 0
        """How much of the log has been shown. Each connection starts from the top."""

    @property
    def commands(self) -> str:
        where = f"--address {shlex.quote(self._address)} {self.name}"
        return f"  to follow it: ray job logs --follow {where}\n  to stop it:   ray job stop {where}"

    def follow(self, show: Callable[[str], None]) -> int:
        """Show the log until the job ends, and give its exit status."""
        while not (details := self._with_retries(self._client.get_job_info)).status.is_terminal():
            asyncio.run(self._stream_log(show))
            time.sleep(0.5)
        show(self._with_retries(self._client.get_job_logs)[self._shown :])
        return _exit_status(details)

    async def _stream_log(self, show: Callable[[str], None]) -> None:
        """Until the job ends, or the connection breaks."""
        chunks, offset = self._client.tail_job_logs(self.name), 0
        while True:
            try:
                text = await asyncio.wait_for(anext(chunks), QUIET_SECONDS)
            except Exception as error:  # `follow` asks what has become of the job, and fetches the rest.
                log.debug("The stream of the log has ended: %r.", error)
                return
            show(text[max(0, self._shown - offset) :])
            offset += len(text)
            self._shown = max(self._shown, offset)

    def _with_retries(self, ask: Callable[[str], Any]) -> Any:
        deadline = time.monotonic() + OUTAGE_SECONDS
        with _explained(
            self._address, CoveyError, "Lost sight of the job", f"It may go on.\n{self.commands}"
        ):
            while True:
                try:
                    return _within(REQUEST_SECONDS, ask, self.name)
                except _REQUEST_ERRORS as error:
                    if isinstance(error, AuthenticationError) or time.monotonic() > deadline:
                        raise
                time.sleep(2)


def _exit_status(details: JobDetails) -> int:
    if details.status == JobStatus.SUCCEEDED:
        return 0
    if details.status == JobStatus.STOPPED:
        return 128 + signal.SIGTERM
    if not details.driver_exit_code:
        raise CoveyError(f"The job {details.submission_id} failed: {details.message}")
    code = int(details.driver_exit_code)
    return code if code > 0 else 128 - code
