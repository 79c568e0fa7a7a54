"""A batched torch simulator with rsl_rl's `VecEnv` interface: drones that hold a position in gusty wind.

covey train ppo examples/drones.py:Drones --envs-per-actor 1024

Each episode draws a payload, and the wind keeps changing. The drone senses neither, and the critic sees both.
"""

from typing import Any

import torch
from torch import Tensor

DT, GRAVITY, THRUST, DRAG = 0.05, 9.8, 10.0, 0.5
GUST_SECONDS, WIND_SPEED = 1.0, 3.0


class Drones:
    num_actions, max_episode_length = 3, 200

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device, self.cfg = num_envs, torch.device(device), {}
        self.up = torch.tensor([0.0, 0.0, 1.0], device=device)
        self.position, self.velocity, self.wind, self.mass = self._draw()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def _draw(self) -> tuple[Tensor, ...]:
        position, velocity, wind = torch.randn(3, self.num_envs, 3, device=self.device)
        return position, velocity, WIND_SPEED * wind, 0.5 + torch.rand_like(position[:, :1])

    def get_observations(self) -> dict[str, Tensor]:
        return {
            "policy": torch.cat([self.position, self.velocity], 1),
            "critic": torch.cat([self.wind, self.mass], 1),
        }

    def step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        actions = actions.clamp(-1, 1)
        force = THRUST * actions + GRAVITY * self.up + DRAG * (self.wind - self.velocity)
        self.velocity = self.velocity + DT * (force / self.mass - GRAVITY * self.up)
        self.position = self.position + DT * self.velocity
        decay = DT / GUST_SECONDS
        self.wind = (1 - decay) * self.wind + WIND_SPEED * (2 * decay) ** 0.5 * torch.randn_like(self.wind)
        distance = self.position.norm(dim=1)
        power = self.mass[:, 0] ** 1.5 + 0.1 * actions.square().sum(1)  # To hover, and to manoeuvre.
        self.episode_length_buf = self.episode_length_buf + 1
        is_lost, is_late = distance > 10, self.episode_length_buf >= self.max_episode_length
        extras = {
            "time_outs": is_late & ~is_lost,
            "final_obs": self.get_observations(),
            "log": {"distance": distance.mean(), "power": power.mean()},
        }
        self._begin_again(done := is_lost | is_late)
        return self.get_observations(), 2 + (-distance).exp() - power, done, extras

    def _begin_again(self, done: Tensor) -> None:
        old = self.position, self.velocity, self.wind, self.mass
        self.position, self.velocity, self.wind, self.mass = (
            torch.where(done[:, None], new, own) for new, own in zip(self._draw(), old, strict=True)
        )
        self.episode_length_buf = self.episode_length_buf * ~done
