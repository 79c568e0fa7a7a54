"""Kalah, the mancala game, as a turn-based PettingZoo env.

covey train ppo examples/kalah.py:Kalah --dir runs/kalah
python examples/kalah.py runs/kalah
"""

import sys
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

PITS, SEEDS = 6, 4
STORE = PITS
"""A side is its six pits, and then its store."""


class Kalah(AECEnv):
    """A move sows one pit's seeds onward, one in each pit and in the player's own store.

    If the last lands in the store, the player moves again. If it lands in an empty pit of their own, it
    takes the seeds opposite. The game ends when a side is empty, and the player with more seeds wins.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "kalah", "render_modes": ["ansi"], "render_fps": 1}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self.possible_agents = render_mode, ["south", "north"]
        board = spaces.Box(0, 2 * PITS * SEEDS, (2, PITS + 1), np.int8)
        self._observed = spaces.Dict(observation=board, action_mask=spaces.MultiBinary(PITS))
        self._moves = spaces.Discrete(PITS)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observed

    def action_space(self, agent: str) -> spaces.Space:
        return self._moves

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.sides = {agent: [SEEDS] * PITS + [0] for agent in self.possible_agents}
        self.agents, self.agent_selection = list(self.possible_agents), "south"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def _rival(self, agent: str) -> str:
        return "north" if agent == "south" else "south"

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        """Each player sees their own side first, so that one policy can play both."""
        board = np.array([self.sides[agent], self.sides[self._rival(agent)]], np.int8)
        return {"observation": board, "action_mask": (board[0, :PITS] > 0).astype(np.int8)}

    def step(self, action: int | None) -> None:
        agent, rival = self.agent_selection, self._rival(self.agent_selection)
        if self.terminations[agent]:
            return self._was_dead_step(action)
        own, other = self.sides[agent], self.sides[rival]
        place, seeds, own[action] = int(action), own[action], 0
        for _ in range(seeds):
            place = (place + 1) % (2 * PITS + 1)
            side, pit = (own, place) if place <= STORE else (other, place - STORE - 1)
            side[pit] += 1
        if place < PITS and own[place] == 1 and other[opposite := PITS - 1 - place]:
            own[STORE] += 1 + other[opposite]
            own[place] = other[opposite] = 0
        if not (any(own[:PITS]) and any(other[:PITS])):
            lead = int(np.sign(sum(own) - sum(other)))
            self.rewards = {agent: lead, rival: -lead}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = agent if place == STORE else rival

    def render(self) -> str:
        def row(numbers: Any) -> str:
            return "".join(f"{number:4}" for number in numbers)

        north, south = self.sides["north"], self.sides["south"]
        return (
            f"north    {row(north[PITS - 1 :: -1])}\n"
            f"     {north[STORE]:4}{'':{4 * PITS}}{south[STORE]:4}\n"
            f"south    {row(south[:PITS])}\n"
            f"pit      {row(range(1, PITS + 1))}\n"
        )


def ask(legal: np.ndarray) -> int:
    pits = [str(pit + 1) for pit in np.flatnonzero(legal)]
    while (answer := input(f"Your pit ({', '.join(pits)}): ").strip()) not in pits:
        print("That is none of them.")
    return int(answer) - 1


def play(run: str) -> None:
    """You are south, and move first."""
    import covey

    policy, env = covey.load_policy(run), Kalah()
    player = policy.player()
    env.reset()
    while not env.terminations[agent := env.agent_selection]:
        observation = env.observe(agent)
        if agent == "south":
            print(f"\n{env.render()}")
            env.step(ask(observation["action_mask"]))
        else:
            pit = player.act(policy.observation_of(agent, observation), reward=0)
            print(f"North sows its pit {pit + 1}, counted from the right.")
            env.step(pit)
    yours, theirs = (sum(env.sides[agent]) for agent in env.possible_agents)
    verdict = "You win" if yours > theirs else "You lose" if yours < theirs else "It is a draw"
    print(f"\n{env.render()}\n{verdict}, with {yours} seeds to {theirs}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Name a run, as in: python examples/kalah.py runs/kalah")
    try:
        play(sys.argv[1])
    except (EOFError, KeyboardInterrupt):
        print("\nThe game is given up.")
