"""Committing snapshots to storage, on a thread of the driver, while training goes on."""

import copy
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from covey.cluster.checkpoints.find import Found
from covey.cluster.planning.experiment import Experiment
from covey.cluster.rundir.manifest import (
    BEST,
    FOLDER,
    MANIFEST,
    POLICY,
    REPLAY_FOLDER,
    File,
    Manifest,
    Piece,
    Place,
    SavedShard,
    begun,
)
from covey.cluster.rundir.storage import Storage, patiently
from covey.cluster.schedules.evaluations import Candidate, Evaluations
from covey.cluster.schedules.schedule import SAVED_COUNTERS, Counters, Schedule
from covey.cluster.workers.fleet import Fleet, Member, Order
from covey.cluster.workers.runtime import WorkerLost
from covey.common.errors import TrainingError
from covey.common.formats import CHECKPOINT_FORMAT
from covey.common.state import encode

log = logging.getLogger("covey")


@dataclass(frozen=True)
class _Cut:
    """The run at the end of one round: a snapshot queued behind each worker's part in it."""

    counters: Counters
    facts: dict[str, Any]
    weights: list[Any]
    priorities: list[Any]
    evaluating: list[Candidate]
    best: Candidate | None
    learner: Order
    actors: list[Order]
    shards: list[Order]


class CheckpointWriter:
    """Writes one checkpoint at a time. Each builds on the replay pieces of the one before."""

    def __init__(
        self, storage: Storage, experiment: Experiment, fleet: Fleet, committed: Callable[[int], None]
    ) -> None:
        self._storage, self._experiment, self._fleet, self._committed = storage, experiment, fleet, committed
        places = begun(storage) | begun(storage, REPLAY_FOLDER)
        self._serial = max((place.serial for place in places), default=0)
        self._job: Future[None] | None = None
        self._files_written = 0
        self._pieces: dict[Member, list[Piece]] = {}
        """By shard. One that has taken a lost one's place has none."""
        self.newest: Found | None = None
        # One thread for all: each new one would get a malloc arena of its own, and keep its buffers there.
        # A daemon, and so no executor's: a second Ctrl-C must not have to wait for it.
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="covey-checkpoint", daemon=True).start()

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work  # It holds the snapshots.

    def close(self) -> None:
        self._work.put(None)

    def build_on(self, found: Found | None, same_replay: bool) -> None:
        self.newest = found
        saved = found.manifest.shards if found and same_replay else []
        self._pieces = {shard: own.pieces for shard, own in zip(self._fleet.shards, saved, strict=False)}

    def save(
        self, schedule: Schedule, evaluations: Evaluations, facts: dict[str, Any], prune: Callable[[], None]
    ) -> None:
        """Call between two rounds, and after `wait`. `facts` are further fields of the manifest."""
        assert self._job is None
        fleet = self._fleet
        shards = fleet.shards if self._experiment.run.checkpoint_replay else []
        actors = [] if self._experiment.run.is_async else fleet.actors  # Async resumes with new episodes.
        cut = _Cut(
            copy.deepcopy(schedule.counters),
            facts | {"passed": evaluations.passed},
            list(schedule.weights),
            list(schedule.priorities),
            evaluations.pending,
            evaluations.best,
            fleet.order(fleet.learner, "snapshot", payloads=1),
            [fleet.order(actor, "snapshot", payloads=1) for actor in actors],
            [
                fleet.order(shard, "snapshot", _saved_until(self._pieces.get(shard, [])), payloads=1)
                for shard in shards
            ],
        )
        self._serial += 1
        job = self._job = Future()

        def work() -> None:
            try:
                self._commit(cut, Place(self._serial, cut.counters.steps), prune)
            except BaseException as error:
                job.set_exception(error)
            else:
                job.set_result(None)

        self._work.put(work)

    @property
    def has_news(self) -> bool:
        return self._job is not None and self._job.done()

    def wait(self) -> None:
        """Until the checkpoint in progress is committed. Raises what kept it from that."""
        if self._job is None:
            return
        run, written = self._experiment.run, -1
        while written < self._files_written and not self._job.done():  # A large replay takes long, but moves.
            written = self._files_written
            wait([self._job], timeout=2 * run.round_timeout + 2 * run.storage_timeout)
        if not self._job.done():
            raise TrainingError(
                f"Writing a checkpoint to {self._storage.location} hangs. Earlier ones are whole."
            )
        job, self._job = self._job, None
        job.result()

    def _write(self, path: str, data: bytes) -> File:
        patiently(
            lambda: self._storage.write(path, data), f"write {path}", self._experiment.run.storage_timeout
        )
        self._files_written += 1
        return File.of(path, data)

    def _commit(self, cut: _Cut, place: Place, prune: Callable[[], None]) -> None:
        try:
            manifest = self._write_files(cut, place)
            self._write(f"{place.folder}/{MANIFEST}", manifest.to_bytes())
        except (OSError, WorkerLost):
            self._discard(place)
            raise
        self.newest = Found(place, manifest)
        self._pieces = {
            order.member: own.pieces for order, own in zip(cut.shards, manifest.shards, strict=True)
        }
        publish(self._storage, manifest, self._experiment.run.storage_timeout)
        log.debug("Saved the checkpoint at step %d.", place.steps)
        self._committed(place.steps)
        prune()

    def _discard(self, place: Place) -> None:
        """Give back the room that a failed checkpoint took, since the disk may be full."""
        try:
            self._storage.delete(f"{place.folder}/{MANIFEST}")
            for name in [
                place.folder,
                *(name for name in self._storage.names(REPLAY_FOLDER) if Place.of(name) == place),
            ]:
                self._storage.delete(name)
        except OSError as error:
            log.debug("The unfinished %s stays until the next checkpoint: %s", place.folder, error)

    def _write_files(self, cut: _Cut, place: Place) -> Manifest:
        fleet, experiment, counters, best = self._fleet, self._experiment, cut.counters, cut.best

        def write_state(name: str, state: Any) -> File:
            return self._write(f"{place.folder}/{name}.safetensors", encode(state))

        def write_policy(name: str, weights: Any, steps: int) -> File:
            return self._write(f"{place.folder}/{name}", experiment.policy_file(weights, steps))

        updates, *_ = fleet.read_all([cut.learner, *cut.actors, *cut.shards])
        *lagged, weights = map(fleet.fetch, cut.weights)
        schedule = {
            "lagged_weights": lagged,
            "priorities": [None if payload is None else fleet.fetch(payload) for payload in cut.priorities],
            "evaluating": [
                {"round": c.round, "steps": c.steps, "weights": fleet.fetch(c.weights)}
                for c in cut.evaluating
            ],
            "best": best and {"round": best.round, "score": best.score},
        }
        shards = []
        for order in cut.shards:
            state = fleet.fetch(order.payloads[0])
            pieces = self._write_pieces(order, place, state["live"], state["pieces"])
            kept = {name: value for name, value in state.items() if name != "pieces"}
            shards.append(SavedShard(file=write_state(f"shard-{order.member.index}", kept), pieces=pieces))
        return Manifest(
            format=CHECKPOINT_FORMAT,
            **{name: getattr(counters, name) for name in (*SAVED_COUNTERS, "born", "inexact")},
            **cut.facts,
            updates=updates,
            inserted=counters.credit.inserted,
            sample_credit=counters.credit.samples,
            config=experiment.stored(),
            spaces=experiment.spaces.to_json(),
            policy=write_policy(POLICY, weights, counters.steps),
            best=write_policy(BEST, best.weights, best.steps) if best else None,
            learner=write_state("learner", fleet.fetch(cut.learner.payloads[0])),
            schedule=write_state("schedule", schedule),
            actors=[
                write_state(f"actor-{order.member.index}", fleet.fetch(order.payloads[0]))
                for order in cut.actors
            ],
            shards=shards,
        )

    def _write_pieces(
        self, snapshot: Order, place: Place, live: dict[str, list[int]], new: Sequence[Any]
    ) -> list[Piece]:
        """The earlier pieces that still hold a live row, and the new ones, fetched one at a time."""
        fleet, shard = self._fleet, snapshot.member
        pieces = [
            piece
            for piece in self._pieces.get(shard, [])
            if any(ring in live and stop > live[ring][0] for ring, stop in piece.until.items())
        ]
        for index, spans in enumerate(new):
            order = fleet.order(shard, "piece", index, payloads=1)
            fleet.read(order)
            path = f"{place.folder.replace(FOLDER, REPLAY_FOLDER)}-{shard.index}-{index}.safetensors"
            file = self._write(path, encode(fleet.fetch(order.payloads[0])))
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

    patiently(copy_out, f"write {POLICY}", timeout)
