import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import covey
from covey.actors.collect.envs import collect
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import probe
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.envs.source import EnvSource
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.common.seeding import Globals

ROOT = Path(__file__).parent.parent
WAREHOUSE = f"{ROOT}/examples/warehouse.py:Warehouse"
QUIET = {"progress": False, "tensorboard": False}

# Small runs with every stateful feature on.
FULL_DQN = {
    "algorithm": "dqn",
    "env": "CartPole-v1",
    "preset": "off",
    "actors": 2,
    "shards": 2,
    "envs_per_actor": 4,
    "rollout_steps": 16,
    "prioritized": True,
    "n_step": 3,
    "normalize_observations": True,
    "normalize_rewards": True,
    "replay_capacity": 1_500,
    "warmup_steps": 200,
    "batch_size": 32,
    "samples_per_insert": 1.7,
    "target_every": 15,
    "seed": 1,
}
FULL_PPO = {
    "algorithm": "ppo",
    "env": "CartPole-v1",
    "preset": "off",
    "actors": 2,
    "envs_per_actor": 4,
    "rollout_steps": 16,
    "epochs": 2,
    "minibatch_size": 64,
    "normalize_observations": True,
    "normalize_rewards": True,
    "seed": 1,
}
FULL = {"dqn": FULL_DQN, "ppo": FULL_PPO}


def recipe_of(env, native=False, **args):
    found = probe(EnvSource.find(env, args))
    return EnvRecipe(found.source, found.spaces, native)


def started(env, count=2, seed=0, native=False, first_index=0, **args):
    envs = ResumableBatch(recipe_of(env, native, **args), count, seed, "actor 0", first_index)
    envs.start()
    return envs


def rollouts(env, lengths, count=2, seed=0, **args):
    """Rollouts of the given lengths, with random actions, and the env's spaces."""
    recipe = recipe_of(env, **args)
    with Globals(seed).active():
        envs = ResumableBatch(recipe, count, seed, "actor 0")
        envs.start()
        player = Player(covey.DQN(hidden=[4]).policy(recipe.spaces), NormalNoise(seed))
        return [collect(envs, player, np.ones((length, count))) for length in lengths], recipe.spaces


def stopped_at(at_steps, **settings):
    """Train until the first round that reaches `at_steps`, and stop there."""
    with covey.start(**settings) as run:
        for report in run:
            if report.steps >= at_steps:
                break
    return run.result


def reports_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def log_of(result):
    return Path(result.dir, "experiment.log").read_text()


def series(folder, tag):
    return [(row["step"], row[tag]) for row in reports_of(folder) if tag in row]


def flags(settings):
    words = [settings["algorithm"], settings["env"]]
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        elif name not in ("algorithm", "env"):
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def own_environment():
    """For a child process: without the settings of the Ray that these tests may share."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return kept | {"RAY_worker_niceness": "0"}


def launch(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": own_environment(), **options}
    return subprocess.Popen([sys.executable, *map(str, words)], text=True, **options)


def finish(process, timeout=300):
    try:
        return process.communicate(timeout=timeout)[0]
    finally:
        process.kill()


def hash_of_a(seed):
    """`hash("a")` in a Python that was started with this PYTHONHASHSEED."""
    return int(finish(launch("-S", "-c", "print(hash('a'))", env=os.environ | {"PYTHONHASHSEED": str(seed)})))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def status_once(folder, condition):
    def look():
        status = covey.status(folder) if Path(folder, "config.toml").exists() else None
        return status if status and condition(status) else None

    return wait_until(look)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
