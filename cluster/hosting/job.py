"""Covey as the entrypoint of a Ray job, however that was submitted."""

import json
import logging
import os
from typing import Any

from covey.cluster.rundir.storage import LocalStorage, Storage
from covey.common.references import job_folder_of

log = logging.getLogger("covey")

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
STOP_SECONDS = 600
"""Between a stop's SIGTERM and its SIGKILL. Ray's own 3 s may not see a round and a checkpoint through."""

VANISHING = (
    "The run directory lies in the job's working directory, which Ray deletes after the job. To keep the "
    "run, give --dir a URI such as s3://bucket/runs/a, or an absolute path on a lasting disk of the head."
)


def is_job() -> bool:
    """RAY_ADDRESS alone does not tell: people keep it set in their shells."""
    return _JOB_CONFIG in os.environ and "RAY_ADDRESS" in os.environ


def warn_if_vanishing(storage: Storage) -> None:
    if isinstance(storage, LocalStorage) and job_folder_of(storage.root.resolve()):
        log.warning(VANISHING)


def ask_for_time_to_stop() -> None:
    """The job's supervisor reads the setting when the stop comes, so it can be given after the submission."""
    if STOP_WAIT in os.environ:
        return
    import ray

    try:
        from ray.dashboard.modules.job import common

        job = json.loads(os.environ[_JOB_CONFIG])["metadata"][common.JOB_ID_METADATA_KEY]
        name = common.JOB_ACTOR_NAME_TEMPLATE.format(job_id=job)
        supervisor: Any = ray.get_actor(name, common.SUPERVISOR_ACTOR_RAY_NAMESPACE)
        setting = {STOP_WAIT: str(STOP_SECONDS)}
        ray.get(supervisor.__ray_call__.remote(lambda _: os.environ.update(setting)), timeout=30)
    except (ImportError, AttributeError, LookupError, ValueError, ray.exceptions.RayError) as error:
        log.warning(
            "Stopping this job leaves 3 s for a last checkpoint, since more could not be asked for (%r). "
            "Set %s in the env_vars of the job's runtime env.",
            error,
            STOP_WAIT,
        )
