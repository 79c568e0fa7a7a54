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
from PIL import Image

from covey.actors.envs.adapters.wrappers import NamedWrapper
from covey.actors.envs.batch import EnvRecipe
from covey.actors.evaluation import Look, Playable, run_episodes
from covey.actors.rivals import Chooser
from covey.common.errors import ConfigError, require_extra

log = logging.getLogger("covey")

MAX_GIF_FRAMES = 1_000
MAX_GIF_SIDE = 400
DEFAULT_FPS = 30


def render_video(
    suffix: str,
    policy: Playable,
    recipe: EnvRecipe,
    seed: int,
    max_steps: int,
    stochastic: bool = False,
    opponent: Chooser | None = None,
) -> bytes:
    """A ".gif" or ".mp4" of the first episode that `run_episodes` plays on plain envs with this seed."""
    recipe, metadata = _in_mode(recipe, "rgb_array", "a video")
    encoder, steps = (_gif, min(max_steps, MAX_GIF_FRAMES)) if suffix == ".gif" else (_mp4, max_steps)
    video = io.BytesIO()
    with encoder(video, _fps(metadata)) as add_frame, drawing(f"A video of {recipe.source.name}"):

        def look(env: Any) -> None:
            pixels = env.render()
            if not isinstance(pixels, np.ndarray):
                raise ConfigError(f"{recipe.source.name} renders no RGB array, so there is nothing to film.")
            add_frame(
                Image.fromarray((pixels * 255 if pixels.dtype.kind == "f" else pixels).astype(np.uint8))
            )

        run_episodes(policy, recipe, 1, seed, steps, stochastic=stochastic, look=look, opponent=opponent)
    return video.getvalue()


@contextmanager
def _gif(file: io.BytesIO, fps: float) -> Iterator[Callable[[Image.Image], None]]:
    frames = []

    def add(frame: Image.Image) -> None:
        frame.thumbnail((MAX_GIF_SIDE, MAX_GIF_SIDE))
        frames.append(frame.quantize(64, Image.Quantize.FASTOCTREE) if frame.mode != "L" else frame)

    yield add
    frames[0].save(
        file, "GIF", save_all=True, append_images=frames[1:], duration=max(20, 1000 // fps), loop=0
    )


@contextmanager
def _mp4(file: io.BytesIO, fps: float) -> Iterator[Callable[[Image.Image], None]]:
    """H.264 at full size. Frames are encoded as they come."""
    import av

    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1_000))

        def add(frame: Image.Image) -> None:
            # The colour format that every player takes needs even sides.
            padding = [(0, frame.height % 2), (0, frame.width % 2), (0, 0)]
            rgb = np.pad(np.asarray(frame.convert("RGB")), padding, "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width, stream.pix_fmt = rgb.shape[0], rgb.shape[1], "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))

        yield add
        container.mux(stream.encode(None))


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
        if source.instance and env.render_mode != mode:
            raise ConfigError(f"For {purpose}, give {source.name} the env argument render_mode='{mode}'.")
        return replace(recipe, source=source, native=False), dict(env.metadata)
