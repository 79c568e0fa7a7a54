"""Envs as they come: wrappers, what a factory may ask for, masks in other places, and env arguments."""

import os
import shutil
import socket
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.actors.envs.adapters.wrappers import NamedWrapper
from covey.actors.envs.source import EnvSource
from covey.cli import submitting
from covey.cluster.planning.training import plan
from tests.envs import Counter
from tests.helpers import series, stopped_at

HERE = "tests.actors.test_adapters"
SMALL = {"steps": 128, "envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8]}
FLAGS = "--steps 64 --envs-per-actor 2 --rollout-steps 16 --epochs 1 --inline --no-tensorboard"
PAYS = """
import gymnasium as gym

class Pays(gym.RewardWrapper):
    def __init__(self, env, times=1, plus=0, note=""):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return reward * self.times + self.plus
"""


def test_wrappers_apply_in_order_and_again_in_every_command(command):
    Path("project").mkdir()
    Path("project/pays.py").write_text(PAYS)
    wrappers = (
        """--wrapper "project/pays.py:Pays(plus=1, note='a/b: (c)')" --wrapper "project/pays.py:Pays(10)" """
        "--wrapper 'FrameStackObservation(stack_size=4)'"
    )
    assert "float32 (4, 1)" in command(f"check tests.envs:Counter {wrappers}")[1]
    assert command(f"train ppo tests.envs:Counter {wrappers} {FLAGS} --dir project/a")[0] == 0
    shutil.move("project", "moved")
    assert "Mean return 60.00" in command("eval moved/a")[1]
    assert command("resume moved/a --steps 128")[0] == 0
    assert covey.status("moved/a")["exact"]
    assert {score for _, score in series("moved/a", "eval/episodic_return")} == {60}
    assert command("verify moved/a")[0] == 0
    assert "mean return of 60.00" in command("record moved/a a.parquet --episodes 4")[1]
    assert command("fit ppo a.parquet --clone-epochs 1 --epochs 1 --dir fitted")[0] == 0
    assert command("export moved/a a.safetensors")[0] == 0
    assert command(f"train ppo --init-from a.safetensors {FLAGS} --dir warm")[0] == 0
    for policy in ("fitted", "a.safetensors", "warm"):
        assert covey.evaluate(policy, episodes=1).mean_return == 60
    assert "Mean return 3.00" in command("eval moved/a --wrapper 'FrameStackObservation(4)'")[1]
    status, said = command("eval moved/a --no-wrappers")
    assert status == 2 and "wrappers that it was trained with" in said


def test_a_config_finds_a_wrapper_beside_it_and_a_job_takes_it_along(tmp_path, monkeypatch):
    (tmp_path / "pays.py").write_text(PAYS)
    (tmp_path / "c.toml").write_text("wrappers = [\"pays.py:Pays(times=2, note='x/y')\"]")
    result = covey.train("ppo", Counter, config=tmp_path / "c.toml", dir=tmp_path / "a", inline=True, **SMALL)
    assert result.summary["charts/episodic_return"].last.value == 6

    monkeypatch.chdir(tmp_path)
    for words in (["--config", "c.toml"], ["--wrapper", f"{tmp_path}/pays.py:Pays(note='x/y')"]):
        line = ["train", "ppo", "CartPole-v1", *words]
        sent, files = submitting._localized(line, submitting._checked(line), tmp_path)
        assert tmp_path / "pays.py" in files
    assert sent[-1] == "pays.py:Pays(note='x/y')"


def test_an_edited_or_other_wrapper_makes_a_resume_inexact(fresh, tmp_path):
    file = tmp_path / "pays.py"
    file.write_text(PAYS)
    settings = {"algorithm": "ppo", "env": Counter, "wrappers": [f"{file}:Pays(2)"], **SMALL}
    first, second = (stopped_at(32, **fresh(**settings)).dir for _ in range(2))
    assert not covey.resume(first, wrappers=[f"{file}:Pays(3)"]).exact
    file.write_text(PAYS.replace("+ self.plus", "- self.plus"))
    assert not covey.resume(second).exact


def test_a_wrapper_without_a_reference_is_asked_for_again(fresh):
    wrappers = [lambda env: gym.wrappers.TransformReward(env, lambda reward: -reward)]
    folder = stopped_at(32, **fresh(algorithm="ppo", env=Counter, wrappers=wrappers, **SMALL)).dir
    with pytest.raises(covey.ConfigError, match="wrappers="):
        covey.resume(folder)
    assert covey.resume(folder, wrappers=wrappers).exact
    assert covey.evaluate(folder, wrappers=wrappers).mean_return == -3


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("TimeLimit(open('made', 'w'))", "must be literals"),
        ("TimeLimit(2)(open('made', 'w'))", "must be literals"),
        ("TimeLimit(2); open('made', 'w')", "must be literals"),
        ("TimeLimit(**{'max_episode_steps': 2})", "must be literals"),
        ("TimeLimit(2", "must be literals"),
        ("TimeLimt(2)", "Did you mean 'TimeLimit'"),
        ("minigrid.wrappers.ImgObsWrapper", "Did you mean 'minigrid.wrappers:ImgObsWrapper'"),
        ("FrameStackObservation", "FrameStackObservation cannot be applied.*stack_size"),
        ("FrameStackObservation(size=2)", "cannot be applied.*'size'"),
        ("DictInfoToList", "takes a vector env"),
        ("builtins:id", "gave a int, not an env"),
        ("vector", "is not a wrapper"),
        ("", "no wrapper ''"),
        (3, "wrappers = 3 will not do"),
    ],
)
def test_a_bad_wrapper_is_refused_and_nothing_in_it_is_run(train, tmp_path, monkeypatch, wrapper, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(covey.ConfigError, match=message):
        train("ppo", "CartPole-v1", wrappers=[wrapper])
    assert not list(tmp_path.iterdir())


_LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(_LITERALS, _LITERALS, st.sampled_from(["TimeLimit", "gymnasium.wrappers:TimeLimit"]))
def test_any_literal_arguments_survive_being_stored(first, second, name):
    stored = NamedWrapper.find(f"{name}({first!r}, key={second!r})").reference
    again = NamedWrapper.find(stored)
    assert (again.single, again.args, again.keywords) == (gym.wrappers.TimeLimit, (first,), {"key": second})


def test_wrappers_reach_a_vector_env_or_are_refused_by_name(train):
    def returned(env, wrapper):
        return train("ppo", env, wrappers=[wrapper], **SMALL).summary["charts/episodic_return"].last.value

    def vector():
        return SyncVectorEnv([Counter] * 2)

    assert returned(vector, "TimeLimit(2)") == 2
    assert returned(lambda: VectorWrapper(vector()), "ClipReward(max_reward=0.5)") == 1.5
    assert returned("CartPole-v1", "TimeLimit(2)") == 2  # Its native vector form gives way.
    with pytest.raises(covey.ConfigError, match=r"TimeLimit\(2\) takes one env"):
        returned(lambda: VectorWrapper(vector()), "TimeLimit(2)")


class Listens(Counter):
    """Holds a port of its own while it lives, as a simulator would."""

    def __init__(self, host, env_index, evaluation, most):
        super().__init__(rewards=[10.0 if evaluation else 1.0] * 3)
        assert env_index < most
        self.port = socket.create_server((host, 23_000 + env_index))

    def close(self):
        self.port.close()


def listening(most):
    return {"env_args": {"host": f"127.7.{os.getpid() % 250}.9", "most": most}, "eval_every": 64, **SMALL}


def test_copies_that_bind_a_port_train_and_are_evaluated_one_at_a_time(fresh):
    with covey.start("ppo", Listens, **fresh(actors=2, eval_envs=1, **listening(6))) as run:
        for _ in run:
            assert covey.evaluate(run.policy, episodes=3).mean_return == 30
    assert run.result.env_errors == 0
    assert run.result.summary["charts/episodic_return"].last.value == 3
    assert run.result.summary["eval/episodic_return"].last.value == 30


@pytest.mark.slow
def test_so_they_do_on_ray(shared_ray, train):
    result = train("ppo", Listens, actors=2, eval_envs=1, inline=False, **listening(5))
    assert (result.env_errors, result.summary["eval/episodic_return"].last.value) == (0, 30)


def test_a_factory_gets_seeds_that_differ_and_repeat(train):
    def seeds_of(seed):
        seeds = []

        def make(*, seed):
            seeds.append(seed)
            return Counter()

        train("ppo", make, seed=seed, actors=2, eval_every=1_000, eval_episodes=3, **SMALL)
        assert seeds[0] == seeds[1]  # The copy that shows the spaces is made as the first env is.
        assert seeds.count(0) == 1  # Another shows whether making it changes `seeds`.
        return [seed for seed in seeds if seed]

    first, second = seeds_of(1), seeds_of(2)
    assert len({*first, *second}) == 2 * (4 + 3 + 3)  # The best policy's score takes fresh episodes.
    assert seeds_of(1) == first


def test_a_parameter_with_a_default_or_a_given_value_is_left_alone():
    given = []

    def make(seed, env_index=-1, evaluation="own"):
        given.append((seed, env_index, evaluation))
        return Counter()

    gym.register("AsksForSeed-v0", make, kwargs={"seed": 8})
    gym.register("AsksForSeed-v1", make)
    for env, args in ((make, {"seed": 7}), ("AsksForSeed-v0", {}), ("AsksForSeed-v1", {})):
        EnvSource.find(env, args).make(seed=9, env_index=3)
        gym.registry.pop(env, None)
    assert given == [(seed, -1, "own") for seed in (7, 8, 9)]


class Strict(Counter):
    """Raises at an illegal action. Its mask is in the observation, and behind sb3-contrib's method."""

    def __init__(self, key="action_mask"):
        super().__init__(length=4, terminates=False)
        self.key, self.action_space = key, spaces.Discrete(5)
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(5)})

    def observe(self):
        self.legal = np.arange(5) == self.np_random.integers(5)
        return {self.key: self.legal.astype(np.int8)}

    def action_masks(self):
        return list(self.legal)

    def step(self, action):
        assert self.legal[action]
        return super().step(action)


class StrictBits(Counter):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiBinary(3)

    def action_masks(self):
        return [True, False, False, True, True, True]

    def step(self, action):
        assert list(action[:2]) == [0, 1]
        return super().step(action)


def vector_of(mode, kind=SyncVectorEnv):
    return lambda: VectorWrapper(kind([Strict] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    ("env", "origin"),
    [
        (Strict, "observation"),
        (Strict, "method"),
        (StrictBits, "method"),
        (lambda: Strict("allowed"), "observation.allowed"),
        (lambda: SyncVectorEnv([Strict] * 2), "method"),
        *((vector_of(mode), "observation") for mode in AutoresetMode),
        (vector_of(AutoresetMode.NEXT_STEP), "method"),
        pytest.param(vector_of(AutoresetMode.NEXT_STEP, AsyncVectorEnv), "method", marks=pytest.mark.slow),
    ],
)
def test_a_mask_is_applied_from_where_it_is(fresh, env, origin):
    settings = {"algorithm": "ppo", "env": env, "action_mask_from": origin, **SMALL}
    result = covey.train(**fresh(**settings))
    assert result.env_errors == 0
    assert covey.evaluate(result.dir, env, episodes=4).mean_return >= 3


def test_the_check_says_where_the_mask_is_and_it_reaches_act(command):
    assert "yes, from observation.action_mask" in command(f"check {HERE}:Strict")[1]
    assert "yes, from action_masks()" in command(f"check {HERE}:StrictBits")[1]
    status, said = command(f"check {HERE}:Strict --action-mask-from method")
    assert status == 0 and "yes, from action_masks()" in said and "No faults" in said
    for origin, message in (("observation.legal", "has: observation.action_mask"), ("obs", "must be info")):
        assert message in command(f"check {HERE}:Strict --action-mask-from {origin}")[1]
    assert "has no action_masks()" in command("check CartPole-v1 --action-mask-from method")[1]

    flags = "--steps 64 --warmup-steps 32 --inline --no-tensorboard --dir a"
    assert command(f"train dqn {HERE}:Strict {flags}")[0] == 0
    policy, masks = covey.load_policy("a"), np.eye(5, dtype=np.int8)
    assert [policy.act({"action_mask": mask}) for mask in masks] == [0, 1, 2, 3, 4]
    assert list(policy.act_batch({"action_mask": masks})) == [0, 1, 2, 3, 4]


class Configured(Counter):
    def __init__(self, config=None):
        assert config in (None, {"a": False, "b": [None, 1.5]})
        super().__init__(length=1_000)


def test_an_argument_may_be_json_and_any_class_takes_a_time_limit(command):
    arguments = """--env-arg 'config={"a":false,"b":[null,1.5]}' --env-arg max_episode_steps=7"""
    assert command(f"train ppo {HERE}:Configured {arguments} {FLAGS} --dir a")[0] == 0
    assert "mean length 7.0" in command("eval a")[1]
    assert "neither JSON nor" in command(f"check {HERE}:Configured --env-arg config={{a:false}}")[1]
    own = EnvSource.find(lambda max_episode_steps: Counter(max_episode_steps), {"max_episode_steps": 0.5})
    assert own.make().length == 0.5


def test_a_time_limit_holds_if_keywords_swallow_it_and_is_not_doubled_if_they_pass_it_on():
    limit = {"max_episode_steps": 2}
    env = EnvSource.find(lambda **_: Counter(length=9), limit).make()
    env.reset()
    assert [env.step(0)[3] for _ in range(2)] == [False, True]
    env = EnvSource.find(lambda **keywords: gym.make("CartPole-v1", **keywords), limit).make()
    assert str(env).count("TimeLimit") == 1


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "tests.envs:Counter"])
def test_a_time_limit_that_is_no_count_is_named(command, env):
    Path("c.toml").write_text('[env_args]\nmax_episode_steps = "200"')
    for flags in (
        "--config c.toml",
        """--env-arg 'max_episode_steps="200"'""",
        "--eval-env-arg max_episode_steps=0",
    ):
        status, said = command(f"train ppo {env} {flags} {FLAGS} --dir a")
        assert status == 2 and "max_episode_steps is" in said and not Path("a").exists()
    for value in ("200", 2.5, True, float("nan"), float("inf")):
        with pytest.raises(covey.ConfigError, match="max_episode_steps is"):
            covey.train("ppo", env, env_args={"max_episode_steps": value})


def test_it_is_said_when_an_argument_or_a_wrapper_turns_the_preset_off(command):
    said = command(f"train ppo CartPole-v1 --env-arg max_episode_steps=50 {FLAGS} --dir a")[1]
    assert "The preset 'cartpole' is off, since the env has arguments (max_episode_steps)" in said
    assert tomllib.loads(Path("a/config.toml").read_text())["preset"] == "off"
    wrapped = {"algorithm": "ppo", "env": "CartPole-v1", "wrappers": ["TimeLimit(50)"]}
    assert "since the env has wrappers" in plan(wrapped).warnings[0]
    for preset in ("off", "cartpole"):
        experiment = plan(wrapped | {"preset": preset})
        assert (experiment.run.preset, experiment.warnings) == (preset, ())
