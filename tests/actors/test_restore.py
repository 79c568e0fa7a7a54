"""A restored env must go on exactly as the original does."""

import socket
import threading

import gymnasium as gym
import numpy as np
import pytest

from covey.actors.envs.backends import plain
from covey.actors.envs.backends.seeded import TOO_LONG
from covey.actors.envs.resumable import ResumableBatch
from covey.common.seeding import Globals
from covey.common.state import decode, encode
from tests.envs import Alternating, Counter, GlobalDice, Unseeded
from tests.helpers import WAREHOUSE, recipe_of, started

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))


def restored(envs, recipe):
    twin = ResumableBatch(recipe, envs.count, 0, "actor 0")
    return twin, twin.set_state(decode(encode(envs.get_state()), "a test"))


def go_on_alike(recipe, episodes, count=4, stretch=37):
    """Again and again, restore a copy from the previous copy, and step it beside the original."""
    generator = np.random.default_rng(0)
    ours, theirs = Globals(1), Globals(1)
    with ours.active():
        original = twin = ResumableBatch(recipe, count, 0, "actor 0")
        original.start()
    while len(original.finished) < episodes:
        with Globals(1).active():
            twin, doubts = restored(twin, recipe)
        assert doubts == []
        theirs.set_state(ours.get_state())
        for _ in range(stretch):
            actions = original.random_actions(generator)
            with ours.active():
                expected = original.step(actions)
            with theirs.active():
                found = twin.step(actions)
            for name in ("inputs", "reward", "terminated", "truncated", "valid", "finals"):
                np.testing.assert_equal(getattr(found, name), getattr(expected, name))
        assert twin.finished == original.finished[len(original.finished) - len(twin.finished) :]


def cases(quick, long):
    return [quick, pytest.param(*long, marks=pytest.mark.slow)]


@pytest.mark.parametrize(
    ("env", "episodes"),
    [
        ("CartPole-v1", 200),
        ("FrozenLake-v1", 200),
        (Alternating, 200),
        (GlobalDice, 200),
        (WAREHOUSE, 12),
        ("Pendulum-v1", 8),
        (TAXI, 8),
        *cases(("MinAtar/Breakout-v1", 200), ("MinAtar/Breakout-v1", 2_000)),
        *cases(("LunarLander-v3", 12), ("LunarLander-v3", 300)),
        *cases(("Hopper-v5", 30), ("Hopper-v5", 300)),
    ],
)
def test_a_restored_env_goes_on_as_the_original(env, episodes):
    go_on_alike(recipe_of(env), episodes)


def test_so_does_a_native_vector_env():
    go_on_alike(recipe_of("CartPole-v1", native=True), 200)


@pytest.mark.parametrize("episodes", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_so_does_atari(episodes):
    go_on_alike(recipe_of("ALE/Breakout-v5"), episodes, count=1, stretch=110)


def stepped(env, steps):
    envs = started(env)
    for _ in range(steps):
        envs.step(np.zeros(2, int))
    return envs


def test_an_env_that_cannot_be_restored_starts_afresh_and_says_why():
    twin, (doubt,) = restored(stepped(Unseeded, 5), recipe_of(Unseeded))
    assert "did not lead to the same observation" in doubt
    assert "Unseeded.link holds a socket" in doubt
    assert twin.lengths.tolist() == twin.returns.tolist() == [0, 0]


class Locked(Alternating):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Opaque(Counter):
    def __init__(self, length=3):
        super().__init__(length)
        self.link = socket.socket(socket.AF_UNIX)

    def close(self):
        self.link.close()


@pytest.mark.parametrize("env", [Locked, Opaque])
def test_state_that_outlives_an_episode_is_put_back_beside_what_is_opaque(env):
    envs = stepped(env, 11)
    twin, reasons = restored(envs, recipe_of(env))
    assert reasons == []
    assert [each.total for each in twin._backend.envs] == [11, 11]
    go_on_alike(recipe_of(env), 30, stretch=7)


def test_the_action_log_is_capped(monkeypatch):
    def endless():
        return Opaque(length=10**9)

    monkeypatch.setattr(plain, "MAX_LOGGED_ACTIONS", 10)
    envs = stepped(endless, 64)  # The log is trimmed every 32 steps.
    assert len(envs._backend._actions) == 10
    assert TOO_LONG in restored(envs, recipe_of(endless))[1][0]


class Level:
    def __init__(self, pay):
        self.pay = pay


LEVELS = [Level(1), Level(2), Level(3)]


class Levels(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = LEVELS[0]
        return 0, {}

    def step(self, action):
        if self.level is LEVELS[-1]:
            return 0, 0.0, True, False, {}
        self.level = LEVELS[LEVELS.index(self.level) + 1]
        return self.level.pay, float(self.level.pay), False, False, {}


def test_objects_that_envs_share_keep_their_content_and_identity():
    go_on_alike(recipe_of(Levels), 20, stretch=4)
    assert [level.pay for level in LEVELS] == [1, 2, 3]
