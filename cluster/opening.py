"""Opening a run, new or saved: every refusal comes before anything is written or started."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from covey.cluster.checkpoints.changes import changed_settings, changes, require_resumable
from covey.cluster.checkpoints.find import FoundCheckpoint, find_checkpoint
from covey.cluster.hosting.connect import preflight
from covey.cluster.hosting.job import is_job, warn_if_vanishing
from covey.cluster.hosting.local_ray import caller_has_ray
from covey.cluster.lifecycle import open_log
from covey.cluster.observers.trackers.tracker import require_trackers
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.training import initial_weights, plan
from covey.cluster.rundir.claim import Claim, claim_existing, claim_new
from covey.cluster.rundir.manifest import committed
from covey.cluster.rundir.reading import is_run, read_whole_config, refuse_to_resume_a_fit
from covey.cluster.rundir.storage import Storage, open_storage
from covey.common.errors import ConfigError
from covey.common.metrics import Metric
from covey.learners.algorithm import Progress
from covey.learners.registry import algorithm_name, find_algorithm

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Opened:
    experiment: Experiment
    claim: Claim
    found: FoundCheckpoint | None = None
    is_complete: bool = False
    """Whether the saved run has already done what is asked."""


def open_training(
    given: Mapping[str, Any], resume: bool, from_step: int | None, metrics: Sequence[Metric], stack: ExitStack
) -> Opened:
    """The lock and the log are closed with `stack`."""
    if resume and not given.get("dir"):
        raise ConfigError("resume needs dir, to know which run to continue.")
    if resume and is_run(storage := open_storage(given["dir"])):
        return _reopen(storage, given, from_step, metrics, stack)
    experiment = plan(given, metrics=metrics)
    initial_weights(experiment)  # Only to check them. The driver reads them again.
    preflight(experiment)
    require_trackers(experiment.run.track)
    names = (algorithm_name(type(experiment.algorithm)).rpartition(":")[2], experiment.recipe.source.name)
    claim = claim_new(experiment.run.dir, names, experiment.stored(), stack)
    open_log(claim, experiment, stack)
    _warn_of_idle_steps(experiment)
    for warning in experiment.warnings:
        log.warning(warning)
    warn_if_vanishing(claim.storage)
    return Opened(experiment, claim)


def _reopen(
    storage: Storage,
    given: Mapping[str, Any],
    from_step: int | None,
    metrics: Sequence[Metric],
    stack: ExitStack,
) -> Opened:
    claim = claim_existing(storage, stack)
    before = saved_settings(storage, given)
    experiment = plan(given, before, metrics)
    preflight(experiment)
    require_trackers(experiment.run.track)
    open_log(claim, experiment, stack)
    warn_if_vanishing(storage)
    found = find_checkpoint(storage, experiment.run.checkpoint_replay, from_step)
    if found is None:
        log.info("The run has no checkpoint yet, so it starts over.")
        return Opened(experiment, claim)

    saved, budget = found.manifest, experiment.run.steps
    require_resumable(saved, experiment)
    changed = changed_settings(saved, experiment)
    if budget < saved.steps and budget != before.get("steps"):
        raise ConfigError(
            f"The run is already at step {saved.steps:,}, beyond the total budget, steps = {budget:,}."
        )
    is_done = budget <= saved.steps or (saved.passed and not changed.keys() & {"steps", "stop_at_return"})
    if is_done and not saved.awaits_score and found.place == committed(storage)[-1]:
        return Opened(experiment, claim, found=found, is_complete=True)
    for name in experiment.algorithm.initial_settings:
        if name in changed:
            log.warning("%s only says how a new run starts. This one goes on from what it has learned.", name)
    if not is_done:
        experiment = _with_positive_rate(experiment, saved.steps, "learning_rate" in changed)
    log.info("Resuming from step %s.", f"{saved.steps:,}")
    for change in changed.values():
        log.log(
            logging.INFO if change.keeps_exact and change.name != "progress" else logging.DEBUG, "%s.", change
        )
    _warn_of_idle_steps(experiment)
    return Opened(experiment, claim, found=found)


def saved_settings(storage: Storage, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config that a training run goes on with."""
    saved = read_whole_config(storage)
    refuse_to_resume_a_fit(saved, storage.location)
    if is_job() or caller_has_ray():  # The cluster at hand takes the place of the run's last one.
        saved.pop("address", None)
    _require_same_algorithm(saved, given)
    return saved


def _require_same_algorithm(config: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Checked first, since the saved settings would make no sense to another algorithm."""
    if "algorithm" in given:
        now = {"algorithm": algorithm_name(find_algorithm(given["algorithm"]))}
        for change in changes({"algorithm": config.get("algorithm")}, now).values():
            raise ConfigError(f"Cannot resume: {change}. Start a new run to change it.")


def _rate_at(experiment: Experiment, steps: int) -> float:
    return experiment.algorithm.rate(Progress(steps, 0, experiment.run.anneal_steps or experiment.run.steps))


def _with_positive_rate(experiment: Experiment, steps: int, has_new_rate: bool) -> Experiment:
    if _rate_at(experiment, steps) > 0:
        return experiment
    if not has_new_rate:
        raise ConfigError(
            f"The learning rate reached 0 at step {experiment.run.anneal_steps:,}, so more steps would teach "
            "nothing. Give a new learning_rate, or a longer anneal_steps."
        )
    # Annealed values stay where they are, except for those that have reached 0.
    spent = {
        name: 1.0 for name, value in experiment.algorithm if re.fullmatch("anneal_.*_to", name) and value == 0
    }
    return replace(experiment, algorithm=experiment.algorithm.replace(**spent))


def _warn_of_idle_steps(experiment: Experiment) -> None:
    run, replay = experiment.run, experiment.algorithm.replay()
    if _rate_at(experiment, run.steps - 1) == 0:
        log.warning(
            "The learning rate reaches 0 at step %s, before the budget ends. Raise anneal_steps.",
            f"{run.anneal_steps:,}",
        )
    if replay and replay.warmup * replay.steps_per_insert >= run.steps:
        log.warning("The warm-up takes the whole budget, so nothing will be learned. Raise steps.")
