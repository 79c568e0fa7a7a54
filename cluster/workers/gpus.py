"""Which device a worker computes on. Under Ray, a GPU is its own only if Ray has handed it one."""

import logging
import sys

import torch

from covey.learners.update.kernels import open_device, why_no_gpu

log = logging.getLogger("covey")


def device_for(asked: str, setting: str = "device") -> torch.device:
    holds_gpu = _holds_gpu() if asked == "auto" else None
    if holds_gpu is False:  # Ray lets a worker see the GPUs that others hold.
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
