"""One episode of a PettingZoo env, parallel or turn-based, held to PettingZoo's rules."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from covey.actors.envs.agents.roster import Roster

LARGEST_REWARD = float(np.finfo(np.float32).max)
_FIVE = ("observations", "rewards", "terminations", "truncations", "infos")


class BrokenRule(Exception):
    """Whoever knows the env and the step words the full error."""

    def __init__(self, problem: str, game: int | None = None) -> None:
        """`game` is the env's index in its batch, if that is not the env that has just moved."""
        super().__init__(problem)
        self.game = game


class View(NamedTuple):
    """What an agent is shown. It may share the env's memory, until the next move."""

    observation: Any
    info: Any
    terminated: bool = False
    unpaid: float = 0.0
    """If the agent has ended, what it had earned since the reader last took that."""


@dataclass
class Ledger:
    """All that is kept of an episode from one move to the next. The lists of numbers are by seat."""

    moves: int
    returns: list[float]
    unpaid: list[float]
    """Earned since the reader last took it."""
    since_own_move: list[float]
    lengths: list[int]
    to_move: list[int]
    left: list[int]
    away: list[int] = field(default_factory=list)
    """Those that have left, and have been out of `env.agents` since."""
    comebacks: list[int] = field(default_factory=list)
    """A seat for each time that an agent has come back, for another episode of its own."""


class Game:
    """After `open` and each `move`, `waiting` has the seats that have to act, and `ended` those that left."""

    def __init__(self, roster: Roster, ledger: Ledger | None = None) -> None:
        self._roster, seats = roster, len(roster.agents)
        self.ledger = ledger or Ledger(0, [0.0] * seats, [0.0] * seats, [0.0] * seats, [0] * seats, [], [])
        self.waiting: dict[int, View] = {}
        self.ended: dict[int, View] = {}

    @property
    def moment(self) -> str:
        return f"at step {self.ledger.moves} of its episode" if self.ledger.moves else "at its reset"

    def open(self, env: Any, reset: Any) -> None:
        """`reset` is what the env's reset gave."""
        if self._roster.is_turn_based:
            self._find_turn(env)
        else:
            observations, infos = _dicts(reset, ("observations", "infos"), "reset")
            self._admit(env, observations, infos)
        self.ledger.to_move = list(self.waiting)

    def move(self, env: Any, actions: Mapping[int, Any]) -> None:
        """`actions` has one for each seat of `ledger.to_move`."""
        ledger, agents = self.ledger, self._roster.agents
        ledger.moves += 1
        self.waiting, self.ended = {}, {}
        for seat in ledger.to_move:
            ledger.lengths[seat] += 1
        if self._roster.is_turn_based:
            (seat,) = ledger.to_move
            ledger.since_own_move[seat] = 0.0
            self._take_turn(env, actions[seat])
            self._find_turn(env)
        else:
            self._read_step(env, env.step({agents[seat]: actions[seat] for seat in ledger.to_move}))
        ledger.to_move = list(self.waiting)

    def take_unpaid(self, seat: int) -> float:
        reward, self.ledger.unpaid[seat] = self.ledger.unpaid[seat], 0.0
        return reward

    def _take_turn(self, env: Any, action: Any) -> None:
        env.step(action)
        self._readmit(env, env.terminations, env.truncations)
        self._pay(env.rewards)

    def _leave(self, seat: int, view: View) -> None:
        ledger = self.ledger
        self.ended.setdefault(seat, view._replace(unpaid=ledger.unpaid[seat]))
        ledger.unpaid[seat] = ledger.since_own_move[seat] = 0.0
        ledger.left.append(seat)

    def _readmit(self, env: Any, *flags: Mapping[Any, Any]) -> None:
        """Take back the agents that have ended and are alive again. Many envs keep the dead in their list."""
        ledger = self.ledger
        for seat in list(ledger.left):
            agent, is_away = self._roster.agents[seat], seat in ledger.away
            if agent not in env.agents:
                ledger.away += [] if is_away else [seat]
                continue
            has_ended = any(ended.get(agent, not is_away) for ended in flags)
            # In turns, one that ends as it comes back still has its last step to take.
            if not has_ended or (is_away and self._roster.is_turn_based):
                ledger.left.remove(seat)
                ledger.away = [other for other in ledger.away if other != seat]
                ledger.comebacks.append(seat)

    def _seat_of(self, agent: Any, what: str) -> int:
        seat = self._roster.seats.get(agent)
        if seat is None:
            raise BrokenRule(f"{what} {agent!r}, who is not in possible_agents")
        return seat

    def _pay(self, rewards: Mapping[Any, Any]) -> None:
        ledger = self.ledger
        for agent, given in rewards.items():
            seat = self._seat_of(agent, "there is a reward for")
            try:
                reward = float(given) if isinstance(given, float | int) else np.asarray(given).item() + 0.0
            except (TypeError, ValueError, OverflowError):
                reward = math.nan
            if not reward:
                continue
            if not abs(reward) <= LARGEST_REWARD:
                raise BrokenRule(f"the reward of {agent!r} is {given!r:.60}, not a finite number")
            if seat in ledger.left:
                raise BrokenRule(f"there is a reward of {reward:g} for {agent!r}, whose episode has ended")
            ledger.returns[seat] += reward
            ledger.unpaid[seat] += reward
            ledger.since_own_move[seat] += reward

    def _read_step(self, env: Any, result: Any) -> None:
        observations, rewards, terminations, truncations, infos = _dicts(result, _FIVE, "step")
        moved = self.ledger.to_move
        self._readmit(env, terminations, truncations)
        self._pay(rewards)
        for seat in moved:
            agent = self._roster.agents[seat]
            if not (
                agent in observations and agent in rewards and agent in terminations and agent in truncations
            ):
                name = next(name for name, given in zip(_FIVE, result, strict=True) if agent not in given)
                raise BrokenRule(f"{agent!r} acted, but is missing from the {name} that step gave")
            if terminations[agent] or truncations[agent]:
                self._leave(seat, View(observations[agent], infos.get(agent), bool(terminations[agent])))
                if agent not in env.agents:
                    self.ledger.away.append(seat)
        self._admit(env, observations, infos)
        for seat in moved:
            if seat not in self.waiting and seat not in self.ended:
                raise BrokenRule(self._vanished(seat))

    def _vanished(self, seat: int) -> str:
        return (
            f"{self._roster.agents[seat]!r} is gone from env.agents, but was neither terminated nor truncated"
        )

    def _admit(self, env: Any, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        # In the order of the seats, since env.agents may be a set.
        for seat in sorted(self._seat_of(agent, "env.agents has") for agent in env.agents):
            agent = self._roster.agents[seat]
            if seat in self.ledger.left:  # Many envs leave such agents in the list.
                continue
            if agent not in observations:
                raise BrokenRule(f"{agent!r} is in env.agents, but is missing from the observations")
            self.waiting[seat] = View(observations[agent], infos.get(agent))

    def _find_turn(self, env: Any) -> None:
        """Let the agents that have ended take their last step, until it is the turn of one that has not."""
        ledger = self.ledger
        while env.agents:
            agent = env.agent_selection
            seat = self._seat_of(agent, "it is the turn of")
            if seat in ledger.left or agent not in env.agents:
                raise BrokenRule(
                    f"it is the turn of {agent!r}, who has left. An agent that has ended is given None as "
                    "its action, and step then has to return self._was_dead_step(action)"
                )
            observation, summed, terminated, truncated, info = self._last(env, agent)
            if not math.isclose(
                np.asarray(summed).item(), ledger.since_own_move[seat], rel_tol=1e-4, abs_tol=1e-4
            ):
                raise BrokenRule(
                    f"last() gives {agent!r} a reward of {summed}, but env.rewards came to "
                    f"{ledger.since_own_move[seat]:g} since its move. In step, first set its "
                    "_cumulative_rewards to 0 and call _clear_rewards(), and end with _accumulate_rewards()"
                )
            if not (terminated or truncated):
                self.waiting[seat] = View(observation, info)
                break
            self._leave(seat, View(copy.deepcopy(observation), copy.copy(info), bool(terminated)))
            self._take_turn(env, None)
        present = env.agents
        for seat, length in enumerate(ledger.lengths):
            if length and seat not in ledger.left and self._roster.agents[seat] not in present:
                raise BrokenRule(self._vanished(seat))

    def _last(self, env: Any, agent: Any) -> Any:
        try:
            return env.last()
        except KeyError:
            names = ("_cumulative_rewards", "terminations", "truncations", "infos")
            for name in names:
                if agent not in getattr(env, name):
                    raise BrokenRule(f"it is the turn of {agent!r}, who is missing from env.{name}") from None
            raise


def _dicts(result: Any, names: tuple[str, ...], method: str) -> Any:
    is_whole = isinstance(result, tuple | list) and len(result) == len(names)
    if not (is_whole and all(type(item) is dict or isinstance(item, Mapping) for item in result)):
        raise BrokenRule(f"{method} must return ({', '.join(names)}), each a dict by agent")
    return result
