"""What no look at an env can tell is found by playing a round both ways."""

import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.actors.collect.traces import tracing_files
from covey.actors.envs.source import EnvSource
from covey.actors.envs.trial import MakingWatch
from covey.cluster import driver
from covey.cluster.checkpoints import clock
from tests.actors.resuming import Case, anew
from tests.helpers import FULL, QUIET, finish, launch, log_of, series, stopped_at, wait_until

SMALL = {"algorithm": "ppo", "steps": 1024, "envs_per_actor": 2, "rollout_steps": 64, "epochs": 1}


def counting_in(file):
    """An env that keeps its count of steps in a file, which no checkpoint holds."""
    file.write_text("")
    return Case(
        "", "with open(FILE, 'a') as file: file.write('.')", "os.path.getsize(FILE)", f"FILE = {str(file)!r}"
    ).write(file.parent)


@pytest.mark.parametrize("algorithm", FULL)
def test_a_resume_is_witnessed_and_stays_exact(fresh, command, algorithm):
    settings = FULL[algorithm] | {"steps": 1024, "lag": 2}
    whole, half = covey.train(**fresh(**settings)), stopped_at(512, **fresh(**settings))
    assert "witnessed" not in covey.status(half.dir)
    resumed = covey.resume(half.dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert covey.status(half.dir)["witnessed"] is True
    assert re.search("last resume +witnessed", command(f"status {half.dir}")[1])
    assert covey.verify(half.dir, from_step=0)


def test_self_play_is_witnessed(fresh):
    settings = SMALL | {"env": "classic/tictactoe-v3", "preset": "off", "self_play_every": 100, "lag": 3}
    resumed = covey.resume(stopped_at(300, **fresh(**settings)).dir)
    assert resumed.exact and covey.status(resumed.dir)["witnessed"]


def test_state_outside_python_is_caught_after_a_clean_stop(fresh, tmp_path):
    half = stopped_at(512, **fresh(**SMALL, env=counting_in(tmp_path / "count")))
    assert half.exact
    (reason,) = covey.status(covey.resume(half.dir).dir)["inexact_because"]
    assert "round 4 (step 640) was played again, and actor 0 gave another result" in reason


LATE = {
    "a file": Case("", "count = int(FILE.read_text()); FILE.write_text(str(count + 1))", "count > 900"),
    "an attribute": Case(
        "", "os.truncate(FILE, FILE.stat().st_size + 1); self.x = FILE.stat().st_size", "self.x > 900"
    ),
    "a shelf": Case(
        "", "with shelve.open(f'{FILE}s') as s: count = s['n'] = s.get('n', 0) + 1", "count > 900"
    ),
    "an open log": Case(
        "self.log = FILE.with_name(f'log{uuid.uuid4().hex}').open('w', buffering=1)",
        "self.log.write('.\\n')",
        "len(pathlib.Path(self.log.name).read_text()) > 9_000",
        methods="def close(self): self.log.close()",
    ),
    "a folder": Case("", "FILE.with_name(str(uuid.uuid4())).touch()", "len(os.listdir(FILE.parent)) > 900"),
    "a database": Case(
        "",
        "with contextlib.closing(sqlite3.connect(f'{FILE}.db')) as db:\n"
        "    db.execute('pragma synchronous = off')\n"
        "    (count,) = db.execute('pragma user_version').fetchone()\n"
        "    db.execute(f'pragma user_version = {count + 1}')",
        "count > 900",
    ),
    "an HDF5 file": Case(
        "",
        "with h5py.File(f'{FILE}.h5', 'a') as file: file.attrs['n'] = file.attrs.get('n', 0) + 1\n"
        "with h5py.File(f'{FILE}.h5') as file: count = file.attrs['n']",
        "bool(count > 900)",
    ),
}
"""Counters on disk, which the rewards show only after the witnessed rounds."""


def with_file(case, file):
    file.write_text("0")
    return replace(
        case, module=f"import contextlib, h5py, shelve, sqlite3\nFILE = pathlib.Path({str(file)!r})"
    ).write(file.parent)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a file", "the file count"),
        ("an attribute", "Env.x"),
        ("a shelf", "the file counts"),
        ("an open log", "the file log"),
        ("a folder", "the folder "),
        ("a database", "the file count.db"),
    ],
)
def test_a_counter_that_the_witness_has_advanced_is_caught(fresh, tmp_path, name, cause):
    half = stopped_at(512, **fresh(**SMALL, env=with_file(LATE[name], tmp_path / "count")))
    (reason,) = covey.status(covey.resume(half.dir).dir)["inexact_because"]
    assert half.exact and re.search(f"was played again, and {cause}\\S* was not as before", reason)


def test_so_is_one_that_the_resume_advances_with_its_resets(fresh, tmp_path):
    case = Case("self.x = 0", "", reset="FILE.write_text(str(int(FILE.read_text()) + 1))")
    half = stopped_at(512, **fresh(**SMALL, env=with_file(case, tmp_path / "count"), witness=False))
    (reason,) = covey.status(covey.resume(half.dir).dir)["inexact_because"]
    assert "restoring Env changed the file count" in reason


def test_and_one_in_an_hdf5_file(fresh, tmp_path):
    half = stopped_at(512, **fresh(**SMALL, env=with_file(LATE["an HDF5 file"], tmp_path / "count")))
    (reason,) = covey.status(covey.resume(half.dir).dir)["inexact_because"]
    assert half.exact and "restoring Env changed the file count.h5" in reason


@pytest.mark.parametrize(
    ("step", "shown", "name"),
    [
        ("with open(FILE, 'a') as log: log.write('.')", "len(FILE.read_text())", "count"),
        ("FILE.with_name(uuid.uuid4().hex).open('w').close()", "len(os.listdir(FILE.parent))", "envs"),
        ("with open(FILE, 'a') as log: log.write('1 ')", "len(np.loadtxt(FILE))", "count"),
        ("with open(FILE, 'a') as log: log.write('1 ')", "len(np.genfromtxt(FILE))", "count"),
        (
            "import bz2\nwith bz2.open(f'{FILE}.bz2', 'a') as log: log.write(b'.')",
            "len(__import__('bz2').open(f'{FILE}.bz2').read())",
            "count.bz2",
        ),
    ],
    ids=["a log", "a folder", "loadtxt", "genfromtxt", "bz2"],
)
def test_what_is_first_read_back_after_the_witnessed_rounds_is_caught(fresh, tmp_path, step, shown, name):
    (tmp_path / "envs").mkdir()
    case = Case("self.steps = 0", f"self.steps += 1\n{step}", f"self.steps > 450 and {shown}")
    half = stopped_at(512, **fresh(**SMALL, env=with_file(case, tmp_path / "envs" / "count")))
    (reason,) = covey.status(covey.resume(half.dir).dir)["inexact_because"]
    assert half.exact and f"changes and reads {name}" in reason


def test_logs_scratch_files_and_clocks_leave_no_trace(fresh, tmp_path):
    step = """
    self.began = time.time()
    with open(f"{FILE}.log", "a") as log: log.write(FILE.read_text())
    pathlib.Path(f"{FILE}.job").write_text(str(n)); self.x = int(open(f"{FILE}.job").read())
    """
    half = stopped_at(512, **fresh(**SMALL, env=with_file(Case("", step), tmp_path / "data")))
    assert covey.resume(half.dir).exact and covey.status(half.dir)["witnessed"]


def test_nor_does_a_look_at_the_machines_processes():
    with ExitStack() as stack, tracing_files() as traces:
        os.listdir("/proc")
        stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    assert traces == {}


@pytest.mark.parametrize("envs", [1, 2])
def test_a_count_of_instances_is_not_exact(train, tmp_path, envs):
    env = Case("self.x = Env.count; Env.count += 1", "", methods="count = 0").write(tmp_path)
    result = train(**SMALL | {"steps": 128, "envs_per_actor": envs}, env=env)
    assert not result.exact and "Env.count changes with each env that is made" in log_of(result)


def test_a_cache_that_the_first_env_fills_is_no_count(tmp_path):
    case = Case("Env.table = Env.table or [1, 2]", "", methods="table = None")
    watch = MakingWatch(source := EnvSource.find(case.write(tmp_path)))
    source.make()
    assert watch.reasons(has_several=True) == []


def test_no_other_copy_is_made_beside_an_env_that_is_alone(train, tmp_path):
    methods = "live = False\ndef close(self): Env.live = False"
    env = Case("assert not Env.live; Env.live = True; self.x = 0", "", methods=methods).write(tmp_path)
    assert train(**SMALL | {"steps": 64, "envs_per_actor": 1}, env=env).state == "finished"


def test_what_the_audit_finds_is_logged_at_once(fresh, tmp_path):
    env = Case("", "self.seen.setdefault(n, 1)", "len(self.seen)", methods="seen = {}").write(tmp_path)
    with covey.start(**fresh(**SMALL, env=env)) as run:
        file, logs = Path(run.dir, "experiment.log"), []
        for _ in run:  # A thread writes the log. No round is played during the wait for it.
            wait_until(lambda: "WARNING" in file.read_text(), timeout=30)
            logs.append(file.read_text())
    for log in (logs[0], logs[-1]):
        assert len(re.findall("WARNING.* not exact: Env is not reproducible: Env.seen changes", log)) == 1


@pytest.mark.parametrize(("witness", "steps"), [(True, 512 + 2 * 128), (False, 512)])
def test_an_env_that_must_not_be_stepped_needlessly_is_not(fresh, tmp_path, witness, steps):
    half = stopped_at(512, **fresh(**SMALL, env=counting_in(tmp_path / "count"), witness=witness))
    assert (half.steps, (tmp_path / "count").stat().st_size) == (512, steps)
    assert covey.status(covey.resume(half.dir).dir)["witnessed"] is witness


def test_a_stop_in_a_hurry_leaves_no_witness(fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "HURRIED_SECONDS", 0)
    settings = fresh(**SMALL, env=counting_in(tmp_path / "count"))
    with pytest.raises(SystemExit), covey.start(**settings) as run:
        for _ in run:
            os.kill(os.getpid(), signal.SIGTERM)
    assert (run.result.state, (tmp_path / "count").stat().st_size) == ("stopped", run.result.steps)


def test_an_error_in_the_witness_costs_the_run_nothing(fresh, tmp_path):
    env = Case("self.x = 0", "self.x += 1; self.time = self.time if self.x <= 512 else np.nan").write(
        tmp_path
    )
    result = covey.train(**fresh(**SMALL, env=env))
    assert (result.state, result.exact, result.env_errors) == ("finished", True, 0)


STEERED = """
import os, sys, covey
_, folder, killed_at = sys.argv
settings = dict(steps=1024, envs_per_actor=2, epochs=1, native_envs=False, preset="off", eval_every=0)
settings |= dict(resume=True, inline=True, progress=False)
with covey.start("ppo", "CartPole-v1", dir=folder, **settings) as run:
    for report in run:
        if report.steps == 512:
            run.save()
            run.set_env_attr("gravity", 30.0)
            run.change_settings(clip=0.1)
        if str(report.steps) == killed_at:
            os._exit(0)
"""


@pytest.mark.parametrize("killed_at", [512, pytest.param(768, marks=pytest.mark.slow)])
def test_steering_after_a_save_outlives_a_kill(tmp_path, monkeypatch, killed_at):
    finish(launch("-c", STEERED, tmp_path / "killed", killed_at))
    for name in ("killed", "whole"):
        monkeypatch.setattr("sys.argv", ["", str(tmp_path / name), ""])
        exec(STEERED, {})
    killed, whole = (covey.status(tmp_path / name) for name in ("killed", "whole"))
    assert (killed["weights_sha256"], killed["exact"]) == (whole["weights_sha256"], True)


class Solver(gym.Env):
    """Writes its job to one fixed file, waits, and reads the answer back."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, file):
        self.file = Path(file)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.file.write_text(job := str(self.np_random.random()))
        time.sleep(0.02)
        return 0, float(self.file.read_text() == job), True, False, {}


def test_envs_that_affect_each_other_stay_whole(shared_ray, fresh, tmp_path):
    settings = SMALL | {"env": Solver, "env_args": {"file": str(tmp_path / "job")}, "rollout_steps": 8}
    settings |= {"steps": 64, "log_every": 1, "eval_every": 16, "eval_episodes": 4}
    result = covey.train(**fresh(**settings, inline=False, processes=2))
    assert "a round went another way in slices" in Path(result.dir, "experiment.log").read_text()
    for tag in ("charts/episodic_return", "eval/episodic_return"):
        assert {value for _, value in series(result.dir, tag)} == {1.0}
    assert result.weights_sha256 == covey.train(**fresh(**settings)).weights_sha256


@pytest.mark.slow
def test_auto_leaves_them_whole_too(shared_ray, fresh, tmp_path):
    settings = SMALL | {"env": Solver, "env_args": {"file": str(tmp_path / "job")}, "rollout_steps": 8}
    result = stopped_at(128, **fresh(**settings | {"envs_per_actor": 8, "steps": 10**5}, inline=False))
    assert "a round went another way in slices" in Path(result.dir, "experiment.log").read_text()
    assert ({value for _, value in series(result.dir, "charts/episodic_return")}, result.exact) == (
        {1.0},
        True,
    )


@pytest.mark.slow
def test_a_novelty_bonus_on_the_class_is_never_split(shared_ray, fresh, tmp_path):
    env = Case("", "self.seen.setdefault(n, 1)", "len(self.seen)", methods="seen = {}").write(tmp_path)
    result = covey.train(**fresh(**SMALL, env=anew(env), inline=False, processes=2))
    assert "stay in one process" in Path(result.dir, "experiment.log").read_text()
    assert "Env.seen changes" in " ".join(covey.status(result.dir)["inexact_because"])


@pytest.mark.slow
def test_a_resume_that_hangs_ends_at_its_deadline(shared_ray, fresh, tmp_path):
    hangs = f"time.sleep(999 * (os.path.exists({str(tmp_path / 'hang')!r}) and os.getpid() != {os.getpid()}))"
    half = stopped_at(512, **fresh(**SMALL, env=Case(f"self.x = 0; {hangs}", "").write(tmp_path)))
    (tmp_path / "hang").touch()
    with pytest.raises(covey.TrainingError, match=r"within 30 s \(start_timeout\)"):
        covey.resume(half.dir, inline=False, start_timeout=30, max_recoveries=0, **QUIET)


@pytest.mark.parametrize("given", [{}, {"checkpoint_every": 5_000}])
def test_heavy_checkpoints_are_thinned_out_unless_asked_for(fresh, monkeypatch, given):
    """On a made-up clock, 5,000 steps take 5 s, and a checkpoint 1 s."""
    saved, runs = [], []
    monkeypatch.setattr(clock, "monotonic", lambda: runs[0].steps / 1_000 if runs else 0)
    monkeypatch.setattr("covey.cluster.workers.fleet.Fleet.seconds_of", lambda fleet, order: 1.0)

    class Counting(covey.extend.Observer):
        def on_checkpoint(self, steps):
            saved.append(steps)

    settings = {"envs_per_actor": 10, "rollout_steps": 500, "epochs": 1, "minibatch_size": 5_000, **given}
    settings |= {"steps": 50_000, "preset": "off", "native_envs": False, "observers": [Counting()]}
    with covey.start("ppo", "CartPole-v1", **fresh(**settings)) as run:
        runs.append(run)
        list(run)
    assert saved == (list(np.arange(1, 11) * 5_000) if given else [5_000, 25_000, 45_000, 50_000])
