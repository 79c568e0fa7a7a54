"""A run from its opening to its result, and the handle by which users drive it."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from covey.cluster.checkpoints.retention import Retention
from covey.cluster.checkpoints.save import publish
from covey.cluster.driver import Driver, Surroundings
from covey.cluster.hosting.connect import connect
from covey.cluster.observers.display import Display
from covey.cluster.observers.events import Report, Result, RunInfo
from covey.cluster.observers.hub import Hub, ObserverLike, as_observer, file_observers
from covey.cluster.observers.metrics_file import read_reports
from covey.cluster.observers.reporter import Reporter
from covey.cluster.opening import Opened, open_training
from covey.cluster.rundir.manifest import BEST, POLICY
from covey.cluster.rundir.reading import CONFIG, read_policy, read_written_status
from covey.cluster.rundir.status import StatusFile
from covey.cluster.rundir.storage import path_of
from covey.cluster.standing import Standing
from covey.cluster.workers.fleet import Fleet
from covey.common.config_file import format_config
from covey.common.errors import ConfigError, CoveyError
from covey.common.interrupts import Interrupter, Signals
from covey.common.metrics import Metric
from covey.learners.policy_file import PolicyFile, weights_sha256

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy

log = logging.getLogger("covey")


class Run:
    """Made by `covey.start`. Iterating over it trains one round at a time."""

    def __init__(self, opened: Opened, standing: Standing, interrupter: Interrupter) -> None:
        self._opened, self._standing, self._interrupter = opened, standing, interrupter
        self._driver: Driver | None = None
        self._result: Result | None = None
        self.dir = opened.storage.location

    def __iter__(self) -> Iterator[Report]:
        """Each report has the steps so far, and the metrics of the newest round learned from."""
        while self._driver and (report := self._driver.step()):
            yield report

    @property
    def policy(self) -> TrainedPolicy:
        """The policy after the latest round. Asking waits for the learner."""
        weights = self._driver.weights() if self._driver else None
        if weights is None:
            return self._trained(read_policy(self._opened.storage))
        data = self._opened.experiment.policy_file(weights, self._standing.counters.steps)
        return self._trained(PolicyFile.from_bytes(data, self.dir))

    def _trained(self, file: PolicyFile) -> TrainedPolicy:
        from covey.learners.trained import TrainedPolicy

        algorithm = self._opened.experiment.algorithm
        return TrainedPolicy(file, self.dir, algorithm.network, type(algorithm))

    def save(self) -> None:
        """Write a checkpoint of the latest round, and wait until it is committed."""
        if self._driver:
            self._driver.save()

    def stop(self, reason: str = "it was asked to stop") -> None:
        """End the run with a checkpoint, before its next round. Any thread may call it."""
        self._interrupter.stop(reason)

    @property
    def result(self) -> Result:
        if self._result is None:
            raise CoveyError("A run has its result once its `with` block has ended.")
        return self._result


@contextmanager
def running(
    given: Mapping[str, Any],
    resume: bool,
    from_step: int | None,
    observers: Sequence[ObserverLike],
    metrics: Sequence[Metric],
    interrupter: Interrupter | None,
    retention: Retention | None,
) -> Iterator[Run]:
    watchers = [as_observer(observer) for observer in observers]
    own, outside = Interrupter(), interrupter or Interrupter()
    signals = Signals(own)
    with ExitStack() as stack:
        opened = open_training(given, resume, from_step, metrics, stack)
        stack.enter_context(signals.handled())
        settings, storage = opened.experiment.run, opened.storage
        earlier = read_written_status(storage)
        standing = Standing(opened.found.manifest if opened.found else None, earlier)
        run = Run(opened, standing, own)
        files = file_observers(storage, settings.tensorboard and not opened.is_complete)
        hub = Hub([*files, *([Display()] if settings.progress else []), *watchers], own.stop)
        reporter = Reporter(read_reports(storage), settings.log_every, partial(hub.send, "on_report"))
        around = Surroundings(
            storage, opened.lock, hub, reporter, standing, retention, lambda: own.reason or outside.reason
        )
        with (
            _recorded(run, opened, around, earlier) as status,
            _driving(opened, around, signals) as run._driver,
            _ending_in_a_checkpoint(run),
        ):
            status.write()
            yield run


@contextmanager
def _recorded(
    run: Run, opened: Opened, around: Surroundings, earlier: dict[str, Any]
) -> Iterator[StatusFile]:
    """Tells the status file and the observers that the run has begun, and how it ended."""
    storage, standing, hub = opened.storage, around.standing, around.hub
    status = StatusFile(storage, standing.status)
    hub.send("on_start", RunInfo(run.dir, opened.experiment.stored(), run.stop))
    is_refused = hurry = False
    try:
        yield status
    except (KeyboardInterrupt, SystemExit):
        hurry = True
        standing.end("stopped", "it was interrupted, and no last checkpoint was written")
        raise
    except BaseException as error:
        log.debug("The run failed.", exc_info=True)
        is_refused = isinstance(error, ConfigError) and not standing.has_begun
        standing.end("failed", f"{type(error).__name__}: {error}")
        raise
    finally:
        run._driver = None
        status.close(earlier if is_refused else None)
        run._result = result = _result(run, opened, standing, around.reporter)
        hub.send("on_finish", result)
        hub.close(hurry)
        log.debug("The run has %s: %s.", standing.state, standing.reason)
        if is_refused and opened.is_new:
            storage.delete(CONFIG)  # `create_run` then clears the directory for the corrected command.
        elif not is_refused and (
            result.state == "stopped" or (result.state == "failed" and result.policy_path)
        ):
            log.info("Continue with: covey resume %s", shlex.quote(run.dir))


@contextmanager
def _driving(opened: Opened, around: Surroundings, signals: Signals) -> Iterator[Driver | None]:
    experiment, storage = opened.experiment, opened.storage
    if opened.found and opened.is_complete:
        publish(storage, opened.found.manifest, experiment.run.storage_timeout)
        around.standing.end("finished", "there was nothing left to do, and only a larger --steps trains on")
        yield None
        return
    with ExitStack() as stack:
        runtime = connect(experiment.run)
        stack.callback(runtime.close)
        signals.install()  # Ray has put its own in place.
        fleet = Fleet(runtime, experiment.run)
        stack.callback(lambda: fleet.dismiss(politely=around.standing.state != "running"))
        driver = Driver(experiment, fleet, around, opened.found)
        stack.callback(driver.close)
        try:
            driver.start()
            if not opened.is_new:  # Only now is it known that the new settings work.
                storage.write(CONFIG, format_config(experiment.stored()))
            if opened.found:
                publish(storage, opened.found.manifest, experiment.run.storage_timeout)
            yield driver
        except Exception:
            driver.abandon()
            raise


@contextmanager
def _ending_in_a_checkpoint(run: Run) -> Iterator[None]:
    """However the user's loop ends, unless the run itself has failed."""
    try:
        yield
    except (Exception, SystemExit, GeneratorExit) as error:
        if run._driver and run._driver.is_between_rounds:
            run.stop(f"the loop around it raised {type(error).__name__}")
            run._driver.step()
        raise
    run.stop("the loop around it ended")
    if run._driver:
        run._driver.step()


def _result(run: Run, opened: Opened, standing: Standing, reporter: Reporter) -> Result:
    storage = opened.storage
    try:
        file = read_policy(storage) if storage.exists(POLICY) else None
        has_best = storage.exists(BEST)
    except (OSError, ConfigError) as error:  # It must not hide why the run ended.
        log.warning("Could not read the policy back: %s", error)
        file, has_best = None, False
    return Result(
        dir=run.dir,
        **standing.numbers(),
        weights_sha256=weights_sha256(file.weights) if file else None,
        policy_path=path_of(storage, POLICY) if file else None,
        best_policy_path=path_of(storage, BEST) if has_best else None,
        summary=reporter.summary(),
        _load=lambda: run._trained(file or read_policy(storage)),
    )
