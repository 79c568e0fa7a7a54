"""Running trials on Ray Tune: their room, their early stopping, and a stop that leaves each a checkpoint."""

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
from covey.cluster.hosting.resources import Demand, shortage
from covey.cluster.hosting.submission.credentials import variables_in
from covey.cluster.hosting.user_code import UserCode
from covey.cluster.observers.display import number
from covey.cluster.rundir.claim import Claim
from covey.cluster.studies.folder import Stops
from covey.cluster.studies.trainable import Shipment, TrialProcess
from covey.cluster.studies.trials import SweepPlan, Trial, trial_demands
from covey.common.errors import ConfigError
from covey.common.trust import trusts_all

log = logging.getLogger("covey")

LINE_EVERY = 15.0
PLACING_SECONDS = 300.0
"""For Ray to start a trial while none is running."""
MAX_RESTARTS = 2
MAX_WARNINGS = 5
"""Of one trial, shown by the sweep."""

_TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",  # A sweep is resumed from its runs, and not from Tune's pickles.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner at any verbosity.
}


class Judge:
    """Tune's ASHA. It goes by a trial's name, so that a resumed sweep can tell it the earlier scores."""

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


@dataclass
class Supervisor:
    """Starts trials, hears their reports, and tells them when to stop."""

    plan: SweepPlan
    claim: Claim
    location: str
    """As a trial's process opens it: from any directory, and with its password."""
    stops: Stops
    stop_reason: Callable[[], str | None]
    judge: Judge = field(default_factory=Judge)
    finished: set[str] = field(default_factory=set)
    failed: dict[str, str] = field(default_factory=dict)
    _live: dict[str, int] = field(default_factory=dict)
    """The steps of each trial that is running."""
    _awaited: set[str] = field(default_factory=set)
    _warned: dict[str, str] = field(default_factory=dict)
    """Each warning that has been shown, with the trial that gave it first."""
    _deadline: float = math.inf
    _line_due: float = 0.0
    _is_judging: bool = False

    def run(self, trials: Sequence[Trial], is_judging: bool) -> None:
        if not trials or self.stops.all:
            return
        self._is_judging, self._deadline, self._line_due = is_judging, math.inf, time.monotonic() + LINE_EVERY
        rooms = _rooms(trials, self.plan)
        pickled = {
            place: (trial.name, cloudpickle.dumps((trial.settings, self.plan.metrics)))
            for place, trial in enumerate(trials)
        }
        secrets = {name: os.environ[name] for name in variables_in([trial.settings for trial in trials])}
        shipment = Shipment(
            self.location, None if is_job() else os.getcwd(), UserCode(), pickled, trusts_all(), secrets
        )
        trainable = tune.with_parameters(TrialProcess, shipment=shipment)
        with _quiet_tune() as folder:
            tune.run(
                tune.with_resources(
                    trainable, lambda config: tune.PlacementGroupFactory(rooms[config["trial"]])
                ),
                config={"trial": tune.grid_search(list(pickled))},
                name=os.path.basename(folder),
                storage_path=folder,
                max_concurrent_trials=self.plan.config.parallel,
                max_failures=MAX_RESTARTS,
                raise_on_failed_trial=False,
                callbacks=[_Events(self, trials)],
                stop=_Stopper(self.is_over),
                verbose=0,
            )

    def started(self, trial: Trial) -> None:
        self._live[trial.name] = 0

    def lost(self, trial: Trial) -> None:
        self._live.pop(trial.name, None)
        if not self.stop_reason():  # A scheduler's SIGTERM often reaches the trials too.
            log.warning("The process of %s was lost. It goes on from its last checkpoint.", trial.name)

    def heard(self, trial: Trial, result: Mapping[str, Any]) -> None:
        self._live[trial.name] = result.get("steps", 0)
        for warning in result.get("warnings", ()):
            self._warn(trial, warning.partition("\nTraceback")[0])
        if self._is_judging and trial.name not in self.stops.early:
            verdict = self.judge.verdict(trial, result.get("scores", ()))
            if verdict and not result["done"]:
                self.stops.early[trial.name] = verdict
                self.stops.write(self.claim.storage)
        if result["done"]:
            self.ended(trial, result["state"], result["reason"])

    def _warn(self, trial: Trial, warning: str) -> None:
        shown = list(self._warned.values()).count(trial.name)
        if warning in self._warned or warning in self.plan.warnings or shown >= MAX_WARNINGS:
            log.debug("%s: %s", trial.name, warning)
            return
        self._warned[warning] = trial.name
        log.warning("%s: %s%s", trial.name, warning, " Its log has any more." * (shown + 1 == MAX_WARNINGS))

    def ended(self, trial: Trial, state: str, reason: str) -> None:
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

    def is_over(self) -> bool:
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


class _Events(tune.Callback):
    def __init__(self, supervisor: Supervisor, trials: Sequence[Trial]) -> None:
        self._supervisor, self._trials = supervisor, trials

    def _ours(self, trial: Any) -> Trial:
        return self._trials[int(trial.config["trial"])]

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._supervisor.started(self._ours(trial))

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        self._supervisor.heard(self._ours(trial), result)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._supervisor.lost(self._ours(trial))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        log.debug("Ray says of %s: %s", self._ours(trial).name, trial.get_error())
        reason = (
            f"Its process was lost {MAX_RESTARTS + 1} times. Its env may crash it, or memory may run out."
        )
        self._supervisor.ended(self._ours(trial), "failed", reason)


class _Stopper(tune.Stopper):
    def __init__(self, is_over: Callable[[], bool]) -> None:
        self._is_over = is_over

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles it into a snapshot, which nothing reads."""
        return {}

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._is_over()


def _rooms(trials: Sequence[Trial], plan: SweepPlan) -> list[list[dict[str, float]]]:
    """For each trial, the bundles of its placement group. The first is that of its own process."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    gpus, rooms = sum(node.get("GPU", 0) for node in nodes), []
    gpu_share = math.floor(100 / math.ceil((plan.config.parallel or 1) / gpus)) / 100 if gpus else 0
    for trial in trials:
        wanted: list[Demand] = trial_demands(trial.run, gpu_share)
        if not plan.host.wait_for_resources and (lack := shortage(wanted, nodes)):
            raise ConfigError(
                f"{trial.name}: {lack} Ask for less. If the cluster will grow, set wait_for_resources."
            )
        bundles = [dict(demand.each) for demand in wanted if demand.each for _ in range(demand.count)]
        rooms.append(bundles if trial.run.inline else [{}, *(bundles or [{"CPU": 1.0}])])
    return rooms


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
