"""Tells when a `functools.cache` holds state. A resume begins with empty ones, which is usually harmless."""

import functools
import gc
import itertools
import marshal
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as digest_of

from covey.actors.envs.restore.objects.scope import Scope

_CACHE = type(functools.cache(int))
_SEEDS = {"seed", "default_rng", "RandomState", "Random", "Generator"}
_WATCHED_RESULTS = 32


def among(values: Collection[Any], scope: Scope) -> list[Any]:
    """Those that are caches of the env's own functions, and not empty."""
    return [
        value
        for value in values
        if type(value) is _CACHE
        and (function := _function_in(value))
        and scope.follows(function.__module__)
        and value.cache_info().currsize
    ]


def _function_in(cache: Any) -> types.FunctionType | None:
    inner = vars(cache).get("__wrapped__")
    inner = inner.__func__ if type(inner) is types.MethodType else inner
    return inner if type(inner) is types.FunctionType else None


def name_of(cache: Any) -> str:
    return str(cache.__qualname__).rpartition("<locals>.")[2]


def changing_input(cache: Any, changed: Collection[str], scope: Scope) -> str | None:
    """What its results depend on besides the arguments. Attributes and functions go by their names alone."""
    function = _function_in(cache)
    assert function
    names, by_name = set[str](), dict[str, list[types.CodeType]]()
    for body, namespace in scope.bodies.values():
        if scope.follows(namespace.get("__name__")):
            by_name.setdefault(body.co_name, []).append(body)
    waiting = [function.__code__]
    for body in waiting:
        waiting += [item for item in body.co_consts if type(item) is types.CodeType]
        waiting += [called for name in set(body.co_names) - names for called in by_name.get(name, ())]
        names.update(body.co_names)
    if "np_random" in names or ("random" in names and not names & _SEEDS):
        return "random draws"
    is_inside = "." in function.__qualname__  # A method or a closure, which can reach the env.
    return min(names.intersection(changed), default=None) if is_inside else None


def plain_results(cache: Any) -> Iterator[tuple[Any, int]]:
    """Some of the containers and arrays that it hands out, each with its digest."""
    held = [item for item in gc.get_referents(cache) if item is not vars(cache)]
    if cache.cache_info().maxsize is None:  # A bounded one refers to its results directly.
        held = [result for item in held if type(item) is dict for result in item.values()]
    plain = (item for item in held if type(item) in (list, dict, set, tuple, np.ndarray))
    for result in itertools.islice(plain, _WATCHED_RESULTS):
        try:
            data = result.tobytes() if type(result) is np.ndarray else marshal.dumps(result, 2)
        except ValueError:  # It holds objects, which may be the env's own.
            continue
        yield result, digest_of(data)
