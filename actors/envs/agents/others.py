"""How the seats that are not being learned from get their actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.actors.envs.adapters.masks import INFO, METHOD, mask_path
from covey.actors.envs.agents.games import BrokenRule, View
from covey.actors.envs.agents.roster import Roster
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.nesting import value_at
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
    lot: int
    """A random number that stays the same throughout the game."""
    is_first: bool
    """Whether it is the first of its agent's episode."""
    action: Any = None
    """Packed, as envs log it."""


class Others:
    """Plays the other seats: at random, unless a subclass has a policy for them."""

    def __init__(self, roster: Roster, snapshot_share: float = 0.0) -> None:
        """`snapshot_share` is of the games whose opponent has the role `SNAPSHOT`."""
        self._roster, self.snapshot_share = roster, snapshot_share

    def choose(self, decisions: Sequence[Decision], games: int) -> None:
        """`games` is the number of envs in the batch."""
        for decision in decisions:
            actions = self._roster.actions[decision.seat]
            decision.action = actions.pack(actions.random(decision.legal, 1, decision.generator))[0]


class Masks:
    """Reads each seat's mask: where the run says, or else from its observation or its info."""

    def __init__(self, roster: Roster, origin: str, use_mask: bool) -> None:
        if origin == METHOD:
            raise ConfigError(
                f"action_mask_from = '{METHOD}' does not work with PettingZoo envs, which give each agent's "
                "mask in its observation or its info. Leave it out."
            )
        self._roster, self._use_mask = roster, use_mask
        self._choices = [actions.choices for actions in roster.actions]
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
            return value_at(view.observation, path)
        except (KeyError, IndexError, TypeError):
            raise BrokenRule(f"the observation of {self._roster.agents[seat]!r} lacks its mask") from None

    def legal(self, seat: int, view: View, is_opponent: bool = True) -> Array | None:
        """One flag for each choice."""
        if (mask := self.given(seat, view, is_opponent)) is None:
            return None
        choices, agent = self._choices[seat], self._roster.agents[seat]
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
