"""Demonstrations, which stay for the whole run and fill their share of each minibatch."""

import shutil

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.common.errors import ConfigError
from covey.extend import importance_weights
from tests.helpers import FULL_DQN, stopped_at
from tests.robots.test_hindsight import spying

MARK = 99.0


def marked(steps=20):
    """A CartPole episode whose first input no real one has."""
    observations = np.float32([[MARK, time, 0, 0] for time in range(steps + 1)])
    ends = np.arange(steps) == steps - 1
    return {"obs": observations, "actions": [1] * steps, "rewards": [2.0] * steps, "terminateds": ends}


@pytest.mark.parametrize(("more", "rows"), [({}, 16), ({"demo_share": 0.25, "prioritized": False}, 8)])
def test_they_fill_their_share_to_the_end_and_weigh_as_much(train, more, rows):
    samples = []
    settings = FULL_DQN | {"algorithm": spying(samples), "replay_capacity": 300} | more
    train(**settings, demos=[marked(), marked(5)], steps=2_000)
    *replay, demos = last = samples[-3:]
    assert [one.keys.shape[1] for one in last] == [(32 - rows) // 2, (32 - rows) // 2, rows]
    assert (demos.inputs["observation"][..., 0] == MARK).all()
    assert not any((one.inputs["observation"][..., 0] == MARK).any() for one in replay)
    assert len({key for one in samples[2::3] for key in one.keys.ravel()}) == 25
    assert importance_weights(last, 0.7) == pytest.approx(1)


class Lock(gym.Env):
    """Only twelve right turns in a row pay, and a wrong one ends the episode."""

    observation_space, action_space = gym.spaces.Discrete(13), gym.spaces.Discrete(4)
    CODE = (2, 0, 3, 1, 1, 3, 0, 2, 2, 1, 0, 3)

    def reset(self, *, seed=None, options=None):
        self.pins = 0
        return 0, {}

    def step(self, action):
        is_right = bool(action == self.CODE[self.pins])
        self.pins += is_right
        return self.pins, float(self.pins == 12), self.pins == 12 or not is_right, False, {}


@pytest.mark.parametrize("memory", [None, pytest.param("gru", marks=pytest.mark.slow)])
def test_one_demonstration_opens_a_lock_that_chance_does_not(train, memory):
    opened = {"obs": list(range(13)), "actions": Lock.CODE, "rewards": [0] * 11 + [1]}
    opened["terminateds"] = [False] * 11 + [True]
    settings = {"steps": 8_000, "gamma": 0.9, "memory": memory, "samples_per_insert": 64 if memory else 16}
    returns = [
        covey.evaluate(train("dqn", Lock, **settings, **one).policy).mean_return
        for one in ({}, {"demos": [opened]})
    ]
    assert returns == [0, 1]


@pytest.fixture
def recording(train, tmp_path):
    covey.record(train("ppo", "CartPole-v1", steps=1).policy, path := tmp_path / "demos.parquet", episodes=3)
    return path


def test_a_resume_is_exact_until_they_change(train, fresh, recording, tmp_path):
    settings = FULL_DQN | {"demos": recording, "steps": 1_200}
    folder = stopped_at(600, **fresh(**settings)).dir
    shutil.copytree(folder, other := tmp_path / "other")
    result = covey.resume(folder)
    assert (result.weights_sha256, result.exact) == (train(**settings).weights_sha256, True)
    assert covey.verify(folder, from_step=0)
    recording.unlink()
    with pytest.raises(ConfigError, match=r"demos\.parquet"):
        covey.resume(other)
    covey.record(result.policy, recording, episodes=2)
    assert not covey.resume(other).exact
    assert "the data of the demos has changed" in covey.status(other)["inexact_because"][0]


def test_those_in_memory_are_asked_for_again(train, fresh):
    settings = FULL_DQN | {"demos": [marked()], "steps": 1_000}
    folder = stopped_at(500, **fresh(**settings)).dir
    with pytest.raises(ConfigError, match="Pass them again as demos="):
        covey.resume(folder)
    result = covey.resume(folder, demos=[marked()])
    assert (result.weights_sha256, result.exact) == (train(**settings).weights_sha256, True)


def test_from_the_command_line(command, recording):
    line = f"train dqn CartPole-v1 --demos {recording} --demos {recording} --steps 1500 --inline --dir run"
    assert command(f"{line} --demo-share 0.3")[0] == 0
    assert covey.status("run")["updates"] > 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"algorithm": "ppo"}, "demos has no effect with PPO"),
        ({"demos": None, "demo_share": 0.2}, "demo_share has no effect without demos"),
        ({"demo_share": 0.999}, "leaves some shard no part"),
        ({"env": "Acrobot-v1"}, "trajectory 0"),
    ],
)
def test_refusals(train, tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        train(**{"algorithm": "dqn", "env": "CartPole-v1", "demos": [marked()]} | settings)
    assert not list(tmp_path.iterdir())
