"""PettingZoo envs for the tests. The scripted ones write down what each agent went through, in `DIARY`."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.helpers import ROOT

KALAH = f"{ROOT}/examples/kalah.py:Kalah"
TICTACTOE = "classic/tictactoe-v3"
SPREAD = "mpe2.simple_spread_v4:parallel_env"

DIARY = {}
"""By (episode's seed, seat, clock): [action, reward until the next turn, clock then, how it ended]."""


class _Scripted:
    """Agents join, leave and are paid at random. An observation is (episode's seed, seat, clock)."""

    def __init__(self, agents=3, length=8, keeps_diary=False):
        self.possible_agents = [f"agent_{seat}" for seat in range(agents)]
        self.length, self.keeps_diary = length, keeps_diary
        self.metadata = {"name": "scripted"}

    def observation_space(self, agent):
        return spaces.Box(0, 2**30, (3,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def state(self):
        return np.array([self.clock, len(self.agents)])

    def observe(self, agent):
        return np.array([self.number, self.possible_agents.index(agent), self.clock])

    def _begin(self, seed):
        self.number, self.clock, self.draws = seed, 0, np.random.default_rng(seed)
        self.late = [agent for agent in self.possible_agents[1:] if self.draws.random() < 0.4]
        self.agents = [agent for agent in self.possible_agents if agent not in self.late]
        self.open, self.early = {}, dict.fromkeys(self.possible_agents, 0)

    def _info(self):
        return {"action_mask": np.arange(4) != self.clock % 4}

    def _acts(self, agent, action):
        assert action != self.clock % 4, "an illegal action"
        self._close(agent, None)
        self.open[agent] = [int(action), self.early.pop(agent, 0), None, None]
        if self.keeps_diary:
            DIARY[tuple(self.observe(agent).tolist())] = self.open[agent]

    def _close(self, agent, ending):
        if entry := self.open.pop(agent, None):
            entry[2:] = self.clock, ending

    def _pay(self, agent):
        reward = int(self.draws.integers(-3, 4))
        if agent in self.open:
            self.open[agent][1] += reward
        else:
            self.early[agent] += reward
        return reward

    def _ending(self):
        if self.clock >= self.length:
            return "truncated"
        return self.draws.choice(["terminated", "truncated", None], p=[0.1, 0.05, 0.85])

    def _joining(self):
        may_join = self.late and self.clock < self.length and self.draws.random() < 0.4
        return [self.late.pop()] if may_join else []


class Crowd(_Scripted, ParallelEnv):
    def reset(self, seed=None, options=None):
        self._begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, dict.fromkeys(self.agents, self._info())

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        for agent, action in actions.items():
            self._acts(agent, action)
        self.clock += 1
        endings = {agent: self._ending() for agent in self.agents} | dict.fromkeys(self._joining())
        rewards = {agent: self._pay(agent) for agent in endings}
        for agent in filter(endings.get, endings):
            self._close(agent, endings[agent])
        self.agents = [agent for agent in endings if not endings[agent]]
        flags = (
            {agent: end == kind for agent, end in endings.items()} for kind in ("terminated", "truncated")
        )
        return (
            {agent: self.observe(agent) for agent in endings},
            rewards,
            *flags,
            dict.fromkeys(endings, self._info()),
        )


class Turns(_Scripted, AECEnv):
    """Whose turn it is comes at random too, so an agent may move many times in a row."""

    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = {}, {}, {}, {}
        self._seat(self.agents)

    def _seat(self, joining):
        for table in (self.rewards, self._cumulative_rewards, self.terminations, self.truncations):
            table.update(dict.fromkeys(joining, 0))
        self.infos = dict.fromkeys(self.agents, self._info())
        self.agent_selection = self.agents[self.draws.integers(len(self.agents))]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            if self.agents and self.agent_selection not in self.agents:
                self.agent_selection = self.agents[0]
            return
        self._acts(agent, action)
        self.clock += 1
        self._cumulative_rewards[agent] = 0
        for other in self.agents:
            self.rewards[other], ending = self._pay(other), self._ending()
            self.terminations[other], self.truncations[other] = ending == "terminated", ending == "truncated"
            if ending:
                self._close(other, ending)
        self._accumulate_rewards()
        self.agents += (joining := self._joining())
        self._seat(joining)
        self._deads_step_first()


class Faulty(Crowd):
    """In its third step, `change` gets the env and the five dicts."""

    def __init__(self, change):
        super().__init__(agents=2)
        self.change = change

    def _begin(self, seed):
        super()._begin(seed)
        self.agents, self.late = list(self.possible_agents), []

    def _ending(self):
        return "truncated" if self.clock >= self.length else None

    def step(self, actions):
        result = super().step(actions)
        if self.clock == 3:
            self.change(self, *result)
        return result


class Signal(ParallelEnv):
    """Each agent is paid for its own number, so one policy needs to know whose turn it plays.

    With `cue`, that number is drawn, and shown only at the start. It is paid for in the third step.
    """

    def __init__(self, continuous=False, cue=False):
        self.possible_agents, self.metadata = ["left", "right"], {"name": "signal"}
        self.continuous, self.cue = continuous, cue

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Box(0, 1, ()) if self.continuous else spaces.Discrete(2)

    def state(self):
        return np.array([*self.wanted.values(), self.clock])

    def reset(self, seed=None, options=None):
        self.agents, self.clock = list(self.possible_agents), 0
        numbers = np.random.default_rng(seed).integers(2, size=2).tolist() if self.cue else [0, 1]
        self.wanted = dict(zip(self.agents, numbers, strict=True))
        return {agent: np.array([self.cue * (2 * n - 1), 0]) for agent, n in self.wanted.items()}, {}

    def step(self, actions):
        self.clock += 1
        agents, is_over = self.agents, not self.cue or self.clock == 3
        rewards = {agent: is_over * (1 - abs(actions[agent] - self.wanted[agent])) for agent in agents}
        self.agents = [] if is_over else agents
        seen = dict.fromkeys(agents, np.array([0, self.clock / 3]))
        return seen, rewards, dict.fromkeys(agents, is_over), dict.fromkeys(agents, False), {}
