"""Policies in the seats that are not being learned from: teammates and opponents."""

from collections.abc import Mapping, Sequence

import numpy as np

from covey.actors.envs.agents.games import BrokenRule
from covey.actors.envs.agents.others import OPPONENT, Decision, Others
from covey.actors.envs.agents.roster import SELF, Roster, with_id
from covey.actors.player import Player
from covey.actors.policies.policy import Policy
from covey.actors.rivals import Chooser, Rivals
from covey.actors.spaces.actions import MASK
from covey.actors.spaces.observations import BadValue
from covey.common.state import Array, Columns

EPSILON = 0.05
"""How often DQN acts at random when it samples, as in `policy.act`."""


class Contestant:
    """A policy as it plays other seats, for as long as its weights stay the same."""

    def __init__(self, policy: Policy, agent_id: bool, epsilon: Array | float | None = EPSILON) -> None:
        """`epsilon` may be one for each env. With None the policy is greedy, and else it samples."""
        self._player, self._agent_id, self._epsilon = Player(policy), agent_id, epsilon

    def choose(self, decisions: Sequence[Decision], first: int, games: int, roster: Roster) -> None:
        # Each decision has a fixed row in a batch of a fixed size, so its bits do not depend on the others.
        width = 1 if roster.is_turn_based else len(roster.agents)
        rows = [(first + decision.game) * width + decision.seat % width for decision in decisions]
        player, size = self._player, games * width
        inputs = self._inputs(decisions, rows, size, roster)
        if player.has_memory:
            self._recall(decisions, rows, size)
        noise = None
        if self._epsilon is not None:
            normal = np.zeros((size, player.policy.noise_size), np.float32)
            for row, decision in zip(rows, decisions, strict=True):
                decision.generator.standard_normal(dtype=np.float32, out=normal[row])
            noise = player.explore(normal, np.broadcast_to(self._epsilon, games).repeat(width))
        packed = player.policy.spaces.actions.pack(player.act(inputs, noise).action)
        for row, decision in zip(rows, decisions, strict=True):
            decision.action = packed[row]
            decision.memory = None if player.memory is None else player.memory[row]

    def _inputs(self, decisions: Sequence[Decision], rows: list[int], size: int, roster: Roster) -> Columns:
        spaces = self._player.policy.spaces
        inputs = spaces.empty(size)
        by_row = dict(zip(rows, decisions, strict=True))
        try:
            for row, decision in by_row.items():
                seen = (
                    with_id(decision.observation, decision.seat) if self._agent_id else decision.observation
                )
                for name, part in spaces.parts.items():
                    inputs[name][row] = part.read(seen)
                if decision.legal is not None:
                    if MASK not in inputs:  # A policy that was trained without masks can still take them.
                        inputs[MASK] = np.ones((size, spaces.choices.size), np.bool_)
                    inputs[MASK][row] = decision.legal
            spaces.check(inputs)
        except BadValue as bad:
            guilty = by_row[row if bad.row is None else bad.row]
            raise BrokenRule(f"for {roster.agents[guilty.seat]!r}, {bad}", guilty.game) from None
        return inputs

    def _recall(self, decisions: Sequence[Decision], rows: list[int], size: int) -> None:
        player, rewards = self._player, np.zeros(size)
        player.memory = None
        memory = np.array(player.memory_of(size))
        for row, decision in zip(rows, decisions, strict=True):
            if decision.memory is not None:
                memory[row], rewards[row] = decision.memory, decision.reward
        player.memory = memory
        player.reward(rewards)


def contestant_for(policy: Policy, roster: Roster, epsilon: Array | float | None = EPSILON) -> Chooser:
    """If it is several policies, each takes the seats of its own agents."""
    agent_id, by_agent = roster.seating.agent_id, getattr(policy, "by_agent", None)
    if not roster.groups or by_agent is None:
        return Contestant(policy, agent_id, epsilon)
    return Rivals(
        {seat: [name] for name, seats in roster.groups.items() for seat in seats},
        {
            name: Contestant(by_agent[roster.names[seats[0]]], agent_id, epsilon)
            for name, seats in roster.groups.items()
        },
    )


class PolicyMapping(Others):
    """Which policy plays each role. A role without one is played at random."""

    def __init__(
        self, roster: Roster, snapshot_share: float = 0.0, place: tuple[int, int] | None = None
    ) -> None:
        """For a slice, `place` has the index of its first env and the size of the whole batch."""
        super().__init__(roster, snapshot_share)
        self._place = place
        self.roles: dict[str, Chooser] = {}
        self.ids: dict[str, str] = {}
        """By role, the id of the policy that `seat` gives it."""
        self.frozen: dict[str, Policy] = {}
        """By id, the policies that `seat` gives their weights."""

    def seat(self, learning: Policy, weights: Mapping[str, Columns], epsilon: Array) -> None:
        """Fill the roles for one rollout. The learning policy stands in for any that has no weights yet."""
        own, playing = contestant_for(learning, self._roster, epsilon), {}
        for name in self.frozen.keys() & weights.keys():
            self.frozen[name].set_weights(weights[name])
            playing[name] = contestant_for(self.frozen[name], self._roster, epsilon)
        self.roles |= {role: playing.get(name, own) for role, name in self.ids.items()}
        if OPPONENT not in self.ids and isinstance(rivals := self.roles.get(OPPONENT), Rivals):
            rivals.players[SELF] = own

    def audit(self) -> list[str]:
        """Call after each round. Returns why a run against the opponents is not exact."""
        return rivals.audit() if isinstance(rivals := self.roles.get(OPPONENT), Rivals) else []

    def choose(self, decisions: Sequence[Decision], games: int) -> None:
        groups: dict[Chooser | None, list[Decision]] = {}
        for decision in decisions:
            groups.setdefault(self.roles.get(decision.role), []).append(decision)
        for contestant, own in groups.items():
            if contestant is None:
                super().choose(own, games)
            else:
                contestant.choose(own, *(self._place or (0, games)), self._roster)
