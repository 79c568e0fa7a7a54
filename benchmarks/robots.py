"""What hindsight, demonstrations, privileged critics and batched simulators bring, with the seeds 1, 2 and 3.

    python benchmarks/robots.py TASK ... [--seeds N ...]

bits, maze, parking  With --her and no other setting: the share of 100 fresh episodes that succeed.
demos                The same on a sparse task, with 20 scripted demonstrations and without.
critic               Returns over a run, with a critic that sees the hidden physics and with a plain one.
gymnax               The returns of three of its envs, from the command line.
rsl_rl               Steps per second and return on 4,096 drones, against rsl_rl with the same learning work.
envs                 Time and memory from 400 to 4,000 envs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import covey
from covey.common.references import load

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
BITS, DRONES = f"{EXAMPLES}/bit_flip.py:BitFlip", f"{EXAMPLES}/drones.py:Drones"
QUIET: dict[str, Any] = {"progress": False, "tensorboard": False, "inline": True}


def series(folder: str, tag: str) -> list[float]:
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [round(row[tag], 2) for row in rows if tag in row]


def success(title: str, seed: int, algorithm: str, env: str, key: Any, **settings: Any) -> None:
    metrics = [covey.Metric("success", measure=key if callable(key) else lambda last: last.info[key])]
    with tempfile.TemporaryDirectory() as folder:
        result = covey.train(algorithm, env, seed=seed, dir=folder, metrics=metrics, **QUIET, **settings)
        rate = covey.evaluate(result.policy, episodes=100, seed=100, metrics=metrics).metrics["eval/success"]
        print(f"{title}, seed {seed}: {rate:.2f}, after {series(folder, 'eval/success')}", flush=True)


def bits(seed: int) -> None:
    for her in (True, False):
        success(f"15 bits, her={her}", seed, "dqn", BITS, "is_success", her=her)


def maze(seed: int) -> None:
    success("PointMaze_UMaze", seed, "sac", "PointMaze_UMaze-v3", "success", her=True, steps=60_000)


def parking(seed: int) -> None:
    success("parking", seed, "sac", "parking-v0", "is_success", her=True, steps=100_000)


def rocking(seed: int) -> dict[str, Any]:
    """An episode of MountainCarContinuous that pushes the way the car is going, unsteadily."""
    env, generator = gym.make("MountainCarContinuous-v0"), np.random.default_rng(seed)
    observations, steps, is_over = [env.reset(seed=seed)[0]], [], False
    while not is_over:
        action = np.float32(generator.normal(0.7 * np.sign(observations[-1][1:]), 0.3)).clip(-1, 1)
        observation, reward, is_over, _, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, is_over))
    return dict(
        zip(("actions", "rewards", "terminateds"), zip(*steps, strict=True), strict=True), obs=observations
    )


def demos(seed: int) -> None:
    for count in (20, 0):
        recorded = {"demos": [rocking(number) for number in range(count)]} if count else {}
        task = ("sac", "MountainCarContinuous-v0", lambda last: last.reward > 0)
        success(f"MountainCarContinuous, {count} demos", seed, *task, steps=30_000, **recorded)


class WithoutPhysics(load(DRONES)):
    def get_observations(self) -> Any:
        return {"policy": super().get_observations()["policy"]}


def critic(seed: int) -> None:
    for title, env in (("privileged", DRONES), ("plain", WithoutPhysics)):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"steps": 50_000, "single_instance": False, "eval_episodes": 32}
            covey.train("ppo", env, seed=seed, dir=folder, **QUIET, **settings)
            returns = series(folder, "eval/episodic_return")
        print(f"{title}, seed {seed}: mean {np.mean(returns):.1f} of {returns}", flush=True)


def gymnax(seed: int) -> None:
    tasks = ("ppo gymnax:CartPole-v1", "sac gymnax:Pendulum-v1 --steps 8k", "ppo gymnax:UmbrellaChain-bsuite")
    for words in tasks:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "covey", "train", *words.split(), "--seed", str(seed)]
            subprocess.run([*command, "--dir", folder], capture_output=True, check=True, timeout=1_800)
            episodes = 2_000 if "Umbrella" in words else 100  # Nine of its ten rewards are noise.
            score = covey.evaluate(folder, episodes=episodes, envs=episodes, seed=100).mean_return
        print(f"{words}, seed {seed}: {score:.2f}", flush=True)


ENVS, ROLLOUT, ROUNDS, HIDDEN = 4_096, 24, 60, [128, 128]
RSL_RL_WORK = {"epochs": 5, "minibatch_size": ENVS * ROLLOUT // 4, "hidden": HIDDEN, "activation": "elu"}


def mean_return(act: Any) -> float:
    """Over the first episode of 1,024 new drones."""
    import torch

    torch.manual_seed(100)
    env, total, is_playing = load(DRONES)(1_024), torch.zeros(1_024), torch.ones(1_024)
    for _ in range(env.max_episode_length):
        _, reward, done, _ = env.step(act(env.get_observations()))
        total, is_playing = total + is_playing * reward, is_playing * ~done
    return float(total.mean())


def drones_with_covey(seed: int, folder: str) -> tuple[list[float], Any]:
    import torch

    settings = {"envs_per_actor": ENVS, "steps": ENVS * ROLLOUT * ROUNDS, "layer_norm": False} | RSL_RL_WORK
    with covey.start("ppo", DRONES, seed=seed, dir=folder, progress=False, **settings) as run:
        marks = [time.perf_counter() for _ in run]
    return marks, lambda observation: torch.tensor(run.result.policy.act_batch(observation))


def drones_with_rsl_rl(seed: int, folder: str) -> tuple[list[float], Any]:
    import torch
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class InTensorDicts(load(DRONES)):
        def get_observations(self) -> Any:
            return TensorDict(super().get_observations(), [self.num_envs])

    model = {"class_name": "MLPModel", "hidden_dims": HIDDEN, "activation": "elu", "obs_normalization": True}
    config = {
        "num_steps_per_env": ROLLOUT,
        "save_interval": 6,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": dict(model),
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 5, "num_mini_batches": 4, "rnd_cfg": None},
    }
    torch.manual_seed(seed)
    runner, marks = OnPolicyRunner(InTensorDicts(ENVS), config, folder), []
    runner.iteration_callbacks.append(lambda *_: marks.append(time.perf_counter()))
    runner.learn(ROUNDS)
    policy = torch.no_grad()(runner.get_inference_policy())
    return marks, lambda observation: policy(TensorDict(observation, [1_024]))


def drones(system: str, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        marks, act = {"covey": drones_with_covey, "rsl_rl": drones_with_rsl_rl}[system](seed, folder)
        marks = marks[ROUNDS // 10 :]
        speed = ENVS * ROLLOUT * (len(marks) - 1) / (marks[-1] - marks[0])
        print(f"{system}, seed {seed}: {speed:,.0f} steps/s, return {mean_return(act):.1f}", flush=True)


def rsl_rl(seed: int) -> None:
    for system in ("rsl_rl", "covey"):  # Each in a new process.
        command = [sys.executable, __file__, "rsl_rl", "--seeds", str(seed), "--here", system]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=1_800)
        print(done.stdout.splitlines()[-1], flush=True)


def envs(seed: int) -> None:
    for count in (400, 4_000):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"envs_per_actor": count, "steps": count * ROLLOUT * 20, "seed": seed, "dir": folder}
            marks, most = [], 0
            with covey.start("ppo", DRONES, progress=False, **settings) as run:
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                for _ in run:
                    marks.append(time.perf_counter())
                    most = max(most, sum(one.memory_info().rss for one in family if one.is_running()))
        print(
            f"{count:,} envs: {np.diff(marks[4:]).mean():.3f} s a round, {most / 2**20:,.0f} MiB", flush=True
        )


def main() -> None:
    tasks = {task.__name__: task for task in (bits, maze, parking, demos, critic, gymnax, rsl_rl, envs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--here", choices=["covey", "rsl_rl"], help="run one side of rsl_rl in this process")
    given = parser.parse_args()
    for name in given.tasks:
        for seed in given.seeds:
            drones(given.here, seed) if given.here else tasks[name](seed)


if __name__ == "__main__":
    main()
