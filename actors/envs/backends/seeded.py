"""Envs whose every episode has a seed of its own, so that it can be played again after a checkpoint."""

import collections
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from covey.actors.envs.adapters.wrappers import layers_of
from covey.actors.envs.backends.step import Resuming, Setup
from covey.actors.envs.calls import EnvCall, repeat
from covey.actors.envs.restore.saved import WAY_OUT
from covey.common.seeding import derive_seed
from covey.common.state import State
from covey.migrations.envs import changed_numbers

log = logging.getLogger("covey")

MAX_LOGGED_ACTIONS = 100_000
TOO_LONG = f"its episode is longer than the {MAX_LOGGED_ACTIONS:,} actions that are logged"
WENT_ANOTHER_WAY = "its seed and actions did not lead to the same observation and return"


class SeededEnvs(ABC):
    """Makes, seeds, replaces and restores the envs. A subclass steps them, and logs their actions."""

    def __init__(self, make: Callable[[int], Any], copies: int, setup: Setup) -> None:
        self._make, self._seed, self._first_index = make, setup.seed, setup.first_index
        self._spaces, self._entropy, self._once = setup.spaces, setup.entropy, setup.once
        self._on_crash, self._watch = setup.on_crash, setup.watch
        self._episode = [-1] * copies
        self._envs = [self._build(index) for index in range(copies)]
        self.calls: list[EnvCall] = []
        self._called_at: list[list[int]] = [[] for _ in range(copies)]
        """For each env, the steps of its episode at which the latest calls came."""

    @property
    def envs(self) -> list[Any]:
        return self._envs

    @abstractmethod
    def _seed_spaces(self, index: int, env: Any) -> None:
        """Envs that sample their own spaces would otherwise draw from the clock."""

    @abstractmethod
    def _steps_taken(self, index: int) -> int:
        """In the env's current episode."""

    def _build(self, index: int) -> Any:
        self._entropy.begin(index, -2 - self._episode[index])  # A number that no episode has.
        env = self._make(index)
        self._seed_spaces(index, env)
        return env

    def _derive(self, index: int, *what: int | str) -> int:
        return derive_seed(self._seed, "env", self._first_index + index, *what)

    def _reset(self, index: int) -> Any:
        self._entropy.begin(index, self._episode[index])
        return self._envs[index].reset(seed=self._derive(index, self._episode[index]))

    def _replace(self, index: int, calls: Sequence[EnvCall]) -> None:
        close_quietly(self._envs[index])
        self._envs[index] = self._build(index)
        repeat(calls, self._envs[index], self._derive(index, "calls"))

    def keep(self, call: EnvCall) -> None:
        self.calls.append(call)
        for index, steps in enumerate(self._called_at):
            steps.append(self._steps_taken(index))

    def _calls_before_episode(self, index: int) -> list[EnvCall]:
        return self.calls[: len(self.calls) - len(self._called_at[index])]

    def _calls_in_episode(self, index: int) -> dict[int, list[EnvCall]]:
        """By the number of steps that came before them."""
        by_step: dict[int, list[EnvCall]] = collections.defaultdict(list)
        steps = self._called_at[index]
        for step, call in zip(steps, self.calls[len(self.calls) - len(steps) :], strict=True):
            by_step[step].append(call)
        return by_step

    def _episode_state(self, index: int) -> State:
        return {
            "episode": self._episode[index],
            "length": self._steps_taken(index),
            "called_at": list(self._called_at[index]),
        }

    def _restore(
        self, state: State, resuming: Resuming, play_again: Callable[[int, bool], str | None]
    ) -> tuple[list[int], list[str]]:
        """Returns the envs that have to begin a new episode, and why the restore is not known to be exact.

        `play_again` takes an env's index, and whether it has been reset for its episode. It returns what went
        wrong, if anything.
        """
        episodes, restorer, saved = state["envs"], resuming.restorer, resuming.saved
        self._called_at = [list(episode["called_at"]) for episode in episodes]
        mismatches: dict[int, str | None] = {}

        def replay(index: int, is_reset: bool = False) -> None:
            self._episode[index] = episodes[index]["episode"]
            if "actions" in episodes[index]:
                mismatches[index] = play_again(index, is_reset)
            else:
                repeat(self.calls[len(self._calls_before_episode(index)) :], self._envs[index])
                mismatches[index] = TOO_LONG

        for index, episode in enumerate(episodes):
            is_reset = self._episode[index] == episode["episode"]
            if saved.envs[index].replay:
                repeat(self._calls_before_episode(index), self._envs[index])
                replay(index, is_reset)
            elif saved.state_dicts:  # A call may have changed what the env's own state leaves out.
                repeat(self.calls, self._envs[index])
            elif saved.envs[index].needs_reset and not is_reset:
                self._episode[index] = episode["episode"]
                self._reset(index)
        unsaved = restorer.restore(self._envs, saved)
        for index in unsaved:
            self._replace(index, self._calls_before_episode(index))
            replay(index)
        unsaved |= {index: env.unsaved for index, env in enumerate(saved.envs) if env.unsaved}
        differences = restorer.differences(self._envs, saved)

        lost, reasons = [], differences.get(None, [])
        for index, episode in enumerate(episodes):
            self._episode[index] = episode["episode"]
            self._entropy.set_state(index, episode["episode"], state["entropy"])
            mismatch, found = mismatches.get(index), differences.get(index, [])
            unverified = unsaved.get(index) or saved.envs[index].hidden
            if mismatch and unverified:
                reasons.append(f"{mismatch}, and {unverified}. {WAY_OUT}")
            elif found and index in unsaved:
                reasons.append(unsaved[index])
            reasons += found
            if index in unsaved and not mismatch:
                reasons += changed_numbers(layers_of(self._envs[index]), saved.envs[index].numbers)
            if (world := saved.envs[index].reused_world) and episode["episode"]:
                reasons.append(
                    f"{world} is a Box2D world that outlives episodes, and earlier ones change how it "
                    "resolves contacts. Make a new world in reset()"
                )
            if (running := saved.envs[index].running) and episode["episode"] and not mismatch:
                reasons.append(
                    f"{running} is another thread or process, which may remember earlier episodes. {WAY_OUT}"
                )
            if mismatch and (unverified or found):
                lost.append(index)
        return lost, reasons

    def go_on_from(self, state: State) -> None:
        self._episode = [episode["episode"] for episode in state["envs"]]

    def close(self) -> None:
        for env in self._envs:
            close_quietly(env)


def close_quietly(env: Any) -> None:
    """Close an env that may be broken. Its failure is logged, and does not hide an earlier one."""
    try:
        env.close()
    except Exception as error:
        log.warning("Closing an env raised %r.", error)
