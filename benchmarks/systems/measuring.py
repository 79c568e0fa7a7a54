"""What all systems are measured by."""

import os
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

WORKLOADS = Path(__file__).parent.parent / "workloads"
JUDGE_EVERY = 2_048
JUDGED_EPISODES = 20
SOLVED = 475

Figures = dict[str, float]
Act = Callable[[np.ndarray], Any]
"""Greedy actions for a batch of observations."""


def settings_of(workload: str) -> dict[str, Any]:
    return tomllib.loads((WORKLOADS / f"{workload}.toml").read_text())


class Pace:
    """Steps per second and updates per step, after the first tenth of the steps and the first updates."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, int, int]] = []

    def mark(self, steps: int, updates: int) -> None:
        if updates:
            self._marks.append((time.perf_counter(), steps, updates))

    @property
    def seconds(self) -> float:
        return self._marks[-1][0] - self._marks[0][0] if self._marks else 0.0

    def figures(self) -> Figures:
        end = self._marks[-1]
        start = next(mark for mark in self._marks if mark[1] >= end[1] / 10)
        seconds, steps, updates = (after - before for before, after in zip(start, end, strict=True))
        return {"value": steps / seconds, "updates_per_step": updates / steps}


def cartpole_return(act: Act) -> float:
    """The mean of some greedy episodes."""
    import gymnasium as gym

    envs = gym.make_vec("CartPole-v1", JUDGED_EPISODES)
    observations, _ = envs.reset(seed=1_000)
    returns, playing = np.zeros(JUDGED_EPISODES), np.ones(JUDGED_EPISODES, np.bool_)
    while playing.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.asarray(act(observations)))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


class Race:
    """Seconds from the start of the process until CartPole is solved, without those spent on judging."""

    def __init__(self) -> None:
        self._started, self._due = float(os.environ["STARTED_AT"]), JUDGE_EVERY
        self.figures: Figures = {"value": float("inf")}

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.time()
        yield
        self._started += time.time() - before

    def is_due(self, steps: int) -> bool:
        return steps >= self._due

    def is_won(self, steps: int, act: Act) -> bool:
        self._due = (steps // JUDGE_EVERY + 1) * JUDGE_EVERY
        with self.paused():
            score = cartpole_return(act)
        if score >= SOLVED:
            self.figures = {"value": time.time() - self._started, "steps": steps}
        return score >= SOLVED
