"""An env whose actions mix a choice and an amount: pick a free truck, and load it with the order's weight.

    covey train ppo examples/delivery.py:Delivery --steps 30k --gamma 0 --initial-std 0.3

The best return is 10.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TRUCKS, ORDERS, MAX_LOAD = 4, 10, 20.0


class Delivery(gym.Env[dict[str, Any], dict[str, Any]]):
    def __init__(self) -> None:
        self.observation_space = spaces.Dict(town=spaces.Discrete(TRUCKS), weight=spaces.Box(0, MAX_LOAD, ()))
        self.action_space = spaces.Dict(load=spaces.Box(0, MAX_LOAD, ()), truck=spaces.Discrete(TRUCKS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.orders = 0
        return self._next_order()

    def step(self, action: dict[str, Any]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not self.free[action["truck"]]:
            raise ValueError(f"Truck {action['truck']} is on the road.")
        # Each town has its own truck, and the others do not deliver there.
        error = abs(float(action["load"]) - self.weight) / MAX_LOAD
        reward = (action["truck"] == self.town) * (1 - error)
        self.orders += 1
        observation, info = self._next_order()
        return observation, float(reward), self.orders == ORDERS, False, info

    def _next_order(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self.town = int(self.np_random.integers(TRUCKS))
        self.weight = float(self.np_random.uniform(0, MAX_LOAD))
        self.free = (self.np_random.random(TRUCKS) < 0.7).astype(np.int8)
        self.free[self.town] = 1
        observation = {"town": self.town, "weight": np.array(self.weight, np.float32)}
        return observation, {"action_mask": {"load": None, "truck": self.free.copy()}}
