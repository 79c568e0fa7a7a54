import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import covey
from covey.actors.noise import NormalNoise
from covey.extend import Progress, Sample, Spaces, Updater
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.update import transfer
from covey.learners.update.group import MAX_SKIPS_IN_A_ROW
from tests.helpers import WAREHOUSE, rollouts

SPACES = Spaces(Box(-1, 1, (3,)), Discrete(3))
INPUTS = {"observation": torch.linspace(-1, 1, 24).reshape(8, 3)}


def updater_of(settings, spaces=SPACES):
    torch.manual_seed(0)
    return Updater(settings.policy(spaces), settings)


def loss_of(policy, factor=1.0):
    loss = factor * (policy.value(INPUTS) - 3).square().mean()
    return loss, {"losses/test": loss}


@pytest.mark.parametrize(("name", "reference"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
@pytest.mark.parametrize("limit", [0, 0.1])
def test_the_update_is_torchs_own_clipping_and_adam(name, reference, limit):
    updater = updater_of(covey.DQN(optimizer=name, weight_decay=0.1, max_grad_norm=limit, learning_rate=0.01))
    twin = covey.DQN().policy(SPACES)
    twin.set_weights(updater.policy.get_weights())
    optimizer = reference(twin.parameters(), lr=0.01, eps=1e-5, weight_decay=0.1)
    for _ in range(5):
        updater.step(loss_of, updater.policy)
        optimizer.zero_grad()
        loss_of(twin)[0].backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), limit or np.inf)
        optimizer.step()
    for key, tensor in twin.get_weights().items():
        assert updater.policy.get_weights()[key] == pytest.approx(tensor, abs=2e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_gradient_leaves_no_trace_but_is_counted(poison):
    clean, troubled = updater_of(covey.DQN()), updater_of(covey.DQN())
    for updater, factors in ((clean, [1, 1]), (troubled, [1, poison, 1])):
        for factor in factors:
            updater.step(loss_of, updater.policy, factor)
    assert troubled.finish_round() == clean.finish_round()
    assert (troubled.skipped, clean.skipped) == (1, 0)
    np.testing.assert_equal(troubled.policy.get_weights(), clean.policy.get_weights())


def test_a_streak_of_skips_across_rounds_stops_the_run():
    updater = updater_of(covey.DQN())
    for _ in range(MAX_SKIPS_IN_A_ROW - 1):
        updater.step(loss_of, updater.policy, np.nan)
        updater.finish_round()
    updater.step(loss_of, updater.policy, np.nan)
    with pytest.raises(covey.TrainingError, match="in a row"):
        updater.finish_round()


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("algorithm", [covey.PPO, partial(covey.PPO, vtrace=True), covey.DQN])
def test_a_round_makes_one_transfer_and_never_leaves_its_device(algorithm, masked, monkeypatch):
    """On the meta device, a tensor in the wrong place raises, and so does reading a value back."""
    if algorithm is not covey.DQN:
        settings = algorithm(normalize_observations=True, entropy_weight=0.1, value_clip=0.2, epochs=2)
    else:
        settings = algorithm(normalize_observations=True, prioritized=True, batch_size=8, target_every=2)
        settings = settings.replace(n_step=1)  # Longer sums are cut before the updates, on the host.
    settings = settings.replace(normalize_rewards=False)  # Their scale is read once, before the round.
    (rollout,), spaces = rollouts(WAREHOUSE if masked else "CartPole-v1", [8])
    data = settings.adder(spaces, np.arange(2)).add(replace(rollout, extras={"log_prob": rollout.reward}))
    if algorithm is covey.DQN:
        shard = Shard(ShardSpec(100, 2, seed=0, priority_exponent=0.6))
        shard.add(0, data)
        data = shard.sample(3, 8)
    updater = Updater(settings.policy(spaces).to("meta"), settings)
    learner = settings.learner(updater, np.random.default_rng(0))
    moves, move = [], torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda *args, **more: moves.append(args[1]) or move(*args, **more)
    )
    learned = learner.learn([data], Progress(0, 0, 1))
    results = [*learned.metrics.values(), learned.priorities, *updater._groups["policy"].outputs[-1].values()]
    assert {result.device.type for result in results if torch.is_tensor(result)} == {"meta"}
    assert updater.updates > 1
    assert [place for place in moves if isinstance(place, torch.device)] == [torch.device("meta")]


def sample_of(updates, batch=8, mask=None, reward=1.0):
    generator = np.random.default_rng(0)
    seen, after = (
        {"observation": generator.normal(size=(updates, batch, 3)).astype(np.float32)} for _ in range(2)
    )
    if mask is not None:
        seen["action_mask"] = after["action_mask"] = np.broadcast_to(np.array(mask), (updates, batch, 3))
    ones = np.ones((updates, batch), np.float32)
    items = {"action": np.zeros((updates, batch), np.int64), "reward": reward * ones, "discount": 0.5 * ones}
    return Sample(seen, after, items, np.zeros((updates, batch), np.int64), ones / 8, 8.0)


def dqn_of(spaces=SPACES, **settings):
    settings = covey.DQN(batch_size=8, learning_rate=0.01, **settings)
    updater = updater_of(settings, spaces)
    return settings.learner(updater, None), updater.policy


def head_biases(learner, policy):
    return learner.get_state()["target"]["head.bias"], policy.get_weights()["head.bias"]


def test_the_target_is_copied_every_so_many_updates_across_rounds():
    learner, policy = dqn_of(target_every=5)
    copies = []
    for updates in (3, 2, 4, 6):
        learner.learn([sample_of(updates)], Progress(0, 0, 1))
        copies.append(np.array_equal(*head_biases(learner, policy)))
    assert copies == [False, True, False, True]


def test_batching_the_target_pass_changes_nothing():
    (whole, policy), (single, twin) = dqn_of(target_every=4), dqn_of(target_every=4)
    sample = sample_of(10)
    whole.learn([sample], Progress(0, 0, 1))
    for row in range(10):
        parts = [
            {name: column[[row]] for name, column in part.items()}
            for part in (sample.inputs, sample.next_inputs, sample.items)
        ]
        single.learn(
            [Sample(*parts, sample.keys[[row]], sample.probabilities[[row]], 8.0)], Progress(0, 0, 1)
        )
    assert policy.get_weights()["head.weight"] == pytest.approx(twin.get_weights()["head.weight"], abs=1e-5)


@pytest.mark.parametrize(("every", "expected"), [(10, [False, True, False, True]), (0, [False] * 4)])
def test_the_target_can_follow_finished_episodes(every, expected):
    learner, policy = dqn_of(target_update="episodes", target_every=every)
    copies = []
    for episodes in (9, 12, 19, 20):
        learner.learn([sample_of(1)], Progress(0, 0, 1))
        learner.learn([], Progress(0, episodes, 1))
        copies.append(np.array_equal(*head_biases(learner, policy)))
    assert copies == expected


def test_polyak_averaging_moves_the_target_by_its_rate():
    learner, policy = dqn_of(target_update="polyak", polyak_rate=0.25)
    before, _ = head_biases(learner, policy)
    learner.learn([sample_of(1)], Progress(0, 0, 1))
    target, online = head_biases(learner, policy)
    assert target == pytest.approx(0.75 * before + 0.25 * online, abs=1e-7)
    assert target != pytest.approx(before, abs=1e-4)


def fix_values(weights, biases):
    weights = copy.deepcopy(weights)
    weights["head.weight"][:], weights["head.bias"][:] = 0, biases
    return weights


@pytest.mark.parametrize(("double", "error"), [(True, 1 + 0.5 * 4 - 2), (False, 1 + 0.5 * 6 - 2)])
def test_double_q_chooses_with_the_online_network(double, error):
    learner, policy = dqn_of(double=double, dueling=False, prioritized=True)
    learner.set_state({"target": fix_values(policy.get_weights(), [6, 4, 0]), "episodes_at_copy": 0})
    policy.set_weights(fix_values(policy.get_weights(), [2, 3, 0]))
    assert learner.learn([sample_of(1)], Progress(0, 0, 1)).priorities == pytest.approx(
        np.full((1, 8), error)
    )


@pytest.mark.parametrize("double", [True, False])
def test_a_masked_action_with_the_highest_value_is_never_the_target(double):
    learner, policy = dqn_of(
        Spaces(Box(-1, 1, (3,)), Discrete(3), masked=True), double=double, prioritized=True
    )
    weights = fix_values(
        policy.get_weights(), [10, -1, 1, 1_000]
    )  # The state's value, then three advantages.
    policy.set_weights(weights)
    learner.set_state({"target": weights, "episodes_at_copy": 0})
    errors = learner.learn([sample_of(1, mask=[True, True, False])], Progress(0, 0, 1)).priorities
    assert errors == pytest.approx(np.full((1, 8), abs(1 + 0.5 * 11 - 9)))


@pytest.mark.parametrize(("loss", "expected"), [("huber", 9.5), ("squared", 100)])
def test_the_loss_is_huber_or_squared(loss, expected):
    learner, policy = dqn_of(loss=loss, dueling=False)
    policy.set_weights(fix_values(policy.get_weights(), [0, 0, 0]))
    learner.set_state({"target": policy.get_weights(), "episodes_at_copy": 0})
    learner.learn([sample_of(1, reward=10.0)], Progress(0, 0, 1))
    assert learner._updater.finish_round()["losses/td_loss"] == pytest.approx((expected, 1))


def test_epsilon_schedules_start_when_the_warm_up_ends():
    steps, envs = np.array([[0], [99], [100], [150], [200], [9_999]]), np.arange(3)
    common = {"warmup_steps": 100, "epsilon_start": 0.9, "epsilon_end": 0.1, "epsilon_steps": 100}
    linear = covey.DQN(**common).epsilon(steps, envs, 3)[:, 0]
    assert linear == pytest.approx([1, 1, 0.9, 0.5, 0.1, 0.1])
    exponential = covey.DQN(**common, epsilon_schedule="exponential").epsilon(steps, envs, 3)[:, 0]
    assert exponential == pytest.approx([1, 1, 0.9, 0.1 + 0.8 * np.exp(-0.5), 0.1 + 0.8 / np.e, 0.1])
    ladder = covey.DQN(warmup_steps=100, epsilon_schedule="ladder")
    assert ladder.epsilon(steps, envs, 3)[[0, 2]] == pytest.approx(
        np.array([[1, 1, 1], [0.4, 0.4**4.5, 0.4**8]])
    )
    assert ladder.epsilon(steps, envs[:1], 1)[-1] == pytest.approx([0.4])


def round_of(settings):
    (rollout,), spaces = rollouts(WAREHOUSE, [8])
    data = settings.adder(spaces, np.arange(2)).add(
        replace(rollout, extras={"log_prob": -(rollout.reward**2)})
    )
    if settings.replay():
        shard = Shard(ShardSpec(100, 2, seed=0, priority_exponent=0.6))
        shard.add(0, data)
        data = shard.sample(3, 4)
    return [data, data], spaces


def learn_once(settings, device, monkeypatch):
    """The weights and priorities after one round, and what took place in which order."""
    data, spaces = round_of(settings)
    torch.manual_seed(0)
    updater, events = Updater(settings.policy(spaces).to(device), settings), []
    for owner, name in ((updater, "upload"), (updater, "step"), (updater.policy, "value")):
        inner = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *args, name=name, inner=inner, **options: events.append(name) or inner(*args, **options),
        )
    learned = settings.learner(updater, np.random.default_rng(0)).learn(data, Progress(0, 0, 1))
    return updater.policy.get_weights(), learned.priorities, events


@pytest.mark.parametrize(
    ("settings", "work", "count"),
    [
        (covey.DQN(prioritized=True, batch_size=8, target_every=2), "step", 3),
        (covey.PPO(epochs=2), "value", 32),
    ],
)
def test_a_large_round_is_uploaded_between_its_work_and_teaches_the_same(
    settings, work, count, monkeypatch, device="cpu"
):
    weights, priorities, events = learn_once(settings, device, monkeypatch)
    assert events.count("upload") == 1
    monkeypatch.setattr(transfer, "PIECE_BYTES", 1)
    weights_by_pieces, priorities_by_pieces, events = learn_once(settings, device, monkeypatch)
    assert events[: 2 * count] == ["upload", work] * count
    torch.testing.assert_close(weights_by_pieces, weights, atol=1e-4, rtol=0)
    torch.testing.assert_close(priorities_by_pieces, priorities, atol=1e-4, rtol=0)


def test_every_second_env_holds_its_random_actions_and_epsilon_stays_what_it_is():
    settings, envs = covey.DQN(epsilon_hold=4), np.arange(3, 2_003)
    normal = torch.tensor(settings.noise(NormalNoise(0), envs).draw((10, len(envs), 3)))
    noise = settings.policy(SPACES).explore(normal, torch.full((10, len(envs)), 0.3))
    changes = (normal[1:] != normal[:-1]).any(2)
    assert changes[:, envs % 2 == 0].all()
    assert (torch.tensor([0, 0, 0, 1, 0, 0, 0, 1, 0]) == changes[:, envs % 2 == 1].T).all()
    for parity in (0, 1):
        assert noise[:, envs % 2 == parity].any(2).float().mean() == pytest.approx(0.3, abs=0.03)
