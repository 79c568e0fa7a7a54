"""How the seats that are not being learned from get their actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from covey.actors.envs.adapters.masks import INFO, METHOD, mask_in, mask_path
from covey.actors.envs.agents.games import BrokenRule, View
from covey.actors.envs.agents.roster import Roster
from covey.actors.spaces.actions import MASK, Actions, Choices
from covey.actors.spaces.composite import actions_of
from covey.actors.spaces.observations import BadValue
from covey.common.errors import ConfigError
from covey.common.state import Array

TEAMMATE, OPPONENT, SNAPSHOT = "teammate", "opponent", "earlier"
"""Roles. In self-play, the opponent is the newest policy, and `SNAPSHOT` one from the pool, with that id."""


@dataclass(slots=True)
class Decision:
    """An action that is wanted. Whoever chooses it fills in `action`, and `memory` if it has one."""

    game: int
    seat: int
    role: str
    observation: Any
    legal: Array | None
    reward: float
    """Since the seat's last action."""
    generator: np.random.Generator
    memory: Array | None
    action: Any = None
    """Packed, as envs log it."""


class Others(Protocol):
    snapshot_share: float
    """Of the games whose opponent has the role `SNAPSHOT`."""

    def choose(self, decisions: Sequence[Decision], games: int) -> None:
        """`games` is the number of envs in the batch."""


class RandomPlay:
    """Uniform among the legal actions."""

    snapshot_share = 0.0

    def __init__(self, roster: Roster) -> None:
        self._actions = [actions_of(space) for space in roster.action_spaces]

    def choose(self, decisions: Sequence[Decision], games: int = 1) -> None:
        for decision in decisions:
            actions, legal = self._actions[decision.seat], decision.legal
            chosen = random_actions(actions, None if legal is None else legal[None], 1, decision.generator)
            decision.action = actions.pack(chosen)[0]


def random_actions(
    actions: Actions, legal: Array | None, count: int, generator: np.random.Generator
) -> Array:
    """In the form that a policy gives."""
    pieces = [
        _random_part(part.actions, True if legal is None else legal[:, part.outputs], count, generator)
        for part in actions.parts
    ]
    return actions.join(pieces)


def _random_part(actions: Actions, legal: Array | bool, count: int, generator: np.random.Generator) -> Array:
    if not isinstance(actions, Choices):
        return generator.uniform(-1, 1, (count, actions.size)).astype(np.float32)
    scores = (1 + generator.random((count, actions.size))) * legal
    return np.stack([part.argmax(1) for part in np.split(scores, actions.offsets[1:], axis=1)], axis=1)


class Masks:
    """Reads each seat's mask: where the run says, or else from its observation or its info."""

    def __init__(self, roster: Roster, origin: str, use_mask: bool) -> None:
        if origin == METHOD:
            raise ConfigError(
                f"action_mask_from = '{METHOD}' does not work with PettingZoo envs, which give each agent's "
                "mask in its observation or its info. Leave it out."
            )
        self._roster, self._use_mask = roster, use_mask
        self._choices = [actions_of(space).choices for space in roster.action_spaces]
        self._paths = []
        for seat, space in enumerate(roster.observation_spaces):
            is_like_learner = space == roster.observation_spaces[roster.learners[0]]
            own = origin if is_like_learner and origin != INFO else default_origin(roster, seat)
            self._paths.append(None if own == INFO else mask_path(space, own))

    def given(self, seat: int, view: View, is_opponent: bool = False) -> Any:
        """As the env gives it, or None. An opponent keeps its mask if the run has switched masks off."""
        if not (self._use_mask or (is_opponent and self._choices[seat])):
            return None
        if (path := self._paths[seat]) is None:
            return view.info.get(MASK) if isinstance(view.info, Mapping) else None
        try:
            return mask_in(view.observation, path)
        except (KeyError, IndexError, TypeError):
            raise BrokenRule(f"the observation of {self._roster.agents[seat]!r} lacks its mask") from None

    def legal(self, seat: int, view: View, is_opponent: bool = True) -> Array | None:
        """One flag for each choice."""
        mask, choices, agent = (
            self.given(seat, view, is_opponent),
            self._choices[seat],
            self._roster.agents[seat],
        )
        if mask is None:
            return None
        if choices is None:
            raise ConfigError(f"{agent!r} has Box actions, to which no mask applies. Pass --no-action-mask.")
        try:
            legal = choices.read_mask(mask)
            choices.check_masks(legal[None])
        except BadValue as bad:
            raise BrokenRule(f"for {agent!r}, {bad}") from None
        return legal


def default_origin(roster: Roster, seat: int) -> str:
    """PettingZoo's classic games have the mask in the observation, and others in info."""
    keys = getattr(roster.observation_spaces[seat], "spaces", None)
    return "observation" if isinstance(keys, Mapping) and MASK in keys else INFO
