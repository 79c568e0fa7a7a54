"""What a user can write from `covey` and `covey.extend` alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import covey
from covey import extend
from covey.common import references
from covey.common.state import decode, encode
from covey.extend import FitSettings, Fitter, Frames, Learned, NStepAdder, Push, ReplaySpec, Spaces, Updater
from covey.learners.adders import item_bytes
from tests.envs import Bandit, Counter
from tests.helpers import QUIET, ROOT, rollouts, stopped_at

TD3 = references.load(f"{ROOT}/examples/td3.py:TD3")
SMALL = {"hidden": [16], "samples_per_insert": 32, "learning_rate": 0.01}
DIAL = partial(Bandit, action_space=Box(0, 4, (2,)), answers=([1, 3], [3, 2]))


def actions_of(result):
    return np.array([result.policy.act(face) for face in (0, 1)])


class OneStepAdder:
    """Sends both observations of each transition as new frames."""

    def __init__(self, streams, gamma):
        self.streams, self.gamma, self.sent = streams, gamma, np.zeros(len(streams), np.int64)

    def add(self, rollout):
        envs, steps = np.nonzero(rollout.valid.T)
        counts, after = 2 * rollout.valid.sum(0), rollout.next_inputs(steps, envs)
        columns = {
            name: np.stack([column[steps, envs], after[name]], 1).reshape(-1, *column.shape[2:])
            for name, column in rollout.inputs.items()
        }
        frame = self.sent[envs] + 2 * (rollout.valid.cumsum(0)[steps, envs] - 1)
        items = {
            "stream": self.streams[envs],
            "frame": frame,
            "next_frame": frame + 1,
            "action": rollout.action[steps, envs],
            "reward": rollout.reward[steps, envs],
            "discount": np.float32(self.gamma) * ~rollout.terminated[steps, envs],
        }
        first, self.sent = self.sent, self.sent + counts
        return Push(items, Frames(self.streams, first, counts, columns))

    def get_state(self):
        return {"sent": self.sent}

    def set_state(self, state):
        self.sent = np.array(state["sent"])


class OwnAdder(TD3):
    def adder(self, spaces, streams):
        return OneStepAdder(streams, self.gamma)


@pytest.mark.parametrize("algorithm", [TD3, OwnAdder])
def test_a_replay_algorithm_with_two_optimizers_learns_box_actions_and_resumes_exactly(
    train, fresh, algorithm
):
    settings = {"algorithm": algorithm, "env": DIAL, "steps": 1_200, "actors": 2, "shards": 2, **SMALL}
    whole = train(**settings, envs_per_actor=4)
    assert actions_of(whole) == pytest.approx(np.array([[1, 3], [3, 2]]), abs=0.35)
    stopped = stopped_at(900, **fresh(**settings, envs_per_actor=4))
    resumed = covey.resume(stopped.dir, env=DIAL, algorithm=algorithm)
    assert stopped.updates < resumed.updates
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


@pytest.mark.slow
def test_two_optimizers_are_compiled_and_resume_exactly(train, fresh):
    settings = {"algorithm": TD3, "env": "Pendulum-v1", "steps": 1_000, "compile": True, **SMALL}
    whole = train(**settings)
    assert Path(whole.dir, "experiment.log").read_text().count("Compiled the update") == 2
    resumed = covey.resume(stopped_at(600, **fresh(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


class CloneSettings(FitSettings):
    passes: int | None = None

    def sized(self, algorithm, steps):
        return self.replace(passes=self.passes or 6_000 // steps)


class CloneFitter(Fitter):
    def learn(self, epoch):
        for rollout in self.dataset.windows():
            self.begin_round(rollout.steps)
            inputs = {name: column[:-1, 0] for name, column in rollout.inputs.items()}
            self.updater.step(self.loss, *self.updater.upload(inputs, {"action": rollout.action[:, 0]}))
            yield Learned({"charts/rows": rollout.steps})

    def loss(self, inputs, batch):
        loss = -self.updater.policy.assess(inputs, batch["action"])[0].mean()
        return loss, {"losses/clone_loss": loss}


class Cloning(references.load(f"{ROOT}/examples/reinforce.py:Reinforce")):
    fit_settings = CloneSettings

    def fitter(self, settings, policy, dataset, generator):
        return CloneFitter(self, Updater(policy, self), dataset, settings.passes)


def one_step_episodes(env, count, act):
    episodes = []
    for seed in range(count):
        face, _ = env.reset(seed=seed)
        action = act(face)
        step = {"obs": face, "new_obs": face, "actions": action, "rewards": env.step(action)[1]}
        episodes.append([step | {"terminateds": True, "truncateds": False}])
    return episodes


def test_a_users_own_fitter_runs_with_its_own_settings(tmp_path):
    reports, data = [], one_step_episodes(Bandit(), 200, lambda face: 1 - face)
    result = covey.fit(Cloning, data, Bandit, dir=tmp_path / "a", observers=[reports.append], **QUIET)
    assert actions_of(result).tolist() == [1, 0]
    assert (result.updates, reports[-1].metrics["charts/rows"]) == (30, 200)
    assert covey.fit(Cloning, data, Bandit, dir=tmp_path / "b", passes=2, **QUIET).updates == 2


def test_a_users_replay_algorithm_is_fitted_to_random_actions(tmp_path):
    env = DIAL()
    env.action_space.seed(0)
    data = one_step_episodes(env, 512, lambda face: env.action_space.sample())
    result = covey.fit(TD3(hidden=[16], learning_rate=0.01), data, DIAL, dir=tmp_path / "a", **QUIET)
    assert actions_of(result) == pytest.approx(np.array([[1, 3], [3, 2]]), abs=0.35)
    with pytest.raises(covey.ConfigError, match="exploration_std is for training online"):
        covey.fit(TD3, data, DIAL, exploration_std=0.5)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(("shape", "dtype"), [((), np.int64), ((2,), np.int64), ((3,), np.float32)])
def test_items_keep_any_action_and_the_extras_asked_for_across_a_restore(n, shape, dtype):
    pushes, state = [], None
    for rollout in rollouts(lambda: Counter(length=100), [2, 1, 5])[0]:
        count = rollout.inputs["observation"][:-1, :, 0]
        action = np.multiply.outer(count, np.ones(shape)).astype(dtype)
        extras = {"value": -count, "pair": np.stack([count, count], 2), "unwanted": count}
        adder = NStepAdder(np.arange(2), n, 0.5, extras=["value", "pair"])
        if state:
            adder.set_state(decode(state, "the adder"))
        pushes.append(adder.add(replace(rollout, action=action, extras=extras)))
        state = encode(adder.get_state())
    items = extend.concatenate([push.items for push in pushes])
    steps = np.repeat(np.arange(9 - n), 2)
    np.testing.assert_array_equal(items["action"], np.multiply.outer(steps, np.ones(shape)))
    np.testing.assert_array_equal(items["value"], -steps)
    np.testing.assert_array_equal(items["pair"], np.stack([steps, steps], 1))
    assert (items["action"].dtype, "unwanted" in items, pushes[-1].priorities) == (dtype, False, None)


def test_value_and_next_value_give_priorities_and_a_wrong_extra_is_named():
    (rollout,), _ = rollouts(lambda: Counter(length=100), [3], count=1)
    valued = replace(rollout, extras={"value": 5 * rollout.reward, "next_value": 2 * rollout.reward})
    assert NStepAdder(np.arange(1), 2, 0.5).add(valued).priorities.tolist() == [3, 3]
    with pytest.raises(covey.ConfigError, match="the extra 'log_prob'"):
        NStepAdder(np.arange(1), 2, 0.5, extras=["log_prob"]).add(valued)
    with pytest.raises(covey.ConfigError, match="names other than"):
        NStepAdder(np.arange(1), 2, 0.5, extras=["reward"])


@pytest.mark.parametrize("space", [Discrete(3), MultiDiscrete([2, 3]), MultiBinary(3), Box(-1, 1, (2, 3))])
def test_the_size_that_planning_counts_is_that_of_a_real_item(space):
    (rollout,), counter = rollouts(Counter, [1], count=1)
    spaces = Spaces(counter.observation_space, space)
    policy = covey.PPO().policy(spaces)
    action, extras = policy(extend.to_tensors(spaces.empty(1)), policy.head.bias[None])
    rollout = replace(
        rollout,
        action=action.detach().numpy()[None],
        extras={"log_prob": extras["log_prob"].detach().numpy()[None]},
    )
    items = NStepAdder(np.arange(1), 1, 0.5, extras=["log_prob"]).add(rollout).items
    assert sum(column.nbytes for column in items.values()) == item_bytes(
        spaces, ReplaySpec(1, 1, 1, extra_bytes=4)
    )
