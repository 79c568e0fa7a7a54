"""An env that exists only once is built once, and its run still has scores and a best policy."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.actors.collect.recent import RecentEpisodes
from covey.actors.rollout import Rollout
from covey.common import references
from covey.common.errors import ConfigError
from tests.helpers import series, stopped_at
from tests.robots.simulators import BITS, DRONES, Counting, Game, Lab

SCORE = "eval/episodic_return"


def test_a_simulator_is_built_once_and_reset_once(train):
    events = []
    result = train("ppo", functools.partial(Lab, log=events.append), steps=12_000, eval_every=2_000)
    assert events == ["built", "reset", "closed"]
    scores = dict(series(result.dir, SCORE))
    assert len(scores) == 6 and scores[result.steps] > min(scores.values()) + 1
    assert covey.load_policy(result.dir, "best").steps == max(scores, key=scores.get)


def test_one_that_you_have_built_is_taken_and_left_open(train):
    events = []
    env = Lab(log=events.append)
    result = train("ppo", env, steps=2_000)
    assert covey.evaluate(result.policy, env, episodes=20).episodes == 20
    with pytest.raises(ConfigError, match="Pass it again, as env="):
        covey.resume(result.dir, steps=3_000)
    assert covey.resume(result.dir, env=env, steps=3_000).steps > result.steps
    assert events.count("built") == 1 and "closed" not in events


def test_a_used_simulator_without_a_reset_is_scored_on_whole_episodes(train):
    class Steady(references.load(DRONES)):
        """No drone is lost, and env i's episodes end after 10 + i steps."""

        def step(self, actions):
            self.max_episode_length = 10 + torch.arange(self.num_envs)
            return super().step(actions)

    env = Steady(4)
    policy = train("ppo", env, steps=100, rollout_steps=7).policy
    assert covey.evaluate(policy, env, episodes=12).lengths == (10, 11, 12, 13) * 3


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_game_has_one_client_at_a_time(train, tmp_path, algorithm):
    events = []
    env = functools.partial(Game, events.append)
    result = train(algorithm, env, single_instance=True, steps=12_000, eval_every=1_000)
    assert events == ["joined", "left"] and series(result.dir, SCORE)[-1][1] > 3.5
    assert covey.evaluate(result.policy, lambda: env()).mean_return == 5
    assert covey.record(result.policy, tmp_path / "games.parquet", env, episodes=3).episodes == 3
    assert events == ["joined", "left"] * 3


def test_a_run_stops_at_a_return_of_its_training_episodes(train):
    result = train("ppo", lambda: Game(id), single_instance=True, stop_at_return=4, eval_every=1_000)
    assert result.steps < 20_000 and "on the latest training episodes" in covey.status(result.dir)["reason"]


def test_one_that_raises_is_not_rebuilt(train):
    events = []
    with pytest.raises(AssertionError, match="the solver diverged"):
        train("ppo", functools.partial(Lab, log=events.append, raises_at=5))
    assert events == ["built", "reset", "closed"]


class Native(Lab):
    """Its state lies where no checkpoint can see it."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.engine = np.nditer(np.zeros(3))


class Saving(Native):
    def state_dict(self):
        return {"time": self.time.clone(), "buffers": {key: one.clone() for key, one in self.buffers.items()}}

    def load_state_dict(self, state):
        self.time, self.buffers = state["time"], state["buffers"]


@pytest.mark.parametrize(("env", "is_exact"), [(DRONES, True), (Saving, True), (Native, False)])
def test_a_resume_is_exact_or_says_why_not(train, fresh, env, is_exact):
    settings = {"algorithm": "ppo", "env": env, "steps": 8_192, "eval_every": 1_024}
    result, whole = covey.resume(stopped_at(4_000, **fresh(**settings)).dir), train(**settings)
    assert result.exact == is_exact
    assert series(result.dir, SCORE)[-1][0] == 8_192
    if is_exact:
        assert result.weights_sha256 == whole.weights_sha256
        assert series(result.dir, SCORE) == series(whole.dir, SCORE)
    else:
        assert "state_dict()" in covey.status(result.dir)["inexact_because"][0]


def test_a_live_env_is_stepped_for_training_alone(train):
    """Neither a witness nor the replay of an episode moves a real robot."""
    moves = []

    class Robot(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("HalfCheetah-v5"))

        def step(self, action):
            moves.append(1)
            return super().step(action)

    result = train("ppo", Robot, single_instance=True, rollout_steps=16, steps=32)
    result = covey.resume(result.dir, env=Robot, steps=64)
    assert len(moves) == result.steps == 64 and not result.exact


def test_another_seed_builds_another_simulator(train):
    def first_round(seed):
        return series(train("ppo", DRONES, steps=1, rollout_steps=1, seed=seed).dir, "env/distance")

    assert first_round(1) == first_round(1) != first_round(2)


def test_hindsight_asks_the_one_env(train):
    made = []

    def make():
        made.append(references.load(BITS)(4))
        return made[-1]

    assert train("dqn", make, single_instance=True, her=True, steps=1_500).updates and len(made) == 1


def test_a_game_of_several_agents(train):
    from pettingzoo.classic import tictactoe_v3

    result = train(
        "ppo", tictactoe_v3.env(), single_instance=True, opponent="random", steps=2_000, eval_every=1_000
    )
    assert len(series(result.dir, SCORE)) == 2


def test_the_loop_can_steer_it(fresh):
    with covey.start("ppo", Lab, **fresh(steps=3_000, log_every=1)) as run:
        run.set_env_attr("limit", 2)
        assert run.call_envs("limit") == [2]
        list(run)
    assert max(length for _, length in series(run.dir, "charts/episodic_length")) <= 2


def test_it_can_be_checked_and_copied_if_you_say_so(command):
    status, said = command(f"check {DRONES}")
    assert status == 0 and "exists once" in said and "(4,), for the critic only" in said
    status, said = command(
        f"train ppo {DRONES} --no-single-instance --actors 2 --steps 2k --inline --dir run"
    )
    assert status == 0 and "exists only once" not in said


class Undeclared(Counting):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.metadata = {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"actors": 2}, "actors has no effect on an env that exists only once"),
        ({"eval_every": 9, "eval_video": True}, "eval_video has no effect on an env that exists only once"),
        ({"schedule": "async", "inline": False}, "no second actor"),
        ({"env": Undeclared, "single_instance": True}, "no copy of it to try. Give --autoreset"),
        ({"env": "CartPole-v1", "single_instance": True, "envs_per_actor": 4}, "Leave envs_per_actor out"),
        ({"env": gym.make("CartPole-v1")}, "pass single_instance=True"),
    ],
)
def test_refusals(train, settings, words):
    with pytest.raises(ConfigError, match=words):
        train(**{"algorithm": "ppo", "env": Lab} | settings)


@given(st.integers(0, 999), st.integers(1, 9))
def test_each_envs_latest_episodes_count_alike(seed, least):
    generator, recent = np.random.default_rng(seed), RecentEpisodes(3, least)
    reward, ended = (
        generator.integers(9, size=(20, 3)).astype("f"),
        generator.random((20, 3)) < [0.5, 0.2, 0.03],
    )
    for rows in (slice(7), slice(7, 20)):
        never, continues = np.zeros_like(ended[rows]), ~ended[6] if rows.start else np.zeros(3, bool)
        recent.add(Rollout({}, reward, {}, reward[rows], ended[rows], never, ~never, continues, {}))
    expected, unfinished = [], 0
    for env in range(3):
        *whole, running = np.split(reward[:, env], np.flatnonzero(ended[:, env]) + 1)
        expected += [(one.sum(), len(one)) for one in whole[-((least + 2) // 3) :] or [running]]
        unfinished += not whole
    returns, lengths, cut = recent.latest()
    assert sorted(zip(returns, lengths, strict=True)) == sorted(expected) and len(cut) == unfinished
