"""The defaults find the best policy of small random MDPs.

`COVEY_MDPS=30 pytest -s tests/learners/test_mdps.py` draws 30 in place of one, and prints each one's score.
`COVEY_FIRST_MDP` is the seed that they start from.
"""

import os

import numpy as np
import pytest

import covey
from tests.learners.mdps import GAMMA, MDP, TableEnv, draw

FIRST = int(os.environ.get("COVEY_FIRST_MDP", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("COVEY_MDPS", "1")))
ALLOWED_MISSES = len(SEEDS) // 10
pytestmark = pytest.mark.timeout(600 * len(SEEDS))


def scores(train, algorithm, seed):
    """The way from random to optimal play, and the start's value as a share of the true one."""
    mdp = draw(seed)
    policy = train(algorithm, TableEnv, env_args={"seed": seed}, seed=seed).policy
    states = np.eye(len(mdp.chances), dtype=np.float32)
    way, value = (
        mdp.way_to_optimal(policy.act_batch(states)),
        policy.value(states[0]) / mdp.optimal_values()[0],
    )
    print(f"{algorithm} on MDP {seed}: {way:.3f} of the way, and {value:.3f} of the value")
    return way, value


@pytest.mark.slow
def test_dqn_finds_the_best_policy_and_its_value(train):
    ways, values = np.array([scores(train, "dqn", seed) for seed in SEEDS]).T
    assert (ways < 0.95).sum() <= ALLOWED_MISSES
    assert (abs(values - 1) > 0.1).sum() <= ALLOWED_MISSES


@pytest.mark.slow
def test_ppo_finds_the_best_policy(train):
    assert sum(scores(train, "ppo", seed)[0] < 0.95 for seed in SEEDS) <= ALLOWED_MISSES


@pytest.mark.slow
@pytest.mark.parametrize("seed", [10, 16])
def test_ppo_passes_up_an_exit_that_pays_sooner(train, seed):
    assert scores(train, "ppo", seed)[0] >= 0.95


@pytest.mark.parametrize(
    ("env", "settings", "weights"),
    [
        ("MountainCar-v0", {}, [0.3, 0.18, 0.06, 0]),
        ("MountainCar-v0", {"entropy_weight": 0}, [0] * 4),
        ("MountainCar-v0", {"entropy_weight": 0.01}, [0.01] * 4),
        ("MountainCar-v0", {"entropy_weight": 0.01, "early_entropy_weight": 0.1}, [0.11, 0.07, 0.03, 0.01]),
        ("MountainCar-v0", {"normalize_advantages": False}, [0] * 4),
        ("Pendulum-v1", {}, [0] * 4),
    ],
)
def test_the_early_entropy_bonus_is_for_choices_and_gives_way_to_the_users(fresh, env, settings, weights):
    small = {
        "preset": "off",
        "steps": 320,
        "anneal_steps": 640,
        "envs_per_actor": 4,
        "rollout_steps": 16,
        "epochs": 1,
        "lag": 0,
    }
    with covey.start("ppo", env, **fresh(**small, **settings)) as run:
        logged = [
            report.metrics["charts/entropy_weight"] for report in run if "losses/entropy" in report.metrics
        ]
    assert logged == pytest.approx(weights)


def test_the_solver_agrees_with_a_case_worked_by_hand():
    # One state. Staying pays 1 and fails half the time; leaving pays 1.5.
    mdp = MDP(np.array([[[0.5, 0.5], [0, 1]]]), np.array([[[1, 1], [0, 1.5]]]), limit=20)
    best, random = 1 / (1 - GAMMA / 2), 1.25 / (1 - GAMMA / 4)
    assert mdp.optimal_values() == pytest.approx([best])
    assert mdp.way_to_optimal([0]) == pytest.approx(1)
    assert mdp.way_to_optimal([1]) == pytest.approx((1.5 - random) / (best - random))


def test_the_env_follows_its_tables():
    env = TableEnv(seed=0)
    env.reset(seed=0)
    counts = np.zeros_like(env.mdp.chances)
    for state, action, _ in np.ndindex(*counts.shape[:2], 500):
        env.state = state
        env.step(action)
        counts[state, action, env.state] += 1
    np.testing.assert_allclose(counts / 500, env.mdp.chances, atol=0.07)
