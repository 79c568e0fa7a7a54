"""Memory with everything else that a run does."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import covey
from tests.envs import Pixels
from tests.helpers import FULL, ROOT, series, status_once, stopped_at
from tests.memory.memory_envs import Leaky, Noisy, stacked

SLOW = pytest.mark.slow
CUE = f"{ROOT}/examples/memory.py:Cue"
SMALL = {"hidden": [8], "memory_size": 6, "feed_previous": True, "sequence_length": 6, "steps": 1_200}
MEMORY = {
    "ppo": FULL["ppo"] | SMALL | {"memory": "lstm"},
    "dqn": FULL["dqn"] | SMALL | {"memory": "gru", "burn_in": 2, "replay_capacity": 600},
}


@pytest.mark.parametrize("algorithm", MEMORY)
@pytest.mark.parametrize(
    "more",
    [{}, {"env": stacked, "memory": Leaky}, pytest.param({"env": Noisy, "compile": True}, marks=SLOW)],
    ids=["native", "masks, stacks, own cell", "compiled"],
)
def test_a_stopped_run_resumes_to_the_same_bits(train, fresh, algorithm, more):
    settings = MEMORY[algorithm] | more
    whole, resumed = train(**settings), covey.resume(stopped_at(700, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert whole.updates > 20 and covey.evaluate(resumed.dir, episodes=2).episodes == 2
    if "compile" in more:
        assert "Compiled the update" in Path(whole.dir, "experiment.log").read_text()
        eager = train(**settings | {"compile": False}).policy._file.weights
        for name, weights in whole.policy._file.weights.items():
            np.testing.assert_allclose(weights, eager[name], atol=0.01)


@pytest.mark.parametrize("algorithm", [pytest.param("ppo", marks=SLOW), pytest.param("dqn", marks=SLOW)])
def test_ray_and_a_killed_actor_give_the_inline_bits(shared_ray, train, fresh, algorithm):
    settings = MEMORY[algorithm] | {"steps": 3_000, "checkpoint_every": 500}
    with covey.start(**fresh(**settings, inline=False)) as run:
        workers = status_once(run.dir, lambda status: len(status["workers"]) >= 2)["workers"]
        next(report for report in run if report.steps > 1_300)
        os.kill(next(one["pid"] for one in workers if one["role"] == "actor"), signal.SIGKILL)
        list(run)
    assert (run.result.recoveries, run.result.exact) == (1, True)
    assert run.result.weights_sha256 == train(**settings).weights_sha256


@SLOW
@pytest.mark.parametrize("algorithm", MEMORY)
def test_it_learns_under_the_async_schedule(shared_ray, train, algorithm):
    own = {"memory": "gru", "steps": 25_000, "env_args": {"delay": 3}, "actors": 2, "envs_per_actor": 4}
    result = train(algorithm, CUE, **own, schedule="async", inline=False)
    assert covey.evaluate(result.policy, episodes=40).mean_return > 0.9


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"steps": 5_000, "sequence_length": 8, "rollout_steps": 16}),
        ("dqn", {"steps": 4_000, "sequence_length": 8, "burn_in": 2, "batch_size": 128, "hidden": [32]}),
        pytest.param("ppo", {"steps": 50_000, "env_args": {"delay": 20}}, marks=SLOW),
        pytest.param("dqn", {"steps": 50_000, "env_args": {"delay": 20}}, marks=SLOW),
    ],
)
def test_a_cue_is_recalled(train, algorithm, settings):
    result = train(algorithm, CUE, memory="gru", **{"env_args": {"delay": 2}} | settings)
    assert covey.evaluate(result.policy, episodes=40).mean_return == 1


def test_samples_per_insert_and_the_capacity_count_steps(train):
    result = train(**MEMORY["dqn"] | {"steps": 3_000, "samples_per_insert": 2, "replay_capacity": 6_000})
    assert result.updates * 32 / (result.steps - 200) == pytest.approx(2, rel=0.1)
    assert np.mean(
        [ratio for _, ratio in series(result.dir, "replay/samples_per_insert")][1:]
    ) == pytest.approx(2, rel=0.05)
    assert series(result.dir, "replay/fill")[-1][1] == pytest.approx(0.5, rel=0.1)


def test_a_replay_of_sequences_is_dealt_out_to_other_shards(fresh):
    stopped = stopped_at(900, **fresh(**MEMORY["dqn"]))
    assert covey.resume(stopped.dir, shards=1, actors=3).updates > stopped.updates


@pytest.mark.parametrize("algorithm", MEMORY)
def test_images_and_a_start_from_a_policy(train, algorithm):
    first = train(**MEMORY[algorithm] | {"env": Pixels, "normalize_observations": False, "steps": 400})
    own = {"warmup_steps": 0, "batch_size": 8} if algorithm == "dqn" else {}
    second = train(env=Pixels, init_from=first.dir, steps=200, learning_rate=1e-9, **own)
    assert second.updates
    before, after = (run.policy._file.weights["tower.cell.recurrent_weight"] for run in (first, second))
    np.testing.assert_allclose(before, after, atol=1e-6)
    with pytest.raises(covey.ConfigError, match="init_from has memory_size = 6"):
        train(env=Pixels, init_from=first.dir, memory_size=7)
    with pytest.raises(covey.ConfigError, match=r"init_from has memory = .*, and this run None"):
        train(env=Pixels, init_from=first.dir, memory=None)


@pytest.mark.parametrize("algorithm", MEMORY)
def test_a_player_plays_as_evaluation_and_recording_do(train, tmp_path, algorithm):
    policy = train(**MEMORY[algorithm] | {"env": Noisy, "steps": 500}).policy
    covey.record(policy, tmp_path / "played.parquet", episodes=8, greedy=True)
    rows, player = pq.read_table(tmp_path / "played.parquet").to_pylist(), policy.player()
    reward = None
    for row in rows:
        assert (
            player.act(np.float32(row["obs"]), np.int8(row["action_mask"]), reward=reward) == row["actions"]
        )
        reward = row["rewards"]
        if row["terminateds"] or row["truncateds"]:
            player.reset()
    assert len(rows) > 20
    assert covey.evaluate(policy, episodes=5, envs=1).returns == pytest.approx(
        covey.evaluate(policy, episodes=5).returns
    )


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("dqn", {"sequence_length": 8}, "burn_in = 8 leaves nothing"),
        ("dqn", {"replay_capacity": 39}, "replay_capacity = 39 counts steps, and one sequence takes 40"),
        ("dqn", {"batch_size": 16}, "batch_size = 16 counts steps"),
        ("dqn", {"batch_size": 32, "shards": 2}, "more than the batch size in sequences, 1"),
        ("dqn", {"memory": None, "burn_in": 3}, "burn_in has no effect without memory"),
        ("ppo", {"memory": None, "feed_previous": True}, "feed_previous has no effect without memory"),
        ("ppo", {"memory": "lsmt"}, "Did you mean 'lstm'"),
        ("ppo", {"memory": 64}, "memory must be gru, lstm, or a class"),
        ("ppo", {"memory": torch.nn.GRU, "inline": True}, r"is called as cell\(inputs, state\)"),
        (f"{ROOT}/examples/reinforce.py:Reinforce", {}, "memory is not a setting of Reinforce"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_starts(train, monkeypatch, algorithm, settings, message):
    monkeypatch.setattr("ray.init", None)
    with pytest.raises(covey.ConfigError, match=message):
        train(algorithm, "CartPole-v1", **{"memory": "gru", "inline": False} | settings)


def test_none_names_no_memory():
    class Own(covey.DQN):
        memory: str = "GRU"

    assert covey.PPO(memory="none").memory is None
    assert Own().has_memory and not Own(memory="none").has_memory


class OwnMemory(covey.DQN):
    memory: int = 5_000
    memory_size: int = 3


class OwnPolicy(covey.PPO):
    def policy(self, spaces):
        return covey.extend.ActorCritic(self.architecture(spaces))


def test_subclasses_from_before_memory_keep_their_meaning(train):
    result = train(OwnMemory(memory=9), "CartPole-v1", steps=200)
    assert result.policy.act(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)
    assert result.policy._file.description.settings["memory"] == 9
    with pytest.raises(
        covey.ConfigError, match="OwnPolicy has a policy, adder, learner or replay of its own"
    ):
        train(OwnPolicy, "CartPole-v1", memory="gru")


def test_a_cell_without_a_reference_is_given_again(train, command):
    folder = train(**MEMORY["ppo"] | {"memory": lambda *sizes: torch.nn.RNNCell(*sizes), "steps": 100}).dir
    assert command(f"eval {folder} --episodes 1")[0] == 2
    assert command(f"export {folder} mended.safetensors --memory torch.nn:RNNCell")[0] == 0
    assert command("eval mended.safetensors --episodes 1")[0] == 0
