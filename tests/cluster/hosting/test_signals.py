"""A batch scheduler's signals. Each goes, by pid, only to processes that the test has started."""

import json
import multiprocessing
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

import covey
from tests.cluster.hosting.loopback_cluster import LoopbackCluster
from tests.cluster.studies.test_sweep import SLOW_ENV
from tests.cluster.test_trackers import in_mlflow, in_wandb, points
from tests.envs import Counter
from tests.helpers import FULL, ROOT, alive, finish, flags, launch, reports_of, status_once, wait_until

SLOW = pytest.mark.slow
ENDLESS = {"steps": 10**9, "anneal_steps": 5_000, "checkpoint_every": 0, "compile": False, "eval_every": 0}


def signal_the_job(process, number):
    """The driver gets it last, which is the worst order."""
    family = psutil.Process(process.pid).children(recursive=True)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    time.sleep(0.3)
    process.send_signal(number)
    return family


def assert_stopped_and_resumes_exactly(folder, seen, settings, train):
    status = covey.status(folder)
    assert (status["state"], status["recoveries"]) == ("stopped", 0)
    assert status["checkpoints"] == [status["steps"]] and status["steps"] >= seen
    steps = status["steps"] + 300
    resumed = covey.resume(folder, steps=steps, inline=True, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (
        train(**settings | {"steps": steps}).weights_sha256,
        True,
    )


@pytest.mark.parametrize(
    ("algorithm", "number"),
    [
        ("dqn", signal.SIGTERM),
        pytest.param("ppo", signal.SIGUSR1, marks=SLOW),
        pytest.param("ppo", signal.SIGHUP, marks=SLOW),
    ],
)
def test_a_signal_to_every_process_ends_the_run_with_a_checkpoint(train, tmp_path, algorithm, number):
    settings, folder = FULL[algorithm] | ENDLESS | {"actors": 1}, tmp_path / "run"
    settings |= {"shards": 1} if algorithm == "dqn" else {}
    process = launch("-m", "covey", "train", *flags(settings), "--dir", folder)
    try:
        seen = status_once(folder, lambda status: status["updates"])["steps"]
        family = signal_the_job(process, number)
        names = {member.name() for member in family}
    finally:
        output = finish(process, timeout=120)
    assert {"gcs_server", "raylet"} <= names
    assert process.returncode == 128 + number, output
    assert f"covey resume {folder}" in output and "Warning" not in output and "GCS" not in output
    wait_until(lambda: not alive(family), timeout=30)
    assert_stopped_and_resumes_exactly(folder, seen, settings, train)


@SLOW
def test_sigterm_while_ray_starts_is_a_clean_stop(tmp_path):
    process = launch("-m", "covey", "train", *flags(FULL["ppo"] | ENDLESS), "--dir", tmp_path)
    try:
        wait_until(lambda: "raylet" in {child.name() for child in psutil.Process(process.pid).children()})
        family = signal_the_job(process, signal.SIGTERM)
    finally:
        output = finish(process, timeout=120)
    assert (process.returncode, covey.status(tmp_path)["state"]) == (143, "stopped"), output
    assert "SIGTERM received" not in output and "Traceback" not in output
    wait_until(lambda: not alive(family), timeout=30)


@pytest.fixture
def handle():
    """Sets a signal's handler until the test ends."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def train_and_signal(settings, number):
    with covey.start(**settings) as run:
        next(rounds := iter(run))
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)
        list(rounds)
    return run.result


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU])
def test_a_schedulers_warning_to_the_driver_stops_the_run(fresh, train, handle, number):
    handle(number, signal.SIG_DFL)
    settings = FULL["ppo"] | ENDLESS | {"steps": 1_000}
    with pytest.raises(SystemExit) as stop:
        train_and_signal(given := fresh(**settings), number)
    assert (stop.value.code, signal.getsignal(number)) == (128 + number, signal.SIG_DFL)
    assert covey.status(given["dir"])["reason"] == f"it got {number.name}"
    assert_stopped_and_resumes_exactly(given["dir"], 1, settings, train)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_an_ignored_signal_stays_ignored(fresh, handle, number):
    handle(number, signal.SIG_IGN)
    assert train_and_signal(fresh(**FULL["ppo"], steps=512), number).state == "finished"
    assert signal.getsignal(number) == signal.SIG_IGN


def test_the_programs_own_use_of_a_signal_goes_on(fresh, handle):
    heard = []
    handle(signal.SIGUSR1, lambda number, frame: heard.append(number))
    assert train_and_signal(fresh(**FULL["ppo"], steps=512), signal.SIGUSR1).state == "finished"
    assert heard == [signal.SIGUSR1]


def test_the_programs_handler_of_sigterm_is_called_after_the_checkpoint(fresh, handle):
    settings, found = fresh(**FULL["ppo"], steps=512), []
    handle(signal.SIGTERM, lambda *_: found.extend(covey.status(settings["dir"])["checkpoints"]))
    with pytest.raises(SystemExit, match="143"):
        train_and_signal(settings, signal.SIGTERM)
    assert found == [covey.status(settings["dir"])["steps"]]


def test_a_native_handler_is_left_in_place():
    script = """
import faulthandler, signal
from covey.common.interrupts import Interrupter, Signals
faulthandler.register(signal.SIGUSR1)
with Signals(Interrupter()).handled():
    signal.raise_signal(signal.SIGUSR1)
"""
    output = finish(process := launch("-c", script))
    assert (process.returncode, "most recent call first" in output) == (0, True)


class Parent(Counter):
    def end_children(self):
        program = subprocess.Popen(["sleep", "20"])
        program.terminate()
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        fork.start()
        fork.terminate()
        fork.join()
        return [program.wait(), fork.exitcode]


@pytest.mark.parametrize("inline", [True, pytest.param(False, marks=SLOW)])
def test_an_env_can_end_the_processes_that_it_starts(fresh, inline):
    with covey.start("ppo", Parent, **fresh(envs_per_actor=1, inline=inline)) as run:
        assert run.call_envs("end_children") == [[-signal.SIGTERM] * 2]


@SLOW
def test_a_terminal_that_hangs_up_leaves_a_checkpoint(tmp_path):
    ours, theirs = pty.openpty()
    words = ["-m", "covey", "train", *flags(FULL["ppo"] | ENDLESS), "--inline", "--dir", tmp_path]
    process = launch(*words, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        status_once(tmp_path, lambda status: os.read(ours, 2**16) and status["updates"])
        os.close(ours)
        process.send_signal(signal.SIGHUP)
    finally:
        finish(process, timeout=120)
    status = covey.status(tmp_path)
    assert (process.returncode, status["state"], status["checkpoints"]) == (129, "stopped", [status["steps"]])


def test_a_fit_stops_with_its_policy(train, tmp_path, handle):
    handle(signal.SIGUSR1, signal.SIG_DFL)
    covey.record(train("ppo", "CartPole-v1", steps=1).dir, tmp_path / "data.parquet", episodes=3)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        covey.fit(
            *("ppo", tmp_path / "data.parquet"),
            epochs=1_000,
            dir=tmp_path / "fit",
            progress=False,
            tensorboard=False,
            observers=[lambda report: report.steps == 1 and os.kill(os.getpid(), signal.SIGUSR1)],
        )
    status = covey.status(tmp_path / "fit")
    assert (status["state"], status["weights_sha256"]) == (
        "stopped",
        covey.load_policy(tmp_path / "fit").weights_sha256,
    )


@SLOW
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_sweep_stops_likewise_and_resumes(train, tmp_path, number):
    settings = FULL["ppo"] | {"steps": 8_000, "checkpoint_every": 0, "eval_every": 0, "actors": 1}
    (tmp_path / "slow.py").write_text(SLOW_ENV)
    settings["env"] = f"{tmp_path}/slow.py:Slow"
    study, lines = tmp_path / "study", [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    (tmp_path / "study.toml").write_text("\n".join(lines))
    process = launch(
        "-m", "covey", "sweep", "--config", tmp_path / "study.toml", "--seeds", 1, "--dir", study
    )
    try:
        seen = status_once(study / "seed=1", lambda status: status["updates"])["steps"]
        family = signal_the_job(process, number)
    finally:
        output = finish(process, timeout=120)
    assert process.returncode == 128 + number, output
    assert f"covey resume {study}" in output and "Warning" not in output and "GCS" not in output
    wait_until(lambda: not alive(family), timeout=30)
    status = covey.status(study / "seed=1")
    assert (status["state"], status["checkpoints"]) == ("stopped", [status["steps"]])
    assert status["steps"] >= seen

    assert covey.sweep(dir=study, resume=True, progress=False).state == "finished"
    status = covey.status(study / "seed=1")
    assert (status["weights_sha256"], status["exact"]) == (train(**settings).weights_sha256, True)


@SLOW
def test_the_trackers_get_the_last_reports_though_their_processes_are_signalled(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    settings = FULL["ppo"] | ENDLESS | {"inline": True, "log_every": 1_000}
    words = [*flags(settings), "--track", "mlflow", "--track", "wandb"]
    process = launch("-m", "covey", "train", *words, "--dir", folder := tmp_path / "run")
    try:
        wait_until(lambda: (folder / "mlflow.json").exists() and (folder / "wandb.json").exists())
        family = signal_the_job(process, signal.SIGTERM)
    finally:
        output = finish(process, timeout=120)
    assert process.returncode == 143 and "Warning" not in output, output
    wait_until(lambda: not alive(family), timeout=30)
    assert in_mlflow(tmp_path) == points(reports_of(folder)) == sorted(set(points(in_wandb(tmp_path))))


@SLOW
def test_where_the_signal_ends_a_ray_that_is_not_coveys_the_run_still_stops_at_once(tmp_path):
    cluster = LoopbackCluster()
    try:
        cluster.start(workers=1, cpus=4)
        words = [*flags(FULL["ppo"] | ENDLESS | {"actors": 1, "checkpoint_every": 500}), "--dir", tmp_path]
        process = launch(
            "-m", "covey", "train", *words, "--address", cluster.address, env=cluster.environment
        )
        try:
            status_once(tmp_path, lambda status: status["checkpoints"])
            for member in [member for node in cluster.nodes for member in node.processes()]:
                with suppress(psutil.NoSuchProcess):
                    member.terminate()
            signal_the_job(process, signal.SIGTERM)
        finally:
            output = finish(process, timeout=120)
    finally:
        cluster.close()
    assert (process.returncode, covey.status(tmp_path)["state"]) == (143, "stopped"), output
    assert f"covey resume {tmp_path}" in output and "GCS" not in output and "Traceback" not in output
    assert covey.resume(tmp_path, steps=covey.status(tmp_path)["steps"] + 1, inline=True, address=None).exact


class Terminated(Counter):
    """One of its steps is under way when its process gets SIGTERM."""

    def __init__(self, flag):
        super().__init__()
        self.flag = flag

    def step(self, action):
        if "ray::" in psutil.Process().name():
            with suppress(FileNotFoundError):
                os.remove(self.flag)
                signal.raise_signal(signal.SIGTERM)
        return super().step(action)


@SLOW
def test_a_worker_that_a_cluster_terminates_in_mid_call_is_recovered(tmp_path):
    (flag := tmp_path / "flag").touch()
    settings = FULL["ppo"] | {"env": f"{__name__}:Terminated", "actors": 1, "steps": 256, "eval_every": 0}
    cluster = LoopbackCluster()
    try:
        cluster.start(workers=1, cpus=4)
        words = [*flags(settings), "--env-arg", f"flag={flag}", "--dir", tmp_path / "run"]
        process = launch(
            "-m", "covey", "train", *words, "--address", cluster.address, env=cluster.environment, cwd=ROOT
        )
        output = finish(process, timeout=180)
    finally:
        cluster.close()
    assert process.returncode == 0, output
    assert covey.status(tmp_path / "run")["recoveries"] == 1


class Simulated(Counter):
    def __init__(self):
        super().__init__()
        self.simulator = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def step(self, action):
        self.simulator.stdin.write(b".")
        if not self.simulator.stdout.read(1):
            raise EOFError("the simulator has ended")
        return super().step(action)

    def close(self):
        self.simulator.kill()
        self.simulator.wait()


@SLOW
def test_a_run_whose_simulators_end_with_the_signal_still_saves(tmp_path):
    settings = FULL["ppo"] | ENDLESS | {"env": f"{__name__}:Simulated", "inline": True}
    process = launch("-m", "covey", "train", *flags(settings), "--dir", tmp_path, cwd=ROOT)
    try:
        seen = status_once(tmp_path, lambda status: status["updates"])["steps"]
        family = signal_the_job(process, signal.SIGTERM)
    finally:
        output = finish(process, timeout=120)
    status = covey.status(tmp_path)
    assert (process.returncode, status["state"], status["exact"]) == (143, "stopped", False), output
    assert status["checkpoints"] == [status["steps"]] and status["steps"] >= seen
    assert family and not alive(family)
