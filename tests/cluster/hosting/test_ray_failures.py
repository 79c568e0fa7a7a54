"""What a user sees when the processes of covey's private Ray are killed."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest

import covey
from covey.cluster.hosting.local_ray import fixed_hash_seed
from tests.helpers import FULL_DQN, QUIET, ROOT, alive, finish, hash_of_a, launch, own_environment, wait_until

SETTINGS = FULL_DQN | QUIET | {"actors": 1, "shards": 1, "steps": 2_000, "eval_every": 0, "compile": False}

SCRIPT = """
import json, os, sys, time
import psutil, covey
from tests.helpers import alive, status_once, wait_until

def show_hash(episode):
    import ray
    print("hash", hash("a"), "runtime env", ray.get_runtime_context().runtime_env)

folder, settings, victim = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
try:
    with covey.start(**settings, dir=folder, metrics=[covey.Metric("hash", "episode", show_hash)]) as run:
        next(report for report in run if report.steps > 500)
        run.save()
        next(report for report in run if report.steps > 700)
        for worker in status_once(folder, lambda status: status["workers"])["workers"]:
            if worker["role"] != "actor":
                os.kill(worker["pid"], 9)
        next(report for report in run if report.steps > 1_200)
        run.save()
        [process] = [child for child in psutil.Process().children() if child.name() == victim]
        process.kill()
        wait_until(lambda: not alive([process]))
        time.sleep(0.2)
        list(run)
except covey.TrainingError as error:
    sys.exit(f"Error: {error}")
"""


@pytest.mark.parametrize("victim", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_killed_workers_get_a_line_and_a_killed_ray_the_resume_command(train, tmp_path, victim):
    folder = tmp_path / "run"
    variables = own_environment() | {"PYTHONHASHSEED": "random"}
    process = launch("-c", SCRIPT, folder, json.dumps(SETTINGS), victim, env=variables, cwd=ROOT)
    *recoveries, last = finish(process).splitlines()
    assert re.fullmatch(f"Error: Ray's {victim} .* has died.* Continue with: covey resume {folder}", last)
    status = covey.status(folder)
    assert (process.returncode, status["state"]) == (1, "failed")
    assert len(recoveries) == status["recoveries"] > 0
    assert all(line.startswith("Warning: Recovery") for line in recoveries)
    # A worker without a runtime env can be one of those that Ray has started ahead.
    assert f"hash {hash_of_a(0)} runtime env {{}}" in Path(folder, "experiment.log").read_text()
    assert covey.resume(folder, inline=True).weights_sha256 == train(**SETTINGS).weights_sha256


def test_the_janitor_speaks_for_a_killed_driver_and_clears_up_though_a_fork_lives(tmp_path):
    script = """
import os, subprocess, sys, time
from covey.cluster.hosting.local_ray import janitor_of
with janitor_of(sys.argv[1], "The last words.") as tell:
    service = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)", sys.argv[1]])
    tell()
    if not (fork := os.fork()):
        time.sleep(300)
        os._exit(0)
    print(service.pid, fork, flush=True)
    time.sleep(300)
"""
    (folder := tmp_path / "ray").mkdir()
    with launch("-c", script, folder) as driver:
        service, fork = (psutil.Process(int(word)) for word in driver.stdout.readline().split())
        try:
            driver.send_signal(signal.SIGKILL)
            wait_until(lambda: not folder.exists(), timeout=60)
            assert driver.stdout.readline() == "The last words.\n"
            wait_until(lambda: alive([service, fork]) == [fork], timeout=60)
        finally:
            for process in alive([service, fork]):
                process.kill()


@pytest.mark.parametrize(
    ("own", "pinned"), [(None, "0"), ("", "0"), ("random", "0"), ("7", "7"), ("-1", "0"), (str(2**32), "0")]
)
def test_workers_hash_with_the_drivers_seed_if_it_has_one(monkeypatch, own, pinned):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    if own is not None:
        monkeypatch.setenv("PYTHONHASHSEED", own)
    assert fixed_hash_seed() == {"PYTHONHASHSEED": pinned}
