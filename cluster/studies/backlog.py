"""What the trackers lack of a sweep's runs, and sending it without training."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack

from covey.cluster.observers.events import RunInfo
from covey.cluster.observers.trackers.tracker import Tracker
from covey.cluster.rundir.claim import claim_existing
from covey.cluster.studies.runs import SavedRun
from covey.cluster.studies.trials import Trial
from covey.common.errors import ConfigError

log = logging.getLogger("covey")


def lacking(trials: Iterable[Trial], runs: Mapping[str, SavedRun]) -> Iterator[tuple[str, str]]:
    """Pairs of a tracker and the name of a trial of which it lacks reports."""
    for trial in trials:
        if not (run := runs.get(trial.name)):
            continue
        for tracker in dict.fromkeys(trial.run.track):
            try:
                if Tracker(tracker, run.storage, run.reports).is_behind:
                    yield tracker, trial.name
            except ConfigError as error:
                log.warning("%s: %s", trial.name, error)


def send_backlog(
    trials: Iterable[Trial], runs: Mapping[str, SavedRun], stop_reason: Callable[[], str | None]
) -> None:
    """For trials that will not run again. Any other sends its own."""
    for name, trial in lacking(trials, runs):
        if stop_reason():
            return
        log.info("Sending %s the rest of %s.", name, trial)
        run = runs[trial]
        try:
            with ExitStack() as stack:
                claim_existing(run.storage, stack)
                tracker = Tracker(name, run.storage, run.reports)
                tracker.on_start(RunInfo(run.dir, run.config, lambda reason: None))
                tracker.on_rewind(run.status["steps"])
                tracker.end(run.status["state"])
        except ConfigError as error:  # The user has resumed that one run, say.
            log.warning("%s: %s", trial, error)
