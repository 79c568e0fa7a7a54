"""Tasks that need memory.

covey train ppo examples/memory.py:Cue --memory gru
covey train ppo CartPole-v1 --wrapper "examples/memory.py:Only(0, 2)" --memory gru
"""

import gymnasium as gym
import numpy as np


class Cue(gym.Env):
    """The first observation shows a side. Name it `delay` steps later, when the signal comes."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2)

    def __init__(self, delay=20):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self.side], {}

    def step(self, action):
        self.time += 1
        is_over = self.time > self.delay
        reward = float(is_over and action == self.side)
        return np.array([0, 0, self.time == self.delay], np.float32), reward, is_over, False, {}


class Only(gym.ObservationWrapper):
    """Shows only the observation's entries at these indices."""

    def __init__(self, env, *indices):
        super().__init__(env)
        self.indices, whole = list(indices), env.observation_space
        self.observation_space = gym.spaces.Box(whole.low[self.indices], whole.high[self.indices])

    def observation(self, observation):
        return observation[self.indices]
