"""Episodes on seeded envs of their own, greedy or sampled."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.envs.step import Step
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.policies.policy import Policy
from covey.common.metrics import Gauges, Metric, means
from covey.common.seeding import derive_seed
from covey.common.state import Array

ENVS_AT_ONCE = 32
EPSILON = 0.05
"""How often DQN acts at random when it samples, as in `policy.act`."""
NOISE_STEPS = 16
ROLLOUT_BYTES = 2**22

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
    player, capped = Player(policy), 0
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
            player.memory = None
            numbers = range(len(results), len(results) + envs.count)
            noises = _noise(policy, seed, numbers) if stochastic else itertools.repeat(None)
            returns, lengths, playing = _play_once(envs, count, player, noises, max_steps, look)
        capped += int(playing.sum())
        results += zip(returns[:count].tolist(), lengths[:count].tolist(), strict=True)
    all_returns, all_lengths = zip(*results, strict=True)
    return Evaluation(all_returns, all_lengths, capped, means(gauges.take()))


def _play_once(
    envs: EnvBatch,
    count: int,
    player: Player,
    noises: Iterator[Array | None],
    max_steps: int,
    look: Look | None,
) -> tuple[Array, Array, Array]:
    """The return and length of the first episode of the first `count` envs, and which have not ended."""
    playing = np.arange(envs.count) < count
    returns, lengths = np.zeros(envs.count), np.zeros(envs.count, np.int64)

    def is_over(step: Step) -> bool:
        player.observe(step)
        if look:
            look(envs.envs[0])
        np.add(returns, step.reward, out=returns, where=playing)
        np.add(lengths, playing, out=lengths)
        playing[step.terminated | step.truncated] = False
        return not np.count_nonzero(playing)

    if look:
        look(envs.envs[0])
    at_once = max(1, min(64, ROLLOUT_BYTES // sum(rows.nbytes for rows in envs.inputs.values())))
    for first in range(0, max_steps, at_once):
        envs.run(min(at_once, max_steps - first), lambda seen: player.act(seen, next(noises)).action, is_over)
        if not playing.any():
            break
    return returns, lengths, playing


def _noise(policy: Policy, seed: int, episodes: range) -> Iterator[Array]:
    """Each episode has a stream of its own, so it goes the same way however many are played at once."""
    players = [Player(policy, NormalNoise(derive_seed(seed, "eval noise", episode))) for episode in episodes]
    chance = np.full((NOISE_STEPS, 1), EPSILON)
    while True:
        yield from np.concatenate([player.draw_noise(chance) for player in players], axis=1)
