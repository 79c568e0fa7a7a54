"""The machine under a worker: its device, its platform, and the tuning of its process."""

import ctypes
import functools
import gc
import importlib.metadata
import logging
import platform
import re
import sys
from pathlib import Path

import torch

from covey.learners.update.kernels import open_device, why_no_gpu

log = logging.getLogger("covey")


def device_for(asked: str, setting: str = "device") -> torch.device:
    holds_gpu = _holds_gpu() if asked == "auto" else None
    # Ray lets a worker see the GPUs that others hold. On a Mac, its GPU is Apple's, which has no CUDA.
    if holds_gpu is False or (holds_gpu and platform.system() == "Darwin"):
        return open_device("cpu")
    if asked == "auto" and (holds_gpu or torch.cuda.is_available()) and (reason := why_no_gpu()):
        held = " It holds one all the same, which --device cpu leaves to others." if holds_gpu else ""
        log.warning("The learner runs on the CPU, and not on the GPU: %s.%s", reason, held)
    return open_device(asked, setting)


def _holds_gpu() -> bool | None:
    """None outside Ray's workers."""
    ray = sys.modules.get("ray")
    is_worker = ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    return bool(ray.get_gpu_ids()) if ray and is_worker else None


@functools.cache
def describe_platform() -> dict[str, str]:
    return {
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "processor vendor": _vendor(),  # MKL chooses its kernels by it.
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: importlib.metadata.version(name) for name in ("covey", "gymnasium", "numpy", "torch")},
    }


def _vendor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(
        r"^(?:vendor_id|CPU implementer)\s*: (.*)", info.read_text() if info.exists() else "", re.M
    )
    return found[1] if found else "unknown"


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
