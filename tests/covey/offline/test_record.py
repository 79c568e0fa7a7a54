import json

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pyarrow import parquet

import covey
from covey.actors.policies.policy import to_tensors
from covey.learners.data.reading import read_rollouts
from tests import envs
from tests.helpers import WAREHOUSE


@pytest.fixture
def barely_trained(train):
    def make(algorithm, env, **settings):
        return train(
            algorithm, env, steps=16, envs_per_actor=2, rollout_steps=8, hidden=[8], **settings
        ).policy

    return make


def test_a_recording_has_rllibs_columns_and_whole_episodes_in_order(barely_trained, tmp_path):
    policy = barely_trained("ppo", "CartPole-v1")
    played = covey.record(policy, tmp_path / "new/a.parquet", episodes=5)
    rows = pd.read_parquet(tmp_path / "new/a.parquet")
    rllibs = {
        "obs",
        "new_obs",
        "actions",
        "rewards",
        "terminateds",
        "truncateds",
        "eps_id",
        "t",
        "action_logp",
    }
    assert set(rows) == set(pl.read_parquet(tmp_path / "new/a.parquet").columns) == rllibs
    assert tuple(rows.groupby("eps_id", sort=False).rewards.sum()) == played.returns
    assert rows.t.tolist() == [step for length in played.lengths for step in range(length)]
    assert rows.index[rows.terminateds].tolist() == (np.cumsum(played.lengths) - 1).tolist()
    assert set(rows.actions) == {0, 1}
    env = gym.make("CartPole-v1").unwrapped
    for row in rows.itertuples():
        env.reset(seed=0)
        env.state = row.obs.astype(float)
        np.testing.assert_allclose(env.step(row.actions)[0], row.new_obs, atol=1e-5)
    described = json.loads(parquet.read_schema(tmp_path / "new/a.parquet").metadata[b"covey"])
    assert (described["format"], described["env"]) == (1, "CartPole-v1")

    for name, seed in (("same", 0), ("other", 1)):
        covey.record(policy, tmp_path / f"{name}.parquet", episodes=5, seed=seed)
    assert (tmp_path / "same.parquet").read_bytes() == (tmp_path / "new/a.parquet").read_bytes()
    assert pd.read_parquet(tmp_path / "other.parquet").obs[0].tolist() != rows.obs[0].tolist()


def bandit(**arguments):
    return lambda: envs.Bandit(**arguments)


@pytest.mark.parametrize(
    "env",
    [
        WAREHOUSE,
        bandit(action_space=spaces.Box(np.float32([0.3, -4]), np.float32([1.5, 9]))),
        bandit(action_space=spaces.Box(0, 9, (2, 2), np.int64)),
        bandit(action_space=spaces.MultiDiscrete([2, 3], start=[-1, 4])),
        bandit(action_space=spaces.MultiBinary(2), mask=np.int8([2, 1])),
        bandit(observation_space=spaces.Box(0, 255, (8, 8, 3), np.uint8)),
    ],
    ids=["nested and masked", "box", "whole box", "multi-discrete", "masked bits", "image"],
)
def test_what_is_read_back_has_a_ratio_of_1_under_the_policy_that_played(barely_trained, tmp_path, env):
    policy = barely_trained("ppo", env, initial_std=1)  # So that some samples are clipped.
    covey.record(policy, tmp_path / "a.parquet", env, episodes=40, max_steps=5)
    (rollout,) = read_rollouts(tmp_path / "a.parquet", policy._module.spaces)
    inputs = to_tensors({name: column[:-1, 0] for name, column in rollout.inputs.items()})
    with torch.no_grad():
        log_prob = policy._module.assess(inputs, torch.tensor(rollout.action[:, 0]))[0]
    np.testing.assert_allclose(rollout.extras["log_prob"][:, 0], log_prob, atol=1e-4)
    assert rollout.ended.sum() == 40
    if isinstance(policy.action_space, spaces.Box):
        assert np.abs(rollout.action).max() > 1


def test_nested_observations_are_structs_and_dqn_logs_its_true_chances(barely_trained, tmp_path):
    policy = barely_trained("dqn", WAREHOUSE)
    covey.record(policy, tmp_path / "a.parquet", episodes=10, epsilon=0.5)
    rows, greedy = parquet.read_table(tmp_path / "a.parquet").to_pylist(), []
    for row in rows:
        seen = {"robot": row["obs"]["robot"], "order": (row["obs"]["order"]["0"], row["obs"]["order"]["1"])}
        greedy.append(policy.act(seen, row["action_mask"]) == row["actions"])
    explored = np.array([0.5 / sum(row["action_mask"]) for row in rows])
    np.testing.assert_allclose(
        np.exp([row["action_logp"] for row in rows]), explored + 0.5 * np.array(greedy), 1e-5
    )
    assert np.mean(greedy) == pytest.approx(0.5 + explored.mean(), abs=0.06)


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("max_steps", [2, 3, 9])
def test_no_row_runs_from_one_episode_into_the_next(barely_trained, tmp_path, mode, max_steps):
    env = envs.vector_of(envs.Counter, mode) if mode else envs.Counter
    played = covey.record(
        barely_trained("dqn", env), tmp_path / "a.parquet", env, episodes=3, max_steps=max_steps
    )
    rows, length = pd.read_parquet(tmp_path / "a.parquet"), min(3, max_steps)
    assert (
        np.concatenate(rows.obs).tolist()
        == (np.concatenate(rows.new_obs) - 1).tolist()
        == [*range(length)] * 3
    )
    assert (rows.truncateds.sum(), rows.terminateds.sum()) == (played.capped, 3 - played.capped)
    assert played.capped == 3 * (max_steps < 3)


def test_a_recording_is_never_overwritten_or_left_half_written(barely_trained, tmp_path):
    policy, folder = barely_trained("dqn", envs.Counter), tmp_path / "data"
    with pytest.raises(covey.EnvError, match="reward is NaN"):
        covey.record(policy, folder / "a.parquet", lambda: envs.Faulty("nan reward", at=4_200), episodes=150)
    assert list(folder.iterdir()) == []
    (folder / "a.parquet").write_text("precious")
    with pytest.raises(covey.ConfigError, match="never overwrites"):
        covey.record(policy, folder / "a.parquet")
    assert (folder / "a.parquet").read_text() == "precious"


def test_mistakes_in_recording(barely_trained, tmp_path):
    dqn, ppo, path = (
        barely_trained("dqn", envs.Counter),
        barely_trained("ppo", envs.Counter),
        tmp_path / "a.parquet",
    )
    for policy, settings, problem in (
        (ppo, {"epsilon": 0.1}, "epsilon has no effect with PPO"),
        (dqn, {"epsilon": 0.1, "greedy": True}, "epsilon has no effect with greedy"),
        (dqn, {"epsilon": 2}, "epsilon = 2 will not do"),
        (dqn, {"episodes": 0}, "at least 1"),
        (dqn, {"env": "CartPole-v1"}, "does not fit the run"),
        (dqn, {"path": tmp_path / "a.csv"}, "must end in .parquet"),
    ):
        with pytest.raises(covey.ConfigError, match=problem):
            covey.record(policy, **{"path": path} | settings)
    covey.record(ppo, path, episodes=4, greedy=True)
    rows = pd.read_parquet(path)
    assert rows.actions.tolist() == [ppo.act(seen) for seen in rows.obs]
    assert not rows.action_logp.any()


def test_what_is_no_policy_is_refused_by_name(tmp_path):
    for use in (covey.evaluate, lambda policy: covey.record(policy, tmp_path / "a.parquet")):
        with pytest.raises(covey.ConfigError, match=r"such as result\.policy, not a PPO"):
            use(covey.PPO())


def test_a_question_mark_in_a_path_begins_no_query(train, tmp_path):
    result = train("ppo", "CartPole-v1", steps=1, dir=tmp_path / "faster?")
    assert result.policy_path == str(tmp_path / "faster?" / "policy.safetensors")
    assert covey.record(result.policy_path, tmp_path / "faster?" / "a.parquet", episodes=1).episodes == 1
