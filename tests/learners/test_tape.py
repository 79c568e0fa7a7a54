import gymnasium as gym
import numpy as np
import pytest
import torch

import covey
from covey.learners.update import tape
from tests.gpu.test_on_a_gpu import RUNS
from tests.helpers import FULL_DQN, FULL_PPO

SLOW = pytest.mark.slow


@pytest.fixture
def plays(monkeypatch):
    """Tapes are made early. The list grows whenever one is played."""
    played, play = [], tape._Tape.play
    monkeypatch.setattr(tape, "FIRST_CALLS", 2)
    monkeypatch.setattr(tape._Tape, "play", lambda *given: played.append(given[0]) or play(*given))
    return played


class Drifting(gym.Wrapper):
    """After a while its observations are far from 0 for their spread, which a normalizer treats apart."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space, self.time = gym.spaces.Box(-np.inf, np.inf, (5,), np.float64), 0

    def reset(self, **given):
        observation, info = self.env.reset(**given)
        return self.seen(observation), info

    def step(self, action):
        self.time += 1
        observation, *rest = self.env.step(action)
        return self.seen(observation), *rest

    def seen(self, observation):
        return np.append(observation, 1 + 1e-5 * (self.time > 60) * observation[0])


CASES = {
    "dqn": FULL_DQN,
    "ppo": FULL_PPO,
    "sac": RUNS["sac"] | {"hidden": [32], "samples_per_insert": 16, "batch_size": 32},
    "statistics that change the pass": FULL_PPO | {"env": Drifting},
    "rows that are not aligned": FULL_DQN
    | {"batch_size": 33, "normalize_observations": False, "steps": 6_000},
    "parts": FULL_PPO | {"learners": 2},
    "quantiles": FULL_DQN | {"quantiles": 4, "munchausen": True},
    "continuous": FULL_PPO | {"env": "Pendulum-v1", "vtrace": True},
    "masks": FULL_PPO | {"env": "classic/tictactoe-v3"},
    "ppo with memory": RUNS["ppo-memory"],
    "dqn with memory": RUNS["dqn-memory"] | {"batch_size": 192, "samples_per_insert": 8},
}


@pytest.mark.parametrize(
    "name", [*list(CASES)[:4], *(pytest.param(one, marks=SLOW) for one in list(CASES)[4:])]
)
def test_a_run_has_the_same_bits_with_and_without_tapes(train, plays, monkeypatch, name):
    settings = {"steps": 1_200} | CASES[name]
    taped = train(**settings)
    assert max(map(plays.count, plays)) > tape.CHECKED_CALLS
    monkeypatch.setattr(tape, "MAX_TAPES", 0)
    assert taped.weights_sha256 == train(**settings).weights_sha256


class Hooked(covey.PPO):
    """It may change what covey's own loss does, from Python."""

    def learner(self, updater, generator):
        return super().learner(updater, generator)

    def repays_compiling(self, steps):
        return False


def test_an_algorithm_with_code_of_its_own_gets_no_tape(train, plays):
    assert train(**FULL_PPO | {"algorithm": Hooked}, steps=640).updates > 10 and not plays


def counting():
    calls = []
    return lambda batch: calls.append(1) or {"sum": batch[0].sum() * len(calls)}


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(counting(), id="a Python number that changes"),
        pytest.param(lambda batch: {"sum": batch[0] * batch[0].max().item()}, id="a value that is read"),
        pytest.param(lambda batch: {"sum": batch[0].repeat(2**20).sum()}, id="a large pass"),
    ],
)
def test_a_pass_that_a_tape_cannot_repeat_stays_eager(plays, compute):
    tapes = tape.Tapes()
    for number in range(1, 10):
        tapes.run("key", compute, (torch.full((4,), float(number)),))
    assert len(plays) <= 1
