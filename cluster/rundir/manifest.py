"""The manifest: written last, it makes a checkpoint exist, and names every file with its checksum."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from covey.cluster.rundir.storage import Storage, path_of
from covey.common.errors import CheckpointError
from covey.common.state import State, decode
from covey.learners.policy_file import PolicyFile
from covey.migrations import Stored, parse_stored
from covey.migrations.settings import upgraded_config

log = logging.getLogger("covey")

FOLDER = "checkpoints"
REPLAY_FOLDER = "replay"
MANIFEST = "manifest.json"
POLICY = "policy.safetensors"
BEST = "best.safetensors"


class Damaged(CheckpointError):
    """A checkpoint's file is missing, or is not what was written. An earlier checkpoint may be sound."""


class File(Stored):
    path: str
    size: int
    sha256: str

    @classmethod
    def of(cls, path: str, data: bytes) -> "File":
        return cls(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())

    def require_size(self, storage: Storage, size: int | None) -> None:
        """`size` is None for a file that is not there."""
        where = path_of(storage, self.path)
        if size is None:
            raise Damaged(f"{where} is missing.")
        if size != self.size:
            raise Damaged(f"{where} is cut short or overlong: it has {size:,} bytes, not {self.size:,}.")

    def read(self, storage: Storage) -> bytes:
        try:
            data = storage.read(self.path)
        except FileNotFoundError:
            raise Damaged(f"{path_of(storage, self.path)} is missing.") from None
        self.require_size(storage, len(data))
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise Damaged(f"{path_of(storage, self.path)} is corrupted: its checksum is not the manifest's.")
        return data

    def state(self, storage: Storage) -> State:
        return decode(self.read(storage), path_of(storage, self.path))

    def policy(self, storage: Storage) -> PolicyFile:
        return PolicyFile.from_bytes(self.read(storage), path_of(storage, self.path))


class Piece(Stored):
    """Rows of a shard, which later checkpoints share for as long as any of them is in the replay."""

    file: File
    until: dict[str, int]
    """By ring, the key after this piece's last."""


class SavedShard(Stored):
    file: File
    pieces: list[Piece]


class Manifest(Stored):
    format: int
    rounds: int
    steps: int
    updates: int
    episodes: int
    env_errors: int
    lost_transitions: int
    stale_transitions: int
    recoveries: int
    inserted: int
    sample_credit: float
    born: list[int]
    """For each actor, the round in which its envs began."""
    inexact: list[str]
    passed: bool
    """Whether the run ended here because the best policy reached `stop_at_return`."""
    by_clock: bool = False
    """Whether only `checkpoint_seconds` made it due."""
    awaits_score: bool = False
    """Whether the budget is spent, and the policy to hand over has yet to be evaluated or chosen."""
    hands_over_best: bool = False
    """Whether the budget is spent, and the best policy has proved better than the last."""
    chosen_until: int
    """Up to this step, a retention rule of the user's chose the checkpoints; 0 if none did."""
    config: dict[str, Any]
    spaces: dict[str, Any]
    platform: dict[str, str]
    sources: dict[str, dict[str, str]]
    """Digests of the code of the env, the network and the algorithm. Empty if they are not known."""
    policy: File
    best: File | None
    learner: File
    schedule: File
    actors: list[File]
    shards: list[SavedShard]

    def to_bytes(self) -> bytes:
        fields = self.model_dump()
        return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode()

    @property
    def pieces(self) -> list[File]:
        return [piece.file for shard in self.shards for piece in shard.pieces]

    def files(self, replay: bool) -> list[File]:
        files = [self.policy, self.learner, self.schedule, *self.actors, *([self.best] if self.best else [])]
        return [*files, *(shard.file for shard in self.shards), *self.pieces] if replay else files


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True, order=True)
class CheckpointId:
    """A checkpoint's folder. The serial number counts writes, so no name is ever used twice."""

    serial: int
    steps: int

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.steps:012d}-{self.serial}"

    @classmethod
    def of(cls, name: str) -> "CheckpointId | None":
        match = re.match(rf"(?:{FOLDER}|{REPLAY_FOLDER})/(\d{{12,}})-(\d+)[/-]", name)
        return cls(int(match[2]), int(match[1])) if match else None

    def manifest(self, storage: Storage) -> Manifest:
        name = f"{self.folder}/{MANIFEST}"
        where = path_of(storage, name)
        try:
            fields = json.loads(storage.read(name))
        except FileNotFoundError:
            raise CheckpointError(f"{where} is missing.") from None
        except ValueError as error:
            raise CheckpointError(f"{where} is cut short or corrupted: {error}.") from None
        manifest = parse_stored(Manifest, "manifest", fields, where)
        if fields.pop("checksum", None) != _checksum(fields):
            raise CheckpointError(
                f"{where} is corrupted or was edited: its field 'checksum' does not fit the rest."
            )
        config = upgraded_config(
            manifest.config, lambda: manifest.policy.policy(storage).description.settings
        )
        return manifest.model_copy(update={"config": config})

    def delete(self, storage: Storage) -> None:
        """The manifest goes first, so that half a checkpoint is never taken for one."""
        storage.delete(f"{self.folder}/{MANIFEST}")
        storage.delete(self.folder)


def attempted(storage: Storage, folder: str = FOLDER) -> set[CheckpointId]:
    """The checkpoints that have any file in `folder`, finished or not."""
    return {place for name in storage.names(folder) if (place := CheckpointId.of(name))}


def committed(storage: Storage) -> list[CheckpointId]:
    """The checkpoints that have a manifest, oldest first."""
    places = (CheckpointId.of(name) for name in storage.names(FOLDER) if name.endswith(f"/{MANIFEST}"))
    return sorted(place for place in places if place)


def readable_manifests(storage: Storage) -> Iterator[tuple[CheckpointId, Manifest]]:
    """The newest first."""
    for place in reversed(committed(storage)):
        try:
            yield place, place.manifest(storage)
        except CheckpointError as error:
            log.warning("%s", error)


def at_step(storage: Storage, steps: int) -> CheckpointId:
    places = committed(storage)
    for place in reversed(places):
        if place.steps == steps:
            return place
    known = ", ".join(str(place.steps) for place in places) or "none"
    raise CheckpointError(f"{storage.location} has no checkpoint at step {steps}. It has: {known}.")
