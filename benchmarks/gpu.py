"""The speed workloads on Ray, with the learner on the CPU and on a GPU.

    python benchmarks/gpu.py [WORKLOAD ...]

Each figure is one run's steps per second over some seconds, after its first updates.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import covey

SECONDS = 5
WAYS = {
    "CPU": {"device": "cpu", "compile": False},
    "GPU": {"device": "cuda", "compile": False},
    "GPU, compiled": {"device": "cuda", "compile": True},
}


def speed(workload: str, **settings: Any) -> float:
    settings |= {"config": Path(__file__).with_name("workloads") / f"{workload}.toml", "steps": 10**8}
    marks: list[tuple[float, int]] = []
    with tempfile.TemporaryDirectory() as folder, covey.start(dir=folder, progress=False, **settings) as run:
        for report in run:
            if run._context.status.updates >= 48:
                marks.append((time.perf_counter(), report.steps))
            if len(marks) > 3 and marks[-1][0] - marks[0][0] > SECONDS:
                break
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


if __name__ == "__main__":
    print(f"| Workload | {' | '.join(WAYS)} |\n|{' --- |' * (1 + len(WAYS))}")
    for workload in sys.argv[1:] or ("ppo", "dqn", "sac", "pong"):
        speeds = (f"{speed(workload, **settings):,.0f}" for settings in WAYS.values())
        print(f"| `{workload}` | {' | '.join(speeds)} |", flush=True)
