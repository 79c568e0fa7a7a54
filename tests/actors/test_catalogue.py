"""Every env and wrapper of Gymnasium, MinAtar and MiniGrid resumes to the same weights, and is exact."""

import gymnasium as gym
import minigrid.wrappers
import numpy as np
import pytest
from gymnasium import wrappers

import covey
from tests.helpers import stopped_at

SMALL = {
    "algorithm": "ppo",
    "preset": "off",
    "actors": 1,
    "envs_per_actor": 2,
    "rollout_steps": 16,
    "epochs": 1,
}
EPISODE = 19
"""So that the stop falls into the third episode."""


def check(fresh, env, **settings):
    settings |= SMALL | {"env": env, "steps": 192}
    straight = covey.train(**fresh(**settings))
    folder = stopped_at(96, **fresh(**settings)).dir
    resumed = covey.resume(folder, env=env, progress=False)
    assert covey.status(folder)["inexact_because"] == []
    assert (resumed.weights_sha256, resumed.exact) == (straight.weights_sha256, True)


def slow_but(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def ids_of(package):
    """Without the ids of envs that have left Gymnasium, whose entry point only raises."""
    return [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith(package)]


@pytest.mark.parametrize("name", slow_but(["Blackjack-v1"], ids_of("gymnasium.envs.")))
def test_gymnasiums_envs(name, fresh):
    if name == "Pusher-v4":
        pytest.skip("Gymnasium offers it only with MuJoCo 2")
    check(fresh, name, env_args={"max_episode_steps": EPISODE}, native_envs=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ids_of("gymnasium.") if gym.spec(name).vector_entry_point])
def test_gymnasiums_vector_envs(name, fresh):
    check(fresh, name, native_envs=True)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_minatar(game, fresh):
    check(fresh, f"MinAtar/{game}-v1", env_args={"max_episode_steps": EPISODE})


ONE_OF_EACH_CLASS = {gym.spec(name).entry_point: name for name in reversed(ids_of("minigrid.envs:"))}


@pytest.mark.parametrize("name", slow_but(["MiniGrid-DoorKey-5x5-v0"], ONE_OF_EACH_CLASS.values()))
def test_minigrid(name, fresh):
    check(fresh, lambda: minigrid.wrappers.ImgObsWrapper(gym.make(name, max_episode_steps=EPISODE)))


def on(name, *arguments, **keywords):
    """The env that a wrapper is tried on, and the wrapper's arguments."""
    return name, arguments, keywords


def half(values):
    return values / 2


PENDULUM, IMAGES, PARTS = "Pendulum-v1", "images", "parts"
BOTH = {
    "ClipReward": on(PENDULUM, -1, 0),
    "DtypeObservation": on(PENDULUM, np.float64),
    "FilterObservation": on(PARTS, ["obs"]),
    "FlattenObservation": on(PARTS),
    "GrayscaleObservation": on(IMAGES),
    "JaxToNumpy": on("phys2d/CartPole-v1"),
    "RescaleAction": on(PENDULUM, np.float32(-1), np.float32(1)),
    "RescaleObservation": on(PENDULUM, np.float32(-1), np.float32(1)),
    "ReshapeObservation": on(PENDULUM, (1, 3)),
    "ResizeObservation": on(IMAGES, (16, 16)),
    "TransformReward": on(PENDULUM, half),
    "ArrayConversion": on(PENDULUM, np, np),
}
SINGLE = BOTH | {
    "AddRenderObservation": on("drawn"),
    "AddWhiteNoise": on("drawn", 0.1),
    "AtariPreprocessing": on("atari"),
    "DelayObservation": on(PENDULUM, 2),
    "DiscretizeAction": on(PENDULUM, 5),
    "DiscretizeObservation": on(PENDULUM, 3),
    "FrameStackObservation": on(PENDULUM, 3),
    "ObstructView": on("drawn", 0.1, 4),
    "RenderCollection": on("drawn"),
    "HumanRendering": on("drawn"),
    "RepeatAction": on(PENDULUM, 2),
    "StickyAction": on(PENDULUM, 0.5),
    "TimeLimit": on(PENDULUM, 11),
    "TransformAction": on(PENDULUM, half, None),
    "TransformObservation": on(PENDULUM, half, None),
}
VECTOR = BOTH | {
    "TransformAction": on(PENDULUM, half),
    "TransformObservation": on(PENDULUM, half),
    "HumanRendering": on("drawn"),
    "VectorizeTransformAction": on(PENDULUM, wrappers.ClipAction),
    "VectorizeTransformObservation": on(PENDULUM, wrappers.FlattenObservation),
    "VectorizeTransformReward": on(PENDULUM, wrappers.ClipReward, min_reward=-1),
}
LEFT_OUT = {"vector"}


class Drawn(gym.Wrapper):
    """Pendulum with a small picture, since its own has 250,000 pixels."""

    render_mode = "rgb_array"

    def render(self):
        return np.resize(self.unwrapped.state * 20 % 255, (20, 20, 3)).astype(np.uint8)


def base(name):
    if name == PARTS:
        return wrappers.TimeAwareObservation(base(PENDULUM), flatten=False)
    if name == IMAGES:
        return wrappers.AddRenderObservation(base("drawn"))
    if name == "drawn":
        return Drawn(base(PENDULUM))
    if name == "atari":
        return gym.make("ale_py:ALE/Breakout-v5", frameskip=1, max_episode_steps=4 * EPISODE + 30)
    return gym.make(name, max_episode_steps=EPISODE)


@pytest.mark.parametrize("name", slow_but(["StickyAction"], sorted(set(wrappers.__all__) - LEFT_OUT)))
def test_gymnasiums_wrappers(name, fresh):
    env, arguments, keywords = SINGLE.get(name, on(PENDULUM))
    check(fresh, lambda: getattr(wrappers, name)(base(env), *arguments, **keywords))


@pytest.mark.parametrize(
    "name", slow_but(["NormalizeReward"], sorted(set(wrappers.vector.__all__) - LEFT_OUT))
)
def test_gymnasiums_vector_wrappers(name, fresh):
    env, arguments, keywords = VECTOR.get(name, on(PENDULUM))

    def make():
        return getattr(wrappers.vector, name)(
            gym.vector.SyncVectorEnv([lambda: base(env)] * 2), *arguments, **keywords
        )

    check(fresh, make)
