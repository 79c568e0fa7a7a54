"""Settings on their way from a keyword, a flag or a file to the run, and back from its config."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import Field

import covey
from covey.cli import main
from covey.cluster.planning import merging
from covey.cluster.planning.run_config import IMMATERIAL, KEEPS_WEIGHTS, ON_RAY, RunConfig
from covey.cluster.planning.training import plan
from covey.common.locations import without_password
from covey.common.settings import having
from tests.envs import Counter
from tests.helpers import QUIET, stopped_at

SMALL = {"env": Counter, "envs_per_actor": 2, "rollout_steps": 8, "hidden": [4], "epochs": 1, "steps": 64}


class Limited(covey.PPO):
    limit: float | None = 0.2
    data: str = "mine"
    width: int | None = None

    def fit(self, spaces, anneal_steps):
        return super().fit(spaces, anneal_steps).replace(width=self.width or 3)


class Filling(covey.PPO):
    width: int | None = None

    def fit(self, spaces, anneal_steps):
        return self.replace(width=self.width or anneal_steps)


class Clashing(covey.PPO):
    log_every: str = "mine"


def config_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def planned(algorithm, env, **settings):
    return plan(merging.given_settings(algorithm, env, **settings))


def test_replace_leaves_the_preset_its_say():
    replaced = planned(covey.PPO().replace(clip=0.1), "Pendulum-v1", preset="spread").stored()
    assert replaced == planned(covey.PPO(clip=0.1), "Pendulum-v1", preset="spread").stored()
    assert replaced["gamma"] != covey.PPO().gamma


def test_none_is_a_value_where_the_setting_allows_it_also_after_a_resume(fresh):
    folder = stopped_at(1, **fresh(algorithm=Limited(limit=None), **SMALL)).dir
    seen = []

    class Reader(covey.extend.Observer):
        def on_start(self, run):
            seen.append(run.config["limit"])

    assert covey.resume(folder, algorithm=Limited, observers=[Reader()]).exact
    assert seen == [None]
    assert covey.load_policy(folder, algorithm=Limited)._file.description.settings["limit"] is None


def test_a_trait_covers_those_that_it_implies_and_outlasts_a_new_declaration():
    class Own(RunConfig):
        address: str | None = Field("head:6379", min_length=1)

    assert "address" in having(Own, ON_RAY) & having(Own, IMMATERIAL) & having(Own, KEEPS_WEIGHTS)
    assert "steps" in having(Own, KEEPS_WEIGHTS) - having(Own, IMMATERIAL)
    assert "actors" not in having(Own, KEEPS_WEIGHTS)


def test_a_command_reads_its_config_once(command, monkeypatch):
    read, paths = merging.read_config, []
    monkeypatch.setattr(merging, "read_config", lambda path: paths.append(path) or read(path))
    Path("a.toml").write_text('algorithm = "ppo"\nenv = "CartPole-v1"\ngamma = 2')
    assert "gamma = 2 will not do" in command("train --config a.toml")[1]
    assert paths == [Path("a.toml")]


def test_none_stands_for_the_default_elsewhere():
    assert planned(Limited, Counter, gamma=None, seed=None).stored() == planned(Limited, Counter).stored()


def test_an_algorithm_with_a_setting_named_data_resumes(fresh):
    whole = covey.train(**fresh(algorithm=Limited, **SMALL))
    folder = stopped_at(1, **fresh(algorithm=Limited, **SMALL)).dir
    assert covey.resume(folder, algorithm=Limited).weights_sha256 == whole.weights_sha256


def test_an_algorithm_keeps_a_name_that_a_newer_run_setting_takes(fresh, monkeypatch):
    with pytest.raises(covey.ConfigError, match="declares log_every, which runs have too"):
        planned(Clashing, Counter)
    monkeypatch.setattr(merging, "RESERVED_NAMES", merging.RESERVED_NAMES - {"log_every"})
    experiment = planned(Clashing, Counter, log_every="yours")
    assert (experiment.algorithm.log_every, experiment.run.log_every) == ("yours", 1_000)
    folder = stopped_at(1, **fresh(algorithm=Clashing, **SMALL)).dir
    assert config_of(folder)["log_every"] == "mine"
    assert main(["resume", folder, "--algorithm", f"{__file__}:Clashing", "--log-every", "ours"]) == 0
    assert config_of(folder)["log_every"] == "ours"
    assert covey.status(folder)["inexact_because"] == ["log_every was 'mine', and is now 'ours'"]


@pytest.fixture
def recording(train, tmp_path):
    covey.record(train("ppo", **SMALL).dir, tmp_path / "a.parquet", episodes=4)
    return tmp_path / "a.parquet"


def test_a_fit_keeps_what_the_algorithm_fills_in(recording, tmp_path):
    result = covey.fit(Filling(hidden=[4], epochs=1), recording, clone_epochs=1, dir=tmp_path / "b", **QUIET)
    assert config_of(result.dir)["width"] == result.steps == 12


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_fit_is_repeated_from_its_own_config(recording, tmp_path, monkeypatch, algorithm):
    monkeypatch.chdir(tmp_path)
    spaces = {"observation_space": Counter().observation_space, "action_space": Counter().action_space}
    brief = {"hidden": [4], "epochs": 2, "seed": 3, **QUIET} | (
        {"clone_epochs": 1} if algorithm == "ppo" else {}
    )
    first = covey.fit(algorithm, ["a.parquet", "a.parquet"], dir="b", **brief)
    without_env = covey.fit(algorithm, "a.parquet", dir="c", **spaces, **brief)
    monkeypatch.chdir(tmp_path / "b")
    assert main(["fit", "--config", "config.toml", "--dir", "../d"]) == 0
    assert covey.status("../d")["weights_sha256"] == first.weights_sha256
    again = covey.fit(config="../c/config.toml", dir="../e")
    assert again.weights_sha256 == without_env.weights_sha256 != first.weights_sha256


class Eager(covey.DQN):
    learning_rate: float = 5e-3
    hidden: tuple[int, ...] = (8,)
    epsilon_steps: int | None = 7
    gamma: float = Field(0.9, le=2)
    epsilon_end: float = -1.0


@pytest.mark.parametrize("wrong", [{"learning_rate": -1}, {"hidden": [0]}, {"epsilon_steps": -3}])
def test_another_default_keeps_the_limits(wrong):
    with pytest.raises(covey.ConfigError, match=f"{next(iter(wrong))} = .* will not do"):
        Eager(**wrong)


def test_limits_of_its_own_and_a_default_outside_the_old_ones_win():
    assert (Eager(gamma=1.5).gamma, Eager(epsilon_end=-2).epsilon_end) == (1.5, -2)
    assert Eager(epsilon_steps="2k").epsilon_steps == 2_000


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("hdfs://nn:8020/user/ann@corp/a", "hdfs://nn:8020/user/ann@corp/a"),
        ("s3://bucket?endpoint_override=a:9000&b=c@d", "s3://bucket?endpoint_override=a:9000&b=c@d"),
        ("hdfs://ann:secret@nn:8020/a@b", "hdfs://nn:8020/a@b"),
        ("s3://KEY:12/ab+c@bucket/a", "s3://bucket/a"),
    ],
)
def test_only_a_password_is_taken_out_of_a_uri(uri, shown):
    assert without_password(uri) == shown


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        (np.mean([40]) > 30, "stopped"),
        (torch.tensor(40) > 30, "stopped"),
        (np.mean([20]) > 30, "finished"),
        (17, "finished"),
    ],
)
def test_an_observer_stops_a_run_with_any_kind_of_true(train, answer, state):
    steps = 10**9 if state == "stopped" else 320
    result = train(
        "ppo", **SMALL | {"steps": steps}, compile=False, log_every=1, observers=[lambda report: answer]
    )
    assert result.state == state
