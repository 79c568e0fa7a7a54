"""What a sweep varies, and the combinations that follow: a grid, or draws from ranges."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from covey.cluster.studies.differences import flattened
from covey.common.errors import ConfigError
from covey.common.seeding import derive_generator
from covey.common.settings import Count, Settings, read_number, spell
from covey.common.settings.config_file import NONE

MAX_RUNS = 10_000
LARGEST = 1e300
"""The limit of a range's ends. Beyond it, the width or a rounded draw may be too large for a float."""
_END = r"([+-]?(?:\.?\d[\w.+-]*?|(?i:inf|infinity|nan)))"
_RANGE = re.compile(rf"\s*{_END}\s*\.\.\s*{_END}\s*(?::\s*(\w*)\s*)?")
_NOT_VARIED = {"seed": "Give seeds instead", "dir": "Each trial gets a folder of its own"}


class SweepConfig(Settings):
    """The settings of a sweep, besides those of its runs."""

    seeds: tuple[Annotated[Count, Field(ge=0, lt=2**63)], ...] = ()
    """Each combination is trained once with each of these. Default: with seed alone."""
    vary: dict[str, Any] = Field(default={})
    """By setting, a list of values, or a range such as '0.9..0.99' or '1e-5..1e-2:log'."""
    trials: Annotated[Count, Field(ge=1, le=MAX_RUNS)] | None = None
    """Draw this many combinations at random, in place of the grid."""
    early_stopping: bool = True
    """In a search, stop the poorer half of the trials at a quarter of the budget, and again at half."""
    parallel: Annotated[Count, Field(ge=1, le=MAX_RUNS)] | None = None
    """The most runs at once. Default: as many as there are CPUs for."""

    def unused(self) -> dict[str, str]:
        return {} if self.trials else {"early_stopping": "without trials"}

    @property
    def stops_early(self) -> bool:
        return bool(self.trials and self.early_stopping)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def draw(self, generator: np.random.Generator) -> float:
        low, high = float(self.low), float(self.high + self.is_whole)
        value = (
            math.exp(generator.uniform(*np.log([low, high]))) if self.is_log else generator.uniform(low, high)
        )
        if self.is_whole:
            return int(min(max(math.floor(value), self.low), self.high))
        # Few digits, so that a trial's name can be read and typed.
        scale = min(value, high - low) if self.is_log else high - low
        return float(min(max(round(value, 2 - math.floor(math.log10(scale))), low), high))


Space = dict[str, list[Any] | Range]


def is_range(text: Any) -> bool:
    return isinstance(text, str) and bool(_RANGE.fullmatch(text))


def setting_name(name: str) -> str:
    """In its usual spelling, except for the key of a table, as in `env_args.gridSize`."""
    setting, dot, key = name.partition(".")
    return spell(setting) + dot + key.strip()


def read_space(config: SweepConfig, whole: Mapping[str, bool]) -> Space:
    """`whole` says of each declared setting whether it takes only whole numbers."""
    space: Space = {}
    for written, values in flattened(config.vary).items():
        name = setting_name(written)
        if name in _NOT_VARIED:
            raise ConfigError(f"{name} cannot be varied. {_NOT_VARIED[name]}.")
        if name in space:
            raise ConfigError(f"{name} is varied twice. Give all its values at once.")
        if is_range(values):
            if not config.trials:
                raise ConfigError(f"{name} = {values} is a range. Say how many draws to make, with trials.")
            space[name] = _read_range(name, values, whole.get(name))
        elif (
            isinstance(values, Iterable)
            and not isinstance(values, str | Mapping | set)
            and (listed := [*values])
        ):
            space[name] = [None if isinstance(value, dict) and value == NONE else value for value in listed]
        else:
            raise ConfigError(
                f"To vary {name}, give a list of values, or a range such as '0.9..0.99', not {values!r:.60}."
            )
    if config.trials and not space:
        raise ConfigError("trials has no effect without vary. Say what to search, or give seeds.")
    return space


def _read_range(name: str, text: str, is_whole: bool | None) -> Range:
    def refusal(why: str) -> ConfigError:
        return ConfigError(f"The range {name} = {text} will not do: {why}.")

    parts = _RANGE.fullmatch(text)
    assert parts is not None
    try:
        low, high = read_number(parts[1]), read_number(parts[2])
    except ValueError as error:
        raise refusal(f"each end {error}") from None
    if parts[3] not in (None, "log"):
        raise refusal("only ':log' may follow it")
    if max(abs(low), abs(high)) > LARGEST:
        raise refusal(f"its ends must lie between -{LARGEST:g} and {LARGEST:g}")
    if low >= high:
        raise refusal("it must rise")
    if float(low) == float(high):
        raise refusal("its ends are too close for a float to tell apart")
    if parts[3] and low <= 0:
        raise refusal("a log scale must begin above 0")
    are_whole = type(low) is type(high) is int
    if is_whole and not are_whole:
        raise refusal("its ends must be whole numbers")
    if is_whole is None:  # An env's argument has no declaration, so it goes by how the ends are written.
        is_whole = are_whole and "." not in parts[1] + parts[2]
    return Range(low, high, bool(parts[3]), is_whole)


def combinations(space: Space, trials: int | None, seed: int) -> list[dict[str, Any]]:
    """The grid, or `trials` distinct draws if the space has that many. More trials keep the earlier draws."""
    if trials is None:
        lists = [values for values in space.values() if isinstance(values, list)]
        if (size := math.prod(map(len, lists))) > MAX_RUNS:
            raise ConfigError(f"The grid has {size:,} combinations. Vary less, or draw some with trials.")
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]
    generators = {name: derive_generator(seed, "sweep", name) for name in space}
    drawn: dict[tuple[Any, ...], dict[str, Any]] = {}
    for _ in range(100 * trials):
        picks = {
            name: values.draw(generators[name])
            if isinstance(values, Range)
            else generators[name].choice(len(values))
            for name, values in space.items()
        }
        drawn[tuple(picks.values())] = {
            name: values[int(picks[name])] if isinstance(values, list) else picks[name]
            for name, values in space.items()
        }
        if len(drawn) == trials:
            break
    return list(drawn.values())
