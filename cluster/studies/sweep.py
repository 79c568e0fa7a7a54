"""A sweep from its folder to its result."""

import collections
import logging
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from covey.cluster.checkpoints.changes import changes
from covey.cluster.hosting.connect import cluster_address
from covey.cluster.hosting.job import is_job, warn_if_vanishing
from covey.cluster.hosting.joining import joined
from covey.cluster.hosting.local_ray import caller_has_ray, environment, local_ray
from covey.cluster.hosting.resources import total
from covey.cluster.observers.events import RunInfo
from covey.cluster.observers.trackers.tracker import Tracker
from covey.cluster.planning.merging import with_inherited
from covey.cluster.planning.run_config import IMMATERIAL, RunConfig
from covey.cluster.rundir.claim import Claim, claim_existing, claim_folder, require_empty, writing_to
from covey.cluster.rundir.lock import LOCK
from covey.cluster.rundir.logs import logging_to
from covey.cluster.rundir.storage import LocalStorage, Storage, open_storage
from covey.cluster.studies.comparison import Comparison, compare_runs
from covey.cluster.studies.differences import flattened
from covey.cluster.studies.folder import LOG, STOPS, SWEEP, Stops, is_sweep, read_sweep, write_sweep
from covey.cluster.studies.runs import SavedRun, read_runs
from covey.cluster.studies.trials import SweepPlan, Trial, plan_sweep, trial_demands
from covey.common.cores import usable_cores
from covey.common.errors import ConfigError, require_extra
from covey.common.interrupts import Interrupter, Signals
from covey.common.locations import as_argument, split_query
from covey.common.metrics import Metric
from covey.common.settings import having, plain

log = logging.getLogger("covey")

_NO_IDLE_WORKERS = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
"""Tune gives each trial a runtime env, so it could not use a process that Ray has started ahead."""


@dataclass(frozen=True)
class SweepResult:
    dir: str
    state: Literal["finished", "stopped"]
    failed: dict[str, str]
    """The trials that failed, by their folder's name, each with why."""
    stopped_early: dict[str, str]
    """The trials that were stopped for a poor score, each with why."""
    comparison: Comparison


def run_sweep(
    given: Mapping[str, Any], resume: bool, metrics: Sequence[Metric], interrupter: Interrupter | None
) -> SweepResult:
    require_extra("A sweep", "tune", "pandas", "fsspec")
    if not isinstance(given.get("dir"), str) or not given["dir"]:
        raise ConfigError("A sweep needs a dir for its runs, as in --dir runs/study.")
    storage = open_storage(given["dir"])
    plan, resume_command = _plan(storage, given, resume, metrics), _resume_command(storage)
    own, outside = Interrupter(), interrupter or Interrupter()

    def stop_reason() -> str | None:
        return own.reason or outside.reason

    with ExitStack() as stack:
        signals = Signals(own)
        stack.enter_context(signals.handled())
        claim, stops = _open(storage, plan, stack)
        runs = _runs_by_name(given["dir"])
        finished = {trial.name for trial in plan.trials} & {
            name for name, run in runs.items() if run.status["state"] == "finished"
        }
        failed: dict[str, str] = {}
        waiting = plan.waiting(finished, stops.early)
        to_run = {trial.name for trial in waiting}
        for tracker, name in _behind([trial for trial in plan.trials if trial.name not in to_run], runs):
            if not stop_reason():  # A trial that will run again sends its own.
                _send_backlog(tracker, name, runs[name])
        if waiting and not stop_reason():
            with _hosted(plan, waiting, resume_command) as plan:
                signals.install()  # Joining a cluster has replaced them.
                from covey.cluster.studies.tuning import Supervisor

                some = f"{len(waiting)} more of " if len(waiting) < len(plan.trials) else ""
                at_once = f", {plan.config.parallel} at a time" if plan.config.parallel else ""
                log.info("Sweeping %s%d runs%s, in %s", some, len(plan.trials), at_once, storage.location)
                location = str(storage.root) if isinstance(storage, LocalStorage) else given["dir"]
                Supervisor(plan, claim, location, stops, stop_reason, finished, failed).run(runs)
        is_done = all(trial.name in failed for trial in plan.waiting(finished, stops.early))
        runs = _runs_by_name(given["dir"])
        comparison = compare_runs(list(runs.values()))
        result = SweepResult(
            storage.location, "finished" if is_done else "stopped", failed, stops.early, comparison
        )
        _conclude(result, len(finished), plan.host.progress, resume_command)
        for tracker, count in collections.Counter(name for name, _ in _behind(plan.trials, runs)).items():
            log.warning(
                "%s lacks reports of %d of the %d runs. Once it takes them, send the rest with: %s",
                *(tracker, count, len(runs), resume_command),
            )
    return result


def _runs_by_name(location: str) -> dict[str, SavedRun]:
    return {os.path.basename(split_query(run.dir)[0]): run for run in read_runs(location)}


def _behind(trials: Sequence[Trial], runs: Mapping[str, SavedRun]) -> Iterator[tuple[str, str]]:
    """Each tracker that lacks reports of a trial, with that trial's name."""
    for trial in trials:
        for tracker in dict.fromkeys(trial.run.track) if trial.name in runs else ():
            try:
                if Tracker(tracker, runs[trial.name].storage, runs[trial.name].reports).is_behind:
                    yield tracker, trial.name
            except ConfigError as error:
                log.warning("%s: %s", trial.name, error)


def _send_backlog(name: str, trial: str, run: SavedRun) -> None:
    log.info("Sending %s the rest of %s.", name, trial)
    try:
        with ExitStack() as stack:
            claim_existing(run.storage, stack)
            tracker = Tracker(name, run.storage, run.reports)
            tracker.on_start(RunInfo(run.dir, run.config, lambda reason: None))
            tracker.on_rewind(run.status["steps"])
            tracker.end(run.status["state"])
    except ConfigError as error:  # The user has resumed that one run, say.
        log.warning("%s: %s", trial, error)


def _plan(storage: Storage, given: Mapping[str, Any], resume: bool, metrics: Sequence[Metric]) -> SweepPlan:
    if not is_sweep(storage):
        require_empty(storage)
        if resume and not given.keys() & {"seeds", "vary"}:
            raise ConfigError(
                f"{storage.location} holds no sweep to resume. Give the --dir of `covey sweep`."
            )
        return plan_sweep(given, metrics)
    if not resume:
        raise ConfigError(
            f"{storage.location} already holds a sweep, and covey never overwrites one. Go on with "
            f"`{_resume_command(storage)}`, or choose another dir."
        )
    saved = read_sweep(storage)
    if is_job() or caller_has_ray():  # The cluster at hand takes the place of the last one.
        saved.pop("address", None)
    plan = plan_sweep(with_inherited(given, saved), metrics)
    before = flattened(
        {name: value for name, value in saved.items() if name not in type(plan.config).model_fields}
    )
    varied = {"varied": sorted(flattened(saved.get("vary", {})))}, {"varied": sorted(plan.vary)}
    for change in (changes(*varied) | changes(before, flattened(plan.shared))).values():
        if change.name not in having(RunConfig, IMMATERIAL):
            raise ConfigError(
                f"Cannot resume: {change}. A sweep can take more seeds, values and trials. For anything "
                "else, start a new one, and give `covey compare` both."
            )
    return plan


def _open(storage: Storage, plan: SweepPlan, stack: ExitStack) -> tuple[Claim, Stops]:
    claim = claim_folder(storage, stack)
    stops = Stops(Stops.read(storage).early if plan.config.stops_early else {})
    stack.enter_context(_gone_if_refused(storage))
    host = {
        name: getattr(plan.host, name)
        for name in {"address", "wait_for_resources"} & plan.host.model_fields_set
    }
    with writing_to(storage, ConfigError):
        write_sweep(storage, plain(plan.shared | host | plan.config.values() | {"vary": plan.vary}))
        stops.write(storage)
    stack.enter_context(logging_to(storage, LOG, plan.host.progress))
    warn_if_vanishing(storage)
    for warning in plan.warnings:
        log.warning("%s", warning)
    return claim, stops


@contextmanager
def _gone_if_refused(storage: Storage) -> Iterator[None]:
    """A sweep that was refused before its first trial leaves room for the corrected command."""
    is_new = not is_sweep(storage)
    try:
        yield
    except ConfigError:
        if is_new and storage.is_empty(but={SWEEP, STOPS, LOG, LOCK}):
            for name in (SWEEP, STOPS, LOG):
                storage.delete(name)
        raise


@contextmanager
def _hosted(plan: SweepPlan, trials: Sequence[Trial], resume_command: str) -> Iterator[SweepPlan]:
    """Connects to a Ray. On a private one, the plan that it yields has `parallel` decided."""
    if caller_has_ray():
        yield plan
    elif address := cluster_address(plan.host):
        with joined(address):
            yield plan
    else:
        needs = [total(trial_demands(trial.run, gpu_share=0)) for trial in trials]
        most = {name: max(need.get(name, 0) for need in needs) for each in needs for name in each}
        cpus = max(1, math.ceil(most.get("CPU", 1)))
        parallel = min(len(trials), plan.config.parallel or max(1, usable_cores() // cpus))
        needed = {name: amount * parallel for name, amount in most.items()}
        crash = f"Error: The sweep was killed, or Ray died and ended it. Continue with: {resume_command}"
        with environment(_NO_IDLE_WORKERS), local_ray(cpus * parallel, needed, crash):
            yield replace(plan, config=plan.config.replace(parallel=parallel))


def _resume_command(storage: Storage) -> str:
    return shlex.join(["covey", "resume", as_argument(storage.location)])


def _conclude(result: SweepResult, finished: int, progress: bool, resume_command: str) -> None:
    if progress and result.comparison.groups:
        print(result.comparison, flush=True)
    counts = {"finished": finished, "stopped early": len(result.stopped_early), "failed": len(result.failed)}
    tally = ", ".join(f"{count} {what}" for what, count in counts.items() if count or what == "finished")
    log.info("The sweep has %s. Runs: %s.", result.state, tally)
    for name, reason in result.failed.items():
        log.warning("%s failed: %s", name, reason)
    if result.state == "stopped":
        log.info("Continue with: %s", resume_command)
    elif result.failed:
        log.info("Try those again with: %s", resume_command)
    else:
        log.info("Plot it with: covey compare %s --plot curves.png", shlex.quote(as_argument(result.dir)))
