"""An observation space as a flat list of named parts, each one array."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.nesting import Path, dotted, leaves, value_at
from covey.common.errors import ConfigError
from covey.common.state import Array

MAX_FEATURES = 10_000_000


class BadValue(Exception):
    """A value that does not fit its space. Whoever knows the env and the step words the full error."""

    def __init__(self, field: str, problem: str, row: int | None = None) -> None:
        super().__init__(f"{field} {problem}")
        self.field, self.problem, self.row = field, problem, row


def require(good: Array, field: str, problem: str, values: Array, error: type[BadValue] = BadValue) -> None:
    """Raise for the first row with a value that is not `good`."""
    if not good.all():
        where = tuple(np.argwhere(~good)[0])
        raise error(field, f"{problem} ({values[where]!s:.60})", int(where[0]))


@dataclass(frozen=True)
class Encoding:
    """How a run turns its env's values into a policy's, and back. The algorithm's settings decide it."""

    any_scale: bool = True
    """Whether values that float32 would spoil are standardized in float64, and grids of integers at all."""
    float64: bool = False
    """Whether float64 parts stay so until they are standardized."""
    raw: bool = False
    """Whether the network gets the env's own values."""
    compress: bool = True
    """Whether standardized values far out are compressed, and not clipped."""
    shift_actions: bool = True
    """Whether an action with one bound is moved inside it."""
    critic_only: tuple[str, ...] = ()
    """The dotted keys of the entries that the actor never sees."""

    def hides(self, path: Path) -> bool:
        return any(key in self.critic_only for key in keys_of(path))


def keys_of(path: Path) -> list[str]:
    """The dotted keys of a leaf and of all that holds it."""
    return [".".join(map(str, path[: depth + 1])) for depth in range(len(path))]


@dataclass(frozen=True, eq=False)
class Part:
    """One leaf of an observation space."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """How it is stored: floats as float32 unless the encoding keeps float64, all else as the space has it."""
    sizes: Array | None = None
    """For a discrete part, the number of values of each element."""
    start: Array | None = None
    scale: float = 1.0
    channel_axes: tuple[int, ...] | None = None
    """For an image, the axes that are not its height and width."""
    continuous: bool = False
    """Whether observation normalization applies."""
    raw_bounds: tuple[Array, Array] | None = None
    """For a part that reaches the network unchanged, its lowest and highest values."""
    is_binary: bool = False

    @property
    def name(self) -> str:
        return dotted("observation", self.path)

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        """What a network is given: one-hot if discrete, [channels, height, width] for an image."""
        if self.raw_bounds is not None:
            return self.shape
        if self.sizes is not None:
            return (int(self.sizes.sum()),)
        if self.channel_axes is None:
            return self.shape or (1,)
        sides = [size for axis, size in enumerate(self.shape) if axis not in self.channel_axes]
        return (math.prod(self.shape) // math.prod(sides), *sides)

    def within(self, nested: Any) -> Any:
        """This part of anything that is nested as observations are, such as their space."""
        return value_at(nested, self.path)

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        """This part of an observation, or of a batch of them. It may share the env's memory."""
        try:
            for key in self.path:
                observation = observation[key]
        except (KeyError, IndexError, TypeError):
            raise BadValue(self.name, "is missing") from None
        try:
            value = np.asarray(observation)
        except ValueError:
            raise BadValue(self.name, f"is ragged, but its space has shape {self.shape}") from None
        if value.shape != batch + self.shape:
            raise BadValue(self.name, f"has shape {value.shape}, but its space has {batch + self.shape}")
        return value if value.dtype == self.dtype else self._cast(value)

    def _cast(self, value: Array) -> Array:
        if value.dtype.kind not in "biuf":
            raise BadValue(self.name, f"is not numeric: {value!r:.60}")
        with np.errstate(all="ignore"):
            cast = value.astype(self.dtype)
        if self.dtype.kind != "f" and (changed := cast != value).any():
            raise BadValue(
                self.name, f"holds {value[changed][0]}, which its space's {self.dtype} cannot hold"
            )
        return cast

    def check(self, batch: Array, field: str = "") -> None:
        """Raise for the first row that is not finite, or is outside a discrete space."""
        if self.sizes is not None and self.start is not None:
            good, problem = (batch >= self.start) & (batch < self.start + self.sizes), "is outside its space"
        elif self.is_binary:
            good, problem = (batch == 0) | (batch == 1), "is outside its space"
        elif self.dtype.kind == "f":
            good, problem = np.isfinite(batch), "is NaN or infinite"
        else:
            return
        if not good.all():  # The name is only made for the error, since this runs at every step.
            require(good, field or self.name, problem, batch)


def parts_of(space: spaces.Space[Any], stacked: bool, encoding: Encoding) -> list[Part]:
    parts = [
        _part(leaf, path, stacked, encoding)
        for path, leaf in leaves(space, "observation").items()
        if not isinstance(leaf, spaces.Box) or leaf.low.size
    ]
    if encoding.raw:  # The critic's own entries go to covey's layers.
        parts = [part if encoding.hides(part.path) else _as_raw(part, part.within(space)) for part in parts]
    if not parts:
        raise ConfigError(f"The observation space {space} is empty. Give it at least one value.")
    features = sum(math.prod(part.encoded_shape) for part in parts)
    if features > MAX_FEATURES:
        raise ConfigError(
            f"An observation comes to {features:,} network inputs, and the limit is {MAX_FEATURES:,}. "
            "Shrink images, and use a Box for numbers that are quantities, since a Discrete is one-hot."
        )
    return parts


def _as_raw(part: Part, space: spaces.Space[Any]) -> Part:
    if part.sizes is not None and part.start is not None:
        bounds = (part.start, part.start + part.sizes - 1)
    else:
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (np.array(0), np.array(1))
    return replace(part, scale=1.0, continuous=False, raw_bounds=bounds)


def _part(space: spaces.Space[Any], path: Path, stacked: bool, encoding: Encoding) -> Part:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
        return Part(path, sizes.shape, sizes.dtype, sizes, np.asarray(space.start, np.int64))
    if isinstance(space, spaces.MultiBinary):
        return Part(path, space.shape, np.dtype(np.int8), is_binary=True)
    if not isinstance(space, spaces.Box):
        raise ConfigError(
            f"{dotted('observation', path)} is a {type(space).__name__} space, which covey cannot feed to a "
            "network. Use Box, Discrete, MultiDiscrete or MultiBinary, nested in Dict or Tuple as you like."
        )
    dtype = np.dtype(np.float32 if space.low.dtype.kind == "f" else space.low.dtype)
    channel_axes = _channel_axes(space.shape, dtype, stacked)
    largest = max(abs(float(space.low.min())), abs(float(space.high.max())))
    is_pixels = (channel_axes is not None or dtype == np.uint8) and 0 < largest < 2**16
    continuous = channel_axes is None or (not is_pixels and (dtype.kind == "f" or encoding.any_scale))
    if encoding.float64 and continuous and dtype.kind == "f" and space.low.itemsize > dtype.itemsize:
        dtype = np.dtype(np.float64)
    scale = 1 / largest if is_pixels else 1.0
    return Part(path, space.shape, dtype, scale=scale, channel_axes=channel_axes, continuous=continuous)


def _is_channels_first(first: int, middle: int, last: int) -> bool:
    """Two equal neighbours are the sides of a board. Otherwise the shorter outer axis holds the channels."""
    return middle == last if (first == middle) != (middle == last) else first < last


def _channel_axes(shape: tuple[int, ...], dtype: np.dtype[Any], stacked: bool) -> tuple[int, ...] | None:
    """None unless the shape is an image's."""
    axes: tuple[int, ...]
    if len(shape) == 2 and dtype == np.uint8 and not stacked and min(shape) >= 16:
        axes = ()
    elif len(shape) == 3:
        axes = (0,) if stacked or _is_channels_first(*shape) else (2,)
    elif len(shape) == 4:
        axes = (0, 1) if _is_channels_first(*shape[1:]) else (0, 3)
    else:
        return None
    return axes if all(size >= 5 for axis, size in enumerate(shape) if axis not in axes) else None
