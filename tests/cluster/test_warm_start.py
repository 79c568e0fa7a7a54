import shutil
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import covey
from covey.cli import main
from tests.helpers import FULL, WAREHOUSE, series, stopped_at, wait_until


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_init_from_goes_on_from_the_policy_and_a_resume_needs_it_no_more(train, fresh, algorithm):
    first = train(**FULL[algorithm], hidden=[24], gamma=0.9, steps=600)
    settings = {"init_from": first.dir, "steps": 1_500, "seed": 5}
    with covey.start(**fresh(**settings)) as run:
        assert run.policy.weights_sha256 == first.weights_sha256
        learner = run._driver._fleet.learner.handle._host._workers[""]._learner
        if algorithm == "dqn":
            np.testing.assert_equal(learner.get_state()["target"], first.policy._file.weights)
        assert learner._settings.gamma == 0.9
    whole, stopped = train(**settings), stopped_at(300, **fresh(**settings))
    shutil.rmtree(first.dir)
    resumed = covey.resume(stopped.dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "relu"}, "init_from has activation = tanh, and this run relu"),
        ({"env": WAREHOUSE}, "observation_space was"),
        ({"algorithm": "dqn"}, "init_from"),
        ({"init_from": "nowhere"}, "nowhere is not a run"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_and_the_directory_stays_free(train, fresh, change, message):
    settings = fresh(init_from=train("ppo", "CartPole-v1", steps=1).dir, steps=1)
    before = set(threading.enumerate())
    with pytest.raises(covey.ConfigError, match=message):
        covey.train(**settings | change)
    wait_until(
        lambda: "covey-checkpoint" not in {one.name for one in set(threading.enumerate()) - before}, 10
    )
    assert covey.train(**settings).state == "finished"


@pytest.mark.parametrize("change", [{"value_rescaling": True}, {"quantiles": 5}, {"dueling": False}])
def test_a_setting_that_gives_the_weights_another_meaning_is_named(train, change):
    with pytest.raises(covey.ConfigError, match=f"Leave {next(iter(change))} out"):
        train(init_from=train("dqn", "CartPole-v1", steps=1).dir, steps=1, **change)


def test_the_command_takes_the_algorithm_and_env_from_init_from(train, tmp_path):
    first = train("ppo", "CartPole-v1", steps=1)
    flags = [
        "--init-from",
        first.policy_path,
        "--steps",
        "1",
        "--clip",
        "0.1",
        "--dir",
        str(tmp_path / "next"),
    ]
    assert main(["train", *flags, "--inline"]) == 0
    assert covey.status(tmp_path / "next")["env"] == "CartPole-v1"


@pytest.mark.parametrize("shards", [1, 2])
def test_prefill_loads_the_replay_and_learning_begins_at_once(train, fresh, tmp_path, shards):
    covey.record(train("dqn", "CartPole-v1", steps=1).dir, tmp_path / "data.parquet", episodes=40)
    rows = pq.read_metadata(tmp_path / "data.parquet").num_rows
    settings = {
        **FULL["dqn"],
        "shards": shards,
        "prefill": tmp_path / "data.parquet",
        "steps": 3_000,
        "log_every": 1,
    }
    whole, stopped = train(**settings), stopped_at(300, **fresh(**settings))
    (steps, fill), (_, updates) = (series(whole.dir, tag)[0] for tag in ("replay/fill", "charts/updates"))
    assert rows < fill * 1_500 <= rows + steps and updates > 0
    for normalizer in ("encoders.0.normalizer", "returns"):
        assert whole.policy._file.weights[f"{normalizer}.samples"] == rows + whole.steps
    (tmp_path / "data.parquet").unlink()
    assert covey.resume(stopped.dir).weights_sha256 == whole.weights_sha256


def test_prefill_is_refused_without_a_replay_or_a_file(train):
    with pytest.raises(covey.ConfigError, match="prefill has no effect with PPO"):
        train("ppo", "CartPole-v1", prefill="data.parquet")
    with pytest.raises(covey.ConfigError, match=r"nowhere\.parquet"):
        train("dqn", "CartPole-v1", prefill="nowhere.parquet")


def test_prefill_takes_the_lists_that_a_fit_takes(train, tmp_path):
    project, paths = tmp_path / "project", [tmp_path / "project" / f"{name}.parquet" for name in "ab"]
    teacher = train("dqn", "CartPole-v1", steps=1).policy
    project.mkdir()
    for seed, path in enumerate(paths):
        covey.record(teacher, path, episodes=3, seed=seed, epsilon=1)
    settings = {"algorithm": "dqn", "env": "CartPole-v1", "steps": 200, "warmup_steps": 50, "preset": "off"}
    settings |= {"samples_per_insert": 2}
    listed = train(**settings, prefill=paths, dir=project / "run")
    assert listed.weights_sha256 != train(**settings, prefill=paths[:1]).weights_sha256
    trajectories = [pq.read_table(path).to_pylist() for path in paths]
    in_memory = train(**settings, prefill=trajectories)
    assert in_memory.weights_sha256 == listed.weights_sha256

    assert covey.verify(project.rename(tmp_path / "moved") / "run", from_step=0)
    assert covey.verify(in_memory.dir, from_step=0, prefill=trajectories)
    with pytest.raises(covey.ConfigError, match="Pass them again as prefill="):
        covey.verify(in_memory.dir, from_step=0)
    assert covey.resume(in_memory.dir, steps=400).exact
    with pytest.raises(covey.ConfigError, match="must be a path, a list of paths, or a list of trajectories"):
        train(**settings, prefill=iter(trajectories))
