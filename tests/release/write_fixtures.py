"""Wrote tests/fixtures/format-2. It is run with the code of the release, commit af51004:

    PYTHONHASHSEED=0 PYTHONPATH=INSTALLED_RELEASE python tests/release/write_fixtures.py

It is kept to show how the fixtures were made, and as a start for a later format's. It overwrites nothing.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import measures
import numpy as np
import safetensors.numpy
from measures import FITS, FORMAT_2, QUIET, SECRETS

import covey

SMALL = {"steps": 160, "envs_per_actor": 2, "rollout_steps": 8, "eval_every": 0, "checkpoint_every": 0}
SMALL |= {"env": "my_lab:Drift", "hidden": [4], "learning_rate": 0.01, "seed": 1, "inline": True, **QUIET}
PPO = {"algorithm": "ppo", "epochs": 2, "minibatch_size": 8}
REPLAY = {"batch_size": 8, "replay_capacity": 64, "warmup_steps": 16, "samples_per_insert": 2}
DQN = REPLAY | {"algorithm": "dqn", "activation": "tanh"}
QUANTILES = DQN | {"prioritized": True, "quantiles": 3, "shards": 2}
SAC = REPLAY | {"algorithm": "sac", "env": "my_lab:Thrust", "activation": "tanh"}
MEMORY = {"memory_size": 3, "feed_previous": True, "sequence_length": 4}
R2D2 = DQN | MEMORY | {"memory": "gru", "sequence_length": 6, "burn_in": 2, "prioritized": True}
ONE_STEP = {"n_step": 1, "target_update": "updates", "target_every": 7}
DATABASE = f"postgresql://ann:{SECRETS['password']}@db.invalid/prices"
RUNS = {
    "dqn": QUANTILES,
    "dqn-one-step": QUANTILES | ONE_STEP,
    "r2d2": R2D2,
    "r2d2-one-step": R2D2 | ONE_STEP,
    "sac": SAC,
    "sac-one-step": SAC | {"n_step": 1, "polyak_rate": 0.05},
    "ppo-memory": PPO | MEMORY | {"memory": "lstm"},
    "self-play": PPO | {"env": "my_lab.nim:Nim", "self_play_every": 16, "self_play_pool": 3},
    "steered": PPO,
    "split": PPO | {"envs_per_actor": 4, "rollout_steps": 4, "processes": 2, "inline": False},
    "awkward-env": PPO | {"env": "my_lab:Awkward"},
    "replayed-env": PPO | {"env": "my_lab:Scripted"},
    "self-saving-env": PPO | {"env": "my_lab:SavesItself"},
    "far-out": PPO | {"env": "my_lab:Alarm", "activation": "elu", "layer_norm": False},
    "redeclared-dqn": DQN | ONE_STEP | {"algorithm": "my_lab:NormedDQN"},
    "redeclared-ppo": PPO | {"algorithm": "my_lab:NormedPPO"},
    "redeclared-central": PPO | {"algorithm": "my_lab:CentralPPO"},
    "unapplied-mask": PPO | {"env": "my_lab:Fenced"},
    "normalizing-env": PPO | {"env": "my_lab:normalized"},
    "undeclared-next-step": PPO | {"env": "my_lab:Undeclared", "env_args": {"same_step": False}},
    "undeclared-same-step": PPO | {"env": "my_lab:Undeclared", "env_args": {"same_step": True}},
    "evaluated": PPO | {"eval_every": 16, "eval_lag": 2, "eval_episodes": 3},
    "secrets": PPO
    | {"env": "my_lab:Remote"}
    | {"env_args": {"api_key": SECRETS["api_key"], "database": DATABASE, "max_tokens": 5}},
}
SWEEP = {"env": "CartPole-v1", "preset": "off", "steps": 32, "eval_every": 32, "eval_episodes": 3}
SWEEP |= {"seeds": [1, 2], "vary": {"learning_rate": [0.01, 0.3]}, "parallel": 1}
FAR_OUT = [[0, 0, 1], [0, 0, 2], [0, 0, -1], [40, 0, 0], [-300, 300, 0], [1e6, -1e6, 1e6]]


def steer(run):
    if run.steps == 32:
        run.change_settings(entropy_weight=0.5, epochs=3)
        run.set_env_attr("wind", 0.1)
    if run.steps == 96:  # On the checkpoint's own report.
        run.change_settings(learning_rate=0.03)
        run.call_envs("move_goal", by=np.array([0.25, 0.5]))


def write_files():
    for name, settings in RUNS.items():
        with covey.start(dir=name, **SMALL | settings) as run:
            for report in run:
                if name == "steered":
                    steer(run)
                if report.steps >= 96:
                    break
        assert run.result.state == "stopped" and run.result.updates and run.result.exact, name
    shared = {name: value for name, value in (SMALL | PPO).items() if name not in ("seed", "learning_rate")}
    assert covey.sweep(dir="sweep", **shared | SWEEP).state == "finished"
    covey.record("evaluated", "recording.parquet", episodes=8)
    covey.record("secrets", "secrets.parquet", episodes=2)
    covey.fit("ppo", "recording.parquet", dir="fit-ppo", **FITS["ppo"], **QUIET)


def forget_this_machine():
    for status in Path().rglob("status.json"):
        status.write_text(re.sub(r'"node": "[^"/]*', '"node": "host', status.read_text()))
    for file in [*Path().rglob("paths.json"), *Path().rglob("*.toml"), Path("computed/sweep.json")]:
        file.write_text(file.read_text().replace(str(Path.cwd()), "/home/ann/project"))
    for file in [*Path().rglob("lock"), *Path().rglob("*.log")]:
        file.unlink()


def policy_entry(name):
    policy = measures.open_policy(name)
    policy.observation_space.seed(0)
    seen = [policy.observation_space.sample() for _ in range(8)]
    if name == "self-play":
        seen = [one for one in seen if one["action_mask"].any()]
    if name == "far-out":
        seen = [*(np.float32([1, 1, 0.001]) * seen), *np.float32(FAR_OUT)]
    seen = policy.observation_space.to_jsonable(seen)
    has_memory = "memory" in RUNS.get(name, {})
    acts = measures.behaviour_with_memory if has_memory else measures.behaviour
    facts = {"weights_sha256": policy.weights_sha256, "steps": policy.steps, "has_memory": has_memory}
    return facts | {"observations": seen, **acts(name, seen), "returns": measures.returns(name)}


def write_computed(copies):
    folder = Path("computed")
    folder.mkdir()
    names = [*RUNS, "evaluated/best.safetensors", "fit-ppo", *sorted(map(str, Path("sweep").glob("*=*")))]
    write_json(folder / "policies.json", {name: policy_entry(name) for name in names})
    write_json(folder / "sweep.json", covey.compare("sweep").to_json())
    endings = {}
    for name in RUNS:
        copy = shutil.copytree(name, copies / name)
        (folder / f"{name}.safetensors").write_bytes(safetensors.numpy.save(measures.later_weights(copy)))
        result = covey.resume(copy, inline=True)
        assert result.exact, covey.status(copy)
        endings[name] = {"steps": result.steps, "updates": result.updates, "episodes": result.episodes}
    write_json(folder / "endings.json", endings)


def write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if (FORMAT_2 / "computed").exists():
        sys.exit("The fixtures exist, and are never written again.")
    print("Writing with", covey.__file__)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as copies:
        code = shutil.copytree(FORMAT_2 / "my_lab", f"{scratch}/my_lab")
        # As a package, the user's code is stored by import path. Only paths.json says where it lay.
        sys.path.insert(0, scratch)
        os.environ["PYTHONPATH"] += f"{os.pathsep}{scratch}"
        with contextlib.chdir(scratch):
            write_files()
            write_computed(Path(copies))
            shutil.rmtree(code)
            forget_this_machine()
        shutil.copytree(scratch, FORMAT_2, dirs_exist_ok=True)
