"""What each worker needs, and why a cluster has no room for them. Arithmetic only: it needs no Ray."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.sizes import gibibytes
from covey.common.errors import ConfigError, suggest

Resources = Mapping[str, float]

_BUILT_IN = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
_SMALLEST = 1e-4
"""Ray counts in these steps."""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Demand:
    role: str
    count: int
    each: Resources

    @property
    def who(self) -> str:
        return "the learner" if (self.role, self.count) == ("learner", 1) else _counted(self.count, self.role)


def demands(run: RunConfig, cluster_has_gpu: bool) -> list[Demand]:
    learner = _needs("learner", run.learner_cpus, run.learner_resources)
    if run.device == "cpu" and "GPU" in learner:
        raise ConfigError("A GPU in learner_resources has no effect with device = 'cpu'. Leave it out.")
    actor = _needs("actor", run.actor_cpus, run.actor_resources)
    shares_gpu = run.actor_device == "cuda" and "GPU" not in actor
    if shares_gpu:  # Half of one for all, and the other half for the learner.
        actor["GPU"] = max(1, int(0.5 / _SMALLEST) // run.first_processes) * _SMALLEST
    if run.device == "cuda" or (run.device == "auto" and cluster_has_gpu):
        learner.setdefault("GPU", 0.5 if shares_gpu else 1)
    if not run.shards and (run.shard_cpus or run.shard_resources):
        raise ConfigError("shard_cpus and shard_resources have no effect without a replay. Leave them out.")
    return [
        Demand("actor", run.first_processes, actor),
        Demand("shard", run.shards or 0, _needs("shard", run.shard_cpus, run.shard_resources)),
        Demand("learner", run.most_learner_processes, learner),
    ]


def with_processes(wanted: Sequence[Demand], count: int, core_share: float = 1.0) -> list[Demand]:
    """With that many actor processes. If their envs mostly wait, they reserve that share of a CPU."""
    actor, *rest = wanted
    each = dict(actor.each)
    if core_share < 0.5 and each.get("CPU", 0) > 0:
        each["CPU"] = math.ceil(100 * min(1, each["CPU"]) * max(core_share, 0.01)) / 100
    return [Demand("actor", count, each), *rest]


def with_learners(wanted: Sequence[Demand], count: int) -> list[Demand]:
    return [Demand("learner", count, one.each) if one.role == "learner" else one for one in wanted]


def with_fitting_learners(wanted: Sequence[Demand], nodes: Sequence[Resources]) -> list[Demand]:
    """With as many of the learner processes as leave the actors their room, and at least one."""
    least = with_learners(wanted, 1)
    needed = max(1, most_processes(least, nodes))
    fewer = (with_learners(wanted, count) for count in range(wanted[-1].count, 1, -1))
    return next((one for one in fewer if most_processes(one, nodes) >= needed), least)


def bundles_of(wanted: Sequence[Demand]) -> list[dict[str, float]]:
    return [dict(demand.each) for demand in wanted if demand.each for _ in range(demand.count)]


def most_processes(wanted: Sequence[Demand], nodes: Sequence[Resources]) -> int:
    """Of the wanted actor processes, how many fit beside the other workers. 0 if those do not."""
    actor, *rest = wanted
    left = [collections.defaultdict(float, node) for node in nodes]

    def cost(node: Resources, each: Resources) -> int:
        after = {name: amount - each.get(name, 0) for name, amount in node.items()}
        return _room(actor.each, node) - _room(actor.each, after) if actor.each else 0

    for each in reversed(bundles_of(rest)):
        if not (fitting := [node for node in left if _room(each, node)]):
            return 0
        chosen = min(fitting, key=functools.partial(cost, each=each))
        for name, amount in each.items():
            chosen[name] -= amount
    return min(actor.count, sum(_room(actor.each, node) for node in left)) if actor.each else actor.count


def _needs(role: str, cpus: float, pairs: Iterable[str]) -> dict[str, float]:
    if 0 < cpus < _SMALLEST or (cpus > 1 and cpus % 1):
        raise ConfigError(f"{role}_cpus = {cpus:g} will not do: it must be a whole number, or a share of 1.")
    needs = {"CPU": cpus} if cpus else {}
    for pair in pairs:
        name, amount = _parse(pair, role)
        if name in needs:
            raise ConfigError(f"{role}_resources names {name} twice. Remove one.")
        needs[name] = amount
    return needs


def _parse(pair: str, role: str) -> tuple[str, float]:
    def refusal(why: str) -> ConfigError:
        return ConfigError(f"'{pair}' in {role}_resources will not do: {why}.")

    name, _, text = (part.strip() for part in pair.rpartition("="))
    name = _BUILT_IN.get(name.lower(), name)
    digits = text.lower().removesuffix("b").rstrip("kmgi") if name == "memory" else text.lower()
    try:
        amount = float(digits) * _UNITS[text.lower().removeprefix(digits).removesuffix("b")]
    except (ValueError, KeyError):
        amount = math.nan
    if not name or not _SMALLEST <= amount < 10**14:
        raise refusal("write NAME=AMOUNT, with an amount above 0, as in GPU=0.5, memory=4Gi or simulator=1")
    if name == "CPU":
        raise refusal(f"CPUs are set with {role}_cpus")
    if name in ("object_store_memory", "bundle"):
        raise refusal("Ray keeps that name for itself")
    if name == "memory":
        return name, math.ceil(amount)
    if amount > 1 and amount % 1:
        raise refusal("an amount above 1 must be a whole number")
    return name, amount


def total(wanted: Iterable[Demand]) -> dict[str, float]:
    return _summed({name: amount * d.count for name, amount in d.each.items()} for d in wanted if d.count)


def _summed(several: Iterable[Resources]) -> dict[str, float]:
    sums: dict[str, float] = collections.defaultdict(float)
    for resources in several:
        for name, amount in resources.items():
            sums[name] = round(sums[name] + amount, 4)
    return dict(sums)


def shortage(wanted: Sequence[Demand], nodes: Sequence[Resources], state: str = "") -> str | None:
    """What is needed and what there is, if the workers surely cannot fit. `state` is as in ' free'."""
    there = _summed(nodes)
    for name, needed in total(wanted).items():
        if needed > there.get(name, 0):
            askers = [demand for demand in wanted if demand.count and name in demand.each]
            shares = ", ".join(f"{_number(name, d.each[name] * d.count)} for {d.who}" for d in askers)
            misspelt = "" if name in (*there, "CPU", "GPU") or state else suggest(name, there)
            return (
                f"The run needs {_amount(name, needed)}, and the cluster has "
                f"{_number(name, there.get(name, 0))}{state} ({shares}).{misspelt}"
            )
    for demand in wanted:
        if demand.each and (room := sum(_room(demand.each, node) for node in nodes)) < demand.count:
            return (
                f"Each {demand.role} needs {describe(demand.each)} on one node. The run has {demand.count}, "
                f"and there is room for {room}: {inventory(nodes, demand.each, state)}."
            )
    return None


def _room(each: Resources, node: Resources) -> int:
    return min(round(node.get(name, 0) / _SMALLEST) // round(n / _SMALLEST) for name, n in each.items())


def inventory(nodes: Sequence[Resources], names: Iterable[str], state: str = "") -> str:
    kinds = collections.Counter(describe({name: node.get(name, 0) for name in names}) for node in nodes)
    return "; ".join(f"{_counted(count, 'node')} with {kind}{state}" for kind, count in kinds.most_common())


def describe(resources: Resources) -> str:
    return " and ".join(_amount(name, amount) for name, amount in resources.items())


def _amount(name: str, amount: float) -> str:
    return _counted(amount, name) if name in ("CPU", "GPU") else f"{_number(name, amount)} of '{name}'"


def _number(name: str, amount: float) -> str:
    return gibibytes(amount) if name == "memory" else f"{amount:g}"


def _counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"
