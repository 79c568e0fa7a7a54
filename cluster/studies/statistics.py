"""Means over seeds, of scores and of curves."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_POINTS = 100
"""A longer curve is averaged in this many stretches."""


class Curve(NamedTuple):
    x: Floats
    y: Floats

    @classmethod
    def of(cls, points: Mapping[int, float]) -> "Curve":
        return cls(np.array(list(points), float), np.array(list(points.values()), float))


class Band(NamedTuple):
    x: Floats
    mean: Floats
    error: Floats
    """The standard error of the mean; 0 for one curve."""


def t_quantile(probability: float, freedom: int) -> float:
    """An upper quantile of Student's t. If t = sqrt(freedom) tan(a), a has density cos(a)^(freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum([0, *np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp((2 * probability - 1) * mass[-1], mass, edges))


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The 95% confidence interval of the mean. With few seeds, a bootstrap's would be far too narrow."""
    if len(values) < 2:
        return None
    half = t_quantile(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def thinned(curve: Curve) -> Curve:
    stretches = np.array_split(np.stack(curve), min(MAX_POINTS, len(curve.x)), axis=1)
    return Curve(*np.array([stretch.mean(axis=1) for stretch in stretches]).T)


def band(curves: Sequence[Curve], are_finished: bool) -> Band:
    """Every curve counts at every point, so that the mean never jumps when one begins or ends.

    A finished run keeps its last value until the others end. Unfinished ones end with the shortest.
    """
    end = (max if are_finished else min)(curve.x[-1] for curve in curves)
    start = min(end, max(curve.x[0] for curve in curves))
    x = np.unique(np.concatenate([curve.x for curve in curves]).clip(start, end))
    values = np.array([np.interp(x, *curve) for curve in curves])
    spread = values.std(axis=0, ddof=1) if len(curves) > 1 else np.zeros_like(x)
    return Band(x, values.mean(axis=0), spread / math.sqrt(len(curves)))
