"""When a vector env begins its next episodes: as it declares, or as random play shows."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from covey.actors.envs.arrays import ArrayKind, on_host
from covey.actors.envs.backends.vector_info import info_of, last_observations
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.common.errors import ConfigError
from covey.common.state import Array

NEXT_STEP, SAME_STEP = "next-step", "same-step"
MODES = {NEXT_STEP: AutoresetMode.NEXT_STEP, SAME_STEP: AutoresetMode.SAME_STEP}

TRIAL_ENVS, TRIAL_STEPS, TRIAL_SECONDS = 8, 5_000, 120
STARTS = 256
"""How many first observations show what those look like."""
LEAST_ENDS, ENOUGH_ENDS = 4, 32

Vector = VectorEnv[Any, Any, Any]


def declared_mode(env: Vector) -> AutoresetMode | None:
    # Gymnasium 1.2 writes the mode into a metadata dict that other envs share, so that comes second.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode) if mode else None


def mode_of(env: Vector, setting: str | None) -> AutoresetMode:
    declared, given = declared_mode(env), MODES.get(setting or "")
    if declared and given and declared is not given:
        raise ConfigError(
            f"autoreset is '{setting}', but the env declares {declared.name}. The setting is for a vector "
            "env that declares no mode, so leave it out, or correct the env's metadata['autoreset_mode']."
        )
    mode = declared or given
    assert mode is not None, "the probe finds the mode of an env that declares none"
    return mode


class _Step(NamedTuple):
    """Of all envs."""

    observations: Array
    rewards: Array
    ended: Array
    has_last: bool
    """Whether info has the last observations of the episodes that ended."""


def find_mode(env: Vector, spaces: Spaces, name: str) -> str:
    """Plays `env`, which is of no use afterwards."""
    refusal = (
        f"{name} is a vector env that declares no autoreset mode, and trying it did not tell: {{}}. Give "
        "--autoreset next-step|same-step. With same-step, the step that ends an episode already shows the "
        "next one. With next-step, the step after it does, and ignores its action."
    )
    try:
        trial = _Trial(env, spaces)
        mode = trial.verdict()
    except Exception as error:
        raise ConfigError(refusal.replace("{}", f"it raised {error!r}")) from error
    if mode is None:
        seen = f"{len(trial.after)} episodes ended in {len(trial.steps):,} steps"
        raise ConfigError(refusal.replace("{}", seen + ", and showed neither mode" * bool(trial.after)))
    return mode


class _Trial:
    """Looks at the step that ends an episode and at the one after it, where the two modes differ."""

    def __init__(self, env: Vector, spaces: Spaces) -> None:
        self._env, self._spaces = env, spaces
        self.steps: list[_Step] = []
        """Without their observations, which may be large."""
        self.at_end: list[Array] = []
        self.after: list[Array] = []
        deadline, before = time.monotonic() + TRIAL_SECONDS, None
        episodes = np.zeros(env.num_envs, np.int64)
        for step in itertools.islice(self._play(), TRIAL_STEPS):
            self.steps.append(step._replace(observations=np.zeros(0)))
            if before is not None:
                self.at_end += list(before.observations[before.ended])
                self.after += list(step.observations[before.ended])
            before, episodes = step, episodes + step.ended
            is_enough = len(self.after) >= ENOUGH_ENDS and episodes.max() > 1
            if step.has_last or is_enough or time.monotonic() > deadline:
                break

    def verdict(self) -> str | None:
        if self.steps[-1].has_last:
            return SAME_STEP
        if len(self.after) < LEAST_ENDS:
            return None
        ended, rewards = (
            np.array([getattr(step, name) for step in self.steps]) for name in ("ended", "rewards")
        )
        unlike_start = self._unlike_start()
        odd_at_end, odd_after = unlike_start(self.at_end), unlike_start(self.after)
        ends_again = ended[1:][ended[:-1]]
        if odd_at_end > 0.5:
            return NEXT_STEP if odd_after < 0.25 and not ends_again.any() else None
        if ends_again.all() and not ended[0].any():  # It stays ended, and never resets.
            return None
        if odd_at_end < 0.25 and (odd_after > 0.5 or ends_again.any()):
            return SAME_STEP
        if mode := _by_lengths(ended):
            return mode
        # Some next-step envs pay or draw in the step that only resets, so a sign of next-step weighs more.
        signs = {_by_rewards(rewards, ended), self._by_actions(ended)}
        return next((mode for mode in (NEXT_STEP, SAME_STEP) if mode in signs), None)

    def _flat(self, observation: Any) -> Array:
        count, observation = self._env.num_envs, on_host(observation)
        parts = [part.read(observation, (count,)).reshape(count, -1) for part in self._spaces.parts.values()]
        return np.concatenate(parts, axis=1)

    def _play(self, redrawn: Array | None = None) -> Iterator[_Step]:
        """Always with the same seed and actions, but for those that `redrawn` [steps, envs] marks."""
        env, spaces, generator = self._env, self._spaces, np.random.default_rng(0)
        first, info = env.reset(seed=0)
        arrays = ArrayKind.found_in(first)
        for index in itertools.count():
            legal = self._legal(info)
            chosen, *others = (spaces.actions.random(legal, env.num_envs, generator) for _ in range(6))
            for row in () if redrawn is None else np.flatnonzero(redrawn[index]):
                unlike = (other[row] for other in others if (other[row] != chosen[row]).any())
                chosen[row] = next(unlike, chosen[row])
            actions = arrays.of(spaces.actions.decode(chosen))
            observation, reward, terminated, truncated, info = on_host(env.step(actions))
            ended = np.logical_or(np.asarray(terminated), np.asarray(truncated))
            has_last = bool(ended.any()) and last_observations(info) is not None
            yield _Step(self._flat(observation), copy.copy(np.asarray(reward)), ended, has_last)

    def _legal(self, info: Mapping[str, Any]) -> Array | None:
        if not self._spaces.masked:
            return None
        choices, masks = self._spaces.choices, (info_of(info, row, MASK) for row in range(self._env.num_envs))
        return np.array([np.ones(choices.size, bool) if m is None else choices.read_mask(m) for m in masks])

    def _unlike_start(self) -> Callable[[list[Array]], float]:
        """Gives the share of some observations that lie far from all that a reset shows."""
        resets = max(2, STARTS // self._env.num_envs)
        starts = np.concatenate([self._flat(self._env.reset(seed=seed)[0]) for seed in range(1, resets + 1)])
        known, held_out = np.array_split(starts, 2)
        low, high = known.min(0).astype(float), known.max(0).astype(float)
        reach = (high - low) * 0.75 + 1e-6 * np.maximum(abs(low), abs(high))

        def share(rows: Any) -> float:
            return float(np.mean([(abs(row - (low + high) / 2) > reach).any() for row in rows]))

        # If even first observations are often new, nothing can be told from one that is.
        return share if share(held_out) < 0.1 else lambda rows: 0.0

    def _by_actions(self, ended: Array) -> str | None:
        """Whether other actions in the steps after the ends change anything, as they do in first steps."""

        def digests(redrawn: Array | None) -> Array:
            """One for each env."""
            sums = [0] * ended.shape[1]
            for step in itertools.islice(self._play(redrawn), len(ended)):
                sums = [
                    hash((before, *(array[row].tobytes() for array in step[:3])))
                    for row, before in enumerate(sums)
                ]
            return np.array(sums)

        played, first, after = digests(None), np.zeros_like(ended), np.zeros_like(ended)
        first[0], after[1:] = True, ended[:-1]
        if (digests(None) != played).any():
            return None
        if (digests(after) != played).any():
            return SAME_STEP
        return NEXT_STEP if (digests(first) != played).mean() >= 0.5 else None


def _by_lengths(ended: Array) -> str | None:
    """Where all first episodes are equally long, next-step adds a step to each later one."""
    lengths = [np.diff(np.flatnonzero(column), prepend=-1).tolist() for column in ended.T]
    later = [length for own in lengths for length in own[1:]]
    if not all(lengths) or len({own[0] for own in lengths}) > 1 or len(set(later)) != 1:
        return None
    return {0: SAME_STEP, 1: NEXT_STEP}.get(later[0] - lengths[0][0])


def _by_rewards(rewards: Array, ended: Array) -> str | None:
    """A step that only resets pays nothing."""
    if rewards[1:][ended[:-1]].any():
        return SAME_STEP
    return NEXT_STEP if len(rewards[0]) >= LEAST_ENDS and rewards[0].all() else None
