"""Watching a policy play: live, or as a video."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import VectorEnv

from covey.actors.envs.adapters.wrappers import NamedWrapper
from covey.actors.envs.batch import EnvRecipe
from covey.actors.evaluation import Look, run_episodes
from covey.actors.opponents import Contestant
from covey.actors.policies.policy import Policy
from covey.common.errors import ConfigError, require_extra
from covey.common.state import Array

log = logging.getLogger("covey")

MAX_GIF_FRAMES = 1_000
MAX_GIF_SIDE = 400
DEFAULT_FPS = 30


def render_gif(
    policy: Policy,
    recipe: EnvRecipe,
    seed: int,
    max_steps: int,
    stochastic: bool = False,
    opponent: Contestant | None = None,
) -> bytes:
    """The start of the first episode that `run_episodes` plays on plain envs with this seed."""
    from PIL import Image

    frames = []

    def keep(pixels: Array, fps: float) -> None:
        frame = Image.fromarray(pixels)
        frame.thumbnail((MAX_GIF_SIDE, MAX_GIF_SIDE))
        frames.append(frame.quantize(64, Image.Quantize.FASTOCTREE) if frame.mode != "L" else frame)

    fps = _film(policy, recipe, seed, min(max_steps, MAX_GIF_FRAMES), stochastic, opponent, keep)
    gif, milliseconds = io.BytesIO(), max(20, 1000 // fps)
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return gif.getvalue()


def render_mp4(
    policy: Policy,
    recipe: EnvRecipe,
    seed: int,
    max_steps: int,
    stochastic: bool = False,
    opponent: Contestant | None = None,
) -> bytes:
    """That whole episode at full size, in H.264. Frames are encoded as they come."""
    import av
    from PIL import Image

    video = io.BytesIO()
    with av.open(video, "w", format="mp4") as container:

        def encode(pixels: Array, fps: float) -> None:
            rgb = np.asarray(Image.fromarray(pixels).convert("RGB"))
            # The colour format that every player takes needs even sides.
            rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
            if not container.streams.video:
                stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1_000))
                stream.height, stream.width, stream.pix_fmt = rgb.shape[0], rgb.shape[1], "yuv420p"
            container.mux(container.streams.video[0].encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))

        _film(policy, recipe, seed, max_steps, stochastic, opponent, encode)
        container.mux(container.streams.video[0].encode(None))
    return video.getvalue()


def _film(
    policy: Policy,
    recipe: EnvRecipe,
    seed: int,
    max_steps: int,
    stochastic: bool,
    opponent: Contestant | None,
    keep: Callable[[Array, float], None],
) -> float:
    """Gives `keep` each frame and the frame rate, which it also returns."""
    recipe, metadata = _in_mode(recipe, "rgb_array", "a video")
    fps = _fps(metadata)

    def look(env: Any) -> None:
        pixels = env.render()
        if not isinstance(pixels, np.ndarray):
            raise ConfigError(f"{recipe.source.name} renders no RGB array, so there is nothing to film.")
        keep((pixels * 255 if pixels.dtype.kind == "f" else pixels).astype(np.uint8), fps)

    with drawing(f"A video of {recipe.source.name}"):
        run_episodes(policy, recipe, 1, seed, max_steps, stochastic=stochastic, look=look, opponent=opponent)
    return fps


def on_screen(recipe: EnvRecipe) -> tuple[EnvRecipe, Look | None]:
    """Envs that show themselves as they play, and what `run_episodes` has to do for that."""
    with closing(recipe.source.make()) as env:
        modes = env.metadata.get("render_modes") or ()
    modes = [mode for mode in modes if mode != "rgb_array" or not recipe.roster]  # The window is Gymnasium's.
    mode = next((mode for mode in ("human", "rgb_array", "ansi") if mode in modes), "human")
    recipe, metadata = _in_mode(recipe, mode, "rendering")
    if mode == "ansi":

        def print_frame(env: Any) -> None:
            print(env.render(), file=sys.stderr, flush=True)
            time.sleep(1 / _fps(metadata))

        return recipe, print_frame
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & os.environ.keys():
        log.warning("There is no display, so no window can open. --video writes a file instead.")
    if mode == "rgb_array":
        window = NamedWrapper("HumanRendering", _in_a_window, None)
        recipe = replace(recipe, source=replace(recipe.source, wrappers=(*recipe.source.wrappers, window)))
    return recipe, None


def _in_a_window(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    env.metadata = {**env.metadata, "render_fps": _fps(env.metadata)}
    return gym.wrappers.HumanRendering(env)


def _fps(metadata: dict[str, Any]) -> float:
    return float(metadata.get("render_fps") or DEFAULT_FPS)


@contextmanager
def drawing(purpose: str) -> Iterator[None]:
    try:
        yield
    except DependencyNotInstalled:
        require_extra(purpose, "video", "pygame")
        raise


def _in_mode(recipe: EnvRecipe, mode: str, purpose: str) -> tuple[EnvRecipe, dict[str, Any]]:
    """The recipe with that render mode, and the env's metadata."""
    source = recipe.source.with_args({"render_mode": mode})
    try:
        with source.explaining_arguments():
            env = source.make()
    except ConfigError:
        raise ConfigError(f"For {purpose}, {source.name} has to take render_mode='{mode}'.") from None
    with closing(env):
        if isinstance(env, VectorEnv):
            raise ConfigError(
                f"{purpose.capitalize()} needs a single env, not a vector env. Name one with --env."
            )
        return replace(recipe, source=source, native=False), dict(env.metadata)
