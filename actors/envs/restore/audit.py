"""Finds what makes a run inexact even if it is never resumed: shared state, and the order of sets."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from covey.actors.envs import entropy
from covey.actors.envs.restore.fingerprint import AMBIENT, SHARED, TABLES, Fingerprint, has_been_drawn_from
from covey.actors.envs.restore.objects import caches, kinds, set_order, sets
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.objects.sets import Hashing
from covey.actors.envs.restore.saved import Saved
from covey.common.references import module_of

_KEEP_IT_ON_THE_ENV = "All envs in a process share it, those of evaluations too. Keep it on the env"


def are_strings_pinned() -> bool:
    """Whether a string has the same hash in every run."""
    is_set = os.environ.get("PYTHONHASHSEED", "").isdigit() and not sys.flags.ignore_environment
    # Setting it to 0 after the start does nothing to this process, and shows in the flag.
    return not sys.flags.hash_randomization or (is_set and int(os.environ["PYTHONHASHSEED"]) != 0)


def title(owner: str, name: str = "") -> str:
    """An attribute as its author would write it."""
    if owner == TABLES:
        return name.rpartition("/")[2].partition("#")[0]
    return ".".join(filter(None, [owner.rpartition("/")[2].rpartition("<locals>.")[2], name])).lstrip(".")


class Audit:
    def __init__(
        self, scope: Scope, start: Fingerprint, walk: Callable[[Sequence[Any]], Fingerprint]
    ) -> None:
        self.reasons: list[str] = []
        self.changed: list[tuple[str, str]] = []
        """The shared variables that have changed, harmlessly so far or not."""
        self.uses: list[set_order.Use] = []
        self._scope, self._walk = scope, walk
        self._before: dict[tuple[str, str], tuple[int, int | None]] = {}
        self._results: dict[int, tuple[Any, int]] = {}
        self._looks = 0
        self.look_at(start)
        for label, members in start.members.items():
            is_unpinned = label != AMBIENT and (label.startswith(SHARED) or not entropy.seeds_numpy())
            if is_unpinned and any(map(_is_unseeded_and_used, members)):
                self._add(f"{title(label)} is a generator without a seed. Draw from self.np_random")

    def resume(self, saved: Saved) -> None:
        """Take over what was found before a checkpoint. What the restore itself changed does not count."""
        self._before.clear()
        self._results.clear()
        self.look_at(self._shared_now())
        for reason in saved.inexact:
            self._add(reason)
        hashes_differ = saved.digests is not None and saved.string_hash != hash("covey")
        for use in self.uses:
            if use.hashing is Hashing.HASH_SEED and hashes_differ and are_strings_pinned():
                self._add(f"{use.where} depends on how strings hash, and PYTHONHASHSEED has changed")
            elif not sets.are_tables_readable():
                self._add(
                    f"{use.where} depends on the order of {use.what}, which this Python does not restore"
                )

    def _shared_now(self) -> Fingerprint:
        return Fingerprint([], self._scope.variables(), {}, self._scope)

    def after_round(self, envs: Sequence[Any]) -> None:
        """Looks after rounds 1, 2, 4, 8 and so on, and checkpoints look in between."""
        self._looks += 1
        if self._looks.bit_count() == 1:
            self.look_at(self._walk(envs) if self.uses else self._shared_now())

    def look_at(self, now: Fingerprint) -> None:
        if now.owners:
            self._find_uses(now)
        for label, variables in self._scope.variables().items():
            for name, value in variables.items():
                if (digest := now.digests.get(SHARED + label, {}).get(name)) is not None:
                    self._compare((SHARED + label, name), digest, _cache_size(value))
        self._compare_cached_results()

    def _compare_cached_results(self) -> None:
        before, self._results = self._results, {}
        for cache in caches.among(self._scope.met(), self._scope):
            for result, digest in caches.plain_results(cache):
                self._results[id(result)] = result, digest
                if id(result) in before and before[id(result)][1] != digest:
                    self._add(
                        f"a cached result of {caches.name_of(cache)}() changes while the env runs. "
                        "All envs in a process share it. Copy it first"
                    )

    def _compare(self, variable: tuple[str, str], digest: int, size: int | None) -> None:
        old_digest, old_size = self._before.get(variable, (digest, size))
        self._before[variable] = digest, size
        if digest == old_digest:
            return
        if variable not in self.changed:
            self.changed.append(variable)
        # What only grows is taken for a cache or a log, which matters only to a restore.
        if old_size is None or (size is not None and size <= old_size):
            self._add(f"{title(*variable)} changes while the env runs. {_KEEP_IT_ON_THE_ENV}")

    def cautions(self) -> list[str]:
        """What is exact here only because this process has its string hashes pinned."""
        return [
            f"{use.where} depends on {use.what}, and so on how strings hash. An inline run from Python will "
            "not be exact unless PYTHONHASHSEED is set. Sort the set first."
            for use in self.uses
            if use.hashing is Hashing.HASH_SEED and are_strings_pinned()
        ]

    def _find_uses(self, now: Fingerprint) -> None:
        self.uses = set_order.find_uses(self._scope, self._variables(now))
        for use in self.uses:
            if use.hashing is Hashing.ADDRESS or (use.hashing and not are_strings_pinned()):
                self._add(_describe(use))

    def _variables(self, now: Fingerprint) -> Iterator[tuple[str, Any]]:
        for variables in self._scope.variables().values():
            yield from variables.items()
        for members in now.members.values():
            for member in members:
                kind = kinds.kind_of(member)
                if kind.family == "function":
                    cells = zip(member.__code__.co_freevars, member.__closure__ or (), strict=True)
                    yield from ((name, item) for name, cell in cells for item in kinds.contents_of(cell))
                elif (kind.get_dict or kind.slots) and self._scope.follows(module_of(kind.cls)):
                    yield from kind.attributes(member).items()

    def _add(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)


def _describe(use: set_order.Use) -> str:
    if use.hashing is Hashing.ADDRESS:
        return (
            f"{use.where} depends on the order of {use.what}, whose members hash by their address in memory. "
            "Keep them in a list or a dict"
        )
    return (
        f"{use.where} depends on {use.what}, and so on how strings hash, which differs between processes. "
        "Sort the set first, or start Python with PYTHONHASHSEED=0"
    )


def _cache_size(value: Any) -> int | None:
    """None for what cannot be a cache."""
    if value is None:
        return -1
    kind = kinds.kind_of(value)
    return kind.base.__len__(value) if kind.base in (dict, list) else None


def _is_unseeded_and_used(value: Any) -> bool:
    seed = type(value) in kinds.BIT_GENERATORS and getattr(value.seed_seq, "entropy", None)
    return type(seed) is int and seed >= 2**96 and has_been_drawn_from(value)  # The system gives 128 bits.
