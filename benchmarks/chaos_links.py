"""Cut the links of a run on three hosts at random moments, and check that it ends with the same bits.

    python benchmarks/chaos_links.py [--cuts 20] [--seed 0]

The hosts are the tests' network namespaces, so this needs root. The runs are those of `chaos.py`, with a
learner on each of two hosts. Three cuts in four last a few seconds. The others last until the run has rolled
back, and then Ray is started again on that host, as a service manager would do.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
from chaos import DEADLINE, RUNS, command, last_weights, wait_for

import covey

sys.path.append(str(Path(__file__).parent.parent))
from tests.cluster.hosting.namespace_hosts import Network, ray_variables, why_no_hosts, workers_on

LEARNING = ("--learners", "4", "--anneal-steps", "1M", "--eval-every", "10k", "--no-tensorboard")
PLACING = ("--address", "host0:6379", "--learner-processes", "2", "--learner-cpus", "0", "--actor-cpus", "2")
"""An actor takes a whole host, so the run spreads again when a host comes back."""


def attack(algorithm: str, hosts: list[Any], is_long: list[bool], dice: random.Random) -> dict[str, Any]:
    """Returns the run's last status."""
    head, *others = hosts
    endless = ("--steps", "1000M", "--max-recoveries", "100")
    driver = head.start(*command(algorithm, Path(algorithm), *LEARNING, *PLACING, *endless))
    folder = head.disk / algorithm

    def status() -> dict[str, Any]:
        if driver.poll() is not None:
            sys.exit(f"The run ended with {driver.returncode}:\n{driver.log.read_text()}")
        return covey.status(folder) if (folder / "status.json").exists() else {"workers": []}

    def train_on_both() -> None:
        wait_for(lambda: len({one["node"].split("/")[0] for one in status()["workers"]}) == 2, "both hosts")
        steps = status()["steps"] + dice.randrange(1, 2_000)
        wait_for(lambda: status()["steps"] > steps, f"step {steps}")

    for until_rollback in is_long:
        train_on_both()
        host, recoveries = dice.choice(others), status()["recoveries"]
        host.cut()
        if until_rollback:
            wait_for(lambda before=recoveries: status()["recoveries"] > before, "a rollback")
            host.reconnect()
            host.ray.wait(DEADLINE)
            host.start_ray(head, cpus=2)
        else:
            time.sleep(dice.uniform(0.5, 4))
            host.reconnect()
    train_on_both()
    psutil.Process(driver.pid).children()[0].send_signal(signal.SIGTERM)
    driver.wait(DEADLINE)
    return covey.status(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cuts", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if reason := why_no_hosts():
        sys.exit(f"This benchmark {reason}.")
    dice, exact = random.Random(args.seed), 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Network(scratch, 3, **ray_variables())) as network,
    ):
        for host in (hosts := network.hosts):
            host.start_ray(hosts[0], cpus=0 if host is hosts[0] else 2)
        for turn, algorithm in enumerate(list(RUNS)[: args.cuts]):
            is_long = [number % 4 == 0 for number in range(len(range(turn, args.cuts, len(RUNS))))]
            dice.shuffle(is_long)
            status, alone = attack(algorithm, hosts, is_long, dice), Path(scratch, algorithm)
            inline = command(algorithm, alone, *LEARNING, "--steps", str(status["steps"]), "--inline")
            subprocess.run(inline, check=True, timeout=DEADLINE)
            is_exact = status["exact"] and last_weights(hosts[0].disk / algorithm) == last_weights(alone)
            exact += is_exact * len(is_long)
            print(
                f"{algorithm}: {len(is_long)} cuts, {status['recoveries']} recoveries, {status['steps']} "
                f"steps: {'exact' if is_exact else 'DIFFERENT'}",
                flush=True,
            )
        left_over = len(workers_on(hosts))
    print(f"{args.cuts} cuts: {exact} exact, {left_over} processes left over.")
    sys.exit(exact != args.cuts or left_over > 0)


if __name__ == "__main__":
    main()
