"""Well-known env packages, as they are installed."""

import importlib.util
import re

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.actors.envs.registry import _PACKAGES
from covey.actors.envs.resumable import ResumableBatch
from covey.cluster.planning.training import plan
from covey.common.seeding import derive_seed
from tests.helpers import finish, launch, recipe_of, stopped_at

SMALL = {"steps": 64, "envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8]}
DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
IDS = {
    "minigrid": DOOR_KEY,
    "highway_env": "highway-fast-v0",
    "popgym": "popgym-RepeatPreviousEasy-v0",
    "gymnasium_robotics": "PointMaze_UMaze-v3",
}


def test_ids_are_found_without_a_prefix_in_a_process_that_has_imported_nothing():
    script = f"""
import sys
from covey.actors.envs.source import EnvSource
for package, name in {IDS}.items():
    assert package not in sys.modules
    print(EnvSource.find(name).factory)
"""
    said = finish(launch("-c", script))
    assert all(package in said for package in IDS) and "Traceback" not in said


@pytest.mark.parametrize("package", IDS)
def test_every_id_of_a_package_is_known_by_its_beginning(package):
    importlib.import_module(package)
    ids = [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith(package)]
    # Gymnasium-Robotics also keeps Gymnasium's retired MuJoCo envs, under Gymnasium's own names.
    own = [name for name in ids if "envs.mujoco." not in gym.spec(name).entry_point]
    assert own and [name for name in own if not re.match(_PACKAGES[package], name.lower())] == []


def test_a_package_that_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(covey.ConfigError, match="pip install highway-env"):
        plan({"algorithm": "ppo", "env": "highway-v77"})


def test_the_refusal_of_minigrids_mission_names_wrappers_that_work(command):
    status, said = command(f"check {DOOR_KEY}")
    assert status == 2
    wrappers = re.findall(r"minigrid\.wrappers:\w+", said)
    assert wrappers
    for wrapper in wrappers:
        assert plan({"algorithm": "ppo", "env": DOOR_KEY, "wrappers": [wrapper]})
    assert "Did you mean 'MiniGrid-DoorKey-5x5-v0'" in command("check MiniGrid-Doorkey-5x5-v0")[1]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (DOOR_KEY, {"wrappers": ["minigrid.wrappers:ImgObsWrapper", "FlattenObservation"]}),
        (IDS["popgym"], {"wrappers": ["popgym.wrappers:PreviousAction", "FrameStackObservation(4)"]}),
        pytest.param(
            IDS["highway_env"], {"env_args": {"config": {"vehicles_count": 2}}}, marks=pytest.mark.slow
        ),
        pytest.param(IDS["gymnasium_robotics"], {}, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_to_the_same_weights_and_is_evaluated(fresh, env, settings):
    settings = {"algorithm": "ppo", "env": env, **settings, **SMALL}
    whole, resumed = covey.train(**fresh(**settings)), covey.resume(stopped_at(32, **fresh(**settings)).dir)
    assert resumed.weights_sha256 == whole.weights_sha256
    # Covey cannot tell that the sets in highway-env's code leave this task alone.
    assert resumed.exact or env == IDS["highway_env"]
    assert covey.evaluate(resumed.dir, episodes=1, max_steps=5).episodes == 1


def pool(num_envs):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs)


def pool_with_seed(num_envs, seed):
    import envpool

    return gym.wrappers.vector.ClipReward(
        envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed), 0, 1
    )


@pytest.mark.filterwarnings("error:EnvPool seeds")
@pytest.mark.parametrize("env", [pool, pool_with_seed, "envpool:CartPole-v1"])
def test_envpool_gives_each_actor_seed_and_evaluation_other_episodes_and_repeats_them(env):
    def openings():
        found = []
        for seed in (1, 2):
            for own_seed, first in ((seed, 0), (seed, 2), (derive_seed(seed, "eval"), 0)):
                envs = ResumableBatch(recipe_of(env), 2, own_seed, "a test", first)
                envs.start()
                found += map(tuple, envs.inputs["observation"])
                envs.close()
        return found

    first = openings()
    assert len(set(first)) == 12 and openings() == first


def test_envpool_trains_and_is_evaluated(train):
    settings = {"actors": 2, "eval_every": 64, "info_metrics": ["elapsed_step"], **SMALL, "steps": 256}
    first, again, other = (train("ppo", "envpool:CartPole-v1", seed=seed, **settings) for seed in (1, 1, 2))
    assert first.weights_sha256 == again.weights_sha256 != other.weights_sha256
    played = covey.evaluate(first.dir, episodes=8)
    assert played.metrics["eval/elapsed_step"] >= 8 and np.ptp(played.returns) > 0
    with pytest.raises(covey.ConfigError, match="Leave out batch_size"):
        train("ppo", "envpool:CartPole-v1", env_args={"batch_size": 1}, **SMALL)
    with pytest.raises(covey.ConfigError, match="Did you mean 'CartPole-v1'"):
        train("ppo", "envpool:Cartpole-v1")
