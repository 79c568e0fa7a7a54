"""Checks that this checkout and another one train to the same weights, bit for bit.

    git worktree add /tmp/before COMMIT
    python benchmarks/same_weights.py /tmp/before --cache /tmp/before.json

Run it after a change that should leave what a run computes alone. It exits with 1 if any hash differs.
"""

import argparse
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
QUIET = {"progress": False, "tensorboard": False, "device": "cpu", "seed": 1}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
SMALL = {"actors": 2, "envs_per_actor": 4, "rollout_steps": 16, "preset": "off"}
SMALL_REPLAY = {**SMALL, "warmup_steps": 200, "batch_size": 32}
SMALL_DQN = {"algorithm": "dqn", "env": "CartPole-v1", "steps": 2_000, "target_every": 15, **SMALL_REPLAY}
SMALL_PPO = {"algorithm": "ppo", "steps": 1_500, "epochs": 2, "minibatch_size": 64, **SMALL}
SMALL_SAC = {"algorithm": "sac", "env": "Pendulum-v1", "steps": 500, "hidden": [32, 32], **SMALL_REPLAY}
TRAININGS = {
    "dqn": {"algorithm": "dqn", "env": "CartPole-v1", "steps": 4_000},
    "dqn, every feature": {
        "algorithm": "dqn",
        "env": "CartPole-v1",
        "steps": 2_500,
        **SMALL,
        **NORMALIZED,
        "shards": 2,
        "prioritized": True,
        "n_step": 3,
        "replay_capacity": 1_500,
        "warmup_steps": 200,
        "batch_size": 32,
        "samples_per_insert": 1.7,
        "target_every": 15,
    },
    "ppo": {"algorithm": "ppo", "env": "CartPole-v1", "steps": 3_000},
    "ppo, Pendulum": {
        "algorithm": "ppo",
        "env": "Pendulum-v1",
        "steps": 2_000,
        **SMALL,
        **NORMALIZED,
        "epochs": 2,
        "minibatch_size": 64,
    },
    "dqn, quantiles": {**SMALL_DQN, "quantiles": 8, "munchausen": True},
    "dqn, memory": {**SMALL_DQN, "memory": "lstm", "prioritized": True},
    "ppo, memory": {**SMALL_PPO, "env": "CartPole-v1", "memory": "gru", "feed_previous": True},
    "ppo, self-play": {
        **SMALL_PPO,
        "env": "examples/kalah.py:Kalah",
        "self_play_pool": 3,
        "self_play_every": 300,
    },
    "sac": SMALL_SAC,
    "sac, quantiles": {**SMALL_SAC, "quantiles": 5, "prioritized": True},
    "reinforce": {"algorithm": "examples/reinforce.py:Reinforce", "env": "CartPole-v1", "steps": 8_000},
    "td3": {"algorithm": "examples/td3.py:TD3", "env": "Pendulum-v1", "steps": 1_300, **SMALL},
}
FITS = {
    "fit dqn": {"algorithm": "dqn", "epochs": 3, "batch_size": 32, "target_every": 15},
    "fit ppo": {"algorithm": "ppo", "clone_epochs": 3, "epochs": 2, "minibatch_size": 64},
    "fit sac": {"algorithm": "sac", "epochs": 2, "batch_size": 32, "hidden": [32, 32]},
}


def cases(inline_only: bool) -> list[str]:
    inline = [f"{name}: inline" for name in (*TRAININGS, *FITS)]
    return inline if inline_only else inline + [f"{name}: Ray" for name in TRAININGS]


def compute(checkout: Path, wanted: list[str], answer: Path) -> None:
    """Runs in a process of its own, which imports the covey of `checkout`."""
    import covey

    if not Path(covey.__file__).is_relative_to(checkout):
        sys.exit(f"covey came from {covey.__file__}, not from {checkout}.")

    def train(name: str, folder: str, inline: bool) -> covey.Result:
        settings = TRAININGS[name] | QUIET
        for key in ("algorithm", "env"):
            if ".py:" in settings[key]:
                settings[key] = f"{checkout}/{settings[key]}"
        return covey.train(dir=folder, inline=inline, eval_every=0, **settings)

    def fit(name: str, folder: str) -> covey.Result:
        teacher = "ppo, Pendulum" if name == "fit sac" else "ppo"
        if not Path(data := f"{teacher}.parquet").exists():
            covey.record(train(teacher, teacher, True).policy, data, episodes=10, max_steps=100)
        return covey.fit(data=data, dir=folder, **FITS[name], **QUIET)

    hashes = {}
    for number, case in enumerate(wanted):
        name, where = case.split(": ")
        folder = f"run{number}"
        result = fit(name, folder) if name in FITS else train(name, folder, where == "inline")
        if result.state != "finished" or not result.updates:  # Untrained weights would agree too easily.
            sys.exit(f"{case} has {result.state} after {result.updates} updates: {result.reason}")
        hashes[case] = result.weights_sha256
    answer.write_text(json.dumps(hashes))


def hashes_of(checkout: Path, wanted: list[str]) -> dict[str, str]:
    if not wanted:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "hashes.json")
        command = [sys.executable, Path(__file__).resolve(), checkout, "--answer", answer, "--cases", *wanted]
        if subprocess.run(command, cwd=scratch, env={**os.environ, "PYTHONPATH": str(checkout)}).returncode:
            sys.exit(f"Training failed in {checkout}.")
        return json.loads(answer.read_text())


def cache_key(checkout: Path) -> str:
    """Changes with whatever could change the hashes: the source, the cases, the libraries, the machine."""
    libraries = [version(name) for name in ("torch", "numpy", "gymnasium")]
    digest = hashlib.sha256(json.dumps([TRAININGS, FITS, QUIET, libraries, platform.node()]).encode())
    for folder in ("covey", "actors", "learners", "cluster", "examples"):
        for path in sorted((checkout / folder).rglob("*")):
            if path.suffix in (".py", ".toml"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_hashes_of(checkout: Path, wanted: list[str], cache: Path | None) -> dict[str, str]:
    if cache is None:
        return hashes_of(checkout, wanted)
    key = cache_key(checkout)
    stored = json.loads(cache.read_text()) if cache.exists() else {}
    hashes = stored["hashes"] if stored.get("key") == key else {}
    if missing := [case for case in wanted if case not in hashes]:
        hashes |= hashes_of(checkout, missing)
        cache.write_text(json.dumps({"key": key, "hashes": hashes}, indent=1))
    return hashes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=lambda path: Path(path).resolve(), help="the other checkout")
    parser.add_argument("--inline-only", action="store_true", help="leave out the runs on Ray")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the cases with such a word")
    parser.add_argument("--cache", type=Path, help="a file that keeps the other checkout's hashes")
    parser.add_argument("--answer", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--cases", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.answer:
        compute(args.other, args.cases, args.answer)
        return 0

    wanted = [case for case in cases(args.inline_only) if any(word in case for word in args.only)]
    theirs, ours = cached_hashes_of(args.other, wanted, args.cache), hashes_of(HERE, wanted)
    print(f"{'':30}{'other':18}this")
    for case in wanted:
        verdict = "same" if theirs[case] == ours[case] else "DIFFERENT"
        print(f"{case:30}{theirs[case][:16]:18}{ours[case][:16]:18}{verdict}")
    return int(any(theirs[case] != ours[case] for case in wanted))


if __name__ == "__main__":
    sys.exit(main())
