"""Judging a policy: sampled evaluation, other variants of the task, entries of info, and watching it."""

import json
from typing import ClassVar

import av
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from PIL import Image

import covey
from tests.envs import Counter
from tests.helpers import series, stopped_at
from tests.policies import IMAGE, NESTED, THREE, UNEVEN, random_policy, situations

HERE = "tests.covey.test_judging"
SMALL = {"steps": 128, "envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8]}
FLAGS = (
    "--steps 1024 --envs-per-actor 8 --rollout-steps 32 --epochs 1 --inline --no-tensorboard --eval-every 512"
)


class NeedsBoth(Counter):
    """Always looks the same, and pays only if the episode has had both actions."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 500}

    def __init__(self, pay=1.0, render_mode=None):
        super().__init__(length=2, constant=True)
        self.pay, self.render_mode = pay, render_mode

    def reset(self, **arguments):
        self.taken = []
        return super().reset(**arguments)

    def step(self, action):
        self.taken.append(int(action))
        observation, _, over, _, _ = super().step(action)
        won = len({*self.taken}) == 2
        return observation, self.pay * won, over, False, {"is_success": won, "paid": {"most": self.pay}}

    def render(self):
        return np.full((33, 45, 3), 100 * len({*self.taken}), np.uint8)


def test_sampled_evaluation_can_be_asked_for_and_leaves_the_weights_alone(command):
    command(f"train ppo {HERE}:NeedsBoth {FLAGS} --no-eval-stochastic --dir a")
    assert {score for _, score in series("a", "eval/episodic_return")} == {0}
    sampled = json.loads(command("eval a --stochastic --episodes 200 --json")[1])
    assert 0.35 < sampled["mean_return"] < 0.65

    command(f"train ppo {HERE}:NeedsBoth {FLAGS} --eval-stochastic --eval-episodes 50 --dir b")
    assert all(score > 0.2 for _, score in series("b", "eval/episodic_return"))
    assert covey.status("a")["weights_sha256"] == covey.status("b")["weights_sha256"]
    assert "sampled episodes" in command("eval b")[1]
    assert "Mean return 0.00" in command("eval b --no-stochastic")[1]


def test_a_policy_that_only_works_when_sampled_is_found_out_though_its_episodes_vary(command):
    command(f"train ppo {HERE}:NeedsBoth {FLAGS} --dir a")
    assert 0.35 < json.loads(command("eval a --episodes 200 --json")[1])["mean_return"] < 0.65


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_sampled_episodes_depend_on_the_seed_and_not_on_how_many_play_at_once(algorithm):
    policy = random_policy(algorithm, NeedsBoth().observation_space, spaces.Discrete(2))

    def returns(**settings):
        return covey.evaluate(policy, NeedsBoth, episodes=100, stochastic=True, **settings).returns

    assert returns() == returns(envs=1) == returns(envs=7) != returns(seed=1)


def test_evaluation_has_its_own_variant_and_reports_entries_of_info(command):
    flags = "--env-arg pay=2 --eval-env-arg pay=5 --info-metric is_success --info-metric paid.most"
    said = command(f"train ppo {HERE}:NeedsBoth {flags} --info-metric is_sucess {FLAGS} --dir a")[1]
    assert "'is_sucess' in its info (info_metrics). Did you mean 'is_success'?" in said
    assert command("resume a --steps 1536")[0] == 0
    assert series("a", "train/paid.most")[-1][1] == 2
    assert series("a", "eval/paid.most")[-1] == (1_536, 5)
    (_, rate), (_, earned) = (series("a", tag)[-1] for tag in ("train/is_success", "charts/episodic_return"))
    assert 0 < rate == earned / 2
    assert "paid.most: 5" in command("eval a")[1]
    assert "won: not in the last info" in command("eval a --episodes 2 --info-metric won")[1]
    printed = command("eval a --eval-env-arg pay=9 --info-metric paid.most --json")[1]
    assert json.loads(printed)["metrics"] == {"eval/paid.most": 9}
    assert set(covey.record("a", "a.parquet", episodes=20).returns) == {0, 2}


def test_a_variant_that_the_policy_cannot_play_is_refused_before_training(train):
    with pytest.raises(covey.ConfigError, match="env for evaluation has observation_space"):
        train("ppo", "FrozenLake-v1", eval_env_args={"map_name": "8x8"})
    with pytest.raises(covey.ConfigError, match="takes no argument 'lenght'"):
        train("ppo", Counter, eval_env_args={"lenght": 3})


class Biased(Counter):
    """Pays for action 1, or with a negative `pay` charges for it."""

    def __init__(self, pay=1.0, base=0.0):
        super().__init__(length=1)
        self.pay, self.base = pay, base

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.base + self.pay * int(action), *rest


LEARNS = {
    "algorithm": "ppo",
    "env": Biased,
    **SMALL,
    "learning_rate": 0.02,
    "anneal_rate_to": 1,
    "keep_last": 1,
}
LEARNS |= {"eval_every": 128, "checkpoint_every": 128, "eval_episodes": 1, "eval_lag": 0, "epochs": 2}


def test_after_a_resume_on_a_harder_task_the_best_is_judged_on_that(fresh):
    folder = covey.train(**fresh(**LEARNS | {"steps": 128, "env_args": {"base": 100}})).dir
    assert covey.evaluate(folder, episodes=1).mean_return == 101
    covey.resume(folder, steps=768, env_args={"base": 0, "pay": -1})
    covey.resume(folder, steps=1_024)
    best = covey.load_policy(folder, "best")
    assert best.steps > 128 and covey.evaluate(best, episodes=1).mean_return == 0
    assert 128 not in covey.status(folder)["checkpoints"]


def test_the_old_best_keeps_its_place_if_it_is_the_best_at_the_new_task_too(fresh):
    settings = LEARNS | {"steps": 128, "env_args": {"base": 100}, "eval_env_args": {"pay": 1}}
    folder = covey.train(**fresh(**settings)).dir
    # Training unlearns what evaluation asks for, and the next evaluation comes only after that.
    covey.resume(folder, steps=1_024, eval_every=1_024, env_args={"base": 0, "pay": -1})
    assert covey.evaluate(covey.load_policy(folder, "last"), episodes=1).mean_return == 0
    assert covey.load_policy(folder, "best").steps == covey.load_policy(folder).steps == 128


def test_the_settings_of_evaluation_leave_a_resume_exact(fresh):
    settings = {"algorithm": "ppo", "env": NeedsBoth, **SMALL, "eval_every": 32}
    changes = {
        "eval_stochastic": True,
        "eval_env_args": {"pay": 3},
        "eval_envs": 2,
        "info_metrics": "paid.most",
    }
    resumed = covey.resume(stopped_at(64, **fresh(**settings)).dir, **changes)
    assert resumed.exact and resumed.weights_sha256 == covey.train(**fresh(**settings)).weights_sha256


@pytest.fixture
def policy():
    return random_policy("ppo", NeedsBoth().observation_space, spaces.Discrete(2))


def test_a_video_shows_the_first_episode_that_was_scored(policy, tmp_path):
    outcomes = set()
    for seed in range(4):
        for name in ("a.gif", "a.MP4"):
            played = covey.evaluate(policy, NeedsBoth, seed=seed, stochastic=True, video=tmp_path / name)
        with av.open(tmp_path / "a.MP4") as video, Image.open(tmp_path / "a.gif") as gif:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
            gif.seek(gif.n_frames - 1)
            last = 100 + 100 * played.returns[0]
            assert [frame.mean() for frame in frames] == pytest.approx([0, 100, last], abs=4)
            assert np.mean(gif.convert("RGB")) == pytest.approx(last, abs=4)
        outcomes.add(played.returns[0])
    assert outcomes == {0, 1}


class Narrates(NeedsBoth):
    metadata: ClassVar = {"render_modes": ["ansi"], "render_fps": 500}

    def render(self):
        return f"<{len(self.taken)}>"


def test_render_shows_each_episode_in_whatever_mode_the_env_has(policy, monkeypatch, capsys):
    import pygame

    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_size()))
    settings = {"episodes": 2, "stochastic": True}
    assert covey.evaluate(policy, NeedsBoth, render=True, **settings) == covey.evaluate(
        policy, NeedsBoth, **settings
    )
    assert shown == [(45, 33)] * 6
    covey.evaluate(policy, Narrates, render=True, **settings)
    assert capsys.readouterr().err.split() == ["<0>", "<1>", "<2>"] * 2
    with pytest.raises(covey.ConfigError, match="Counter has to take render_mode='human'"):
        covey.evaluate(policy, Counter, render=True)

    cartpole = random_policy("ppo", gym.make("CartPole-v1").observation_space, spaces.Discrete(2))
    covey.evaluate(cartpole, "CartPole-v1", episodes=1, max_steps=2, render=True)
    assert shown[6:] == [(600, 400)] * 3


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "masked"),
    [
        ("dqn", IMAGE, THREE, True),
        ("ppo", NESTED, UNEVEN, False),
        ("ppo", spaces.Tuple([THREE, THREE]), spaces.MultiDiscrete([2, 3]), True),
        ("ppo", THREE, spaces.MultiBinary(3), True),
    ],
)
def test_a_batch_gets_the_actions_that_its_rows_would(algorithm, observations, actions, masked):
    policy = random_policy(algorithm, observations, actions, masked)
    seen, masks = map(list, zip(*situations(policy, 2), strict=True))
    batch = concatenate(observations, seen, create_empty_array(observations, 2))
    for given in (seen, batch):
        acted = policy.act_batch(given, masks if masked else None)
        assert batch_space(actions, 2).contains(acted)
        for action, one, mask in zip(iterate(batch_space(actions, 2), acted), seen, masks, strict=True):
            np.testing.assert_allclose(action, policy.act(one, mask), rtol=1e-4, atol=1e-4)


def test_a_batch_samples_each_row_anew_and_refuses_what_is_no_batch():
    policy = random_policy("ppo", masked=True)
    legal = np.tile([1, 0, 1], (100, 1))
    assert set(policy.act_batch(np.zeros((100, 4)), legal, greedy=False)) == {-1, 1}
    for observations, masks, message in (
        (np.zeros(4), legal[:4], r"has shape \(4,\)"),
        ([], None, "is empty"),
        (np.zeros((2, 4)), legal, "one for each of the 2"),
        (np.array([[0, 0, 0, 0], [0, 0, 0, np.nan]]), legal[:2], "In row 1, the observation is NaN"),
    ):
        with pytest.raises(covey.ConfigError, match=message):
            policy.act_batch(observations, masks)


def test_a_metric_that_is_not_finite_is_null_in_the_json(command, monkeypatch):
    assert command(f"train ppo {HERE}:NeedsBoth {FLAGS} --steps 256 --dir a")[0] == 0
    step = NeedsBoth.step
    monkeypatch.setattr(NeedsBoth, "step", lambda *given: (*step(*given)[:4], {"gap": float("nan")}))
    said = command("eval a --episodes 1 --info-metric gap --json")[1]
    assert json.loads(said)["metrics"] == {"eval/gap": None}
