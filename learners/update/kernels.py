"""Opening the learner's device, and choosing between a GPU's reproducible kernels and its fastest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from covey.common.errors import ConfigError


def why_no_gpu() -> str | None:
    """It tries a kernel, since torch may list a GPU for which it has none."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use CUDA here"
    # cuBLAS reads this when it starts, and is reproducible only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        ones = torch.ones(2, 2, device="cuda")
        (ones @ ones).relu().sum().item()
    except (RuntimeError, AssertionError) as error:
        return f"torch {torch.__version__} cannot run a kernel on it ({str(error).strip().splitlines()[0]})"
    return None


def open_device(asked: str, setting: str = "device") -> torch.device:
    reason = "it is not asked for" if asked == "cpu" else why_no_gpu()
    if reason and asked == "cuda":
        raise ConfigError(
            f"{setting} = 'cuda', but {reason}. Install a build of torch for that GPU where the workers run."
        )
    return torch.device("cpu" if reason else "cuda")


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
