"""The driver: decides when a run plays a round, is evaluated, is saved, is steered and ends."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from covey.actors.envs.calls import EnvCall
from covey.cluster.checkpoints.clock import CheckpointClock
from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.retention import Pruner, Retention
from covey.cluster.checkpoints.save import Checkpointer
from covey.cluster.lifecycle import RunContext
from covey.cluster.observers.events import Report
from covey.cluster.observers.reporter import crosses
from covey.cluster.planning.commands import checked_change
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import rounds_to_evaluation
from covey.cluster.recovery import Recovery
from covey.cluster.reporting import Reporting
from covey.cluster.schedules.handover import prefers_best
from covey.cluster.schedules.schedule import Schedule
from covey.cluster.schedules.steering import Steering
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import Rearrange, WorkerLost
from covey.common.errors import ConfigError, TrainingError
from covey.common.state import Columns

log = logging.getLogger("covey")

T = TypeVar("T")

HURRIED_SECONDS = 5.0
"""After a signal, a witness that would take longer is not waited for."""
EVALUATOR_LEAD_SECONDS = 15.0
"""How long before they are needed the evaluators start."""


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
        self._status, self._steering = context.status, Steering(experiment, fleet)
        self.saver = Checkpointer(
            experiment, fleet, context.claim, found, partial(context.hub.send, "on_checkpoint")
        )
        self._pruner = Pruner(self._run, context.storage, context.reporter, retention, found)
        self._clock = CheckpointClock(self._run.checkpoint_seconds, self._run.checkpoint_share or 1.0)
        self._recovery = Recovery(experiment, fleet, context, self.saver, initial)
        self._reporting = Reporting(fleet, context, self._steering, found)
        self._schedule: Schedule | None = None
        """None until the workers have been started, and again after a loss."""
        self._platform: dict[str, str] = {}
        self._reported_rounds = 0
        """How far the user's loop has got. A rollback plays up to here again before the loop hears of it."""
        self._saved_by_loop = -1
        """The round after which the user's loop last asked for a checkpoint."""
        self._checked_steps = 0
        """The step up to which intervals have fired. A schedule may also count steps between two rounds."""
        self.is_between_rounds = True
        self.is_watched = True
        """Whether users' code sees the reports, and so may act on an evaluation."""

    def start(self) -> None:
        self._with_recovery(lambda schedule: None)

    def step(self) -> Report | None:
        """One more round. None once the run has ended."""
        return self._with_recovery(self._step)

    def new_evaluations(self) -> Iterator[Report]:
        while self._reporting.evaluated:
            yield self._reporting.evaluated.popleft()

    def save(self) -> None:
        self._with_recovery(self._save_now)
        self._saved_by_loop = self._reported_rounds

    def weights(self) -> Columns | None:
        return self._with_recovery(self._newest_weights)

    @property
    def is_stochastic(self) -> bool:
        """Whether the last policy to be evaluated was better when it sampled."""
        return bool(self._schedule and self._schedule.evaluations.standings.ledger.stochastic)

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
        answers = self._steer(lambda schedule: self._steering.give(schedule.counters, call, settings))
        # A resume from the loop's checkpoint would not report this round again, and so lose the command.
        if self._saved_by_loop == self._reported_rounds:
            self.save()
        return answers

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
        self.saver.finish(schedule)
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
                was_running, self._schedule = self._schedule is not None, None
                self._recovery.after(lost, was_running)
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
        schedule, self._platform, _ = self._recovery.restore()
        if not self._status.has_begun:
            device = self._status.details["device"] = self._platform["device"]
            log.info("The learner runs on %s.", "the CPU" if device == "cpu" else f"the GPU ({device})")
            self._steering.adopt(schedule.counters.commands)
            for name, value in self._steering.settings.items():
                log.info("The run's loop had changed %s to %r, which still holds.", name, value)
        found = self.saver.newest
        self._status.follow(schedule.counters, found.manifest.updates if found else 0, self._fleet)
        self._reporting.rewind(schedule)
        self._schedule, self._checked_steps, self.saver.is_due = schedule, schedule.counters.steps, False
        self._clock.restart()
        return schedule

    def _step(self, schedule: Schedule) -> Report | None:
        self._context.claim.require_held()
        if self._is_over(schedule):
            self._conclude(schedule)
            return None
        if reason := self._recovery.sizing.reason_to_move():
            self._save_now(schedule)
            log.info("The workers move at step %d, since %s.", schedule.counters.steps, reason)
            raise Rearrange(reason)
        if self._run.single_instance and not (self._run.inline or self.saver.newest):
            self._save_now(schedule)  # A rollback to the start cannot make this env anew.
        self._play_round(schedule)
        self._reported_rounds = schedule.counters.rounds
        return self._reporting.next_report(schedule.counters.steps)

    def _play_round(self, schedule: Schedule) -> None:
        run, counters, evaluations = self._run, schedule.counters, schedule.evaluations
        # A checkpoint waits until now, so that it holds what the user's loop made of the last report.
        # A shard that is still starting would hold it up.
        is_due = self.saver.is_due
        if (is_due or self._clock.is_due) and not any(shard.setup_tasks for shard in self._fleet.shards):
            if self._clock.is_due or self._clock.affords(self.saver.env_seconds):
                self._save(schedule, by_clock=not is_due)
            self.saver.is_due = False
            self._reporting.rounds(schedule.settle())  # A rollback will not give these rounds' metrics again.
            if is_due:
                self._reporting.release()
        elif self.saver.has_ended:
            self.saver.finish(schedule)
        self._reporting.rounds(schedule.round())
        self._reporting.release(counters.rounds - run.lag - 2)
        counters.require_few_env_errors(run, is_final=False)
        before, self._checked_steps = self._checked_steps, counters.steps
        if crosses(run.eval_every, before, counters.steps) and not evaluations.is_behind:
            evaluations.submit(counters.rounds, counters.steps, schedule.in_flight.weights[-1])
        in_turns = self._recovery.sizing.envs_interfere
        self._reporting.evaluations(
            evaluations, None if in_turns else counters.rounds - self._extra_eval_lag()
        )
        self.saver.is_due |= crosses(run.checkpoint_every, before, counters.steps)
        self._clock.end_round()
        if (
            rounds_to_evaluation(run, counters.steps) * self._clock.last_round_seconds
            < EVALUATOR_LEAD_SECONDS
        ):
            evaluations.start_evaluators()

    def _extra_eval_lag(self) -> int:
        """Slow envs get until the next evaluation, if nothing that reaches the weights can tell."""
        run = self._run
        if self.is_watched or run.stop_at_return is not None or self._fleet.evaluators < 2:
            return 0
        return max(0, (run.eval_every or 0) // (run.total_envs * run.rollout_steps) - run.eval_lag)

    def _is_over(self, schedule: Schedule) -> bool:
        spent = schedule.counters.steps >= self._run.steps
        return spent or schedule.evaluations.passed or self._context.stop_reason() is not None

    def _is_scored_last(self, schedule: Schedule) -> bool:
        """Whether the budget is spent, and the run is to end with an evaluation of its last policy."""
        is_spent = schedule.counters.steps >= self._run.steps
        return is_spent and bool(self._run.eval_every) and not schedule.evaluations.passed

    def _awaits_score(self, schedule: Schedule) -> bool:
        steps = schedule.counters.steps
        return self._is_scored_last(schedule) and not self._context.reporter.has_evaluation(steps)

    def _conclude(self, schedule: Schedule) -> None:
        counters, evaluations = schedule.counters, schedule.evaluations
        self._reporting.settle(schedule)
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
        failures = evaluations.standings.ledger.failures
        caveat = f", but {failures} of its evaluations failed" if failures else ""
        if evaluations.passed and (best := evaluations.best):
            episodes = "the latest training" if self._run.single_instance else "fresh"
            reason = f"the policy of step {best.steps:,} scored {best.estimate:g} on {episodes} episodes"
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
        self._reporting.evaluations(evaluations, None)
        evaluations.estimate_best(counters.rounds)
        self._reporting.evaluations(evaluations, None)
        if not self._awaits_score(schedule):
            evaluations.hands_over_best = prefers_best(self._experiment, self._fleet, schedule)

    def _save(self, schedule: Schedule, by_clock: bool = False) -> None:
        self.saver.finish(schedule)
        self._reporting.rounds(schedule.prepare_checkpoint())
        repeats, newest = self._reporting.repeats, self.saver.newest
        if repeats.is_pending(schedule.counters.rounds):  # A difference must reach the checkpoint.
            self._reporting.rounds(schedule.settle())
        repeats.forget_before(newest.manifest.rounds if newest else 0)
        self._clock.restart()
        facts = {
            "platform": self._platform,
            "recoveries": self._status.recoveries,
            "chosen_until": self._pruner.chosen_until(schedule.counters.steps),
            "by_clock": by_clock,
            "awaits_score": self._is_scored_last(schedule) and schedule.evaluations.hands_over_best is None,
            "hands_over_best": bool(schedule.evaluations.hands_over_best),
        }
        self.saver.save(schedule, facts, self._pruner.pruning(schedule.evaluations))

    def _save_now(self, schedule: Schedule) -> None:
        self._reporting.settle(schedule)
        self.saver.insist(schedule, partial(self._save, schedule))

    def _newest_weights(self, schedule: Schedule) -> Columns:
        self._reporting.settle(schedule)
        weights: Columns = self._fleet.fetch(schedule.in_flight.weights[-1])
        return {name: tensor.copy() for name, tensor in weights.items()}

    def leave_witness(self) -> None:
        """Call once the run has ended in a checkpoint. Nothing that goes wrong here can cost it anything."""
        schedule, self._schedule = self._schedule, None
        if (
            schedule is None
            or schedule.counters.inexact
            or not (self._run.witness and self.saver.can_restore_envs)
        ):
            return
        is_slow = (self._run.lag + 1) * self._clock.last_round_seconds > HURRIED_SECONDS
        rounds = schedule.witness()
        try:
            while not (is_slow and self._context.signals.received) and (digest := next(rounds, None)):
                self._reporting.repeats.leave(digest._replace(commands=self._steering.digest(digest.round)))
        except Exception as error:
            log.info(
                "The stop leaves less for a resume to compare with, since the next round raised %r.", error
            )

    def close(self) -> None:
        self.saver.close()
        self._reporting.repeats.close()

    def abandon(self) -> None:
        """The run has failed. Let a checkpoint in progress, which is of an earlier round, come to its end."""
        try:
            self.saver.finish(self._schedule)
        except Exception as error:
            log.debug("The checkpoint in progress failed too: %r.", error)
