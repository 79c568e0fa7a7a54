"""Tiny envs whose right answers are known."""

import os
import socket
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper


class Counter(gym.Env):
    """The observation is the step count. Episodes end after `length` steps."""

    def __init__(self, length=3, terminates=True, rewards=None, constant=False, offset=0.0):
        self.length, self.terminates, self.rewards = length, terminates, rewards
        self.constant, self.offset = constant, offset
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Discrete(2)
        self.total = 0

    def observe(self):
        return np.array([self.offset + (0 if self.constant else self.count)], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.rewards[self.count] if self.rewards else 1.0
        self.count += 1
        self.total += 1
        over = self.count == self.length
        return self.observe(), reward, over and self.terminates, over and not self.terminates, {}


class Alternating(Counter):
    """Episodes of all-0 and all-100 rewards in turn, of lengths that vary."""

    pays = True

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.pays, self.length = not self.pays, int(self.np_random.integers(1, 7))
        self.rewards = [100.0 * self.pays] * self.length
        return result


class SameArray(Counter):
    """Hands out one array object at every step, and logs what it held."""

    def __init__(self, log):
        super().__init__(length=4)
        self.array, self.log = np.zeros(1, np.float32), log

    def observe(self):
        self.array[0] = self.np_random.random()
        self.log.append((self.count, float(self.array[0])))
        return self.array


class Faulty(Counter):
    """Goes wrong, in the way that `fault` names, at its step `at`."""

    def __init__(self, fault, at=100, length=30):
        super().__init__(length)
        self.fault, self.at = fault, at

    def info(self, mask=(1, 1)):
        return {"action_mask": np.array(mask, np.int8)} if "mask" in self.fault else {}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = self.info()
        if self.total == self.at:
            match self.fault:
                case "nan reward":
                    reward = float("nan")
                case "huge reward":
                    reward = 1e300
                case "vector reward":
                    reward = np.ones(2)
                case "infinite observation":
                    observation = observation + np.inf
                case "wrong shape":
                    observation = np.zeros(2, np.float32)
                case "empty mask":
                    info = self.info((0, 0))
                case "long mask":
                    info = self.info((1, 1, 1))
                case "lost mask":
                    info = {}
                case "late":
                    info = {"action_mask": np.ones(2, np.int8)}
                case "raise":
                    raise SimulatorError("the simulator", "fell over")
                case "key error":
                    raise KeyError("no such shelf")
                case "exit":
                    os._exit(1)
                case "hang":
                    time.sleep(600)
        return observation, reward, terminated, truncated, info


class SimulatorError(Exception):
    """Its two arguments keep it from being unpickled."""

    def __init__(self, what, how):
        super().__init__(f"{what} {how}")


class HangsOnce(gym.Wrapper):
    """CartPole, of which one copy hangs once, at its step `at`. The file records that it has."""

    def __init__(self, marker, at):
        super().__init__(gym.make("CartPole-v1"))
        self.marker, self.at, self.total = marker, at, 0

    def step(self, action):
        self.total += 1
        if self.total == self.at and not Path(self.marker).exists():
            Path(self.marker).touch()
            time.sleep(600)
        return super().step(action)


class GlobalDice(Counter):
    """Draws from the global generators, as many users' envs do."""

    def observe(self):
        import random

        return np.array([np.random.random() + random.random()], np.float32)


class Unseeded(Counter):
    """Cannot be reproduced or restored: its chance comes from the system, and it holds a socket."""

    def __init__(self):
        super().__init__(length=50)
        self.link = socket.socket(socket.AF_UNIX)

    def observe(self):
        return np.array([int.from_bytes(os.urandom(3)) / 2**24], np.float32)

    def close(self):
        self.link.close()


class Bandit(gym.Env):
    """One step an episode. It shows one of two observations, and pays if the action matches it."""

    def __init__(self, observation_space=None, action_space=None, answers=(0, 1), mask=None, seen=None):
        self.observation_space = spaces.Discrete(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.answers, self.mask, self.seen = answers, mask, seen
        self.observation_space.seed(5)
        self.faces = [self.observation_space.sample() for _ in range(2)]
        if isinstance(self.observation_space, spaces.Discrete):
            self.faces = [self.observation_space.start, self.observation_space.start + 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.face = int(self.np_random.integers(2))
        return self.faces[self.face], {} if self.mask is None else {"action_mask": self.mask}

    def step(self, action):
        if self.seen is not None:
            self.seen.append(np.copy(action))
        if not self.action_space.contains(action):
            raise AssertionError(f"{action!r} is outside {self.action_space}")
        miss = np.abs(np.subtract(action, self.answers[self.face], dtype=float))
        reward = 1 - (miss.mean() if isinstance(self.action_space, spaces.Box) else (miss > 0).mean())
        # An empty mask on a terminated observation is valid.
        info = {} if self.mask is None else {"action_mask": np.zeros(3)}
        return self.faces[self.face], float(reward), True, False, info


class Pixels(gym.Env):
    """Random frames, in episodes of random length that end either way."""

    def __init__(self, side=6, longest=9):
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)
        self.action_space, self.longest = spaces.Discrete(2), longest

    def frame(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, self.longest + 1))
        return self.frame(), {}

    def step(self, action):
        self.left -= 1
        dies = bool(self.np_random.integers(2))
        reward = float(self.np_random.integers(-3, 4))
        return self.frame(), reward, not self.left and dies, not self.left and not dies, {}


def vector_of(make, mode):
    """A factory of true vector envs. The wrapper keeps covey from taking the SyncVectorEnv apart."""
    return lambda num_envs: VectorWrapper(SyncVectorEnv([make] * num_envs, autoreset_mode=mode))


def tiny_network(shape):
    from torch import nn

    return nn.Sequential(nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Tanh())


class OutOfBounds(Counter):
    def __init__(self):
        super().__init__(length=10**9)
        self.observation_space = spaces.Box(0, 1, (1,))
