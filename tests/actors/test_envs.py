import importlib.util
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import covey
from covey.actors.envs.backends.vector import VectorEnvs
from covey.actors.envs.source import EnvSource
from covey.common.seeding import Globals
from tests.envs import Counter, Faulty, GlobalDice, SameArray, SimulatorError, vector_of
from tests.helpers import WAREHOUSE, rollouts, started


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("CartPole-v1", "CartPoleEnv"),
        ("CartPole", "CartPoleEnv"),
        ("gymnasium:CartPole-v1", "CartPoleEnv"),
        ("tests.envs:Counter", "Counter"),
        (WAREHOUSE, "Warehouse"),
        (Counter, "Counter"),
    ],
)
def test_every_way_of_naming_an_env_leaves_a_reference(name, kind):
    reference = EnvSource.find(name).reference
    assert type(EnvSource.find(reference).make().unwrapped).__name__ == kind


@pytest.mark.parametrize(
    ("env", "args", "message"),
    [
        ("Cartpol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("CartPole-v7", {}, "Did you mean 'CartPole-v"),
        ("not an id", {}, "no environment"),
        ("nowhere:Env", {}, "no module 'nowhere'"),
        ("tests.envs:Countr", {}, "Did you mean 'Counter'"),
        (WAREHOUSE.replace("house.py", "hous.py"), {}, "Did you mean 'warehouse.py'"),
        (WAREHOUSE, {"sise": 3}, "no argument 'sise'. Did you mean 'size'"),
        ("CartPole-v1", {"size": 3}, "no argument 'size'"),
        (Faulty, {}, "--env-arg"),
        (Counter(), {}, "not an instance"),
        (dict, {}, "not a gymnasium.Env"),
        (7, {}, "not an env"),
    ],
)
def test_a_wrong_env_is_named(train, env, args, message):
    with pytest.raises(covey.ConfigError, match=message):
        train("ppo", env, env_args=args)


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("MinAtar/Breakout-v1", "minatar", "minatar"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, env, module, extra):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == module else find_spec(name))
    with pytest.raises(covey.ConfigError, match=f"'{extra}' extra"):
        EnvSource.find(env)


def test_the_native_vector_env_is_used_and_takes_the_arguments():
    envs = started("CartPole-v1", native=True, max_episode_steps=3)
    assert isinstance(envs._backend, VectorEnvs)
    assert [envs.step(np.array([0, 1])).truncated.all() for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("native", [False, True])
def test_eight_envs_have_eight_streams_and_the_same_ones_again(native):
    def first_observations():
        actors = [started("CartPole-v1", 4, 1, native, first_index) for first_index in (0, 4)]
        return [row.tobytes() for envs in actors for row in envs.inputs["observation"]]

    assert len(set(first_observations())) == 8
    assert first_observations() == first_observations()


def test_an_episodes_seed_depends_on_its_env_and_number_alone():
    def openings(count, first_index, action):
        envs, seen = started("CartPole-v1", count, 1, first_index=first_index), []
        while len(seen) < 5:
            if count - 1 in envs.step(np.full(count, action)).finals:
                seen.append(envs.inputs["observation"][-1].tobytes())
        return seen

    assert openings(3, 0, action=0) == openings(1, 2, action=1)
    assert len(set(openings(1, 2, action=1))) == 5


@pytest.mark.parametrize("way", [None, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan reward", "reward is NaN"),
        ("huge reward", "reward is NaN or infinite"),
        ("infinite observation", "observation is NaN or infinite"),
        ("empty mask", "action_mask has no legal action"),
        ("lost mask", "action_mask is missing"),
        ("late", "action_mask is in info, but the first reset gave none"),
    ],
)
def test_a_bad_value_names_the_env_the_actor_the_step_and_the_field(way, fault, message):
    def broken():
        return Faulty(fault)

    with pytest.raises(
        covey.EnvError, match=rf"env 0 of actor 0, at step 100 \(step 10 of its episode\): {message}"
    ):
        rollouts(vector_of(broken, way) if way else broken, [120])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong shape", r"observation has shape \(2,\)"),
        ("long mask", "has 3 entries"),
        ("vector reward", "reward"),
    ],
)
def test_a_wrong_shape_is_never_broadcast(fault, message):
    with pytest.raises(covey.EnvError, match=f"Faulty, env 0 of actor 0, at step 100 .*{message}"):
        rollouts(Faulty, [120], fault=fault)


def test_a_bad_last_observation_is_caught_too():
    with pytest.raises(covey.EnvError, match="at step 30"):
        rollouts(Faulty, [40], fault="infinite observation", at=30)


def test_an_env_that_raises_is_rebuilt_and_counted(train, capsys):
    settings = {"envs_per_actor": 2, "steps": 500, "warmup_steps": 400, "max_env_error_rate": 0.25}
    result = train("dqn", Faulty, env_args={"fault": "raise"}, **settings)
    assert (result.state, result.env_errors, result.exact) == ("finished", 4, False)
    assert result.summary["charts/episodic_length"].highest.value == 30
    warning = capsys.readouterr().err
    assert "env 0 of actor 0, at step 100" in warning
    assert "raise SimulatorError" in warning


@pytest.mark.parametrize("way", [None, AutoresetMode.NEXT_STEP])
def test_an_env_that_keeps_raising_ends_the_run_with_its_own_error(train, way):
    def broken():
        return Faulty("raise", at=3)

    with pytest.raises(SimulatorError, match="failed 5 times in a row"):
        train("ppo", vector_of(broken, way) if way else broken)


def test_a_vector_factory_of_fixed_size_sets_the_env_count(train):
    def three():
        return SyncVectorEnv([Counter] * 3)

    assert train("ppo", three, rollout_steps=6, steps=1).steps == 18
    with pytest.raises(covey.ConfigError, match="vector of 3 envs, but envs_per_actor is 4"):
        train("ppo", three, envs_per_actor=4)


def test_an_async_vector_env_works_unless_it_would_lose_last_observations():
    def in_processes(make):
        return lambda: AsyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)

    envs = started(in_processes(Counter))
    assert [envs.step(np.zeros(2, int)).finals for _ in range(3)][-1][1]["observation"].item() == 3
    envs.close()
    with pytest.raises(covey.ConfigError, match="same array"):
        started(in_processes(lambda: SameArray([])))


def test_inline_runs_leave_the_callers_generators_and_threads_alone(train):
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item(), torch.get_num_threads()

    with Globals(3, threads=2).active():
        expected = draws()
    with Globals(3, threads=2).active():
        first = train("ppo", GlobalDice, steps=100, actors=2)
        assert draws() == expected
    assert train("ppo", GlobalDice, steps=100, actors=2).weights_sha256 == first.weights_sha256


def test_atari_is_preprocessed_and_scored_as_the_game_scores_it(train):
    settings = {"envs_per_actor": 1, "rollout_steps": 128, "warmup_steps": 10_000, "replay_capacity": 1_000}
    result = train("dqn", "ALE/MsPacman-v5", preset="off", steps=900, log_every=1, **settings)
    assert result.policy.observation_space == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert result.policy._module.spaces.frame_stack == 4
    score = result.summary["charts/episodic_return"].last.value
    assert score >= 60
    assert score % 10 == 0


@pytest.mark.parametrize("kind", [list, iter])
def test_a_crashed_env_of_a_vector_is_rebuilt_as_itself(kind):
    makers = [lambda: Counter(offset=10), lambda: Faulty("raise", at=1)]
    envs = started(lambda: SyncVectorEnv(kind(makers)))
    assert envs.step(np.zeros(2, int)).inputs["observation"].tolist() == [[11], [0]]
    assert len(envs.crashes) == 1


def test_a_file_inside_a_package_can_import_its_neighbours(tmp_path):
    (tmp_path / "shop").mkdir()
    for name, text in {
        "__init__": "",
        "base": "from tests.envs import Counter",
        "env": "from .base import Counter",
    }.items():
        (tmp_path / f"shop/{name}.py").write_text(text)
    assert isinstance(EnvSource.find(f"{tmp_path}/shop/env.py:Counter").make(), Counter)
