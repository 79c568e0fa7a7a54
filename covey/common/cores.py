"""The cores that this process may use."""

import os
from pathlib import Path


def usable_cores() -> int:
    """Only Linux says which a process is confined to."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def queued_seconds() -> float:
    """How long this thread has been ready to run without a core. It is 0 where the system does not say."""
    counters = Path("/proc/thread-self/schedstat")
    return int(counters.read_text().split()[1]) / 1e9 if counters.exists() else 0.0
