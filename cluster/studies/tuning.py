"""Running trials on Ray Tune: their resources, early stopping, and a stop that leaves each a checkpoint."""

import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import cloudpickle
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from covey.cluster.hosting.job import STOP_SECONDS, is_job
from covey.cluster.hosting.local_ray import environment, fixed_hash_seed
from covey.cluster.hosting.ray_internals import running_tune
from covey.cluster.hosting.resources import bundles_of, shortage
from covey.cluster.hosting.submission.credentials import variables_in
from covey.cluster.hosting.user_code import UserCode
from covey.cluster.observers.display import number
from covey.cluster.rundir.claim import Claim
from covey.cluster.schedules.evaluations import RETURN_TAG
from covey.cluster.studies.folder import Stops
from covey.cluster.studies.runs import SavedRun
from covey.cluster.studies.trainable import SweepContext, TrialProcess
from covey.cluster.studies.trials import SweepPlan, Trial, trial_demands
from covey.common.errors import ConfigError
from covey.common.trust import trusts_all

log = logging.getLogger("covey")

LINE_EVERY = 15.0
PLACING_SECONDS = 300.0
"""How long Ray may take to start a trial while none is running."""
MAX_RESTARTS = 2
MAX_WARNINGS = 5
"""The most warnings of one trial that the sweep shows."""

_TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",  # A sweep is resumed from its runs, and not from Tune's pickles.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner at any verbosity.
}


class EarlyStopping:
    """Tune's ASHA, keyed by trial name, so that a resumed sweep can replay the earlier scores into it."""

    def __init__(self) -> None:
        # In percent of the budget. The rungs are at 25 and 50.
        self._scheduler: Any = ASHAScheduler(
            "percent", "score", "max", max_t=99, grace_period=25, reduction_factor=2, stop_last_trials=False
        )
        self._known: set[str] = set()

    def verdict(self, trial: Trial, scores: Iterable[tuple[int, float]]) -> str | None:
        """Why the trial should stop, if it should."""
        stand_in = SimpleNamespace(trial_id=trial.name)
        if trial.name not in self._known:
            self._known.add(trial.name)
            self._scheduler.on_trial_add(None, stand_in)
        for steps, score in scores:
            result = {"percent": 100 * steps / trial.run.steps, "score": score}
            if self._scheduler.on_trial_result(None, stand_in, result) == TrialScheduler.STOP:
                return f"its score of {number(score)} at step {steps:,} was below the median of other trials"
        return None


@dataclass(eq=False)
class Supervisor(tune.Callback, tune.Stopper):
    """Starts trials, takes their reports, and tells them when to stop."""

    plan: SweepPlan
    claim: Claim
    location: str
    """The sweep's folder as a trial opens it: from any directory, and with its password."""
    stops: Stops
    stop_reason: Callable[[], str | None]
    finished: set[str]
    failed: dict[str, str]
    _early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    _judged: set[str] = field(default_factory=set)
    """The trials that may be stopped early."""
    _live: dict[str, int] = field(default_factory=dict)
    """The steps of each trial that is running."""
    _awaited: set[str] = field(default_factory=set)
    _warned: dict[str, str] = field(default_factory=dict)
    """Each warning that has been shown, with the trial that gave it first."""

    def run(self, earlier: Mapping[str, SavedRun]) -> None:
        """`earlier` has the runs of the trials that have begun before."""
        first_seed = self.plan.trials[0].settings["seed"]
        for trial in self.plan.trials if self.plan.config.stops_early else ():
            if trial.settings["seed"] == first_seed:  # Stopping some seeds of a group would bias its mean.
                self._judged.add(trial.name)
                if trial.name in earlier:
                    self._early_stopping.verdict(trial, earlier[trial.name].series(RETURN_TAG).items())
        for is_judged in (True, False):
            waiting = self.plan.waiting(self.finished, self.stops.early)
            trials = [trial for trial in waiting if (trial.name in self._judged) == is_judged]
            if trials and not self.stops.all:
                self._tune(trials)

    def _tune(self, trials: Sequence[Trial]) -> None:
        self._trials, self._deadline, self._line_due = trials, math.inf, time.monotonic() + LINE_EVERY
        groups = _bundles(trials, self.plan)
        pickled = {
            place: (trial.name, cloudpickle.dumps((trial.settings, self.plan.metrics)))
            for place, trial in enumerate(trials)
        }
        secrets = {name: os.environ[name] for name in variables_in([trial.settings for trial in trials])}
        sweep = SweepContext(
            self.location, None if is_job() else os.getcwd(), UserCode(), pickled, trusts_all(), secrets
        )
        trainable = tune.with_parameters(TrialProcess, sweep=sweep)
        with _quiet_tune() as folder:
            tune.run(
                tune.with_resources(
                    trainable, lambda config: tune.PlacementGroupFactory(groups[config["trial"]])
                ),
                config={"trial": tune.grid_search(list(pickled))},
                name=os.path.basename(folder),
                storage_path=folder,
                max_concurrent_trials=self.plan.config.parallel,
                max_failures=MAX_RESTARTS,
                raise_on_failed_trial=False,
                callbacks=[self],
                stop=self,
                verbose=0,
            )

    def _ours(self, trial: Any) -> Trial:
        return self._trials[int(trial.config["trial"])]

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._live[self._ours(trial).name] = 0

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._live.pop(name := self._ours(trial).name, None)
        if not self.stop_reason():  # A scheduler's SIGTERM often reaches the trials too.
            log.warning("The process of %s was lost. It goes on from its last checkpoint.", name)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        log.debug("Ray says of %s: %s", self._ours(trial).name, trial.get_error())
        why = f"Its process was lost {MAX_RESTARTS + 1} times. Its env may crash it, or memory may run out."
        self._ended(self._ours(trial), "failed", why)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        trial = self._ours(trial)
        self._live[trial.name] = result.get("steps", 0)
        for warning in result.get("warnings", ()):
            self._warn(trial, warning.partition("\nTraceback")[0])
        if trial.name in self._judged and trial.name not in self.stops.early:
            verdict = self._early_stopping.verdict(trial, result.get("scores", ()))
            if verdict and not result["done"]:
                self.stops.early[trial.name] = verdict
                self.stops.write(self.claim.storage)
        if result["done"]:
            self._ended(trial, result["state"], result["reason"])

    def _warn(self, trial: Trial, warning: str) -> None:
        shown = list(self._warned.values()).count(trial.name)
        if warning in self._warned or warning in self.plan.warnings or shown >= MAX_WARNINGS:
            log.debug("%s: %s", trial.name, warning)
            return
        self._warned[warning] = trial.name
        log.warning("%s: %s%s", trial.name, warning, " Its log has any more." * (shown + 1 == MAX_WARNINGS))

    def _ended(self, trial: Trial, state: str, reason: str) -> None:
        self._live.pop(trial.name, None)
        if state == "failed":
            self.failed[trial.name] = reason
            log.warning("%s failed, and the sweep goes on: %s", trial.name, reason)
        elif state == "finished":
            self.finished.add(trial.name)
            if self.stops.early.pop(trial.name, None):  # The verdict came too late.
                self.stops.write(self.claim.storage)
            log.info("%s has finished.", trial.name)
        elif trial.name in self.stops.early:
            log.info("%s was stopped early: %s.", trial.name, reason)

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its stopper into a snapshot, which nothing reads."""
        return {}

    def __call__(self, trial_id: str, result: Any) -> bool:
        """Whether Tune should end this trial. It never should, since trials stop themselves."""
        return False

    def stop_all(self) -> bool:
        """Tune asks this several times a second."""
        self.claim.require_held()
        now = time.monotonic()
        if self.stops.all:  # Trials that start from here on end at once, and are not waited for.
            return not self._awaited & self._live.keys() or now > self._deadline
        if reason := self.stop_reason():
            log.info("Stopping, once each running trial has saved a checkpoint.")
            self._awaited, self._deadline, self.stops.all = set(self._live), now + STOP_SECONDS, reason
            self.stops.write(self.claim.storage)
            return False
        patience = max(PLACING_SECONDS, self.plan.host.wait_for_resources)
        self._deadline = math.inf if self._live else min(self._deadline, now + patience)
        if now > self._deadline:
            raise ConfigError(
                f"The cluster has had no room for a trial for {patience:g} s. Resume the sweep when it has, "
                "or raise wait_for_resources."
            )
        if now >= self._line_due and self._live:
            self._line_due = now + LINE_EVERY
            budgets = {trial.name: trial.run.steps for trial in self.plan.trials}
            shares = sorted(min(1, steps / budgets[name]) for name, steps in self._live.items())
            span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (shares[0], shares[-1])))
            counts = len(self.finished), len(budgets), len(self._live)
            log.info("%d of %d runs finished | %d running, at %s", *counts, span)
        return False


def _bundles(trials: Sequence[Trial], plan: SweepPlan) -> list[list[dict[str, float]]]:
    """For each trial, the bundles of its placement group. The first is that of its own process."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    gpus, groups = sum(node.get("GPU", 0) for node in nodes), []
    gpu_share = math.floor(100 / math.ceil((plan.config.parallel or 1) / gpus)) / 100 if gpus else 0
    for trial in trials:
        wanted = trial_demands(trial.run, gpu_share)
        if not plan.host.wait_for_resources and (lack := shortage(wanted, nodes)):
            raise ConfigError(
                f"{trial.name}: {lack} Ask for less. If the cluster will grow, set wait_for_resources."
            )
        bundles = bundles_of(wanted)
        groups.append(bundles if trial.run.inline else [{}, *(bundles or [{"CPU": 1.0}])])
    return groups


@contextmanager
def _quiet_tune() -> Iterator[str]:
    """Yields a folder for Tune's own files, which nothing reads."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with (
            environment(_TUNE_SETTINGS),
            running_tune(fixed_hash_seed()),
            tempfile.TemporaryDirectory(prefix="covey-tune-", dir=os.environ.get("RAY_TMPDIR")) as folder,
        ):
            yield folder
    finally:
        logger.setLevel(level)
