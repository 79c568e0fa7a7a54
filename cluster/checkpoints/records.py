"""A checkpoint's content as typed records, and how each is written to its file and read back."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from covey.cluster.planning.commands import Command
from covey.cluster.planning.experiment import Experiment, policy_file
from covey.cluster.rundir.manifest import BEST, POLICY, File, Manifest, Piece, SavedShard
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.counters import SAVED_COUNTERS, Counters, EnvErrors
from covey.cluster.schedules.evaluations import Candidate, Standings
from covey.cluster.schedules.judging import Ledger, Training
from covey.cluster.schedules.self_play import Pool
from covey.cluster.workers.messages import ActorState, LearnerState, ShardState
from covey.common.state import Columns, State, encode
from covey.migrations import CHECKPOINT_FORMAT, Part, upgraded

Record = TypeVar("Record", LearnerState, ActorState, ShardState)


@dataclass(frozen=True)
class Facts:
    """What the driver knows of the run besides its counters. The manifest has each under the same name."""

    platform: dict[str, str]
    sources: dict[str, dict[str, str]]
    recoveries: int
    chosen_until: int
    passed: bool
    by_clock: bool
    awaits_score: bool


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
    facts: Facts,
    experiment: Experiment,
    write: Callable[[str, bytes], File],
) -> Manifest:
    """Writes all files but the manifest, which it returns. `pieces` has each shard's saved rows."""
    counters, standings, best = snapshot.counters, snapshot.standings, snapshot.standings.best
    assert snapshot.weights is not None and snapshot.learner is not None

    def write_state(name: str, state: State) -> File:
        return write(f"{name}.safetensors", encode(state))

    def write_policy(name: str, weights: Columns, steps: int, stochastic: bool) -> File:
        return write(name, policy_file(experiment, weights, steps, stochastic).to_bytes())

    schedule = {
        "lagged_weights": snapshot.lagged_weights,
        "priorities": snapshot.priorities,
        "evaluating": [vars(candidate) for candidate in standings.pending],
        "best": best and {name: value for name, value in vars(best).items() if name != "weights"},
        "task_since": standings.task_since,
        "ledger": vars(standings.ledger),
        "training": standings.training,
        "totals": standings.totals,
        "eval_episodes": standings.episodes,
        "eval_env_errors": standings.env_errors,
        "commands": [command.to_state() for command in counters.commands],
        "pool": counters.pool.to_state(),
        "env_errors": counters.recurring.counts,
    }
    return Manifest(
        format=CHECKPOINT_FORMAT,
        **{name: getattr(counters, name) for name in SAVED_COUNTERS},
        **vars(facts),
        born=counters.start_rounds,
        inexact=counters.inexact,
        inserted=counters.credit.inserted,
        sample_credit=counters.credit.samples,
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


def read_snapshot(storage: Storage, manifest: Manifest, with_replay: bool) -> Snapshot:
    def read_state(part: Part, file: File) -> State:
        return upgraded(part, file.state(storage), manifest.format)

    schedule, best = read_state("schedule", manifest.schedule), None
    if manifest.best:
        file = manifest.best.policy(storage)
        best = _candidate({**schedule["best"], "steps": file.description.steps, "weights": file.weights})
    shards = manifest.shards if with_replay else []
    return Snapshot(
        counters=dataclasses.replace(
            Counters.of(manifest),
            commands=_commands(schedule),
            pool=Pool.of(schedule.get("pool")),
            recurring=EnvErrors(dict(schedule.get("env_errors", {}))),
        ),
        updates=manifest.updates,
        weights=manifest.policy.policy(storage).weights,
        lagged_weights=schedule["lagged_weights"],
        priorities=schedule["priorities"],
        standings=Standings(
            tuple(map(_candidate, schedule["evaluating"])),
            best,
            schedule.get("task_since", 0),
            Ledger(**schedule.get("ledger", {})),
            _training(schedule),
            tuple(schedule.get("totals", Standings.totals)),
            schedule.get("eval_episodes", 0),
            schedule.get("eval_env_errors", {}),
        ),
        learner=_record(LearnerState, read_state("learner", manifest.learner)),
        actors=[_record(ActorState, read_state("actor", file)) for file in manifest.actors],
        shards=[_record(ShardState, read_state("shard", shard.file)) for shard in shards],
        format=manifest.format,
    )


def _candidate(state: State) -> Candidate:
    return Candidate(**{**state, "training": _training(state)})


def _training(state: State) -> Training | None:
    return Training(*saved) if (saved := state.get("training")) else None


def read_commands(storage: Storage, manifest: Manifest) -> list[Command]:
    return _commands(manifest.schedule.state(storage))


def _commands(schedule: State) -> list[Command]:
    return [Command.of(state) for state in schedule.get("commands", [])]


def _record(kind: type[Record], state: State) -> Record:
    """A field with a default may be absent. For any other, the state raises an error that names its file."""
    fields = [f.name for f in dataclasses.fields(kind) if f.name in state or f.default is dataclasses.MISSING]
    return kind(**{name: state[name] for name in fields})
