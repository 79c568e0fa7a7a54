"""Small tasks whose right answers are known, and which the defaults have to find."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import covey
from covey.extend import Moments, to_tensors
from covey.serve import Inferer
from tests.envs import Counter
from tests.policies import named, random_policy

SLOW = pytest.mark.slow


class Planks(gym.Env):
    """At the start, the first action pays 0.5 and ends, and the others lead onto the planks. On each, one
    action goes on, and the rest fall for -1. The far end pays 1. In a Box, an action is a quarter of it.
    """

    SAFE = (2, 1, 3, 0)

    def __init__(self, planks=4, is_box=False):
        self.planks, self.is_box = planks, is_box
        self.observation_space = Box(0, 1, (planks + 1,))
        self.action_space = Box(-1, 1, (1,)) if is_box else Discrete(4)

    def observe(self):
        return np.eye(self.planks + 1, dtype=np.float32)[self.place]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        action = min(3, int(2 * (action[0] + 1))) if self.is_box else action
        if self.place == 0 and action == 0:
            return self.observe(), 0.5, True, False, {}
        if self.place > 0 and action != self.SAFE[self.place - 1]:
            return self.observe(), -1.0, True, False, {}
        if self.place == self.planks:
            return self.observe(), 1.0, True, False, {}
        self.place += 1
        return self.observe(), 0.0, False, False, {}


class Steady(gym.Env):
    """It pays at each step, until a time limit."""

    observation_space = Discrete(2)

    def __init__(self, actions=2):
        self.action_space = Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 1.0, False, self.steps == 20, {}


class Alarm(gym.Env):
    """The input is 0, and in 0.3% of the steps a code of 1 or 2. The right action is the input."""

    observation_space, action_space = Box(0, 2, (1,)), Discrete(3)

    def observe(self):
        self.code = int(self.np_random.integers(1, 3)) if self.np_random.random() < 0.003 else 0
        return np.float32([self.code])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = (1.0 if action == self.code else -1.0) if self.code else -0.1 * (action != 0)
        return self.observe(), reward, False, self.steps == 100, {}


@SLOW
@pytest.mark.parametrize("settings", [{}, {"memory": "gru"}], ids=["plain", "memory"])
def test_dqn_walks_the_planks(train, settings):
    policy = train("dqn", Planks, seed=1, **settings).policy
    assert covey.evaluate(policy, episodes=1).mean_return == 1


@SLOW
def test_sac_walks_the_planks(train):
    policy = train("sac", Planks, env_args={"planks": 2, "is_box": True}, steps=3_000, seed=1).policy
    assert covey.evaluate(policy, episodes=1).mean_return == 1


@SLOW
def test_dqns_value_converges_within_the_default_budget(train):
    assert train("dqn", Steady, seed=1).policy.value(0) == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "steps", "period"),
    [
        ({}, 100_000, 25),
        ({}, 10_000, 25),
        ({}, 1_000_000, 100),
        ({"gamma": 0.9}, 100_000, 100),
        ({"gamma": 1}, 100_000, 5),
        ({"target_every": 100}, 100_000, 100),
    ],
)
def test_the_target_is_copied_as_often_as_the_horizon_needs(settings, steps, period):
    spaces = covey.extend.Spaces(Steady.observation_space, Discrete(2))
    assert covey.DQN(**settings).fit(spaces, steps).target_every == period


@SLOW
@pytest.mark.parametrize(("algorithm", "seed"), [("dqn", 1), ("ppo", 2), ("ppo", 3)])
def test_each_alarm_code_gets_its_own_action(train, algorithm, seed):
    policy = train(algorithm, Alarm, seed=seed).policy
    assert [policy.act([code]) for code in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("outliers", ["compress", "clip"])
def test_values_far_out_are_the_same_in_every_forward_pass(outliers):
    settings = {"normalize_observations": True, "observation_outliers": outliers}
    policy = random_policy("ppo", Box(-np.inf, np.inf, (1,)), Box(-1e3, 1e3, (1,)), hidden=[], **settings)
    module, seen = policy._module, np.float32([[-300], [5], [10], [20], [40], [3e38]])
    module.absorb({"observation": Moments(1, np.zeros(1), np.ones(1))})
    encoded = module.encode(to_tensors({"observation": seen}))[0][:, 0].tolist()
    if outliers == "clip":
        assert encoded == [-10, 5, 10, 10, 10, 10]
    else:
        assert encoded == pytest.approx([-44.012, 5, 10, 16.931, 23.863, 700.776], abs=1e-3)
    seen = seen[:-1]
    with torch.no_grad():
        expected = module(to_tensors({"observation": seen}), torch.zeros(len(seen), 1))[0].numpy()
    assert len(np.unique(expected)) == (3 if outliers == "clip" else 5)
    for row in range(len(seen)):  # The fast pass takes another way for a batch with such a value.
        fast = policy._player.act({"observation": seen[row : row + 1]}).action
        np.testing.assert_allclose(fast[0], expected[row], rtol=1e-5)


@SLOW
def test_an_export_keeps_values_far_out_distinct(tmp_path):
    policy = random_policy("dqn", Box(-np.inf, np.inf, (1,)), normalize_observations=True)
    covey.export(policy, tmp_path / "policy.onnx")
    seen = np.float32([[-300], [5], [10], [20], [40]])
    served = Inferer(tmp_path / "policy.onnx").infer(dict(enumerate(map(named, seen))))
    values = [float(served[row]["value"]) for row in range(len(seen))]
    assert values == pytest.approx(list(map(policy.value, seen)), rel=1e-4)
    assert len(set(values)) == len(seen)


@pytest.mark.parametrize(("clip_rewards", "value"), [(False, 10), (True, 1)])
def test_a_value_is_that_of_the_rewards_that_were_learned_from(train, clip_rewards, value):
    small = {"steps": 1_500, "warmup_steps": 100, "hidden": [16], "learning_rate": 0.1, "anneal_rate_to": 0}
    env_args = {"length": 1, "rewards": [10.0]}
    policy = train("dqn", Counter, env_args=env_args, clip_rewards=clip_rewards, seed=1, **small).policy
    assert policy.value([0]) == pytest.approx(value, rel=0.05)


class Normed(covey.DQN):
    layer_norm: bool = True


class Central(covey.PPO):
    central_value: bool = True


class Remembering(covey.DQN):
    memory: str = "torch.nn:RNNCell"


def test_a_default_that_a_subclass_declares_again_takes_effect(train):
    def layers(kind):
        return set(map(type, train(kind, "CartPole-v1", steps=100).policy._module.modules()))

    assert torch.nn.LayerNorm in layers(Normed) - layers(covey.DQN)
    assert torch.nn.RNNCell in layers(Remembering)
    assert Central().needs_state()
