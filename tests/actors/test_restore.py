"""A restored env must go on exactly as the original does."""

import collections
import enum
import random
import threading

import gymnasium as gym
import numpy as np
import pytest

from covey.actors.envs import capture, plain
from covey.actors.envs.batch import EnvBatch
from covey.actors.envs.check import random_actions
from covey.common.seeding import Globals
from covey.common.state import decode, encode
from tests.envs import Alternating, Counter, GlobalDice, Unseeded
from tests.helpers import WAREHOUSE, recipe_of, started

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))


def restored(envs, recipe):
    twin = EnvBatch(recipe, envs.count, 0, "actor 0")
    return twin, twin.set_state(decode(encode(envs.get_state()), "a test"))


def go_on_alike(recipe, episodes, count=4, stretch=37):
    """Again and again, restore a copy from the previous copy, and step it beside the original."""
    generator = np.random.default_rng(0)
    ours, theirs = Globals(1), Globals(1)
    with ours.active():
        original = twin = EnvBatch(recipe, count, 0, "actor 0")
        original.start()
    while len(original.finished) < episodes:
        with Globals(1).active():
            twin, doubts = restored(twin, recipe)
        assert doubts == []
        theirs.set_state(ours.get_state())
        for _ in range(stretch):
            actions = random_actions(recipe.spaces, original.inputs, count, generator)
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
    assert "Unseeded.lock is a lock" in doubt
    assert twin.lengths.tolist() == twin.returns.tolist() == [0, 0]


class Opaque(Counter):
    def __init__(self, length=3):
        super().__init__(length)
        self.lock = threading.Lock()


def test_state_that_outlives_an_episode_is_noticed():
    twin, (doubt,) = restored(stepped(Opaque, 5), recipe_of(Opaque))
    assert "Opaque.total outlives an episode" in doubt
    assert twin.lengths.tolist() == [2, 2]


def test_the_action_log_is_capped(monkeypatch):
    def endless():
        return Opaque(length=10**9)

    monkeypatch.setattr(plain, "MAX_LOGGED_ACTIONS", 10)
    envs = stepped(endless, 30)
    assert len(envs._backend._actions) == 10
    assert "longer than the 10 actions" in restored(envs, recipe_of(endless))[1][0]


class Heading(enum.Enum):
    UP = 1
    DOWN = 2


class Things:
    def __init__(self):
        self.heading, self.robot = Heading.UP, Counter()


def test_plain_state_keeps_its_types_and_its_aliases():
    old, new = Things(), Things()
    old.heading, old.robot.total, old.shelf = Heading.DOWN, np.int8(3), [float("inf"), None]
    old.index = {(1, 2): old.shelf, "robot": old.robot}
    old.recent, old.dice = collections.deque([np.ones(2, order="F")], maxlen=2), random.Random(4)
    old.counts = collections.defaultdict(int, a=2)
    assert capture.restore_verified(new, decode(encode(capture.capture(old)), "a test"))
    assert new.index[1, 2] is new.shelf == old.shelf
    assert new.index["robot"] is new.robot
    assert (new.heading, type(new.robot.total), new.recent.maxlen) == (Heading.DOWN, np.int8, 2)
    assert new.dice.random() == old.dice.random()
    assert (new.counts["a"], new.counts["b"]) == (2, 0)


class Slotted:
    __slots__ = ("__dict__", "hidden")


def with_closure():
    count = [0]
    return lambda: count


GRID = np.zeros((2, 2))


@pytest.mark.parametrize(
    "value", [threading.Lock(), [GRID, GRID[0]], Slotted(), with_closure(), iter([1]), {1, 2}]
)
def test_what_is_not_fully_understood_is_not_saved(value):
    things = Things()
    things.value = value
    with pytest.raises(capture.NotPlain):
        capture.capture(things)


def test_a_restore_never_creates_an_object_of_the_users():
    old = Things()
    old.other = Counter()
    assert not capture.restore_verified(Things(), capture.capture(old))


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
    old, new = Things(), Things()
    old.level, new.level = LEVELS[2], LEVELS[0]
    assert capture.restore_verified(new, capture.capture(old))
    assert [level.pay for level in LEVELS] == [1, 2, 3]
