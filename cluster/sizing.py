"""How many processes step a run's envs: as asked, as measured, and as the cluster has room for."""

import logging
import math
import time
from collections.abc import Callable

from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import Room
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import CannotSplit, EnvsInterfere, Rearrange, WorkerLost, WorthSplitting

log = logging.getLogger("covey")

FIRST_START_SECONDS = 15.0
"""After a stop signal, how long a run's first start may go on, to reach a checkpoint."""


class Sizing:
    """It outlives rollbacks. Every change of size goes through a restore, which checks the envs."""

    def __init__(self, experiment: Experiment, fleet: Fleet, stop_reason: Callable[[], str | None]) -> None:
        self._experiment, self._run, self._fleet = experiment, experiment.run, fleet
        self._stop_reason = stop_reason
        self._wanted, self._core_share = self._run.first_processes, 1.0
        self._placement = None if "processes" in self._run.rules.unused else fleet.runtime.placement
        self._may_split = self._run.processes == "auto" and experiment.envs_in_actor > 1
        self.envs_interfere = False
        """Whether envs that run side by side were seen to affect each other. Evaluation's would too."""
        self._room: Room | None = None
        self._said, self._stop_by = 0, math.inf
        fleet.interrupt = self._interrupt
        if experiment.why_whole and self._wanted > self._run.actors:
            self.take(CannotSplit(experiment.why_whole))

    def arrange(self, steps: int) -> Room | None:
        """Before a restore to `steps`. Returns the room within which actors may ask for more processes."""
        run, fleet, placement = self._run, self._fleet, self._placement
        if placement is None:
            fleet.resize(run.actors)
            return None
        evaluators = len(fleet.having("evaluator"))
        if not placement.is_placed(self._wanted, self._core_share):
            fleet.vacate(politely=not placement.has_lost_node())
        fleet.resize(placement.place(self._wanted, self._core_share, self._stop_reason))
        if self._said != (count := len(fleet.actors)):
            lack = f", until there is room for {self._wanted}" if count < self._wanted else ""
            log.info("%s the envs%s.", f"{count} processes step" if count > 1 else "One process steps", lack)
        if evaluators != (now := len(fleet.having("evaluator"))) > 1:
            log.info("%d evaluators share the evaluations.", now)
        self._said = count
        if self._may_split and count == run.actors and (spare := placement.free_resources()):
            rounds = math.ceil((run.steps - steps) / (run.total_envs * run.rollout_steps))
            cores, free = spare.cores / run.actors, spare.free_bytes / run.actors
            self._room = Room(cores, free, self._experiment.envs_in_actor, run.rollout_steps, rounds)
            return self._room
        return None

    def take(self, request: Rearrange) -> None:
        name, actors = self._experiment.recipe.source.name, self._run.actors
        if isinstance(request, WorthSplitting) and self._experiment.why_whole:
            request = CannotSplit(self._experiment.why_whole)
        if isinstance(request, WorthSplitting) and self._room:
            cost, self._may_split = request.cost, False
            self._wanted, self._core_share = actors * self._room.processes_for(cost), cost.core_share
            log.info(
                "A step of %s takes %.3g ms, and keeps a core %.0f%% busy, so %d processes share the envs.",
                *(name, 1e3 * cost.seconds / self._room.envs, 100 * cost.core_share, self._wanted),
            )
            self._said = self._wanted
        elif isinstance(request, CannotSplit):
            self._wanted, self._core_share, self._may_split = min(self._wanted, actors), 1.0, False
            self.envs_interfere |= isinstance(request, EnvsInterfere)
            log.warning(
                "Each actor's envs stay in one process, since splitting %s could change the run: %s. "
                "More --actors, each with fewer envs, would also use more processes.",
                *(name, request),
            )

    def reason_to_move(self) -> str | None:
        """Why the workers should be placed again now, from a checkpoint of this very round."""
        if self._placement is None or not self._run.checkpoint_replay:
            return None
        return self._placement.reason_to_move(self._fleet.nodes)

    def has_lost_node(self) -> bool:
        return self._placement is not None and self._placement.has_lost_node()

    def _interrupt(self) -> None:
        if self.has_lost_node():
            raise WorkerLost("a node was lost")
        if self._stop_reason():
            self._stop_by = min(self._stop_by, time.monotonic() + FIRST_START_SECONDS)
            if self._fleet.recovery or time.monotonic() > self._stop_by:
                raise WorkerLost("a worker had yet to start")
