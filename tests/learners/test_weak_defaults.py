"""Tasks with known answers on which the defaults once went wrong. None of these runs is tuned."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import covey
from covey.actors.noise import ColouredNoise, NormalNoise
from covey.learners.losses import categorical
from covey.learners.ppo.rare_rewards import RareRewards

SLOW = pytest.mark.slow


class Lottery(gym.Env):
    """Arm 0 is sure, and arm 1 pays its prize once in 1,000 pulls."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def __init__(self, sure, prize):
        self.sure, self.prize = sure, prize

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return (
            0,
            float(self.prize * (self.np_random.random() < 0.001) if action else self.sure),
            True,
            False,
            {},
        )


@pytest.mark.parametrize(
    ("sure", "prize", "better", "seed"),
    [
        pytest.param(*case, seed, marks=[] if (case[1], seed) == (3_000, 1) else SLOW)
        for case in [(1, 3_000, 1), (1, 300, 0), (-1, -3_000, 0), (-1, -300, 1)]
        for seed in (1, 2, 3)
    ],
)
def test_ppo_weighs_a_rare_outcome_by_what_it_is_worth(tmp_path, sure, prize, better, seed):
    quiet = {"inline": True, "progress": False, "eval_every": 0, "dir": tmp_path}
    with covey.start("ppo", Lottery, env_args={"sure": sure, "prize": prize}, seed=seed, **quiet) as run:
        chosen = [run.policy.act(0) for report in run if report.steps > 100_000]
    assert np.mean(np.equal(chosen, better)) > 0.95


def test_only_rounds_after_an_outlier_take_smaller_steps():
    usual, rare = (
        torch.randn(1_000, generator=torch.Generator().manual_seed(0)),
        RareRewards(torch.device("cpu")),
    )
    struck = torch.cat([usual[1:], torch.tensor([3_000.0])])
    rounds = 100 * usual, usual, struck, struck
    assert [rare.shares(one, 1.0).tolist() for one in rounds] == [[1, 1]] * 4
    # The mean size is 0.8, and was 3.8 with the outlier. Their root mean squares are 1 and 95.
    assert rare.shares(usual / 2, 2.0).tolist() == pytest.approx((0.8 / 3.8 / 0.9, 1 / 95 / 0.9), rel=0.1)
    assert [rare.shares(usual, 1.0).tolist() for _ in range(100)][-1] == [1, 1]


def test_a_penalty_is_remembered_while_it_is_shunned():
    def round_of(pulls, penalty=0):
        return torch.tensor([1.0] * pulls + [0.0] * (999 - pulls) + [penalty])

    rare = RareRewards(torch.device("cpu"))
    for penalty in (0, -3_000, -3_000):
        rare.shares(round_of(400, penalty), 1.0)
    steps = [float(rare.shares(round_of(4), 1.0)[0]) for _ in range(100)]
    # In all they risked as much as the one round that met it.
    assert steps[-1] == pytest.approx(0.004 / 3.4 / 0.95**2, rel=0.01)


class Glitch(gym.Wrapper):
    def __init__(self, env_index, size):
        super().__init__(gym.make("CartPole-v1"))
        self.size, self.steps = size * (env_index == 0), 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        return observation, reward + self.size * (self.steps == 200), *rest


@pytest.mark.parametrize("size", [1e4, pytest.param(-1e4, marks=SLOW), pytest.param(1e6, marks=SLOW)])
def test_a_giant_reward_that_comes_once_does_not_stall_ppo(tmp_path, size):
    quiet = {"inline": True, "progress": False, "eval_every": 0, "dir": tmp_path}
    result = covey.train("ppo", Glitch, env_args={"size": size}, steps=100_000, seed=2, **quiet)
    assert result.summary["charts/episodic_return"].last.value > 400


@pytest.mark.parametrize("steps", [1, 2, 7, 64])
def test_coloured_noise_is_standard_normal_at_every_step_and_correlated_only_in_time(steps):
    draws = ColouredNoise(NormalNoise(0), 0.5).draw((steps, 20_000, 2))
    np.testing.assert_allclose(draws.std(1), 1, atol=0.03)
    assert abs(np.mean(draws[..., 0] * draws[..., 1])) < 0.02 > abs(np.mean(draws[:, 1:] * draws[:, :-1]))
    if steps == 64:
        power = np.mean(np.abs(np.fft.rfft(draws, axis=0)) ** 2, (1, 2))
        assert power[4] / power[16] == pytest.approx(2, rel=0.05)


def test_atoms_keep_the_mean_of_any_return_within_their_reach():
    generator = torch.Generator().manual_seed(0)
    values, logits = torch.randn(2, 500, categorical.ATOMS, generator=generator)
    values *= 10 ** torch.linspace(-3, 2.3, 500).unsqueeze(1)
    shared = categorical.projected(values, logits.softmax(1), atoms := categorical.atoms())
    assert shared.min() >= 0 and shared.sum(1).tolist() == pytest.approx([1] * 500, abs=1e-5)
    torch.testing.assert_close(shared @ atoms, (values * logits.softmax(1)).sum(1), atol=1e-4, rtol=1e-4)


@pytest.fixture
def fit(tmp_path):
    def fit(algorithm, data, seen, actions, **settings):
        spaces = {"observation_space": seen, "action_space": actions}
        return covey.fit(algorithm, data, **spaces, **settings, dir=tmp_path / "fit", progress=False).policy

    return fit


@pytest.mark.parametrize(
    ("offset", "more"),
    [(0, {}), pytest.param(-2, {}, marks=SLOW), pytest.param(0, {"memory": "gru"}, marks=SLOW)],
)
def test_a_dqn_fit_takes_the_better_action_over_the_common_one_and_the_unseen_ones(fit, offset, more):
    steps = [(0, 0.9)] * 9 + [(1, 1.0)]
    data = [
        {"obs": [[0.0], [0.0]], "actions": [action], "rewards": [reward + offset], "terminateds": [True]}
        for action, reward in steps * 100
    ]
    assert fit("dqn", data, Box(0, 1, (1,)), Discrete(6), **more).player().act([0.0]) == 1


@pytest.mark.parametrize(
    ("wins", "losses", "sure", "better"),
    [
        (200, 300, 500, 1),
        pytest.param(180, 220, 600, 1, marks=SLOW),
        pytest.param(300, 200, 500, 0, marks=SLOW),
    ],
)
def test_a_dqn_fit_takes_a_gamble_only_if_its_mean_is_higher(fit, wins, losses, sure, better):
    steps = [(0, 1.0)] * wins + [(0, -1.0)] * losses + [(1, 0.0)] * sure
    data = [
        {"obs": [[0.0], [0.0]], "actions": [action], "rewards": [reward], "terminateds": [True]}
        for action, reward in steps
    ]
    assert fit("dqn", data, Box(0, 1, (1,)), Discrete(2)).act([0.0]) == better


@pytest.mark.parametrize(("prize", "better"), [(25.0, 0), pytest.param(15.0, 1, marks=SLOW)])
def test_a_dqn_fit_weighs_a_rare_prize_by_its_size(fit, prize, better):
    steps = [(0, prize)] * 25 + [(0, -1.0)] * 475 + [(1, 0.0)] * 500
    data = [
        {"obs": [[0.0], [0.0]], "actions": [action], "rewards": [reward], "terminateds": [True]}
        for action, reward in steps
    ]
    assert fit("dqn", data, Box(0, 1, (1,)), Discrete(2)).act([0.0]) == better


def test_a_dqn_fit_does_not_inflate_the_common_actions_value(fit):
    actions = (np.random.default_rng(0).random(1_000) < 0.1).astype(int)
    steps = {"actions": actions, "rewards": 1.0 - actions, "terminateds": np.zeros(1_000, bool)}
    policy = fit("dqn", [steps | {"obs": np.zeros((1_001, 1))}], Box(0, 1, (1,)), Discrete(2), gamma=0.9)
    assert policy.value([0.0]) == pytest.approx(10, rel=0.02)


def one_step_episodes(seen, actions, rewards):
    return [
        {"obs": [row, row], "actions": [action], "rewards": [reward], "terminateds": [True]}
        for row, action, reward in zip(seen, actions, rewards, strict=True)
    ]


def test_a_dqn_fit_keeps_to_the_recorded_actions_if_all_of_them_cost(fit):
    generator = np.random.default_rng(0)
    seen, actions = generator.random((1_000, 4), np.float32), generator.integers(2, size=1_000)
    data = one_step_episodes(seen, actions, (actions == (seen[:, 0] > 0.5)) - 11.0)
    policy, fresh = fit("dqn", data, Box(0, 1, (4,)), Discrete(4)), generator.random((500, 4), np.float32)
    chosen = policy.act_batch(fresh)
    assert max(chosen) == 1 and np.mean(chosen == (fresh[:, 0] > 0.5)) > 0.9
    assert policy.value([0.9] * 4) == pytest.approx(-10, abs=0.3)


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=SLOW)])
def test_a_dqn_fit_does_not_take_priorities_for_the_datas_choices(fit, seed):
    data = one_step_episodes([[0.0]] * 1_000, [0] * 500 + [1] * 500, [1.0] * 500 + [2.0, -1.0] * 250)
    policy = fit("dqn", data, Box(0, 1, (1,)), Discrete(2), prioritized=True, epochs=200, seed=seed)
    assert policy.act([0.0]) == 0


def dropping(shapes):
    return torch.nn.Sequential(torch.nn.Linear(shapes[0], 32), torch.nn.Dropout(0.1), torch.nn.ReLU())


def test_a_dqn_fit_takes_a_network_of_ones_own(fit):
    data = one_step_episodes([[1.0]] * 500, [0] * 400 + [1] * 100, [0.0] * 400 + [1.0] * 100)
    assert fit("dqn", data, Box(0, 1, (1,)), Discrete(2), network=dropping, epochs=200).act([1.0]) == 1


def test_a_dqn_fit_with_little_conservatism_takes_a_rare_way_that_pays(fit):
    """Action 0 ends with 0.2. Action 1 leads on, and pays 1 in the last of three states."""
    generator, states, data = np.random.default_rng(0), np.eye(4), []
    for start in generator.integers(3, size=200):
        steps = []
        for state in range(start, 3):
            goes_on = generator.random() < 0.35
            step = {"obs": states[state], "actions": int(goes_on), "new_obs": states[state + 1]}
            steps.append(step | {"rewards": float(state == 2) if goes_on else 0.2})
            steps[-1]["terminateds"] = state == 2 or not goes_on
            if not goes_on:
                break
        data.append(steps)
    policy = fit("dqn", data, Box(0, 1, (4,)), Discrete(2), gamma=0.9, conservatism=0.02)
    assert list(policy.act_batch(states[:3])) == [1, 1, 1]


@SLOW
def test_a_dqn_fit_of_random_play_has_values_that_can_be_earned(fit, tmp_path):
    generator, env = np.random.default_rng(0), gym.make("CartPole-v1")
    covey.record(lambda _: int(generator.integers(2)), tmp_path / "a.parquet", "CartPole-v1", episodes=500)
    policy = fit("dqn", tmp_path / "a.parquet", env.observation_space, env.action_space)
    assert policy.value([0.0] * 4) == pytest.approx(100, rel=0.15)


def swing_up(observation):
    """Pumps energy into a pendulum, and catches it near the top."""
    cos, sin, speed = observation
    if cos > 0.85:
        return np.clip([-10 * np.arctan2(sin, cos) - 2 * speed], -2, 2)
    return np.clip([speed * (15 * (1 - cos) - speed**2 / 2)], -2, 2)


@SLOW
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_fit_of_an_expert_plays_as_well(tmp_path, algorithm):
    covey.record(swing_up, tmp_path / "a.parquet", "Pendulum-v1", episodes=20, seed=1)
    fitted = covey.fit(algorithm, tmp_path / "a.parquet", dir=tmp_path / "fit", seed=1, progress=False).policy
    expert, own = (covey.evaluate(one, "Pendulum-v1", episodes=20, seed=2) for one in (swing_up, fitted))
    assert own.mean_return > expert.mean_return - 30 > -250


@SLOW
def test_a_ppo_fit_of_noisy_play_is_no_worse_than_its_data(tmp_path):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    generator, env, path = np.random.default_rng(0), gym.make("LunarLander-v3"), tmp_path / "a.parquet"

    def noisy(observation):
        return int(generator.integers(4) if generator.random() < 0.5 else heuristic(env, observation))

    recorded = covey.record(noisy, path, "LunarLander-v3", episodes=60, seed=1)
    policy = covey.fit("ppo", path, dir=tmp_path / "fit", seed=1, progress=False).policy
    assert covey.evaluate(policy, episodes=30, seed=2).mean_return > recorded.mean_return


def aim(seen):
    return np.tanh(seen @ np.random.default_rng(0).normal(size=(5, 3)))


def earned(seen, actions):
    return -np.square(actions - aim(seen)).sum(-1)


def near_the_aim(noise, episodes=100, length=20):
    generator = np.random.default_rng(1)
    seen = generator.uniform(-1, 1, (episodes, length + 1, 5))
    actions = (aim(seen[:, :-1]) + noise * generator.normal(size=(episodes, length, 3))).clip(-1, 1)
    ends = np.arange(length) == length - 1
    return [
        {"obs": own, "actions": taken, "rewards": earned(own[:-1], taken), "terminateds": ends}
        for own, taken in zip(seen, actions, strict=True)
    ]


@SLOW
@pytest.mark.parametrize("noise", [0.12, 0.5])
def test_a_sac_fit_is_no_worse_than_its_data(fit, noise):
    data, fresh = near_the_aim(noise), np.random.default_rng(2).uniform(-1, 1, (1_000, 5))
    policy = fit("sac", data, Box(-1, 1, (5,)), Box(-1, 1, (3,)))
    assert earned(fresh, policy.act_batch(fresh)).mean() > np.mean([one["rewards"] for one in data])


def test_actions_past_their_bounds_are_clipped_on_request(fit, tmp_path):
    inside, settings = near_the_aim(0.5, episodes=4), {"epochs": 6, "hidden": [8]}
    past = [one | {"actions": one["actions"] * np.where(abs(one["actions"]) == 1, 1.01, 1)} for one in inside]
    spaces = {"observation_space": Box(-1, 1, (5,)), "action_space": Box(-1, 1, (3,))}
    with pytest.raises(covey.ConfigError, match=r"column 'actions' is outside .*1\.01.*--clip-actions"):
        fit("sac", past, *spaces.values(), **settings)
    clipped = covey.fit(
        "sac", past, **spaces, **settings, clip_actions=True, dir=tmp_path / "b", progress=False
    )
    assert clipped.weights_sha256 == fit("sac", inside, *spaces.values(), **settings).weights_sha256
