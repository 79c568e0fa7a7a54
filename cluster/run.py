"""A run from its opening to its result, and the handle by which users drive it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from covey.actors.envs.calls import EnvCall
from covey.cluster.checkpoints.history import note_start
from covey.cluster.checkpoints.retention import Retention
from covey.cluster.checkpoints.save import publish
from covey.cluster.driver import Driver
from covey.cluster.hosting.connect import connect
from covey.cluster.lifecycle import RunContext, lifecycle
from covey.cluster.observers.display import Display
from covey.cluster.observers.events import Report, Result
from covey.cluster.observers.hub import ObserverLike, as_observer
from covey.cluster.opening import InitialWeights, Opened, open_training
from covey.cluster.planning.experiment import policy_file
from covey.cluster.rundir.claim import writing_to
from covey.cluster.rundir.reading import how_to_go_on, read_policy, write_run_config
from covey.cluster.workers.fleet import Fleet
from covey.common.errors import CoveyError, TrainingError
from covey.common.interrupts import Interrupter
from covey.common.metrics import Metric

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy


class Run:
    """Made by `covey.start`. Iterating over it trains one round at a time."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._driver: Driver | None = None
        self._thread = threading.current_thread()
        self.dir = context.storage.location

    def __iter__(self) -> Iterator[Report]:
        """Each report has the steps so far, and the metrics of the newest round learned from.

        Each round is reported once, even if a recovery has to play it again.
        """
        while self._driver and (report := self._driver.step()):
            yield report

    def evaluations(self) -> Iterator[Report]:
        """Trains from one evaluation to the next, up to the last. `steps` is that of the policy evaluated.

        Each is given once. Leaving the loop stops the run, as it does the loop over the rounds.
        """
        is_running = True
        while is_running and self._driver:
            is_running = self._driver.step() is not None
            yield from self._driver.new_evaluations()

    def _finish(self, is_watched: bool) -> None:
        if self._driver:
            self._driver.is_watched = is_watched
        for _ in self:
            pass

    @property
    def steps(self) -> int:
        """The env steps so far, those before a resume included."""
        return self._context.status.counters.steps

    @property
    def policy(self) -> TrainedPolicy:
        """The policy after the latest round. Asking waits for the learner."""
        context, weights = self._context, self._driver.weights() if self._driver else None
        if weights is None:
            return context.trained(read_policy(context.storage))
        is_stochastic = bool(self._driver and self._driver.is_stochastic)
        return context.trained(policy_file(context.plan, weights, self.steps, is_stochastic))

    def save(self) -> None:
        """Write a checkpoint of the latest round, and wait until it is committed."""
        if self._driver:
            self._driver.save()

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, or read an attribute. Gives the results, in the envs' order.

        The call becomes part of the run: checkpoints hold it, and a recovery makes it again.
        """
        call, driver = EnvCall.of(name, args, kwargs), self._steerable()
        return driver.call_envs(call, bool(args or kwargs)) if driver else []

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set an attribute that every training env has. It becomes part of the run, as `call_envs` does."""
        call, driver = EnvCall.of(name, [value], {}, assigns=True), self._steerable()
        if driver:
            driver.call_envs(call, True)

    def change_settings(self, **settings: Any) -> None:
        """Change settings of the algorithm from the next round on. The run stays exact."""
        if driver := self._steerable():
            driver.change_settings(settings)

    @property
    def settings(self) -> dict[str, Any]:
        """Those of `config.toml`, with the changes that were made since."""
        return self._context.plan.stored() | (self._driver.steered_settings if self._driver else {})

    def _steerable(self) -> Driver | None:
        """None for a resumed run that had nothing left to do."""
        if self._context.result is not None:
            raise CoveyError("A run can be steered only inside its `with` block.")
        if threading.current_thread() is not self._thread:
            raise CoveyError(
                "Only the loop around a run can steer it. From an observer or another thread, the round in "
                "which a change lands would depend on timing."
            )
        return self._driver

    def stop(self, reason: str = "it was asked to stop") -> None:
        """End the run with a checkpoint, before its next round. Any thread may call it."""
        self._context.stop(reason)

    @property
    def result(self) -> Result:
        if self._context.result is None:
            raise CoveyError("A run has its result once its `with` block has ended.")
        return self._context.result


@contextmanager
def running(
    given: Mapping[str, Any],
    resume: bool = False,
    from_step: int | None = None,
    observers: Sequence[ObserverLike] = (),
    metrics: Sequence[Metric] = (),
    interrupter: Interrupter | None = None,
    retention: Retention | None = None,
    weights: InitialWeights | None = None,
) -> Iterator[Run]:
    watchers = [as_observer(observer) for observer in observers]
    with ExitStack() as stack:
        opened = open_training(given, resume, from_step, metrics, stack, weights)
        experiment, saved = opened.experiment, opened.found.manifest if opened.found else None
        shown = [Display(), *watchers] if experiment.run.progress else watchers
        context = stack.enter_context(
            lifecycle(experiment, opened.claim, shown, interrupter, saved, tensorboard=not opened.is_complete)
        )
        run = Run(context)
        stack.callback(setattr, run, "_driver", None)
        with _driving(opened, context, retention) as run._driver, _ending_in_a_checkpoint(run):
            context.status_file.write()
            yield run


@contextmanager
def _driving(opened: Opened, context: RunContext, retention: Retention | None) -> Iterator[Driver | None]:
    experiment, storage, start = opened.experiment, context.storage, opened.start
    if opened.found and opened.is_complete:
        context.go_back_to(opened.found)
        publish(storage, opened.found.manifest, experiment.run.storage_timeout)
        context.status.end("finished", "there was nothing left to do, and only a larger --steps trains on")
        yield None
        return
    with ExitStack() as stack:
        stack.callback(context.signals.install)  # Leaving a cluster resets the signal handlers.
        runtime = connect(
            experiment.run, how_to_go_on(experiment.stored(), storage.location), context.stop_reason
        )
        stack.callback(runtime.close)
        context.signals.install()  # Joining a cluster has replaced the signal handlers.
        fleet = Fleet(runtime, experiment.run, processes=0)  # The driver sizes it.
        stack.callback(lambda: fleet.dismiss(politely=context.status.state != "running"))
        driver = Driver(experiment, fleet, context, opened.found, retention, start.weights if start else None)
        stack.callback(driver.close)
        try:
            driver.start()
            if not context.status.has_begun:  # It was stopped first, and its files are about to change.
                context.go_back_to(driver.saver.newest)
            with writing_to(storage, TrainingError):
                if start:
                    start.write(storage)
                if not opened.claim.is_new:  # Only now is it known that the new settings work.
                    write_run_config(storage, experiment.stored())
                note_start(storage, experiment, driver.saver.newest)
                if driver.saver.newest:
                    publish(storage, driver.saver.newest.manifest, experiment.run.storage_timeout)
            yield driver
        except Exception:
            driver.abandon()
            raise


@contextmanager
def _ending_in_a_checkpoint(run: Run) -> Iterator[None]:
    """Write a checkpoint however the user's loop ends, unless the run itself has failed."""
    try:
        yield
    except (Exception, SystemExit, GeneratorExit) as error:
        if run._driver and run._driver.is_between_rounds:
            run.stop(f"the loop around it raised {type(error).__name__}")
            run._driver.step()
            run._driver.leave_witness()
        raise
    run.stop("the loop around it ended")
    if run._driver:
        run._driver.step()
        run._driver.leave_witness()
