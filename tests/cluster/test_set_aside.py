"""A run that goes back keeps what it leaves behind, as a run of its own."""

import os
import shutil
from pathlib import Path

import pytest

import covey
from covey.cluster.observers.metrics_file import read_reports
from covey.cluster.rundir.manifest import committed
from covey.cluster.rundir.storage import LocalStorage, open_storage
from covey.cluster.studies.runs import below
from tests.cluster.rundir.test_s3 import bucket  # noqa: F401
from tests.helpers import FULL, QUIET, log_of, reports_of, stopped_at

# With single envs, each round has 128 steps.
FULL_DQN, FULL_PPO = (FULL[name] | {"native_envs": False} for name in ("dqn", "ppo"))
SETTINGS = {**FULL_DQN, **QUIET, "steps": 1_536, "checkpoint_every": 512, "keep_last": 9, "inline": True}
SETTINGS |= {"eval_every": 512, "eval_episodes": 2, "log_every": 128}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return covey.train(dir=tmp_path_factory.mktemp("set-aside") / "run", **SETTINGS).dir


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "runs" / "a"))


def work_of(location):
    storage, status = open_storage(location), covey.status(location)
    return {
        **{name: status[name] for name in ("state", "steps", "checkpoints", "weights_sha256", "best_return")},
        "best": covey.load_policy(location, "best").weights_sha256,
        "reports": read_reports(storage),
        "digests": [storage.read(name) for name in storage.names("digests")],
        "config": storage.read("config.toml"),
    }


def rewinds_and_keeps_the_rest(location, train):
    before, aside = work_of(location), below(location, "set-aside/1")
    # It trains on until none of the old checkpoints and replay pieces is needed any more.
    changes = {"learning_rate": 0.01, "keep_last": 1, "keep_best": "off", "steps": 2_560}
    result = covey.resume(location, from_step=512, **changes)
    assert covey.status(location)["checkpoints"] == [2_560]
    assert covey.status(location)["set_aside"] == ["set-aside/1"]
    assert work_of(aside) == before and before["checkpoints"] == [512, 1_024, 1_536]
    assert covey.evaluate(aside, episodes=1).mean_return > 0
    assert covey.verify(aside)
    resumed, whole = (
        covey.resume(aside, steps=1_792),
        train(**SETTINGS | {"steps": 1_792}, anneal_steps=1_536),
    )
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert covey.status(location)["weights_sha256"] == result.weights_sha256
    return result


def test_a_rewind_keeps_the_later_work_as_a_run_and_says_where(run, train):
    assert f"kept as a run of its own: {run}/set-aside/1" in log_of(rewinds_and_keeps_the_rest(run, train))


@pytest.mark.slow
def test_so_it_does_in_an_object_store(bucket, train):  # noqa: F811
    covey.train(dir=bucket("rewound"), **SETTINGS)
    rewinds_and_keeps_the_rest(bucket("rewound"), train)


def test_each_rewind_has_a_folder_and_none_counts_as_another_run(run):
    before = work_of(run)
    second = covey.resume(run, from_step=1_024, learning_rate=0.01)
    covey.resume(run, from_step=1_024, steps=1_024)
    covey.resume(run, from_step=1_024, steps=1_152)  # Nothing is left behind.
    assert covey.status(run)["set_aside"] == ["set-aside/1", "set-aside/2"]
    assert [each["weights_sha256"] for each in covey.status(run / "set-aside")["runs"]] == [
        before["weights_sha256"],
        second.weights_sha256,
    ]
    assert [each["dir"] for each in covey.status(run.parent)["runs"]] == [str(run)]
    assert [(group.dirs, group.left_out) for group in covey.compare(run.parent).groups] == [([str(run)], {})]


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("write", "set-aside/1/metrics.jsonl"),
        ("write", "set-aside/1/config.toml"),
        ("delete", "checkpoints/000000001024-2"),
        ("delete", "checkpoints/000000001536-3/manifest.json"),
    ],
)
def test_a_crash_in_the_middle_loses_nothing(run, monkeypatch, method, name):
    before, real = work_of(run), getattr(LocalStorage, method)

    def crash(self, path, *rest, **options):
        if path == name:
            raise Crash
        real(self, path, *rest, **options)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(LocalStorage, method, crash)
        covey.resume(run, from_step=512)
    assert covey.status(run)["checkpoints"][-1] == 1_536
    covey.resume(run, from_step=512, steps=640)
    kept = work_of(run / "set-aside/1")
    for key in ("checkpoints", "weights_sha256", "best", "reports", "digests", "config"):
        assert kept[key] == before[key]
    assert covey.verify(run / "set-aside/1")


def test_without_room_for_the_copy_the_rewind_is_refused(run, monkeypatch):
    before, write = work_of(run), LocalStorage.write

    def refuse(self, name, *rest, **options):
        if name.endswith("1/policy.safetensors"):
            raise OSError(28, "No space left on device")
        write(self, name, *rest, **options)

    monkeypatch.setattr(LocalStorage, "write", refuse)
    with pytest.raises(covey.ConfigError, match="No space left"):
        covey.resume(run, from_step=512, storage_timeout=0.1)
    assert work_of(run) == before and not (run / "set-aside/1").exists()


@pytest.mark.parametrize("damaged", ["learner.safetensors", "manifest.json", "replay"])
def test_falling_back_past_a_damaged_checkpoint_keeps_its_sound_policy(run, damaged):
    before, newest = work_of(run), run / committed(open_storage(run))[-1].folder
    if damaged == "replay":  # Only the restore finds this.
        piece = run / f"replay/{newest.name}-1-0.safetensors"
        piece.write_bytes(bytes(piece.stat().st_size))
    else:
        os.remove(newest / damaged)
    assert covey.resume(run, learning_rate=0.01, steps=1_664).weights_sha256 != before["weights_sha256"]
    kept = work_of(run / "set-aside/1")
    assert [kept[key] for key in ("weights_sha256", "best", "reports")] == [
        before[key] for key in ("weights_sha256", "best", "reports")
    ]


def interrupted(settings, at):
    with pytest.raises(KeyboardInterrupt), covey.start(**settings) as run:
        for report in run:
            if report.steps >= at:
                raise KeyboardInterrupt
    return Path(run.dir)


def test_a_run_that_starts_over_keeps_its_first_attempt(fresh):
    folder = interrupted(fresh(**FULL_PPO, steps=1_000, log_every=1), at=640)
    first = reports_of(folder)
    covey.resume(folder, learning_rate=0.01)
    assert reports_of(folder / "set-aside/1") == first != []
    assert covey.status(folder / "set-aside/1")["steps"] == 640
    assert covey.verify(folder, from_step=0)


def test_an_ordinary_resume_sets_nothing_aside(fresh):
    folder = stopped_at(256, **fresh(**FULL_PPO, steps=1_000, log_every=1)).dir
    interrupted({"dir": folder, "resume": True}, at=768)
    assert covey.resume(folder).exact and not Path(folder, "set-aside").exists()


def test_it_finds_the_users_files_in_a_project_that_has_moved(train, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "mine.py").write_text("from tests.envs import Counter\nclass Mine(Counter): pass\n")
    settings = FULL_PPO | {"env": f"{project}/mine.py:Mine", "steps": 256, "checkpoint_every": 128}
    covey.resume(train(**settings, dir=project / "runs/a").dir, from_step=128)
    aside = project.rename(tmp_path / "moved") / "runs/a/set-aside/1"
    assert covey.status(aside)["env"] == f"{tmp_path}/moved/mine.py:Mine"
    assert (
        covey.evaluate(aside, episodes=1).mean_return
        == covey.evaluate(aside.parents[1], episodes=1).mean_return
    )
    assert covey.resume(aside, steps=384).exact
