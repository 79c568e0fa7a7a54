"""A checkpoint's content as typed records, and how each is written to its file and read back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from covey.cluster.planning.commands import Command
from covey.cluster.planning.experiment import Experiment, policy_file
from covey.cluster.rundir.manifest import BEST, POLICY, File, Manifest, Piece, SavedShard
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.counters import SAVED_COUNTERS, Counters, EnvErrors
from covey.cluster.schedules.self_play import Pool
from covey.cluster.schedules.standings import Standings
from covey.cluster.workers.messages import ActorState, LearnerState, ShardState
from covey.common.state import Columns, State, encode
from covey.migrations import CHECKPOINT_FORMAT, Part, upgraded

Record = TypeVar("Record", LearnerState, ActorState, ShardState)


@dataclass(frozen=True)
class Snapshot:
    """A whole run at the end of a round, but for the replay's rows. The defaults are a new run's."""

    counters: Counters = field(default_factory=Counters)
    updates: int = 0
    weights: Columns | None = None
    lagged_weights: Sequence[Columns] = ()
    """The older versions that actors have yet to use, oldest first."""
    priorities: Sequence[Any] = ()
    """For each of the last rounds, those that the shards have yet to apply."""
    standings: Standings = field(default_factory=Standings)
    learner: LearnerState | None = None
    actors: Sequence[ActorState] = ()
    shards: Sequence[ShardState] = ()
    format: int = CHECKPOINT_FORMAT


def write_snapshot(
    snapshot: Snapshot,
    pieces: Sequence[list[Piece]],
    facts: Mapping[str, Any],
    experiment: Experiment,
    write: Callable[[str, bytes], File],
) -> Manifest:
    """Writes all files but the manifest, which it returns. `pieces` has each shard's saved rows,
    and `facts` the manifest's fields that only the driver knows.
    """
    counters, standings, best = snapshot.counters, snapshot.standings, snapshot.standings.best
    assert snapshot.weights is not None and snapshot.learner is not None

    def write_state(name: str, state: State) -> File:
        return write(f"{name}.safetensors", encode(state))

    def write_policy(name: str, weights: Columns, steps: int, stochastic: bool) -> File:
        file = policy_file(experiment, weights, steps, stochastic)
        return write(name, (file.with_bests(standings.bests) if name == BEST else file).to_bytes())

    schedule = {
        "lagged_weights": snapshot.lagged_weights,
        "priorities": snapshot.priorities,
        **standings.to_state(),
        "commands": [command.to_state() for command in counters.commands],
        "pool": counters.pool.to_state(),
        "env_errors": counters.recurring.counts,
    }
    return Manifest(
        format=CHECKPOINT_FORMAT,
        **{name: getattr(counters, name) for name in SAVED_COUNTERS},
        **facts,
        sources=experiment.sources,
        born=counters.start_rounds,
        inexact=counters.inexact,
        inserted=counters.limiter.inserted,
        sample_credit=counters.limiter.samples,
        updates=snapshot.updates,
        config=experiment.stored(),
        spaces=experiment.spaces.to_json(),
        policy=write_policy(POLICY, snapshot.weights, counters.steps, standings.ledger.stochastic),
        best=write_policy(BEST, best.weights, best.steps, best.stochastic) if best else None,
        learner=write_state("learner", vars(snapshot.learner)),
        schedule=write_state("schedule", schedule),
        actors=[write_state(f"actor-{index}", vars(actor)) for index, actor in enumerate(snapshot.actors)],
        shards=[
            SavedShard(file=write_state(f"shard-{index}", vars(shard)), pieces=pieces[index])
            for index, shard in enumerate(snapshot.shards)
        ],
    )


def read_snapshot(
    storage: Storage, manifest: Manifest, with_replay: bool, contents: dict[str, Any] | None = None
) -> Snapshot:
    """A file that is among `contents` is taken out of it, and not read again."""

    def take(file: File, read: Callable[[File, Storage], Any]) -> Any:
        return (contents or {}).pop(file.path, None) or read(file, storage)

    def read_state(part: Part, file: File) -> State:
        return upgraded(part, take(file, File.state), manifest.format)

    schedule = read_state("schedule", manifest.schedule)
    if manifest.best:
        file = take(manifest.best, File.policy)
        schedule["best"] = {**schedule["best"], "steps": file.description.steps, "weights": file.weights}
    shards = manifest.shards if with_replay else []
    return Snapshot(
        counters=dataclasses.replace(
            Counters.of(manifest),
            commands=_commands(schedule),
            pool=Pool.of(schedule["pool"]),
            recurring=EnvErrors(dict(schedule["env_errors"])),
        ),
        updates=manifest.updates,
        weights=take(manifest.policy, File.policy).weights,
        lagged_weights=schedule["lagged_weights"],
        priorities=schedule["priorities"],
        standings=Standings.of(schedule),
        learner=_record(LearnerState, read_state("learner", manifest.learner)),
        actors=[_record(ActorState, read_state("actor", file)) for file in manifest.actors],
        shards=[_record(ShardState, read_state("shard", shard.file)) for shard in shards],
        format=manifest.format,
    )


def read_commands(
    storage: Storage, manifest: Manifest, contents: Mapping[str, Any] | None = None
) -> list[Command]:
    schedule = (contents or {}).get(manifest.schedule.path) or manifest.schedule.state(storage)
    return _commands(upgraded("schedule", schedule, manifest.format))


def _commands(schedule: State) -> list[Command]:
    return [Command.of(state) for state in schedule["commands"]]


def _record(kind: type[Record], state: State) -> Record:
    """A field with a default may be absent. For any other, the state raises an error that names its file."""
    fields = [f.name for f in dataclasses.fields(kind) if f.name in state or f.default is dataclasses.MISSING]
    return kind(**{name: state[name] for name in fields})
