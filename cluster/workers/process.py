"""Tuning a worker's own process. Inline, the process is the user's and is left alone."""

import ctypes
import functools
import gc
import platform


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
