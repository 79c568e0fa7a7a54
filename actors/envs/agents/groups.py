"""Spaces that hold those of several policies, so that all their agents are columns of one batch.

An observation says which policy it is for, and has a blank in every other policy's place. An action has a
part for each policy, of which the agent's own counts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from covey.actors.spaces.actions import Actions, Choices
from covey.actors.spaces.composite import actions_of
from covey.actors.spaces.nesting import leaves, nest
from covey.common.state import Array

POLICY = "observation.policy"
"""The input that has the policy's place among them."""

Pair = tuple[gym.Space[Any], gym.Space[Any]]
"""An observation space and an action space."""


def joint_spaces(pairs: Sequence[Pair]) -> Pair:
    observed = [(str(place), space) for place, (space, _) in enumerate(pairs)]
    return (
        spaces.Dict([("policy", spaces.Discrete(len(pairs))), *observed]),
        spaces.Tuple([actions for _, actions in pairs]),
    )


class Share:
    """One policy's part of the joint spaces."""

    def __init__(self, joint: Pair, place: int) -> None:
        observed: Any = joint[0]
        acted: Any = joint[1]
        self.place, self._count = place, len(acted)
        self.observation_space, self.action_space = observed[str(place)], acted[place]
        self._actions: Actions = actions_of(self.action_space)
        own = [part for part in actions_of(acted).parts if part.path[0] == place]
        own.sort(key=lambda part: part.columns.start)
        self.columns = np.r_[*(part.columns for part in own)]
        """In a joint action."""
        self.flags = np.r_[0:0, *(part.outputs for part in own if isinstance(part.actions, Choices))]
        """In a joint mask."""
        self._blanks = {key: _blank(space) for key, space in observed.items()}

    def joint_observation(self, observation: Any) -> Mapping[str, Any]:
        return self._blanks | {"policy": self.place, str(self.place): observation}

    def joint_mask(self, mask: Any) -> tuple[Any, ...]:
        if mask is not None and self._actions.choices and len(self._actions.parts) > 1:
            legal = self._actions.choices.read_mask(mask)  # It may be flat, and a joint mask is nested.
            mask = self._actions.nest(
                [
                    part.actions.write_mask(legal[part.outputs])
                    if isinstance(part.actions, Choices)
                    else None
                    for part in self._actions.parts
                ]
            )
        return tuple(mask if place == self.place else None for place in range(self._count))

    def joint_name(self, name: str) -> str:
        """That of one of the policy's own observation parts."""
        return name.replace("observation", f"observation.{self.place}", 1)

    def own_actions(self, joint: Array) -> Array:
        """From [..., joint width], as the policy itself gives them."""
        own = joint[..., self.columns]
        if not isinstance(self._actions, Choices):
            return own
        return (own if self._actions.width > 1 else own[..., 0]).astype(np.int64)


def _blank(space: gym.Space[Any]) -> Any:
    each = leaves(space, "observation").values()
    return nest(space, (np.zeros(one.shape or (), one.dtype) + getattr(one, "start", False) for one in each))
