"""Planning a sweep, and running it on Ray Tune."""

import ipaddress
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import covey
from covey.cli.experiments import read_sweep_flags
from covey.cluster.studies.trials import plan_sweep
from covey.cluster.studies.tuning import EarlyStopping
from covey.common.settings.config_file import read_config
from tests.helpers import QUIET, ROOT, alive, finish, launch, own_environment, status_once, wait_until

SLOW = pytest.mark.slow
TINY = {"steps": 256, "envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8], **QUIET}
SLOW_ENV = """
import time
from gymnasium.envs.classic_control import CartPoleEnv

class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.001)  # So that a signal finds it running, on any machine.
        return super().step(action)
"""


def planned(line):
    return plan_sweep(read_sweep_flags(shlex.split(line)))


def test_a_grid_has_every_combination_for_every_seed():
    plan = planned("ppo CartPole-v1 --seeds 1 2 --vary learning-rate=1e-3,3e-4 --vary hidden=[8],[8,8]")
    assert [trial.name for trial in plan.trials] == [
        f"learning_rate={rate},hidden={hidden},seed={seed}"
        for seed in (1, 2)
        for rate in (0.001, 0.0003)
        for hidden in ("8", "8-8")
    ]
    assert all(trial.settings["inline"] for trial in plan.trials)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("CartPole-v1 --vary algorithm=dqn,ppo", ["algorithm=dqn", "algorithm=ppo"]),
        ("ppo --vary env=CartPole-v1,Acrobot-v1", ["env=CartPole-v1", "env=Acrobot-v1"]),
        ("ppo tests.envs:Counter --vary env-arg.length=2,3", ["env_args.length=2", "env_args.length=3"]),
        ("dqn CartPole-v1 --vary double=true,false", ["double=true", "double=false"]),
    ],
)
def test_any_setting_can_be_varied(line, names):
    assert [trial.combination for trial in planned(line).trials] == names


def test_wrappers_can_be_varied_and_their_trials_have_plain_names():
    trials = planned("ppo CartPole-v1 --vary 'wrapper=[],FrameStackObservation(stack_size=2)'").trials
    assert [list(trial.run.wrappers) for trial in trials] == [[], ["FrameStackObservation(stack_size=2)"]]
    assert all(re.fullmatch(r"[\w=,.-]+", trial.name) for trial in trials)


def test_a_setting_that_calls_for_workers_gets_them():
    for flag in ("--no-inline", "--actor-cpus 0.5", "--schedule async"):
        assert not planned(f"ppo CartPole-v1 --seeds 1 {flag}").trials[0].settings["inline"]


def test_a_search_draws_from_the_seed_and_more_trials_keep_the_first():
    def draws(more):
        plan = planned(f"ppo CartPole-v1 --vary learning-rate=1e-5..1e-1:log --vary epochs=1..3 {more}")
        return [(trial.settings["learning_rate"], trial.settings["epochs"]) for trial in plan.trials]

    many = draws("--trials 30")
    assert draws("--trials 3") == many[:3] != draws("--trials 3 --seed 1")
    assert {epochs for _, epochs in many} == {1, 2, 3}
    assert all(1e-5 <= rate <= 1e-1 for rate, _ in many)
    assert 8 <= sum(rate < 1e-3 for rate, _ in many) <= 22  # On a linear scale, one in a hundred.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give seeds or vary"),
        ("--seeds 1 1", "a seed twice"),
        ("--seeds 1 2 --seed 3", "seed has no effect"),
        ("--vary seed=1,2", "Give seeds instead"),
        ("--vary gamma", "takes NAME=VALUES"),
        ("--vary gamma=0.9,", "empty value"),
        ("--vary hidden=[8,8", "is missing"),
        ("--vary gama=0.9,0.99", "Did you mean 'gamma'"),
        ("--vary gamma=0.9,2", "With gamma = 2"),
        ("--vary gamma=0.9,9e-1", "come to the same"),
        ("--vary gamma=0.9 --vary gamma=0.8", "varied twice"),
        ("--vary address=a:1,b:1", "holds for the whole sweep"),
        ("--vary gamma=0.9..0.99", "with trials"),
        ("--vary gamma=0.99..0.9 --trials 2", "must rise"),
        ("--vary gamma=0..0.9:log --trials 2", "above 0"),
        ("--vary epochs=1.5..3 --trials 2", "whole numbers"),
        ("--vary gamma=0.9..0.99 --trials 2 --eval-every 0", "goes by evaluations"),
        ("--seeds 1 --trials 2", "no effect without vary"),
        ("--seeds 1 --no-early-stopping", "without trials"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(command, tmp_path, flags, message):
    status, output = command(f"sweep ppo CartPole-v1 --dir study {flags}")
    assert (status, message in output, list(tmp_path.iterdir())) == (2, True, []), output


def test_the_judge_stops_a_trial_below_the_median_at_a_quarter_and_at_half():
    first, second, third = planned("ppo CartPole-v1 --steps 100 --seeds 1 2 3").trials
    judge = EarlyStopping()
    assert judge.verdict(first, [(10, 5.0), (25, 5.0), (50, 9.0)]) is None
    assert judge.verdict(second, [(10, 0.0)]) is None
    assert "at step 30" in judge.verdict(second, [(30, 1.0)])
    assert judge.verdict(third, [(25, 6.0)]) is None
    assert "at step 50" in judge.verdict(third, [(50, 7.0)])


def test_a_trial_has_the_hash_of_a_run_alone_and_a_failed_one_ends_nothing(shared_ray, train, tmp_path):
    study, settings = tmp_path / "study", {**TINY, "env_args": {"fault": "nan reward"}, "eval_every": 0}
    vary = {"env_args": {"at": [20, 10**6]}}
    result = covey.sweep("ppo", "tests.envs:Faulty", **settings, vary=vary, seeds=[3], dir=study)
    assert (result.state, list(result.failed)) == ("finished", ["env_args.at=20,seed=3"])
    assert "reward" in result.failed["env_args.at=20,seed=3"]
    settings["env_args"]["at"] = 10**6
    alone = train("ppo", "tests.envs:Faulty", **settings, seed=3)
    assert covey.status(study / "env_args.at=1000000,seed=3")["weights_sha256"] == alone.weights_sha256
    assert [group.scores for group in result.comparison.groups] == [[30.0], []]

    with pytest.raises(covey.ConfigError, match="already holds a sweep"):
        covey.sweep("ppo", "CartPole-v1", seeds=[1], dir=study)
    with pytest.raises(covey.ConfigError, match="Cannot resume: epochs was 1"):
        covey.sweep(dir=study, resume=True, epochs=2)
    with pytest.raises(covey.ConfigError, match="That is a sweep"):
        covey.resume(study)


def test_a_sweep_that_cannot_fit_leaves_room_for_the_corrected_command(shared_ray, tmp_path):
    for _ in range(2):
        with pytest.raises(covey.ConfigError, match="Ask for less"):
            covey.sweep("ppo", "CartPole-v1", **TINY, actor_cpus=100, seeds=[1], dir=tmp_path)


@SLOW
def test_a_search_stops_a_poor_trial_for_good_and_spares_its_other_seeds(shared_ray, tmp_path):
    # An episode's return is its length. The first combination that is drawn has the longer one.
    settings = TINY | {"steps": 4_000, "eval_every": 500, "eval_episodes": 1, "eval_lag": 0}
    search = {"vary": {"env_args.length": [2, 3]}, "trials": 2, "seeds": [1, 2], "parallel": 1}
    for seed in range(10):
        plan = plan_sweep({"algorithm": "ppo", "env": "tests.envs:Counter", "seed": seed, **search})
        if plan.trials[0].combination == "env_args.length=3":
            break
    result = covey.sweep("ppo", "tests.envs:Counter", **settings, **search, seed=seed, dir=tmp_path)
    assert (result.state, list(result.stopped_early)) == ("finished", ["env_args.length=2,seed=1"])
    runs = covey.status(tmp_path)["runs"]
    assert [run["state"] for run in runs] == ["stopped", "finished", "finished"]
    assert 1_000 <= runs[0]["checkpoints"][-1] == runs[0]["steps"] < 4_000
    assert covey.sweep(dir=tmp_path, resume=True, progress=False).state == "finished"
    assert covey.status(tmp_path)["runs"] == runs


@SLOW
def test_ctrl_c_a_killed_trial_and_a_resume_give_the_same_bits_and_leave_no_process(train, tmp_path):
    study, settings = (
        tmp_path / "study",
        TINY | {"steps": 6_000, "checkpoint_every": 500, "eval_every": 0, "progress": True},
    )
    (tmp_path / "slow.py").write_text(SLOW_ENV)
    env = f"{tmp_path}/slow.py:Slow"
    (tmp_path / "study.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in settings.items()))
    words = ["ppo", env, "--config", tmp_path / "study.toml", "--parallel", 1, "--dir", study]
    process = launch("-m", "covey", "sweep", *words, "--seeds", 1, 2, process_group=0)
    try:
        killed = status_once(study / "seed=1", lambda status: status["checkpoints"])["pid"]
        os.kill(killed, signal.SIGKILL)
        status_once(study / "seed=1", lambda status: status.get("pid", killed) != killed and status["steps"])
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
    finally:
        output = finish(process, timeout=120)
    wait_until(lambda: not alive(family), timeout=30)
    assert process.returncode == 130, output
    assert f"covey resume {study}" in output and "was lost" in output and "Traceback" not in output
    [stopped] = covey.status(study)["runs"]
    assert (stopped["state"], stopped["checkpoints"][-1]) == ("stopped", stopped["steps"])

    process = launch("-m", "covey", "resume", study, "--seeds", 1, "--parallel", 2)
    output = finish(process)
    assert process.returncode == 0, output
    alone = train("ppo", env, **settings, seed=1)
    status = covey.status(study / "seed=1")
    assert (status["weights_sha256"], status["exact"]) == (alone.weights_sha256, True)
    assert read_config(study / "sweep.toml")["parallel"] == 2


@SLOW
@pytest.mark.skipif(
    not all(map(shutil.which, ("strace", "unshare", "ip"))) or os.geteuid() != 0,
    reason="needs strace, iproute2 and the right to make a network namespace",
)
def test_a_sweep_keeps_to_loopback_and_a_trial_that_always_crashes_fails_alone(tmp_path):
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = ["strace", "-f", "--seccomp-bpf", "-o", tmp_path / "calls", "-e", "trace=bind,connect,sendto"]
    sweep = "sweep ppo tests.envs:Faulty --env-arg fault=exit --vary env-arg.at=20,1000000 --steps 500"
    done = subprocess.run(
        [*isolated, *traced, sys.executable, "-m", "covey", *sweep.split(), "--dir", tmp_path / "study"],
        env=own_environment() | {"HOME": str(tmp_path / "home")},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 1 and "lost 3 times" in done.stderr, done.stderr
    assert [run["state"] for run in covey.status(tmp_path / "study")["runs"]] == ["failed", "finished"]
    calls = (tmp_path / "calls").read_text()
    used = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert used and all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in used)
    assert "htons(53)" not in calls
    assert not (tmp_path / "home/ray_results").exists()
