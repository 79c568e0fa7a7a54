"""Every env and wrapper of Gymnasium, MinAtar and MiniGrid resumes to the same weights, and is exact."""

import gymnasium as gym
import minigrid.wrappers
import numpy as np
import pytest
from gymnasium import wrappers

import covey
from covey.common.state import encode
from tests.actors.resuming import Case, resume
from tests.helpers import started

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


def straight_and_resumed(fresh, env, **settings):
    straight = covey.train(**fresh(**settings, **SMALL, env=env, steps=128, checkpoint_every=70))
    middle = covey.status(straight.dir)["checkpoints"][-2]
    return straight, covey.resume(straight.dir, env=env, from_step=middle, progress=False)


def check(fresh, env, **settings):
    straight, resumed = straight_and_resumed(fresh, env, **settings)
    assert covey.status(resumed.dir)["inexact_because"] == []
    assert (resumed.weights_sha256, resumed.exact) == (straight.weights_sha256, True)


def check_wrapper(fresh, name, env):
    if name.startswith("Normalize"):  # No new run takes these, but a stored one may have them.
        assert resume(env) == (True, [])
    else:
        check(fresh, env)


def slow_but(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def ids_of(package):
    """Without the ids of envs that have left Gymnasium, whose entry point only raises."""
    return [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith(package)]


def need_jax_for(name):
    if name.lower().startswith(("phys2d/", "tabular/", "jax")):
        pytest.importorskip("flax")


WALKERS = ["BipedalWalker-v3", "BipedalWalkerHardcore-v3"]


@pytest.mark.parametrize(
    "name", slow_but(["Blackjack-v1"], [name for name in ids_of("gymnasium.envs.") if name not in WALKERS])
)
def test_gymnasiums_envs(name, fresh):
    if name == "Pusher-v4":
        pytest.skip("Gymnasium offers it only with MuJoCo 2")
    need_jax_for(name)
    check(fresh, name, env_args={"max_episode_steps": EPISODE}, native_envs=False)


@pytest.mark.parametrize("name", slow_but(WALKERS[:1], WALKERS))
def test_a_box2d_world_that_outlives_episodes_is_exact_only_in_the_first(name):
    assert resume(name, stops=[9], more=9, count=1, max_episode_steps=60) == (True, [])
    # Here BipedalWalker-v3 has the saved positions and velocities, and still goes another way.
    _, reasons = resume(name, stops=[181], more=1, count=1, max_episode_steps=60)
    assert any("BipedalWalker.world is a Box2D world that outlives" in reason for reason in reasons)


class FreshWorld(gym.Wrapper):
    def reset(self, **arguments):
        self.unwrapped.world, self.unwrapped.terrain = type(self.unwrapped.world)(), []
        return super().reset(**arguments)


@pytest.mark.slow
def test_a_new_world_in_each_episode_is_the_way_out():
    def make():
        return FreshWorld(gym.make(WALKERS[0], max_episode_steps=60))

    assert resume(make, stops=[121, 60, 62], more=55, count=1) == (True, [])


@pytest.mark.slow
def test_jax_arrays_come_back_and_a_constant_one_is_not_stored(tmp_path):
    pytest.importorskip("jax")
    env = Case(
        "self.table, self.x = jnp.arange(1e5), [jnp.asarray(0.5), jnp.zeros((2, 2), jnp.bfloat16)]",
        "self.x = [item + n for item in self.x]",
        module="import jax.numpy as jnp",
    ).write(tmp_path)
    assert resume(env) == (True, [])
    assert len(encode(started(env).get_state())) < 20_000


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ids_of("gymnasium.") if gym.spec(name).vector_entry_point])
def test_gymnasiums_vector_envs(name, fresh):
    need_jax_for(name)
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
    "JaxToTorch": on("phys2d/CartPole-v1"),
    "RecordVideo": on("drawn", "videos", episode_trigger=lambda episode: episode == 2, disable_logger=True),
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
LEFT_OUT = {"vector", "DictInfoToList"}
"""A module, and a wrapper that covey refuses, since its info is no dict."""


@pytest.fixture
def wrapper(name, tmp_path, monkeypatch):
    need_jax_for(name)
    if name == "RecordVideo":
        pytest.importorskip("moviepy")
        monkeypatch.chdir(tmp_path)
    return name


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
def test_gymnasiums_wrappers(wrapper, fresh):
    env, arguments, keywords = SINGLE.get(wrapper, on(PENDULUM))
    check_wrapper(fresh, wrapper, lambda: getattr(wrappers, wrapper)(base(env), *arguments, **keywords))


@pytest.mark.parametrize(
    "name", slow_but(["NormalizeReward"], sorted(set(wrappers.vector.__all__) - LEFT_OUT))
)
def test_gymnasiums_vector_wrappers(wrapper, fresh):
    env, arguments, keywords = VECTOR.get(wrapper, on(PENDULUM))

    def make():
        return getattr(wrappers.vector, wrapper)(
            gym.vector.SyncVectorEnv([lambda: base(env)] * 2), *arguments, **keywords
        )

    check_wrapper(fresh, wrapper, make)
