"""Saving a checkpoint: each worker's snapshot is ordered between two rounds, and a thread writes them."""

import copy
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.records import Facts, Snapshot, write_snapshot
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.manifest import (
    BEST,
    FOLDER,
    MANIFEST,
    POLICY,
    REPLAY_FOLDER,
    CheckpointId,
    File,
    Manifest,
    Piece,
    attempted,
)
from covey.cluster.rundir.storage import Storage, with_retries
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.evaluations import Standings
from covey.cluster.schedules.schedule import InFlight, Schedule
from covey.cluster.workers.fleet import Fleet, Member, Task
from covey.cluster.workers.messages import ActorState
from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import TrainingError
from covey.common.state import encode

log = logging.getLogger("covey")


class ReplayFilesLost(OSError):
    """Someone deleted rows that earlier checkpoints had written. The next one writes them all again."""


@dataclass(frozen=True)
class _Ordered:
    """A snapshot that has been ordered: each worker makes its part when it has finished the round."""

    counters: Counters
    facts: Facts
    in_flight: InFlight
    standings: Standings
    learner: Task
    actors: list[list[Task]]
    shards: list[Task]


class Checkpointer:
    """Writes one checkpoint at a time. Each builds on the replay pieces of the one before."""

    def __init__(
        self, storage: Storage, experiment: Experiment, fleet: Fleet, committed: Callable[[int], None]
    ) -> None:
        self._storage, self._experiment, self._fleet, self._committed = storage, experiment, fleet, committed
        places = attempted(storage) | attempted(storage, REPLAY_FOLDER)
        self._serial = max((place.serial for place in places), default=0)
        self._job: Future[None] | None = None
        self._files_written = 0
        self.env_seconds = 0.0
        """For how long the last checkpoint held the actors up."""
        self._pieces: dict[Member, list[Piece]] = {}
        """The replay files of the newest checkpoint, by shard. A shard that replaced a lost one has none."""
        self.newest: FoundCheckpoint | None = None
        # One thread for all: each new one would get a malloc arena of its own, and keep its buffers there.
        # It is a daemon, which an executor's threads are not: a second Ctrl-C must not wait for it.
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="covey-checkpoint", daemon=True).start()

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work  # It holds the snapshots.

    def close(self) -> None:
        self._work.put(None)

    def build_on(self, found: FoundCheckpoint | None, same_replay: bool) -> None:
        self.newest = found
        saved = found.manifest.shards if found and same_replay else []
        self._pieces = {shard: own.pieces for shard, own in zip(self._fleet.shards, saved, strict=False)}

    def save(self, schedule: Schedule, facts: Facts, prune: Callable[[], None]) -> None:
        """Call between two rounds, and after `wait`. `prune` is called once the checkpoint is committed."""
        assert self._job is None
        fleet = self._fleet
        shards = fleet.shards if self._experiment.run.checkpoint_replay else []
        ordered = _Ordered(
            copy.deepcopy(schedule.counters),
            facts,
            schedule.in_flight,
            schedule.evaluations.standings,
            fleet.submit(fleet.learner, "snapshot", payloads=1),
            schedule.snapshot_actors(),
            [
                fleet.submit(shard, "snapshot", _saved_until(self._pieces.get(shard, [])), payloads=1)
                for shard in shards
            ],
        )
        self._serial += 1
        job = self._job = Future()

        def work() -> None:
            try:
                self._commit(ordered, CheckpointId(self._serial, ordered.counters.steps), prune)
            except BaseException as error:
                job.set_exception(error)
            else:
                job.set_result(None)

        self._work.put(work)

    @property
    def has_ended(self) -> bool:
        return self._job is not None and self._job.done()

    def wait(self) -> None:
        """Wait until the checkpoint in progress is committed. Raises its error if it failed."""
        if self._job is None:
            return
        run, written = self._experiment.run, -1
        while written < self._files_written and not self._job.done():  # Wait as long as files get written.
            written = self._files_written
            wait([self._job], timeout=2 * run.round_timeout + 2 * run.storage_timeout)
        if not self._job.done():
            raise TrainingError(
                f"Writing a checkpoint to {self._storage.location} hangs. Earlier ones are whole."
            )
        job, self._job = self._job, None
        job.result()

    def _write(self, path: str, data: bytes) -> File:
        with_retries(
            lambda: self._storage.write(path, data), f"write {path}", self._experiment.run.storage_timeout
        )
        self._files_written += 1
        return File.of(path, data)

    def _commit(self, ordered: _Ordered, place: CheckpointId, prune: Callable[[], None]) -> None:
        try:
            manifest = self._write_files(ordered, place)
            self._write(f"{place.folder}/{MANIFEST}", manifest.to_bytes())
        except (OSError, WorkerLost):
            self._discard(place)
            raise
        self.newest = FoundCheckpoint(place, manifest)
        self._pieces = {
            task.member: own.pieces for task, own in zip(ordered.shards, manifest.shards, strict=True)
        }
        publish(self._storage, manifest, self._experiment.run.storage_timeout)
        log.debug("Saved the checkpoint at step %d.", place.steps)
        self._committed(place.steps)
        prune()

    def _discard(self, place: CheckpointId) -> None:
        """Give back the room that a failed checkpoint took, since the disk may be full."""
        try:
            self._storage.delete(f"{place.folder}/{MANIFEST}")
            for name in [
                place.folder,
                *(name for name in self._storage.names(REPLAY_FOLDER) if CheckpointId.of(name) == place),
            ]:
                self._storage.delete(name)
        except OSError as error:
            log.debug("The unfinished %s stays until the next checkpoint: %s", place.folder, error)

    def _write_files(self, ordered: _Ordered, place: CheckpointId) -> Manifest:
        fetch = self._fleet.fetch
        updates = self._fleet.result(ordered.learner)
        self._fleet.results(slices := [task for own in ordered.actors for task in own])
        seconds = list(map(self._fleet.seconds_of, slices))
        self.env_seconds = sum(seconds) if self._experiment.run.inline else max(seconds, default=0.0)
        unsaved = self._fleet.results(ordered.shards)
        *lagged_weights, weights = map(fetch, ordered.in_flight.weights)
        pending = tuple(replace(one, weights=fetch(one.weights)) for one in ordered.standings.pending)
        snapshot = Snapshot(
            counters=ordered.counters,
            updates=updates,
            weights=weights,
            lagged_weights=lagged_weights,
            priorities=[None if due is None else fetch(due) for due in ordered.in_flight.priorities],
            standings=replace(ordered.standings, pending=pending),
            learner=fetch(ordered.learner.payloads[0]),
            actors=[ActorState.join([fetch(task.payloads[0]) for task in own]) for own in ordered.actors],
            shards=[fetch(task.payloads[0]) for task in ordered.shards],
        )
        pieces = [
            self._write_pieces(task.member, place, state.live, new)
            for task, state, new in zip(ordered.shards, snapshot.shards, unsaved, strict=True)
        ]
        manifest = write_snapshot(
            snapshot,
            pieces,
            ordered.facts,
            self._experiment,
            lambda name, data: self._write(f"{place.folder}/{name}", data),
        )
        self._require_pieces(manifest)
        return manifest

    def _require_pieces(self, manifest: Manifest) -> None:
        sizes = self._storage.sizes(REPLAY_FOLDER) if manifest.pieces else {}
        if any(sizes.get(file.path) != file.size for file in manifest.pieces):
            self._pieces = {}
            raise ReplayFilesLost(f"files in {REPLAY_FOLDER}/ have been deleted or changed")

    def _write_pieces(
        self, shard: Member, place: CheckpointId, live: dict[str, list[int]], new: Sequence[Any]
    ) -> list[Piece]:
        """The earlier pieces that still hold a live row, and the new ones, fetched one at a time."""
        fleet = self._fleet
        pieces = [
            piece
            for piece in self._pieces.get(shard, [])
            if any(ring in live and stop > live[ring][0] for ring, stop in piece.until.items())
        ]
        for index, spans in enumerate(new):
            task = fleet.submit(shard, "piece", index, payloads=1)
            fleet.result(task)
            path = f"{place.folder.replace(FOLDER, REPLAY_FOLDER)}-{shard.index}-{index}.safetensors"
            file = self._write(path, encode(fleet.fetch(task.payloads[0])))
            pieces.append(Piece(file=file, until={ring: stop for ring, _, stop in spans}))
        return pieces


def _saved_until(pieces: Sequence[Piece]) -> dict[str, int]:
    return {ring: stop for piece in pieces for ring, stop in piece.until.items()}


def publish(storage: Storage, manifest: Manifest, timeout: float) -> None:
    """Copy a checkpoint's policies to the top of the run directory, where users look for them."""

    def copy_out() -> None:
        storage.write(
            POLICY, (manifest.best if manifest.passed and manifest.best else manifest.policy).read(storage)
        )
        if manifest.best:
            storage.write(BEST, manifest.best.read(storage))
        else:
            storage.delete(BEST)

    with_retries(copy_out, f"write {POLICY}", timeout)
