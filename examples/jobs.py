"""Scoring each job of a padded set, with attention and a mask.

covey train ppo examples/jobs.py:Jobs --network examples/jobs.py:Scorer --own-logits --steps 20k
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import Tensor, nn


class Jobs(gym.Env[Any, int]):
    """Of the jobs that wait, pick the shortest. Each slot shows whether it holds a job, and its length."""

    def __init__(self, slots: int = 20, fewest: int = 10) -> None:
        self.observation_space = spaces.Box(0, 1, (slots, 2), np.float32)
        self.action_space, self.slots, self.fewest = spaces.Discrete(slots), slots, fewest

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.slots, endpoint=True)
        self.waits = self.np_random.permutation(self.slots) < count
        self.lengths = self.np_random.random(self.slots) * self.waits
        return self.observe(), {"action_mask": self.waits}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_shortest = self.lengths[action] == self.lengths[self.waits].min()
        return self.observe(), float(is_shortest), True, False, {"action_mask": self.waits}

    def observe(self) -> Any:
        return np.stack([self.waits, self.lengths], axis=1, dtype=np.float32)


class Scorer(nn.Module):
    """Every job has the same weights and attends to the others, so their order does not matter."""

    def __init__(self, shape: tuple[int, int], width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(shape[1], width), nn.ReLU())
        self.project = nn.Linear(width, 3 * width)
        self.score = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, jobs: Tensor) -> Tensor:
        embedded = self.embed(jobs)
        query, key, value = self.project(embedded)[:, None].chunk(3, dim=3)  # With an axis for its one head.
        padding = (jobs[:, None, None, :, 0] - 1) * 1e9  # No job attends to an empty slot.
        attended = nn.functional.scaled_dot_product_attention(query, key, value, padding)[:, 0]
        scores: Tensor = self.score(embedded + attended)
        return scores.squeeze(2)
