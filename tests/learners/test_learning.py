"""Whole runs on tiny envs, which must find the known answer."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import covey
from tests.envs import Bandit, Counter, tiny_network, vector_of
from tests.helpers import reports_of, series

SMALL = {"hidden": [32], "learning_rate": 0.01, "envs_per_actor": 8, "rollout_steps": 8}
QUICK = {
    "dqn": {**SMALL, "warmup_steps": 64, "batch_size": 32, "samples_per_insert": 4, "target_every": 5},
    "ppo": {**SMALL, "epochs": 4, "minibatch_size": 64},
}
BOTH = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])


@BOTH
@pytest.mark.parametrize("normalize", [False, True])
def test_a_time_limit_is_not_the_end_of_the_world(train, algorithm, normalize):
    def make():
        return Counter(5, terminates=False, constant=True)

    result = train(algorithm, make, gamma=0.9, steps=5_000, normalize_rewards=normalize, **QUICK[algorithm])
    assert result.policy.value([0]) == pytest.approx(10, abs=0.3)
    assert {value for _, value in series(result.dir, "charts/episodic_return")} == {5}
    assert {value for _, value in series(result.dir, "charts/episodic_length")} == {5}


@BOTH
@pytest.mark.parametrize("way", [None, AutoresetMode.NEXT_STEP])
def test_a_termination_is(train, algorithm, way):
    env = vector_of(lambda: Counter(5), way) if way else lambda: Counter(5)
    result = train(algorithm, env, gamma=0.9, steps=6_000, **QUICK[algorithm])
    assert result.policy.value([0]) == pytest.approx(4.095, abs=0.1)


OBSERVATIONS = {
    "narrow box": spaces.Box(3, 4, (5,)),
    "matrix": spaces.Box(-1, 1, (3, 4), np.float64),
    "offset discrete": spaces.Discrete(2, start=-7),
    "nested": spaces.Dict(
        a=spaces.Tuple(
            [spaces.MultiBinary([2, 2]), spaces.Dict(b=spaces.MultiDiscrete([9, 9], start=[-4, 3]))]
        ),
        c=spaces.Box(0, 1, ()),
        d=spaces.Box(0, 3, (2,), np.uint16),
    ),
    "channels first": spaces.Box(0, 255, (3, 8, 8), np.uint8),
    "channels last": spaces.Box(0, 255, (18, 16, 3), np.uint8),
}


@BOTH
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_any_observation_space_just_trains(train, algorithm, name):
    def make():
        return Bandit(OBSERVATIONS[name])

    settings = QUICK[algorithm] | ({"learning_rate": 0.002} if "channels" in name else {})
    result = train(algorithm, make, steps=2_000, **settings)
    assert covey.evaluate(covey.load_policy(result.dir), make).mean_return == 1
    assert [result.policy.act(face) for face in make().faces] == [0, 1]


@BOTH
def test_an_action_offset_holds_everywhere(train, algorithm):
    seen = []

    def make():
        return Bandit(action_space=spaces.Discrete(3, start=-1), answers=(-1, 1), seen=seen)

    result = train(algorithm, make, steps=1_500, **QUICK[algorithm])
    assert covey.evaluate(result.policy, make).mean_return == 1
    assert set(map(int, seen)) == {-1, 0, 1}
    assert [result.policy.act(face) for face in (0, 1)] == [-1, 1]


@pytest.mark.parametrize(
    ("space", "answers"),
    [
        (
            spaces.MultiDiscrete([[2, 5], [3, 2]], start=[[1, -2], [0, 7]]),
            ([[1, 2], [0, 8]], [[2, -2], [2, 7]]),
        ),
        (spaces.MultiBinary(3), ([1, 0, 1], [0, 0, 1])),
    ],
)
def test_ppo_learns_several_choices_at_once(train, space, answers):
    result = train("ppo", lambda: Bandit(action_space=space, answers=answers), steps=3_000, **QUICK["ppo"])
    assert [result.policy.act(face).tolist() for face in (0, 1)] == list(answers)
    assert result.env_errors == 0


def test_continuous_actions_keep_to_their_bounds_and_reach_them(train):
    low, high, seen = np.float32([-1, 10, 0.1]), np.float32([0, 12, 0.3]), []
    answers = ([-0.8, 11.5, 0.2], [-0.2, 10.4, 0.2])

    def make():
        return Bandit(action_space=spaces.Box(low, high), answers=answers, seen=seen)

    result = train("ppo", make, steps=8_000, **QUICK["ppo"])
    assert (np.min(seen, axis=0) == low).all()
    assert (np.max(seen, axis=0) == high).all()
    assert np.array([result.policy.act(face) for face in (0, 1)]) == pytest.approx(np.array(answers), abs=0.1)


@BOTH
def test_the_best_paying_action_is_never_taken_if_it_is_masked(train, algorithm):
    seen, mask = [], np.array([1, 0, 1], np.int8)

    def make():
        return Bandit(action_space=spaces.Discrete(3), answers=(1, 1), mask=mask, seen=seen)

    result = train(algorithm, make, steps=600, eval_every=200, **QUICK[algorithm])
    assert set(map(int, seen)) == {0, 2}
    assert result.policy.act(0, [0, 1, 0]) == 1
    assert {result.policy.act(0, mask, greedy=False, epsilon=1) for _ in range(100)} == {0, 2}
    with pytest.warns(UserWarning, match="trained with action masks"):
        result.policy.act(0)
    assert train(algorithm, make, steps=600, action_mask=False, **QUICK[algorithm]).policy.act(0) == 1


def test_one_legal_action_of_1400_has_an_entropy_of_0(train):
    mask = np.arange(1_400) == 700
    result = train(
        "ppo", lambda: Bandit(action_space=spaces.Discrete(1_400), mask=mask), steps=200, **QUICK["ppo"]
    )
    assert result.summary["losses/entropy"].last.value == 0
    assert result.summary["charts/skipped_updates"].last.value == 0


def test_a_rollout_of_65_with_minibatches_of_64_has_finite_losses(train):
    result = train(
        "ppo", "CartPole-v1", envs_per_actor=1, rollout_steps=65, minibatch_size=64, epochs=2, steps=60
    )
    (report,) = reports_of(result.dir)
    assert report["charts/updates"] == 4
    assert report["charts/skipped_updates"] == 0
    assert np.isfinite([report[f"losses/{name}"] for name in ("policy_loss", "value_loss", "entropy")]).all()


def test_at_lag_0_ppos_first_ratio_is_1(train):
    for env in ("CartPole-v1", "Pendulum-v1"):
        # A normalizer takes a round in before its updates, and so moves the policy a little.
        result = train(
            "ppo", env, lag=0, epochs=1, minibatch_size=1_024, steps=3_000, normalize_observations=False
        )
        assert result.summary["losses/approx_kl"].highest.value < 1e-8


def test_a_large_divergence_ends_the_epochs_early(train):
    settings = {**QUICK["ppo"], "epochs": 10, "steps": 64, "minibatch_size": 16}
    assert train("ppo", Bandit, **settings).updates == 40
    assert train("ppo", Bandit, target_kl=1e-9, **settings).updates == 4


def test_the_rate_and_the_clip_are_annealed(train):
    settings = {"anneal_rate_to": 0, "anneal_clip_to": 0.5, "steps": 256, "log_every": 1, **QUICK["ppo"]}
    folder = train("ppo", Bandit, **settings).dir
    assert [rate for _, rate in series(folder, "charts/learning_rate")] == pytest.approx(
        [0.01, 0.0075, 0.005, 0.0025]
    )
    assert [clip for _, clip in series(folder, "charts/clip_range")] == pytest.approx(
        [0.2, 0.175, 0.15, 0.125]
    )


@pytest.mark.parametrize(
    "switch",
    [
        {"shared_tower": True},
        {"value_clip": 0.2},
        {"normalize_advantages": False},
        {"entropy_weight": 0.01},
        {"optimizer": "adamw", "weight_decay": 0.01},
    ],
)
def test_each_ppo_switch_changes_the_run_and_still_learns(train, switch):
    plain, switched = (train("ppo", Bandit, steps=1_000, **QUICK["ppo"], **more) for more in ({}, switch))
    assert plain.weights_sha256 != switched.weights_sha256
    assert [switched.policy.act(face) for face in (0, 1)] == [0, 1]


@BOTH
def test_observations_far_from_0_are_normalized_by_the_policy_itself(train, algorithm):
    def make():
        return Bandit(spaces.Box(999, 1_001, (2,)))

    result = train(
        algorithm,
        make,
        steps=1_500,
        actors=2,
        normalize_observations=True,
        eval_every=1_500,
        **QUICK[algorithm],
    )
    policy = covey.load_policy(result.dir)
    assert policy._file.weights["encoders.0.normalizer.mean"] == pytest.approx(
        np.mean(make().faces, 0), abs=0.1
    )
    assert policy._file.weights["encoders.0.normalizer.samples"] == result.steps
    assert [policy.act(face) for face in make().faces] == [0, 1]
    assert result.summary["eval/episodic_return"].last.value == 1


def test_clipped_rewards_are_learned_from_but_not_reported(train):
    result = train("dqn", lambda: Counter(1, rewards=[50.0]), clip_rewards=True, steps=1_500, **QUICK["dqn"])
    assert result.policy.value([0]) == pytest.approx(1, abs=0.05)
    assert result.summary["charts/episodic_return"].last.value == 50


@BOTH
def test_your_own_network_trains_and_is_found_again(train, algorithm):
    def make():
        return Bandit(spaces.Box(-1, 1, (3,)))

    settings = {name: value for name, value in QUICK[algorithm].items() if name != "hidden"}
    policy = covey.load_policy(train(algorithm, make, network=tiny_network, steps=2_000, **settings).dir)
    assert [policy.act(face) for face in make().faces] == [0, 1]
    assert policy._file.weights["tower.module.1.num_batches_tracked"] > 0


def test_your_own_network_gets_a_nested_observation_by_key_and_a_lambda_is_asked_for_again(train):
    class OnlyB(torch.nn.Linear):
        def forward(self, parts):
            return super().forward(parts["a.1.b"])

    def network(shapes):
        assert shapes == {"a.0": (2, 2), "a.1.b": (18,), "c": (1,), "d": (2,)}
        return OnlyB(18, 4)

    result = train("ppo", lambda: Bandit(OBSERVATIONS["nested"]), network=network, steps=100)
    with pytest.raises(covey.ConfigError, match="network="):
        covey.load_policy(result.dir)
    with pytest.raises(covey.ConfigError, match="env="):
        covey.evaluate(covey.load_policy(result.dir, network=network))


def test_weights_that_turn_nan_are_neither_broadcast_nor_saved(fresh):
    class Rots(torch.nn.Linear):
        def __init__(self, shape):
            super().__init__(shape[0], 4)
            self.register_buffer("uses", torch.zeros(()))

        def forward(self, values):
            self.uses += self.training * (1 if self.uses < 20 else np.nan)
            return super().forward(values)

    settings = fresh(network=Rots, steps=10_000, checkpoint_every=64, epochs=4, envs_per_actor=1)
    with pytest.raises(covey.TrainingError, match=r"'tower.module.uses' are NaN"):
        covey.train("ppo", Counter, **settings)
    weights = covey.load_policy(settings["dir"], network=Rots)._file.weights
    assert all(np.isfinite(tensor).all() for tensor in weights.values())
