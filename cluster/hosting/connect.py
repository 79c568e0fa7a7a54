"""Choosing where a run's workers live, and checking that they fit there."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import cloudpickle

from covey.cluster.hosting.job import is_job
from covey.cluster.hosting.joining import joined, require_address
from covey.cluster.hosting.local_ray import caller_has_ray, environment, fixed_hash_seed, local_ray
from covey.cluster.hosting.resources import demands, total
from covey.cluster.hosting.user_code import UserCode
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import shards_join_actor
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.sizes import require_fits
from covey.cluster.workers.runtime import InlineRuntime, Runtime
from covey.common.cores import usable_cores
from covey.common.errors import ConfigError

log = logging.getLogger("covey")


def preflight(experiment: Experiment, is_sent: bool = False) -> None:
    """Makes the checks that need no running Ray. `is_sent` says that other machines will train it."""
    run = experiment.run
    if run.address:
        require_address(run.address)
    demands(run, cluster_has_gpu=False)
    is_local = not is_sent and (run.inline or not has_cluster(run))
    require_fits(experiment, on_this_machine=is_local)
    for setting, instead in (("device", "'auto' or 'cpu'"), ("actor_device", "'cpu'")):
        if is_local and getattr(run, setting) == "cuda":
            import torch

            if not torch.cuda.is_available():
                raise ConfigError(
                    f"{setting} = 'cuda' needs 1 GPU, and torch finds none on this machine. Use {instead}."
                )
    if not run.inline:
        require_picklable(experiment, "the workers", "; or train inline")


def require_picklable(value: object, receiver: str, other_fix: str = "") -> None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"The env, network or a metric cannot be sent to {receiver}: {error}. Create files, locks and "
            f"connections inside the env, not in what its factory refers to{other_fix}."
        ) from None


def cluster_address(run: RunConfig) -> str | None:
    """The cluster to join, if any. A job can drive only the one that it runs on."""
    if run.address == "local":
        return None
    return os.environ["RAY_ADDRESS"] if is_job() else run.address or None


def has_cluster(run: RunConfig) -> bool:
    """Whether there is a Ray to use, so that covey starts no private one."""
    return bool(cluster_address(run) or caller_has_ray())


def connect(
    run: RunConfig, resume_command: str | None = None, stop_reason: Callable[[], str | None] = lambda: None
) -> Runtime:
    """`resume_command` is shown to the user if Ray itself dies. `stop_reason` ends a wait for room."""
    if run.inline:
        return InlineRuntime()
    code, advice = UserCode(), f"Continue with: {resume_command}" if resume_command else "Try again."
    with ExitStack() as stack:
        # A rollback drops calls that have failed, and Ray would print each one's error.
        quiet = "RAY_IGNORE_UNHANDLED_ERRORS"
        stack.enter_context(environment({quiet: os.environ.get(quiet, "1")}))
        worker_variables, is_private = fixed_hash_seed(), False
        if caller_has_ray():
            pass
        elif address := cluster_address(run):
            stack.enter_context(joined(address, stop_reason))
        else:
            if run.learners > 1 and not run.learner_processes:  # A private Ray declares what it is told to.
                run = run.replace(learner_processes=max(1, usable_cores() // (run.learner_threads or 1)))
            stack.enter_context(_private_ray(run, advice))
            # They inherit the variables. A runtime env would start each process anew.
            worker_variables, is_private = {}, True
        from covey.cluster.hosting.node_health import NodeHealth
        from covey.cluster.hosting.placement import ElasticPlacement, FixedPlacement
        from covey.cluster.hosting.ray_runtime import RayRuntime
        from covey.cluster.hosting.reservation import callers_group, reserved

        health = NodeHealth(advice, stop_reason)
        reservation = stack.enter_context(reserved(run, health, stop_reason))
        is_fixed = is_private or callers_group()
        placement = (
            FixedPlacement(run, reservation, is_private)
            if is_fixed
            else ElasticPlacement(run, reservation, health)
        )
        stack.callback(placement.close)
        return RayRuntime(placement, code, worker_variables, health, stack.pop_all(), run)


def _private_ray(run: RunConfig, advice: str) -> AbstractContextManager[None]:
    if os.environ.get("RAY_ADDRESS") and not run.address:
        log.warning("RAY_ADDRESS is set, but this run stays on this machine. --address joins a cluster.")
    needed = total(demands(run, cluster_has_gpu=False))
    # Ray starts a process ahead for each CPU, so one for each worker lets them start side by side.
    processes, learners = run.first_processes, run.most_learner_processes
    shards = 0 if shards_join_actor(run, processes, learners, usable_cores()) else run.shards or 0
    workers = learners + (0 if run.single_instance else processes + shards + bool(run.eval_every))
    crash = f"Error: The run's process was killed, or Ray died and ended it. Checkpoints are safe. {advice}"
    return local_ray(max(workers, math.ceil(needed.get("CPU", 0))), needed, crash)
