"""A fit from its plan to its result, in a run directory like any other."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from covey.cluster.observers.display import number
from covey.cluster.observers.events import Observer, Report, Result, RunInfo, summarize
from covey.cluster.observers.hub import Hub, file_observers
from covey.cluster.planning.fit_plan import FitPlan
from covey.cluster.rundir.claim import create_run
from covey.cluster.rundir.logs import logging_to
from covey.cluster.rundir.manifest import POLICY
from covey.cluster.rundir.reading import NOT_STARTED
from covey.cluster.rundir.status import StatusFile
from covey.cluster.rundir.storage import Storage, path_of
from covey.common.errors import TrainingError
from covey.common.interrupts import Interrupter, Signals
from covey.common.metrics import Tally, add_to, means
from covey.common.seeding import Globals, derive_generator, derive_seed
from covey.learners.fitter import Fitter
from covey.learners.policy_file import PolicyFile, weights_sha256
from covey.learners.trained import TrainedPolicy
from covey.learners.update.kernels import kernels, open_device

log = logging.getLogger("covey")

SAVE_EVERY = 60.0
"""Seconds after which an epoch's end writes the policy, so that a long fit that is killed leaves one."""
MAX_LINES = 20
"""The console shows about so many of the epochs. The log has them all."""


def run_fit(plan: FitPlan, observers: Sequence[Observer], outside: Interrupter | None) -> Result:
    run, own = plan.run, Interrupter()
    device = open_device(run.device)
    globals_ = Globals(derive_seed(run.seed, "learner"), run.learner_threads or 1)
    with globals_.active():
        fitter = _fitter(plan, device)
    with ExitStack() as stack:
        storage, _ = create_run(run.dir, (type(plan.algorithm).__name__.lower(), "fit"), plan.stored(), stack)
        stack.enter_context(Signals(own).handled())
        stack.enter_context(logging_to(storage, run))
        hub = Hub([*file_observers(storage, run.tensorboard), *observers], own.stop)
        fit = _Fit(plan, fitter, globals_, storage, hub)
        status = StatusFile(storage, fit.status)
        hub.send("on_start", RunInfo(storage.location, plan.stored(), own.stop))
        hub.send("on_rewind", 0)
        try:
            fit.learn(lambda: own.reason or (outside.reason if outside else None))
        except (KeyboardInterrupt, SystemExit):
            fit.state, fit.reason = "stopped", "it was interrupted, and its last policy was not written"
            raise
        except BaseException as error:
            log.debug("The fit failed.", exc_info=True)
            fit.state, fit.reason = "failed", f"{type(error).__name__}: {error}"
            raise
        finally:
            status.close()
            result = fit.result()
            hub.send("on_finish", result)
            hub.close(hurry=False)
        log.info("%s after %s updates: %s.", result.state.capitalize(), f"{result.updates:,}", result.reason)
        log.info("Losses do not say how well it plays; `covey eval` does. Policy: %s", result.policy_path)
    return result


def _fitter(plan: FitPlan, device: torch.device) -> Fitter:
    algorithm, method, dataset = plan.algorithm, plan.method, plan.dataset
    policy = algorithm.policy(dataset.spaces).to(device)
    policy.absorb(dataset.moments)
    generator = derive_generator(plan.run.seed, "learner")
    return algorithm.fitter(method, policy, dataset, generator)


class _Fit:
    def __init__(self, plan: FitPlan, fitter: Fitter, globals_: Globals, storage: Storage, hub: Hub) -> None:
        self._plan, self._fitter, self._globals = plan, fitter, globals_
        self._storage, self._hub = storage, hub
        self.state, self.reason = "running", ""
        self._reports: list[Report] = []
        self._saved: PolicyFile | None = None
        self._saved_at = time.monotonic()

    def learn(self, stop_reason: Callable[[], str | None]) -> None:
        self._announce()
        for index in range(self._fitter.epochs):
            tally: Tally = {}
            with self._globals.active(), kernels(self._fitter.updater.device, self._plan.run.deterministic):
                for losses in self._fitter.epoch(index):
                    add_to(tally, losses)
                    if reason := stop_reason():
                        self._save()
                        self.state, self.reason = "stopped", reason
                        return
            self._report(index + 1, means(tally))
            if time.monotonic() - self._saved_at >= SAVE_EVERY:
                self._save()
        self._save()
        self.state, self.reason = "finished", f"it made its {self._fitter.epochs:,} epochs"

    def _announce(self) -> None:
        plan, dataset = self._plan, self._plan.dataset
        log.info(
            "Fitting %s to the %s steps of %s for %s epochs, in %s",
            *(type(plan.algorithm).__name__, f"{dataset.steps:,}", plan.data),
            *(f"{self._fitter.epochs:,}", self._storage.location),
        )
        self._fitter.announce()

    def _report(self, epoch: int, metrics: Mapping[str, float | str]) -> None:
        updater, epochs = self._fitter.updater, self._fitter.epochs
        counts = {"charts/updates": updater.updates, "charts/skipped_updates": updater.skipped}
        self._reports.append(Report(epoch, {**metrics, **counts}))
        self._hub.send("on_report", self._reports[-1])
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
        file = self._plan.policy_file(weights)
        self._storage.write(POLICY, file.to_bytes())
        self._saved, self._saved_at = file, time.monotonic()

    def _numbers(self) -> dict[str, Any]:
        dataset = self._plan.dataset
        return {
            **{name: NOT_STARTED[name] for name in ("recoveries", "env_errors", "exact")},
            "state": self.state,
            "reason": self.reason,
            "steps": dataset.steps,
            "episodes": dataset.episodes,
            "updates": self._fitter.updater.updates,
        }

    def status(self) -> dict[str, Any]:
        progress = {"epoch": len(self._reports), "epochs": self._fitter.epochs}
        return NOT_STARTED | self._numbers() | progress | {"pid": os.getpid()}

    def result(self) -> Result:
        file, algorithm, location = self._saved, self._plan.algorithm, self._storage.location

        def load() -> TrainedPolicy:
            if file is None:
                raise TrainingError(f"The fit in {location} ended before it wrote a policy.")
            return TrainedPolicy(file, location, algorithm.network, type(algorithm))

        return Result(
            dir=location,
            **self._numbers(),
            weights_sha256=weights_sha256(file.weights) if file else None,
            policy_path=path_of(self._storage, POLICY) if file else None,
            best_policy_path=None,
            summary=summarize(self._reports),
            _load=load,
        )
