"""RLlib's own reader and writer, against ours."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import covey
from covey.actors.spaces import Spaces
from covey.learners.data.reading import read_rollouts
from tests.helpers import QUIET

pytest.importorskip("tree", reason="needs the rllib extra")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_rllibs_offline_reader_makes_a_training_batch_of_our_file(shared_ray, train, tmp_path, env):
    from ray.rllib.algorithms.bc import BCConfig
    from ray.rllib.offline.offline_data import OfflineData
    from ray.rllib.offline.offline_prelearner import OfflinePreLearner

    covey.record(train("ppo", env, steps=1).policy, tmp_path / "a.parquet", episodes=3, max_steps=20)
    rows, made = pd.read_parquet(tmp_path / "a.parquet"), gym.make(env)
    pair = (made.observation_space, made.action_space)
    config = BCConfig().environment(env).offline_data(input_=[str(tmp_path / "a.parquet")])
    config.rl_module(rl_module_spec=config.get_multi_rl_module_spec(spaces={"default_policy": pair}))
    read = OfflineData(config).data.take_batch(len(rows))
    batch = OfflinePreLearner(config=config, spaces=pair)(read)
    for column in ("obs", "actions", "rewards", "terminateds"):
        np.testing.assert_allclose(batch[f"default_policy/{column}"], np.stack(rows[column]))


def recorded_by_rllib(folder, **settings):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    config = PPOConfig().environment("CartPole-v1").debugging(seed=0).env_runners(num_env_runners=0)
    config.offline_data(output=str(folder), output_write_episodes=False, **settings)
    runner = OfflineSingleAgentEnvRunner(config=config)
    try:
        return runner.sample(num_episodes=3)
    finally:
        runner.stop()


def test_we_read_what_rllib_writes(shared_ray, tmp_path):
    episodes = recorded_by_rllib(tmp_path / "data", output_compress_columns=[])
    env = gym.make("CartPole-v1")
    (rollout,) = read_rollouts(tmp_path / "data", Spaces(env.observation_space, env.action_space))
    seen = np.concatenate([episode.get_observations()[:-1] for episode in episodes])
    logged = np.concatenate([episode.get_extra_model_outputs("action_logp") for episode in episodes])
    np.testing.assert_array_equal(rollout.inputs["observation"][:-1, 0], seen)
    np.testing.assert_allclose(rollout.extras["log_prob"][:, 0], logged)
    assert (rollout.terminated.sum(), rollout.truncated.sum()) == (3, 0)
    result = covey.fit("ppo", tmp_path / "data", "CartPole-v1", clone_epochs=2, dir=tmp_path / "run", **QUIET)
    assert (result.state, result.steps) == ("finished", len(seen))


def test_rllibs_packed_observations_are_refused_with_the_remedy(shared_ray, tmp_path):
    recorded_by_rllib(tmp_path / "data")
    with pytest.raises(covey.ConfigError, match=r"never unpickles.*output_compress_columns=\[\]"):
        covey.fit("dqn", tmp_path / "data", "CartPole-v1", dir=tmp_path / "run")
