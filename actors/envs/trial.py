"""Playing an env with random actions in a new process, where strings hash and objects lie differently."""

import ast
import itertools
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from covey.actors.envs.backends.seeded import close_quietly
from covey.actors.envs.backends.step import Step
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.registry import creator_of
from covey.actors.envs.restore.audit import filled_caches, shared_digests, title
from covey.actors.envs.restore.objects.sets import Hashing
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.envs.source import EnvSource
from covey.common import references
from covey.common.digests import digest_of
from covey.common.errors import TrainingError
from covey.common.secrets import scrubbed
from covey.common.seeding import Globals
from covey.common.state import decode

ENVS = 2
MAX_STEPS = 2_000
MAX_SECONDS = 1.5
TIMEOUT = 600.0
HASH_SEEDS = (2, 3, 4, 5)
"""Several are tried, since two strings have the same order under every other one."""


class TrialFailed(TrainingError):
    """The env could not be played in another process."""


@dataclass(frozen=True)
class Stop:
    """Envs that were saved after so many steps."""

    steps: int
    state: bytes


@dataclass(frozen=True)
class Trial:
    trace: list[str]
    """A digest of what the envs showed at the start, and one for each step."""
    resumed: list[str]
    """Those of the steps after a stop, on envs that were restored from it."""
    unrestored: list[str]


def open_envs(recipe: EnvRecipe, entropy_seed: int = 0, envs: int = ENVS) -> ResumableBatch:
    count = (1 if recipe.source.instance else envs) * recipe.team_size
    return ResumableBatch(recipe, count, seed=0, owner="the check", tolerant=False, entropy_seed=entropy_seed)


def random_play(envs: ResumableBatch, steps: range) -> Iterator[Step]:
    """A step's actions depend on its number alone."""
    for number in steps:
        yield envs.step(envs.random_actions(np.random.default_rng(number)))


def digest(step: Step) -> str:
    return digest_of([*step.inputs.values(), step.reward, step.terminated, step.truncated])


def play(
    recipe: EnvRecipe, steps: int | None = None, stop: Stop | None = None, entropy_seed: int = 0
) -> Trial:
    """Without `steps`, for `MAX_SECONDS`."""
    resumed, unrestored = list[str](), list[str]()
    if stop and steps:  # First, while this process's caches are as empty as after a resume.
        saved, worker = decode(stop.state, "the check"), Globals(0)
        with worker.active():
            envs = open_envs(recipe)
            unrestored = envs.set_state(saved["envs"])
        worker.set_state(saved["globals"])
        with worker.active(), closing(envs):
            resumed = list(map(digest, random_play(envs, range(stop.steps, steps))))
        for _, cache in caches_of(envs):
            cache.cache_clear()
    with Globals(0).active(), closing(open_envs(recipe, entropy_seed)) as envs:
        envs.start()
        trace, deadline = [digest_of(envs.inputs.values())], time.monotonic() + MAX_SECONDS
        try:
            for step in random_play(envs, range(steps or MAX_STEPS)):
                trace.append(digest(step))
                if steps is None and time.monotonic() > deadline:
                    break
        except Exception as error:  # It is part of what the env does, and has to repeat like the rest.
            trace.append(type(error).__name__)
    return Trial(trace, resumed, unrestored)


def caches_of(envs: ResumableBatch) -> list[tuple[str, Any]]:
    scope, members = envs.snapshots.scope, envs.snapshots.walk(envs.envs).members.values()
    return list(filled_caches([*scope.met(), *itertools.chain.from_iterable(members)], scope))


def play_elsewhere(
    hash_seed: int, recipe: EnvRecipe, steps: int | None = None, stop: Stop | None = None, layout: int = 0
) -> Trial:
    """As `play`. The env's files are imported anew there, and its objects lie as `layout` has it."""
    try:
        request = pickle.dumps(
            (sys.path, references.file_modules(), cloudpickle.dumps((recipe, steps, stop)))
        )
    except Exception as error:  # Whatever its factory refers to.
        raise TrialFailed(f"it cannot be sent to another process: {error}") from error
    with tempfile.TemporaryDirectory() as folder:
        answer, variables = Path(folder, "answer"), {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
        code = f"from {__name__} import answer; answer({layout})"
        command = [sys.executable, "-P", "-c", code, str(answer)]
        try:
            done = subprocess.run(command, input=request, env=variables, capture_output=True, timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TrialFailed(f"in another process it did not end within {TIMEOUT:g} s") from None
        if not answer.exists():
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise TrialFailed(f"in another process it failed: {scrubbed(last) or done.returncode}")
        trial: Trial = pickle.loads(answer.read_bytes())
    return trial


def _scatter(layout: int) -> list[bytes]:
    """Leaves holes in memory, which new objects fill in a random order for as long as the result is kept.

    Every process would otherwise give its objects the same low address bits, and their sets one order.
    """
    held = [bytes(size) for size in range(2, 480, 16) for _ in range(2_000)]
    random.Random(layout).shuffle(held)
    del held[len(held) // 2 :]
    return held


def answer(layout: int) -> None:
    """The other process of `play_elsewhere`."""
    sys.path[:], files, request = pickle.load(sys.stdin.buffer)
    _held = _scatter(layout)
    references.import_from_files(files)
    trial = play(*pickle.loads(request))
    Path(sys.argv[1]).write_bytes(pickle.dumps(trial))


def are_strings_pinned() -> bool:
    """Whether a string has the same hash in every run."""
    is_set = os.environ.get("PYTHONHASHSEED", "").isdigit() and not sys.flags.ignore_environment
    # Setting it to 0 after the start does nothing to this process, and shows in the flag.
    return not sys.flags.hash_randomization or (is_set and int(os.environ["PYTHONHASHSEED"]) != 0)


def unsteady_sets(envs: ResumableBatch, is_pinned: bool) -> list[str]:
    """The attributes that hold a set whose order can differ between processes."""
    least, sets = Hashing.ADDRESS if is_pinned else Hashing.HASH_SEED, envs.snapshots.walk(envs.envs).sets
    return sorted({title(*place) for place, hashing in sets.items() if hashing >= least})


class OrderWatch:
    """Tries, once, whether the order of sets reaches an env's steps, as soon as it could."""

    def __init__(self, recipe: EnvRecipe) -> None:
        self._recipe, self._has_tried = replace(recipe, native=False), False

    def look_at(self, envs: ResumableBatch) -> list[str]:
        """Returns why a run on them is not exact, if this look finds that."""
        is_pinned, scope = are_strings_pinned() and not envs.has_other_hashes, envs.snapshots.scope
        if self._has_tried:
            return []
        sets = unsteady_sets(envs, is_pinned)
        if not sets and (is_pinned or not any(map(_mentions_sets, scope.own_files()))):
            return []
        self._has_tried = True
        try:
            first = play_elsewhere(1, self._recipe).trace
            others = (
                play_elsewhere(1 if is_pinned else seed, self._recipe, len(first) - 1, layout=seed)
                for seed in HASH_SEEDS[: 2 if is_pinned else None]
            )
            if all(other.trace == first for other in others):
                return []
            reason = f"in another process it went another way. {advice_on(sets, is_pinned)}"
        except TrialFailed as failure:
            reason = f"it has sets, whose order may differ between processes, and {failure}"
        return [f"{self._recipe.source.name} is not reproducible: {reason}"]


class MakingWatch:
    """Finds shared variables that each new env changes, such as a count of instances.

    An env that reads one depends on how many were made before it in its process. Create the watch before
    the envs are made, and call `reasons` before their first reset.
    """

    def __init__(self, spare: EnvSource) -> None:
        self._spare = spare
        self._before = self._shared()

    def _shared(self) -> dict[str, int]:
        source = self._spare
        return shared_digests(
            source.factory, [creator_of(source.factory), *(one.single for one in source.wrappers)]
        )

    def reasons(self, has_several: bool) -> list[str]:
        """Why a run on these envs is not exact. An env that is alone may not bear a copy beside it."""
        before, after = self._before, self._shared()
        if (
            has_several and after != before
        ):  # The first env may only have filled a cache, so one more is made.
            with Globals(0).active():
                env = self._spare.make()
                before, after = after, self._shared()
                close_quietly(env)
        return [
            f"{self._spare.name} is not reproducible: {name} changes with each env that is made, and so "
            "depends on what else runs in the process. To tell copies apart, take an env_index argument"
            for name, digest in before.items()
            if after.get(name, digest) != digest
        ]


def _mentions_sets(file: Path) -> bool:
    return any(
        isinstance(node, ast.Set | ast.SetComp) or getattr(node, "id", "") in ("set", "frozenset", "hash")
        for node in ast.walk(ast.parse(file.read_bytes()))
    )


def advice_on(sets: list[str], is_pinned: bool) -> str:
    which = f"the order of {' or '.join(sets[:4])}" if sets else "the order of a set"
    fix = "Keep objects in a list or a dict" if is_pinned else "Sort it first, or set PYTHONHASHSEED=0"
    return f"It may depend on {which}. {fix}"
