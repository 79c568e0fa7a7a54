"""`covey compare` pools only runs that trained alike. These are real runs, of a few rounds."""

import importlib.metadata
import json
import shutil

import pytest

import covey
from covey.cluster.checkpoints.history import HISTORY
from covey.cluster.rundir.manifest import committed
from covey.cluster.rundir.storage import open_storage
from covey.cluster.studies import comparison
from tests.helpers import QUIET, ROOT

SMALL = {"steps": 64, "envs_per_actor": 2, "rollout_steps": 8, "hidden": [4], "inline": True, **QUIET}
SMALL |= {"eval_every": 64, "eval_episodes": 1}
ENV = """
import gymnasium as gym

class Walk(gym.Env):
    observation_space, action_space, level = gym.spaces.Discrete(2), gym.spaces.Discrete(2), 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 1, 1.0, True, False, {}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "walk.py").write_text(ENV)


def edit_reward(folder, reward="5.0"):
    (folder / "walk.py").write_text(ENV.replace("1.0", reward))


def train(seed, steer=None, algorithm="ppo", env="walk.py:Walk", **settings):
    """`steer` gets the run and the number of each round. If it returns True, the run stops."""
    own = {"epochs": 1} if algorithm == "ppo" else {"warmup_steps": 16}
    with covey.start(algorithm, env, **{"dir": f"runs/{seed}", "seed": seed} | SMALL | own | settings) as run:
        for number, _ in enumerate(run, 1):
            if steer and steer(run, number) is True:
                break


def resumed(seed, *changes, after=1, **settings):
    train(seed, lambda run, number: number == after, **settings)
    for change in changes[:-1]:
        with covey.start(dir=f"runs/{seed}", resume=True, **change) as run:
            next(iter(run))
    covey.resume(f"runs/{seed}", **changes[-1])


def groups(folder="runs"):
    return {tuple(group.seeds): group.settings for group in covey.compare(folder).groups}


def forget_histories(folder):
    """Then the checkpoints are all there is to go by, as in a run of covey 0.2.0."""
    for file in folder.rglob(HISTORY):
        file.unlink()


def test_an_edit_of_the_reward_makes_another_group_and_a_comment_or_a_copy_does_not(tmp_path, command):
    train(1)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/walk.py").write_text(f"# A comment.\n{ENV}")
    train(2, env="copy/walk.py:Walk")
    edit_reward(tmp_path)
    train(3)
    after, before = covey.compare("runs").groups
    assert (after.seeds, after.score, after.interval) == ([3], 5, None)
    assert (before.seeds, before.score) == ([1, 2], 1)
    assert after.settings != before.settings and after.settings.keys() == {"env_code"}
    assert after.settings["env_code"].startswith("walk.py (")
    assert command("compare runs")[1].startswith("env_code ")
    forget_histories(tmp_path)
    assert groups() == {(3,): after.settings, (1, 2): before.settings}


def test_steered_runs_are_pooled_only_with_those_steered_the_same(tmp_path):
    def rate(value, when):
        return lambda run, number: number == when and run.change_settings(learning_rate=value)

    train(1)
    train(2, rate(0.01, when=4))  # After the last round, it changes nothing.
    for seed, steer in {3: rate(0.01, 1), 4: rate(0.01, 1), 5: rate(0.02, 1), 6: rate(0.01, 2)}.items():
        train(seed, steer)
    train(7, lambda run, number: run.set_env_attr("level", number))
    found = groups()
    assert found.keys() == {(1, 2), (3, 4), (5,), (6,), (7,)}
    assert found[1, 2] == {"steered": None} and len({own["steered"] for own in found.values()}) == 5
    assert found[3, 4]["steered"].startswith("learning_rate after round 1 ")
    assert found[7,]["steered"].startswith("level after round 1 ")
    for folder in tmp_path.glob("runs/*/checkpoints"):
        shutil.rmtree(folder)
    assert groups().keys() == found.keys()


def test_a_resume_with_another_rate_is_named_with_its_step(monkeypatch):
    train(1, learning_rate=0.01)
    resumed(2, {"checkpoint_every": 16, "log_every": 16, "keep_last": 3}, learning_rate=0.01)
    for seed, after in {3: 1, 4: 1, 5: 2}.items():
        resumed(seed, {"learning_rate": 0.01}, after=after, learning_rate=0.5)
    resumed(6, {"learning_rate": 0.5}, {}, {"learning_rate": 0.01}, learning_rate=0.01)
    down, up = "learning_rate was 0.5, and is now 0.01", "learning_rate was 0.01, and is now 0.5"
    assert groups() == {
        (1, 2): {"resumed": None},
        (3, 4): {"resumed": f"at step 16: {down}"},
        (5,): {"resumed": f"at step 32: {down}"},
        (6,): {"resumed": f"at step 16: {up}; at step 48: {down}"},
    }
    lines = []
    monkeypatch.setattr(comparison, "draw", lambda drawn, *_: lines.extend(drawn))
    covey.compare("runs").plot("a.svg")
    assert len({line.label for line in lines}) == 4


def test_without_a_history_the_checkpoints_tell_of_a_resume(tmp_path):
    train(1, learning_rate=0.01)
    resumed(2, {"learning_rate": 0.01}, learning_rate=0.5)
    train(3, lambda run, number: number == 1, learning_rate=0.5)
    with covey.start(dir="runs/3", resume=True, learning_rate=0.01) as run:
        next(iter(run))
    forget_histories(tmp_path)
    covey.resume("runs/3")
    assert groups() == {
        (1,): {"resumed": None},
        (2, 3): {"resumed": "learning_rate was 0.5, and is now 0.01"},
    }


def test_a_change_that_a_rewind_gives_up_no_longer_counts():
    train(1, keep_last=9)
    resumed(2, {"gamma": 0.5}, keep_last=9)
    covey.resume("runs/2", from_step=16, gamma=covey.PPO().gamma)
    assert groups() == {(1, 2): {}}


def test_an_edit_in_mid_run_and_a_lost_replay_are_named(tmp_path):
    train(1, lambda run, number: number == 1, algorithm="dqn")
    edit_reward(tmp_path)
    covey.resume("runs/1")
    train(2, algorithm="dqn", checkpoint_replay=False)
    resumed(3, {}, algorithm="dqn")
    resumed(4, {}, algorithm="dqn", checkpoint_replay=False)
    found = groups()
    assert found[1,]["resumed"].startswith("at step 16: the env code was ")
    assert (found[2, 3], found[4,]) == ({"resumed": None}, {"resumed": "at step 16: the replay was left out"})


def test_another_version_of_covey_makes_another_group(monkeypatch):
    train(1)
    train(2, lambda run, number: number == 1)
    version, now = importlib.metadata.version, importlib.metadata.version("covey")
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "9.0" if name == "covey" else version(name)
    )
    covey.resume("runs/2")
    train(3)
    assert groups() == {
        (1,): {"covey_version": now, "resumed": None},
        (2,): {"covey_version": "9.0", "resumed": f"at step 16: covey was '{now}', and is now '9.0'"},
        (3,): {"covey_version": "9.0", "resumed": None},
    }


def test_the_releases_runs_tell_their_version_and_their_steering():
    fixtures = ROOT / "tests/fixtures"
    compared = covey.compare(fixtures / "format-1/dqn", fixtures / "format-2/steered")
    found = {group.settings["covey_version"]: group.settings["steered"] for group in compared.groups}
    assert found.keys() == {"0.1.0", "0.2.0"} and found["0.1.0"] is None
    assert found["0.2.0"].startswith("entropy_weight, epochs, wind after round ")


def test_a_secret_counts_by_its_variable_and_is_not_shown(tmp_path, monkeypatch):
    (tmp_path / "walk.py").write_text(f"{ENV}\n    def __init__(self, api_key, size=1): pass")
    monkeypatch.setenv("LAB_KEY", "hunter3")
    train(1, env_args={"api_key": "hunter2"})
    monkeypatch.setenv("OTHER_KEY", "hunter4")
    train(2, env_args={"api_key": "hunter3"})
    for seed, variable in ((3, "LAB_KEY"), (4, "LAB_KEY"), (5, "OTHER_KEY")):
        train(seed, env_secrets={"api_key": variable})
    assert groups().keys() == {(1, 2), (3, 4), (5,)} and "hunter" not in str(groups())
    # As covey 0.2.0 noted it.
    reason = "env_args was {'api_key': 'hunter2'}, and is now {'api_key': 'hunter2', 'size': 2}"
    place = committed(storage := open_storage("runs/1"))[-1]
    manifest = place.manifest(storage).model_copy(update={"inexact": [reason]})
    storage.write(f"{place.folder}/manifest.json", manifest.to_bytes())
    forget_histories(tmp_path)
    assert groups()[1,]["resumed"] == reason.replace("hunter2", "<secret>")


def by_content(setting, make, use):
    """Seeds 1 and 2 get one content under two paths, and seed 3 another under the first path."""
    make("source", 1)
    shutil.copytree("source", "copy")
    use(1, "source")
    use(2, "copy")
    shutil.rmtree("source")
    make("source", 2)
    use(3, "source")
    found = groups()
    assert found.keys() == {(1, 2), (3,)}
    assert found[1, 2].keys() == {setting} and found[1, 2] != found[3,]


def test_init_from_counts_by_its_weights():
    by_content(
        "init_from", lambda path, seed: train(seed, dir=path), lambda seed, path: train(seed, init_from=path)
    )


def test_prefill_counts_by_its_rows(tmp_path):
    train(0, env="CartPole-v1", dir="player")
    by_content(
        "prefill",
        lambda path, seed: covey.record("player", f"{path}/a.parquet", episodes=1, seed=seed),
        lambda seed, path: train(seed, algorithm="dqn", env="CartPole-v1", prefill=path),
    )


def test_an_opponent_counts_by_its_weights():
    game = {"env": "classic/tictactoe-v3", "train_agents": ["player_1"]}
    by_content(
        "opponent",
        lambda path, seed: train(seed, dir=path, **game),
        lambda seed, path: train(seed, opponent=path, **game),
    )


def test_a_run_that_never_got_under_way_is_listed_with_its_group(tmp_path):
    train(1)
    (tmp_path / "runs/2").mkdir()
    config = (tmp_path / "runs/1/config.toml").read_text().replace("seed = 1", "seed = 2")
    (tmp_path / "runs/2/config.toml").write_text(config)
    (tmp_path / "runs/2/status.json").write_text(json.dumps({"state": "failed"}))
    (group,) = covey.compare("runs").groups
    assert (group.seeds, [*group.left_out.values()]) == ([1], ["failed"])


@pytest.mark.slow
def test_a_sweep_that_takes_more_seeds_after_an_edit_sums_them_up_apart(tmp_path):
    covey.sweep("ppo", "walk.py:Walk", seeds=[1], dir="study", **SMALL)
    edit_reward(tmp_path)
    result = covey.sweep(seeds=[1, 2], dir="study", resume=True, progress=False)
    assert [(group.seeds, group.score, [*group.settings]) for group in result.comparison.groups] == [
        ([2], 5, ["env_code"]),
        ([1], 1, ["env_code"]),
    ]
