"""Clears a private Ray away, even after a SIGKILL of the driver, which Ray's agents outlive by a minute.

It runs as a process of its own, reads the ids of Ray's processes, and acts when the driver is done or dead.
"""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress

import psutil

DYING_SECONDS = 10
"""On a busy machine, a killed process takes a while to go."""


def main(folder: str, driver: int, crash_message: str) -> None:
    processes: set[psutil.Process] = set()
    is_done = threading.Event()

    def read() -> None:
        # Unbuffered, since Python aborts at its exit if a thread still holds the lock of `sys.stdin`.
        for line in open(0, "rb", buffering=0, closefd=False):  # noqa: SIM115
            if line == b"done\n":
                return is_done.set()
            with suppress(psutil.NoSuchProcess):
                processes.add(psutil.Process(int(line)))  # psutil notices if the id is later used again.

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    # A fork of the driver can hold the input open, so its end is not the only sign of the driver's death.
    while reader.is_alive() and os.getppid() == driver:
        reader.join(0.5)
    reader.join(0.5)
    if crash_message and not is_done.is_set():
        with suppress(OSError):  # The terminal may have gone too.
            print(crash_message, file=sys.stderr, flush=True)
    for process in list(processes):
        with suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    _end(processes)
    _end(_strays(folder))
    shutil.rmtree(folder, ignore_errors=True)


def _strays(folder: str) -> set[psutil.Process]:
    """Workers and agents that were starting when their raylet died, and would look for it for a minute."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if command.startswith("ray::"):  # Taking that title may wipe its environment.
                is_ours = any(folder in file.path for file in process.open_files())
            else:
                is_ours = folder in command and process.environ().get("RAY_TMPDIR") == folder
            if is_ours:
                found.add(process)
    return found - {psutil.Process()}


def _end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + DYING_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie is not, though in a container nobody may ever reap it."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
