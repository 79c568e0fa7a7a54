"""The cores that this process may use."""

import os


def usable_cores() -> int:
    """Only Linux says which a process is confined to."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
