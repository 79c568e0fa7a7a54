"""Restoring a checkpoint: building every worker, and giving each its part of the snapshot.

A resume and a rollback both come through here. So does a new run, whose snapshot is empty.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from covey.actors.envs.restore.separately import is_separate
from covey.cluster.checkpoints.changes import changed_settings, evaluates_another_task, platform_changes
from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.records import Snapshot, read_snapshot
from covey.cluster.checkpoints.replay import SavedReplay, capacities, route
from covey.cluster.planning.commands import Command, env_calls, steered_settings, to_build_from, with_settings
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.run_config import NEW_ENVS, NEW_LAYOUT, RunConfig
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.asynchronous import Asynchronous
from covey.cluster.schedules.lockstep import Lockstep
from covey.cluster.schedules.prefill import prefill
from covey.cluster.schedules.schedule import InFlight, Schedule
from covey.cluster.workers.actors import Actors
from covey.cluster.workers.building import build_evaluator, build_learners, build_shard, link_learners
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.messages import ActorState
from covey.common.settings import having
from covey.common.state import Columns
from covey.learners.replay.rate_limiter import RateLimiter
from covey.learners.replay.shard import ITEMS
from covey.learners.replay.spec import envs_by_shard

SCHEDULES: dict[str, type[Schedule]] = {"lockstep": Lockstep, "async": Asynchronous}


class Restored(NamedTuple):
    schedule: Schedule
    platform: dict[str, str]
    """The device, processor and versions that the workers found."""
    same_replay: bool
    """Whether the shards hold the checkpoint's rows under the checkpoint's keys."""


def restore(
    experiment: Experiment,
    fleet: Fleet,
    storage: Storage,
    found: FoundCheckpoint | None,
    initial: Columns | None,
    arrange: Callable[[int, bool], list[str]] = lambda steps, was_split: [],
) -> Restored:
    """`initial` has the weights to start from if nothing was `found`. `arrange` is `Sizing.arrange`."""
    run, put, saved, snapshot = experiment.run, fleet.runtime.put, None, Snapshot(weights=initial)
    if found:
        saved = found.manifest
        snapshot = read_snapshot(storage, saved, run.checkpoint_replay, found.contents)
    changed = changed_settings(saved, experiment) if saved else {}
    lacks_replay = bool(saved and run.shards and not snapshot.shards)
    states = _actor_states(snapshot, run.actors, changed, lacks_replay)
    counters = snapshot.counters
    counters.start_rounds = [
        counters.start_rounds[index] if state else counters.rounds for index, state in enumerate(states)
    ]

    # A setting that the resume changes wins over what the user's loop had made of it.
    if overruled := sorted(changed.keys() & steered_settings(counters.commands)):
        anew = {name: changed[name].after for name in overruled}
        counters.commands.append(Command(counters.rounds, settings=anew))
    settings, calls = steered_settings(counters.commands), env_calls(counters.commands)
    steered = to_build_from(experiment, settings)

    of_sizing = arrange(counters.steps, all(state and is_separate(state.envs) for state in states))
    fleet.reset()
    actors = Actors(steered, fleet)
    building = build_learners(steered, fleet)
    starting = actors.restore(counters.start_rounds, states, snapshot.format, calls)
    for evaluator in fleet.having("evaluator"):  # Not waited for: training can begin without it.
        evaluator.setup_tasks.append(build_evaluator(experiment, fleet, evaluator))
    replay = SavedReplay(storage, saved.shards if saved and snapshot.shards else [], snapshot.shards)
    same_replay = _restore_shards(experiment, fleet, snapshot, replay, changed)
    recorded = [prefill(experiment, fleet, counters)] if run.prefill and not saved else []
    fleet.await_starting(building)
    if demos := experiment.demos:
        fleet.result(fleet.to_learners("keep_demos", put(demos.rollouts), experiment.demo_rows))
        recorded += [] if saved else [demos.moments]
    link_learners(fleet)

    learning = fleet.to_learners(
        "begin", snapshot.weights, snapshot.learner, snapshot.format, recorded, payloads=1
    )
    of_actors = starting()
    of_learner = fleet.result(learning, run.start_timeout + run.round_timeout)
    if settings:
        fleet.result(fleet.to_learners("follow_rate_of", with_settings(experiment, settings)))
    platform, unlike = _common_platform(of_learner, actors.ask("platform"))

    reasons = [str(change) for change in changed.values() if not change.keeps_exact]
    reasons += [*unlike, *(platform_changes(saved.platform, platform) if saved else [])]
    reasons += [*of_actors, *of_sizing]
    if lacks_replay:
        reasons.append("the replay was left out of the checkpoint, so it warms up again")
    if not run.deterministic and platform["device"] != "cpu":
        reasons.append("the GPU's kernels need not be deterministic")
    for reason in [run.rules.inexact_because] if run.rules.inexact_because else reasons:
        counters.mark_inexact(reason)

    in_flight = InFlight(
        weights=[*map(put, snapshot.lagged_weights), learning.payloads[0]],
        priorities=[due and put(due) for due in snapshot.priorities] if same_replay else (),
    )
    schedule = SCHEDULES[run.schedule](experiment, fleet, counters, in_flight, snapshot.updates)
    standings = snapshot.standings
    if saved and evaluates_another_task(saved, experiment):
        standings = standings.for_another_task(counters.steps)
    schedule.evaluations.restore(standings, counters.rounds)
    return Restored(schedule, platform, same_replay)


def _common_platform(
    learner: dict[str, str], actors: list[dict[str, str]]
) -> tuple[dict[str, str], list[str]]:
    """The first actor's with the learner's device, and how any other worker's differs."""
    platform = {"device": learner["device"], **actors[0]}
    if learner["device"] != "cpu":  # Then its processor computes nothing.
        learner = {key: value for key, value in learner.items() if not key.startswith("processor")}
    others = {"the learner": learner} | {f"actor {index}": own for index, own in enumerate(actors)}
    return platform, [
        f"the {key} of {name} is '{value}', and that of actor 0 is '{platform[key]}'"
        for name, own in others.items()
        for key, value in own.items()
        if value != platform[key]
    ]


def _actor_states(
    snapshot: Snapshot, count: int, changed: Collection[str], lacks_replay: bool
) -> list[ActorState | None]:
    """None for an actor that begins with new envs."""
    kept = snapshot.actors[:count] if {"env", *having(RunConfig, NEW_ENVS)}.isdisjoint(changed) else []
    if lacks_replay:  # Half-built items refer to frames that are gone.
        kept = [replace(state, adder=None) for state in kept]
    return [*kept, *[None] * (count - len(kept))]


def _restore_shards(
    experiment: Experiment, fleet: Fleet, snapshot: Snapshot, replay: SavedReplay, changed: Collection[str]
) -> bool:
    """Build and load the shards. Returns whether they are as they were saved."""
    run, spec, counters = experiment.run, experiment.algorithm.replay(), snapshot.counters
    if spec is None:
        return False
    count = len(fleet.shards)
    is_same = sum(replay.capacities) == spec.capacity and having(RunConfig, NEW_LAYOUT).isdisjoint(changed)
    if is_same:
        sizes, counters.shard_capacities = replay.own_sizes, replay.capacities
    else:
        sizes = replay.sizes(run.total_envs, count)
        counters.shard_capacities = capacities(spec.capacity, envs_by_shard(run.total_envs, count), sizes)
    counters.shard_sizes = list(map(min, sizes, counters.shard_capacities))
    if not replay.states:
        counters.limiter = RateLimiter()
    elif not is_same:
        replay = replay.with_priorities(snapshot.priorities, spec.priority_exponent or 0.0)

    tasks, calls = [], env_calls(counters.commands)
    for shard, capacity in zip(fleet.shards, counters.shard_capacities, strict=True):
        tasks.append(build_shard(experiment, fleet, shard, capacity, counters.rounds, calls))
        if is_same:
            state = replay.states[shard.index]
            tasks.append(fleet.submit(shard, "resume", state.live[ITEMS][0], state.generator))
    fleet.await_starting(tasks)
    for spans in replay.pieces():
        routed = route(spans, run.total_envs, count)
        fleet.results(fleet.submit(fleet.shards[shard], "load", share) for shard, share in routed.items())
    return is_same
