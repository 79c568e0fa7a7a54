"""Episodes on seeded envs of their own, greedy or sampled."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.policies.policy import Policy
from covey.common.metrics import Gauges, Metric, means
from covey.common.seeding import derive_seed

ENVS_AT_ONCE = 32
EPSILON = 0.05
"""How often DQN acts at random when it samples, as in `policy.act`."""
NOISE_STEPS = 16

Look = Callable[[Any], None]
"""Is shown the first env after its reset, and after each step."""


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    capped: int = 0
    """How many of the episodes the step cap cut short."""
    metrics: dict[str, float | str] = field(default_factory=dict)

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))


def run_episodes(
    policy: Policy,
    recipe: EnvRecipe,
    episodes: int,
    seed: int,
    max_steps: int,
    metrics: Sequence[Metric] = (),
    stochastic: bool = False,
    at_once: int = ENVS_AT_ONCE,
    look: Look | None = None,
) -> Evaluation:
    """Each env plays one episode. Counting the first episodes to end would favour short ones."""
    gauges = Gauges(metrics, ("action", "episode"), "eval/")
    results: list[tuple[float, int]] = []
    capped = 0
    while len(results) < episodes:
        count = min(episodes - len(results), at_once)
        watch = gauges.watch if gauges.metrics else None
        envs = EnvBatch(
            recipe,
            count,
            derive_seed(seed, "eval"),
            "evaluation",
            len(results),
            watch,
            once=True,
            tolerant=False,
        )
        with closing(envs):
            envs.start()
            player, playing = Player(policy), np.arange(envs.count) < count
            returns, lengths = np.zeros(envs.count), np.zeros(envs.count, np.int64)
            numbers = range(len(results), len(results) + envs.count)
            noises = _noise(policy, seed, numbers) if stochastic else itertools.repeat(None)
            if look:
                look(envs.envs[0])
            for noise in itertools.islice(noises, max_steps):
                _, step = player.play(envs, noise)
                if look:
                    look(envs.envs[0])
                returns += step.reward * playing
                lengths += playing
                playing &= ~(step.terminated | step.truncated)
                if not playing.any():
                    break
        capped += int(playing.sum())
        results += zip(returns[:count].tolist(), lengths[:count].tolist(), strict=True)
    all_returns, all_lengths = zip(*results, strict=True)
    return Evaluation(all_returns, all_lengths, capped, means(gauges.take()))


def _noise(policy: Policy, seed: int, episodes: range) -> Iterator[torch.Tensor]:
    """Each episode has a stream of its own, so it goes the same way however many are played at once."""
    players = [Player(policy, NormalNoise(derive_seed(seed, "eval noise", episode))) for episode in episodes]
    chance = np.full((NOISE_STEPS, 1), EPSILON)
    while True:
        yield from torch.cat([player.draw_noise(chance) for player in players], dim=1)
