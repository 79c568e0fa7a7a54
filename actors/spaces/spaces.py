"""All that a policy has to know about its environment, and its form as JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.actors.spaces.actions import MASK, Choices
from covey.actors.spaces.composite import actions_of
from covey.actors.spaces.observations import BadValue, Encoding, keys_of, parts_of
from covey.common.errors import ConfigError, suggest
from covey.common.state import Array, Columns, State


@dataclass(eq=False)
class Spaces:
    """An env's spaces. A policy's *inputs* are its observation parts by name, and the mask if any.

    The actor sees `policy_parts` of the `parts`, and a critic `critic_parts` besides.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    masked: bool = False
    frame_stack: int = 1
    encoding: Encoding = field(default_factory=Encoding)
    state_size: int = 0
    """That of the env's whole state, if a learner is to get it beside the inputs."""

    def __post_init__(self) -> None:
        frame_stack = self.frame_stack
        self.parts = {
            part.name: part for part in parts_of(self.observation_space, frame_stack > 1, self.encoding)
        }
        self.critic_parts = {name: one for name, one in self.parts.items() if self.encoding.hides(one.path)}
        self.policy_parts = {name: one for name, one in self.parts.items() if name not in self.critic_parts}
        self._require_groups()
        self.actions = actions_of(self.action_space, self.encoding.shift_actions)
        if self.masked and self.actions.choices is None:
            raise ConfigError(
                "The env gives info['action_mask'], which cannot apply to Box actions. "
                "Pass --no-action-mask to leave it out."
            )
        for name, part in self.parts.items():
            if frame_stack > 1 and part.shape[:1] != (frame_stack,):
                raise ConfigError(
                    f"frame_stack={frame_stack} declares that observations are stacks of {frame_stack} "
                    f"frames, but {name} has shape {part.shape}. Wrap the env in FrameStackObservation."
                )

    def _require_groups(self) -> None:
        keys = dict.fromkeys(key for part in self.parts.values() for key in keys_of(part.path))
        for key in self.encoding.critic_only:
            if key not in keys:
                has = f"has {', '.join(keys)}" if keys else "is one array. Make it a Dict"
                raise ConfigError(
                    f"critic_only names '{key}', which is no entry of the observation.{suggest(key, keys)} "
                    f"The observation {has}."
                )
        if not self.policy_parts:
            raise ConfigError("critic_only names the whole observation. Leave the actor at least one entry.")

    @property
    def choices(self) -> Choices:
        if self.actions.choices is None:
            raise BadValue(MASK, "cannot apply to Box actions")
        return self.actions.choices

    @property
    def inference_batch_size(self) -> int:
        """How many observations a pass without gradients should take, so that its memory stays small."""
        features = sum(math.prod(part.encoded_shape) for part in self.parts.values())
        return max(1, min(1_024, 2**22 // features))

    def empty(self, rows: int) -> Columns:
        """Inputs to write into. As they are, they pass the checks."""
        inputs = {name: np.zeros((rows, *part.shape), part.dtype) for name, part in self.parts.items()}
        for name, part in self.parts.items():
            if part.start is not None:
                inputs[name][:] = part.start
        if self.masked:
            inputs[MASK] = np.ones((rows, self.choices.size), np.bool_)
        return inputs

    def write(self, inputs: Columns, row: int, observation: Any, mask: Any, terminated: bool = False) -> None:
        """Copy one observation and its mask into a row of `empty`. A terminated one needs no mask."""
        for name, part in self.parts.items():
            inputs[name][row] = part.read(observation)
        self.write_mask(inputs, row, mask, terminated)

    def write_mask(self, inputs: Columns, row: int, mask: Any, terminated: bool) -> None:
        if terminated:
            return
        if self.masked:
            if mask is None:
                raise BadValue(MASK, "is missing from info, though the first reset gave one", row)
            inputs[MASK][row] = self.choices.read_mask(mask)
        elif mask is not None:
            raise BadValue(MASK, "is in info, but the first reset gave none; return it from reset too", row)

    def check(self, inputs: Columns) -> None:
        for name, part in self.parts.items():
            part.check(inputs[name])
        if MASK in inputs:
            self.choices.check_masks(inputs[MASK])

    def to_json(self) -> State:
        return {
            "observation_space": _describe(self.observation_space),
            "action_space": _describe(self.action_space),
            "masked": self.masked,
            "frame_stack": self.frame_stack,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Spaces":
        observations, actions = _build(saved["observation_space"]), _build(saved["action_space"])
        return cls(observations, actions, saved["masked"], saved["frame_stack"])

    def is_seen_in(self, other: "Spaces") -> bool:
        """Whether `other` observes just what these show the actor, and these have more for a critic."""
        ours, theirs = (
            {name: _describe(part.within(one.observation_space)) for name, part in one.policy_parts.items()}
            for one in (self, other)
        )
        return bool(self.critic_parts) and ours == theirs

    def require_same(self, other: "Spaces", fields: tuple[str, ...]) -> None:
        """Raise unless `other`, an env's spaces, agrees in `fields` with these, a run's."""
        ours, theirs = self.to_json(), other.to_json()
        for name in fields:
            if ours[name] != theirs[name]:
                raise ConfigError(
                    f"The env does not fit the run: {name} was {getattr(self, name)}, and is now "
                    f"{getattr(other, name)}. Use the env, env_args and wrappers that it was trained with."
                )


def _describe(space: spaces.Space[Any]) -> State:
    kind: State
    match space:
        case spaces.Dict():
            keys = (str(key) if isinstance(key, str) else int(key) for key in space.spaces)
            return {"type": "Dict", "spaces": [[key, _describe(space[key])] for key in keys]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [_describe(child) for child in space.spaces]}
        case spaces.Discrete():
            kind = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            kind = {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.Box():
            kind = {"type": "Box", "low": _bound(space.low), "high": _bound(space.high)}
        case _:
            kind = {"type": "MultiBinary"}
    return {**kind, "shape": list(space.shape or ()), "dtype": str(space.dtype)}


def _bound(bound: Array) -> list[Any]:
    """Flat, or one value if all are the same. JSON has no infinity, so that is a string."""
    values = bound.ravel()
    values = values[:1] if (values == values[:1]).all() else values
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def _build(saved: Mapping[str, Any]) -> spaces.Space[Any]:
    match saved["type"]:
        case "Dict":
            return spaces.Dict([(key, _build(child)) for key, child in saved["spaces"]])
        case "Tuple":
            return spaces.Tuple([_build(child) for child in saved["spaces"]])
        case "Discrete":
            return spaces.Discrete(saved["n"], start=saved["start"], dtype=saved["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(saved["nvec"], start=saved["start"], dtype=saved["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(saved["shape"])
        case "Box":
            low, high = (
                np.resize(np.array(saved[end], saved["dtype"]), saved["shape"]) for end in ("low", "high")
            )
            return spaces.Box(low, high, dtype=saved["dtype"])
    raise ValueError(f"unknown space type {saved['type']!r}")
