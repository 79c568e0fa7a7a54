"""Saving a checkpoint: each worker is asked for its snapshot between two rounds, and a thread writes them."""

import copy
import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from covey.actors.envs.resumable import needs_replay
from covey.cluster.checkpoints.find import FoundCheckpoint
from covey.cluster.checkpoints.records import Snapshot, write_snapshot
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.claim import Claim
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
from covey.cluster.schedules.schedule import Schedule
from covey.cluster.workers.fleet import Fleet, Member
from covey.cluster.workers.messages import ActorState
from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import TrainingError
from covey.common.state import encode

log = logging.getLogger("covey")

Gather = Callable[[], tuple[Snapshot, list[Any]]]
"""Waits for the workers' snapshots. It also gives the spans that each shard has yet to save."""


class ReplayFilesLost(OSError):
    """Someone deleted rows that earlier checkpoints had written. The next one writes them all again."""


class Checkpointer:
    """Writes one checkpoint at a time. Each builds on the replay pieces of the one before."""

    def __init__(
        self,
        experiment: Experiment,
        fleet: Fleet,
        claim: Claim,
        found: FoundCheckpoint | None,
        committed: Callable[[int], None],
    ) -> None:
        self._experiment, self._fleet, self._claim, self._committed = experiment, fleet, claim, committed
        storage = self._storage = claim.storage
        self.newest, self.is_due = found, False
        places = attempted(storage) | attempted(storage, REPLAY_FOLDER)
        self._serial = max((place.serial for place in places), default=0)
        self._job: Future[None] | None = None
        self._files_written = 0
        self.env_seconds = 0.0
        """For how long the last checkpoint held the actors up."""
        self.can_restore_envs = True
        """False if a resume from the last checkpoint is sure to begin new episodes."""
        self._pieces: dict[Member, list[Piece]] = {}
        """The replay files of the newest checkpoint, by shard. A shard that replaced a lost one has none."""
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

    def build_on(self, same_replay: bool) -> None:
        """The workers have been restored from `newest`."""
        saved = self.newest.manifest.shards if self.newest and same_replay else []
        self._pieces = {shard: own.pieces for shard, own in zip(self._fleet.shards, saved, strict=False)}

    def save(self, schedule: Schedule, facts: Mapping[str, Any], prune: Callable[[], None]) -> None:
        """Call between two rounds, and after `finish`. `prune` is called once the checkpoint is committed."""
        assert self._job is None
        shards = list(self._fleet.shards) if self._experiment.run.checkpoint_replay else []
        facts, gather = {**facts, "passed": schedule.evaluations.passed}, self._submit(schedule, shards)
        self._serial, self.is_due = self._serial + 1, False
        place, job = CheckpointId(self._serial, schedule.counters.steps), Future[None]()
        self._job = job

        def work() -> None:
            try:
                self._commit(place, shards, gather, facts)
                prune()
            except BaseException as error:
                job.set_exception(error)
            else:
                job.set_result(None)

        self._work.put(work)

    @property
    def has_ended(self) -> bool:
        return self._job is not None and self._job.done()

    def finish(self, schedule: Schedule | None) -> None:
        """Wait for the checkpoint in progress. If it has failed, training goes on where it can."""
        try:
            self._wait()
        except ReplayFilesLost as error:
            log.warning("The whole replay is saved again, since %s.", error)
            self.is_due = True
        except (OSError, WorkerLost) as error:
            self._claim.require_held()
            if isinstance(error, WorkerLost):
                if schedule is None:
                    raise
                schedule.tolerate(error)
            log.warning(
                "A checkpoint could not be written: %s. Earlier ones are whole, and training goes on.", error
            )

    def insist(self, schedule: Schedule, save: Callable[[], None]) -> None:
        """Call `save` and wait for its checkpoint, with a second try where that can help."""
        save()
        try:
            try:
                return self._wait()
            except WorkerLost as lost:
                schedule.tolerate(lost)
                schedule.replace_lost_shards()
            except ReplayFilesLost as error:
                log.warning("The whole replay is saved again, since %s.", error)
            save()
            self._wait()
        except OSError as error:
            self._claim.require_held()
            raise TrainingError(
                f"Could not write a checkpoint to {self._storage.location}: {error}. Earlier ones are whole."
            ) from None

    def _wait(self) -> None:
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

    def _submit(self, schedule: Schedule, shards: list[Member]) -> Gather:
        """Each worker makes its snapshot when it has finished the round."""
        fleet, fetch = self._fleet, self._fleet.fetch
        counters, in_flight = copy.deepcopy(schedule.counters), schedule.in_flight
        standings, actors = schedule.evaluations.standings, schedule.snapshot_actors()
        learner = fleet.submit(fleet.learner, "snapshot", payloads=1)
        of_shards = [
            fleet.submit(shard, "snapshot", _saved_until(self._pieces.get(shard, [])), payloads=1)
            for shard in shards
        ]

        def gather() -> tuple[Snapshot, list[Any]]:
            updates, *_ = fleet.results([learner, *(slices := [task for own in actors for task in own])])
            seconds = list(map(fleet.seconds_of, slices))
            self.env_seconds = sum(seconds) if self._experiment.run.inline else max(seconds, default=0.0)
            unsaved = fleet.results(of_shards)
            *lagged_weights, weights = map(fetch, in_flight.weights)
            pending = tuple(replace(one, weights=fetch(one.weights)) for one in standings.pending)
            return Snapshot(
                counters=counters,
                updates=updates,
                weights=weights,
                lagged_weights=lagged_weights,
                priorities=[None if due is None else fetch(due) for due in in_flight.priorities],
                standings=replace(standings, pending=pending),
                learner=fetch(learner.payloads[0]),
                actors=[ActorState.join([fetch(task.payloads[0]) for task in own]) for own in actors],
                shards=[fetch(task.payloads[0]) for task in of_shards],
            ), unsaved

        return gather

    def _commit(
        self, place: CheckpointId, shards: list[Member], gather: Gather, facts: Mapping[str, Any]
    ) -> None:
        def write(name: str, data: bytes) -> File:
            return self._write(f"{place.folder}/{name}", data)

        try:
            snapshot, unsaved = gather()
            if self._experiment.run.single_instance:
                self.can_restore_envs = not needs_replay(snapshot.actors[0].envs)
            pieces = [
                self._write_pieces(shard, place, state.live, new)
                for shard, state, new in zip(shards, snapshot.shards, unsaved, strict=True)
            ]
            manifest = write_snapshot(snapshot, pieces, facts, self._experiment, write)
            self._require_pieces(manifest)
            write(MANIFEST, manifest.to_bytes())
        except (OSError, WorkerLost):
            self._discard(place)
            raise
        self.newest, self._pieces = FoundCheckpoint(place, manifest), dict(zip(shards, pieces, strict=True))
        publish(self._storage, manifest, self._experiment.run.storage_timeout)
        log.debug("Saved the checkpoint at step %d.", place.steps)
        self._committed(place.steps)

    def _discard(self, place: CheckpointId) -> None:
        """Give back the room that a failed checkpoint took, since the disk may be full."""
        try:
            place.delete(self._storage)
            for name in self._storage.names(REPLAY_FOLDER):
                if CheckpointId.of(name) == place:
                    self._storage.delete(name)
        except OSError as error:
            log.debug("The unfinished %s stays until the next checkpoint: %s", place.folder, error)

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
        best = manifest.best if manifest.passed or manifest.hands_over_best else None
        storage.write(POLICY, (best or manifest.policy).read(storage))
        if manifest.best:
            storage.write(BEST, manifest.best.read(storage))
        else:
            storage.delete(BEST)

    with_retries(copy_out, f"write {POLICY}", timeout)
