"""Greedy episodes on seeded envs of their own."""

import io
import itertools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import VectorEnv

from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.player import Player
from covey.actors.policies.policy import Policy
from covey.actors.spaces.actions import MASK
from covey.common.errors import ConfigError, require_extra
from covey.common.metrics import Gauges, Metric, means
from covey.common.seeding import derive_seed

ENVS_AT_ONCE = 32
MAX_VIDEO_FRAMES = 1_000
MAX_VIDEO_SIDE = 400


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
) -> Evaluation:
    """Each env plays one episode. Counting the first episodes to end would favour short ones."""
    gauges = Gauges(metrics, ("action", "episode"), "eval/")
    results: list[tuple[float, int]] = []
    capped = 0
    while len(results) < episodes:
        count = min(episodes - len(results), ENVS_AT_ONCE)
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
            for _ in range(max_steps):
                _, step = player.play(envs)
                returns += step.reward * playing
                lengths += playing
                playing &= ~(step.terminated | step.truncated)
                if not playing.any():
                    break
        capped += int(playing.sum())
        results += zip(returns[:count].tolist(), lengths[:count].tolist(), strict=True)
    all_returns, all_lengths = zip(*results, strict=True)
    return Evaluation(all_returns, all_lengths, capped, means(gauges.take()))


def render_gif(policy: Policy, recipe: EnvRecipe, seed: int, max_steps: int) -> bytes:
    """The start of the first episode that `run_episodes` plays on plain envs with this seed, as a GIF."""
    from PIL import Image

    spaces, env, player = recipe.spaces, _renderable(recipe), Player(policy)
    with closing(env):
        observation, info = env.reset(seed=derive_seed(derive_seed(seed, "eval"), "env", 0, 0))
        frames, ended = [], False
        for step in itertools.count():
            pixels = _render(env, recipe)
            if not isinstance(pixels, np.ndarray):
                raise ConfigError(f"{recipe.source.name} renders no RGB array, so there is nothing to film.")
            frame = Image.fromarray((pixels * 255 if pixels.dtype.kind == "f" else pixels).astype(np.uint8))
            frame.thumbnail((MAX_VIDEO_SIDE, MAX_VIDEO_SIDE))
            frames.append(frame.quantize(64, Image.Quantize.FASTOCTREE) if frame.mode != "L" else frame)
            if ended or step >= min(max_steps, MAX_VIDEO_FRAMES):
                break
            inputs = spaces.empty(1)
            spaces.write(inputs, 0, observation, info.get(MASK) if spaces.masked else None)
            observation, _, terminated, truncated, info = env.step(
                spaces.actions.decode(player.act(inputs).action)[0]
            )
            ended = terminated or truncated
        milliseconds = max(20, 1000 // (env.metadata.get("render_fps") or 30))
    gif = io.BytesIO()
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return gif.getvalue()


def _render(env: Any, recipe: EnvRecipe) -> Any:
    try:
        return env.render()
    except DependencyNotInstalled:
        require_extra(f"A video of {recipe.source.name}", "video", "pygame")
        raise


def _renderable(recipe: EnvRecipe) -> Any:
    source = replace(recipe.source, args={**recipe.source.args, "render_mode": "rgb_array"})
    try:
        with source.explaining_arguments():
            env = source.make()
    except ConfigError:
        raise ConfigError(f"For a video, {source.name} has to take render_mode='rgb_array'.") from None
    if isinstance(env, VectorEnv):
        env.close()
        raise ConfigError("A video needs a single env, not a vector env. Name one with --env.")
    return env
