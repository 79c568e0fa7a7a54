"""The policy that a run ends with."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import covey
from covey.cluster.schedules import handover
from covey.cluster.schedules.standings import Candidate
from covey.cluster.workers.episodes import Episodes
from covey.serve import Inferer
from tests.helpers import series


class Turncoat(gym.Env):
    """Action 1 pays for so many steps of this copy, and from then on action 0 does."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, turns_at):
        self.turns_at, self.steps = turns_at, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action == (self.steps <= self.turns_at)), True, False, {}


TURNS = {"env": Turncoat, "env_args": {"turns_at": 80}, "eval_env_args": {"turns_at": 10**9}}
TURNS |= {"steps": 1_536, "envs_per_actor": 4, "rollout_steps": 16, "eval_every": 256, "learning_rate": 0.005}
TURNS |= {"algorithm": "ppo", "entropy_weight": 0.3, "gamma": 0, "hidden": [8], "eval_stochastic": False}


def test_every_way_to_the_policy_gives_the_earlier_one_that_was_better(train, tmp_path):
    result = train(**TURNS)
    best, last = (covey.load_policy(result.dir, which) for which in ("best", "last"))
    assert (best.act([0.5]), last.act([0.5]), last.steps) == (1, 0, 1_536)
    for name in ("a.safetensors", "a.onnx"):
        covey.export(result.dir, tmp_path / name)
    loaded = map(covey.load_policy, (result.dir, result.policy_path, tmp_path / "a.safetensors"))
    status = covey.status(result.dir)
    hashes = {result.weights_sha256, status["weights_sha256"], *(one.weights_sha256 for one in loaded)}
    assert hashes == {result.policy.weights_sha256} == {best.weights_sha256}
    assert status["policy_steps"] == result.policy.steps == best.steps < 1_536
    assert Inferer(tmp_path / "a.onnx").infer({0: {"observation": np.float32([0.5])}})[0]["action"] == 1
    assert covey.evaluate(result.dir).mean_return == covey.compare(result.dir).groups[0].score == 1
    assert f"hands over the policy of step {best.steps:,}" in Path(result.dir, "experiment.log").read_text()
    assert train(**TURNS | {"eval_every": 0}).weights_sha256 == last.weights_sha256
    assert covey.verify(result.dir)


class Noisy(gym.RewardWrapper):
    def reward(self, reward):
        return reward + self.np_random.normal(scale=0.5)


def test_a_comparison_has_the_fresh_score_and_not_the_one_that_chose_the_policy(train):
    result = train(**TURNS, wrappers=[Noisy])
    chosen_by = dict(series(result.dir, "eval/episodic_return"))[result.policy.steps]
    assert result.policy.steps < 1_536
    assert covey.compare(result.dir).groups[0].score == result.best_return != chosen_by


@pytest.mark.parametrize("more", [{}, {"stop_at_return": 0.9}])
def test_last_never_means_an_earlier_policy(train, more):
    result = train(**TURNS, **more)
    assert result.policy.steps < covey.load_policy(result.dir, "last").steps == result.steps
    shutil.rmtree(Path(result.dir, "checkpoints"))
    with pytest.raises(covey.CheckpointError, match=f"only the policy of step {result.policy.steps:,}"):
        covey.load_policy(result.dir, "last")


def test_a_resume_trains_on_from_the_last_weights(train):
    first = train(**TURNS | {"anneal_steps": 2_048})
    assert first.policy.steps < 1_536
    assert covey.resume(first.dir).weights_sha256 == first.weights_sha256
    longer, whole = covey.resume(first.dir, steps=2_048), train(**TURNS | {"steps": 2_048})
    assert longer.exact and longer.weights_sha256 == whole.weights_sha256
    assert len({covey.load_policy(one.dir, "last").weights_sha256 for one in (longer, whole)}) == 1


def test_a_run_that_dies_after_its_last_evaluation_still_chooses(fresh, tmp_path):
    with covey.start(**fresh(**TURNS, eval_lag=0)) as run:
        next(report for report in run if report.steps == 1_536)
        run.save()
        shutil.copytree(run.dir, left := tmp_path / "left", ignore=shutil.ignore_patterns("lock"))
    reports = [json.loads(line) for line in (left / "metrics.jsonl").read_text().splitlines()]
    assert any(one["step"] == 1_536 and "eval/episodic_return" in one for one in reports)
    assert covey.load_policy(left).steps == 1_536 > run.result.policy.steps
    assert covey.resume(left).weights_sha256 == run.result.weights_sha256


@pytest.mark.parametrize(("lead", "least", "most"), [(-1, 0, 0), (0, 0, 15), (1.5, 98, 100)])
def test_a_lucky_score_seldom_displaces_the_last_policy(lead, least, most):
    generator, best, last = np.random.default_rng(0), Candidate(1, 1, None), Candidate(2, 2, None)

    def play(candidate, stream):
        return Episodes(tuple(generator.normal(lead * (candidate is best), size=10)), (1,) * 10)

    assert least <= sum(handover.beats(best, last, play) for _ in range(100)) <= most


@pytest.mark.slow
def test_ray_hands_over_what_inline_does(shared_ray, train):
    assert train(**TURNS, inline=False, processes=2).weights_sha256 == train(**TURNS).weights_sha256


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_async_dqn_hands_over_what_it_has_shown(shared_ray, tmp_path, seed):
    layout = {"schedule": "async", "actors": 3, "shards": 2, "steps": 60_000, "progress": False}
    result = covey.train("dqn", "CartPole-v1", **layout, seed=seed, dir=tmp_path)
    assert covey.evaluate(result.policy, episodes=50).mean_return >= 0.9 * result.best_return > 300
