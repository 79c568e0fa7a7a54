"""The driver: orders rounds, evaluations and checkpoints, and rolls everything back when a worker is lost."""

import collections
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from covey.actors.envs.calls import EnvCall
from covey.cluster.checkpoints.clock import CheckpointClock
from covey.cluster.checkpoints.find import FoundCheckpoint, find_checkpoint
from covey.cluster.checkpoints.records import Facts
from covey.cluster.checkpoints.repeats import RepeatCheck
from covey.cluster.checkpoints.restore import restore
from covey.cluster.checkpoints.retention import Pruner, Retention
from covey.cluster.checkpoints.save import Checkpointer, ReplayFilesLost
from covey.cluster.lifecycle import RunContext
from covey.cluster.observers.events import Report
from covey.cluster.observers.reporter import crosses
from covey.cluster.planning.commands import Command, checked_change
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.manifest import CheckpointId, Damaged
from covey.cluster.schedules.schedule import RoundResult, Schedule
from covey.cluster.schedules.steering import Steering
from covey.cluster.sizing import Sizing
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import CannotSplit, Rearrange, WorkerLost
from covey.common.errors import CheckpointError, ConfigError, TrainingError
from covey.common.state import Columns

log = logging.getLogger("covey")

T = TypeVar("T")

HURRIED_SECONDS = 5.0
"""After a signal, a witness that would take longer is not waited for."""


class Driver:
    def __init__(
        self,
        experiment: Experiment,
        fleet: Fleet,
        context: RunContext,
        found: FoundCheckpoint | None,
        retention: Retention | None,
        initial: Columns | None,
    ) -> None:
        self._experiment, self._run, self._fleet, self._context = experiment, experiment.run, fleet, context
        self._storage, self._status = context.storage, context.status
        self._initial = initial
        self._repeats = RepeatCheck(self._storage, found.manifest.rounds if found else None)
        self._checkpointer = Checkpointer(
            self._storage, experiment, fleet, lambda steps: context.hub.send("on_checkpoint", steps)
        )
        self._checkpointer.newest = found
        self._damaged: dict[CheckpointId, CheckpointError] = {}
        self._pruner = Pruner(self._run, self._storage, context.reporter, retention, found)
        self._schedule: Schedule | None = None
        """None until the workers have been started, and again after a loss."""
        self._platform: dict[str, str] = {}
        self._steering, self._sizing = (
            Steering(experiment, fleet),
            Sizing(experiment, fleet, context.stop_reason),
        )
        self._unseen: dict[str, float | str] = {}
        """The metrics that the next step's report will have."""
        self._settled: collections.deque[tuple[int, dict[str, float | str]]] = collections.deque()
        """Rounds whose metrics have yet to enter `_unseen`."""
        self._reported_rounds = 0
        """How far the user's loop has got. A rollback plays up to here again before the loop hears of it."""
        self._seen_round = self._seen_evaluation = -1
        """The last round, and the steps of the last evaluation, whose metrics are bound for the loop."""
        self.is_between_rounds = True
        self.is_watched = True
        """Whether users' code sees the reports, and so may act on an evaluation."""
        self._losses_in_a_row = 0
        self._checked_steps = 0
        """The step up to which intervals have fired. A schedule may also count steps between two rounds."""
        self._is_checkpoint_due = False
        self._clock = CheckpointClock(self._run.checkpoint_seconds, self._run.checkpoint_share or 1.0)
        self._saved_by_loop = -1
        """The round after which the user's loop last asked for a checkpoint."""
        self._known_reasons = {self._run.rules.inexact_because, *(found.manifest.inexact if found else ())}
        if found:
            self._status.details["witnessed"] = False
        self._furthest_saved = found.place.steps if found else -1

    @property
    def newest_checkpoint(self) -> FoundCheckpoint | None:
        return self._checkpointer.newest

    def start(self) -> None:
        self._with_recovery(lambda schedule: None)

    def step(self) -> Report | None:
        """One more round. None once the run has ended."""
        return self._with_recovery(self._step)

    def save(self) -> None:
        self._with_recovery(self._save_now)
        self._saved_by_loop = self._reported_rounds

    def weights(self) -> Columns | None:
        return self._with_recovery(self._newest_weights)

    @property
    def is_stochastic(self) -> bool:
        """Whether the last policy to be evaluated was better when it sampled."""
        return bool(self._schedule and self._schedule.evaluations.ledger.stochastic)

    @property
    def steered_settings(self) -> dict[str, Any]:
        return self._steering.settings

    def change_settings(self, asked: dict[str, Any]) -> None:
        if settings := checked_change(self._experiment, self._steering.settings, asked):
            self._command(None, settings)

    def call_envs(self, call: EnvCall, has_arguments: bool) -> list[Any]:
        kinds = self._steer(lambda schedule: list(self._steering.kinds(call.name)))
        env = self._experiment.recipe.source.name
        if None in kinds:
            hint = " If only its single envs have it, set native_envs=False." * self._run.native_envs
            raise ConfigError(f"{env} has no method or attribute '{call.name}'.{hint}")
        if call.assigns or kinds != ["value"]:
            return self._command(call, {})
        if has_arguments:
            raise ConfigError(f"'{call.name}' of {env} is no method. To set it, use run.set_env_attr.")
        return self._steer(lambda schedule: self._steering.read(call))

    def _command(self, call: EnvCall | None, settings: dict[str, Any]) -> list[Any]:
        answers = self._steer(partial(self._give, call, settings))
        if (
            self._saved_by_loop == self._reported_rounds
        ):  # A resume from there would not report this round again.
            self.save()
        return answers

    def _give(self, call: EnvCall | None, settings: dict[str, Any], schedule: Schedule) -> list[Any]:
        return self._steering.give(Command(schedule.counters.rounds, call, settings), schedule.counters)

    def _steer(self, action: Callable[[Schedule], list[Any]]) -> list[Any]:
        """If the user's code raises, some workers may have changed, so a rollback undoes it."""

        def attempt(schedule: Schedule) -> list[Any] | Exception:
            if schedule.counters.rounds < self._reported_rounds:  # It was stopped as it caught up.
                return []
            try:
                return action(schedule)
            except WorkerLost:
                raise
            except Exception as error:
                return error

        outcome = self._with_recovery(attempt)
        if isinstance(outcome, Exception):
            log.info("Rolling back, to undo a change that raised %s.", type(outcome).__name__)
            self._with_recovery(self._drop_workers)
            self._with_recovery(lambda schedule: None)
            raise outcome
        return outcome or []

    def _drop_workers(self, schedule: Schedule) -> None:
        self._await_checkpoint()
        self._schedule = None

    def _with_recovery(self, action: Callable[[Schedule], T]) -> T | None:
        if not self.is_between_rounds:
            raise TrainingError("This run has failed. Resume it to go on from its last checkpoint.")
        self.is_between_rounds, result = False, None
        while self._status.state == "running":
            try:
                result = action(self._caught_up(self._schedule or self._restore()))
                break
            except WorkerLost as lost:
                self._recover(lost)
        self.is_between_rounds = True
        return result

    def _caught_up(self, schedule: Schedule) -> Schedule:
        """After a rollback, play the rounds again that the user's loop has seen, and repeat its commands."""
        self._steering.repeat(schedule.counters)
        while schedule.counters.rounds < self._reported_rounds and not self._is_over(schedule):
            self._play_round(schedule)
            self._steering.repeat(schedule.counters)
        return schedule

    def _restore(self) -> Schedule:
        """From the newest checkpoint. If its replay turns out to be damaged, from the one before."""
        while True:  # Ends when no checkpoint is left.
            found = self._checkpointer.newest
            try:
                saved = found.manifest if found else None
                restored = restore(
                    self._experiment, self._fleet, self._storage, saved, self._initial, self._sizing.arrange
                )
                break
            except Damaged as error:
                if found is None or (found.is_chosen and not self._status.has_begun):
                    raise
                self._damaged[found.place] = error
                self._find_checkpoint(until=found.place)
        self._checkpointer.build_on(found, restored.same_replay)
        self._context.go_back_to(found)
        counters = restored.schedule.counters
        if not self._status.has_begun:
            self._steering = Steering(self._experiment, self._fleet, counters.commands)
            device = restored.platform["device"]
            log.info("The learner runs on %s.", "the CPU" if device == "cpu" else f"the GPU ({device})")
            self._status.details["device"] = device
            for name, value in self._steering.settings.items():
                log.info("The run's loop had changed %s to %r, which still holds.", name, value)
        self._status.follow(counters, found.manifest.updates if found else 0, self._fleet)
        self._context.rewind(counters.steps)
        self._status.note_evaluation(self._context.reporter.last_evaluation())
        self._status.note_best(restored.schedule.evaluations.best)
        self._repeats.rewind(counters.rounds)
        self._warn_if_inexact()
        self._schedule, self._platform = restored.schedule, restored.platform
        self._checked_steps, self._is_checkpoint_due = counters.steps, False
        self._clock.restart()
        return restored.schedule

    def _find_checkpoint(self, until: CheckpointId) -> FoundCheckpoint | None:
        found = find_checkpoint(
            self._storage, self._run.checkpoint_replay, until=until, damaged=self._damaged
        )
        self._checkpointer.newest = found
        return found

    def _recover(self, lost: WorkerLost) -> None:
        # Ray may take seconds to notice that a node is gone, and the first try to recover then fails too.
        is_same_loss = self._schedule is None and self._losses_in_a_row and self._sizing.has_lost_node()
        self._schedule = None
        try:
            self._await_checkpoint()
        except WorkerLost as also:
            log.debug("The checkpoint in progress is lost too: %s.", also)
        newest = self._checkpointer.newest
        if reason := self._context.stop_reason():  # A scheduler's SIGTERM often reaches the workers too.
            self._status.fall_back_to(newest.manifest if newest else None)
            self._status.end("stopped", f"{reason}, and {lost}")
            return
        if isinstance(lost, CannotSplit):
            self._sizing.keep_whole(str(lost))
        if isinstance(lost, Rearrange) or is_same_loss:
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
                newest = self._find_checkpoint(until=newest.place)
            except CheckpointError as error:
                raise TrainingError(f"Cannot recover, though {lost}: {error}") from None
        self._status.recoveries += 1
        log.warning(
            "Recovery %d: %s. Rolling back to step %d.",
            self._status.recoveries,
            lost,
            newest.place.steps if newest else 0,
        )

    def _step(self, schedule: Schedule) -> Report | None:
        self._context.claim.require_held()
        if self._is_over(schedule):
            self._conclude(schedule)
            return None
        if reason := self._sizing.reason_to_move():
            self._save_now(schedule)
            log.info("The workers move at step %d, since %s.", schedule.counters.steps, reason)
            raise Rearrange(reason)
        self._play_round(schedule)
        self._reported_rounds = schedule.counters.rounds
        metrics, self._unseen = self._unseen, {}
        return Report(schedule.counters.steps, metrics, wall_time=self._status.wall_time())

    def _play_round(self, schedule: Schedule) -> None:
        run, counters, evaluations = self._run, schedule.counters, schedule.evaluations
        # A checkpoint waits until now, so that it holds what the user's loop made of the last report.
        # A shard that is still starting would hold it up.
        is_due = self._is_checkpoint_due
        if (is_due or self._clock.is_due) and not any(shard.setup_tasks for shard in self._fleet.shards):
            if self._clock.is_due or self._clock.affords(self._checkpointer.env_seconds):
                self._save(schedule, by_clock=not is_due)
            self._is_checkpoint_due = False
            self._report(schedule.settle())  # A rollback will not give these rounds' metrics again.
            if is_due:
                self._show_rounds(math.inf)
        elif self._checkpointer.has_ended:
            self._await_checkpoint()
        self._report(schedule.round())
        self._show_rounds(counters.rounds - run.lag - 2)
        counters.require_few_env_errors(run, is_final=False)
        before, self._checked_steps = self._checked_steps, counters.steps
        if crosses(run.eval_every, before, counters.steps) and not evaluations.is_behind:
            evaluations.submit(counters.rounds, counters.steps, schedule.in_flight.weights[-1])
        in_turns = self._sizing.envs_interfere
        self._read_evaluations(schedule, None if in_turns else counters.rounds - self._extra_eval_lag())
        self._is_checkpoint_due |= crosses(run.checkpoint_every, before, counters.steps)
        self._clock.end_round()

    def _extra_eval_lag(self) -> int:
        """Slow envs get until the next evaluation, if nothing that reaches the weights can tell."""
        run = self._run
        if self.is_watched or run.stop_at_return is not None or len(self._fleet.having("evaluator")) < 2:
            return 0
        return max(0, (run.eval_every or 0) // (run.total_envs * run.rollout_steps) - run.eval_lag)

    def _is_over(self, schedule: Schedule) -> bool:
        spent = schedule.counters.steps >= self._run.steps
        return spent or schedule.evaluations.passed or self._context.stop_reason() is not None

    def _report(self, rounds: list[RoundResult]) -> None:
        self._status.recoveries += self._fleet.replacements
        self._fleet.replacements = 0
        for settled in rounds:
            self._status.updates = settled.updates
            if digest := settled.digest:
                digest = digest._replace(commands=self._steering.digest(digest.round))
                self._repeats.check(digest, self._status.counters)
                if self._repeats.is_witnessed:
                    self._status.details["witnessed"] = True
            metrics = self._context.reporter.round(settled, self._fleet, self._status.recoveries)
            if digest is None or digest.round > self._seen_round:
                self._seen_round = digest.round if digest else -1
                self._settled.append((self._seen_round, metrics))
                self._status.note(metrics)
        self._warn_if_inexact()

    def _warn_if_inexact(self) -> None:
        for reason in self._status.counters.inexact:
            if reason not in self._known_reasons:
                self._known_reasons.add(reason)
                log.warning("From here the run is not exact: %s.", reason)

    def _show_rounds(self, until: float) -> None:
        """The loop may steer by metrics, so a checkpoint by the clock must not bring it any sooner."""
        while self._settled and self._settled[0][0] <= max(-1, until):
            self._unseen |= self._settled.popleft()[1]

    def _settle(self, schedule: Schedule) -> None:
        self._report(schedule.settle())
        self._show_rounds(math.inf)

    def _read_evaluations(self, schedule: Schedule, round_: int | None) -> None:
        reporter = self._context.reporter
        for steps, result in schedule.evaluations.read(round_):
            reporter.evaluation(steps, result)
            self._status.note_evaluation(reporter.last_evaluation())
            if steps > self._seen_evaluation:
                self._unseen, self._seen_evaluation = self._unseen | result.metrics, steps
        self._status.note_best(schedule.evaluations.best)

    def _awaits_score(self, schedule: Schedule) -> bool:
        """Whether the budget is spent, and the policy that the run hands over has not been evaluated."""
        steps = schedule.counters.steps
        if steps < self._run.steps or not self._run.eval_every or schedule.evaluations.passed:
            return False
        return not self._context.reporter.has_evaluation(steps)

    def _conclude(self, schedule: Schedule) -> None:
        counters, evaluations = schedule.counters, schedule.evaluations
        self._settle(schedule)
        self._context.reporter.flush()
        is_spent = counters.steps >= self._run.steps
        counters.require_few_env_errors(self._run, is_final=is_spent or evaluations.passed)
        if is_spent:
            self._finish_evaluations(schedule)
        self._save_now(schedule)
        if self._awaits_score(schedule):
            last = self._context.reporter.last_evaluation()
            raise TrainingError(
                f"Training is done and saved, but the policy of step {counters.steps:,} could not be "
                f"evaluated: {evaluations.failure.rstrip('.')}. "
                + (f"The last score is that of step {last.steps:,}. " if last else "")
                + "A resume evaluates it again, or with eval_every = 0 does without."
            )
        if is_spent or evaluations.passed:
            evaluations.require_few_env_errors()
        failures = evaluations.ledger.failures
        caveat = f", but {failures} of its evaluations failed" if failures else ""
        if evaluations.passed and (best := evaluations.best):
            reason = f"the policy of step {best.steps:,} scored {best.estimate:g} on fresh episodes"
            self._status.end("finished", reason + caveat)
        elif is_spent:
            self._status.end("finished", "the budget is spent" + caveat)
        else:
            self._status.end("stopped", self._context.stop_reason() or "")

    def _finish_evaluations(self, schedule: Schedule) -> None:
        counters, evaluations = schedule.counters, schedule.evaluations
        if self._awaits_score(schedule):
            if not any(candidate.steps == counters.steps for candidate in evaluations.pending):
                evaluations.submit(counters.rounds, counters.steps, schedule.in_flight.weights[-1])
            if self._clock.is_due_within(0.1):  # The last evaluations may be long, and heed no signal.
                self._save(schedule, by_clock=True)
        self._read_evaluations(schedule, None)
        evaluations.estimate_best(counters.rounds)
        self._read_evaluations(schedule, None)

    def _save(self, schedule: Schedule, by_clock: bool = False) -> None:
        self._await_checkpoint()
        self._report(schedule.prepare_checkpoint())
        if self._repeats.is_pending(schedule.counters.rounds):  # A difference must reach the checkpoint.
            self._report(schedule.settle())
        newest = self._checkpointer.newest
        self._repeats.forget_before(newest.manifest.rounds if newest else 0)
        self._is_checkpoint_due = False
        self._clock.restart()
        facts = Facts(
            platform=self._platform,
            sources=self._experiment.sources,
            recoveries=self._status.recoveries,
            chosen_until=self._pruner.chosen_until(schedule.counters.steps),
            passed=schedule.evaluations.passed,
            by_clock=by_clock,
            awaits_score=self._awaits_score(schedule),
        )
        self._checkpointer.save(schedule, facts, self._pruner.pruning(schedule.evaluations))

    def _save_now(self, schedule: Schedule) -> None:
        self._settle(schedule)
        self._save(schedule)
        try:
            try:
                self._checkpointer.wait()
                return
            except WorkerLost as lost:
                schedule.tolerate(lost)
                schedule.replace_lost_shards()
            except ReplayFilesLost as error:
                log.warning("The whole replay is saved again, since %s.", error)
            self._save(schedule)
            self._checkpointer.wait()
        except OSError as error:
            self._context.claim.require_held()
            raise TrainingError(
                f"Could not write a checkpoint to {self._storage.location}: {error}. Earlier ones are whole."
            ) from None

    def _await_checkpoint(self) -> None:
        try:
            self._checkpointer.wait()
        except ReplayFilesLost as error:
            log.warning("The whole replay is saved again, since %s.", error)
            self._is_checkpoint_due = True
        except (OSError, WorkerLost) as error:
            self._context.claim.require_held()
            if isinstance(error, WorkerLost):
                if self._schedule is None:
                    raise
                self._schedule.tolerate(error)
            log.warning(
                "A checkpoint could not be written: %s. Earlier ones are whole, and training goes on.", error
            )

    def _newest_weights(self, schedule: Schedule) -> Columns:
        self._settle(schedule)
        weights: Columns = self._fleet.fetch(schedule.in_flight.weights[-1])
        return {name: tensor.copy() for name, tensor in weights.items()}

    def leave_witness(self) -> None:
        """Call once the run has ended in a checkpoint. Nothing that goes wrong here can cost it anything."""
        schedule, self._schedule = self._schedule, None
        if schedule is None or schedule.counters.inexact or not self._run.witness:
            return
        is_slow = (self._run.lag + 1) * self._clock.last_round_seconds > HURRIED_SECONDS
        rounds = schedule.witness()
        try:
            while not (is_slow and self._context.signals.received) and (digest := next(rounds, None)):
                self._repeats.leave(digest._replace(commands=self._steering.digest(digest.round)))
        except Exception as error:
            log.info(
                "The stop leaves less for a resume to compare with, since the next round raised %r.", error
            )

    def close(self) -> None:
        self._checkpointer.close()
        self._repeats.close()

    def abandon(self) -> None:
        """The run has failed. Let a checkpoint in progress, which is of an earlier round, come to its end."""
        try:
            self._await_checkpoint()
        except Exception as error:
            log.debug("The checkpoint in progress failed too: %r.", error)
