"""RLlib's env runner works in this process, so these tests start no Ray."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import covey
from tests.policies import FLAT, IMAGE, MIXED, NESTED, THREE, UNEVEN, mask_for, random_policy

pytest.importorskip("tree", reason="needs the rllib extra")

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner


class Slides(gym.Env):
    """Shows the same 12 random observations in every episode, and pays by the action and the step."""

    def __init__(self, config):
        self.observation_space, self.action_space, self.masked = config["spaces"]

    def show(self):
        self.observation_space.seed(self.count)
        info = (
            {"action_mask": mask_for(self.action_space, np.random.default_rng(self.count))}
            if self.masked
            else {}
        )
        return self.observation_space.sample(), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        observation, info = self.show()
        over = self.count == 12
        return (
            observation,
            float(np.sum(spaces.flatten(self.action_space, action).cumsum())) * self.count,
            over,
            False,
            {} if over else info,
        )


class SameStart(gym.Wrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=3)


def own_return(policy, env):
    (observation, info), total, over = env.reset(), 0.0, False
    while not over:
        observation, reward, terminated, truncated, info = env.step(
            policy.act(observation, info.get("action_mask"))
        )
        total, over = total + reward, terminated or truncated
    return total


def rllib_returns(config, explore=False):
    runner = SingleAgentEnvRunner(config=config.env_runners(num_envs_per_env_runner=2).debugging(seed=1))
    try:
        return [episode.get_return() for episode in runner.sample(num_episodes=4, explore=explore)]
    finally:
        runner.stop()


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("dqn", marks=pytest.mark.slow)])
def test_rllibs_env_runner_gets_a_trained_policys_return(algorithm, train, tmp_path):
    result = train(algorithm, "CartPole-v1", steps=6_000, normalize_observations=True, seed=1)
    module = covey.to_rllib(tmp_path / "run0")
    expected = own_return(result.policy, SameStart())
    assert isinstance(module, RLModule) and expected > 30
    assert rllib_returns(module.configure(PPOConfig().environment(SameStart))) == [expected] * 4


@pytest.mark.parametrize(
    ("algorithm", "shown"),
    [
        ("dqn", (NESTED, THREE, True)),
        ("dqn", (IMAGE, THREE, False)),
        ("ppo", (spaces.Discrete(7, start=2), spaces.MultiDiscrete([2, 4], start=[-1, 3]), True)),
        ("ppo", (FLAT, spaces.MultiBinary(3), True)),
        ("ppo", (NESTED, UNEVEN, False)),
        ("ppo", (FLAT, MIXED, True)),
        ("ppo", (FLAT, MIXED, False)),
        ("ppo", (FLAT, spaces.Box(-3, 9, (2,), np.int32), False)),
        ("ppo", (FLAT, spaces.Box(0, np.inf, (2,)), False)),
    ],
)
def test_every_kind_of_space_gives_the_same_return(algorithm, shown):
    policy = random_policy(algorithm, *shown)
    module, expected = covey.to_rllib(policy), own_return(policy, Slides({"spaces": shown}))

    def config():
        return PPOConfig().environment(Slides, env_config={"spaces": shown})

    assert rllib_returns(module.configure(config())) == pytest.approx([expected] * 4, rel=1e-4)
    by_spec = config().rl_module(rl_module_spec=RLModuleSpec.from_module(module))
    if shown[2]:
        with pytest.raises(covey.ConfigError, match=r"module\.configure"):
            rllib_returns(by_spec)
    else:
        assert rllib_returns(by_spec) == pytest.approx([expected] * 4, rel=1e-4)


def test_exploring_samples_from_the_configs_seed():
    config = PPOConfig().environment(Slides, env_config={"spaces": (FLAT, UNEVEN, False)})
    config = covey.to_rllib(random_policy("ppo", FLAT, UNEVEN)).configure(config)
    returns = rllib_returns(config, explore=True)
    assert len(set(returns)) == 4 and returns == rllib_returns(config, explore=True)


def test_the_module_gives_values_and_survives_rllibs_checkpoint(tmp_path):
    policy = random_policy("dqn")
    covey.to_rllib(policy).save_to_path(tmp_path)
    module, batch = RLModule.from_checkpoint(tmp_path), {"obs": torch.ones(2, 4)}
    assert module.compute_values(batch).tolist() == pytest.approx([policy.value(np.ones(4))] * 2, rel=1e-5)
    with pytest.raises(covey.ConfigError, match="no connector that flattens"):
        module.forward_inference({"obs": torch.ones(2, 5)})
