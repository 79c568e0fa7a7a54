"""A command as a Ray job: uploading it, and following it to its end."""

import asyncio
import logging
import queue
import secrets
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from covey.cluster.hosting.job import STOP_SECONDS, STOP_WAIT
from covey.cluster.hosting.joining import ANSWER_SECONDS, TOKEN_ADVICE
from covey.cluster.hosting.local_ray import environment, fixed_hash_seed
from covey.cluster.hosting.ray_internals import JOB_CLIENT_LOGGER, job_client
from covey.cluster.hosting.shipping import stage_covey
from covey.cluster.hosting.upload import pack
from covey.common.errors import ConfigError, CoveyError

log = logging.getLogger("covey")

REQUEST_SECONDS = 120.0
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
            client = job_client(address, ANSWER_SECONDS, REQUEST_SECONDS)
        advice = f"`ray job list` shows whether it has {name} all the same."
        with _explained(address, CoveyError, "Could not hand the job to the cluster", advice):
            entrypoint = shlex.join(["python", "-P", "-m", *words])
            client.submit_job(entrypoint=entrypoint, runtime_env=runtime_env, submission_id=name)
    return Job(client, address, name)


class Job:
    def __init__(self, client: JobSubmissionClient, address: str, name: str) -> None:
        self._client, self._address, self.name = client, address, name
        self._log_chunks: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        """Parts of the log, each with its offset, since a new connection starts from the top."""
        self._shown = 0

    @property
    def commands(self) -> str:
        where = f"--address {shlex.quote(self._address)} {self.name}"
        return f"  to follow it: ray job logs --follow {where}\n  to stop it:   ray job stop {where}"

    def follow(self, show: Callable[[str], None]) -> int:
        """Show the log until the job ends, and give its exit status."""
        tail: threading.Thread | None = None
        while not (details := self._with_retries(self._client.get_job_info)).status.is_terminal():
            if not (tail and tail.is_alive()):
                tail = threading.Thread(target=self._tail, name="covey-job-log", daemon=True)
                tail.start()
            time.sleep(0.5)
            self._show_new_output(show)
        self._log_chunks.put((0, self._with_retries(self._client.get_job_logs)))
        self._show_new_output(show)
        return _exit_status(details)

    def _with_retries(self, ask: Callable[[str], Any]) -> Any:
        deadline = time.monotonic() + OUTAGE_SECONDS
        with _explained(
            self._address, CoveyError, "Lost sight of the job", f"It may go on.\n{self.commands}"
        ):
            while True:
                try:
                    return ask(self.name)
                except _REQUEST_ERRORS as error:
                    if isinstance(error, AuthenticationError) or time.monotonic() > deadline:
                        raise
                time.sleep(2)

    def _tail(self) -> None:
        async def read() -> None:
            offset = 0
            async for text in self._client.tail_job_logs(self.name):
                self._log_chunks.put((offset, text))
                offset += len(text)

        try:
            asyncio.run(read())
        except Exception as error:  # It is started again, and the whole log is fetched at the end anyway.
            log.debug("The stream of the log broke off: %r.", error)
            time.sleep(2)

    def _show_new_output(self, show: Callable[[str], None]) -> None:
        while not self._log_chunks.empty():
            offset, text = self._log_chunks.get()
            if news := text[max(0, self._shown - offset) :]:
                show(news)
                self._shown += len(news)


def _exit_status(details: JobDetails) -> int:
    if details.status == JobStatus.SUCCEEDED:
        return 0
    if details.status == JobStatus.STOPPED:
        return 128 + signal.SIGTERM
    if not details.driver_exit_code:
        raise CoveyError(f"The job {details.submission_id} failed: {details.message}")
    code = int(details.driver_exit_code)
    return code if code > 0 else 128 - code
