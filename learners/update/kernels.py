"""Opening the learner's device, and choosing between a GPU's reproducible kernels and its fastest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from covey.common.errors import ConfigError


def open_device(asked: str) -> torch.device:
    if asked == "cpu" or not torch.cuda.is_available():
        if asked == "cuda":
            raise ConfigError(
                "device = 'cuda', but the learner's torch cannot use CUDA. Install a CUDA build there."
            )
        return torch.device("cpu")
    # cuBLAS reads this when it starts, and is reproducible only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.device("cuda")


@contextmanager
def kernels(device: torch.device, deterministic: bool, compiled: bool = False) -> Iterator[None]:
    """Inline the process is the user's, so its own choices are put back."""
    # On a CPU only compiled code needs this, where its threads would add to one place in any order.
    if device.type == "cpu" and not (compiled and torch.get_num_threads() > 1):
        yield
        return
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warned, tuned = torch.is_deterministic_algorithms_warn_only_enabled(), torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(deterministic, warn_only=device.type == "cpu")
    torch.backends.cudnn.benchmark = not deterministic
    try:
        yield
    except RuntimeError as error:
        if "deterministic implementation" in str(error):
            error.add_note("To train with this layer on a GPU, pass --no-deterministic.")
        raise
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
        torch.backends.cudnn.benchmark = tuned
