"""A run's resources over time: given up and taken again when nodes go, come or drain, or the run resizes."""

import logging
import time
from collections.abc import Callable, Collection, Sequence

import psutil
import ray
from ray.util.placement_group import PlacementGroup

from covey.cluster.hosting.node_health import NodeHealth
from covey.cluster.hosting.ray_internals import draining_nodes, free_resources_by_id
from covey.cluster.hosting.reservation import RELEASE_SECONDS, Reservation, usable_nodes
from covey.cluster.hosting.resources import (
    Demand,
    most_processes,
    shortage,
    with_fitting_learners,
    with_learners,
    with_processes,
)
from covey.cluster.planning.layout import FreeResources
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.sizes import machine_memory
from covey.cluster.workers.runtime import Placement, WorkerLost
from covey.common.cores import usable_cores

log = logging.getLogger("covey")

POLL_SECONDS = 1.0
MAX_WISHES = 64


class FixedPlacement(Placement):
    """On a private Ray, or in the caller's placement group. Only on the first may a run take more."""

    def __init__(self, run: RunConfig, reservation: Reservation, is_private: bool) -> None:
        self._run, self.reservation, self._is_private = run, reservation, is_private
        if is_private:
            self.cores = usable_cores()

    @property
    def learners(self) -> int:
        return self.reservation.learners

    def free_resources(self) -> FreeResources | None:
        if not self._is_private or self.reservation.of_actor.keys() - {"CPU"}:
            return None
        cores = usable_cores() - self.learners * (self._run.learner_threads or 1)
        memory = psutil.virtual_memory()
        free = min(memory.available, machine_memory() - sum(_own_sizes()))
        return FreeResources(max(1, cores) / self._run.actor_threads, free / 2)  # The replay has yet to fill.


def _own_sizes() -> list[int]:
    family = {process.pid for process in psutil.Process().children(recursive=True)}
    listed = psutil.process_iter(["memory_info"])
    return [one.info["memory_info"].rss for one in listed if one.pid in family and one.info["memory_info"]]


class ElasticPlacement(Placement):
    """On a cluster. For each process that it lacks, a pending placement group tells an autoscaler so."""

    def __init__(self, run: RunConfig, reservation: Reservation, health: NodeHealth) -> None:
        self._run, self.reservation, self._health = run, reservation, health
        self._first = with_learners(reservation.wanted, run.most_learner_processes)
        self._asked = (run.first_processes, 1.0)
        self._nodes = set(usable_nodes())
        self._wishes: list[PlacementGroup] = []
        self._is_move_due, self._polled = False, time.monotonic()
        self._wish_for_rest()

    @property
    def learners(self) -> int:
        return self.reservation.learners

    def has_lost_node(self) -> bool:
        alive = {node["NodeID"] for node in self._health.ask_head(ray.nodes) or () if node["Alive"]}
        return bool(self.reservation.nodes() & self._nodes - alive)

    def is_placed(self, processes: int, core_share: float) -> bool:
        return (processes, core_share) == self._asked and not (self._is_move_due or self.has_lost_node())

    def place(self, processes: int, core_share: float, stop_reason: Callable[[], str | None]) -> int:
        """Gives up the old room first, since the new one may need it."""
        if self.is_placed(processes, core_share):
            return self.reservation.processes
        has_grown_in_vain = any(wish.wait(0.01) for wish in self._wishes) and not self.has_lost_node()
        before, self._is_move_due, self._asked = self.reservation.processes, True, (processes, core_share)
        deadline = time.monotonic() + self._run.start_timeout
        while not self._reserve(with_processes(self._first, processes, core_share), stop_reason, deadline):
            pass  # The nodes have changed meanwhile. It raises at the deadline.
        self._is_move_due = False
        if not has_grown_in_vain or self.reservation.processes > before:
            self._wish_for_rest()
        return self.reservation.processes

    def _reserve(
        self, wanted: Sequence[Demand], stop_reason: Callable[[], str | None], deadline: float
    ) -> bool:
        self.close()
        nodes = usable_nodes()
        wanted = with_fitting_learners(wanted, list(nodes.values()))
        self._nodes, hoped = set(nodes), most_processes(wanted, list(nodes.values()))
        released_by = time.monotonic() + RELEASE_SECONDS
        while most_processes(wanted, _free(nodes)) < hoped and time.monotonic() < released_by:
            time.sleep(0.1)
        wanted = with_fitting_learners(wanted, _free(nodes))  # Other runs may hold some of the room.
        count = most_processes(wanted, _free(nodes))
        wanted = with_processes(wanted, max(count, self._least))
        self.reservation = Reservation.of(wanted)
        if count < self._least:
            lack = shortage(wanted, list(nodes.values())) or shortage(wanted, _free(nodes), " free") or ""
            log.warning("The run waits for room for its workers. %s", lack)
        while self.reservation.group and not self.reservation.group.wait(POLL_SECONDS):
            self._health.check()
            if stop_reason() or time.monotonic() > deadline:
                raise WorkerLost("there is no room for the workers")
            if usable_nodes().keys() != self._nodes:
                return False
        self._nodes = set(usable_nodes())
        self.reservation.note_nodes()
        return True

    @property
    def _least(self) -> int:
        return min(self._run.least_processes, self._asked[0])

    def _wish_for_rest(self) -> None:
        each, missing = self.reservation.of_actor, self._asked[0] - self.reservation.processes
        if self._run.checkpoint_replay:  # Or a move would lose the replay.
            self._wishes = [ray.util.placement_group([dict(each)]) for _ in range(min(missing, MAX_WISHES))]

    def free_resources(self) -> FreeResources | None:
        free, each = _free(usable_nodes()), self.reservation.of_actor
        more = most_processes([Demand("actor", self._run.total_envs, each or {"CPU": 1})], free)
        memory = sum(node.get("memory", 0) for node in free if node.get("CPU") or not each)
        return (
            FreeResources(self.reservation.processes + more, memory / 2) if each.keys() <= {"CPU"} else None
        )

    def reason_to_move(self, nodes: Collection[str]) -> str | None:
        if time.monotonic() - self._polled < POLL_SECONDS:
            return None
        self._polled, reason = time.monotonic(), self._health.ask_head(lambda: self._reason_to_move(nodes))
        self._is_move_due |= reason is not None
        return reason

    def _reason_to_move(self, nodes: Collection[str]) -> str | None:
        if any(node.startswith(tuple(nodes)) for node in draining_nodes()):
            wanted = with_learners(with_processes(self._first, self._least, self._asked[1]), 1)
            fits = most_processes(wanted, list(usable_nodes().values())) >= self._least
            return "a node is being drained" if fits else None
        return "there is room for more processes" if self._wishes and self._wishes[0].wait(0.01) else None

    def close(self) -> None:
        wishes, self._wishes = self._wishes, []
        self._health.ask_head(self.reservation.release)
        self._health.ask_head(lambda: list(map(ray.util.remove_placement_group, wishes)))


def _free(nodes: Collection[str]) -> list[dict[str, float]]:
    by_id = free_resources_by_id()
    return [ray.available_resources()] if by_id is None else [dict(by_id.get(node, {})) for node in nodes]
