"""Kill parts of a run at random moments, and check that it ends with the bits of one left alone.

    python benchmarks/chaos.py [--kills 50] [--seed 0]

The seed chooses the faults and their moments. The driver, an actor's process, a shard or the learner gets
SIGKILL, or the run is resized: it gets SIGTERM. Two faults in five wait until a checkpoint is being written.
Once the driver has gone, the same command is run again, as a scheduler would, with another `--processes`.
DQN, PPO with memory, SAC and self-play take turns, first with one learner and then with four.
"""

import argparse
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import covey

STEPS, CHECKPOINT_EVERY = 30_000, 2_000
COMMON = (
    f"--actors 2 --envs-per-actor 4 --rollout-steps 16 --steps {STEPS} --checkpoint-every {CHECKPOINT_EVERY} "
    "--normalize-observations --normalize-rewards --no-preset --no-compile --eval-episodes 2 --seed 1 "
    "--no-progress"
)
REPLAY = "--shards 2 --prioritized --replay-capacity 10k --samples-per-insert 2 --hidden 32 32"
RUNS = {
    "dqn": f"dqn CartPole-v1 --no-native-envs {REPLAY}",
    "ppo": "ppo CartPole-v1 --no-native-envs --memory gru --memory-size 16 --epochs 2",
    "sac": f"sac Pendulum-v1 --batch-size 128 {REPLAY}",
    "self-play": "ppo classic/tictactoe-v3 --epochs 2 --self-play-every 600",
}
SHAPES = {"sac": ("--actors=1", "--envs-per-actor=8")}
"""On few cores, a lone actor's shards live in its process."""
PROCESSES = range(1, 4)
DEADLINE = 300


@dataclass(frozen=True)
class Kill:
    victim: str
    """The driver, a role, or "resize"."""
    index: int
    steps: int
    in_checkpoint: bool
    delay: float


def plan(algorithm: str, count: int, dice: random.Random) -> list[Kill]:
    roles = [
        "driver",
        "resize",
        "actor",
        "actor",
        "learner",
        "shard" if "--shards" in RUNS[algorithm] else "actor",
    ]
    dice.shuffle(roles)
    moments = sorted(dice.randrange(1, STEPS // 2) for _ in range(count))
    return [
        Kill(roles[n % len(roles)], dice.randrange(12), steps, dice.random() < 0.4, dice.random() * 0.05)
        for n, steps in enumerate(moments)
    ]


def command(algorithm: str, folder: Path, *more: str) -> list[str]:
    settings = f"{RUNS[algorithm]} {COMMON}".split()
    return [sys.executable, "-m", "covey", "train", *settings, "--dir", str(folder), *more]


def last_weights(folder: Path) -> str:
    """The status has the hash of the policy that was handed over, which may be an earlier one."""
    return covey.load_policy(folder, "last").weights_sha256


def wait_for(condition: Callable[[], Any], what: str, pause: float = 0.05) -> Any:
    deadline = time.monotonic() + DEADLINE
    while not (found := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(pause)
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Trial:
    """One run, under attack."""

    def __init__(self, algorithm: str, shape: list[str], folder: Path, dice: random.Random) -> None:
        self.algorithm, self.shape, self.folder, self.dice = algorithm, shape, folder, dice
        self.processes = 0
        self.seen: set[psutil.Process] = set()
        self.last_victim = 0
        self.launch()

    def launch(self) -> None:
        self.processes = self.dice.choice([count for count in PROCESSES if count != self.processes])
        more = ("--resume", "--processes", str(self.processes), "--max-recoveries", "100", *self.shape)
        with self.folder.with_suffix(".log").open("a") as log:
            self.driver = subprocess.Popen(command(self.algorithm, self.folder, *more), stderr=log)

    def check_driver(self) -> None:
        if self.driver.poll() is not None:
            sys.exit(
                f"The run ended with {self.driver.returncode} before its kills were made:\n"
                + self.folder.with_suffix(".log").read_text()
            )

    def find(self, kill: Kill) -> psutil.Process | None:
        """The victim, once the run has got over the last kill and has come far enough."""
        self.check_driver()
        status = covey.status(self.folder) if (self.folder / "config.toml").exists() else {}
        if status.get("pid") != self.driver.pid or status["steps"] < kill.steps:
            return None
        # The count of recoveries would not do, since a kill during a recovery may add none.
        workers = {worker["pid"] for worker in status["workers"]}
        if not workers or self.last_victim in workers or not all(map(psutil.pid_exists, workers)):
            return None
        self.seen |= set(psutil.Process(self.driver.pid).children(recursive=True))
        if kill.victim in ("driver", "resize"):
            return psutil.Process(self.driver.pid)
        pids = [worker["pid"] for worker in status["workers"] if worker["role"] == kill.victim]
        return psutil.Process(pids[kill.index % len(pids)]) if pids else None

    def has_steps_left(self) -> bool:
        """Enough for another fault to land before the end."""
        return (
            not (self.folder / "config.toml").exists() or covey.status(self.folder)["steps"] < STEPS * 2 // 3
        )

    def unfinished(self) -> set[Path]:
        """Checkpoints in the writing. Older ones without a manifest are being pruned, or were cut off."""
        folders = sorted(self.folder.glob("checkpoints/*"), key=lambda path: int(path.name.split("-")[1]))
        return {folder for folder in folders[-1:] if not (folder / "manifest.json").exists()}

    def strike(self, kill: Kill) -> bool:
        """Returns whether a checkpoint was being written at that moment."""
        victim, stale = wait_for(lambda: self.find(kill), f"step {kill.steps}"), self.unfinished()
        if kill.in_checkpoint:
            wait_for(lambda: self.check_driver() or self.unfinished() - stale, "a checkpoint", pause=0.002)
        else:
            time.sleep(kill.delay)
        victim.send_signal(signal.SIGTERM if kill.victim == "resize" else signal.SIGKILL)
        was_writing = bool(self.unfinished() - stale)
        if kill.victim in ("driver", "resize"):
            self.driver.wait(DEADLINE)
            self.launch()
        self.last_victim = victim.pid
        return was_writing


def attack(trial: Trial, kills: list[Kill]) -> tuple[list[bool], int]:
    """Returns whether each kill that was made hit a checkpoint, and how many processes were left over."""
    try:
        in_checkpoint = [
            trial.strike(kill) for kill in itertools.takewhile(lambda _: trial.has_steps_left(), kills)
        ]
        with suppress(psutil.NoSuchProcess):
            for _ in range(DEADLINE):
                trial.seen |= set(psutil.Process(trial.driver.pid).children(recursive=True))
                with suppress(subprocess.TimeoutExpired):
                    trial.driver.wait(1)
        if trial.driver.poll() != 0:
            sys.exit(f"The run did not finish:\n{trial.folder.with_suffix('.log').read_text()}")
    finally:
        trial.driver.kill()
    left_over = list(filter(is_alive, trial.seen))
    for process in left_over:
        print(f"Left over: {process}", flush=True)
    return in_checkpoint, len(left_over)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kills-per-run", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, expected, totals = random.Random(args.seed), {}, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for number in itertools.takewhile(lambda _: totals["made"] < args.kills, itertools.count()):
            algorithm, folder = list(RUNS)[number % len(RUNS)], Path(scratch, f"run{number}")
            learners = f"--learners={4 if number // len(RUNS) % 2 else 1}"
            shape = [learners, *SHAPES.get(algorithm, ())]
            if (name := f"{algorithm} {learners}") not in expected:
                alone = Path(scratch, name)
                subprocess.run(command(algorithm, alone, *shape, "--inline"), check=True, timeout=DEADLINE)
                expected[name] = covey.status(alone)["weights_sha256"], last_weights(alone)
            kills = plan(algorithm, min(args.kills_per_run, args.kills - totals["made"]), dice)
            in_checkpoint, left_over = attack(Trial(algorithm, shape, folder, dice), kills)
            status, kills = covey.status(folder), kills[: len(in_checkpoint)]
            is_exact = status["exact"] and (status["weights_sha256"], last_weights(folder)) == expected[name]
            totals.update(exact=is_exact * len(kills), in_checkpoint=sum(in_checkpoint), left_over=left_over)
            totals.update(made=len(kills))
            totals.update(kill.victim for kill in kills)
            victims = ", ".join(f"{kill.victim} after {kill.steps}" for kill in kills)
            print(f"{name}: {victims}: {'exact' if is_exact else 'DIFFERENT'}", flush=True)
    by_role = ", ".join(
        f"{totals[role]} {role}" for role in ("driver", "actor", "shard", "learner", "resize")
    )
    print(
        f"{args.kills} faults ({by_role}), "
        f"{totals['in_checkpoint']} during a checkpoint's write: {totals['exact']} exact, "
        f"{totals['left_over']} processes left over."
    )
    sys.exit(totals["exact"] != args.kills or totals["left_over"] > 0)


if __name__ == "__main__":
    main()
