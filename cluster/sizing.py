"""Choosing the layout before any worker is built: how many processes step a run's envs."""

import logging
import math
import time
from collections.abc import Callable
from functools import cached_property

from covey.actors.collect.timing import StepCost, time_env
from covey.actors.collect.traces import Traces, first_difference, merged
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import EARLY_EVALUATION_ROUNDS, processes_for, rounds_to_evaluation
from covey.cluster.workers.actors import Actors
from covey.cluster.workers.building import ACTOR, EVALUATOR, LEARNER
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.messages import ActorReport, ActRequest
from covey.cluster.workers.runtime import CannotSplit, EnvsInterfere, Placement, WorkerLost
from covey.learners.algorithm import Progress

log = logging.getLogger("covey")

FIRST_START_SECONDS = 15.0
"""After a stop signal, how long a run's first start may go on, to reach a checkpoint."""


class Sizing:
    """It takes as many processes as are asked for or help, as the envs allow, and as there is room for."""

    def __init__(self, experiment: Experiment, fleet: Fleet, stop_reason: Callable[[], str | None]) -> None:
        run = self._run = experiment.run
        self._experiment, self._fleet, self._stop_reason = experiment, fleet, stop_reason
        self._name = experiment.recipe.source.name
        self._is_fixed = run.inline or "processes" in run.rules.unused
        self._wanted, self._core_share = run.actors if self._is_fixed else run.first_processes, 1.0
        self._placement = Placement() if self._is_fixed else fleet.runtime.placement
        self.has_lost_node = self._placement.has_lost_node
        self._may_grow = run.processes == "auto" and run.witness and experiment.envs_in_actor > 1
        self._is_tried = self._evaluates_early = False
        self._inexact_because: list[str] = []
        self.envs_interfere = False
        """Whether envs that run side by side were seen to affect each other. Evaluation's would too."""
        self._announced, self._starts, self._stop_by = 0, 0, math.inf
        fleet.interrupt = self._interrupt
        if experiment.cannot_split:
            self.keep_whole(experiment.cannot_split)

    def arrange(self, steps: int, was_split: bool) -> list[str]:
        """Size the fleet for a restore to `steps`. Returns why choosing the size has cost exactness."""
        actors, self._starts = self._run.actors, self._starts + 1
        self._evaluates_early = rounds_to_evaluation(self._run, steps) <= EARLY_EVALUATION_ROUNDS
        if self._place() == actors and self._may_grow:
            self._grow(steps)
        if self._place() > actors and not (self._is_tried or was_split):
            if obstacle := self._try_slices():
                self.keep_whole(obstacle)
            self._is_tried = True
        if self._announced != (count := self._place()) and not self._is_fixed:
            lack = f", until there is room for {self._wanted}" if count < self._wanted else ""
            log.info("%s the envs%s.", f"{count} processes step" if count > 1 else "One process steps", lack)
            if (evaluators := self._fleet.evaluators) > 1:
                log.info("%d evaluators share the evaluations.", evaluators)
        self._announced = count
        return self._inexact_because

    def _place(self) -> int:
        placement = self._placement
        if not placement.is_placed(self._wanted, self._core_share):
            self._fleet.vacate(politely=not placement.has_lost_node())
        processes = placement.place(self._wanted, self._core_share, self._stop_reason)
        self._fleet.resize(processes, evaluators=int(self._evaluates_early))
        return len(self._fleet.actors)

    def _grow(self, steps: int) -> None:
        run, free = self._run, self._placement.free_resources()
        if not (free and (cost := self._cost)):
            return
        count = processes_for(run, self._experiment.envs_in_actor, run.steps - steps, cost, free)
        if count > 1:
            self._wanted, self._core_share, self._may_grow = run.actors * count, cost.core_share, False
            log.info(
                "A step of %s takes %.3g ms, and keeps a core %.0f%% busy, so %d processes share the envs.",
                *(self._name, 1e3 * cost.seconds, 100 * cost.core_share, self._wanted),
            )

    @cached_property
    def _cost(self) -> StepCost | None:
        """One env is timed where it will run, and where a crash or a hang cannot take the driver down."""
        fleet = self._fleet
        fleet.reset()
        classes = {"actor": ACTOR, "learner": LEARNER, "evaluator": EVALUATOR}
        imports = [
            fleet.submit(one, "import", name) for role, name in classes.items() for one in fleet.having(role)
        ]
        timing = fleet.submit(
            fleet.actors[0], "run", time_env, self._experiment.recipe, self._run.actor_threads
        )
        timed: tuple[StepCost | None, list[str]] = fleet.await_starting([*imports, timing])[-1]
        cost, changed = timed
        self._inexact_because += [
            f"timing {self._name} changed {name}, which it reads. With --processes given, nothing is timed"
            for name in changed
        ]
        return cost

    def _try_slices(self) -> str | None:
        """Play a round whole and in slices, on envs that are thrown away. Returns any obstacle."""
        self._fleet.reset()
        obstacles, whole = self._play(whole=True)
        if not obstacles:
            try:
                obstacles, sliced = self._play(whole=False)
                if not obstacles and not _difference(whole, sliced):
                    return None
            except EnvsInterfere as found:
                log.debug("In the trial of slices, %s.", found)
            except CannotSplit as refusal:
                obstacles = [str(refusal)]
            except WorkerLost:
                raise
            except Exception as error:
                log.warning("A round that went well whole raised %r in slices.", error)
        # If the round goes as it did at first, the trial has left nothing behind.
        if difference := _difference(whole, self._play(whole=True)[1]):
            self._inexact_because.append(
                f"splitting {self._name} was tried, and afterwards {difference} was not as before. It keeps "
                "state outside its copies, so give --processes 1"
            )
        self.envs_interfere = not obstacles
        return (
            obstacles[0]
            if obstacles
            else (
                "a round went another way in slices than whole. Its envs may affect each other, as through "
                "a file or a server"
            )
        )

    def _play(self, whole: bool) -> tuple[list[str], list[ActorReport]]:
        """A first round with untrained weights. Returns what speaks against slices, and the reports."""
        run, actors = self._run, Actors(self._experiment, self._fleet, whole)
        actors.close()
        starting = [task for actor in range(run.actors) for task in actors.start(actor, sliceable=True)]
        obstacles = [*actors.reasons(starting), *filter(None, actors.ask("cannot_split") if whole else ())]
        request = ActRequest(Progress(0, 0, run.anneal_steps or run.steps), {}, is_traced=True)
        acting = [actors.act(actor, request) for actor in range(run.actors)]
        reports: list[ActorReport] = [self._fleet.results(tasks)[-1] for tasks in acting]
        return obstacles + [reason for report in reports for reason in report.inexact_because], reports

    def give_up_slices(self, refusal: CannotSplit) -> None:
        if isinstance(refusal, EnvsInterfere):
            self.envs_interfere = True
            self._inexact_because.append(
                f"{self._name} was split, and {refusal}. Give each env files and folders of its own"
            )
        self.keep_whole(str(refusal))

    def keep_whole(self, obstacle: str) -> None:
        if self._wanted > self._run.actors:
            log.warning(
                "Each actor's envs stay in one process, since splitting %s could change the run: %s. "
                "More --actors, each with fewer envs, would also use more processes.",
                *(self._name, obstacle),
            )
        self._wanted, self._core_share, self._may_grow = min(self._wanted, self._run.actors), 1.0, False

    def reason_to_move(self) -> str | None:
        """Why the workers should be placed again now, from a checkpoint of this very round."""
        return self._placement.reason_to_move(self._fleet.nodes) if self._run.checkpoint_replay else None

    def _interrupt(self) -> None:
        if self.has_lost_node():
            raise WorkerLost("a node was lost")
        if self._stop_reason():
            self._stop_by = min(self._stop_by, time.monotonic() + FIRST_START_SECONDS)
            if self._starts > 1 or time.monotonic() > self._stop_by:
                raise WorkerLost("a worker had yet to start")


def _difference(first: list[ActorReport], again: list[ActorReport]) -> str | None:
    if [report.digest for report in first] != [report.digest for report in again]:
        return "a round"
    before, after = (merged(report.traces or Traces() for report in reports) for reports in (first, again))
    return first_difference(before, after)
