"""A fit from its plan to its result, in a run directory like any other."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from covey.cluster.checkpoints.history import History
from covey.cluster.lifecycle import RunContext, lifecycle, open_log
from covey.cluster.observers.display import duration, number
from covey.cluster.observers.events import Observer, Report, Result
from covey.cluster.observers.trackers.tracker import require_trackers
from covey.cluster.planning.experiment import policy_file
from covey.cluster.planning.fitting import FitPlan
from covey.cluster.planning.sources import sources_of_algorithm
from covey.cluster.rundir.claim import claim_new, writing_to
from covey.cluster.rundir.manifest import POLICY
from covey.cluster.rundir.storage import path_of
from covey.common.errors import TrainingError
from covey.common.interrupts import Interrupter
from covey.common.metrics import Tally, add_to, means
from covey.common.seeding import Globals, derive_generator, derive_seed
from covey.learners.data.reading import describe
from covey.learners.sources.dataset import Fitter
from covey.learners.update.kernels import kernels, open_device

log = logging.getLogger("covey")

SAVE_EVERY = 60.0
"""Seconds after which an epoch's end writes the policy, so that a long fit that is killed leaves one."""
MAX_LINES = 15
"""The console shows about so many of the epochs. The log has them all."""


def run_fit(plan: FitPlan, observers: Sequence[Observer], interrupter: Interrupter | None) -> Result:
    require_trackers(plan.run.track)
    run, algorithm, device = plan.run, plan.algorithm, open_device(plan.run.device)
    globals_ = Globals(derive_seed(run.seed, "learner"), run.learner_threads or 1)
    with globals_.active():
        policy = algorithm.policy(plan.spaces).to(device)
        policy.absorb(plan.dataset.moments)
        fitter = algorithm.fitter(plan.settings, policy, plan.dataset, derive_generator(run.seed, "learner"))
    with ExitStack() as stack:
        claim = claim_new(run.dir, (type(algorithm).__name__.lower(), "fit"), plan.stored(), stack)
        open_log(claim, plan, stack)
        with lifecycle(plan, claim, observers, interrupter) as context:
            sources = sources_of_algorithm(algorithm) | {"data": {plan.dataset.digest: "its rows"}}
            with writing_to(claim.storage, TrainingError):
                History(sources=sources).write(claim.storage)
            _FitLoop(plan, fitter, globals_, context).run()
    assert context.result is not None
    return context.result


class _FitLoop:
    def __init__(self, plan: FitPlan, fitter: Fitter, globals_: Globals, context: RunContext) -> None:
        self._plan, self._fitter, self._globals, self._context = plan, fitter, globals_, context
        self._status = status = context.status
        status.counters.steps, status.counters.episodes = plan.dataset.steps, plan.dataset.episodes
        status.details, status.has_begun = {"epoch": 0, "epochs": fitter.epochs}, True
        self._saved_at = time.monotonic()

    def run(self) -> None:
        self._context.rewind(0)
        self._announce()
        stop_reason = self._learn()
        self._save()
        status = self._status
        if stop_reason:
            status.end("stopped", stop_reason)
        else:
            status.end("finished", f"it made its {self._fitter.epochs:,} epochs")
        log.info("%s after %s updates: %s.", status.state.capitalize(), f"{status.updates:,}", status.reason)
        log.info("Losses do not say how well it plays; `covey eval` does.")
        log.info("Time: %s", duration(status.wall_time()))
        log.info("Policy: %s", path_of(self._context.storage, POLICY))

    def _learn(self) -> str | None:
        """Returns why it stopped early, if it did."""
        updater = self._fitter.updater
        for index in range(self._fitter.epochs):
            tally: Tally = {}
            with self._globals.active(), kernels(updater.device, self._plan.run.deterministic):
                for losses in self._fitter.epoch(index):
                    add_to(tally, losses)
                    self._status.updates = updater.updates
                    self._context.claim.require_held()
                    if reason := self._context.stop_reason():
                        return reason
            self._report(index + 1, means(tally))
            if time.monotonic() - self._saved_at >= SAVE_EVERY:
                self._save()
        return None

    def _announce(self) -> None:
        plan = self._plan
        log.info(
            "Fitting %s to the %s steps of %s for %s epochs, in %s",
            *(type(plan.algorithm).__name__, f"{plan.dataset.steps:,}", describe(plan.data)),
            *(f"{self._fitter.epochs:,}", self._context.storage.location),
        )
        self._fitter.announce()

    def _report(self, epoch: int, metrics: Mapping[str, float | str]) -> None:
        updater, epochs = self._fitter.updater, self._fitter.epochs
        counts = {"charts/updates": updater.updates, "charts/skipped_updates": updater.skipped}
        self._status.details = self._status.details | {"epoch": epoch}
        self._context.reporter.emit(Report(epoch, {**metrics, **counts}))
        losses = [
            f"{tag[7:]} {number(float(value))}" for tag, value in metrics.items() if tag.endswith("_loss")
        ]
        is_shown = epoch == 1 or (epochs - epoch) % -(-epochs // MAX_LINES) == 0
        log.log(logging.INFO if is_shown else logging.DEBUG, " | ".join([f"epoch {epoch}/{epochs}", *losses]))

    def _save(self) -> None:
        updater = self._fitter.updater
        weights = updater.policy.get_weights()
        if updater.skipped == updater.updates or not all(np.isfinite(w).all() for w in weights.values()):
            raise TrainingError(
                "The weights, or all gradients, are NaN or infinite, and the policy was not saved. Lower "
                "learning_rate, normalize observations and rewards, or check your network."
            )
        self._context.storage.write(
            POLICY, policy_file(self._plan, weights, self._plan.dataset.steps).to_bytes()
        )
        self._saved_at = time.monotonic()
