"""DQN's quantiles and Munchausen bonus, and PPO's V-trace."""

import math
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.extend import Spaces, Updater, gae, vtrace
from covey.learners.sources.transitions import TransitionBatch
from tests.envs import Bandit, tiny_network
from tests.helpers import FULL_DQN, FULL_PPO, stopped_at
from tests.memory.memory_envs import Noisy
from tests.policies import FLAT, named, random_policy, situations

BOTH = {"quantiles": 4, "munchausen": True}
RETURNS = TransitionBatch.returns


def one_step(online, target, **settings):
    """For a step with action 1, reward 10 and discount 0.5. The third action is illegal after it."""
    algorithm = covey.DQN(hidden=[], dueling=False, **settings)
    policy = algorithm.policy(Spaces(FLAT, spaces.Discrete(3), masked=True))
    learner = algorithm.learner(Updater(policy, algorithm), None).objective
    for network, bias in ((policy, online), (learner._target.network, target)):
        network.head.weight.data[:], network.head.bias.data[:] = 0, torch.tensor(bias).ravel()
    seen, after = (
        {"observation": torch.zeros(1, 4), "action_mask": torch.tensor([[True, True, third]])}
        for third in (True, False)
    )
    batch = {"action": torch.tensor([[1]]), "reward": torch.tensor([10.0]), "discount": torch.tensor([0.5])}
    return learner, (seen, batch | {"weight": torch.ones(1)}, after)


def targets(online, target, **settings):
    learner, step = one_step(online, target, **settings)
    with mock.patch.object(TransitionBatch, "returns", autospec=True, side_effect=RETURNS) as returns:
        learner._loss(*step)
    return RETURNS(*returns.call_args.args)[0].tolist()


def test_the_td_error_moves_the_mean_and_the_quantile_loss_only_spreads():
    learner, step = one_step([[0.0, 9, 0], [0, 11.5, 0]], [[0.0, 2, 0], [2, 4, 0]], quantiles=2)
    loss = learner._loss(*step)[0]
    # The targets are 11 and 12. The mean is off by 1.25, the low quantile by 2 and 3, the high one by 0.5.
    assert loss.item() == pytest.approx(1.25**2 + (0.25 * (1.5 + 2.5) + (0.25 + 0.75) * 0.125) / 4)
    low, high = torch.autograd.grad(loss, learner._online.head.bias)[0].view(2, 3)[:, 1].tolist()
    assert low + high == pytest.approx(-2 * 1.25)
    assert low - high == pytest.approx(-0.25 * 2 / 4 + (0.75 - 0.25) * 0.5 / 4)


def test_quantile_targets_are_those_of_the_best_legal_action():
    online, target = [[9.0, 0, 99], [9, 0, 99]], [[0.0, 2, 99], [2, 4, 99]]  # [quantiles, actions]
    assert targets(online, target, quantiles=2, double=False) == [11, 12]
    assert targets(online, target, quantiles=2, double=True) == [10, 11]


def test_a_munchausen_target_by_hand():
    values, soft = (
        [math.log(2), 0, 0],
        {"munchausen": True, "munchausen_temperature": 1, "munchausen_weight": 0.5},
    )
    # The bonus is log(1/4), clipped at -1. The soft value of the legal actions is log(2 + 1).
    assert targets(values, values, **soft) == pytest.approx([10 - 0.5 + 0.5 * math.log(3)])
    values = [0, math.log(2), 0]
    assert targets(values, values, **soft) == pytest.approx([10 + 0.5 * math.log(0.5) + 0.5 * math.log(3)])


def test_under_munchausen_double_q_does_not_count_the_bonus_as_a_loss():
    # The target rates the online network's choice 10 below its own, and 9 of that is its bonus.
    online, target = [50.0, 0, 99], [-6.0, 4, 99]
    found = targets(online, target, munchausen=True, munchausen_temperature=0.01)
    assert found == pytest.approx([10 - 0.9 + 0.5 * (4 - 1)])


@pytest.mark.parametrize("dueling", [False, True])
def test_a_quantile_policy_acts_on_the_mean(dueling):
    policy = random_policy("dqn", masked=True, quantiles=5, dueling=dueling)
    for seen, mask in situations(policy, 5):
        inputs = {name: torch.tensor(np.array([one])) for name, one in named(seen, mask.astype(bool)).items()}
        quantiles, values = policy._module.action_quantiles(inputs)
        torch.testing.assert_close(values, policy._module.action_values(inputs))
        torch.testing.assert_close(quantiles.mean(2)[0, mask > 0], values[0, mask > 0])


@pytest.mark.parametrize("more", [{"quantiles": 4}, {"munchausen": True}, BOTH, {"value_rescaling": True}])
def test_they_learn(train, more):
    arguments = {"action_space": spaces.Discrete(3), "answers": (2, 0), "mask": np.int8([1, 0, 1])}
    small = {
        "hidden": [16],
        "batch_size": 32,
        "warmup_steps": 200,
        "samples_per_insert": 8,
        "learning_rate": 0.01,
    }
    policy = train("dqn", Bandit, env_args=arguments, steps=700, **small, **more).policy
    assert [policy.act(face, arguments["mask"]) for face in (0, 1)] == [2, 0]
    assert policy.value(0, arguments["mask"]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        FULL_DQN | BOTH,
        FULL_PPO | {"vtrace": True, "memory": "gru"},
        pytest.param(FULL_DQN | BOTH | {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_they_resume_exactly_with_masks_and_all_else(train, fresh, settings):
    settings = settings | {"env": Noisy, "steps": 800, "hidden": [8]}
    whole, resumed = train(**settings), covey.resume(stopped_at(500, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


def test_values_are_rescaled_without_memory():
    def squashed(value):
        return math.sqrt(value + 1) - 1 + 0.001 * value

    learner, step = one_step([1.0, 0, 99], [squashed(28), 50, 99], value_rescaling=True)
    assert learner._loss(*step)[0].item() == pytest.approx(squashed(10 + 0.5 * 28) ** 2, rel=1e-5)


def test_munchausen_takes_its_softmax_of_values_that_are_not_rescaled():
    values = covey.DQN(value_rescaling=True).policy(Spaces(FLAT, spaces.Discrete(3))).rescale
    rescaled = values(torch.tensor([math.log(2), 0, 0])).tolist()
    soft = {"munchausen": True, "munchausen_temperature": 1, "munchausen_weight": 0.5}
    found = targets(rescaled, rescaled, value_rescaling=True, **soft)
    assert found == pytest.approx([10 - 0.5 + 0.5 * math.log(3)], rel=1e-5)


@given(st.integers(0, 1_000), st.floats(0, 1), st.floats(0, 1))
def test_vtrace_is_gae_on_policy(seed, gamma, gae_lambda):
    generator = np.random.default_rng(seed)
    steps = (*generator.standard_normal((3, 9, 2)), *(generator.random((2, 9, 2)) < 0.2))
    traced, advantages = vtrace(*steps, np.zeros((9, 2)), gamma, gae_lambda), gae(*steps, gamma, gae_lambda)
    np.testing.assert_allclose([traced.advantages, traced.targets - steps[1]], [advantages] * 2, atol=1e-9)


def test_vtrace_by_hand():
    # The TD errors are 1, 2 and 4, and the clipped ratios 1, 1/2 and 1/4.
    zeros, log_ratios = [0.0] * 3, np.log([3, 0.5, 0.25])
    traced = vtrace([1, 2, 4], zeros, zeros, [False] * 3, [False] * 3, log_ratios, gamma=0.5)
    assert traced.targets == pytest.approx([1 + 0.5 * 1.25, 0.5 * (2 + 0.5 * 1), 1])
    assert traced.advantages == pytest.approx([1 + 0.5 * 1.25, 2 + 0.5 * 1, 4])


def test_vtrace_refuses_a_discount_out_of_range():
    with pytest.raises(ValueError, match="from 0 to 1, not 9 and 1"):
        vtrace([1], [0], [0], [False], [False], [0], gamma=9)


def test_vtrace_changes_ppo_only_where_rollouts_are_stale(train):
    def weights(**settings):
        plain = FULL_PPO | {"steps": 500, "normalize_observations": False, "learning_rate": 0.01}
        return train(**plain, **settings).policy._file.weights["tower.layers.0.weight"]

    assert np.abs(weights(lag=0, vtrace=True) - weights(lag=0)).max() < 1e-3
    assert np.abs(weights(lag=2, vtrace=True) - weights(lag=2)).max() > 1e-2


class Lottery(gym.Env):
    """Action 0 pays 0.03. Action 1 is worth 0.05, since it pays 1 once in 20 times."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.np_random.random() < 0.05) if action else 0.03, True, False, {}


@pytest.mark.parametrize("quantiles", [0, 4])
def test_dqn_values_a_rare_reward_beside_a_steady_one(train, quantiles):
    small = {"steps": 8_000, "hidden": [8], "epsilon_end": 1, "samples_per_insert": 8}
    policy = train("dqn", Lottery, quantiles=quantiles, **small).policy
    assert (policy.act(0), policy.value(0)) == (1, pytest.approx(0.05, abs=0.012))


@pytest.mark.parametrize("without", [{"hidden": []}, {"network": tiny_network}])
def test_layer_norm_cannot_be_asked_for_without_hidden_layers_but_can_be_turned_off(without):
    with pytest.raises(covey.ConfigError, match="layer_norm has no effect"):
        covey.DQN(layer_norm=True, **without)
    assert covey.PPO(layer_norm=False, **without).values()["layer_norm"] is False
    assert "layer_norm" not in covey.PPO(**without).values()
