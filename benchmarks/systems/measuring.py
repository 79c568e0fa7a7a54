"""What all systems are measured by."""

import os
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

WORKLOADS = Path(__file__).parent.parent / "workloads"
JUDGED_EPISODES = 20

Figures = dict[str, float]
Act = Callable[[np.ndarray], Any]
"""Greedy actions for a batch of observations."""


class Goal(NamedTuple):
    env: str
    score: float
    judge_every: int
    budget: int = 100_000


GOALS = {
    "score-ppo-cartpole": Goal("CartPole-v1", 452, 2_048),
    "score-ppo-lunarlander": Goal("LunarLander-v3", 197, 10_240, 600_000),
    "score-dqn-cartpole": Goal("CartPole-v1", 443, 2_048),
    "score-dqn-acrobot": Goal("Acrobot-v1", -126, 2_048, 150_000),
    "score-sac-pendulum": Goal("Pendulum-v1", -265, 512, 20_000),
    "score-sac-invertedpendulum": Goal("InvertedPendulum-v5", 856, 512, 30_000),
}
"""Each score is 90% of the way from random play to the task's target in `results.py`. That of
InvertedPendulum is Gymnasium's threshold, 950."""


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


def mean_return(act: Act, env: str = "CartPole-v1") -> float:
    """The mean of some greedy episodes."""
    import gymnasium as gym

    envs = gym.make_vec(env, JUDGED_EPISODES)
    observations, _ = envs.reset(seed=1_000)
    returns, playing = np.zeros(JUDGED_EPISODES), np.ones(JUDGED_EPISODES, np.bool_)
    while playing.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.asarray(act(observations)))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


class Race:
    """Seconds from the start of the process until the goal is reached, without those spent on judging."""

    def __init__(self, goal: Goal) -> None:
        self._goal, self._started, self._due = goal, float(os.environ["STARTED_AT"]), goal.judge_every
        self.figures: Figures = {"value": float("inf")}

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = time.time()
        yield
        self._started += time.time() - before

    def is_due(self, steps: int) -> bool:
        return steps >= self._due

    def is_won(self, steps: int, act: Act) -> bool:
        goal = self._goal
        self._due = (steps // goal.judge_every + 1) * goal.judge_every
        with self.paused():
            score = mean_return(act, goal.env)
        if score >= goal.score:
            self.figures = {"value": self.seconds, "steps": steps}
        return score >= goal.score

    @property
    def seconds(self) -> float:
        return time.time() - self._started
