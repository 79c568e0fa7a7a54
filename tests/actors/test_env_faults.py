"""Envs that would train to a wrong result if they were taken as they come."""

import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import covey
from covey.actors.envs.backends.step import Crash
from covey.actors.envs.calls import EnvCall, repeat
from covey.cluster.planning.training import plan
from covey.cluster.schedules.counters import EnvErrors
from tests.actors.test_adapters import FLAGS, SMALL, Strict, StrictBits, vector_of
from tests.actors.test_autoreset import Undeclared
from tests.envs import Counter, Faulty
from tests.helpers import log_of

HERE = "tests.actors.test_env_faults"


def planned(env, **settings):
    return plan({"algorithm": "ppo", "env": env, **settings})


class InObservation(Strict):
    action_masks = None


class ByMethod(Strict):
    def __init__(self):
        super().__init__("hint")


class ByProperty(ByMethod):
    action_masks = property(ByMethod.action_masks)


class InInfo(Counter):
    def __init__(self):
        super().__init__(length=4)
        self.action_space = spaces.Discrete(5)

    def observe(self):
        self.legal = np.arange(5) == self.np_random.integers(5)
        return super().observe()

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_masks": self.legal}

    def step(self, action):
        assert self.legal[action]
        return *super().step(action)[:4], {"action_masks": self.legal}


@pytest.mark.parametrize(
    ("env", "origin"),
    [
        (InObservation, "observation"),
        (ByProperty, "method"),
        (InInfo, "info.action_masks"),
        (
            lambda: gym.vector.VectorWrapper(SyncVectorEnv([InInfo] * 2, autoreset_mode="SameStep")),
            "info.action_masks",
        ),
        (ByMethod, "method"),
        (StrictBits, "method"),
        (lambda: InObservation("legal_moves"), "observation.legal_moves"),
        (lambda: wrappers.FrameStackObservation(Strict(), 2), "method"),
        (lambda: SyncVectorEnv([ByMethod] * 2), "method"),
        (vector_of(AutoresetMode.SAME_STEP), "observation"),
        (
            lambda: gym.vector.VectorWrapper(SyncVectorEnv([ByMethod] * 2, autoreset_mode="SameStep")),
            "method",
        ),
        (lambda num_envs: Undeclared(InObservation, num_envs), "observation"),
    ],
)
def test_a_mask_is_applied_unasked_and_the_run_says_so(train, env, origin):
    result = train("ppo", env, **SMALL)
    assert result.env_errors == 0 and "The env's action mask is applied, from" in log_of(result)
    assert tomllib.loads(Path(result.dir, "config.toml").read_text())["action_mask_from"] == origin
    assert result.policy._file.description.action_mask_from == origin
    assert covey.evaluate(result.policy_path, env, episodes=4).mean_return >= 3


def test_a_fit_finds_the_mask_too(train, tmp_path):
    covey.record(train("dqn", InObservation, steps=1).dir, tmp_path / "a.parquet", episodes=5)
    seen = {"action_mask": [1, 0, 0, 0, 0]}
    rows = [{"obs": seen, "new_obs": seen, "actions": 0, "rewards": 1, "terminateds": True}]
    for name, data in (("masked", tmp_path / "a.parquet"), ("bare", [rows])):
        fitted = covey.fit("ppo", data, InObservation, epochs=1, dir=tmp_path / name, progress=False)
        assert covey.evaluate(fitted.dir, episodes=5).mean_return == 4


def test_a_list_of_moves_is_no_mask_and_a_stored_run_stays_unmasked():
    def listed():
        env = InObservation("legal_moves")
        env.observation_space = spaces.Dict(legal_moves=spaces.Box(0, 4, (5,), np.int8))
        return env

    assert not planned(listed).spaces.masked
    assert not planned(Strict, action_mask=False).spaces.masked
    stored = planned(Strict).stored() | {"action_mask_from": "info"}
    assert not plan({"env": Strict}, stored).spaces.masked


@pytest.mark.parametrize(
    "settings", [{}, {"action_mask_from": "observation"}, {"env_args": {"key": "legal_actions"}}]
)
@pytest.mark.parametrize("wrapper", ["FrameStackObservation(4)", "FlattenObservation"])
def test_a_wrapper_that_spoils_the_mask_is_named(wrapper, settings):
    with pytest.raises(covey.ConfigError, match=f"but the wrapper {wrapper.removesuffix('(4)')} "):
        planned(InObservation, wrappers=[wrapper, "TimeLimit(9)"], **settings)


def test_a_mask_of_another_size_is_refused_with_the_way_out():
    def wider():
        env = InObservation()
        env.action_space = spaces.Discrete(6)
        return env

    with pytest.raises(covey.ConfigError, match=r"not a mask of 6 entries.*--no-action-mask"):
        planned(wider)


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(Counter()), 10)


@pytest.mark.parametrize(
    ("env", "switch"),
    [
        (normalized, "observations"),
        (lambda: wrappers.NormalizeReward(Counter()), "rewards"),
        (lambda: SyncVectorEnv([normalized] * 2), "observations"),
        (lambda: AsyncVectorEnv([normalized] * 2), "observations"),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter] * 2)), "observations"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Counter] * 2)), "rewards"),
        (lambda evaluation: normalized() if evaluation else Counter(), "observations"),
    ],
)
def test_running_statistics_in_the_env_are_refused(env, switch):
    with pytest.raises(covey.ConfigError, match=f"Remove it: covey's own --normalize-{switch}"):
        planned(env)


def test_frozen_statistics_are_fine_and_a_run_that_has_running_ones_goes_on(command):
    code = "import gymnasium as gym\ndef make():\n"
    code += "    env = gym.wrappers.NormalizeObservation(gym.make('CartPole-v1'))"
    Path("scaled.py").write_text(f"{code}\n    env.update_running_mean = False\n    return env")
    assert command(f"train ppo scaled.py:make {FLAGS} --dir a")[0] == 0
    Path("running.py").write_text(f"{code}\n    return env")
    status, said = command("resume a --steps 128 --env running.py:make")
    assert status == 0 and "NormalizeObservation scales" in said
    with pytest.warns(UserWarning, match="NormalizeObservation scales"):
        assert covey.evaluate("a", episodes=1).episodes == 1
    status, said = command("check running.py:make")
    assert status == 1 and "Error: NormalizeObservation scales" in said
    assert command("resume a --steps 192 --wrapper NormalizeReward")[0] == 2


class Buggy(gym.Env):
    """The better action raises, with a chance."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, chance=1.0):
        self.chance = chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if action and self.np_random.random() < self.chance:
            raise KeyError(f"no shelf {self.np_random.integers(99)}")
        return 0, 1.0 + action, True, False, {}


@pytest.mark.parametrize("flags", ["--steps 64", "--steps 100k", "--steps 100k --actors 2"])
def test_an_error_that_recurs_fails_the_run_with_the_envs_error(command, flags):
    line = f"train ppo {HERE}:Buggy --env-arg chance=0.1 --rollout-steps 16 --inline --no-tensorboard --dir a"
    status, said = command(f"{line} {flags}")
    error = said[said.index("Error: The env raised the same error in") :]
    assert status == 1 and "KeyError: 'no shelf" in error and "max_env_error_rate" in error
    assert covey.status("a")["state"] == "failed" and covey.status("a")["steps"] < 2_000


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"schedule": "async", "actors": 2}, {"processes": 2}])
def test_so_it_does_on_ray(shared_ray, train, settings):
    with pytest.raises(covey.EnvError, match="KeyError: 'no shelf"):
        train("ppo", Buggy, env_args={"chance": 0.1}, rollout_steps=16, inline=False, **settings)


def test_the_setting_allows_more_and_the_count_outlasts_a_resume(train):
    settings = {"env_args": {"chance": 0.1}, "rollout_steps": 16, "envs_per_actor": 8, "epochs": 1}
    result = train("ppo", Buggy, steps=1_000, max_env_error_rate=0.2, **settings)
    assert result.state == "finished" and result.env_errors > 20
    with pytest.raises(covey.EnvError, match="the same error") as failure:
        covey.resume(result.dir, steps=result.steps + 1, max_env_error_rate=0.01)
    assert int(str(failure.value).split(" in ")[1].split()[0]) > result.env_errors
    assert covey.resume(result.dir, steps=result.steps + 1, env_args={"chance": 0}).state == "finished"


def test_a_single_early_error_is_let_go(train):
    result = train(
        "ppo", Faulty, env_args={"fault": "raise", "at": 40}, envs_per_actor=1, rollout_steps=32, steps=60
    )
    assert (result.state, result.env_errors) == ("finished", 1)


def test_neither_an_outage_nor_rare_errors_of_many_kinds_fail_a_run():
    errors = EnvErrors()
    errors.add([Crash("outage", "", "")] * 64, 0)
    errors.require_rare(64, 0.01, is_final=False)
    for round_ in range(1, 100):
        errors.add([Crash(kind, "", "") for kind in "abc"], round_)
        errors.require_rare(round_ * 110, 0.01, is_final=False)
    errors.require_rare(9_900, 0.01, is_final=True)
    with pytest.raises(covey.EnvError, match="in 99 of 9,800 episodes"):
        errors.require_rare(9_800, 0.01, is_final=True)


def test_a_call_that_fails_on_a_new_env_does_not_cost_the_later_ones():
    env = Counter()
    repeat([EnvCall.of("observe", [], {}), EnvCall.of("length", [9], {}, assigns=True)], env)
    assert env.length == 9


def like(module, name, base=object):
    """A class under a library's name, for where the library is not installed."""
    return type(name, (base,), {"__module__": module, "num_envs": 2})


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (like("stable_baselines3.common.vec_env.dummy_vec_env", "DummyVecEnv"), "makes one env"),
        (like("supersuit.vector.concat_vec_env", "ConcatVecEnv", VectorEnv), "the PettingZoo env itself"),
    ],
)
def test_another_librarys_vector_env_is_named(kind, advice):
    for env, settings in ((lambda: kind(), {}), (kind(), {}), (Counter, {"wrappers": [lambda env: kind()]})):
        with pytest.raises(covey.ConfigError, match=f"a {kind.__name__}. That is .*{advice}"):
            planned(env, **settings)


def test_so_are_the_real_ones():
    supersuit = pytest.importorskip("supersuit")
    make_vec_env = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env
    from mpe2 import simple_spread_v4

    with pytest.raises(covey.ConfigError, match="a VecEnv of Stable-Baselines3"):
        planned(lambda: make_vec_env("CartPole-v1", 2))
    agents = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    for base in ("gymnasium", "stable_baselines3"):
        with pytest.raises(covey.ConfigError, match="the PettingZoo env itself"):
            planned(lambda base=base: supersuit.concat_vec_envs_v1(agents, 2, base_class=base))


def test_an_env_with_an_entry_for_each_agent_is_sent_to_pettingzoo(train):
    with pytest.raises(covey.EnvError, match=r"reward has several entries, \[1, 2\].*PettingZoo"):
        train("ppo", lambda: Counter(rewards=[[1, 2]] * 3))

    def listed():
        env = Counter()
        env.action_space = [spaces.Discrete(2)] * 2
        return env

    with pytest.raises(covey.ConfigError, match=r"is a list of spaces.*PettingZoo"):
        planned(listed)


def test_a_policy_of_another_algorithm_is_named(train):
    with pytest.raises(covey.ConfigError, match="init_from is a policy of PPO, whose network DQN cannot use"):
        train("dqn", init_from=train("ppo", "CartPole-v1", steps=1).dir)


@pytest.mark.parametrize(
    ("wrapper", "package"),
    [("JaxToNumpy", "jax"), ("ResizeObservation((8,8))", "opencv"), ("own.py:Wrap", "not_installed")],
)
def test_a_wrappers_missing_package_is_named(command, monkeypatch, wrapper, package):
    for module in ("jax", "cv2"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "gymnasium.wrappers.jax_to_numpy", raising=False)
    Path("own.py").write_text("import not_installed")
    status, said = command(f"check tests.envs:Pixels --wrapper '{wrapper}'")
    assert status == 2 and "needs a package that is missing" in said and package in said.lower()
    assert "Traceback" not in said
