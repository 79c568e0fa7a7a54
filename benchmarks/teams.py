"""Runs with several learning policies, with the seeds 1, 2 and 3.

    python benchmarks/teams.py TASK ... [--seeds N ...]

speaker  simple_speaker_listener from the command line, against a scripted pair on the same episodes.
tag      simple_tag: what each side earns, early and at the end, against the other from a tenth of the way in.
kuhn     The exploitability of Kuhn poker by self-play, with a policy and a pool for each seat.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import covey
from covey.common.references import load

KUHN = Path(__file__).resolve().parent.parent / "examples" / "kuhn.py"
SPEAKER, TAG, EPISODES = "mpe/simple_speaker_listener-v4", "mpe/simple_tag-v4", 300
TAG_EPISODES = 1_000


def train(folder: str, seed: int, *words: str) -> None:
    command = [sys.executable, "-m", "covey", "train", *words, "--seed", str(seed)]
    subprocess.run([*command, "--inline", "--no-progress", "--dir", folder], check=True, timeout=3_600)


def say_the_goal(observation: Any) -> int:
    return int(observation.argmax())


def walk_to_it(observation: Any) -> int:
    """It has its velocity, the three landmarks from where it is, and what was said. It brakes in time."""
    velocity, landmarks, heard = observation[:2], observation[2:8].reshape(3, 2), observation[8:]
    miss = landmarks[heard.argmax()] - 0.4 * velocity
    axis = int(np.abs(miss).argmax())
    return 1 + 2 * axis + int(miss[axis] > 0) if heard.any() and abs(miss[axis]) > 0.1 else 0


def speaker(seed: int) -> None:
    pair = {"agents": ["listener"], "opponent": say_the_goal}
    scripted = covey.evaluate(walk_to_it, SPEAKER, episodes=EPISODES, **pair).mean_return
    with tempfile.TemporaryDirectory() as folder:
        train(folder, seed, "ppo", SPEAKER)
        learned = covey.evaluate(folder, episodes=EPISODES).mean_return
    print(
        f"speaker and listener, seed {seed}: {learned:.2f}, and the scripted pair {scripted:.2f}", flush=True
    )


def tag(seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        learning = ("--steps", "400k", "--gamma", "0.9", "--opponent", "self")
        train(folder, seed, "dqn", TAG, *learning, "--keep-last", "100")
        early = covey.load_policy(folder, covey.status(folder)["checkpoints"][0])
        for side in ("adversary", "agent"):
            for policy in (early, covey.load_policy(folder)):
                played = covey.evaluate(policy, policy_name=side, opponent=early, episodes=TAG_EPISODES)
                earned = f"{played.mean_return:.1f} ± {played.std_return / TAG_EPISODES**0.5:.1f}"
                print(f"tag, seed {seed}: the {side} of step {policy.steps:,} earns {earned}", flush=True)


def kuhn(seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        train(folder, seed, "--config", str(KUHN.with_suffix(".toml")))
        print(
            f"Kuhn poker, seed {seed}: {load(f'{KUHN}:exploitability_of')(covey.load_policy(folder)):.3f}",
            flush=True,
        )


def main() -> None:
    tasks = {task.__name__: task for task in (speaker, tag, kuhn)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    given = parser.parse_args()
    for name in given.tasks:
        for seed in given.seeds:
            tasks[name](seed)


if __name__ == "__main__":
    main()
