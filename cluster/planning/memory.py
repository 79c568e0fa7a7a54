"""How much memory this machine has, and how a worker holds on to it."""

import ctypes
import functools
import gc
import platform
from pathlib import Path

import psutil

from covey.common.errors import ConfigError


def machine_memory() -> int:
    """Physical memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def keep_freed_memory() -> None:
    """Left alone, glibc hands large blocks back to the kernel, and every update faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 256 * 2**20)


@functools.cache
def exempt_imports_from_collection() -> None:
    """Once torch is loaded, every full garbage collection would stall a round to walk its objects."""
    gc.freeze()


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def require_replay_fits(transitions: int, each: int, what: str) -> None:
    if transitions * each > (memory := machine_memory()) * 0.9:
        raise ConfigError(
            f"{what} needs {gibibytes(transitions * each)} ({transitions:,} transitions of "
            f"{each:,} bytes), and this machine has {gibibytes(memory)}. "
            "Lower replay_capacity, or spread shards over a cluster."
        )
