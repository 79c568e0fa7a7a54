"""A run's room on a cluster. It is taken all at once or not at all, so two runs never hold half each."""

import collections
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from covey.cluster.hosting.node_health import NodeHealth
from covey.cluster.hosting.ray_internals import draining_nodes, free_resources_by_node
from covey.cluster.hosting.resources import (
    Demand,
    Resources,
    bundles_of,
    demands,
    describe,
    inventory,
    most_processes,
    shortage,
    total,
    with_fitting_learners,
    with_processes,
)
from covey.cluster.planning.run_config import RunConfig
from covey.common.errors import ConfigError, TrainingError
from covey.common.interrupts import impatiently

log = logging.getLogger("covey")

RELEASE_SECONDS = 5.0
"""Ray may take this long to free the resources of a run that has just ended."""
PLACING_SECONDS = 20.0
"""For Ray to place workers for which there seems to be room."""


class Reservation:
    def __init__(self, wanted: Sequence[Demand], group: PlacementGroup | None, spreads: bool = True) -> None:
        self.wanted, self.group, self._spreads = wanted, group, spreads
        self.processes, self.of_actor = wanted[0].count, wanted[0].each
        self.learners = wanted[-1].count
        self._each = {demand.role: demand.each for demand in wanted}
        self._reserved_on: set[str] = set()
        self._roles = [demand.role for demand in wanted if demand.each for _ in range(demand.count)]
        self._bundles: dict[str, int] = {}
        self._nodes: dict[str, dict[str, str]] = collections.defaultdict(dict)

    @classmethod
    def of(cls, wanted: Sequence[Demand]) -> "Reservation":
        """Ray may have yet to place it. Meanwhile an autoscaler sees it."""
        bundles = bundles_of(wanted)
        return cls(wanted, ray.util.placement_group(bundles, strategy="SPREAD") if bundles else None)

    def release(self) -> None:
        group, self.group = self.group, None
        if group:
            ray.util.remove_placement_group(group)

    def note_nodes(self) -> None:
        """Call once it is placed. Later Ray would no longer name a node that is lost."""
        if self.group:
            self._reserved_on = set(ray.util.placement_group_table(self.group)["bundles_to_node_id"].values())

    def nodes(self) -> set[str]:
        return self._reserved_on | {node for placed in self._nodes.values() for node in placed.values()}

    def options(self, name: str, role: str) -> dict[str, Any]:
        """Ray's options for a worker. One that replaces another of the same name gets its room."""
        is_extra = role == "actor" and int(name.split()[-1]) >= self.processes  # Only a private Ray has any.
        others = {} if is_extra else dict(self._each.get(role, {}))
        options: dict[str, Any] = {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0)}
        options |= {"memory": others.pop("memory", None), "resources": others}
        if self.group and self._each.get(role) and not is_extra:
            options["scheduling_strategy"] = self._in_bundle(self.group, name, role)
        elif self._spreads:
            options["scheduling_strategy"] = self._on_emptiest_node(name, role)
        return options

    def _in_bundle(self, group: PlacementGroup, name: str, role: str) -> PlacementGroupSchedulingStrategy:
        if name not in self._bundles:
            earlier = sum(self._roles[bundle] == role for bundle in self._bundles.values())
            self._bundles[name] = self._roles.index(role) + earlier
        elif ray.util.placement_group_table(group)["state"] == "RESCHEDULING":
            log.warning("A node is gone, and %s waits for one with %s.", name, describe(self._each[role]))
        return PlacementGroupSchedulingStrategy(group, self._bundles[name])

    def _on_emptiest_node(self, name: str, role: str) -> NodeAffinitySchedulingStrategy:
        """For a worker that reserves nothing. A node that declares no CPUs, as heads do, wants no work."""
        nodes = usable_nodes()
        working = [node for node, resources in nodes.items() if resources.get("CPU")] or list(nodes)
        placed = self._nodes[role]
        placed.pop(name, None)
        peers = collections.Counter(placed.values())
        placed[name] = min(working, key=lambda node: (peers[node], -nodes[node].get("memory", 0)))
        # For an actor without resources, Ray ignores a soft affinity and takes any node.
        return NodeAffinitySchedulingStrategy(placed[name], soft=False)


def usable_nodes() -> dict[str, Resources]:
    draining, nodes = draining_nodes(), ray.nodes()  # type: ignore[no-untyped-call]
    return {
        one["NodeID"]: one["Resources"] for one in nodes if one["Alive"] and one["NodeID"] not in draining
    }


def callers_group() -> PlacementGroup | None:
    """The one that the workers belong in, as in a trial of Ray Tune."""
    captures = ray.get_runtime_context().should_capture_child_tasks_in_placement_group
    return ray.util.get_current_placement_group() if captures else None


@contextmanager
def reserved(
    run: RunConfig, health: NodeHealth, stop_reason: Callable[[], str | None]
) -> Iterator[Reservation]:
    if callers := callers_group():
        wanted = demands(run, any(bundle.get("GPU") for bundle in callers.bundle_specs))
        wanted = with_fitting_learners(wanted, callers.bundle_specs)
        if lack := shortage(wanted, callers.bundle_specs, " in the caller's placement group"):
            raise ConfigError(f"{lack} Ask for less, or make that group larger.")
        yield Reservation(wanted, None, spreads=False)
        return
    wanted = demands(run, any(node.get("GPU") for node in usable_nodes().values()))
    free = free_resources_by_node() or [ray.available_resources()]
    wanted = with_fitting_learners(wanted, free)
    if run.min_processes:
        fitting = most_processes(wanted, free)
        wanted = with_processes(wanted, max(fitting, min(run.min_processes, run.first_processes)))
    if not run.wait_for_resources and (lack := shortage(wanted, list(usable_nodes().values()))):
        raise _refusal(lack, run)
    reservation = Reservation.of(wanted)
    try:
        if reservation.group:
            with impatiently():
                _await(reservation.group, wanted, run, stop_reason)
        reservation.note_nodes()
        yield reservation
    finally:
        health.ask_head(reservation.release)


def _await(
    group: PlacementGroup,
    wanted: Sequence[Demand],
    run: RunConfig,
    stop_reason: Callable[[], str | None] = lambda: None,
) -> None:
    started, has_warned = time.monotonic(), False
    while not group.wait(1):
        if run.wait_for_resources and has_warned and (reason := stop_reason()):
            raise TrainingError(f"The run did not start: {reason} while it waited for room.")
        by_node = free_resources_by_node()
        free = by_node or [ray.available_resources()]
        lack = shortage(wanted, list(usable_nodes().values())) or shortage(wanted, free, " free")
        patience = max(run.wait_for_resources, RELEASE_SECONDS if lack else PLACING_SECONDS)
        if group.wait(1):  # It may be this very group that has just taken the room.
            return
        if time.monotonic() - started > patience:
            needs = ", ".join(f"{d.who} with {describe(d.each)}" for d in wanted if d.count and d.each)
            room = f": {inventory(by_node, total(wanted), ' free')}" if by_node else " on the cluster's nodes"
            raise _refusal(lack or f"The run needs {needs}, which do not fit together{room}.", run)
        if lack and run.wait_for_resources and not has_warned:
            log.warning("%s Waiting up to %g s for more.", lack, run.wait_for_resources)
            has_warned = True


def _refusal(lack: str, run: RunConfig) -> ConfigError:
    less = "Lower actors or processes, or what a worker reserves (actor_cpus, actor_resources and the like)"
    if "GPU" in lack and not any("gpu" in pair.lower() for pair in run.actor_resources):
        less = "Use device = 'cpu', or share a GPU, as with learner_resources GPU=0.5"
    if run.wait_for_resources:
        return ConfigError(f"{lack} That is after waiting {run.wait_for_resources:g} s. {less}.")
    return ConfigError(f"{lack} {less}. If the cluster will grow or free up, set wait_for_resources.")
