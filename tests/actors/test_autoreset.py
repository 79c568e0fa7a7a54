"""Vector envs that declare no autoreset mode, with each form of last observation or none."""

import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FrameStackObservation

import covey
from covey.actors.envs.probe import probe
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.envs.source import EnvSource
from covey.cluster.planning.training import plan
from tests.envs import Counter, GlobalDice
from tests.helpers import recipe_of, started, stopped_at

HERE = "tests.actors.test_autoreset"
SMALL = {"algorithm": "ppo", "envs_per_actor": 4, "rollout_steps": 16, "epochs": 1, "hidden": [8]}
MODES = {"same-step": AutoresetMode.SAME_STEP, "next-step": AutoresetMode.NEXT_STEP}


class Undeclared(VectorEnv):
    """Does not say its mode. It gives the last observations in the form that `last` names."""

    def __init__(self, make, num_envs, mode=AutoresetMode.SAME_STEP, last=None):
        self.inner, self.last = SyncVectorEnv([make] * num_envs, autoreset_mode=mode), last
        for name in ("observation_space", "action_space"):
            for spelling in (name, f"single_{name}"):
                setattr(self, spelling, getattr(self.inner, spelling))
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        seen, reward, terminated, truncated, info = self.inner.step(actions)
        finals, ended = info.pop("final_obs", None), terminated | truncated
        info = {key: value for key, value in info.items() if "final" not in key}
        if self.last == "listed" and ended.any():
            info["final_obs"] = finals
        elif self.last == "batched" or (self.last == "flagged" and ended.any()):
            info["final_observation"] = np.array(
                [finals[i] if ended[i] else row for i, row in enumerate(seen)]
            )
            info |= {"_final_observation": ended} if self.last == "flagged" else {}
        return seen, reward, terminated, truncated, info


class Umbrella(gym.Env):
    """Only the first of four actions counts, and is paid for in the last step."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.need, self.has), self.time = self.np_random.integers(2, size=2), 0
        return np.float32([self.need, self.has, 1]), {}

    def step(self, action):
        self.has, self.time = self.has if self.time else action, self.time + 1
        reward = float(self.time == 4) * (1 if self.has == self.need else -1)
        return np.float32([self.need, self.has, 1 - self.time / 4]), reward, self.time == 4, False, {}


class Ring(gym.Env):
    """Any place may be the first or the last, and nothing is paid, so only the actions show the mode."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = int(self.np_random.integers(5)), int(self.np_random.integers(2, 9))
        return self.place, {}

    def step(self, action):
        self.place, self.left = (self.place + int(action)) % 5, self.left - 1
        return self.place, 0.0, not self.left, False, {}


class Blank(Counter):
    """Shows nothing and ignores its actions, in episodes of any length."""

    def __init__(self, pay=0.0):
        super().__init__(constant=True, rewards=[pay] * 9)

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.length = int(self.np_random.integers(2, 9))
        return result


def tens(num_envs, last=None):
    return Undeclared(lambda: Counter(10), num_envs, last=last)


def blanks(num_envs):
    return Undeclared(Blank, num_envs)


def found_mode(factory):
    return probe(EnvSource.find(factory)).source.autoreset


ENVS = {
    "counter": Counter,
    "umbrella": Umbrella,
    "only by actions": Ring,
    "only by lengths": lambda: Counter(5, constant=True, rewards=[0, 0, 0, 0, 1]),
    "only by rewards": lambda: Blank(pay=1.0),
    "one step": lambda: Counter(1, constant=True, rewards=[0]),
    **{
        name: lambda name=name: gym.make(name, max_episode_steps=30)
        for name in ("CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1", "MountainCar-v0")
    },
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", ENVS)
def test_the_mode_is_found_by_trying(env, mode):
    assert found_mode(lambda num_envs: Undeclared(ENVS[env], num_envs, MODES[mode])) == mode


class AlwaysPays(Undeclared):
    def step(self, actions):
        seen, reward, *rest = super().step(actions)
        return seen, np.ones_like(reward), *rest


@pytest.mark.parametrize("mode", MODES)
def test_a_reward_in_the_step_that_only_resets_does_not_mislead(mode):
    assert found_mode(lambda num_envs: AlwaysPays(Ring, num_envs, MODES[mode])) == mode


class NeverResets(Undeclared):
    def step(self, actions):
        results = [env.step(action) for env, action in zip(self.inner.envs, actions, strict=True)]
        ended = np.array([env.count >= env.length for env in self.inner.envs])
        return np.array([seen for seen, *_ in results]), np.ones(len(ended)), ended, ended & False, {}


@pytest.mark.parametrize(
    "factory",
    [
        blanks,
        lambda: Undeclared(lambda: Counter(10**9), 1),
        lambda num_envs: NeverResets(Counter, num_envs),
        lambda num_envs: NeverResets(lambda: Counter(constant=True), num_envs),
    ],
)
def test_it_is_not_guessed(factory):
    with pytest.raises(covey.ConfigError, match=r"--autoreset next-step\|same-step"):
        found_mode(factory)


@pytest.mark.parametrize("last", [None, "listed", "batched", "flagged"])
def test_no_transition_is_dropped_and_a_time_limit_has_something_to_bootstrap_from(last):
    envs = started(lambda num_envs: Undeclared(lambda: Counter(3, terminates=False), num_envs, last=last))
    steps = envs.run(9, lambda seen: np.zeros(2, int))
    assert steps.valid.all() and envs.finished == [(3, 3)] * 6
    finals = [final["observation"].item() for row in steps.rows for final in row.finals.values()]
    assert finals == [3 if last else 2] * 6


def test_without_a_last_observation_a_stack_still_moves_on_by_a_frame(train):
    def stacks(num_envs):
        return Undeclared(lambda: FrameStackObservation(Counter(4, terminates=False), 3), num_envs)

    assert train("dqn", stacks, frame_stack=3, steps=200, warmup_steps=100, hidden=[8]).updates


def test_returns_are_whole_in_training_evaluation_and_recording(train, tmp_path):
    result = train(**SMALL, env=f"{HERE}:tens", steps=256, eval_every=256, log_every=1)
    returns = result.summary["charts/episodic_return"]
    assert (returns.lowest.value, returns.highest.value) == (10, 10)
    assert result.summary["eval/episodic_return"].last.value == 10
    assert tomllib.loads(Path(result.dir, "config.toml").read_text())["autoreset"] == "same-step"
    assert "Trying it showed same-step" in Path(result.dir, "experiment.log").read_text()
    assert covey.record(result.dir, tmp_path / "a.parquet", episodes=3).returns == (10, 10, 10)
    assert pq.read_metadata(tmp_path / "a.parquet").num_rows == 30


def test_the_setting_holds_for_every_command(command):
    train = f"train ppo {HERE}:blanks --steps 64 --rollout-steps 8 --inline --no-tensorboard --dir a"
    for line in (train, f"check {HERE}:blanks"):
        status, said = command(line)
        assert status == 2 and "--autoreset next-step|same-step" in said
        assert command(f"{line} --autoreset same-step")[0] == 0
    for line in ("eval a", "record a a.parquet --episodes 9", "resume a --steps 128"):
        assert command(line)[0] == 0
    other = f"--env {HERE}:more_blanks --episodes 2"
    for line in (f"eval a {other}", f"record a b.parquet {other}"):
        assert command(line)[0] == 2 and command(f"{line} --autoreset same-step")[0] == 0


def more_blanks(num_envs):
    return blanks(num_envs)


def test_the_setting_is_refused_where_it_cannot_apply():
    settings = {"algorithm": "ppo", "autoreset": "same-step"}
    with pytest.raises(covey.ConfigError, match="autoreset is for vector envs"):
        plan(settings | {"env": Counter})
    with pytest.raises(covey.ConfigError, match="the env declares NEXT_STEP"):
        plan(settings | {"env": lambda: gym.make_vec("CartPole-v1", 2)})


def test_trying_leaves_the_runs_draws_alone_and_a_resume_is_exact(train, fresh):
    settings = {**SMALL, "steps": 256, "env": lambda num_envs: Undeclared(GlobalDice, num_envs)}
    assert train(**settings).weights_sha256 == train(**settings, autoreset="same-step").weights_sha256
    # The stop falls on the step before a time limit, whose inputs then stand in for the last ones.
    settings["env"] = lambda num_envs: Undeclared(lambda: Counter(17, terminates=False), num_envs)
    resumed = covey.resume(stopped_at(64, **fresh(**settings)).dir, env=settings["env"])
    assert (resumed.weights_sha256, resumed.exact) == (train(**settings).weights_sha256, True)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_a_task_in_which_only_the_first_action_counts_is_learned(train, seed):
    result = train("ppo", lambda num_envs: Undeclared(Umbrella, num_envs), steps=6_000, seed=seed)
    assert covey.evaluate(result.policy, Umbrella, episodes=40).mean_return == 1


class FunctionalJaxVectorEnv(SyncVectorEnv):
    """Has the name of Gymnasium's, which needs JAX."""

    __module__ = "gymnasium.envs.functional_jax_env"


class CounterJaxVectorEnv(FunctionalJaxVectorEnv):
    def __init__(self, num_envs):
        super().__init__([Counter] * num_envs)


def test_gymnasiums_jax_vector_env_is_passed_over_or_refused(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Jax-v0", Counter, vector_entry_point=CounterJaxVectorEnv)
    monkeypatch.setitem(gym.registry, "Jax-v0", spec)
    assert [type(env.unwrapped) for env in started("Jax-v0", native=True).envs] == [Counter] * 2
    with pytest.raises(covey.ConfigError, match="drops the step of every other env"):
        plan({"algorithm": "ppo", "env": CounterJaxVectorEnv})


def test_no_transition_of_phys2d_stands_still():
    pytest.importorskip("flax")
    envs = started("phys2d/CartPole-v1", 4, native=True)
    steps = envs.run(40, lambda seen: np.arange(4) % 2)
    seen = steps.inputs["observation"]
    assert envs.finished and steps.valid.all() and (seen[1:] != seen[:-1]).any(axis=2).all()
    with pytest.raises(covey.ConfigError, match="drops the step of every other env"):
        plan({"algorithm": "ppo", "env": lambda num_envs: gym.make_vec("phys2d/CartPole-v1", num_envs)})


def test_a_checkpoint_of_a_vector_env_goes_on_with_single_envs():
    state = started("CartPole-v1", native=True).get_state()
    envs = ResumableBatch(recipe_of("CartPole-v1"), 2, 0, "actor 0")
    (reason,) = envs.set_state(state)
    assert "it was a vector env" in reason and envs.step(np.zeros(2, int)).valid.all()
