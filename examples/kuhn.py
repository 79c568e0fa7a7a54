"""Kuhn poker, in which each seat needs a mixed strategy of its own, and a policy's exploitability in it.

covey train --config examples/kuhn.toml --dir runs/kuhn
python examples/kuhn.py runs/kuhn
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

TURNS = ("", "p", "b", "pb")
"""The passes and bets after which a player is to act."""


def winnings(cards: Any, moves: str) -> int:
    """The first player's, when the hand is over. Each has put in 1, and a bet is 1 more."""
    folds = {"bp": 1, "pbp": -1}
    return folds.get(moves) or (1 if cards[0] > cards[1] else -1) * (1 if moves == "pp" else 2)


def observation_of(card: int, moves: str) -> Any:
    return np.array([card, TURNS.index(moves)])


class Kuhn(AECEnv):
    """Three cards, one for each player. Action 0 passes or folds, and 1 bets or calls."""

    def __init__(self) -> None:
        self.metadata, self.possible_agents = {"name": "kuhn"}, ["player_0", "player_1"]

    def observation_space(self, agent: str) -> Any:
        return spaces.MultiDiscrete([3, len(TURNS)])

    def action_space(self, agent: str) -> Any:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.cards, self.moves = np.random.default_rng(seed).permutation(3)[:2].tolist(), ""
        self.agents, self.agent_selection = self.possible_agents[:], "player_0"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> Any:
        card = self.cards[self.possible_agents.index(agent)]
        return observation_of(card, self.moves if self.moves in TURNS else "")

    def step(self, action: int | None) -> None:
        if action is None:
            self._was_dead_step(action)
            return
        self.moves += "pb"[action]
        self.agent_selection = self.possible_agents[len(self.moves) % 2]
        if self.moves not in TURNS:
            won = winnings(self.cards, self.moves)
            self.rewards = {"player_0": won, "player_1": -won}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def exploitability(bets: Callable[[int, str], float]) -> float:
    """What a best response wins in a hand, as the mean over the two seats. It is 0 at an equilibrium.

    `bets` gives the chance of a bet or call, for a card and the moves so far.
    """
    chances = {(card, moves): bets(card, moves) for card in range(3) for moves in TURNS}

    def value(strategy: dict[Any, float], cards: Any, moves: str) -> float:
        if moves not in TURNS:
            return winnings(cards, moves)
        chance = strategy[cards[len(moves) % 2], moves]
        return chance * value(strategy, cards, moves + "b") + (1 - chance) * value(
            strategy, cards, moves + "p"
        )

    gains = []
    for seat, sign in enumerate((1, -1)):
        own = [key for key in chances if len(key[1]) % 2 == seat]
        replies = (
            chances | dict(zip(own, pure, strict=True)) for pure in itertools.product((0, 1), repeat=6)
        )
        deals = list(itertools.permutations(range(3), 2))
        gains.append(max(sign * np.mean([value(reply, cards, "") for cards in deals]) for reply in replies))
    return float(np.mean(gains))


def exploitability_of(policy: Any, samples: int = 20_000) -> float:
    """Of a run's policy as it samples, whether the seats share one or have one each."""

    def bets(card: int, moves: str) -> float:
        own = policy.policies.get(f"player_{len(moves) % 2}", policy)
        return float(own.act_batch(np.tile(observation_of(card, moves), (samples, 1)), greedy=False).mean())

    return exploitability(bets)


if __name__ == "__main__":
    import covey

    print(f"Exploitability: {exploitability_of(covey.load_policy(sys.argv[1])):.3f}")
