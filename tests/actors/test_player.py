"""The player's short cuts choose as the policy's own modules do."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.flop_counter import FlopCounterMode

from covey.actors.collect.envs import collect
from covey.actors.collect.slices import SlicePlayer
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.policies.fast import fast_forward, fast_value
from covey.actors.policies.policy import to_tensors
from covey.common.state import concatenate, take
from tests.envs import Counter
from tests.helpers import started
from tests.policies import FLAT, NESTED, THREE, UNEVEN, random_policy, situations

ROWS = 64
KINDS = {
    "dqn": ("dqn", FLAT, THREE, False, {"dueling": False}),
    "dueling and masked": ("dqn", NESTED, THREE, True, {"dueling": True, "activation": "silu"}),
    "layer norm": ("dqn", FLAT, THREE, False, {"layer_norm": True}),
    "no hidden layer": ("dqn", FLAT, THREE, True, {"hidden": [], "dueling": False}),
    "standardized": ("ppo", FLAT, THREE, True, {"normalize_observations": True}),
    "gaussian": ("ppo", NESTED, UNEVEN, False, {"normalize_observations": True, "activation": "relu"}),
    "several choices": ("ppo", FLAT, spaces.MultiDiscrete([2, 3]), True, {"shared_tower": True}),
}


def policy_and_inputs(kind, seed=0):
    *arguments, settings = KINDS[kind]
    trained = random_policy(*arguments, seed=seed, **settings)
    for normalizer in trained._module.normalizers().values():
        normalizer.mean += 0.3 + seed
        normalizer.variance *= 0.02
    return trained._module, concatenate([trained._inputs(*one) for one in situations(trained, ROWS)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("same_bits", [True, False])
def test_a_player_chooses_as_the_modules_do(kind, same_bits):
    policy, inputs = policy_and_inputs(kind)
    before = {name: rows.copy() for name, rows in inputs.items()}
    assert fast_forward(policy, same_bits) is not None
    player = Player(policy, NormalNoise(1), same_bits)
    noises = player.draw_noise(np.full((3, ROWS), 0.3))
    choices = [player.act(inputs, noise) for noise in noises]
    extras, tolerance = player.extras(choices), 0 if same_bits else 2e-5
    for step, noise in enumerate(noises):
        with torch.no_grad():
            action, more = policy(to_tensors(inputs), torch.from_numpy(noise))
        np.testing.assert_allclose(choices[step].action, action, rtol=0, atol=tolerance)
        assert extras.keys() == more.keys()
        for name, column in more.items():
            np.testing.assert_allclose(extras[name][step], column, rtol=0, atol=tolerance)
    assert len(np.unique(choices[0].action)) > 1
    np.testing.assert_equal(inputs, before)


@pytest.mark.parametrize("kind", ["standardized", "gaussian", "several choices"])
def test_the_fast_values_are_those_of_the_modules(kind):
    policy, inputs = policy_and_inputs(kind)
    tensors, fast = to_tensors(inputs), fast_value(policy)
    assert fast != policy.value
    with torch.no_grad():
        torch.testing.assert_close(fast(tensors), policy.value(tensors))
    np.testing.assert_equal(inputs, policy_and_inputs(kind)[1])


@pytest.mark.parametrize("shape", [(84, 84, 4), (32, 32, 3), (10, 10, 4)])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_slice_of_images_gets_the_whole_batchs_bits_for_less_arithmetic(shape, memory):
    trained = random_policy("ppo", spaces.Box(0, 255, shape, np.uint8), THREE, False, memory=memory)
    inputs = concatenate([trained._inputs(*one) for one in situations(trained, 11)])
    policy, noise = trained._module, np.zeros((11, 3), np.float32)
    names, draws = list(policy.state_dict()), torch.get_rng_state()

    def played(player, rows):
        player.act(take(inputs, rows), noise)
        with FlopCounterMode(display=False) as counter:
            choice = player.act(take(inputs, rows), noise)
        return player.extras([choice])["log_prob"][0], counter.get_total_flops()

    whole, cost = played(Player(policy), slice(0, 11))
    for rows in (slice(0, 1), slice(3, 4), slice(3, 6), slice(10, 11)):
        own, own_cost = played(SlicePlayer(Player(policy), rows, 11), rows)
        np.testing.assert_array_equal(own, whole[rows])
        assert own_cost < cost
    assert list(policy.state_dict()) == names and torch.equal(torch.get_rng_state(), draws)


@pytest.mark.parametrize("kind", ["dqn", "gaussian"])
def test_new_weights_take_effect(kind):
    (policy, inputs), (other, _) = policy_and_inputs(kind), policy_and_inputs(kind, seed=1)
    player = Player(policy)
    old = player.act(inputs).action
    player.set_weights(other.get_weights())
    new = player.act(inputs).action
    assert np.array_equal(new, Player(other).act(inputs).action)
    assert not np.array_equal(new, old)


def test_returns_and_lengths_do_not_depend_on_where_rollouts_end():
    def finished(lengths):
        envs = started(Counter, count=3, length=7)
        player = Player(random_policy("dqn", Counter().observation_space, Counter().action_space)._module)
        for length in lengths:
            collect(envs, player, np.zeros((length, 3)))
        return envs.finished, envs.returns.tolist(), envs.lengths.tolist()

    whole = finished([30])
    assert [length for _, length in whole[0]] == [7] * 12
    assert whole == finished([1] * 30) == finished([7, 6, 1, 16])
