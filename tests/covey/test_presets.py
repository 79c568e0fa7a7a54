import os
import runpy
import tomllib

import gymnasium as gym
import pytest

import covey
from covey.cli import main
from covey.cluster.planning import training
from covey.cluster.planning.presets import Preset, presets_of
from covey.cluster.planning.training import plan
from tests.envs import tiny_network
from tests.helpers import ROOT, finish, launch, stopped_at

SHIPPED = [
    pytest.param(algorithm, preset, id=f"{algorithm} {name}")
    for algorithm in ("dqn", "ppo")
    for name, preset in presets_of(algorithm).items()
]
CARTPOLE = {"algorithm": "ppo", "env": "CartPole-v1"}


def envs_of(preset):
    ids = ["ALE/Pong-v5" if env == "Atari" else env for env in preset.envs]
    # Gymnasium has one Taxi or the other.
    return [env for env in ids if not env.startswith("Taxi") or env in gym.registry]


@pytest.mark.parametrize(("algorithm", "preset"), SHIPPED)
def test_a_preset_is_picked_whole_and_is_the_same_on_any_number_of_cores(algorithm, preset, monkeypatch):
    assert envs_of(preset)
    for env in envs_of(preset):
        plans = []
        for cores in (1, 64):
            monkeypatch.setattr(os, "sched_getaffinity", lambda pid, cores=cores: range(cores))
            plans.append(plan({"algorithm": algorithm, "env": env, "wrappers": preset.env_wrappers}).stored())
        assert plans[0] == plans[1]
        for own in plans[0].get("policy", {"": {}}).values():  # With several policies, each gets it.
            assert (plans[0] | own).items() >= (preset.settings | {"preset": preset.name}).items()


def test_every_measured_task_has_a_preset_within_its_budget():
    for task in runpy.run_path(ROOT / "benchmarks/results.py")["TASKS"]:
        run = plan({"algorithm": task.algorithm, "env": task.env}).run
        assert run.preset != "off" and run.steps <= task.budget, task


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("dqn", "MinAtar/Breakout-v1"), ("dqn", "Acrobot-v1")]
    + [("ppo", env) for env in ("Hopper-v5", "Pendulum-v1", "HalfCheetah-v5", "LunarLander-v3")],
)
def test_a_preset_whose_values_lost_to_the_defaults_trains_as_they_do(algorithm, env):
    tuned = plan({"algorithm": algorithm, "env": env}).stored()
    plain = plan({"algorithm": algorithm, "env": env, "preset": "off", "steps": tuned["steps"]}).stored()
    assert tuned["preset"] != "off" and tuned | {"preset": "off"} == plain


def test_flags_win_over_the_file_that_over_the_preset_and_that_over_the_defaults(tmp_path, capsys):
    preset = presets_of("ppo")["spread"].settings
    assert all(preset[name] != getattr(covey.PPO(), name) for name in ("gamma", "gae_lambda"))
    (tmp_path / "c.toml").write_text("steps = 5_000\ngae_lambda = 0.5")

    def trained(name, *flags):
        words = ["train", "ppo", "CartPole-v1", "--config", tmp_path / "c.toml", "--dir", tmp_path / name]
        assert main([*map(str, words), "--steps", "100", "--inline", "--eval-every", "0", *flags]) == 0
        config = tomllib.loads((tmp_path / name / "config.toml").read_text())
        return [config[key] for key in ("preset", "steps", "gae_lambda", "gamma")], capsys.readouterr().out

    values, said = trained("on", "--preset", "spread")
    assert values == ["spread", 100, 0.5, preset["gamma"]]
    assert "the preset 'spread'" in said
    values, said = trained("off", "--no-preset")
    assert values == ["off", 100, 0.5, covey.PPO().gamma]
    assert "preset '" not in said


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"env": "CartPole"}, "cartpole"),
        ({"env_args": {"render_mode": "rgb_array"}}, "cartpole"),
        ({"env_args": {"sutton_barto_reward": True}}, "off"),
        ({"env": "ALE/Pong-v5", "env_args": {"obs_type": "ram"}}, "off"),
        ({"env": "BreakoutNoFrameskip-v4"}, "atari"),
        ({"env": "FrozenLake-v1"}, "off"),
        ({"env": "FrozenLake-v1", "preset": " Taxi"}, "taxi"),
        ({"env": lambda: gym.make("CartPole-v1")}, "off"),
        ({"algorithm": f"{ROOT}/examples/reinforce.py:Reinforce"}, "off"),
        ({"preset": False}, "off"),
        ({"preset": True}, "cartpole"),
    ],
)
def test_which_preset_is_picked(given, name):
    assert plan(CARTPOLE | given).run.preset == name


def test_an_unknown_preset_is_refused_with_the_nearest():
    with pytest.raises(covey.ConfigError, match=r"ppo has no preset 'hoper'\. Did you mean 'hopper'"):
        plan(CARTPOLE | {"preset": "hoper"})


def test_what_the_users_settings_make_moot_is_dropped_from_a_preset():
    stored = plan({"algorithm": "dqn", "env": "ALE/Pong-v5", "prioritized": False}).stored()
    assert "importance_exponent_end" not in stored
    assert "hidden" not in plan(CARTPOLE | {"preset": "minatar", "network": tiny_network}).stored()


def test_a_resume_keeps_its_values_whatever_became_of_the_preset(fresh, monkeypatch):
    settings = {**CARTPOLE, "preset": "auto", "steps": 2_000}
    whole, stopped = covey.train(**fresh(**settings)), stopped_at(500, **fresh(**settings))
    with pytest.raises(covey.ConfigError, match="preset was 'cartpole', and is now 'off'"):
        covey.resume(stopped.dir, preset="off")
    monkeypatch.setattr(training, "find_preset", lambda *args: Preset("other", (), {"gamma": 0.1}))
    resumed = covey.train(**fresh(**settings, dir=stopped.dir, resume=True))
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, True), ({"env": "FrozenLake-v1"}, False), ({"network": tiny_network}, False)],
)
def test_observations_are_normalized_by_default_where_that_is_safe(given, expected):
    assert plan(CARTPOLE | given).algorithm.normalize_observations is expected


@pytest.mark.slow
def test_the_results_command_meets_a_target_and_does_no_work_twice(tmp_path):
    pytest.importorskip("matplotlib")
    command = (ROOT / "benchmarks/results.py", "ppo", "cartpole", "--seeds", 1, "--inline", "--dir", tmp_path)
    first, second = (finish(launch(*command)) for _ in range(2))
    assert "| 500.0 | 500 in 100k | yes |" in first
    assert first.endswith(second) and first != second
    assert (tmp_path / "presets/curves.png").read_bytes().startswith(b"\x89PNG")
