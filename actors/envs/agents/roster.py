"""Who plays in a PettingZoo env, and who of them learns. A *seat* is a place in its `possible_agents`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from covey.actors.envs.agents.groups import Pair, Share, joint_spaces
from covey.actors.envs.agents.zoo import is_turn_based
from covey.actors.spaces.actions import Actions
from covey.actors.spaces.composite import actions_of
from covey.common.errors import ConfigError, suggest

AGENT_ID = "agent_id"
"""The key under which an observation says whose it is."""
STATE = "state"
"""The input that holds the env's `state()`, for a central critic."""
RANDOM, SELF = "random", "self"


@dataclass(frozen=True)
class Seating:
    """What the user has said about the agents."""

    train_agents: Sequence[str] = ()
    has_opponent: bool = False
    agent_id: bool = False
    with_state: bool = False
    policies: Sequence[tuple[str, Sequence[str]]] = ()
    """Each one's name, and its agents by name or prefix."""
    groups_unlike: bool = False
    """Whether the other learning agents get a policy for each kind of spaces."""


@dataclass(frozen=True)
class Roster:
    agents: tuple[Any, ...]
    observation_spaces: tuple[gym.Space[Any], ...]
    action_spaces: tuple[gym.Space[Any], ...]
    is_turn_based: bool
    seating: Seating

    @classmethod
    def of(cls, game: Any, name: str, seating: Seating) -> "Roster":
        agents = tuple(getattr(game, "possible_agents", ()))
        if not agents or len(set(map(str, agents))) < len(agents):
            raise ConfigError(f"{name} has to list each agent that can ever play, once, in possible_agents.")
        found = (
            tuple(_space_of(game, name, kind, agent) for agent in agents)
            for kind in ("observation_space", "action_space")
        )
        return cls(agents, next(found), next(found), is_turn_based(game), seating)

    def __post_init__(self) -> None:
        for first, *others in self.groups.values() or [self.learners]:
            unlike = {seat: how for seat in others if (how := self.difference(seat, *self.spaces_of(first)))}
            for seat, difference in unlike.items():
                alike = [self.names[one] for one in (first, *others) if one not in unlike]
                raise ConfigError(
                    f"{self.names[seat]} and {self.names[first]} would share one policy, but the first has "
                    f"{difference} of the second. Pick like agents, such as {' '.join(alike)}."
                )
        if self.seating.has_opponent and not (self.opponents or self.groups):
            raise ConfigError(
                f"No agent is left for an opponent, since {', '.join(self.names)} would all learn. Name "
                "fewer in train_agents, or none for the seats to be taken in turn."
            )

    def spaces_of(self, seat: int) -> tuple[gym.Space[Any], gym.Space[Any]]:
        return self.observation_spaces[seat], self.action_spaces[seat]

    def difference(self, seat: int, *theirs: gym.Space[Any]) -> str | None:
        """How a seat's observation and action spaces differ from these."""
        pairs = zip(("observation", "action"), self.spaces_of(seat), theirs, strict=True)
        unlike = (f"the {kind} space {own}, not the {other}" for kind, own, other in pairs if own != other)
        return next(unlike, None)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.agents))

    @cached_property
    def actions(self) -> tuple[Actions, ...]:
        return tuple(map(actions_of, self.action_spaces))

    @cached_property
    def seats(self) -> dict[Any, int]:
        return {agent: seat for seat, agent in enumerate(self.agents)}

    @cached_property
    def learners(self) -> tuple[int, ...]:
        """The seats that the learning policy can take."""
        chosen = {seat for given in self.seating.train_agents for seat in self.seats_named(given)}
        return tuple(sorted(chosen or range(len(self.agents))))

    def seats_named(self, given: str) -> list[int]:
        """A whole name is no prefix, or agent_1 would bring agent_10 along."""
        if given in self.names:
            return [self.names.index(given)]
        if not (seats := [seat for seat, name in enumerate(self.names) if name.startswith(given)]):
            raise ConfigError(
                f"No agent's name is or begins with '{given}'.{suggest(given, self.names)} "
                f"The agents are {', '.join(self.names)}."
            )
        return seats

    @cached_property
    def groups(self) -> dict[str, tuple[int, ...]]:
        """By name, the seats of each learning policy. Empty if there is only one."""
        groups, rest = dict[str, tuple[int, ...]](), list(self.learners)
        for name, agents in self.seating.policies:
            groups[name] = tuple(sorted({seat for given in agents for seat in self.seats_named(given)}))
            if not groups[name]:
                raise ConfigError(f"The policy '{name}' has no agents. Name some, or leave agents out.")
            for seat in set(groups[name]).difference(rest):
                why = "has another policy too" if seat in self.learners else "is not among train_agents"
                raise ConfigError(f"{self.names[seat]} has the policy '{name}', but {why}.")
            rest = [seat for seat in rest if seat not in groups[name]]
        while rest and self.seating.groups_unlike:
            alike = [seat for seat in rest if not self.difference(seat, *self.spaces_of(rest[0]))]
            stem = self.names[alike[0]].rstrip("0123456789_-. ")
            is_apt = stem and stem not in groups and self.seats_named(stem) == alike
            groups[stem if is_apt else self.names[alike[0]]] = tuple(alike)
            rest = [seat for seat in rest if seat not in alike]
        if len(groups) == 1 and self.seating.policies:
            raise ConfigError(f"'{min(groups)}' is the only policy. Put its settings at the top.")
        return groups if len(groups) > 1 else {}

    @cached_property
    def group_of(self) -> dict[int, int]:
        """By seat, the place of its policy among the `groups`."""
        return {seat: place for place, seats in enumerate(self.groups.values()) for seat in seats}

    @cached_property
    def shares(self) -> dict[int, Share]:
        """By seat, its policy's part of the `policy_spaces`. Empty if there is only one policy."""
        shares = [Share(self.policy_spaces, place) for place in range(len(self.groups))]
        return {seat: shares[place] for seat, place in self.group_of.items()}

    @cached_property
    def is_each_for_itself(self) -> bool:
        """Whether the policy takes one seat after another, and an opponent all the rest."""
        is_contest = self.is_turn_based or self.seating.has_opponent
        return is_contest and not (self.seating.train_agents or self.groups) and len(self.agents) > 1

    @cached_property
    def opponents(self) -> tuple[int, ...]:
        """The seats that an opponent can take."""
        is_any = self.is_each_for_itself
        return tuple(seat for seat in range(len(self.agents)) if is_any or seat not in self.learners)

    @property
    def team_size(self) -> int:
        """How many agents of one env learn at the same time. Each counts as one of an actor's envs."""
        return 1 if self.is_turn_based or self.is_each_for_itself else len(self.learners)

    @property
    def default_opponent(self) -> str | None:
        is_contest = self.is_each_for_itself or (self.groups and self.is_turn_based)
        return RANDOM if self.opponents and not self.is_each_for_itself else SELF if is_contest else None

    def learning_in(self, game: int, against_pool: bool = False) -> tuple[int, ...]:
        """The seats whose transitions are learned from in a game of that number."""
        if self.team_size == 1:
            return (self.learners[game % len(self.learners)],)
        sides = list(self.groups.values())
        return sides[game % len(sides)] if sides and against_pool else self.learners

    def side_of(self, learning: tuple[int, ...], against_pool: bool = False) -> tuple[int, ...]:
        """Those seats and their teammates. Against the pool, each policy is a side."""
        if self.groups and against_pool:
            return list(self.groups.values())[self.group_of[learning[0]]]
        return learning if self.is_each_for_itself else self.learners

    def place_of(self, seat: int) -> int:
        """Of a learning seat, among its game's columns."""
        return self.learners.index(seat) if self.team_size > 1 else 0

    @property
    def policy_spaces(self) -> Pair:
        firsts = [seats[0] for seats in self.groups.values() or [self.learners]]
        pairs = [
            (space_with_id(observed, len(self.agents)) if self.seating.agent_id else observed, actions)
            for observed, actions in map(self.spaces_of, firsts)
        ]
        return joint_spaces(pairs) if self.groups else pairs[0]


def _space_of(game: Any, name: str, kind: str, agent: Any) -> gym.Space[Any]:
    try:
        space = getattr(game, kind)(agent)
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"{name} has to give a space from {kind}({agent!r}), but: {error!r}.") from error
    if not isinstance(space, gym.Space):
        raise ConfigError(f"{name}.{kind}({agent!r}) gave a {type(space).__name__}, not a Gymnasium space.")
    return space


def space_with_id(space: gym.Space[Any], agents: int) -> spaces.Dict:
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
    if AGENT_ID in parts:
        raise ConfigError(f"The observation has an entry '{AGENT_ID}' of its own. Leave --agent-id out.")
    return spaces.Dict([*parts.items(), (AGENT_ID, spaces.Discrete(agents))])


def with_id(observation: Any, seat: Any) -> dict[str, Any]:
    """A value of `space_with_id`."""
    return {
        **(observation if isinstance(observation, Mapping) else {"observation": observation}),
        AGENT_ID: seat,
    }
