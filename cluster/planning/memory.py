"""How much memory this machine has, and what is said when that is too little."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from covey.common.errors import ConfigError, TrainingError


def machine_memory() -> int:
    """Physical memory, or the container's or the process's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def require_replay_fits(transitions: int, each: int, what: str) -> None:
    if transitions * each > (memory := machine_memory()) * 0.9:
        raise ConfigError(
            f"{what} needs {gibibytes(transitions * each)} ({transitions:,} transitions of "
            f"{each:,} bytes), and this machine has {gibibytes(memory)}. "
            "Lower replay_capacity, or spread shards over a cluster."
        )


@contextmanager
def explaining_memory() -> Iterator[None]:
    """For what planning cannot foresee, as the size of a user's network."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        said = re.search(r"(?i)(?:tried|unable) to allocate [\d.]+ \w+", str(error))
        if not (said or isinstance(error, MemoryError)):
            raise
        raise TrainingError(
            f"Out of memory ({said[0].lower() if said else 'in Python'}). This machine has "
            f"{gibibytes(machine_memory())}. Use a smaller network, or smaller batches and rollouts."
        ) from error
