"""Small simulators in the shapes that others' have."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from tests.helpers import ROOT

DRONES, BITS = f"{ROOT}/examples/drones.py:Drones", f"{ROOT}/examples/bit_flip.py:BitFlip"
BOX = spaces.Box(-np.inf, np.inf, (2,))


class Lab(gym.Env):
    """As Isaac Lab's: a `gym.Env` that is a vector, overwrites its buffers and keeps one dict of extras.

    An action should match the first entry of the policy's group. `log` notes what is done to it.
    """

    is_vector_env = True

    def __init__(self, num_envs=8, log=None, final_obs=False, device="cpu", raises_at=None):
        self.num_envs, self.device, self.final_obs, self.raises_at = num_envs, device, final_obs, raises_at
        self.note = log or (lambda event: None)
        self.note("built")
        self.single_observation_space = spaces.Dict(policy=BOX, critic=BOX)
        self.single_action_space = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = gym.vector.utils.batch_space(BOX, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.buffers = {key: torch.zeros(num_envs, 2, device=device) for key in ("policy", "critic")}
        self.time, self.extras, self.steps = torch.zeros(num_envs, device=device), {}, 0
        self.limit = 6

    def reset(self, seed=None, options=None):
        self.note("reset")
        self.time.zero_()
        return self.observe(), self.extras

    def observe(self):
        self.buffers["policy"].copy_(torch.stack([torch.rand_like(self.time), self.time], 1))
        self.buffers["critic"].normal_()
        return self.buffers

    def step(self, action):
        assert (action.device, action.dtype) == (self.time.device, torch.float32)
        self.steps += 1
        assert self.steps != self.raises_at, "the solver diverged"
        error = (action[:, 0] - self.buffers["policy"][:, 0]).abs()
        self.time += 1
        terminated, truncated = error > 2, self.time >= self.limit
        if self.final_obs:
            self.extras["final_obs"] = {key: one.clone() for key, one in self.observe().items()}
        self.time *= ~(terminated | truncated)
        self.extras["log"] = {"Episode_Reward/error": error.mean(), "/level": 3, "none": error[:0]}
        self.extras["spare"] = error[:1]
        return self.observe(), 1 - error, terminated, truncated, self.extras

    def close(self):
        self.note("closed")


class Counting(gym.vector.VectorEnv):
    """The same steps whatever its kind of array. Env i ends after 3 + i steps, and odd ones terminate."""

    single_observation_space = spaces.Dict(time=spaces.Box(0, 99, (1,)), last=spaces.Discrete(4))
    single_action_space = spaces.Discrete(3, start=1)

    def __init__(self, num_envs, convert=np.array, mode="same", lasts=True, spoil=None):
        self.num_envs, self.convert, self.lasts, self.spoil = num_envs, convert, lasts, spoil
        self.is_same_step = mode == "same"
        self.metadata = {"autoreset_mode": AutoresetMode["SAME_STEP" if self.is_same_step else "NEXT_STEP"]}
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.time, self.last, self.steps = *np.zeros((2, self.num_envs), np.int64), 0
        self.ended = np.zeros(self.num_envs, bool)
        return self.given(self.values())

    def values(self):
        mask = np.arange(3) != self.time[:, None] % 3
        return {"time": np.float32(self.time)[:, None], "last": self.last.copy(), "action_mask": mask}

    def given(self, values):
        converted = {key: self.convert(one) for key, one in values.items()}
        return {key: converted[key] for key in ("time", "last")}, {"action_mask": converted["action_mask"]}

    def step(self, actions):
        assert type(actions) is type(self.convert(self.time)), type(actions)
        self.last, self.steps = np.array(actions.tolist()), self.steps + 1
        assert ((self.last - 1 != self.time % 3) | self.ended).all(), "an action was masked"
        self.time = np.where(self.ended, 0, self.time + 1)
        ended, is_odd = self.time == 3 + np.arange(self.num_envs), np.arange(self.num_envs) % 2 == 1
        last = dict(zip(("final_obs", "final_info"), self.given(self.values()), strict=True))
        if self.is_same_step:
            self.time = self.time * ~ended
        else:
            self.ended = ended
        values = self.values() | {"reward": np.float32(self.last) / 3}
        if self.spoil and self.steps == 7:
            self.spoil(values)
        observation, info = self.given(values)
        info |= {"height": self.convert(self.last)} | (last if self.lasts and self.is_same_step else {})
        outcome = map(self.convert, (values["reward"], ended & is_odd, ended & ~is_odd))
        return observation, *outcome, info


class Game(gym.Env):
    """A game that one client can join at a time. `server` stands for what is outside the process."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, server):
        server("joined")
        self.server = server

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.deal(), {}

    def deal(self):
        self.card = int(self.np_random.integers(2))
        return self.card

    def step(self, action):
        self.time += 1
        reward = float(action == self.card)
        return self.deal(), reward, self.time == 5, False, {}

    def close(self):
        self.server("left")


class Hidden(gym.Env):
    """The reward is mostly a bonus that only the entry `secret` tells."""

    observation_space = spaces.Dict(
        seen=spaces.Box(-1, 1, (1,)),
        secret=spaces.Dict(bonus=spaces.Box(-9, 9, (1,)), kind=spaces.Discrete(3)),
    )
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.deal(), {}

    def deal(self):
        self.seen, self.bonus = np.float32(self.np_random.uniform(-1, 1, (2, 1)) * [[1], [9]])
        return {"seen": self.seen, "secret": {"bonus": self.bonus, "kind": self.time % 3}}

    def step(self, action):
        self.time += 1
        reward = float(self.bonus[0] - abs(action[0] - self.seen[0]))
        return self.deal(), reward, False, self.time == 10, {}
