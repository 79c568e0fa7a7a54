"""Hindsight replay, against what the env itself would have given for the new goal."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import covey
from covey.common.errors import ConfigError, EnvError
from covey.extend import Learned
from tests.helpers import stopped_at
from tests.robots.simulators import BITS

GAMMA, CLIFF, LIMIT = 0.9, -3, 12
GOAL, SEEN = "observation.desired_goal", "observation.observation"


class Line(gym.Env):
    """A walk to a goal. Going right costs a fee and the cliff ends the episode, whatever the goal is."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        observation=spaces.Box(0, 2**24, (2,)),
        achieved_goal=spaces.Box(-20, 20, (1,)),
        desired_goal=spaces.Box(-20, 20, (1,)),
    )

    def __init__(self, note=lambda *step: None):
        self.note, self.cost = note, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.time, self.place = int(self.np_random.integers(2**24)), 0, 0
        return self.observe(), {}

    def observe(self):
        values = {"observation": [self.name, self.time], "achieved_goal": [self.place], "desired_goal": [4]}
        return {key: np.float32(value) for key, value in values.items()}

    def step(self, action):
        self.time, self.place = self.time + 1, self.place + 2 * int(action) - 1
        self.note(self.name, self.place, int(action))
        goals = np.array([self.place]), np.array([4])
        reward = float(self.compute_reward(*goals, {})) - 0.25 * action
        is_over = self.compute_terminated(*goals, {}) or self.place == CLIFF
        return self.observe(), reward, is_over, self.time == LIMIT, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -self.cost * np.abs(achieved_goal - desired_goal).sum(-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(
            np.linalg.norm(achieved_goal - desired_goal) == 0
        )  # One answer for a batch, as PointMaze.


def spying(samples):
    class Spy:
        get_state, set_state = dict, print

        def learn(self, data, progress):
            samples.extend(data)
            return Learned()

    return type("Spying", (covey.DQN,), {"learner": lambda self, updater, generator: Spy()})


SMALL = {"warmup_steps": 64, "batch_size": 32, "samples_per_insert": 2, "gamma": GAMMA, "her": True}


@pytest.mark.parametrize(
    "more",
    [
        {"n_step": 1},
        {"n_step": 4, "actors": 2, "shards": 3, "replay_capacity": 300},
        {"n_step": 3, "wrappers": ["FrameStackObservation(3)"]},
    ],
)
def test_a_drawn_item_is_what_the_env_would_have_given(train, more):
    episodes, samples = {}, []

    def note(name, place, action):
        episodes.setdefault(name, []).append((place, action))

    train(spying(samples), lambda: Line(note), steps=1_500, epsilon_end=1, epsilon_hold=1, **SMALL, **more)
    seen = {"relabelled": 0, "kept": 0, "reached": 0, "fell": 0, "far ahead": 0}
    for sample in samples:
        assert set(sample.inputs) == {GOAL, SEEN, "observation.achieved_goal"}
        for row, place in enumerate(np.ndindex(sample.keys.shape)):
            name, time = sample.inputs[SEEN][place].reshape(-1, 2)[-1].astype(int)
            (goal,) = {*sample.inputs[GOAL][place].ravel(), *sample.next_inputs[GOAL][place].ravel()}
            future = episodes[name][time:]
            assert goal == 4 or goal in dict(future)
            steps = 1 + (sample.between.steps[row] if sample.between else 0)
            rewards = [-abs(there - goal) - 0.25 * action for there, action in future[:steps]]
            sums, end = np.cumsum(rewards * GAMMA ** np.arange(steps)), future[steps - 1][0]
            assert goal not in dict(future[: steps - 1])
            assert sample.items["reward"][place] == pytest.approx(sums[-1], abs=1e-4)
            if end in (goal, CLIFF):
                assert sample.items["discount"][place] == 0
            else:
                assert sample.items["discount"][place] == pytest.approx(GAMMA**steps)
                assert sample.next_inputs[SEEN][place].ravel()[-1] == time + steps
            if sample.between:
                assert sample.between.reward[row, : steps - 1] == pytest.approx(sums[:-1], abs=1e-4)
                assert (sample.between.inputs[GOAL][:, row] == goal).all()
            seen["kept" if goal == 4 else "relabelled"] += 1
            seen["reached"] += end == goal
            seen["fell"] += end == CLIFF != goal
            seen["far ahead"] += goal != 4 and goal not in dict(future[:5])
    assert 0.7 < seen["relabelled"] / (seen["relabelled"] + seen["kept"]) < 0.82
    assert min(seen["reached"], seen["far ahead"]) > 20 and seen["fell"] > 3


def test_steering_the_reward_reaches_hindsight_also_after_a_resume(fresh):
    def costs():
        drawn = [(one.items, one.inputs, one.next_inputs) for one in samples[-2:]]
        return {
            round(float((-reward - 0.25 * action) / distance), 3)
            for items, inputs, after in drawn
            for reward, action, time, distance in zip(
                *(items[key].ravel() for key in ("reward", "action")),
                inputs[SEEN][..., 1].ravel(),
                np.abs(after["observation.achieved_goal"] - after[GOAL]).ravel(),
                strict=True,
            )
            if distance
        }

    samples = []
    settings = fresh(algorithm=spying(samples), env=Line, n_step=1, replay_capacity=200, steps=700, **SMALL)
    with covey.start(**settings) as run:
        run.set_env_attr("cost", 3.0)
        list(run)
    assert costs() == {3}
    samples.clear()
    covey.train(**settings | {"steps": 1_200}, resume=True)
    assert costs() == {3}


def test_goals_share_their_statistics(train):
    """The desired goal never varies here, so by its own spread any other would be far out."""
    normalizers = train("dqn", Line, steps=500, **SMALL).policy._module.normalizers()
    achieved, desired = normalizers["observation.achieved_goal"], normalizers[GOAL]
    assert (desired.mean, desired.variance) == (achieved.mean, achieved.variance) and desired.variance > 1


def test_bits_are_flipped_only_with_hindsight(train):
    def rate(**settings):
        result = train("dqn", BITS, env_args={"bits": 10}, steps=15_000, **settings)
        return covey.evaluate(result.policy, episodes=50, info_metrics=["is_success"]).metrics[
            "eval/is_success"
        ]

    assert rate(her=True) >= 0.9 and rate() <= 0.2


@pytest.mark.parametrize("env", ["PointMaze_UMaze-v3", "parking-v0"])
def test_others_goal_envs_resume_exactly(train, fresh, env):
    settings = {"algorithm": "sac", "env": env, "steps": 320, "hidden": [16], "envs_per_actor": 2, **SMALL}
    result = covey.resume(stopped_at(150, **fresh(**settings)).dir)
    assert (result.weights_sha256, result.exact) == (train(**settings).weights_sha256, True)


class NeedsInfo(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["fuel"]


class Noisy(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.random.random(np.shape(achieved_goal)[:-1])


class InMetres(gym.ObservationWrapper):
    def observation(self, observation):
        return observation | {"desired_goal": observation["desired_goal"] / 100}


class Reaching(gym.vector.VectorEnv):
    """It resets within the step, and gives no last observation."""

    single_observation_space, single_action_space = Line.observation_space, Line.action_space

    def __init__(self, num_envs, convert):
        self.num_envs, self.convert = num_envs, convert
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        shapes = {key: (self.num_envs, *one.shape) for key, one in Line.observation_space.items()}
        return {key: self.convert(np.zeros(shape, "f")) for key, shape in shapes.items()}, {}

    def step(self, actions):
        return (
            self.reset()[0],
            *(self.convert(np.ones(self.num_envs, kind)) for kind in ("f", bool, bool)),
            {},
        )


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_nothing_stands_in_for_the_last_goal(train, convert):
    class Env(Reaching):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -abs(achieved_goal - desired_goal).sum(-1)

    with pytest.raises(EnvError, match=r"info\['final_obs'\] is missing, and her needs"):
        train("dqn", lambda num_envs: Env(num_envs, convert), her=True)


class Mute(Line):
    compute_reward = None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": "CartPole-v1"}, "her needs a goal env, and CartPole-v1 is none: .* achieved_goal"),
        ({"env": Mute}, "Mute is none: it has no compute_reward"),
        ({"env": NeedsInfo}, r"NeedsInfo.compute_reward.* empty info.* KeyError\('fuel'\)"),
        ({"env": Noisy}, "other results for the same goals"),
        ({"env": "classic/tictactoe-v3"}, "her needs a goal env"),
        ({"wrappers": [lambda env: gym.wrappers.TransformReward(env, abs)]}, "A wrapper changes the rewards"),
        ({"wrappers": [InMetres]}, "A wrapper changes the rewards or the goals of Line"),
        ({"memory": "gru"}, "her cannot be used with memory"),
        ({"algorithm": "ppo"}, "her is not a setting of PPO"),
        ({"her": False, "her_share": 0.5}, "her_share has no effect unless her is on"),
    ],
)
def test_refusals(train, tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        train(**{"algorithm": "dqn", "env": Line, "her": True} | settings)
    assert not list(tmp_path.iterdir())
