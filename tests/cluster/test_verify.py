"""Digests of rounds, `covey verify`, and the ways to a false `exact` that lie outside an env's attributes."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch

import covey
from covey.cli import main
from covey.cluster.checkpoints.restore import _common_platform
from tests.envs import Counter
from tests.helpers import FULL, FULL_PPO, ROOT, finish, launch, own_environment, stopped_at

SMALL = {"algorithm": "ppo", "envs_per_actor": 2, "rollout_steps": 8, "hidden": [4], "epochs": 1}


class Outside(Counter):
    """Its reward depends on something that no look at the env can see."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + float(os.getenv("COVEY_TEST_BONUS", "0")), *rest


class Jittery(torch.nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 4)

    def forward(self, values):
        return super().forward(values + self.training * float(os.getenv("COVEY_TEST_BONUS", "0")))


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes())
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_run_is_reproduced_from_any_checkpoint_and_left_as_it_is(train, capsys, algorithm):
    result = train(**FULL[algorithm], steps=1_000, checkpoint_every=300, keep_last=3, lag=2)
    before, kept = contents(result.dir), covey.status(result.dir)["checkpoints"]
    assert main(["verify", result.dir]) == 0
    assert f"Steps {kept[-2]:,} to {kept[-1]:,}: reproduced" in capsys.readouterr().out
    for from_step in (0, kept[0]):
        assert covey.verify(result.dir, from_step=from_step) == covey.Verification(from_step, result.steps)
    assert contents(result.dir) == before


@pytest.mark.parametrize(
    ("more", "worker"),
    [({"env": Outside}, "actor 0"), ({"env": Counter, "network": Jittery, "hidden": None}, "the learner")],
)
def test_the_first_round_and_worker_that_differ_are_named(train, monkeypatch, capsys, more, worker):
    result = train(**SMALL | more, steps=96, checkpoint_every=48)
    monkeypatch.setenv("COVEY_TEST_BONUS", "1")
    found = covey.verify(result.dir)
    assert (bool(found), found.round, found.step, found.worker) == (False, 3, 64, worker)
    assert main(["verify", result.dir, "--from", "0"]) == 1
    assert f"first in round 0 (step 16), in {worker}" in capsys.readouterr().out


def test_a_stretch_after_a_changed_setting_is_reproduced_and_one_across_it_is_explained(fresh):
    folder = stopped_at(48, **fresh(**SMALL, env=Counter, steps=96)).dir
    covey.resume(folder, learning_rate=0.1)
    assert covey.verify(folder)
    assert covey.verify(folder, from_step=0).causes == ("learning_rate was 0.001, and is now 0.1",)


def test_without_digests_the_last_weights_are_compared(train, monkeypatch):
    result = train(**SMALL, env=Outside, steps=96, checkpoint_every=48)
    shutil.rmtree(Path(result.dir, "digests"))
    assert covey.verify(result.dir)
    monkeypatch.setenv("COVEY_TEST_BONUS", "1")
    assert "no digest" in str(covey.verify(result.dir))


def test_what_cannot_be_verified_is_refused(train, tmp_path):
    result = train(**SMALL, env=Counter, steps=32)
    for from_step, message in (
        (32, "last checkpoint"),
        (7, "no checkpoint at step 7"),
        ("x", "a checkpoint's"),
    ):
        with pytest.raises(covey.ConfigError, match=message):
            covey.verify(result.dir, from_step=from_step)
    with pytest.raises(covey.ConfigError, match="async schedule depends on timing"):
        covey.verify(ROOT / "tests/fixtures/format-1/async")


@pytest.mark.parametrize("bonus", ["0", "1"])
def test_rounds_that_a_resume_plays_again_are_compared(train, monkeypatch, bonus):
    result = train(**SMALL, env=Outside, steps=96, checkpoint_every=16, keep_last=9, lag=2)
    with Path(result.dir, "digests/000000000000.jsonl").open("a") as file:
        file.write('\n[6,112,["ab')  # As a kill leaves it.
    monkeypatch.setenv("COVEY_TEST_BONUS", bonus)
    with covey.start(dir=result.dir, resume=True, from_step=48) as run:
        list(zip(range(2), run, strict=False))
    reasons = covey.status(result.dir)["inexact_because"]
    assert [reason[:59] for reason in reasons] == [
        "round 3 (step 64) was played again, and actor 0 gave anothe"
    ] * int(bonus)
    (manifest,) = Path(result.dir).glob("checkpoints/*064-*/manifest.json")
    assert json.loads(manifest.read_text())["inexact"] == reasons


def test_rounds_of_a_branch_that_was_given_up_are_not_held_against_the_run(train):
    result = train(**SMALL, env=Counter, steps=96, checkpoint_every=48, keep_last=9)
    assert not covey.resume(result.dir, from_step=48, steps=128, learning_rate=0.1).exact
    again = covey.resume(result.dir, from_step=48, steps=96, learning_rate=1e-3)
    assert (again.weights_sha256, again.exact) == (result.weights_sha256, True)
    assert covey.verify(result.dir, from_step=0)


ENV = '''
from tests.envs import Counter
from helper import LENGTH

class Env(Counter):
    """Pays the same at every step."""
    def __init__(self):
        super().__init__(LENGTH, rewards=[1.0] * LENGTH)
'''


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    (tmp_path / "easy.py").write_text(ENV)
    (tmp_path / "helper.py").write_text("LENGTH = 3")
    yield tmp_path
    sys.modules.pop("helper", None)


@pytest.mark.parametrize(
    ("file", "text", "edited", "earns"),
    [
        ("easy.py", ENV.replace("1.0", "2.0"), "easy.py", 6),
        ("hard.py", ENV.replace("1.0", "2.0"), "easy.py, hard.py", 6),
        ("helper.py", "LENGTH = 3\nUNUSED = 1", "helper.py", 3),
        ("easy.py", ENV.replace("the same", "1") + "# A note.\n", None, 3),
        ("moved.py", ENV, None, 3),
    ],
)
def test_an_edit_is_said_and_takes_effect(project, fresh, file, text, edited, earns):
    folder = stopped_at(16, **fresh(**SMALL, env=f"{project}/easy.py:Env", steps=64, log_every=1)).dir
    (project / file).write_text(text)
    result = covey.resume(folder, **{} if file == "helper.py" else {"env": f"{project}/{file}:Env"})
    assert covey.status(folder)["inexact_because"] == [f"the code of the env has changed ({edited})"] * bool(
        edited
    )
    assert result.summary["charts/episodic_return"].last.value == earns


def test_so_is_an_edit_of_the_network_or_the_algorithm(project, fresh):
    code = "import covey, torch\nclass Mine(covey.PPO): pass\ndef net(shape): return torch.nn.Linear(1, 4)\n"
    (project / "mine.py").write_text(code)
    own = {"algorithm": f"{project}/mine.py:Mine", "network": f"{project}/mine.py:net", "hidden": None}
    folder = stopped_at(16, **fresh(**SMALL | own, env=Counter, steps=32)).dir
    (project / "mine.py").write_text(code + "RATE = 2\n")
    assert covey.resume(folder).state == "finished"
    assert covey.status(folder)["inexact_because"] == [
        f"the code of the {name} has changed (mine.py)" for name in ("network", "algorithm")
    ]


SCRIPT = """
import argparse
from tests.envs import Counter
PAY = [1.0, 1.0, 1.0]
args = argparse.Namespace(length=3, steps=16)
class Env(Counter):
    def __init__(self, length):
        super().__init__(length, rewards=PAY)
    def step(self, action):
        return super().step(action)
make = lambda: Env(args.length)
"""


@pytest.mark.parametrize(
    ("old", "new", "exact"),
    [
        ("steps=16", "steps=32", True),
        ("import argparse", "import argparse, os\n\n", True),
        ("[1.0,", "[2.0,", False),
        ("length=3", "length=2", False),
        ("step(action)\n", "step(0)\n", False),
    ],
)
def test_of_the_running_script_only_what_the_env_uses_counts(fresh, old, new, exact):
    def maker(script):
        exec(script, names := {"__name__": "__main__"})
        return names["make"]

    folder = covey.train(**fresh(**SMALL, env=maker(SCRIPT), steps=16)).dir
    assert covey.resume(folder, env=maker(SCRIPT.replace(old, new)), steps=32).exact is exact


class ShowsBlasThreads(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        return observation, float(max(pool["num_threads"] for pool in pools)), *rest


class Multiplies(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        matrix = np.random.default_rng(0).random((2_000, 2_000), np.float32)
        return observation, float((matrix[:1] @ matrix).astype(np.float64).sum() % 1), *rest


def test_blas_has_the_actors_threads_and_gets_the_callers_back(train):
    with threadpoolctl.threadpool_limits(2, "blas"):
        result = train(**SMALL | {"rollout_steps": 3}, env=ShowsBlasThreads, steps=6)
        (env := ShowsBlasThreads()).reset()
        assert env.step(0)[1] == 2
    assert result.summary["charts/episodic_return"].last.value == 3


@pytest.mark.slow
def test_an_env_that_multiplies_large_matrices_has_one_hash_inline_and_on_ray(shared_ray, train):
    with threadpoolctl.threadpool_limits(2, "blas"):
        hashes = {
            train(**SMALL, env=Multiplies, steps=32, inline=inline).weights_sha256 for inline in (True, False)
        }
    assert len(hashes) == 1


@pytest.mark.slow
def test_a_run_on_ray_is_verified_there_and_inline(shared_ray, train):
    result = train(**FULL["dqn"], steps=1_000, checkpoint_every=500, inline=False)
    assert covey.verify(result.dir) and covey.verify(result.dir, inline=True)


def test_the_command_pins_string_hashes(tmp_path):
    (tmp_path / "env.py").write_text("raise SystemExit(f'hash {hash(\"a\")}')")
    environment = {name: value for name, value in own_environment().items() if name != "PYTHONHASHSEED"}
    said = finish(launch("-m", "covey", "check", tmp_path / "env.py:Env", env=environment))
    pinned = finish(launch("-c", "print('hash', hash('a'))", env=environment | {"PYTHONHASHSEED": "0"}))
    assert pinned.strip() in said


def test_a_worker_on_another_kind_of_processor_is_named():
    intel, amd = ({"processor": "x86_64 AVX2", "processor vendor": name} for name in ("Intel", "AMD"))
    assert _common_platform({"device": "cpu", **intel}, [intel, intel]) == ({"device": "cpu", **intel}, [])
    assert _common_platform({"device": "cpu", **amd}, [intel, amd])[1] == [
        f"the processor vendor of {name} is 'AMD', and that of actor 0 is 'Intel'"
        for name in ("the learner", "actor 1")
    ]
    assert _common_platform({"device": "H100", **amd}, [intel])[1] == []


@pytest.mark.slow
def test_a_resume_on_another_kind_of_processor_is_not_exact(fresh):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("torch has no other kernels for this processor")
    folder = stopped_at(100, **fresh(**FULL_PPO, steps=300)).dir
    said = finish(
        launch("-m", "covey", "resume", folder, env=own_environment() | {"ATEN_CPU_CAPABILITY": "default"})
    )
    assert "not exact: processor was" in said
