"""From the env's own actions back to a policy's: the inverse of `decode`."""

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.actions import Choices, Continuous
from covey.actors.spaces.observations import BadValue, require
from covey.common.state import Array

_ROUNDING = 1e-6
"""Relative. A bound that went through float32 is still the bound."""


class PastItsBounds(BadValue):
    """An action that clipping would mend."""


def encode_choices(choices: Choices, actions: Array, masks: Array | None, field: str) -> Array:
    """Indices from 0: [rows] for one dimension, and otherwise [rows, dimensions]."""
    flat = actions.reshape(len(actions), -1)
    indices: Array = flat.astype(np.float64) - choices.start.ravel()
    inside = (indices >= 0) & (indices < choices.sizes) & (indices == np.rint(indices))
    require(inside, field, f"is outside {choices.space}", flat)
    indices = indices.astype(np.int64)
    if masks is not None:
        legal = np.take_along_axis(masks, indices + choices.offsets, axis=1)
        require(legal, field, "is illegal by its row's action_mask", flat)
    return indices[:, 0] if len(choices.sizes) == 1 else indices


class BoxScale:
    """Between the env's units and the policy's, without clipping. Actions are [rows, size]."""

    def __init__(self, actions: Continuous) -> None:
        self._space: spaces.Box = actions.space
        self._low, self._high, self._middle, reach = (
            array.ravel() for array in (actions.low, actions.high, actions.middle, actions.reach)
        )
        self._reach = np.where(reach > 0, reach, 1.0)
        self._is_whole = actions.space.low.dtype.kind != "f"
        self.log_volume = float(np.log(self._reach).sum())
        """Added to a log-density in the env's units, it gives the one in the policy's units."""

    def to_env(self, actions: Array) -> Array:
        scaled: Array = self._middle + self._reach * actions
        return scaled

    def to_policy(self, actions: Array, dtype: type = np.float32) -> Array:
        scaled: Array = ((actions - self._middle) / self._reach).astype(dtype)
        return scaled

    def clipped(self, actions: Array) -> Array:
        return actions.clip(self._low, self._high)

    def require_inside(self, actions: Array, field: str) -> None:
        slack, problem = _ROUNDING * np.abs(actions), f"is outside {self._space}"
        inside = (actions >= self._low - slack) & (actions <= self._high + slack)
        require(inside, field, problem, actions, PastItsBounds)
        if self._is_whole:
            require(actions == np.rint(actions), field, problem, actions)

    def require_origin(self, samples: Array, actions: Array, field: str) -> None:
        clipped = np.clip(np.rint(samples) if self._is_whole else samples, self._low, self._high)
        tolerance = max(_ROUNDING, 0 if self._is_whole else float(np.finfo(self._space.low.dtype).eps))
        is_origin = np.isclose(clipped, actions, rtol=tolerance, atol=tolerance)
        require(is_origin, field, "does not give its row's action when clipped to the bounds", samples)

    def may_be_clipped(self, actions: Array) -> Array:
        """[rows]: whether the action may be a clipped or rounded form of the sample that was drawn."""
        slack = _ROUNDING * np.abs(actions)
        at_bound = (actions <= self._low + slack) | (actions >= self._high - slack)
        hidden: Array = np.any(at_bound | self._is_whole, axis=1)
        return hidden
