"""Scores against their targets, and a figure of the learning curves.

    python benchmarks/results.py [WORD ...] [--inline --jobs 2] [--no-preset] [--suite NAME]

Each run is a plain `covey train ALGORITHM ENV --seed N`, and its score is what `covey eval` gives it over
100 episodes. Stop it at any time: the same command goes on where it was. Words such as `ppo` or `hopper`
narrow the table down.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from covey.cluster.planning.presets import presets_of

SEEDS = (101, 102, 103)
"""Nothing was tuned on these. Keep it so."""
EPISODES = 100
DEADLINE = 6 * 3_600
TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"
RANDOM = {
    "CartPole-v1": 23.7,
    "Acrobot-v1": -497,
    "MountainCar-v0": -200,
    "LunarLander-v3": -192,
    TAXI: -191,
    "FrozenLake-v1": 0.01,
    "FrozenLake8x8-v1": 0,
    "MiniGrid-DoorKey-5x5-v0": 0.04,
    "MinAtar/Breakout-v1": 0.4,
    "Pendulum-v1": -1_208,
    "LunarLanderContinuous-v3": -213,
    "InvertedDoublePendulum-v5": 49,
    "Reacher-v5": -43,
    "Hopper-v5": 17,
    "HalfCheetah-v5": -280,
}
"""The mean return of uniform legal actions, over 100 episodes."""


def normalized(env: str, score: float, target: float) -> float:
    """0 for random play, and 1 for the target."""
    return (score - RANDOM[env]) / (target - RANDOM[env])


@dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    target: float | None
    budget: int
    flags: tuple[str, ...] = ()
    label: str = ""
    """In place of the env's name."""

    @property
    def name(self) -> str:
        return re.sub(r"[^\w-]+", "-", f"{self.algorithm}-{self.label or self.env}").lower()


TASKS = [
    Task("dqn", "CartPole-v1", 490, 100_000),
    Task("dqn", "Acrobot-v1", -85, 150_000),
    Task("dqn", "MountainCar-v0", -110, 200_000),
    Task("dqn", "LunarLander-v3", 200, 300_000),
    Task("dqn", TAXI, 7, 300_000),
    Task("dqn", "MinAtar/Breakout-v1", 10, 1_000_000),
    Task("ppo", "CartPole-v1", 500, 100_000),
    Task("ppo", "Acrobot-v1", -80, 500_000),
    Task("ppo", "LunarLander-v3", 240, 1_000_000),
    Task("ppo", "Pendulum-v1", -175, 200_000),
    Task("ppo", TAXI, 7, 500_000),
    Task("ppo", "Hopper-v5", 2_400, 1_000_000),
    Task("ppo", "HalfCheetah-v5", 3_000, 1_000_000),
    Task("ppo", "MinAtar/Breakout-v1", 20, 5_000_000),
]

EXAMPLE = Path(__file__).parent.parent / "examples/memory.py"
POSITIONS, ANGLE = (("--wrapper", f"{EXAMPLE}:Only{kept}") for kept in ((0, 2), (0, 1)))
NEED_MEMORY = [
    Task("ppo", "CartPole-v1", 490, 100_000, POSITIONS, "CartPole without velocities"),
    Task("dqn", "CartPole-v1", 450, 200_000, POSITIONS, "CartPole without velocities"),
    Task("ppo", "Pendulum-v1", -220, 150_000, ANGLE, "Pendulum without its velocity"),
    Task("ppo", "popgym-RepeatPreviousEasy-v0", 0.9, 1_000_000, (), "POPGym's RepeatPreviousEasy"),
    Task("ppo", f"{EXAMPLE}:Cue", 0.99, 50_000, (), "A cue across 20 steps"),
    Task("dqn", f"{EXAMPLE}:Cue", 0.99, 50_000, (), "A cue across 20 steps"),
]
CONTROL = [
    Task("sac", "Pendulum-v1", -160, 20_000),
    Task("sac", "HalfCheetah-v5", 6_000, 50_000),
    Task("sac", "Hopper-v5", 2_800, 100_000),
    Task("sac", "Walker2d-v5", 3_800, 100_000),
    Task("sac", "Humanoid-v5", 1_500, 100_000),
]


def variants(tasks: list[Task], flags: dict[str, str]) -> list[Task]:
    """Each task at its budget, once for each of `flags`, whose key is added to the label."""
    return [
        replace(
            task,
            flags=(*task.flags, "--steps", str(task.budget), *words.split()),
            label=", ".join(filter(None, [task.label or task.env, name])),
        )
        for task in tasks
        for name, words in flags.items()
    ]


def without_preset(task: Task) -> Task:
    """With the preset's budget, and nothing else of it."""
    (preset,) = (preset for preset in presets_of(task.algorithm).values() if task.env in preset.envs)
    return replace(task, flags=("--no-preset", "--steps", str(preset.settings["steps"])))


SUITES = {
    "presets": TASKS,
    "memory": variants(NEED_MEMORY, {"GRU": "--memory gru", "no memory": ""}),
    "sac": variants(CONTROL, {"": ""}),
}


@dataclass(frozen=True)
class Outcome:
    score: float
    steps: int
    seconds: float
    curve: list[tuple[int, float]]
    """The mean return of the training episodes, by step."""


def covey(*words: Any) -> str:
    command = [sys.executable, "-m", "covey", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def measure(task: Task, seed: int, root: Path, flags: list[str]) -> Outcome:
    folder = root / f"{task.name}-{seed}"
    record_file = folder.with_name(f"{folder.name}.json")
    record = json.loads(record_file.read_text()) if record_file.exists() else {"seconds": 0.0}
    if "score" not in record:
        started = time.monotonic()
        try:
            covey(
                "train",
                task.algorithm,
                task.env,
                "--seed",
                seed,
                "--dir",
                folder,
                "--resume",
                *task.flags,
                *flags,
            )
        finally:  # The attempts of a run that was stopped add up.
            record["seconds"] += time.monotonic() - started
            save(record, record_file)
        record["score"] = json.loads(covey("eval", folder, "--episodes", EPISODES, "--json"))["mean_return"]
        save(record, record_file)
        print(f"{folder.name}: {record['score']:.1f} in {record['seconds']:.0f} s", file=sys.stderr)
    reports = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    tag = "charts/episodic_return"
    curve = [(report["step"], report[tag]) for report in reports if tag in report]
    return Outcome(record["score"], max(report["step"] for report in reports), record["seconds"], curve)


def save(record: dict[str, float], file: Path) -> None:
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(record))
    partial.replace(file)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.{1 if abs(value) > 1 else 2}f}"


def count(steps: float) -> str:
    return f"{steps / 1e6:.3g}M" if steps >= 999_500 else f"{steps / 1e3:.3g}k"


def verdict(task: Task, scores: list[float], steps: int) -> dict[str, str]:
    if task.target is None:
        return {}
    is_met = (
        statistics.median(scores) >= task.target and steps <= 1.02 * task.budget
    )  # A run ends with a whole round.
    return {"Target": f"{task.target:,} in {count(task.budget)}", "Met": "yes" if is_met else "**no**"}


def way_to_target(task: Task, scores: list[float], steps: int) -> dict[str, str]:
    if task.target is None:
        return {}
    share = normalized(task.env, min(scores), task.target)
    return {
        "Target": f"{task.target:,}",
        "Worst seed": f"{share:.0%}" if share >= 0.9 else f"**{share:.0%}**",
    }


def table(
    outcomes: dict[Task, list[Outcome]], judge: Callable[[Task, list[float], int], dict[str, str]]
) -> str:
    rows = []
    for task, own in outcomes.items():
        scores, steps = [run.score for run in own], max(run.steps for run in own)
        rows.append(
            {
                "Algorithm": task.algorithm.upper(),
                "Environment": task.label or task.env,
                "Steps": count(steps),
                "Scores": "; ".join(map(number, scores)),
                **({"Median": number(statistics.median(scores))} if len(own) > 1 else {}),
                **judge(task, scores, steps),
                "Seconds": f"{statistics.median(run.seconds for run in own):.0f}",
            }
        )
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(outcomes: dict[Task, list[Outcome]], file: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(4, len(outcomes))
    rows = math.ceil(len(outcomes) / columns)
    figure = Figure((3.2 * columns, 2.3 * rows), layout="constrained")
    for place, (task, own) in enumerate(outcomes.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for run in own:
            stretches = np.array_split(np.array(run.curve), min(40, len(run.curve)))
            (line,) = axes.plot(*np.transpose([stretch.mean(0) for stretch in stretches]), linewidth=1.2)
            axes.plot(run.steps, run.score, "o", color=line.get_color(), markersize=4)
        if task.target is not None:
            axes.axhline(task.target, color="grey", linestyle="--", linewidth=1)
        axes.set_title(textwrap.fill(f"{task.algorithm.upper()}, {task.label or task.env}", 36), fontsize=10)
        axes.xaxis.set_major_formatter(lambda steps, _: count(steps) if steps else "0")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--dir", type=Path, default=Path("runs/results"), help="for the runs and the figure")
    parser.add_argument("--inline", action="store_true", help="without Ray; the scores are the same")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--no-preset", action="store_true", help="the defaults, at the presets' budgets")
    parser.add_argument("--suite", choices=SUITES, default="presets")
    args = parser.parse_args()
    tasks = [task for task in SUITES[args.suite] if all(word.lower() in task.name for word in args.words)]
    if not tasks:
        parser.error(f"no task has all of these in its name: {', '.join(args.words)}")
    if args.no_preset and args.suite != "presets":
        parser.error("--no-preset is for the suite 'presets'")
    tasks = list(map(without_preset, tasks)) if args.no_preset else tasks
    root = args.dir / ("defaults" if args.no_preset else args.suite)
    root.mkdir(parents=True, exist_ok=True)
    flags = ["--inline"] * args.inline
    pool = ThreadPoolExecutor(args.jobs)
    try:
        runs = {  # The longest first, so that none is left to run alone at the end.
            task: [pool.submit(measure, task, seed, root, flags) for seed in args.seeds]
            for task in sorted(tasks, key=lambda task: -task.budget)
        }
        outcomes = {task: [run.result() for run in runs[task]] for task in tasks}
    finally:
        pool.shutdown(cancel_futures=True)
    print(table(outcomes, way_to_target if args.no_preset else verdict))
    draw(outcomes, root / "curves.png")
    print(f"\nThe curves are in {root / 'curves.png'}.")


if __name__ == "__main__":
    main()
