"""A run's room on a cluster. It is taken all at once or not at all, so two runs never hold half each."""

import collections
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from covey.cluster.hosting.node_health import NodeHealth
from covey.cluster.hosting.placement import Demand, Resources, demands, describe, inventory, shortage, total
from covey.cluster.hosting.ray_internals import free_resources_by_node
from covey.cluster.planning.run_config import RunConfig
from covey.common.errors import ConfigError
from covey.common.interrupts import impatiently

log = logging.getLogger("covey")

RELEASE_SECONDS = 5.0
"""Ray may take this long to free the resources of a run that has just ended."""
PLACING_SECONDS = 20.0
"""For Ray to place workers for which there seems to be room."""


class Reservation:
    def __init__(self, wanted: Sequence[Demand], group: PlacementGroup | None, spreads: bool = True) -> None:
        self._each = {demand.role: demand.each for demand in wanted}
        self._group, self._spreads = group, spreads
        self._roles = [demand.role for demand in wanted if demand.each for _ in range(demand.count)]
        self._bundles: dict[str, int] = {}
        self._nodes: dict[str, dict[str, str]] = collections.defaultdict(dict)

    def options(self, name: str, role: str) -> dict[str, Any]:
        """Ray's options for a worker. One that replaces another of the same name gets its room."""
        others = dict(self._each.get(role, {}))
        options: dict[str, Any] = {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0)}
        options |= {"memory": others.pop("memory", None), "resources": others}
        if self._group and self._each.get(role):
            options["scheduling_strategy"] = self._in_bundle(self._group, name, role)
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
        nodes = _nodes()
        working = [node for node, resources in nodes.items() if resources.get("CPU")] or list(nodes)
        placed = self._nodes[role]
        placed.pop(name, None)
        peers = collections.Counter(placed.values())
        placed[name] = min(working, key=lambda node: (peers[node], -nodes[node].get("memory", 0)))
        # For an actor without resources, Ray ignores a soft affinity and takes any node.
        return NodeAffinitySchedulingStrategy(placed[name], soft=False)


def _nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


@contextmanager
def reserved(run: RunConfig, health: NodeHealth) -> Iterator[Reservation]:
    context = ray.get_runtime_context()
    callers = ray.util.get_current_placement_group()
    if callers and context.should_capture_child_tasks_in_placement_group:  # As in a trial of Ray Tune.
        wanted = demands(run, any(bundle.get("GPU") for bundle in callers.bundle_specs))
        if lack := shortage(wanted, callers.bundle_specs, " in the caller's placement group"):
            raise ConfigError(f"{lack} Ask for less, or make that group larger.")
        yield Reservation(wanted, None, spreads=False)
        return
    wanted = demands(run, any(node.get("GPU") for node in _nodes().values()))
    bundles = [dict(demand.each) for demand in wanted if demand.each for _ in range(demand.count)]
    if not bundles:
        yield Reservation(wanted, None)
        return
    if not run.wait_for_resources and (lack := shortage(wanted, list(_nodes().values()))):
        raise _refusal(lack, run)
    group = ray.util.placement_group(bundles, strategy="SPREAD")  # While it waits, an autoscaler sees it.
    try:
        with impatiently():
            _await(group, wanted, run)
        yield Reservation(wanted, group)
    finally:
        if not health.dead_process():
            ray.util.remove_placement_group(group)


def _await(group: PlacementGroup, wanted: Sequence[Demand], run: RunConfig) -> None:
    started, has_warned = time.monotonic(), False
    while not group.wait(1):
        by_node = free_resources_by_node()
        free = by_node or [ray.available_resources()]
        lack = shortage(wanted, list(_nodes().values())) or shortage(wanted, free, " free")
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
    less = "Lower actors, or what a worker reserves (actor_cpus, actor_resources and the like)"
    if "GPU" in lack and not any("gpu" in pair.lower() for pair in run.actor_resources):
        less = "Use device = 'cpu', or share a GPU, as with learner_resources GPU=0.5"
    if run.wait_for_resources:
        return ConfigError(f"{lack} That is after waiting {run.wait_for_resources:g} s. {less}.")
    return ConfigError(f"{lack} {less}. If the cluster will grow or free up, set wait_for_resources.")
