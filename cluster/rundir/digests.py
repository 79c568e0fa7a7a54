"""`digests/`: a digest of every round, to compare with when the round is played again."""

import json
import logging
from collections.abc import Iterator
from typing import NamedTuple

from covey.cluster.rundir.journal import Journal
from covey.cluster.rundir.storage import Storage

log = logging.getLogger("covey")

DIGESTS = "digests"
ROUNDS_PER_FILE = 4_096
"""An object store is sent the whole file each time, so no file grows without end."""


class RoundDigest(NamedTuple):
    round: int
    steps: int
    """The run's env steps at the end of the round."""
    actors: list[str]
    """The digest of each actor's rollout."""
    learner: str
    """The digest of the weights after the round. Empty in a witness, where only the actors played."""
    exact: bool = True
    """Whether the run was still exact."""
    commands: str = ""
    """The digest of all steering before this round."""
    traces: dict[str, int] | None = None
    """Of the envs' state outside a checkpoint. Only a witness, and the rounds that meet one, have them."""

    def first_difference(self, other: "RoundDigest") -> str | None:
        """The worker whose digest differs. Actors come first, since the learner learns from them."""
        if len(self.actors) != len(other.actors):
            return "the actors"
        for index, (ours, theirs) in enumerate(zip(self.actors, other.actors, strict=True)):
            if ours != theirs:
                return f"actor {index}"
        return "the learner" if self.learner and self.learner != other.learner else None


def _file_of(round_: int) -> str:
    return f"{DIGESTS}/{round_ - round_ % ROUNDS_PER_FILE:012d}.jsonl"


def read_digests(storage: Storage, from_round: int) -> Iterator[RoundDigest]:
    """A round that was played more than once comes once for each time, the latest last."""
    for name in storage.names(DIGESTS):
        if name < _file_of(from_round):
            continue
        for line in filter(None, storage.read(name).splitlines()):
            try:
                digest = RoundDigest(*json.loads(line))
                if digest.round >= from_round:
                    yield digest
            except (ValueError, TypeError):  # As a kill or a power cut leaves it.
                log.debug("A line of %s is damaged, and is left out.", name)


class DigestFile:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._name = storage, ""
        self._journal: Journal | None = None

    def append(self, digest: RoundDigest) -> None:
        if self._journal is None or _file_of(digest.round) != self._name:
            self.flush()
            self._name = _file_of(digest.round)
            self._journal = Journal(self._storage, self._name)
        # The line break comes first, so that it also ends a line that was cut short.
        self._journal.write(b"\n" + json.dumps(digest, separators=(",", ":")).encode())
        self._journal.flush()

    def flush(self) -> None:
        if self._journal:
            self._journal.flush(now=True)
