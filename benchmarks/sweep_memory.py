"""The memory of a sweep of many short runs over its course, and the processes that it leaves behind."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil


def is_trial(process: psutil.Process) -> bool:
    """Any worker of Ray's. Its title changes as it goes, and Tune does not keep the trainable's name."""
    title = " ".join(process.cmdline()[:2])
    return "default_worker.py" in title or (title.startswith("ray::") and "Agent" not in title)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--parallel", type=int, default=2)
    given = parser.parse_args()
    seen: set[psutil.Process] = set()
    peaks: dict[int, float] = defaultdict(float)
    trials: dict[int, float] = defaultdict(float)
    rest = most_live = 0.0
    with tempfile.TemporaryDirectory() as folder:
        words = f"covey sweep ppo CartPole-v1 --steps 2k --no-progress --parallel {given.parallel} --seeds"
        command = [sys.executable, "-m", *words.split(), *map(str, range(given.runs)), "--dir", folder]
        began, sweep = time.monotonic(), psutil.Popen(command, stdin=subprocess.DEVNULL)
        while sweep.poll() is None:
            sizes: dict[bool, list[float]] = {True: [], False: []}
            for process in [sweep, *sweep.children(recursive=True)]:
                seen.add(process)
                with suppress(psutil.NoSuchProcess):
                    size = process.memory_full_info().pss / 2**20  # Shared pages count once in the sum.
                    sizes[kind := is_trial(process)].append(size)
                    if kind:
                        trials[process.pid] = max(trials[process.pid], size)
            quarter = 4 * max(0, len(list(Path(folder).glob("seed=*"))) - 1) // given.runs
            peaks[quarter] = max(peaks[quarter], sum(sizes[True] + sizes[False]))
            rest, most_live = max(rest, sum(sizes[False])), max(most_live, len(sizes[True]))
            time.sleep(0.5)
    left = [each for each in seen if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    print(f"Exit status {sweep.returncode} after {time.monotonic() - began:.0f} s.")
    print("Peak MiB of all processes, by quarter of the runs:", *(f"{peak:.0f}" for peak in peaks.values()))
    print(
        f"Peak MiB of a trial, the median: {statistics.median(trials.values()):.0f}; of the rest: {rest:.0f}"
    )
    print(f"Trial processes: {len(trials)} in all, at most {most_live:.0f} at once.")
    print(f"Processes left behind: {len(left)} of {len(seen)}.")


if __name__ == "__main__":
    main()
