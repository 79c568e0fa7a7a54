"""Whether there is anything to learn: what random play earns, and trials for the bugs in `Symptom`."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from gymnasium.vector import VectorEnv

from covey.actors.envs import trial
from covey.actors.envs.backends.step import Step
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.envs.restore.audit import title
from covey.actors.envs.restore.fingerprint import Fingerprint
from covey.actors.envs.symptoms import Symptom
from covey.common.digests import digest_of
from covey.common.seeding import Globals

STEPS_TO_TELL = 100
SEARCH_STEPS, SEARCH_SECONDS, LONGEST_HOLD = 20_000, 3.0, 128
STEPS_AFTER_A_RESET = 200
_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


class Seen:
    """What a batch's steps have shown."""

    def __init__(self, envs: EnvBatch) -> None:
        self._envs, self._first = envs, dict[int, str]()
        self.steps, self.lowest, self.highest, self.has_changed = 0, math.inf, -math.inf, False
        self._look()

    def add(self, step: Step) -> None:
        rewards = step.reward[step.valid].tolist()
        self.steps += len(rewards)
        self.lowest, self.highest = min([self.lowest, *rewards]), max([self.highest, *rewards])
        self._look()

    def _look(self) -> None:
        envs = self._envs
        for row in [] if self.has_changed else np.flatnonzero(envs.is_present).tolist():
            shown = digest_of(envs.inputs[name][row : row + 1] for name in envs.recipe.spaces.parts)
            self.has_changed |= self._first.setdefault(row, shown) != shown

    @property
    def is_enough(self) -> bool:
        return self.steps >= STEPS_TO_TELL

    def symptoms(self) -> list[str]:
        """Plays on if nothing has been earned. Held actions get further than random ones."""
        envs, generator, deadline = self._envs, np.random.default_rng(0), time.monotonic() + SEARCH_SECONDS
        hold = 0
        while self.lowest == self.highest == 0 and self.steps < SEARCH_STEPS and time.monotonic() < deadline:
            if not hold or envs.recipe.spaces.masked:
                actions, hold = envs.random_actions(generator), int(LONGEST_HOLD ** generator.random())
            self.add(envs.step(actions))
            hold -= 1
        found = {Symptom.CONSTANT: not self.has_changed, Symptom.UNREWARDED: self.lowest == self.highest == 0}
        return [symptom.named(self.steps) for symptom, shows in found.items() if shows and self.is_enough]


def ignored_actions(recipe: EnvRecipe, trace: Sequence[str]) -> list[str]:
    """`trace` has the digests of the steps that random play took from the start."""
    with Globals(0).active(), closing(trial.open_envs(recipe)) as envs:
        envs.start()
        has_chosen_otherwise = False
        for number, digest in enumerate(trace):
            first, other = (envs.random_actions(np.random.default_rng(number + n)) for n in (0, len(trace)))
            has_chosen_otherwise |= not np.array_equal(first, other)  # A mask may leave no choice.
            if trial.digest(envs.step(other)) != digest:
                return []
    return [Symptom.DEAF.named(len(trace) * envs.count)] if has_chosen_otherwise else []


def lasting_state(recipe: EnvRecipe, steps: int) -> list[str]:
    """Compares an env that has played up to so many `steps` with one that was only reset, as often.

    So a curriculum that counts episodes is the same in both.
    """
    if not (used := _after_an_episode(recipe, steps, None)):
        return []
    fresh = _after_an_episode(recipe, min(steps, STEPS_AFTER_A_RESET), used[0])
    assert fresh is not None
    (_, state, trace), (_, other_state, other_trace) = used, fresh
    kept = [
        (label, name)
        for label in state.owners.keys() & other_state.owners.keys()
        for name, digest in state.digests[label].items()
        if other_state.digests[label].get(name) != digest and (label, name) not in state.opaque
    ]
    # A generator that reset does not seed makes any episode differ.
    held = (one for label, name in kept for one in state.members.get(f"{label}.{name}", ()))
    if not kept or trace == other_trace or any(isinstance(one, _GENERATORS) for one in held):
        return []
    names = " or ".join(sorted(title(*place) for place in kept)[:4])
    evidence = f"after an episode, the same seed and actions went another way, through {names}"
    return [Symptom.UNRESET.named(steps, evidence)]


def _after_an_episode(
    recipe: EnvRecipe, steps: int, resets: int | None
) -> tuple[int, Fingerprint, list[str]] | None:
    """The resets that came of playing, the state after one more, and the steps from there.

    Given `resets`, it makes those in place of playing. None for a vector env, which is reset only once.
    """
    with Globals(0).active():
        envs = trial.open_envs(recipe, envs=1)
    with closing(envs):
        if isinstance(envs.envs[0], VectorEnv) or envs.count > recipe.team_size:
            return None
        with Globals(0).active():
            envs.start()
            if resets is None:
                ended = envs.outcomes if recipe.roster else envs.finished
                any(ended for _ in trial.random_play(envs, range(steps)))
                resets = len(ended)
            else:
                for _ in range(resets):
                    envs.reset()
        with Globals(1).active():
            envs.reset()
            state, opening = envs.snapshots.walk(envs.envs), digest_of(envs.inputs.values())
            played = trial.random_play(envs, range(min(steps, STEPS_AFTER_A_RESET)))
            return resets, state, [opening, *map(trial.digest, played)]
