"""Playing a stretch of a run again, and comparing each round with what the run gave. Nothing is written."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from covey.cluster.checkpoints.changes import changed_settings, require_resumable
from covey.cluster.checkpoints.find import FoundCheckpoint, verified
from covey.cluster.checkpoints.records import read_commands
from covey.cluster.checkpoints.restore import restore
from covey.cluster.checkpoints.start import Start
from covey.cluster.hosting.connect import connect, preflight
from covey.cluster.opening import saved_settings
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.training import plan
from covey.cluster.rundir.digests import RoundDigest, read_digests
from covey.cluster.rundir.manifest import Manifest, at_step, committed
from covey.cluster.rundir.reading import is_fit, read_run_config
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.schedule import Schedule
from covey.cluster.schedules.steering import Steering
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import ConfigError, TrainingError
from covey.common.locations import without_password
from covey.common.state import Columns
from covey.learners.policy_file import weights_sha256


@dataclass(frozen=True)
class Verification:
    """What `covey.verify` found. It is true if the stretch was reproduced."""

    from_step: int
    to_step: int
    round: int | None = None
    """The first round that differs, counted from 0."""
    step: int | None = None
    """Where that round ended in the run."""
    worker: str | None = None
    """Who differs first in it: "actor 0" and so on, or "the learner"."""
    causes: tuple[str, ...] = ()
    """What is known that could explain a difference."""

    @property
    def reproduced(self) -> bool:
        return self.worker is None

    def __bool__(self) -> bool:
        return self.reproduced

    def __str__(self) -> str:
        stretch = f"Steps {self.from_step:,} to {self.to_step:,}"
        if self.reproduced:
            return f"{stretch}: reproduced, bit for bit."
        verdict = f"{stretch} differ, first in round {self.round:,} (step {self.step:,}), in {self.worker}."
        return "\n".join([verdict, *(f"A possible cause: {cause}." for cause in self.causes)])


def verify_run(storage: Storage, given: Mapping[str, Any], from_step: int | None) -> Verification:
    if is_fit(read_run_config(storage)):
        raise ConfigError(
            f"{storage.location} was fitted to data, and has no rounds to play again. To repeat it, give its "
            "config.toml to `covey fit --config`."
        )
    saved = saved_settings(storage, given)
    if reason := RunConfig(**{key: saved[key] for key in saved.keys() & {"schedule"}}).rules.inexact_because:
        raise ConfigError(f"{storage.location} cannot be played again, since {reason}.")
    experiment = plan({**given, "eval_every": 0}, saved)
    with closing(experiment.recipe.source):
        preflight(experiment)
        first, last = _stretch(storage, from_step, experiment.run.checkpoint_replay)
        require_resumable(last, experiment)
        try:
            return _compare(storage, experiment, first, last, "init_from" in given)
        except WorkerLost as lost:
            raise TrainingError(f"The run could not be verified, since {lost}. Try again.") from None


def _stretch(
    storage: Storage, from_step: int | None, replay: bool
) -> tuple[FoundCheckpoint | None, Manifest]:
    """The checkpoint to begin at, None for the run's start, and the last one."""
    places = committed(storage)
    if not places:
        raise ConfigError(f"{storage.location} has no checkpoint yet, so there is nothing to verify.")
    last = places[-1]
    if from_step is None:
        from_step = max((place.steps for place in places if place.steps < last.steps), default=0)
    if from_step == last.steps:
        raise ConfigError(
            f"Step {from_step} is the run's last checkpoint. Give an earlier one, or 0 for the start."
        )
    first = verified(storage, at_step(storage, from_step), replay) if from_step else None
    return first, last.manifest(storage)


def _compare(
    storage: Storage,
    experiment: Experiment,
    found: FoundCheckpoint | None,
    last: Manifest,
    has_own_source: bool,
) -> Verification:
    first = found.manifest if found else None
    recorded = {digest.round: digest for digest in read_digests(storage, first.rounds if first else 0)}
    final_weights = weights_sha256(last.policy.policy(storage).weights)
    stretch = (first.steps if first else 0, last.steps)
    initial, doubts = (None, []) if first else _beginning(storage, experiment, last, has_own_source)
    with ExitStack() as stack:
        run = experiment.run  # Splitting an actor may take a rollback, which a verification does without.
        run = run.replace(processes=min(run.first_processes, run.actors)) if run.processes != "auto" else run
        runtime = connect(run)
        stack.callback(runtime.close)
        fleet = Fleet(runtime, run, runtime.placement.place(run.first_processes, 1, lambda: None))
        stack.callback(fleet.dismiss, politely=True)
        schedule = restore(experiment, fleet, storage, found, initial).schedule

        def causes() -> tuple[str, ...]:
            known = dict.fromkeys([*doubts, *schedule.counters.inexact, *last.inexact])
            return tuple(reason for reason in known if not (first and reason in first.inexact))

        steering = Steering(experiment, fleet)
        steering.adopt(read_commands(storage, last))
        for digest in _play(schedule, steering, last.rounds):
            earlier = recorded.get(digest.round)
            if earlier and (worker := earlier.first_difference(digest)):
                return Verification(*stretch, digest.round, earlier.steps, worker, causes())
        # This also covers rounds that have no digest.
        if weights_sha256(fleet.fetch(schedule.in_flight.weights[-1])) != final_weights:
            unrecorded = "some rounds have no digest, so the first difference may be earlier"
            return Verification(*stretch, last.rounds - 1, last.steps, "the learner", (*causes(), unrecorded))
    return Verification(*stretch)


def _beginning(
    storage: Storage, experiment: Experiment, last: Manifest, has_own_source: bool
) -> tuple[Columns | None, list[str]]:
    """The weights to start from, and how this start may differ from the run's own."""
    kept, run = Start.read(storage), experiment.run
    now = Start.of(experiment, kept.weights if kept and not has_own_source else None)
    doubts = [str(change) for change in changed_settings(last, experiment).values() if not change.keeps_exact]
    if kept and kept.prefill != now.prefill:
        doubts.append("the data of prefill has changed since the run began")
    if kept is None and run.prefill:
        doubts.append("the data of prefill may have changed since the run began")
    if kept is None and run.init_from:
        doubts.append(
            f"the run has not kept the weights that it began with, and {without_password(run.init_from)} may "
            "have trained on since"
        )
    return now.weights, doubts


def _play(schedule: Schedule, steering: Steering, rounds: int) -> Iterator[RoundDigest]:
    while schedule.counters.rounds < rounds:
        steering.repeat(schedule.counters)
        yield from (result.digest for result in schedule.round() if result.digest)
    yield from (result.digest for result in schedule.settle() if result.digest)
