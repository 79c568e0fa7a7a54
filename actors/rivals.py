"""The opponents of a game: for each seat, a league of policies from which each game draws one."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from covey.actors.envs.agents.others import Decision, Others
from covey.actors.envs.agents.roster import Roster
from covey.actors.scripted import Scripted


class Chooser(Protocol):
    def choose(self, decisions: Sequence[Decision], first: int, games: int, roster: Roster) -> None:
        """Fills in the decisions, which are of a slice that begins at env `first` of so many `games`."""


class ScriptedContestant:
    def __init__(self, policy: Scripted) -> None:
        self._policy, self._playing = policy, dict[tuple[int, int], Scripted]()
        self._at_first, self._looks = policy.digests(), 0

    def choose(self, decisions: Sequence[Decision], first: int, games: int, roster: Roster) -> None:
        for decision in decisions:
            place, actions = (decision.game, decision.seat), roster.actions[decision.seat]
            if decision.is_first or place not in self._playing:
                self._playing[place] = self._policy.begin()
            chosen = self._playing[place].choose(
                decision.observation, decision.legal, actions, decision.generator
            )
            decision.action = actions.pack(chosen)[0]

    def audit(self) -> list[str]:
        """Call after each round. Returns why a run against it is not exact. It looks ever more seldom."""
        self._looks += 1
        if self._looks.bit_count() > 1:
            return []
        changed = [
            name for name, digest in self._policy.digests().items() if self._at_first.get(name) != digest
        ]
        return [
            f"the opponent keeps state in {name}, which no checkpoint holds. Let it go by the observation, "
            "and draw from a parameter named rng"
            for name in ([self._policy.name] if self._policy.has_state else changed[:1])
        ]


class Rivals:
    def __init__(self, leagues: Mapping[int, Sequence[str]], players: Mapping[str, Chooser]) -> None:
        """`leagues` has names, by seat. A seat without any, or a name without a player, acts at random."""
        self._leagues, self.players = leagues, dict(players)

    def choose(self, decisions: Sequence[Decision], first: int, games: int, roster: Roster) -> None:
        groups: dict[int, list[Decision]] = {}
        order = ["", *self.players]
        for decision in decisions:
            league = self._leagues.get(decision.seat) or [""]
            name = league[decision.lot % len(league)]
            groups.setdefault(order.index(name) if name in order else 0, []).append(decision)
        # A game's seats share a generator, so they draw in an order that the other games cannot change.
        for place, own in sorted(groups.items()):
            if place:
                self.players[order[place]].choose(own, first, games, roster)
            else:
                Others(roster).choose(own, games)

    def audit(self) -> list[str]:
        scripted = (one for one in self.players.values() if isinstance(one, ScriptedContestant))
        return [reason for one in scripted for reason in one.audit()]
