"""Between NumPy and the arrays that a simulator keeps: torch's or JAX's, on any device."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ArrayKind:
    library: str = "numpy"
    device: str = "cpu"
    """Of torch's tensors."""

    @classmethod
    def found_in(cls, observation: Any) -> "ArrayKind":
        while isinstance(observation, Mapping | tuple) and len(observation):
            observation = next(
                iter(observation.values() if isinstance(observation, Mapping) else observation)
            )
        if is_tensor(observation):
            return cls("torch", str(observation.device))
        return cls("jax") if _is_jax(observation) else cls()

    def of(self, value: Any) -> Any:
        """NumPy arrays, in dicts and tuples, as arrays of this kind."""
        if self.library == "numpy":
            return value
        if isinstance(value, dict):
            return {key: self.of(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if self.library == "torch":
            return sys.modules["torch"].tensor(value, device=self.device)
        return sys.modules["jax"].device_put(value)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # The driver does without it.
    return torch is not None and isinstance(value, torch.Tensor)


def _is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def on_host(value: Any) -> Any:
    """With its arrays on the CPU, where NumPy can read them."""
    if type(value) is tuple or type(value) is list:
        return type(value)([part if type(part) is np.ndarray else on_host(part) for part in value])
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in value.items()}
    if is_tensor(value):  # NumPy has no bfloat16.
        return value.detach().cpu().float() if str(value.dtype) == "torch.bfloat16" else value.detach().cpu()
    return np.asarray(value) if _is_jax(value) else value
