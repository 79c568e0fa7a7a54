import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Noisy(gym.Env):
    """Random observations, masks and rewards. Episodes terminate or are cut at random."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)

    def __init__(self, crashes=False):
        self.crashes = crashes

    def look(self):
        mask = np.int8(self.np_random.permutation(3) > 0)
        return np.float32(self.np_random.uniform(-1, 1, 3)), {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def step(self, action):
        (seen, info), fate = self.look(), self.np_random.random()
        if self.crashes and fate > 0.97:
            raise RuntimeError("A crash.")
        return seen, self.np_random.normal() + action, fate < 0.08, 0.08 <= fate < 0.16, info


def stacked():
    return gym.wrappers.FrameStackObservation(Noisy(), 3)


def with_autoreset_rows(num_envs):
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Noisy] * num_envs))


class Leaky(torch.nn.Module):
    """A user's cell, with a state of two tensors of different widths."""

    def __init__(self, inputs, size):
        super().__init__()
        self.state_sizes = (size, 3)
        self.mix = torch.nn.Linear(inputs + size + 3, size)

    def forward(self, inputs, state):
        return self.mix(torch.cat([inputs, *state], 1)).tanh(), 0.9 * state[1] + inputs[:, :3]


class Aim(gym.Env):
    """The first observation shows a side. Push that way two steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = float(self.np_random.choice([-1, 1])), 0
        return np.float32([self.side, 0]), {}

    def step(self, action):
        self.time += 1
        is_over = self.time > 2
        return np.float32([0, self.time == 2]), is_over * self.side * float(action[0]), is_over, False, {}
