"""Covey as users run it: on Ray unless it says inline, with metrics, evaluation and checkpoints on."""

import importlib
import os
import statistics
import tempfile
from typing import Any

import covey
from systems.measuring import (
    GOALS,
    JUDGED_EPISODES,
    WORKLOADS,
    Act,
    Figures,
    Pace,
    Race,
    mean_return,
    settings_of,
)

BUDGETS = {"ppo": 15_000_000, "dqn": 4_000_000, "recurrent": 3_000_000, "sac": 30_000}
"""Some minutes' worth, from which covey decides to compile. A run stops just after its first evaluation."""


def _greedy(policy: "covey.TrainedPolicy") -> Act:
    return policy.player(JUDGED_EPISODES).act


def speed(workload: str, seed: int, **settings: Any) -> Figures:
    """The return is that of the policy after the peers' steps."""
    pace, busy, judged = Pace(), [], None
    short = settings_of(workload)["steps"]
    is_long = workload in BUDGETS and settings.get("compile") is not False
    budget = BUDGETS[workload] if is_long else short

    def watch(report: covey.Report) -> None:
        pace.mark(report.steps, int(report.metrics.get("charts/updates", 0)))
        busy.extend(value for tag, value in report.metrics.items() if tag == "utilization/learner")

    settings |= {"config": WORKLOADS / f"{workload}.toml", "steps": budget, "observers": [watch]}
    if is_long:
        importlib.import_module("covey.learners.trained")  # Or judging would import torch on the clock.
    with tempfile.TemporaryDirectory() as folder, covey.start(seed=seed, dir=folder, **settings) as run:
        for report in run:
            if is_long and judged is None and report.steps >= short:
                judged = run.policy
            if is_long and report.steps >= 0.11 * budget:
                break
    is_cartpole = settings_of(workload)["env"] == "CartPole-v1"
    scored = {"return": mean_return(_greedy(judged or run.result.policy))} if is_cartpole else {}
    return pace.figures() | scored | {"busy": statistics.mean(busy[len(busy) // 10 :])}


def whole(workload: str, seed: int) -> Figures:
    """The workload's own budget, which is too short to compile, so no cache helps."""
    with tempfile.TemporaryDirectory() as folder:
        result = covey.train(config=WORKLOADS / f"{workload}.toml", seed=seed, dir=folder)
    return {"updates_per_step": result.updates / result.steps}


def score(workload: str, seed: int, inline: bool = False) -> Figures:
    """With the defaults, but for the budget."""
    goal, algorithm = GOALS[workload], workload.split("-")[1]
    race, settings = Race(goal), {"steps": goal.budget, "preset": "off", "seed": seed, "inline": inline}
    if not inline:
        with race.paused():
            importlib.import_module("covey.learners.trained")  # The driver needs torch only to judge.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"  # SBX has no cache either.
        with covey.start(algorithm, goal.env, dir=f"{folder}/run", **settings) as run:
            for report in run:
                if race.is_due(report.steps) and race.is_won(report.steps, _greedy(run.policy)):
                    break
    return race.figures
