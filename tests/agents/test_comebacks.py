"""Agents that end, and come back within the same game."""

import itertools
from typing import ClassVar

import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import covey
from covey.actors.envs.agents.roster import Seating
from covey.actors.envs.batch import EnvBatch
from tests.agents.test_transitions import recipe_of
from tests.helpers import stopped_at

SMALL = {"algorithm": "ppo", "envs_per_actor": 2, "rollout_steps": 7, "epochs": 1, "hidden": [8]}


class _Lives:
    """Each move pays 1. The phoenix ends after three, and is back `gap` steps later, three times over."""

    metadata: ClassVar = {"name": "lives"}

    def __init__(self, gap=2, keeps_dead=False):
        self.possible_agents, self.gap, self.keeps_dead = ["phoenix", "tortoise"], gap, keeps_dead

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.ages[agent]])

    def _begin(self):
        self.agents, self.ages = list(self.possible_agents), dict.fromkeys(self.possible_agents, 0)
        self.lives, self.wait = 1, None

    def _is_back(self):
        self.wait = None if self.wait is None else self.wait - 1
        if self.wait is None or self.wait > 0:
            return False
        self.ages["phoenix"], self.lives, self.wait = 0, self.lives + 1, None
        self.agents = list(self.possible_agents)
        return True


class Together(_Lives, ParallelEnv):
    def reset(self, seed=None, options=None):
        self._begin()
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def step(self, actions):
        assert sorted(actions) == (self.possible_agents if self.wait is None else ["tortoise"])
        for agent in actions:
            self.ages[agent] += 1
        self._is_back()
        told, is_dead = list(self.agents), self.ages["phoenix"] == 3
        if is_dead and "phoenix" in actions:
            self.wait = self.gap
            self.agents = self.agents if self.keeps_dead else ["tortoise"]
        ended = {agent: is_dead and (agent == "phoenix" or self.lives == 3) for agent in told}
        rewards = {agent: float(agent in actions) for agent in told}
        return {agent: self.observe(agent) for agent in told}, rewards, ended, dict.fromkeys(told, False), {}


class InTurns(_Lives, AECEnv):
    def reset(self, seed=None, options=None):
        self._begin()
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = {}, {}, {}, {}
        self.infos, self.agent_selection = {}, "phoenix"
        for agent in self.agents:
            self._seat(agent)

    def _seat(self, agent):
        for table in (self.rewards, self._cumulative_rewards, self.terminations, self.truncations):
            table[agent] = 0
        self.infos[agent] = {}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            self.wait = self.gap + 1 if self.lives < 3 else None
        else:
            self.ages[agent] += 1
            self._clear_rewards()
            self.rewards[agent], self._cumulative_rewards[agent] = 1, 0
            self._accumulate_rewards()
            if agent == "phoenix" and self.ages[agent] == 3:
                self.terminations.update(phoenix=True, tortoise=self.lives == 3)
                return
        if self._is_back():
            self._seat("phoenix")
        self.agent_selection = next((other for other in self.agents if other != agent), agent)


CASES = [
    (Together, {}, []),
    (Together, {"gap": 1}, []),
    (Together, {"keeps_dead": True}, []),
    (Together, {}, ["phoenix"]),
    (InTurns, {}, ["phoenix"]),
    (InTurns, {"gap": 0}, ["phoenix"]),
]


@pytest.mark.parametrize(("env", "args", "learners"), CASES)
def test_each_life_is_an_episode_of_its_own(env, args, learners):
    recipe = recipe_of(env, Seating(learners), **args)
    envs = EnvBatch(recipe, recipe.team_size, 0, "actor 0", tolerant=False)
    envs.reset()
    steps = envs.run(30, lambda seen: np.zeros(envs.count, int))
    rows = np.flatnonzero(steps.valid[:, 0])
    played = [
        (steps.inputs["observation"][row, 0, 0], steps.reward[row, 0], steps.terminated[row, 0])
        for row in rows
    ]
    assert played[:18] == [(0, 1, False), (1, 1, False), (2, 1, True)] * 6
    assert {steps.rows[row].finals[0]["observation"].item() for row in rows[2::3]} == {3}
    assert envs.outcomes[0].mean_length == (3 if learners else (18 + 2 * args.get("gap", 2)) / 4)


@pytest.mark.parametrize(("env", "learners"), [(Together, []), (InTurns, []), (InTurns, ["phoenix"])])
def test_a_run_with_comebacks_has_no_errors_and_resumes_exactly(train, fresh, env, learners):
    settings = {**SMALL, "env": env, "train_agents": learners, "steps": 100, "memory": "gru"}
    whole, resumed = train(**settings), covey.resume(stopped_at(28, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact, whole.env_errors) == (whole.weights_sha256, True, 0)


@pytest.mark.parametrize(("learners", "lengths"), [([], [3, 3, 3, 13]), (["phoenix"], [3, 3, 3])])
def test_evaluations_and_recordings_count_each_life(train, tmp_path, learners, lengths):
    policy = train(**SMALL, env=Together, train_agents=learners, steps=1).policy
    assert covey.evaluate(policy, episodes=2).mean_return == np.mean(lengths)
    assert list(covey.record(policy, tmp_path / "a.parquet", episodes=2).returns) == lengths * 2
    names = pq.read_table(tmp_path / "a.parquet")["eps_id"].to_pylist()
    assert [len(list(rows)) for _, rows in itertools.groupby(names)] == lengths * 2
