"""Covey as the entrypoint of a Ray job, however that was submitted."""

import logging
import os

from covey.cluster.hosting import ray_internals
from covey.cluster.rundir.storage import LocalStorage, Storage
from covey.common.references import job_folder_of

log = logging.getLogger("covey")

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
STOP_SECONDS = 600
"""Between a stop's SIGTERM and its SIGKILL. Ray's 3 s may be too short for a round and a checkpoint."""

VANISHING = (
    "The run directory lies in the job's working directory, which Ray deletes after the job. To keep the "
    "run, give --dir a URI such as s3://bucket/runs/a, or an absolute path on a lasting disk of the head."
)


def is_job() -> bool:
    """RAY_ADDRESS alone does not tell: people keep it set in their shells."""
    return ray_internals.JOB_CONFIG in os.environ and "RAY_ADDRESS" in os.environ


def warn_if_vanishing(storage: Storage) -> None:
    if isinstance(storage, LocalStorage) and job_folder_of(storage.root.resolve()):
        log.warning(VANISHING)


def ask_for_time_to_stop() -> None:
    """The job's supervisor reads the setting when the stop comes, so it can be given after the submission."""
    if STOP_WAIT in os.environ or ray_internals.set_in_job_supervisor({STOP_WAIT: str(STOP_SECONDS)}):
        return
    log.warning(
        "Stopping this job leaves only 3 s for a last checkpoint, since covey could not ask Ray for more. "
        "Set %s in the env_vars of the job's runtime env.",
        STOP_WAIT,
    )
