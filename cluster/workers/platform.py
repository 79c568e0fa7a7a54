"""What a worker's bits depend on besides the run's settings and code."""

import functools
import importlib.metadata
import platform
import re
from pathlib import Path

import torch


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
