"""The driver: orders rounds, evaluations and checkpoints, and rolls everything back when a worker is lost."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from covey.cluster.checkpoints.find import Found, find_checkpoint
from covey.cluster.checkpoints.keeper import Keeper
from covey.cluster.checkpoints.retention import Retention, give_up_after
from covey.cluster.checkpoints.save import CheckpointWriter
from covey.cluster.observers.events import Report
from covey.cluster.observers.hub import Hub
from covey.cluster.observers.reporter import Reporter, crosses
from covey.cluster.planning.experiment import Experiment, initial_weights
from covey.cluster.rundir.lock import Lock
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.evaluations import Candidate
from covey.cluster.schedules.schedule import Settled
from covey.cluster.standing import Standing
from covey.cluster.startup import Begun, begin
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import CheckpointError, TrainingError
from covey.common.state import Columns

log = logging.getLogger("covey")

T = TypeVar("T")


@dataclass(frozen=True)
class Surroundings:
    """What a run has before it has workers."""

    storage: Storage
    lock: Lock
    hub: Hub
    reporter: Reporter
    standing: Standing
    retention: Retention | None
    """The user's own rule."""
    stop_reason: Callable[[], str | None]


class Driver:
    def __init__(
        self, experiment: Experiment, fleet: Fleet, around: Surroundings, found: Found | None
    ) -> None:
        self._experiment, self._run, self._fleet, self._around = experiment, experiment.run, fleet, around
        self._standing = around.standing
        # This may refuse the run, so it comes before the writer starts its thread.
        self._initial = initial_weights(experiment) if found is None else None
        self._writer = CheckpointWriter(
            around.storage, experiment, fleet, lambda steps: around.hub.send("on_checkpoint", steps)
        )
        self._writer.newest = found
        self._keeper = Keeper(self._run, around.storage, around.reporter, around.retention, found)
        self._begun: Begun | None = None
        self._unseen: dict[str, float | str] = {}
        self.is_between_rounds = True
        self._losses_in_a_row = 0
        self._checked_steps = 0
        """Up to where intervals have fired. Under async, steps also come in between two rounds."""
        self._is_checkpoint_due = False
        self._furthest_saved = found.place.steps if found else -1

    def start(self) -> None:
        self._surviving(lambda begun: None)

    def step(self) -> Report | None:
        """One more round. None once the run has ended."""
        return self._surviving(self._step)

    def save(self) -> None:
        self._surviving(self._save_now)

    def weights(self) -> Columns | None:
        return self._surviving(self._newest_weights)

    def _surviving(self, action: Callable[[Begun], T]) -> T | None:
        if not self.is_between_rounds:
            raise TrainingError("This run has failed. Resume it to go on from its last checkpoint.")
        self.is_between_rounds, result = False, None
        while self._standing.state == "running":
            try:
                result = action(self._begun or self._begin())
                break
            except WorkerLost as lost:
                self._recover(lost)
        self.is_between_rounds = True
        return result

    def _begin(self) -> Begun:
        around, found = self._around, self._writer.newest
        begun = begin(
            self._experiment, self._fleet, around.storage, found.manifest if found else None, self._initial
        )
        self._writer.build_on(found, begun.same_replay)
        if found:
            give_up_after(around.storage, found.place)
        self._standing.follow(begun.schedule.counters, found.manifest.updates if found else 0, self._fleet)
        around.reporter.rewind(begun.schedule.counters.steps)
        around.hub.send("on_rewind", begun.schedule.counters.steps)
        self._begun, self._checked_steps = begun, begun.schedule.counters.steps
        return begun

    def _recover(self, lost: WorkerLost) -> None:
        self._begun = None
        try:
            self._await_checkpoint()
        except WorkerLost as also:
            log.debug("The checkpoint in progress is lost too: %s.", also)
        newest = self._writer.newest
        if reason := self._around.stop_reason():  # A scheduler's SIGTERM often reaches the workers too.
            self._standing.fall_back_to(newest.manifest if newest else None)
            self._standing.end("stopped", f"{reason}, and {lost}")
            return
        if newest and newest.place.steps > self._furthest_saved:
            self._furthest_saved, self._losses_in_a_row = newest.place.steps, 0
        self._losses_in_a_row += 1
        if self._losses_in_a_row > self._run.max_recoveries:
            raise TrainingError(
                f"Giving up after {self._run.max_recoveries} recoveries with no new checkpoint between "
                f"them: {lost}. If that is an actor, {self._experiment.recipe.source.name} most likely "
                "hangs or crashes its process; --inline shows where. If it is only slow, raise "
                "round_timeout. On a cluster, there may be no room for it."
            ) from lost
        if newest:
            try:
                newest = self._writer.newest = find_checkpoint(
                    self._around.storage, self._run.checkpoint_replay, until=newest.place
                )
            except CheckpointError as error:
                raise TrainingError(f"Cannot recover, though {lost}: {error}") from None
        self._standing.recoveries += 1
        log.warning(
            "Recovery %d: %s. Rolling back to step %d.",
            self._standing.recoveries,
            lost,
            newest.place.steps if newest else 0,
        )

    def _step(self, begun: Begun) -> Report | None:
        run, counters, evaluations = self._run, begun.schedule.counters, begun.evaluations
        if self._around.lock.is_lost:
            raise TrainingError(
                f"Another process has taken over {self._around.storage.location}, so this one stops."
            )
        if self._is_over(begun):
            self._conclude(begun)
            return None
        self._report(begun.schedule.round())
        before, self._checked_steps = self._checked_steps, counters.steps
        if crosses(run.eval_every, before, counters.steps) and not evaluations.is_behind:
            evaluations.order(Candidate(counters.rounds, counters.steps, begun.schedule.weights[-1]))
        self._read_evaluations(begun, counters.rounds - run.eval_lag)
        self._is_checkpoint_due |= crosses(run.checkpoint_every, before, counters.steps)
        is_shard_starting = any(shard.preludes for shard in self._fleet.shards)  # It would hold a save up.
        if self._is_checkpoint_due and not is_shard_starting and not self._is_over(begun):
            self._save(begun)
        elif self._writer.has_news:
            self._await_checkpoint()
        metrics, self._unseen = self._unseen, {}
        return Report(counters.steps, metrics)

    def _is_over(self, begun: Begun) -> bool:
        spent = begun.schedule.counters.steps >= self._run.steps
        return spent or begun.evaluations.passed or self._around.stop_reason() is not None

    def _report(self, rounds: list[Settled]) -> None:
        self._standing.recoveries += self._fleet.replacements
        self._fleet.replacements = 0
        for settled in rounds:
            self._standing.updates = settled.updates
            self._unseen |= self._around.reporter.round(settled, self._fleet, self._standing.recoveries)
        self._standing.note(self._unseen)

    def _read_evaluations(self, begun: Begun, until_round: int | None) -> None:
        for steps, result in begun.evaluations.read(until_round):
            self._around.reporter.evaluation(steps, result)
            self._unseen |= result.metrics
        self._standing.note(self._unseen)

    def _conclude(self, begun: Begun) -> None:
        counters, evaluations = begun.schedule.counters, begun.evaluations
        self._report(begun.schedule.settle())
        self._around.reporter.flush()
        is_spent = counters.steps >= self._run.steps
        if is_spent:
            is_ordered = any(candidate.steps == counters.steps for candidate in evaluations.pending)
            if not (is_ordered or self._around.reporter.has_evaluation(counters.steps)):
                evaluations.order(Candidate(counters.rounds, counters.steps, begun.schedule.weights[-1]))
            self._read_evaluations(begun, None)
        self._save_now(begun)
        if evaluations.passed and evaluations.best:
            self._standing.end(
                "finished",
                f"the policy of step {evaluations.best.steps:,} scored {evaluations.best.score:g}",
            )
        elif is_spent:
            self._standing.end("finished", "the budget is spent")
        else:
            self._standing.end("stopped", self._around.stop_reason() or "")

    def _save(self, begun: Begun) -> None:
        self._await_checkpoint()
        if self._run.is_async:  # Or the learner's snapshot would be ahead of the weights.
            self._report(begun.schedule.settle())
        self._is_checkpoint_due = False
        chosen_until = self._keeper.chosen_until(begun.schedule.counters.steps)
        facts = {
            "platform": begun.platform,
            "recoveries": self._standing.recoveries,
            "chosen_until": chosen_until,
        }
        self._writer.save(begun.schedule, begun.evaluations, facts, self._keeper.pruning(begun.evaluations))

    def _save_now(self, begun: Begun) -> None:
        self._report(begun.schedule.settle())
        self._save(begun)
        try:
            try:
                self._writer.wait()
            except WorkerLost:
                if not begun.schedule.mend():
                    raise
                self._save(begun)
                self._writer.wait()
        except OSError as error:
            raise TrainingError(
                f"Could not write a checkpoint to {self._around.storage.location}: {error}. "
                "Earlier ones are whole."
            ) from None

    def _await_checkpoint(self) -> None:
        try:
            self._writer.wait()
        except (OSError, WorkerLost) as error:
            if isinstance(error, WorkerLost) and not self._run.is_async:
                raise
            log.warning(
                "A checkpoint could not be written: %s. Earlier ones are whole, and training goes on.", error
            )

    def _newest_weights(self, begun: Begun) -> Columns:
        self._report(begun.schedule.settle())
        weights: Columns = self._fleet.fetch(begun.schedule.weights[-1])
        return {name: tensor.copy() for name, tensor in weights.items()}

    def close(self) -> None:
        self._writer.close()

    def abandon(self) -> None:
        """The run has failed. Let a checkpoint in progress, which is of an earlier round, come to its end."""
        try:
            self._await_checkpoint()
        except Exception as error:
            log.debug("The checkpoint in progress failed too: %r.", error)
