"""Wrote most of tests/fixtures/format-1. It is run with the code of the release, commit c7a92c0:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/write_fixtures.py

It is kept to show how the fixtures were made, and as a start for a later format's. It overwrites nothing.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import safetensors.numpy
from measures import FITS, FIXTURES, LARGE_CNNS, LOCKSTEP_RUNS, QUIET, behaviour, large_cnn, later_weights

import covey

# As a package, the user's code is stored by import path, and leaves no path of this machine in a run.
sys.path.insert(0, str(FIXTURES))
import my_project

SMALL = {"steps": 400, "envs_per_actor": 2, "rollout_steps": 8, "eval_every": 0, "checkpoint_every": 0}
SMALL |= {"seed": 1, "preset": "off", "learning_rate": 0.01, **QUIET}
PPO = {"algorithm": "ppo", "epochs": 2, "minibatch_size": 8, "inline": True}
DQN = {"algorithm": "dqn", "hidden": [4], "batch_size": 8, "replay_capacity": 64, "warmup_steps": 16}
DQN |= {"samples_per_insert": 2, "target_every": 5, "activation": "tanh"}
INT32_BOARD = {"dtype": "int32", "shape": [2, 5, 6], "high": 1_000}
RUNS = {
    "own-algorithm": {"algorithm": "my_project:Bandit", "env": "CartPole-v1", "hidden": [4], "inline": True}
    | {"processes": 3, "memory_size": 4, "wrapper": "tanh", "track": 0.9},
    "own-env": PPO | {"env": "my_project:Walk", "env_args": {"length": 13}, "hidden": [4]},
    "same-step": DQN | {"env": "my_project:same_step", "inline": True},
    "box-actions": PPO | {"env": "my_project:Market", "hidden": [4], "initial_std": 9, "learning_rate": 0.03},
    "batch-norm": PPO
    | {"env": "my_project:Board", "env_args": INT32_BOARD, "network": "my_project:batch_norm_network"},
    "compiled": PPO | {"env": "my_project:Walk", "hidden": [4], "compile": True},
    "async": DQN | {"env": "my_project:Walk", "schedule": "async", "prioritized": True, "steps": 600},
}
ENVS = {
    "own-env": my_project.Walk,
    "same-step": my_project.Walk,
    "compiled": my_project.Walk,
    "async": my_project.Walk,
    "box-actions": my_project.Market,
    "batch-norm": lambda: my_project.Board(**INT32_BOARD),
    "cnn.safetensors": my_project.Board,
}


def stop_early(folder, settings):
    with covey.start(dir=folder, **SMALL | settings) as run:
        for report in run:
            if report.steps >= 96 and any(tag.startswith("losses/") for tag in report.metrics):
                break
    assert run.result.state == "stopped" and run.result.updates


def observations_of(env, count):
    env.action_space.seed(0)
    seen = [env.reset(seed=0)[0]]
    while len(seen) < count:
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append(env.reset()[0] if terminated or truncated else observation)
    return env.observation_space.to_jsonable(seen)


def write_files():
    for name in ("dqn", "ppo"):  # These two are older than this script.
        shutil.copytree(FIXTURES / name, name)
    for name, settings in RUNS.items():
        stop_early(f"out/{name}", settings)
    stop_early(
        "cnn", PPO | {"env": "my_project:Board", "hidden": [4], "shared_tower": True, "learning_rate": 1e-3}
    )
    covey.export("cnn", "out/cnn.safetensors")
    covey.export("ppo", "out/exported.safetensors", algorithm=covey.PPO)
    with contextlib.chdir("out"):
        covey.record("../ppo", "recording.parquet", episodes=6)
        for algorithm, settings in FITS.items():
            covey.fit(algorithm, "recording.parquet", dir=f"fit-{algorithm}", **settings, **QUIET)
    for status in Path("out").glob("*/status.json"):
        status.write_text(re.sub(r'"node": "[^"/]*', '"node": "host', status.read_text()))
    for lock in Path("out").glob("*/lock"):  # Like the status, it names the host.
        lock.unlink()


def write_computed():
    sources = {path.name: path for path in Path("out").iterdir() if path.suffix != ".parquet"}
    sources |= {name: Path(name) for name in ("dqn", "ppo")}
    folder = Path("out/computed")
    folder.mkdir()
    policies = {}
    for name, path in sorted(sources.items()):
        env = ENVS[name]() if name in ENVS else gym.make("CartPole-v1")
        seen, policy = observations_of(env, 5 if name == "cnn.safetensors" else 10), covey.load_policy(path)
        policies[name] = {"weights_sha256": policy.weights_sha256, "steps": policy.steps}
        policies[name] |= {"observations": seen, **behaviour(path, seen)}
    for name in (*LOCKSTEP_RUNS, "compiled"):
        copy = shutil.copytree(sources[name], f"copies/{name}")
        (folder / f"{name}.safetensors").write_bytes(safetensors.numpy.save(later_weights(copy)))
        assert covey.status(copy)["exact"], covey.status(copy)
    write_json(folder / "policies.json", policies)
    write_json(folder / "large-cnns.json", {name: large_cnn(name) for name in LARGE_CNNS})


def write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if (FIXTURES / "computed").exists():
        sys.exit("The fixtures exist, and are never written again.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_files()
        write_computed()
        for path in Path("out").iterdir():
            shutil.move(path, FIXTURES)
