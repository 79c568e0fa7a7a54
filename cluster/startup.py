"""Building every worker, afresh or from a checkpoint. A resume and a recovery both come through here."""

import logging
from dataclasses import dataclass
from typing import Any

from covey.cluster.checkpoints.changes import Change, changed_settings, changes
from covey.cluster.checkpoints.replay import SavedReplay, capacities, route
from covey.cluster.planning.experiment import Experiment
from covey.cluster.prefill import prefill
from covey.cluster.rundir.manifest import Manifest
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.asynchronous import Asynchronous
from covey.cluster.schedules.evaluations import Candidate, Evaluations
from covey.cluster.schedules.lockstep import Lockstep
from covey.cluster.schedules.schedule import Counters, Schedule
from covey.cluster.workers.building import build_actor, build_evaluator, build_learner, build_shard
from covey.cluster.workers.fleet import START_TIMEOUT, Fleet
from covey.common.state import Columns, State
from covey.learners.policy_file import PolicyFile
from covey.learners.replay.credit import Credit
from covey.learners.replay.shard import ITEMS
from covey.learners.replay.spec import envs_by_shard

log = logging.getLogger("covey")

_NEW_ENVS = {"env", "env_args", "envs_per_actor", "native_envs", "schedule"}
_NEW_LAYOUT = {"shards", "actors", "envs_per_actor", "lag", "schedule"}


@dataclass(frozen=True)
class Begun:
    schedule: Schedule
    evaluations: Evaluations
    platform: dict[str, str]
    same_replay: bool
    """Whether the shards hold the checkpoint's rows under the checkpoint's keys."""


def begin(
    experiment: Experiment, fleet: Fleet, storage: Storage, saved: Manifest | None, initial: Columns | None
) -> Begun:
    """`initial` has the weights to start from if nothing is `saved`."""
    run, put = experiment.run, fleet.runtime.put
    changed = changed_settings(saved, experiment) if saved else {}
    counters = Counters.of(saved)
    actor_files = saved.actors[: run.actors] if saved and not changed.keys() & _NEW_ENVS else []
    counters.born = counters.born[: len(actor_files)] + [counters.rounds] * (run.actors - len(actor_files))

    fleet.reset()
    building = [
        build_learner(experiment, fleet),
        *(build_actor(experiment, fleet, actor, counters.born[actor.index]) for actor in fleet.actors),
    ]
    in_flight: State = (
        saved.schedule.state(storage) if saved else {"lagged_weights": [], "priorities": [], "evaluating": []}
    )
    same_replay = _fill_shards(experiment, fleet, storage, saved, counters, in_flight["priorities"], changed)
    recorded = prefill(experiment, fleet, counters) if run.prefill and not saved else {}
    fleet.read_all(building, START_TIMEOUT)

    weights = (
        PolicyFile.from_bytes(saved.policy.read(storage), saved.policy.path).weights if saved else initial
    )
    learning = fleet.order(
        fleet.learner, "begin", weights, saved and saved.learner.state(storage), recorded, payloads=1
    )
    lacks_replay = saved and fleet.shards and not (saved.shards and run.checkpoint_replay)
    states: list[State | None] = [None] * run.actors
    for index, file in enumerate(actor_files):
        states[index] = state = file.state(storage)
        if lacks_replay:
            state["adder"] = None  # Its half-built items refer to frames that are gone.
    acting = [fleet.order(actor, "begin", state) for actor, state in zip(fleet.actors, states, strict=True)]
    platform, *doubts = fleet.read_all([learning, *acting], START_TIMEOUT + run.round_timeout)
    for evaluator in fleet.having("evaluator"):  # Last, and not waited for: training can begin without it.
        evaluator.preludes.append(build_evaluator(experiment, fleet, evaluator))

    reasons = [str(change) for change in changed.values() if not change.keeps_exact]
    reasons += [str(change) for change in changes(saved.platform, platform).values()] if saved else []
    reasons += [doubt for of_actor in doubts for doubt in of_actor]
    if lacks_replay:
        reasons.append("the replay was left out of the checkpoint, so it warms up again")
    if run.is_async:
        counters.doubt("the async schedule depends on timing")
        reasons = []
    elif not run.deterministic and platform["device"] != "cpu":
        reasons.append("the GPU's kernels need not be deterministic")
    for reason in dict.fromkeys(reasons):
        log.warning("From here the run is not exact: %s.", reason)
        counters.doubt(reason)

    schedule: Schedule
    if run.is_async:
        schedule = Asynchronous(
            experiment, fleet, counters, learning.payloads[0], saved.updates if saved else 0
        )
    else:
        versions = [*map(put, in_flight["lagged_weights"]), learning.payloads[0]]
        due = in_flight["priorities"] if same_replay else [None] * (run.lag + 1)
        priorities = [pending and put(pending) for pending in due]
        schedule = Lockstep(experiment, fleet, counters, versions[:1] * run.lag + versions, priorities)
    return Begun(schedule, _evaluations(experiment, fleet, storage, saved, in_flight), platform, same_replay)


def _evaluations(
    experiment: Experiment, fleet: Fleet, storage: Storage, saved: Manifest | None, in_flight: State
) -> Evaluations:
    best = None
    if saved and saved.best:
        file = PolicyFile.from_bytes(saved.best.read(storage), saved.best.path)
        best = Candidate(
            in_flight["best"]["round"], file.description.steps, file.weights, in_flight["best"]["score"]
        )
    evaluations = Evaluations(experiment, fleet, best)
    for pending in in_flight["evaluating"]:
        evaluations.order(
            Candidate(pending["round"], pending["steps"], fleet.runtime.put(pending["weights"]))
        )
    return evaluations


def _fill_shards(
    experiment: Experiment,
    fleet: Fleet,
    storage: Storage,
    saved: Manifest | None,
    counters: Counters,
    pending: list[Any],
    changed: dict[str, Change],
) -> bool:
    """Build and load the shards. Returns whether they are as they were saved."""
    run, spec = experiment.run, experiment.algorithm.replay()
    if spec is None:
        return False
    count = len(fleet.shards)
    replay = SavedReplay.open(storage, saved.shards if saved and run.checkpoint_replay else [])
    saved_capacities = [state["capacity"] for state in replay.states]
    is_same = sum(saved_capacities) == spec.capacity and not changed.keys() & _NEW_LAYOUT
    envs = envs_by_shard(run.total_envs, count)
    if is_same:
        sizes = [state["live"][ITEMS][1] - state["live"][ITEMS][0] for state in replay.states]
    else:
        sizes = replay.sizes(run.total_envs, count)
    if not replay.states:
        counters.credit = Credit()
    elif not is_same:
        replay.apply(pending, spec.priority_exponent or 0.0)
    counters.shard_capacities = saved_capacities if is_same else capacities(spec.capacity, envs, sizes)
    counters.shard_sizes = list(map(min, sizes, counters.shard_capacities))

    orders = []
    for shard in fleet.shards:
        orders.append(build_shard(experiment, fleet, shard, counters))
        if is_same:
            state = replay.states[shard.index]
            orders.append(fleet.order(shard, "resume", state["live"][ITEMS][0], state["generator"]))
    fleet.read_all(orders, START_TIMEOUT)
    for spans in replay.pieces():
        routed = route(spans, run.total_envs, count)
        fleet.read_all(fleet.order(fleet.shards[shard], "load", share) for shard, share in routed.items())
    return is_same
