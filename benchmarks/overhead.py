"""What checkpoints and watching cost, and whether memory stays flat.

    python benchmarks/overhead.py WHAT

checkpoints  The `dqn` workload with a full prioritized replay of a million transitions, which the
             warm-up fills, with and without a checkpoint every 100,000 steps.
watching     Both workloads with evaluation, TensorBoard, the display and the log on, and with all off.
exactness    The share of an inline run of both workloads that goes to digests and fingerprints.
table        The time and size of a checkpoint of an env with a constant table of 100 MB, and without.
commands     Default commands from start to end: one round of PPO, and the default budgets of PPO and DQN.
compiling    Budgets that are just long enough to compile, with a cold cache, and with --no-compile.
driver       The processor time of the driver's process for each small async rollout.
footprint    The most memory that all processes of each workload hold, compiled.
memory       The resident memory of all processes in a run that turns that replay over ten times.
pool         The same in self-play, while policies of 1 MB pass through a pool of ten.
atari        Memory and losses at the start of both Atari presets on Pong, with a replay that soon is full.
frames       The bytes of a stored transition and of a sample on the wire, in random play of SpaceInvaders.

To measure another checkout, put it first on PYTHONPATH.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import covey

WORKLOADS = Path(__file__).parent / "workloads"
MILLION = 1_000_000
FULL_REPLAY = {"config": WORKLOADS / "dqn.toml", "replay_capacity": MILLION, "prioritized": True}
UNWATCHED = {"eval_every": 0, "tensorboard": False, "progress": False, "log_file": "off"}


def in_slices(settings: dict[str, Any], ends: list[int], turns: Connection) -> None:
    """Train up to each of `ends` when told to, and answer with the seconds that it took."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w") as display,
        redirect_stdout(display),
        covey.start(dir=folder, **settings) as run,
    ):
        for end in ends:
            receive(turns)
            started = time.perf_counter()
            next(report for report in run if report.steps >= end)
            assert run.policy.steps >= end  # Asking waits for the learner, so the slice pays for its updates.
            turns.send(time.perf_counter() - started)
        receive(turns)


def receive(pipe: Connection) -> Any:
    if not pipe.poll(600):
        raise TimeoutError("The other side of the comparison has gone silent.")
    return pipe.recv()


def compare(title: str, off: dict[str, Any], on: dict[str, Any], first: int, last: int, size: int) -> None:
    """Two runs that take turns of about a second, since a machine's speed drifts more than the cost.

    A slice begins a quarter of its size before a multiple of it. An evaluation or checkpoint then starts
    early in a slice, and its background work falls into its own run's time.
    """
    ends = list(range(first + size * 3 // 4, last, size))
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for settings in (off, on):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=in_slices, args=(settings, ends, theirs)))
        processes[-1].start()
        ours.send("start up, untimed")
    for pipe in pipes:
        receive(pipe)
    seconds = [0.0, 0.0]
    for turn in range(len(ends) - 1):
        for side in (turn % 2, 1 - turn % 2):
            pipes[side].send("go")
            seconds[side] += receive(pipes[side])
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send("end")
        process.join(600)
    speeds = [(ends[-1] - ends[0]) / spent for spent in seconds]
    cost = 1 - speeds[1] / speeds[0]
    print(f"{title}: off {speeds[0]:,.0f} steps/s, on {speeds[1]:,.0f}: a cost of {cost:.1%}", flush=True)


def checkpoints() -> None:
    last = MILLION + 440_000
    common = FULL_REPLAY | UNWATCHED | {"warmup_steps": MILLION, "steps": last}
    off, on = (common | {"checkpoint_every": every} for every in (0, 100_000))
    compare("Checkpoints", off, on, MILLION + 20_000, last - 10_000, 10_000)


def watching() -> None:
    for name, steps, size in (("ppo", 600_000, 30_000), ("dqn", 200_000, 10_000)):
        workload = {"config": WORKLOADS / f"{name}.toml", "steps": steps}
        compare(f"Watching {name}", workload | UNWATCHED, workload, 0, steps, size)


def exactness() -> None:
    """There is no switch for these checks, so their calls are timed.

    By the thread's processor time: the digests' writer also waits for the interpreter, which costs nothing.
    """
    from covey.actors.envs.restore.audit import Audit
    from covey.actors.envs.restore.snapshots import Snapshots
    from covey.cluster.checkpoints.repeats import RepeatCheck
    from covey.cluster.rundir.digests import DigestFile
    from covey.cluster.workers import actor, learner

    spent: list[float] = []

    def timed(function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - started)
            return result

        return call

    for owner, name in (
        (actor, "digest_of"),
        (learner, "digest_of"),
        (RepeatCheck, "check"),
        (DigestFile, "append"),
        (Audit, "after_round"),
        (Snapshots, "save"),
    ):
        setattr(owner, name, timed(getattr(owner, name)))
    for name, steps in (("ppo", 2_500_000), ("dqn", 500_000)):
        for native in (True, False):
            settings = {"config": WORKLOADS / f"{name}.toml", "steps": steps, "native_envs": native}
            with (
                tempfile.TemporaryDirectory() as folder,
                covey.start(dir=folder, inline=True, compile=True, **settings, **UNWATCHED) as run,
            ):
                marks = [(time.perf_counter(), len(spent)) for report in run if report.steps > 10_000]
            share = sum(spent[marks[0][1] :]) / (marks[-1][0] - marks[0][0])
            print(f"{name}, {'native' if native else 'Python'} envs: {share:.1%}", flush=True)


class WithTable(gym.Wrapper):
    def __init__(self, megabytes: int) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.table = np.random.default_rng(0).random(megabytes * MILLION // 8)


def table() -> None:
    for megabytes in (0, 100):
        settings = {"env_args": {"megabytes": megabytes}, "envs_per_actor": 1, "inline": True} | UNWATCHED
        with (
            tempfile.TemporaryDirectory() as folder,
            covey.start("ppo", f"{__file__}:WithTable", dir=folder, **settings) as run,
        ):
            seconds = []
            for _ in itertools.islice(run, 5):
                started = time.perf_counter()
                run.save()
                seconds.append(time.perf_counter() - started)
            size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        print(f"{megabytes} MB: {max(seconds):.2f} s at most, and {size / MILLION:.1f} MB in the run")


def seconds_to_train(words: str) -> float:
    """With an empty cache of compiled code."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "covey", "train", *words.split(), "--dir", f"{folder}/run"]
        cold, started = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}, time.time()
        subprocess.run(command, env=cold, capture_output=True, check=True, timeout=600)
        return time.time() - started


def commands() -> None:
    for words in ("ppo CartPole-v1 --steps 1", "ppo CartPole-v1 --no-preset", "dqn CartPole-v1 --no-preset"):
        print(f"{words}: {seconds_to_train(words):.1f} s", flush=True)


def compiling() -> None:
    for name, words in {
        "ppo": f"--config {WORKLOADS}/ppo.toml --steps 2600000",
        "dqn": f"--config {WORKLOADS}/dqn.toml --steps 1000000",
        "sac": "sac Pendulum-v1 --steps 27000",
    }.items():
        default, eager = seconds_to_train(words), seconds_to_train(f"{words} --no-compile")
        print(f"{name}: {default:.0f} s; with --no-compile {eager:.0f} s", flush=True)


def resident() -> int:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_info().rss for process in processes if process.status() != "zombie")


def footprint() -> None:
    for name in ("ppo", "dqn", "pong"):
        settings = {"config": WORKLOADS / f"{name}.toml", "compile": True, "progress": False}
        with tempfile.TemporaryDirectory() as folder, covey.start(dir=folder, **settings) as run:
            most = max(resident() for _ in run)
        print(f"{name}: {most / 2**20:,.0f} MiB", flush=True)


def driver() -> None:
    small = {"preset": "off", "schedule": "async", "envs_per_actor": 4, "rollout_steps": 16, "hidden": [8]}
    common = small | {"actors": 4, "steps": MILLION, "compile": False, "progress": False}
    for algorithm, own in (("ppo", {"epochs": 1}), ("dqn", {"samples_per_insert": 1})):
        with (
            tempfile.TemporaryDirectory() as folder,
            covey.start(algorithm, "CartPole-v1", dir=folder, **common, **own) as run,
        ):
            # A round is a rollout for each actor.
            times = [time.process_time() for _ in itertools.islice(run, 1_100)]
        print(f"{algorithm}: {(times[-1] - times[99]) / common['actors']:.2f} ms a rollout", flush=True)


def follow(settings: dict[str, Any], every: int, last: int) -> None:
    with tempfile.TemporaryDirectory() as folder, covey.start(dir=folder, **settings) as run:
        due = every
        for report in run:
            if report.steps >= due:
                due += every
                used = resident()
                losses = [
                    f"{tag.rpartition('/')[2]} {value:.3g}"
                    for tag, value in report.metrics.items()
                    if tag.startswith("losses/") or tag == "charts/skipped_updates"
                ]
                print(f"{report.steps:>12,} steps: {used / 2**20:,.0f} MiB", *losses, sep=", ", flush=True)
            if report.steps >= last:
                break


def memory() -> None:
    # More envs and less learning a step than the workload, so that ten million steps take minutes.
    quick = {"envs_per_actor": 128, "samples_per_insert": 0.25, "steps": 10 * MILLION, "progress": False}
    follow(FULL_REPLAY | quick, MILLION, 10 * MILLION)


def pool() -> None:
    game = {"algorithm": "ppo", "env": "classic/tictactoe-v3", "hidden": [350, 350], "epochs": 1}
    often = {"self_play_every": 1_024, "eval_every": 2_048, "eval_episodes": 4}
    follow(game | often | {"steps": 500_000, "compile": False, "progress": False}, 50_000, 500_000)


def atari() -> None:
    pong = {"env": "ALE/Pong-v5", "progress": False}
    follow(pong | {"algorithm": "ppo"}, 10_000, 60_000)
    follow(pong | {"algorithm": "dqn", "replay_capacity": 60_000}, 27_000, 162_000)
    small = {"actors": 2, "envs_per_actor": 8, "replay_capacity": 4_000, "warmup_steps": 2_000}
    follow(pong | {"algorithm": "dqn"} | small, 8_000, 64_000)


def frames() -> None:
    """The draws are small, so that their samples share as few frames as they do in a replay of millions."""
    from covey.learners.replay.shard import Shard

    small = {"actors": 1, "shards": 1, "envs_per_actor": 8, "replay_capacity": 10_000, "warmup_steps": 20_000}
    for name, preset in (("Defaults", {"preset": "off"}), ("Atari preset", {})):
        settings = small | preset | UNWATCHED | {"inline": True, "compile": False}
        with (
            tempfile.TemporaryDirectory() as folder,
            covey.start("dqn", "ALE/SpaceInvaders-v5", dir=folder, **settings) as run,
        ):
            next(report for report in run if report.steps > 11_000)
            gc.collect()
            (shard,) = (one for one in gc.get_objects() if type(one) is Shard)
            rings = [shard.table.ring, *shard.frames.rings.values()]
            columns = [column for ring in rings for column in ring.columns.values()]
            held = sum(column.nbytes for column in columns)
            held += sum(sys.getsizeof(row) for column in columns if column.dtype == object for row in column)
            stored = held / shard.table.size
            sent = np.mean([len(pickle.dumps(shard.sample(1, 16))) / 16 for _ in range(200)])
            del shard
        print(f"{name}: {stored:,.0f} bytes a stored transition, {sent:,.0f} a sample", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = [
        checkpoints,
        watching,
        exactness,
        table,
        commands,
        compiling,
        driver,
        footprint,
        memory,
        pool,
        atari,
        frames,
    ]
    parser.add_argument("what", choices=[job.__name__ for job in jobs])
    globals()[parser.parse_args().what]()
