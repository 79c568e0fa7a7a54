"""Finds what makes a run inexact even if it is never resumed: state that all envs in a process share."""

import functools
import gc
import marshal
import os
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from covey.actors.envs import entropy
from covey.actors.envs.restore.fingerprint import (
    AMBIENT,
    LARGE_BYTES,
    SHARED,
    TABLES,
    Fingerprint,
    digest_of_value,
    has_been_drawn_from,
)
from covey.actors.envs.restore.objects import kinds
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.objects.values import SCALARS
from covey.actors.envs.restore.saved import Saved
from covey.common.references import module_of
from covey.common.seeding import Globals

_CACHE = type(functools.cache(int))
_WATCHED_RESULTS = 32
_SHARED = "All envs in a process share it"


def title(owner: str, name: str = "") -> str:
    """An attribute as its author would write it."""
    if owner == TABLES:
        return name.rpartition("/")[2].partition("#")[0]
    return ".".join(filter(None, [owner.rpartition("/")[2].rpartition("<locals>.")[2], name])).lstrip(".")


class Audit:
    def __init__(self, scope: Scope, start: Fingerprint) -> None:
        self.reasons: list[str] = []
        self.changed: list[tuple[str, str]] = []
        """The shared variables that have changed."""
        self._scope = scope
        self._before: dict[tuple[str, str], int] = {}
        self._results: dict[int, tuple[Any, int]] = {}
        self._environ: dict[str, str] = {}
        self._unsampled: list[tuple[tuple[str, str], Any]] = []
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
        self._environ.clear()
        self.look_at(self._shared_now())
        for reason in saved.inexact:
            self._add(reason)

    def _shared_now(self) -> Fingerprint:
        return Fingerprint([], self._scope.variables(), {}, self._scope)

    def after_round(self) -> bool:
        """Looks after rounds 1, 2, 4, 8 and so on, and says whether it has. Checkpoints look in between."""
        self._looks += 1
        if is_due := self._looks.bit_count() == 1:
            self.look_at(self._shared_now())
        return is_due

    def look_at(self, now: Fingerprint) -> None:
        shared = self._scope.variables()
        for label, variables in shared.items():
            for name in variables.keys() & now.digests.get(SHARED + label, {}).keys():
                variable, digest = (SHARED + label, name), now.digests[SHARED + label][name]
                if self._before.setdefault(variable, digest) != digest and variable not in self.changed:
                    self.changed.append(variable)
        for variable, bits in self._unsampled:  # A reset may have given the space a new one since.
            if has_been_drawn_from(bits) and variable not in self.changed:
                self.changed.append(variable)
        self._unsampled = [one for one in now.unsampled if one[0][0].startswith(SHARED)]
        for label, name in sorted(self.changed):
            is_function = type(shared.get(label.removeprefix(SHARED), {}).get(name)) is FunctionType
            where = ", in its default arguments, closure or attributes" * is_function
            self._add(
                f"{title(label, name)} changes while the env runs{where}. {_SHARED}, those of evaluations "
                "too. Keep it on the env, or if it is a cache, use functools.cache"
            )
        before, self._results = self._results, {}
        caches = list(filled_caches(self._scope.met(), self._scope))
        for name, _ in caches if self._scope.uses("cache_info") else ():
            self._add(f"it reads the cache_info() of {name}(). {_SHARED}. Count on the env")
        for name in sorted(self._scope.seeders):
            self._add(f"{name}() seeds a global generator. {_SHARED}. Draw from self.np_random")
        results = [(f"{name}()", result) for name, cache in caches for result in self._watched(name, cache)]
        new = {id(result) for _, result in results} - before.keys()
        for _, cache in () if self._scope.uses("cache_clear") else caches:
            before |= {id(result): (result, digest) for result, digest in self._as_computed(cache, new)}
        for name, result in (*results, *now.cached):
            digest = digest_of_value(result, self._scope)
            self._results[id(result)] = result, digest
            if id(result) in before and before[id(result)][1] != digest:
                self._add(f"a cached result of {name} changes while the env runs. {_SHARED}. Copy it first")
        earlier, self._environ = self._environ, dict(os.environ) if self._scope.uses("environ") else {}
        for name, text in self._environ.items() if earlier else ():
            # A library may set one of its own, but it does so once.
            if earlier.get(name, None if name in self._scope.texts else text) != text:
                self._add(f"os.environ['{name}'] changes while the env runs. {_SHARED}. Keep it on the env")

    def _watched(self, name: str, cache: Any) -> Iterator[Any]:
        """Some of what it hands out, but for what may be the env's own objects."""
        held = [item for item in gc.get_referents(cache) if item is not vars(cache)]
        if cache.cache_info().maxsize is None:  # A bounded one refers to its results directly.
            held = [result for item in held if type(item) is dict for result in item.values()]
        objects = [] if "." in name else [item for item in held if self._is_users(item)]
        yield from objects[:_WATCHED_RESULTS]
        plain = [item for item in held if type(item) in (list, dict, set, tuple, np.ndarray)]
        yield from filter(_plain_size, plain[:_WATCHED_RESULTS])

    def _as_computed(self, cache: Any, new: Collection[int]) -> Iterator[tuple[Any, int]]:
        """Small new results, each with the digest of a fresh one: the env may have changed it already."""
        tables = [item for item in gc.get_referents(cache) if type(item) is dict and item is not vars(cache)]
        for key in list(tables[-1])[:_WATCHED_RESULTS]:  # A bounded one refers to its results first.
            arguments = key if type(key) is tuple else (key,)
            if all(type(one) in SCALARS for one in arguments) and not cache.cache_parameters()["typed"]:
                result = cache(*arguments)
                if id(result) in new and 0 < _plain_size(result) < LARGE_BYTES:
                    try:
                        with Globals(0).active():
                            fresh = cache.__wrapped__(*arguments)
                    except Exception as error:  # After a resume it would not give that result either.
                        fresh = type(error)
                    yield result, digest_of_value(fresh, self._scope)

    def _is_users(self, value: Any) -> bool:
        return kinds.kind_of(value).family != "code" and self._scope.follows(module_of(type(value)))

    def _add(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)


def shared_digests(factory: Any, code: Iterable[Any]) -> dict[str, int]:
    """Of each module or class variable that this code uses, by its title."""
    scope = Scope(factory)
    scope.extend(code)
    digests = Fingerprint([], variables := scope.variables(), {}, scope).digests
    return {
        title(label, name): digests[SHARED + label][name] for label in variables for name in variables[label]
    }


def filled_caches(values: Iterable[Any], scope: Scope) -> Iterator[tuple[str, Any]]:
    """Those that are a `functools.cache` of the env's own code, by name. A resume begins with empty ones."""
    for value in values:
        if type(value) is _CACHE and scope.follows(value.__module__) and value.cache_info().currsize:
            yield str(vars(value).get("__qualname__")).rpartition("<locals>.")[2], value


def draws_at_random(cache: Any) -> bool:
    """Whether a cache's function draws from a generator that it has not seeded itself."""
    names = set(getattr(getattr(cache.__wrapped__, "__code__", None), "co_names", ()))
    return bool(names & {"random", "np_random"}) and not names & {
        "seed",
        "default_rng",
        "RandomState",
        "Random",
    }


def _plain_size(result: Any) -> int:
    """In bytes, and 0 if it holds objects."""
    try:
        return int(result.nbytes) if type(result) is np.ndarray else len(marshal.dumps(result, 2))
    except ValueError:
        return 0


def _is_unseeded_and_used(value: Any) -> bool:
    seed = type(value) in kinds.BIT_GENERATORS and getattr(value.seed_seq, "entropy", None)
    return type(seed) is int and seed >= 2**96 and has_been_drawn_from(value)  # The system gives 128 bits.
