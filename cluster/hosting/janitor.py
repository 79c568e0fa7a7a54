"""Clears a private Ray away, even after a SIGKILL of the driver, which Ray's agents outlive by a minute.

It runs as a process of its own, reads the ids of Ray's processes, and acts when its input closes.
"""

import itertools
import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str) -> None:
    processes: set[psutil.Process] = set()
    # A fork of the driver can hold the input open, so a driver that ends well says so.
    for line in itertools.takewhile(lambda line: line != "done\n", sys.stdin):
        with suppress(psutil.NoSuchProcess):
            processes.add(psutil.Process(int(line)))  # From here on, psutil notices an id that is used again.
    for process in list(processes):
        with suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=0.2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
