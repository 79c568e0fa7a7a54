"""Opening a run, new or saved: every refusal comes before anything is written or started."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from covey.cluster.checkpoints.changes import changed_settings, changes, require_resumable
from covey.cluster.checkpoints.find import FoundCheckpoint, find_checkpoint
from covey.cluster.checkpoints.records import read_commands
from covey.cluster.checkpoints.start import Start, start_again
from covey.cluster.hosting.connect import preflight
from covey.cluster.hosting.job import is_job, warn_if_vanishing
from covey.cluster.hosting.local_ray import caller_has_ray
from covey.cluster.lifecycle import open_log
from covey.cluster.observers.trackers.tracker import require_trackers
from covey.cluster.planning.commands import steered_settings
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.idle_steps import learning_throughout, with_constant_rate
from covey.cluster.planning.training import plan
from covey.cluster.rundir.claim import Claim, claim_existing, claim_new
from covey.cluster.rundir.manifest import committed
from covey.cluster.rundir.reading import is_run, read_whole_config, refuse_to_resume_a_fit
from covey.cluster.rundir.storage import Storage, open_storage
from covey.common.errors import ConfigError
from covey.common.metrics import Metric
from covey.common.state import Columns
from covey.learners.registry import algorithm_name, find_algorithm, name_of

log = logging.getLogger("covey")

InitialWeights = Callable[[Experiment], Columns]
"""Gives a new run its weights, in place of `init_from`."""


@dataclass(frozen=True)
class Opened:
    experiment: Experiment
    claim: Claim
    found: FoundCheckpoint | None = None
    start: Start | None = None
    """For a run that has no checkpoint."""
    is_complete: bool = False
    """Whether the saved run has already done what is asked."""


def open_training(
    given: Mapping[str, Any],
    resume: bool,
    from_step: int | None,
    metrics: Sequence[Metric],
    stack: ExitStack,
    weights: InitialWeights | None = None,
) -> Opened:
    """The lock and the log are closed with `stack`."""
    if resume and not given.get("dir"):
        raise ConfigError("resume needs dir, to know which run to continue.")
    if resume and is_run(storage := open_storage(given["dir"])):
        return _reopen(storage, given, from_step, metrics, stack)
    experiment = plan(given, metrics=metrics)
    stack.callback(experiment.recipe.source.close)
    experiment = learning_throughout(experiment, given)
    start = Start.of(experiment, weights(experiment) if weights else None)
    preflight(experiment)
    require_trackers(experiment.run.track)
    names = (name_of(experiment.algorithm).rpartition(":")[2], experiment.recipe.source.name)
    claim = claim_new(experiment.run.dir, names, experiment.stored(), stack)
    open_log(claim, experiment, stack)
    _warn(experiment)
    warn_if_vanishing(claim.storage)
    return Opened(experiment, claim, start=start)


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
    stack.callback(experiment.recipe.source.close)
    preflight(experiment)
    require_trackers(experiment.run.track)
    open_log(claim, experiment, stack)
    warn_if_vanishing(storage)
    found = find_checkpoint(storage, experiment.run.checkpoint_replay, from_step)
    if found is None:
        log.info("The run has no checkpoint yet, so it starts over.")
        _warn(experiment := learning_throughout(experiment, given))
        return Opened(experiment, claim, start=start_again(storage, experiment, before))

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
        if "learning_rate" in changed:
            experiment = with_constant_rate(experiment, saved.steps)
        steered = steered_settings(read_commands(storage, saved, found.contents))
        in_force = {name: value for name, value in steered.items() if name not in changed}
        experiment = learning_throughout(experiment, given, in_force)
    log.info("Resuming from step %s.", f"{saved.steps:,}")
    for change in changed.values():
        is_news = change.keeps_exact and change.name != "progress"  # The driver tells of the others.
        log.log(logging.INFO if is_news else logging.DEBUG, "%s.", change)
    _warn(experiment)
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


def _warn(experiment: Experiment) -> None:
    for note in experiment.notes:
        log.info(note)
    for warning in experiment.warnings:
        log.warning(warning)
