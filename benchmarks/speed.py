"""Covey and its peers on the same work, in turns.

    python benchmarks/speed.py [WORKLOAD ...] [--repeats 3] [--only SYSTEM ...]

Each run has a process of its own. Ratios are against the best peer's median, and above 1 is better.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

from systems.measuring import GOALS

Figures = dict[str, float]
Entry = tuple[str, dict[str, Any]]
"""A function in `systems`, and its keywords."""

SB3 = {"Stable-Baselines3": ("baselines.speed", {"package": "stable_baselines3"})}
CARTPOLE: dict[str, Entry] = {
    **SB3,
    "SBX": ("baselines.speed", {"package": "sbx"}),
    "RLlib": ("rllib.speed", {}),
    "rejax": ("pure_jax.speed", {}),
    "covey": ("ours.speed", {}),
    "covey, Python envs": ("ours.speed", {"native_envs": False}),
    "covey --no-compile": ("ours.speed", {"compile": False}),
}
ACT: dict[str, Entry] = {"A bare loop": ("acting.bare", {}), "covey": ("acting.ours", {})}
SCORE: dict[str, Entry] = {
    "Stable-Baselines3": ("baselines.score", {"package": "stable_baselines3"}),
    "SBX": ("baselines.score", {"package": "sbx"}),
    "covey": ("ours.score", {}),
    "covey --inline": ("ours.score", {"inline": True}),
}
WORKLOADS: dict[str, dict[str, Entry]] = {
    "ppo": CARTPOLE,
    "dqn": CARTPOLE,
    "recurrent": {
        "sb3-contrib": ("baselines.speed", {"package": "sb3_contrib"}),
        "covey": ("ours.speed", {}),
    },
    "sac": {
        **SB3,
        "SBX": CARTPOLE["SBX"],
        "rejax": CARTPOLE["rejax"],
        "RLtools": ("compiled_cpp.speed", {}),
        "covey": ("ours.speed", {}),
        "covey --learners 2": ("ours.speed", {"learners": 2}),
    },
    "act-python": ACT,
    "act-native": ACT,
    "agents": {"A bare loop": ("acting.bare_agents", {}), "covey": ("acting.training_agents", {})},
    "pong": {**SB3, "covey": ("ours.speed", {}), "covey --compile": ("ours.speed", {"compile": True})},
    "replay": {
        "cpprb": ("replays.cpprb", {}),
        "covey": ("replays.ours", {}),
        "covey, ten times the capacity": ("replays.ours", {"capacity": 10**7}),
    },
    "whole-dqn": {
        **{name: CARTPOLE[name] for name in ("Stable-Baselines3", "SBX", "rejax")},
        "covey": ("ours.whole", {}),
    },
    **dict.fromkeys(GOALS, SCORE),
}
COLUMNS = {
    "missed": ("Runs that missed", lambda values: str(len(values))),
    "updates_per_step": (
        "Updates per 1,000 steps",
        lambda values: f"{1_000 * statistics.median(values):.2f}",
    ),
    "busy": ("Learner busy", lambda values: f"{statistics.median(values):.0%}"),
    "return": ("Final returns", lambda values: ", ".join(f"{value:.0f}" for value in values)),
    "steps": ("Steps", lambda values: ", ".join(f"{value / 1_000:.0f}k" for value in values)),
}


def measure(workload: str, system: str, seed: int) -> Figures:
    command = [sys.executable, __file__, workload, "--here", system, "--seed", str(seed)]
    environment = os.environ | {"STARTED_AT": str(started := time.time())}
    done = subprocess.run(command, capture_output=True, text=True, timeout=1_800, env=environment)
    if done.returncode:
        sys.exit(f"{system} failed on {workload}:\n{done.stderr}")
    figures = json.loads(done.stdout.splitlines()[-1])
    if workload.startswith("whole"):
        figures["value"] = time.time() - started
    print(f"{workload}, seed {seed}, {system}: {figures}", file=sys.stderr, flush=True)
    return figures


def print_table(workload: str, runs: dict[str, list[Figures]]) -> float | None:
    """Returns covey's median over the best peer's."""
    is_time = workload.startswith(("whole", "score"))
    unit, form = (
        ("Seconds", ".1f") if is_time else ("Samples/s" if workload == "replay" else "Steps/s", ",.0f")
    )
    values = {system: [run["value"] for run in own] for system, own in runs.items()}
    medians = {system: statistics.median(own) for system, own in values.items()}
    peers = [median for system, median in medians.items() if not system.startswith("covey")]
    best = (min if is_time else max)(peers or medians.values())
    keys = [key for key in COLUMNS if any(key in run for own in runs.values() for run in own)]
    rows = [["System", unit, "Range", "Ratio", *(COLUMNS[key][0] for key in keys)], ["---"] * (4 + len(keys))]
    for system, own in runs.items():
        median, spread = medians[system], f"{min(values[system]):{form}} to {max(values[system]):{form}}"
        rows.append(
            [system, f"{median:{form}}", spread, f"{best / median if is_time else median / best:.2f}"]
        )
        for key in keys:
            found = [run[key] for run in own if key in run]
            rows[-1].append(COLUMNS[key][1](found) if found else "")
    print(f"\n{workload}\n", *(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
    return medians["covey"] / best if "covey" in medians else None


def unequal_work(runs: dict[str, list[Figures]]) -> list[str]:
    """Covey may never do less than the fastest peers. Its PPO does more, as autoresets are no steps."""
    work = {
        system: statistics.median(run["updates_per_step"] for run in own)
        for system, own in runs.items()
        if "updates_per_step" in own[0]
    }
    standard = next(iter(work.values()), 0)
    return [system for system, done in work.items() if not 0.99 * standard <= done <= 1.1 * standard]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="SYSTEM", help="leave the other systems out")
    parser.add_argument("--here", metavar="SYSTEM", help="make one run in this process, and print it as JSON")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"no such workload: {', '.join(unknown)}")
    if args.here:
        os.environ.setdefault("STARTED_AT", str(time.time()))
        name, keywords = WORKLOADS[args.workloads[0]][args.here]
        module, _, function = name.partition(".")
        run = getattr(importlib.import_module(f"systems.{module}"), function)
        print(json.dumps(run(args.workloads[0].removeprefix("whole-"), args.seed, **keywords)))
        return
    unequal, shares = [], []
    for workload in args.workloads:
        runs: dict[str, list[Figures]] = {
            system: [] for system in WORKLOADS[workload] if system in (args.only or [system])
        }
        for seed in range(args.seed, args.seed + args.repeats):
            for system, own in runs.items():
                own.append(measure(workload, system, seed))
        if (share := print_table(workload, runs)) and workload in GOALS:
            shares.append(share)
        unequal += [f"{system} on {workload}" for system in unequal_work(runs)]
    if shares:
        print(f"\nCovey takes {statistics.geometric_mean(shares):.2f} of the faster peer's time to a score.")
    if unequal:
        sys.exit(
            f"These made another number of updates per step, so they do not compare: {'; '.join(unequal)}."
        )


if __name__ == "__main__":
    main()
