"""`track`, against W&B offline and MLflow's local store. tests/conftest.py switches their telemetry off."""

import importlib.util
import json
import os
import socket
import sqlite3
import struct
from contextlib import closing

import psutil
import pytest

import covey
from tests.helpers import alive, finish, launch, reports_of, status_once, stopped_at, wait_until

SLOW = pytest.mark.slow
SMALL = {"algorithm": "ppo", "env": "tests.envs:GlobalDice", "steps": 640, "envs_per_actor": 2}
SMALL |= {"rollout_steps": 16, "epochs": 1, "log_every": 32, "eval_every": 128, "eval_lag": 3}


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")


def query(folder, sql):
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return database.execute(sql).fetchall()


def in_mlflow(folder):
    return sorted(query(folder, "select step, key, value from metrics"))


def points(rows):
    pairs = ((row["step"], *pair) for row in rows for pair in row.items())
    return sorted(point for point in pairs if point[1] not in ("step", "wall_time") and point[1][0] != "_")


def wandb_records(folder):
    """What `wandb sync` would upload. The files are LevelDB logs, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, message = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (room := -at % 2**15) < 7:
                at += room
            _, length, kind = struct.unpack_from("<IHB", data, at)
            message, at = message + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):  # A whole record, or its last part.
                yield Record.FromString(message)
                message = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def in_wandb(folder):
    return [values(record.history.item) for record in wandb_records(folder) if record.HasField("history")]


def relays():
    return [each for each in psutil.Process().children(recursive=True) if "relay" in str(each.cmdline())]


def test_wandb_gets_the_config_and_late_evaluations_and_a_resume_continues_its_run(fresh, tmp_path):
    settings = fresh(**SMALL, track="wandb")
    stopped_at(300, **settings)
    result = covey.resume(settings["dir"], checkpoint_every=64)
    rows, records = in_wandb(tmp_path), list(wandb_records(tmp_path))
    assert points(rows) == points(reports_of(result.dir))
    steps = [row["step"] for row in rows]
    assert steps != sorted(steps)  # An evaluation came late, which `wandb.log(step=)` would have dropped.
    assert ("*", "step") in {(record.metric.glob_name, record.metric.step_metric) for record in records}
    ids = [record.run.run_id for record in records if record.HasField("run")]
    assert len(ids) >= 2 and len(set(ids)) == 1
    config = values(item for record in records for item in record.config.update)
    assert (config["epochs"], config["checkpoint_every"]) == (1, 64)


@SLOW
def test_mlflow_gets_all_of_a_run_that_ended_while_it_was_down(train, tmp_path, monkeypatch, capsys):
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))  # It is ours, and nothing listens on it.
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = train(**SMALL, track=["mlflow"])
    assert result.state == "finished" and "A resume sends the rest" in capsys.readouterr().err
    assert result.weights_sha256 == train(**SMALL).weights_sha256
    covey.resume(result.dir)
    assert in_mlflow(tmp_path) == points(reports_of(result.dir))
    assert query(tmp_path, "select name, status from runs") == [("run0", "FINISHED")]
    assert dict(query(tmp_path, "select key, value from params"))["epochs"] == "1"
    assert relays() == []


@SLOW
def test_mlflow_outlives_a_kill_and_a_resume_from_elsewhere_continues_its_run(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    folder, words = tmp_path / "run", "ppo CartPole-v1 --inline --track mlflow --checkpoint-every 2k"
    process = launch("-m", "covey", "train", *words.split(), "--steps", "1e9", "--dir", folder, cwd=tmp_path)
    try:
        status_once(folder, lambda status: status["checkpoints"] and (folder / "mlflow.json").exists())
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        finish(process)
    wait_until(lambda: not alive(family), timeout=40)
    assert query(tmp_path, "select status from runs") == [("FAILED",)]

    steps = covey.status(folder)["checkpoints"][-1] + 2_000
    covey.resume(folder, steps=steps, progress=False)
    sql = "select experiments.name, status from runs join experiments using (experiment_id)"
    assert query(tmp_path, sql) == [("mine", "FINISHED")]
    assert set(points(reports_of(folder))) <= set(in_mlflow(tmp_path))
    assert dict(query(tmp_path, "select key, value from tags"))["steps"] == str(steps)


@SLOW
def test_trackers_that_never_answer_hold_up_no_round(fresh, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        for name, value in (online | {"MLFLOW_TRACKING_URI": address}).items():
            monkeypatch.setenv(name, value)
        with covey.start(**fresh(**SMALL, track=["wandb", "mlflow"])) as run:
            next(iter(run))
            silent.settimeout(120)
            with silent.accept()[0]:
                assert list(run)[-1].steps >= 640
                waiting = wait_until(lambda: len(found := relays()) == 2 and found)
                family = [*waiting, *(child for each in waiting for child in each.children(recursive=True))]
    said = capsys.readouterr().err
    assert run.result.state == "finished"
    assert "wandb lacks some of this run" in said and "mlflow lacks some of this run" in said
    wait_until(lambda: not alive(family), timeout=60)


@SLOW
def test_the_trials_of_a_sweep_share_a_new_mlflow_store(tmp_path):
    words = "ppo CartPole-v1 --steps 1k --seeds 1 2 --parallel 2 --track mlflow --dir study"
    process = launch("-m", "covey", "sweep", *words.split(), cwd=tmp_path)
    output = finish(process)
    assert process.returncode == 0, output
    assert sorted(query(tmp_path, "select name, status from runs")) == [
        (f"seed={seed}", "FINISHED") for seed in (1, 2)
    ]


NAMES = ["profit (%)", "profit [%]", "profit ___", "利益", "a", "a.b", "a*", "../a", "x" * 300, "x" * 301]


def with_awkward_names(train, tracker):
    metrics = [covey.Metric(name, "action", lambda _, n=n: n) for n, name in enumerate(NAMES)]
    metrics.append(covey.Metric("map", "action", lambda _: "迷路 \udcff"))
    train(**SMALL | {"steps": 64}, track=tracker, metrics=metrics, tensorboard=False)


@SLOW
def test_mlflow_keeps_names_apart_that_it_does_not_allow(train, tmp_path):
    with_awkward_names(train, "mlflow")
    tags = dict(query(tmp_path, "select key, value from tags"))
    logged = {(tags.get(f"name/{key}", key), value) for _, key, value in in_mlflow(tmp_path)}
    assert {pair for pair in logged if pair[0].startswith("train/")} == {
        (f"train/{name}", number) for number, name in enumerate(NAMES)
    }
    assert tags["train/map"] == "迷路 \\udcff" and "name/train/利益" not in tags


def test_wandb_gets_names_as_they_are(train, tmp_path):
    with_awkward_names(train, "wandb")
    logged = {(key, value) for _, key, value in points(in_wandb(tmp_path)) if key.startswith("train/")}
    assert logged == {(f"train/{name}", n) for n, name in enumerate(NAMES)} | {("train/map", "迷路 \\udcff")}


@SLOW
def test_a_fit_is_tracked(train, tmp_path):
    covey.record(train("ppo", "CartPole-v1", steps=1).dir, tmp_path / "a.parquet", episodes=3)
    result = covey.fit("dqn", tmp_path / "a.parquet", epochs=2, dir=tmp_path / "fit", track="wandb")
    assert points(in_wandb(tmp_path)) == points(reports_of(result.dir)) != []


def test_an_unknown_or_missing_tracker_is_refused_before_anything_is_written(command, monkeypatch):
    assert "must be wandb or mlflow" in command("train ppo CartPole-v1 --track comet")[1]
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "wandb" else find(name))
    for line in ("train ppo CartPole-v1", "sweep ppo CartPole-v1 --seeds 1 --dir study"):
        status, output = command(f"{line} --track wandb")
        assert (status, "pip install '.[wandb]'" in output, os.listdir()) == (2, True, [])
