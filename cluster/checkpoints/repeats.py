"""Comparing each round that is played again, after a rollback or a resume, with the first time."""

from covey.actors.collect.traces import first_difference
from covey.cluster.observers.hub import Hub
from covey.cluster.rundir.digests import DigestFile, RoundDigest, read_digests
from covey.cluster.rundir.storage import Storage
from covey.cluster.schedules.counters import Counters


class RepeatCheck:
    """It sees what no look at an env can: native state, threads, clocks, another processor."""

    def __init__(self, storage: Storage, from_round: int | None) -> None:
        """`from_round` is that of the checkpoint that the run goes on from. None if it starts afresh."""
        self._earlier: dict[int, RoundDigest] = {}
        """By round, what the run gave while it was exact."""
        if from_round is not None:
            self._earlier = {old.round: old for old in read_digests(storage, from_round) if old.exact}
        self._awaited = set(self._earlier)
        self.is_witnessed = False
        """Whether this resume has compared a round with what an earlier process left."""
        self._checked = -1
        self._writer = Hub([DigestFile(storage)], stop=lambda reason: None)  # An upload can be slow.

    def is_pending(self, rounds: int) -> bool:
        """Whether any of the first `rounds` rounds has been played before, and has yet to be compared."""
        return self._checked + 1 < rounds and self._checked + 1 in self._earlier

    def rewind(self, rounds: int) -> None:
        self._checked = rounds - 1

    def check(self, digest: RoundDigest, counters: Counters) -> None:
        self._checked, earlier = digest.round, self._earlier.get(digest.round)
        if earlier and earlier.commands != digest.commands:  # After a resume, the loop has steered otherwise.
            earlier = None
        self.is_witnessed |= bool(earlier and not counters.inexact and digest.round in self._awaited)
        self._awaited.discard(digest.round)
        if earlier and not counters.inexact and (difference := _difference(earlier, digest)):
            counters.mark_inexact(
                f"round {digest.round:,} (step {earlier.steps:,}) was played again, and {difference}"
            )
        digest = digest._replace(exact=not counters.inexact)
        if digest.exact:
            self._earlier[digest.round] = digest
        self._writer.send("append", digest)

    def leave(self, witness: RoundDigest) -> None:
        """For the next resume. A round that was played in full says more."""
        known = self._earlier.get(witness.round)
        if not (known and known.commands == witness.commands):
            self._writer.send("append", witness)

    def forget_before(self, round_: int) -> None:
        """No rollback will go that far back. It also has the digests so far uploaded."""
        self._earlier = {number: digest for number, digest in self._earlier.items() if number >= round_}
        self._writer.send("flush")

    def close(self) -> None:
        self._writer.send("flush")
        self._writer.close(hurry=False)


def _difference(first: RoundDigest, again: RoundDigest) -> str | None:
    if worker := first.first_difference(again):
        return f"{worker} gave another result. `covey check` finds the usual causes in an env"
    if (
        first.traces is None
        or again.traces is None
        or not (name := first_difference(first.traces, again.traces))
    ):
        return None
    return (
        f"{name} was not as before, so the env keeps state that no checkpoint holds. Give it state_dict() "
        "and load_state_dict() methods that cover that, or train with --no-witness"
    )
