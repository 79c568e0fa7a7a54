"""What an inferer runs: a function from named batches to named batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.actors.noise import NoiseSource
from covey.actors.spaces import Spaces
from covey.common.state import Columns

EPSILON, VALUE = "epsilon", "value"
NEXT_MEMORY, PREVIOUS_REWARD = "next_memory", "previous_reward"
SPACES_KEY = "covey.spaces"
"""The entry of an ONNX file's metadata that marks it as a policy."""
SAMPLES_KEY = "covey.stochastic"
"""The entry that marks a policy which has the input `EPSILON` unasked, since it is better when it samples."""


class TensorSpec(NamedTuple):
    """One agent's share of an input or output: no batch axis, and None for a size that is free."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            size in (None, given) for size, given in zip(self.shape, shape, strict=True)
        )


Specs = Mapping[str, TensorSpec]


class Model(Protocol):
    inputs: Specs
    outputs: Specs
    rows: int | None
    """The one batch size that it takes, if its first axis is fixed."""
    spaces: Spaces | None
    """For one of covey's policies."""

    def run(self, inputs: Columns) -> Columns: ...


class WithNoise:
    """A model whose input `EPSILON` is hidden, and filled from `noise`."""

    def __init__(self, inner: Model, noise: NoiseSource) -> None:
        self._inner, self._noise = inner, noise
        self.inputs: Specs = {name: spec for name, spec in inner.inputs.items() if name != EPSILON}
        self.outputs, self.rows, self.spaces = inner.outputs, inner.rows, inner.spaces
        self._shape = tuple(size for size in inner.inputs[EPSILON].shape if size is not None)

    def run(self, inputs: Columns) -> Columns:
        rows = len(next(iter(inputs.values())))
        return self._inner.run(inputs | {EPSILON: self._noise.draw((rows, *self._shape))})
