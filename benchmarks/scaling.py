"""How runs scale, on an env that sleeps as a slow simulator would.

    python benchmarks/scaling.py processes|slices|actors|straggler|costs|cartpole

processes  Whole default commands at 10 ms a step, against the same with `--processes 1`. The rest is async.
slices     The actors' processor time for Pong's eight envs on eight processes, against one.
actors     Steps per second with 1 and 32 actors, at 100 ms a step, so that two cores can serve them all.
straggler  Four actors, one of them ten times slower, against the sum of what each makes in a like fleet.
costs      A call, a byte, and the driver's time for a rollout, between the tests' hosts. It needs root.
cartpole   Both algorithms' defaults with two actors, on three seeds.
"""

import argparse
import itertools
import os
import re
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import results

import covey
from covey.cluster.hosting.connect import connect
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers.fleet import Fleet

STEP_SECONDS = 0.01
ON_HEAD = "import scaling; scaling.costs_on('host0:6379')"
SHAPE = {"schedule": "async", "envs_per_actor": 1, "rollout_steps": 32, "eval_every": 0, "progress": False}
ALGORITHMS = {"dqn": {"samples_per_insert": 4, "warmup_steps": 100}, "ppo": {"epochs": 4}}


class Sleepy(gym.Wrapper):
    """With a `marker`, it is ten times slower in the first process that steps it."""

    def __init__(self, seconds: float = STEP_SECONDS, marker: str | None = None) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._seconds, self._marker = seconds, marker

    def step(self, action: Any) -> Any:
        if self._marker:
            with suppress(FileExistsError):
                os.symlink(str(os.getpid()), self._marker)
            self._seconds *= 10 if os.readlink(self._marker) == str(os.getpid()) else 1
            self._marker = None
        time.sleep(self._seconds)
        return self.env.step(action)


def steady(algorithm: str, actors: int, seconds: float = 12, **more: Any) -> dict[str, float]:
    """Rates over `seconds`, after two rounds and two seconds of warm-up."""
    settings = {
        **SHAPE,
        **ALGORITHMS[algorithm],
        "env_args": {"seconds": STEP_SECONDS},
        "steps": 10**8,
        **more,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        covey.start(algorithm, Sleepy, actors=actors, dir=folder, **settings) as run,
    ):
        status, marks = run._context.status, []
        for report in run:
            used = report.steps - status.counters.stale_transitions
            marks.append((time.perf_counter(), used, status.updates, time.process_time()))
            if len(marks) > 4 and marks[-1][0] - marks[1][0] > seconds + 2:
                break
    start = next(mark for mark in marks[1:] if mark[0] >= marks[1][0] + 2)
    spent, steps, updates, driver = np.subtract(marks[-1], start)
    return {"speed": steps / spent, "updates_per_step": updates / steps, "driver_per_step": driver / steps}


def processes() -> None:
    ended = {}
    for count, algorithm in itertools.product(("auto", "1"), ALGORITHMS):
        with tempfile.TemporaryDirectory() as folder:
            started, flags = time.monotonic(), ("--seed", 1, "--dir", folder, "--processes", count)
            results.covey("train", algorithm, f"{__file__}:Sleepy", *flags)
            seconds, status = time.monotonic() - started, covey.status(folder)
            used = re.findall(r"(\d+) processes", Path(folder, "experiment.log").read_text()) or [1]
        ended[algorithm, count] = seconds, status["weights_sha256"]
        asleep = status["steps"] * STEP_SECONDS
        print(f"{algorithm}, {used[-1]} processes: {seconds:.0f} s for {asleep:.0f} s of sleep", flush=True)
    for algorithm in ALGORITHMS:
        (auto, own), (one, other) = ended[algorithm, "auto"], ended[algorithm, "1"]
        print(f"{algorithm}: {one / auto:.1f} times as fast, {'same' if own == other else 'OTHER'} weights")


def slices() -> None:
    seconds, hashes = {1: [], 8: []}, set()
    for count in [*seconds] * 3:
        settings = {
            "config": Path(__file__).with_name("workloads") / "pong.toml",
            "epochs": 1,
            "eval_every": 0,
        }
        with (
            tempfile.TemporaryDirectory() as folder,
            covey.start(**settings, processes=count, dir=folder, progress=False) as run,
        ):
            own = [psutil.Process(one.identity["pid"]) for one in run._driver._fleet.actors]
            marks = [(report.steps, sum(sum(one.cpu_times()[:2]) for one in own)) for report in run]
        steps, spent = np.subtract(marks[-1], marks[1])
        seconds[count].append(spent / steps)
        hashes.add(run.result.weights_sha256)
        print(f"{len(own)} processes: {1e3 * spent / steps:.2f} ms a step", flush=True)
    ratio = np.median(seconds[8]) / np.median(seconds[1])
    print(f"{ratio:.2f} times the processor time, {'same' if len(hashes) == 1 else 'OTHER'} weights")


def actors() -> None:
    for algorithm in ALGORITHMS:
        slow = {"env_args": {"seconds": 0.1}, "rollout_steps": 16}
        slow |= {"warmup_steps": 16} if algorithm == "dqn" else {}
        speeds = {count: steady(algorithm, count, **slow)["speed"] for count in (1, 32)}
        for count, speed in speeds.items():
            share = speed / count / speeds[1]
            print(
                f"{algorithm}, {count} actors: {speed:,.0f} steps/s, {share:.0%} of linear",
                flush=True,
            )


def straggler() -> None:
    for algorithm in ALGORITHMS:
        combined = steady(algorithm, 4)["speed"] * 3.1 / 4
        with tempfile.TemporaryDirectory() as folder:
            uneven = steady(
                algorithm, 4, env_args={"seconds": STEP_SECONDS, "marker": str(Path(folder, "slow"))}
            )
        speed = uneven["speed"]
        line = f"{algorithm}: {speed:,.0f} steps/s learned from, {speed / combined:.0%} of {combined:,.0f}"
        if algorithm == "dqn":
            line += f"; {uneven['updates_per_step'] * covey.DQN().batch_size:.2f} samples per insert, of 4"
        print(line, flush=True)


def costs() -> None:
    sys.path.append(str(Path(__file__).parent.parent))
    from tests.cluster.hosting.namespace_hosts import Network, ray_variables, why_no_hosts

    if reason := why_no_hosts():
        sys.exit(f"This benchmark {reason}.")
    with tempfile.TemporaryDirectory() as scratch, closing(Network(scratch, 3, **ray_variables())) as network:
        head = network.hosts[0]
        for host in network.hosts:
            host.start_ray(head, cpus=0 if host is head else 20)
        driver = head.start(
            "env", f"--chdir={Path(__file__).resolve().parent}", sys.executable, "-c", ON_HEAD
        )
        driver.wait(900)
        print(driver.log.read_text())
        sys.exit(driver.returncode)


def costs_on(address: str) -> None:
    run = RunConfig(eval_every=0, address=address)
    runtime = connect(run)
    fleet = Fleet(runtime, run)
    try:
        fleet.reset()
        for size, calls in ((0, 1_000), (2**20, 200), (2**24, 20)):
            payload, started = np.ones(size, np.uint8), time.perf_counter()
            for _ in range(calls):
                fleet.result(fleet.submit(fleet.actors[0], "ping", payload))
            print(f"A call with {size:,} bytes: {(time.perf_counter() - started) / calls * 1e3:.2f} ms")
    finally:
        fleet.dismiss(politely=False)
        runtime.close()
    for count, shards in ((8, 1), (8, 4), (32, 4)):
        # Each fleet makes the same number of rollouts, which leaves the two cores room.
        slow = {"env_args": {"seconds": count / 1_600}, "compile": False}
        cost = steady("dqn", count, 8, shards=shards, address=address, **slow)["driver_per_step"]
        each = 1e3 * cost * SHAPE["rollout_steps"]
        print(f"{count} actors and {shards} shards: {each:.1f} ms of the driver's time for a rollout")


def cartpole() -> None:
    for algorithm in ALGORITHMS:
        scores = []
        for seed in (1, 2, 3):
            with tempfile.TemporaryDirectory() as folder:
                result = covey.train(
                    algorithm,
                    "CartPole-v1",
                    schedule="async",
                    preset="off",
                    actors=2,
                    seed=seed,
                    dir=folder,
                    progress=False,
                )
                scores.append(covey.evaluate(result.policy, episodes=100).mean_return)
        print(f"{algorithm}: greedy returns {', '.join(f'{score:.0f}' for score in scores)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["processes", "slices", "actors", "straggler", "costs", "cartpole"])
    globals()[parser.parse_args().what]()
