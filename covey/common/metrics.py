"""Users' own metrics: what they are given, and how their values are gathered."""

import logging
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, get_args

import numpy as np

from covey.common.errors import ConfigError, suggest
from covey.common.secrets import scrubbed

log = logging.getLogger("covey")

Scope = Literal["update", "action", "episode"]
Tally = dict[str, tuple[float, float] | str]
"""By name, a sum and its weight, or the latest text."""


@dataclass(frozen=True)
class Transition:
    """What an `action` metric is given at each step, and an `episode` metric at the last one."""

    action: Any
    observation: Any
    """The one that the action led to."""
    reward: float
    info: Mapping[str, Any]


@dataclass(frozen=True)
class Metric:
    """A number or a text of the user's own. Numbers are averaged over a report; None is left out.

    `measure` is given a `Transition`, or in the `update` scope an `Update`. Without it, the metric is
    the entry of the env's `info` that has its name.
    """

    name: str
    scope: Scope = "episode"
    measure: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.scope not in get_args(Scope):
            raise ConfigError(f"A metric's scope is 'update', 'action' or 'episode', not {self.scope!r}.")
        if self.scope == "update" and self.measure is None:
            raise ConfigError(f"An update has no info, so the metric '{self.name}' needs a measure function.")


class _InfoEntry:
    """Reads an entry of `info`, where dots lead into nested dicts. It warns if episodes never have it."""

    PATIENCE = 10

    def __init__(self, key: str) -> None:
        self._key, self._misses, self._is_seen = key, 0, False

    def __call__(self, last: Transition) -> Any:
        value = last.info.get(self._key)
        if value is None:
            value = last.info
            for key in self._key.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
        self._is_seen |= value is not None
        self._misses += value is None
        if self._misses == self.PATIENCE and not self._is_seen:
            log.warning(
                "So far no episode has ended with '%s' in its info (info_metrics).%s",
                self._key,
                suggest(self._key, map(str, last.info)),
            )
        return value


def metrics_of_info(keys: Iterable[str], others: Iterable[Metric] = ()) -> list[Metric]:
    """For the setting `info_metrics`. Names that `others` already have are left out."""
    taken = {metric.name for metric in others}
    return [Metric(key, "episode", _InfoEntry(key)) for key in dict.fromkeys(keys) if key not in taken]


def tally_of(numbers: Mapping[str, SupportsFloat]) -> Tally:
    """The finite numbers as a tally, each with a weight of 1."""
    return {tag: (number, 1) for tag, value in numbers.items() if math.isfinite(number := float(value))}


def add_to(tally: Tally, more: Mapping[str, tuple[float, float] | str]) -> None:
    for name, value in more.items():
        old = tally.get(name)
        if isinstance(old, tuple) and isinstance(value, tuple):
            value = (old[0] + value[0], old[1] + value[1])
        tally[name] = value


def means(tally: Tally) -> dict[str, float | str]:
    return {
        name: value if isinstance(value, str) else value[0] / value[1]
        for name, value in tally.items()
        if isinstance(value, str) or value[1]
    }


class Gauges:
    """Takes the measurements. A metric that raises is reported and dropped, and training goes on."""

    def __init__(self, metrics: Iterable[Metric], scopes: tuple[Scope, ...], prefix: str) -> None:
        self.metrics = [metric for metric in metrics if metric.scope in scopes]
        self._prefix = prefix
        self._tally: Tally = {}

    def watch(
        self, action: Any, observation: Any, reward: float, ended: bool, info: Mapping[str, Any]
    ) -> None:
        self.measure(Transition(action, observation, reward, info), skip=None if ended else "episode")

    def measure(self, subject: Any, skip: Scope | None = None) -> None:
        for metric in self.metrics:
            if metric.scope == skip:
                continue
            try:
                value = metric.measure(subject) if metric.measure else subject.info.get(metric.name)
                if isinstance(value, str):
                    self._tally[self._prefix + metric.name] = scrubbed(value)
                elif value is not None:
                    number = value if isinstance(value, numbers.Real | np.bool_) else value.item()
                    add_to(self._tally, {self._prefix + metric.name: (float(number), 1)})
            except Exception:
                log.warning("The metric '%s' raised, and is no longer measured.", metric.name, exc_info=True)
                self.metrics = [other for other in self.metrics if other is not metric]

    def take(self) -> Tally:
        tally, self._tally = self._tally, {}
        return tally
