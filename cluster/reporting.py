"""From a run's rounds and evaluations to its reports, its status, and the metrics that its loop sees."""

import collections
import logging
import math

from covey.actors.envs.symptoms import Symptom
from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.repeats import RepeatCheck
from covey.cluster.lifecycle import RunContext
from covey.cluster.observers.events import Report
from covey.cluster.schedules.evaluations import Evaluations
from covey.cluster.schedules.schedule import RoundResult, Schedule
from covey.cluster.schedules.steering import Steering
from covey.cluster.workers.fleet import Fleet

log = logging.getLogger("covey")


class Reporting:
    """The loop gets the metrics of a round or an evaluation once, even if a rollback repeats it."""

    def __init__(
        self, fleet: Fleet, context: RunContext, steering: Steering, found: FoundCheckpoint | None
    ) -> None:
        self._fleet, self._context, self._status, self._steering = fleet, context, context.status, steering
        self.repeats = RepeatCheck(context.storage, found.manifest.rounds if found else None)
        self._next: dict[str, float | str] = {}
        """The metrics of the loop's next report."""
        self._held: collections.deque[tuple[int, dict[str, float | str]]] = collections.deque()
        """Rounds whose metrics have yet to enter `_next`."""
        self.evaluated: collections.deque[Report] = collections.deque()
        """The evaluations that the loop has yet to take."""
        self._last_round = self._last_evaluation = -1
        self._named: set[Symptom | str] = set()
        self._known_reasons = {
            context.plan.run.rules.inexact_because,
            *(found.manifest.inexact if found else ()),
        }
        if found:
            self._status.details["witnessed"] = False

    def rewind(self, schedule: Schedule) -> None:
        """The run goes on from where this schedule stands."""
        self._context.rewind(schedule.counters.steps)
        self.repeats.rewind(schedule.counters.rounds)
        self._status.note_evaluation(self._context.reporter.last_evaluation())
        self._status.note_best(schedule.evaluations.best)
        self.rounds([])

    def rounds(self, results: list[RoundResult]) -> None:
        status = self._status
        status.recoveries += self._fleet.replacements
        self._fleet.replacements = 0
        for result in results:
            status.updates = result.updates
            if digest := result.digest:
                self.repeats.check(
                    digest._replace(commands=self._steering.digest(digest.round)), status.counters
                )
                if self.repeats.is_witnessed:
                    status.details["witnessed"] = True
            metrics = self._context.reporter.round(result, self._fleet, status.recoveries)
            if digest is None or digest.round > self._last_round:
                self._last_round = digest.round if digest else -1
                self._held.append((self._last_round, metrics))
                status.note(metrics)
        for reason in status.counters.inexact:
            if reason not in self._known_reasons:
                self._known_reasons.add(reason)
                log.warning("From here the run is not exact: %s.", reason)
        for symptom, words in status.counters.vitals.symptoms(self._context.plan.run.steps).items():
            if symptom not in self._named:
                self._named.add(symptom)
                log.warning("%s", words)

    def release(self, until_round: float = math.inf) -> None:
        """The loop may steer by metrics, so a checkpoint by the clock must not bring them any sooner."""
        while self._held and self._held[0][0] <= max(-1, until_round):
            self._next |= self._held.popleft()[1]

    def settle(self, schedule: Schedule) -> None:
        self.rounds(schedule.settle())
        self.release()

    def evaluations(self, evaluations: Evaluations, round_: int | None) -> None:
        """Report those that are due in this round, or with None all."""
        reporter = self._context.reporter
        for steps, result in evaluations.read(round_):
            reporter.evaluation(steps, result)
            self._status.note_evaluation(reporter.last_evaluation())
            if steps > self._last_evaluation:
                self._next, self._last_evaluation = self._next | result.metrics, steps
                self.evaluated.append(Report(steps, result.metrics, wall_time=self._status.wall_time()))
        self._status.note_best(evaluations.best)

    def next_report(self, steps: int) -> Report:
        metrics, self._next = self._next, {}
        return Report(steps, metrics, wall_time=self._status.wall_time())
