"""N-step sums end where they leave the policy."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.extend import NStepAdder, Updater, cut_sums, to_tensors
from covey.learners.adders import item_bytes
from covey.learners.replay.shard import Shard, ShardSpec
from tests.envs import Counter
from tests.helpers import rollouts
from tests.policies import FLAT, THREE, random_policy

REWARDS = [1, 2, 4, 8, 16, 32]


def counting(cuts, terminates=True):
    """Rollouts in which an action is the number of its step, as its observation is."""
    collected, spaces = rollouts(lambda: Counter(6, terminates, REWARDS), cuts, count=2)
    for rollout in collected:
        rollout.action[:] = rollout.inputs["observation"][:-1, :, 0]
    return collected, covey.DQN(hidden=[]).policy(spaces)


def by_first_step(sample):
    columns = sample.inputs, sample.next_inputs
    first, last = (inputs["observation"].ravel().tolist() for inputs in columns)
    rewards, discounts = (sample.items[name].ravel().tolist() for name in ("reward", "discount"))
    return set(zip(first, last, rewards, discounts, strict=True))


@given(st.lists(st.integers(1, 9), max_size=4), st.sets(st.integers(0, 5)), st.integers(2, 7), st.booleans())
def test_a_sum_ends_before_the_first_rejected_action_and_has_the_bonuses_until_then(
    cuts, rejected, n, terminates
):
    def judge(inputs, action):
        assert (inputs["observation"][:, 0] == action).all()
        return torch.tensor([step not in rejected for step in action.tolist()]), 100.0 * action

    collected, policy = counting([*cuts, 13], terminates)
    adder, shard = NStepAdder(np.arange(2), n, 0.5, between=True), Shard(ShardSpec(20, 2, 0))
    for rollout in collected:
        shard.add(0, adder.add(rollout))
    expected = set()
    for first in range(6):
        last = min(first + n, 6, *(step for step in rejected if step > first))
        rewards = [REWARDS[step] + 100 * step * (step > first) for step in range(first, last)]
        total = sum(reward * 0.5**ahead for ahead, reward in enumerate(rewards))
        expected.add((first, last, total, 0 if terminates and last == 6 else 0.5 ** (last - first)))
    assert by_first_step(cut_sums(shard.sample(4, 64), policy, 0.5, judge)) == expected


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_items_without_their_later_steps_share_a_shard_and_keep_their_sums(order):
    (rollout,), policy = counting([6])
    shard = Shard(ShardSpec(100, 4, 0))
    for index, between in enumerate(order):
        shard.add(None, NStepAdder(np.arange(2) + 2 * index, 3, 0.5, between=between).add_whole(rollout))
    sample = cut_sums(shard.sample(1, 300), policy, 0.5, lambda _, action: (action < 0, 0.0 * action))
    assert {row for row in by_first_step(sample) if row[0] == 0} == {(0, 1, 1, 0.5), (0, 3, 3, 0.125)}


def test_the_size_of_an_item_counts_its_later_steps():
    (rollout,), policy = counting([12])
    algorithm, shard = covey.DQN(), Shard(ShardSpec(100, 2, 0))
    shard.add(0, algorithm.adder(policy.spaces, np.arange(2)).add(rollout))
    assert shard.table.ring.row_bytes == item_bytes(policy.spaces, algorithm.replay())


def learner_of(algorithm, policy):
    return algorithm.learner(Updater(policy, algorithm), np.random.default_rng(0))


@pytest.mark.parametrize("settings", [{}, {"quantiles": 4, "munchausen": True}])
def test_dqn_follows_the_best_of_the_legal_actions(settings):
    policy = random_policy("dqn", FLAT, THREE, masked=True, **settings)._module
    inputs = to_tensors({"observation": np.ones((3, 4), np.float32), "action_mask": np.ones((3, 3), bool)})
    _, second, best = policy.action_values(inputs)[0].argsort().tolist()
    inputs["action_mask"][2, best] = False
    follows, _ = learner_of(covey.DQN(**settings), policy).objective.judge(
        inputs, torch.tensor([best, second, second])
    )
    assert follows.tolist() == [True, False, True]


@torch.no_grad()
def test_sac_follows_actions_that_it_might_draw_and_pays_for_their_entropy():
    policy = random_policy("sac", FLAT, Box(-1, 1, (1,)), hidden=[8])._module
    policy.head.weight.zero_()
    policy.head.bias.copy_(torch.tensor([0.5, math.log(0.1)]))
    policy.returns.variance.fill_(9)
    inputs, noise = {"observation": torch.zeros(4, 4)}, torch.tensor([[0], [-1.9], [2.1], [1e3]])
    action, log_prob = policy.sample(policy.tower(policy.encode(inputs)), noise)
    follows, bonus = learner_of(covey.SAC(hidden=[8], temperature=0.2), policy).objective.judge(
        inputs, action
    )
    assert follows.tolist() == [True, True, False, False]
    torch.testing.assert_close(bonus[:2], -0.2 * 3 * log_prob[:2])
    assert bonus.isfinite().all()
