"""Candidates for the defaults, each over one suite of tasks.

    python benchmarks/defaults.py [dqn ppo sac] [--jobs 2] [--seeds 1 2] [--try "dqn loss=squared n_step=3"]

A score is the last policy's greedy mean return, on a scale from 0 for random play to 1 for the task's goal.
Candidates are ranked by the interquartile mean over all tasks and seeds (Agarwal et al., 2021). Stop it at
any time: the same command goes on where it was.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from results import TAXI, normalized

import covey

EPISODES = 30
FLAT_VIEW = ("minigrid.wrappers:ImgObsWrapper", "FlattenObservation")


@dataclass(frozen=True)
class Task:
    env: str
    goal: float
    steps: dict[str, int]
    """By algorithm. Budgets are short, so that few tasks are solved by every candidate."""
    wrappers: tuple[str, ...] = ()


TASKS = {
    task.env: task
    for task in (
        Task("CartPole-v1", 500, {"dqn": 30_000, "ppo": 30_000}),
        Task("Acrobot-v1", -80, {"dqn": 40_000, "ppo": 40_000}),
        Task("MountainCar-v0", -110, {"dqn": 60_000}),
        Task("LunarLander-v3", 240, {"dqn": 80_000, "ppo": 150_000}),
        Task(TAXI, 7.9, {"dqn": 40_000, "ppo": 80_000}),
        Task("FrozenLake-v1", 0.74, {"dqn": 40_000, "ppo": 80_000}),
        Task("FrozenLake8x8-v1", 0.86, {"dqn": 80_000, "ppo": 150_000}),
        Task("MiniGrid-DoorKey-5x5-v0", 0.96, {"dqn": 40_000, "ppo": 60_000}, FLAT_VIEW),
        Task("MinAtar/Breakout-v1", 10, {"dqn": 30_000, "ppo": 60_000}),
        Task("Pendulum-v1", -160, {"ppo": 80_000, "sac": 5_000}),
        Task("LunarLanderContinuous-v3", 240, {"ppo": 120_000, "sac": 20_000}),
        Task("InvertedDoublePendulum-v5", 9_350, {"ppo": 80_000, "sac": 10_000}),
        Task("Reacher-v5", -4, {"ppo": 80_000, "sac": 8_000}),
        Task("Hopper-v5", 2_400, {"ppo": 150_000, "sac": 20_000}),
        Task("HalfCheetah-v5", 3_000, {"ppo": 200_000, "sac": 20_000}),
    )
}
CANDIDATES = {
    "dqn": ["", "loss=huber", "layer_norm=true", "loss=huber layer_norm=true"],
    "ppo": ["", "layer_norm=false"],
    "sac": ["", "n_step=1", "hidden=192,192,192"],
}


class Trial(NamedTuple):
    algorithm: str
    candidate: str
    """Settings as NAME=VALUE words."""
    env: str
    seed: int


def settings_of(trial: Trial) -> dict[str, Any]:
    settings: dict[str, Any] = dict(word.split("=") for word in trial.candidate.split())
    task = TASKS[trial.env]
    if "sac" not in task.steps:  # Its actions are no Box.
        settings.pop("initial_std", None)
    if trial.algorithm == "sac":  # Its updates are so costly that even the shortest run repays this.
        settings["compile"] = True
    return {"steps": task.steps[trial.algorithm], "wrappers": task.wrappers, "seed": trial.seed, **settings}


def measure(trial: Trial) -> dict[str, Any]:
    started, settings = time.monotonic(), settings_of(trial)
    quiet = {"preset": "off", "eval_every": 0, "tensorboard": False, "progress": False, "learner_threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        inline = settings.get("schedule") != "async"
        result = covey.train(trial.algorithm, trial.env, dir=folder, inline=inline, **quiet, **settings)
        score = covey.evaluate(result.policy, episodes=EPISODES).mean_return
    return {**trial._asdict(), "score": score, "seconds": time.monotonic() - started}


def interquartile_mean(values: Sequence[float]) -> float:
    fourfold = np.sort(np.repeat(values, 4))  # So that a quarter is a whole number.
    return float(fourfold[len(values) : 3 * len(values)].mean())


def table(algorithm: str, records: dict[Trial, dict[str, Any]], trials: Sequence[Trial]) -> Iterator[str]:
    own = [trial for trial in trials if trial.algorithm == algorithm]
    candidates, envs = (dict.fromkeys(getattr(trial, key) for trial in own) for key in ("candidate", "env"))

    def scores(candidate: str, env: str | None = None) -> list[float]:
        chosen = (trial for trial in own if trial.candidate == candidate and env in (None, trial.env))
        return [normalized(trial.env, records[trial]["score"], TASKS[trial.env].goal) for trial in chosen]

    rows = [[algorithm.upper(), *(f"`{one}`" if one else "The defaults" for one in candidates)]]
    rows.append(["---"] * len(rows[0]))
    rows += [[env, *(f"{statistics.mean(scores(one, env)):.2f}" for one in candidates)] for env in envs]
    rows.append(["Interquartile mean", *(f"{interquartile_mean(scores(one)):.2f}" for one in candidates)])
    rows.append(["Mean", *(f"{statistics.mean(scores(one)):.2f}" for one in candidates)])
    seconds = ([records[trial]["seconds"] for trial in own if trial.candidate == one] for one in candidates)
    rows.append(["Seconds a run", *(f"{statistics.mean(each):.0f}" for each in seconds)])
    return (f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithms", nargs="*", help=", ".join(CANDIDATES))
    parser.add_argument("--try", dest="tried", action="append", default=[], metavar="'ALGORITHM NAME=VALUE'")
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--file", type=Path, default=Path("runs/defaults.jsonl"), help="for the scores")
    args = parser.parse_args()
    named = args.algorithms or ([] if args.tried else CANDIDATES)
    candidates = [(algorithm, one) for algorithm in named for one in CANDIDATES[algorithm]]
    candidates += [words.partition(" ")[::2] for words in args.tried]
    trials = [
        Trial(algorithm, candidate, env, seed)
        for seed in args.seeds
        for algorithm, candidate in candidates
        for env, task in TASKS.items()
        if algorithm in task.steps
    ]
    args.file.parent.mkdir(parents=True, exist_ok=True)
    with args.file.open("a+") as file, ExitStack() as stack:
        pool = ProcessPoolExecutor(args.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        file.seek(0)
        records = {Trial(*map(record.get, Trial._fields)): record for record in map(json.loads, file)}
        pending = {pool.submit(measure, trial): trial for trial in trials if trial not in records}
        for done in as_completed(pending):
            records[pending[done]] = done.result()
            for stream in (file, sys.stderr):
                print(json.dumps(done.result()), file=stream, flush=True)
    for algorithm in dict.fromkeys(trial.algorithm for trial in trials):
        print(*table(algorithm, records, trials), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
