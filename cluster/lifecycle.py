"""What training and fitting share once a directory is claimed: the log, status, observers and ending."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.set_aside import give_up_after, holds_work_after, set_aside, set_aside_runs
from covey.cluster.observers.events import Observer, Result, RunInfo
from covey.cluster.observers.hub import Hub, file_observers
from covey.cluster.observers.metrics_file import read_reports
from covey.cluster.observers.reporter import Reporter
from covey.cluster.observers.run_status import RunStatus, StatusFile
from covey.cluster.observers.trackers.tracker import Tracker
from covey.cluster.planning.experiment import Plan
from covey.cluster.rundir.claim import Claim, writing_to
from covey.cluster.rundir.logs import logging_to
from covey.cluster.rundir.manifest import BEST, POLICY, Manifest
from covey.cluster.rundir.reading import CONFIG, how_to_go_on, read_policy, read_written_status
from covey.cluster.rundir.storage import Storage, path_of
from covey.common.errors import ConfigError, TrainingError
from covey.common.interrupts import Interrupter, Signals
from covey.learners.memory import cell_of
from covey.learners.policy_file import PolicyFile, weights_sha256

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy

log = logging.getLogger("covey")


@dataclass
class RunContext:
    """What the driver, or a fit's loop, reports to."""

    plan: Plan
    claim: Claim
    status: RunStatus
    status_file: StatusFile
    hub: Hub
    reporter: Reporter
    signals: Signals
    stop: Callable[[str], None]
    stop_reason: Callable[[], str | None]
    earlier_status: Mapping[str, Any]
    """As this process found it."""
    result: Result | None = None
    """Set when the run has ended."""

    @property
    def storage(self) -> Storage:
        return self.claim.storage

    def go_back_to(self, found: FoundCheckpoint | None) -> None:
        """Give up what came after this checkpoint, or after the start, once it has been set aside."""
        storage, status = self.storage, self.status
        if found is None and status.has_begun:  # A rollback to the start, with nothing saved to lose.
            return
        with writing_to(storage, TrainingError if status.has_begun else ConfigError):
            if holds_work_after(
                storage, found, not status.has_begun and self.earlier_status["state"] == "finished"
            ):
                left = {**status.to_json(), "state": "stopped", "reason": "the run was rolled back"}
                folder = set_aside(storage, left if status.has_begun else self.earlier_status)
                status.details = status.details | _set_aside_details(storage)
                log.info(
                    "What the run had done after step %s is kept as a run of its own: %s",
                    *(f"{found.place.steps if found else 0:,}", path_of(storage, folder)),
                )
            give_up_after(storage, found)

    def rewind(self, steps: int) -> None:
        """Forget what was reported beyond `steps`."""
        self.reporter.rewind(steps)
        self.hub.send("on_rewind", steps)

    def trained(self, file: PolicyFile) -> TrainedPolicy:
        from covey.learners.trained import TrainedPolicy

        algorithm = self.plan.algorithm
        kind = algorithm if file.description.policies else type(algorithm)
        return TrainedPolicy(file, self.storage.location, algorithm.network, kind, memory=cell_of(algorithm))


def _set_aside_details(storage: Storage) -> dict[str, Any]:
    return {"set_aside": folders} if (folders := set_aside_runs(storage)) else {}


def open_log(claim: Claim, plan: Plan, stack: ExitStack) -> None:
    claim.storage.guard.patience = plan.run.storage_timeout
    stack.enter_context(logging_to(claim.storage, plan.run.log_file, plan.run.progress))


@contextmanager
def lifecycle(
    plan: Plan,
    claim: Claim,
    observers: Sequence[Observer],
    interrupter: Interrupter | None,
    saved: Manifest | None = None,
    tensorboard: bool = True,
) -> Iterator[RunContext]:
    """Tells the status file and the observers that the run has begun, and how it ended."""
    storage, own, outside = claim.storage, Interrupter(), interrupter or Interrupter()
    with (signals := Signals(own)).handled():
        earlier, reports = read_written_status(storage), read_reports(storage)
        status = RunStatus(saved, earlier, reports)
        status.details |= _set_aside_details(storage)
        files = file_observers(storage, tensorboard and plan.run.tensorboard)
        trackers = [Tracker(name, storage, reports) for name in dict.fromkeys(plan.run.track)]
        hub = Hub([*files, *trackers, *observers], own.stop)
        status_file = StatusFile(storage, status.to_json)
        context = RunContext(
            plan=plan,
            claim=claim,
            status=status,
            status_file=status_file,
            hub=hub,
            reporter=Reporter(reports, plan.run.log_every, partial(hub.send, "on_report"), status.wall_time),
            signals=signals,
            stop=own.stop,
            stop_reason=lambda: own.reason or outside.reason,
            earlier_status=earlier,
        )
        hub.send("on_start", RunInfo(storage.location, plan.stored(), own.stop))
        is_refused = hurry = False
        try:
            yield context
        except (KeyboardInterrupt, SystemExit):
            hurry = True
            status.end("stopped", "it was interrupted, and could not save first")
            raise
        except BaseException as error:
            log.debug("The run failed.", exc_info=True)
            is_refused = isinstance(error, ConfigError) and not status.has_begun
            status.end("failed", f"{type(error).__name__}: {error}")
            raise
        finally:
            status_file.close(earlier if is_refused else None)
            context.result = result = _result(context)
            hub.send("on_finish", result)
            hub.close(hurry)
            log.debug("The run has %s: %s.", status.state, status.reason)
            if is_refused and claim.is_new:
                storage.delete(CONFIG)  # The claim then clears the directory for the corrected command.
            elif not is_refused and (
                result.state == "stopped" or (result.state == "failed" and result.policy_path)
            ):
                log.info("Continue with: %s", how_to_go_on(plan.stored(), storage.location))


def _result(context: RunContext) -> Result:
    storage = context.storage
    try:
        is_ours = not context.claim.lock.is_lost
        file = read_policy(storage) if is_ours and storage.exists(POLICY) else None
        has_best = is_ours and storage.exists(BEST)
    except (OSError, ConfigError) as error:  # It must not hide why the run ended.
        log.warning("Could not read the policy back: %s", error)
        file, has_best = None, False
    return Result(
        dir=storage.location,
        **context.status.numbers(),
        weights_sha256=weights_sha256(file.weights) if file else None,
        policy_path=path_of(storage, POLICY) if file else None,
        best_policy_path=path_of(storage, BEST) if has_best else None,
        summary=context.reporter.summary(),
        _load=lambda: context.trained(file or read_policy(storage)),
    )
