"""Covey as a process of its own, with the Ray that it starts itself."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from tests.helpers import (
    FULL,
    ROOT,
    alive,
    finish,
    flags,
    launch,
    own_environment,
    series,
    status_once,
    wait_until,
)

SLOW = pytest.mark.slow


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("algorithm", "number"),
    [
        ("ppo", signal.SIGINT),
        pytest.param("dqn", signal.SIGKILL, marks=SLOW),
        pytest.param("dqn", signal.SIGINT, marks=SLOW),
        pytest.param("ppo", signal.SIGKILL, marks=SLOW),
        pytest.param("ppo", signal.SIGTERM, marks=SLOW),
    ],
)
def test_a_signal_then_a_resume_give_the_same_bits_and_one_step_axis(train, tmp_path, algorithm, number):
    settings = {**FULL[algorithm], "anneal_steps": 5_000, "checkpoint_every": 1_500, "log_every": 100}
    folder = tmp_path / "run"
    process = launch(
        "-m",
        "covey",
        "train",
        *flags(settings),
        "--steps",
        "1e9",
        "--no-compile",
        "--dir",
        folder,
        process_group=0,
    )
    try:
        status = status_once(folder, lambda status: status["checkpoints"] and status["steps"] > 2_000)
        family = family_of(process)
        assert {worker["pid"] for worker in status["workers"]} <= {member.pid for member in family}
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    finally:
        output = finish(process, timeout=120)
    wait_until(lambda: not alive(family), timeout=30)

    status = covey.status(folder)
    if number == signal.SIGKILL:
        assert status["state"] == "failed"
        assert f"covey resume {folder}" in output
    else:
        assert (process.returncode, status["state"], status["checkpoints"][-1]) == (
            128 + number,
            "stopped",
            status["steps"],
        )
        assert f"covey resume {folder}" in output
        assert "Traceback" not in output
    steps = status["steps"] + 3_000
    result = covey.resume(folder, steps=steps, inline=True)
    assert (result.weights_sha256, result.exact) == (train(**settings, steps=steps).weights_sha256, True)
    axis = [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("charts/updates")]
    assert axis == sorted(set(axis)) == [step for step, _ in series(folder, "charts/updates")]


def test_a_second_ctrl_c_does_not_wait_for_the_round(tmp_path):
    hanging = ["tests.envs:Faulty", "--env-arg", "fault=hang", "--env-arg", "at=5", "--inline"]
    process = launch("-m", "covey", "train", "ppo", *hanging, "--dir", tmp_path, cwd=ROOT)
    try:
        status_once(tmp_path, lambda status: status.get("workers"))
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, timeout=30)
    finally:
        finish(process, timeout=5)
    assert process.returncode in (130, -signal.SIGINT)


def can_isolate():
    return (
        all(map(shutil.which, ("strace", "unshare", "ip")))
        and not subprocess.run(["unshare", "-n", "true"]).returncode
    )


@pytest.mark.skipif(
    not can_isolate(), reason="needs strace, iproute2 and the right to make a network namespace"
)
@pytest.mark.parametrize("api", ["as it is", pytest.param("without its private API", marks=SLOW)])
def test_the_local_ray_keeps_to_loopback_needs_its_token_and_leaves_nothing(tmp_path, api):
    # In a network of its own, so that a probe which this test is there to catch reaches nobody.
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "calls",
        "-e",
        "trace=bind,connect,sendto,sendmmsg",
    ]
    command = [
        *isolated,
        *traced,
        sys.executable,
        Path(__file__).with_name("private_ray_script.py"),
        tmp_path / "run",
        api,
    ]
    done = subprocess.run(command, env=own_environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    listening = re.search("listening: (.+)", done.stdout)[1].split()
    used = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text())
    assert len(used) > 20
    assert [
        a for a in {*listening, *used} if not ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback
    ] == []
    assert "htons(53)" not in (tmp_path / "calls").read_text()
    for line in ("right token: 0", "wrong token: refused", "left: []", "changed: []"):
        assert line in done.stdout
    assert done.stderr == "3 processes step the envs.\nThe learner runs on the CPU.\n"
    assert not re.search("[0-9a-f]{64}", Path(tmp_path, "run/config.toml").read_text())


def test_inline_imports_no_ray_and_planning_imports_no_torch(tmp_path):
    script = f"""
import sys, covey
from covey.cluster.planning.training import plan
plan({{"algorithm": "dqn", "env": "CartPole-v1"}}), covey.train
assert "torch" not in sys.modules
covey.evaluate(covey.train("ppo", "CartPole-v1", steps=1, inline=True, dir={str(tmp_path)!r}).dir)
assert "ray" not in sys.modules
"""
    process = launch("-c", script)
    output = finish(process)
    assert process.returncode == 0, output


@SLOW
def test_a_short_round_of_chaos():
    process = launch(ROOT / "benchmarks/chaos.py", "--kills", 3, "--kills-per-run", 3, "--seed", 1)
    output = finish(process, timeout=550)
    assert "3 exact, 0 processes left over" in output
    assert "raylet" not in output
    assert process.returncode == 0


@SLOW
@pytest.mark.parametrize("words", [["ppo"], ["dqn", "--actors", 2, "--shards", 2]])
@pytest.mark.parametrize("preset", ["auto", "off"])
def test_the_presets_and_the_defaults_solve_cartpole(tmp_path, words, preset):
    words = [*words, "--preset", preset]
    process = launch(
        "-m", "covey", "train", words[0], "CartPole-v1", *words[1:], "--seed", 1, "--dir", tmp_path
    )
    output = finish(process, timeout=550)
    assert process.returncode == 0, output
    assert covey.evaluate(tmp_path, episodes=100).mean_return >= 475


SLOW_TO_MAKE = """
import pathlib, sys, time
import gymnasium as gym

def make():
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        pathlib.Path({marker!r}).touch()
        time.sleep(300)
    return gym.make("CartPole-v1")
"""


@SLOW
def test_a_stop_does_not_wait_for_envs_that_take_minutes_to_make(tmp_path):
    marker = tmp_path / "making"
    (tmp_path / "slow.py").write_text(SLOW_TO_MAKE.format(marker=str(marker)))
    process = launch("-m", "covey", "train", "ppo", "slow.py:make", "--dir", "run", cwd=tmp_path)
    wait_until(marker.exists)
    process.send_signal(signal.SIGTERM)
    output = finish(process, timeout=120)
    assert (process.returncode, covey.status(tmp_path / "run")["state"]) == (143, "stopped"), output


@SLOW
def test_a_signal_to_the_whole_process_group_is_a_clean_stop(tmp_path):
    words = ["train", "ppo", "CartPole-v1", "--steps", "1e9", "--no-compile", "--dir", tmp_path / "run"]
    process = launch("-m", "covey", *words, process_group=0)
    status_once(tmp_path / "run", lambda status: status["steps"])
    os.killpg(process.pid, signal.SIGTERM)
    output = finish(process)
    assert process.returncode == 143 and "GCS" not in output, output
    assert covey.status(tmp_path / "run")["checkpoints"]
