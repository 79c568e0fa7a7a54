"""Small random MDPs with hazards, chance and a time limit, and their exact values."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

GAMMA = 0.99


@dataclass(frozen=True)
class MDP:
    """State 0 is the start. The outcome after the last state ends the episode."""

    chances: np.ndarray
    """[states, actions, states + 1]."""
    rewards: np.ndarray
    """Likewise."""
    limit: int

    def action_values(self, values, gamma):
        return (self.chances * (self.rewards + gamma * np.append(values, 0))).sum(2)

    def optimal_values(self):
        """Discounted and without the time limit, which a learner bootstraps through."""
        values = np.zeros(len(self.chances))
        for _ in range(3_000):
            values = self.action_values(values, GAMMA).max(1)
        return values

    def start_value(self, policy):
        """Of the chances [states, actions], in the same terms."""
        moves = np.einsum("sa,sat->st", policy, self.chances)[:, :-1]
        earned = (policy * self.action_values(np.zeros(len(policy)), 0)).sum(1)
        return np.linalg.solve(np.eye(len(policy)) - GAMMA * moves, earned)[0]

    def random_value(self):
        states, actions, _ = self.chances.shape
        return self.start_value(np.full((states, actions), 1 / actions))

    def way_to_optimal(self, actions):
        """0 for random play, and 1 for the best."""
        value = self.start_value(np.eye(self.chances.shape[1])[actions])
        return (value - self.random_value()) / (self.optimal_values()[0] - self.random_value())


def draw(seed):
    """One in which the start's value is far enough from 0 and from random play's for a share to tell."""
    generator = np.random.default_rng(seed)
    while True:
        mdp = _any(generator)
        best = mdp.optimal_values()[0]
        if min(best, best - mdp.random_value()) >= 0.3:
            return mdp


def _any(generator):
    states, actions = int(generator.integers(4, 11)), int(generator.integers(2, 5))
    chances, rewards = np.zeros((2, states, actions, states + 1))
    for state, action in np.ndindex(states, actions):
        kind = generator.choice(["move", "hazard", "exit"], p=[0.7, 0.2, 0.1])
        slip = generator.choice([0, generator.uniform(0.05, 0.3)])
        onward, elsewhere = generator.choice(states, 2, replace=False)
        chances[state, action, [onward if kind == "move" else states, elsewhere]] = 1 - slip, slip
        rewards[state, action, :states] = generator.choice([0, generator.uniform(-0.2, 0.2)])
        rewards[state, action, states] = -1 if kind == "hazard" else generator.uniform(0, 2)
    return MDP(chances, rewards, limit=int(generator.integers(20, 61)))


class TableEnv(gym.Env):
    def __init__(self, seed):
        self.mdp = draw(seed)
        states, actions, _ = self.mdp.chances.shape
        self.observation_space, self.action_space = Box(0, 1, (states,)), Discrete(actions)
        self.shown = np.eye(states + 1, states, dtype=np.float32)
        self.thresholds = self.mdp.chances.cumsum(2)[..., :-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = 0, 0
        return self.shown[0].copy(), {}

    def step(self, action):
        before = self.state
        self.state = int(self.thresholds[before, action].searchsorted(self.np_random.random(), "right"))
        self.steps += 1
        reward, has_ended = self.mdp.rewards[before, action, self.state], self.state == len(self.thresholds)
        return self.shown[self.state].copy(), float(reward), has_ended, self.steps >= self.mdp.limit, {}
