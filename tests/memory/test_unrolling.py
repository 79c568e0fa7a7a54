"""What learners compute over sequences, against each episode played alone from its start."""

import numpy as np
import pytest
import torch

import covey
from covey.actors.collect.envs import collect
from covey.actors.envs.batch import EnvBatch
from covey.actors.player import Player
from covey.actors.policies.memory.cells import GRU, LSTM
from covey.common.seeding import Globals
from covey.common.state import take
from covey.extend import Progress, SequenceAdder, Updater
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.sources.rollout import select
from covey.learners.sources.sequences import SequenceBatch, sequence_steps
from tests.helpers import recipe_of
from tests.memory.memory_envs import Leaky, Noisy, stacked, with_autoreset_rows

ENVS, STEPS, ROUNDS = 3, 11, 6
CASES = {
    "gru": (Noisy, {"memory": "gru"}),
    "lstm, autoreset rows": (with_autoreset_rows, {"memory": "lstm", "feed_previous": True}),
    "own cell, crashes": (lambda: Noisy(crashes=True), {"memory": Leaky, "feed_previous": True}),
    "torch's cell, stacks": (stacked, {"memory": torch.nn.LSTMCell}),
}


@pytest.mark.parametrize("kind", [GRU, LSTM])
def test_a_scan_has_the_outputs_and_gradients_of_its_steps(kind):
    torch.manual_seed(0)
    cell = kind(3, 4).double()
    inputs = torch.randn(9, 5, 3, dtype=torch.float64, requires_grad=True)
    first, keep = torch.randn(5, cell.state_size).double(), (torch.rand(9, 5, 1) > 0.3).double()
    state, outputs = first, []
    for row, kept in zip(inputs, keep, strict=True):
        output, state = cell.step(row, state * kept)
        outputs.append(output)
    scanned, last = cell.unroll(inputs, first, keep)
    torch.testing.assert_close((scanned, last), (torch.stack(outputs), state))
    weights, leaves = torch.randn_like(scanned), [inputs, *cell.parameters()]
    ours, theirs = (torch.autograd.grad(one, leaves, weights) for one in (scanned, torch.stack(outputs)))
    torch.testing.assert_close(ours, theirs)


def played(kind, case, **settings):
    """Greedy rollouts of a policy with random weights."""
    env, own = CASES[case]
    recipe, algorithm = recipe_of(env), kind(hidden=[5], memory_size=4, **own, **settings)
    with Globals(0).active():
        policy = algorithm.policy(recipe.spaces)
        for parameter in policy.parameters():
            parameter.data.normal_(0, 0.7)
        envs = EnvBatch(recipe, ENVS, 0, "actor 0")
        envs.reset()
        player = Player(policy)
        return algorithm, policy, [collect(envs, player, np.zeros((STEPS, ENVS))) for _ in range(ROUNDS)]


def alone(policy, rollouts):
    """By (round, step, env): the value, and that of the true successor."""
    found = {}
    for env in range(ENVS):
        player = Player(policy)
        for number, rollout in enumerate(rollouts):
            for step in range(STEPS):
                if rollout.valid[step, env]:
                    seen = take(rollout.inputs, (step, [env]))
                    value = player.value(seen)[0]
                    assert player.act(seen).action[0] == rollout.action[step, env]
                    player.reward(rollout.reward[step, [env]])
                    after = rollout.next_inputs(np.array([step]), np.array([env]))
                    found[number, step, env] = value, player.value(after)[0]
                if rollout.ended[step, env] or not rollout.valid[step, env]:
                    player = Player(policy)
    return found


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("length", [4, 32])
def test_ppo_unrolls_what_the_actor_played_and_bootstraps_with_the_right_memory(case, length):
    plain = {"normalize_advantages": False, "normalize_rewards": False, "gae_lambda": 0, "gamma": 0.5}
    algorithm, policy, rollouts = played(
        covey.PPO, case, sequence_length=length, minibatch_size=9, epochs=1, **plain
    )
    expected, adder = alone(policy, rollouts), algorithm.adder(policy.spaces, np.arange(ENVS))
    updater, seen = Updater(policy, algorithm), []
    learner = algorithm.learner(updater, np.random.default_rng(0))
    updater.rate, loss_at = 0.0, learner._loss

    def watched(index, weight, inputs, rows, *schedules):
        log_prob, _, value = policy.assess(select(inputs, index), rows["action"][index.flatten()])
        for place, row in enumerate(index.flatten().tolist()):
            if weight[place]:
                assert log_prob[place].item() == pytest.approx(rows["log_prob"][row].item(), abs=1e-4)
                seen.append((*divmod(row, ENVS), value[place].item(), rows["return"][row].item()))
        return loss_at(index, weight, inputs, rows, *schedules)

    learner._loss = watched
    for number, rollout in enumerate(rollouts):
        seen.clear()
        learner.learn([adder.add(rollout)], Progress(0, 0, 1))
        assert sorted(row[:2] for row in seen) == list(zip(*np.nonzero(rollout.valid), strict=True))
        for step, env, value, target in seen:
            own, after = expected[number, step, env]
            after *= 0.5 * ~rollout.terminated[step, env]
            assert (value, target) == pytest.approx((own, rollout.reward[step, env] + after), abs=1e-4)
    assert any(rollout.truncated.any() for rollout in rollouts)
    assert all(rollout.valid.all() for rollout in rollouts) == (case in ("gru", "torch's cell, stacks"))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("burn_in", [0, 2])
def test_r2d2_unrolls_what_the_actor_played_and_stores_each_frame_once(case, burn_in):
    plain = {
        "normalize_rewards": False,
        "gamma": 0.5,
        "n_step": 1,
        "prioritized": True,
        "value_rescaling": bool(burn_in),
    }
    algorithm, policy, rollouts = played(covey.DQN, case, sequence_length=6, burn_in=burn_in, **plain)
    spaces, expected = policy.spaces, alone(policy, rollouts)
    sequences, depth = algorithm.replay().sequences, spaces.frame_stack
    shard = Shard(ShardSpec(1_000, ENVS, 0, None, depth, tuple(spaces.parts), sequences))
    adder = algorithm.adder(spaces, np.arange(ENVS))
    for rollout in rollouts:
        shard.add(0, adder.add(rollout))
    episodes = sum((rollout.starts & rollout.valid).sum() for rollout in rollouts)
    assert sum(ring.size for ring in shard.frames.rings.values()) == len(expected) + depth * episodes

    # A reward is drawn at random, so it tells which step a row is.
    by_reward = {rollouts[key[0]].reward[key[1:]].item(): key for key in expected}
    updater, seen = Updater(policy, algorithm), set()
    learner = algorithm.learner(updater, np.random.default_rng(0))
    updater.rate, loss = 0.0, learner.objective._loss

    def watched(inputs, batch, state):
        steps = SequenceBatch(policy, algorithm, inputs, batch, state)
        values = policy.values_from(steps.unroll(policy.tower), steps.frames[1]["action_mask"])
        values, errors = policy.unrescale(values.amax(1)), torch.zeros(batch["valid"].shape)
        for (row,) in batch["valid"].nonzero().tolist():
            number, *place = key = by_reward[(reward := batch["reward"][row]).item()]
            own, after = map(torch.tensor, expected[key])
            assert values[row].item() == pytest.approx(own.item(), abs=1e-3)
            target = reward + 0.5 * after * (not rollouts[number].terminated[*place])
            errors[row] = policy.rescale(target) - policy.rescale(own)
            seen.add(key)
        value, outputs = loss(inputs, batch, state)
        wanted = steps.priorities(errors)
        torch.testing.assert_close(outputs["priority"], wanted, atol=1e-3, rtol=1e-3)
        return value, outputs

    learner.objective._loss = watched
    learner.learn([shard.sample(4, 250)], Progress(0, 0, 1))
    assert seen >= {key for key in expected if 0 < key[0] < ROUNDS - 1}


def test_n_step_targets_stop_at_an_episode_s_end_and_at_the_sequence_s():
    # Two steps and a time limit; then one step that terminates; then two steps.
    frames = {
        SequenceAdder.STARTS: np.array([1, 0, 0, 1, 0, 1, 0, 0], np.bool_),
        SequenceAdder.REWARD: np.float32([0, 1, 2, 0, 4, 0, 8, 16]),
        SequenceAdder.TERMINATED: np.array([0, 0, 0, 0, 1, 0, 0, 0], np.bool_),
        SequenceAdder.ACTION: np.arange(8),
    }
    found = sequence_steps({name: column[None] for name, column in frames.items()}, 0.5)
    batch = {name: torch.tensor(column[0]) for name, column in found.items()}
    valid, next_value = batch["valid"], 100 * torch.arange(1.0, 8).unsqueeze(1)
    steps = SequenceBatch(None, covey.DQN(n_step=3), {}, batch, {"memory": torch.zeros(1, 1)})

    def targets(follows, bonus=None):
        return steps.returns(batch["reward"], next_value, lambda: (follows, bonus))[valid, 0].tolist()

    assert batch["action"][valid].tolist() == [1, 2, 4, 6, 7]
    assert targets(valid) == [2 + 200 / 4, 2 + 200 / 2, 4, 16 + 700 / 4, 16 + 700 / 2]
    assert targets(valid & (batch["action"] != 7))[3] == 8 + 600 / 2
    # A sum takes in the bonuses of its later steps, and not that of its first.
    assert targets(valid, torch.full((7,), 6.0)) == [5 + 200 / 4, 2 + 200 / 2, 4, 19 + 700 / 4, 16 + 700 / 2]


def test_a_priority_mixes_the_largest_and_the_mean_error():
    errors, valid = torch.tensor([[1.0, 5], [-3, 5], [9, 5]]), torch.tensor([[1, 0], [1, 0], [0, 0]]).bool()
    steps = SequenceBatch(None, None, {}, {"valid": valid.ravel()}, {"memory": torch.zeros(2, 1)})
    assert steps.priorities(errors.ravel()).tolist() == pytest.approx([0.9 * 3 + 0.1 * 2, 0])


def test_rescaling_is_the_paper_s_and_has_an_inverse():
    policy = covey.DQN(memory="gru", value_rescaling=True).policy(recipe_of(Noisy).spaces)
    assert policy.rescale(torch.tensor([0.0, 3, -99])).tolist() == pytest.approx([0, 1.003, -9.099])
    values = torch.tensor([0, 0.01, -2, 500, -1e6])
    torch.testing.assert_close(policy.unrescale(policy.rescale(values)), values, rtol=1e-5, atol=1e-6)
