"""A run's directory as people treat it: deleted, moved, copied, damaged, full and oddly named."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import covey
from covey.cli import main
from covey.cluster.planning import sizes
from tests.cluster.test_checkpoints import fill, small_disk  # noqa: F401
from tests.envs import Counter
from tests.helpers import ROOT, finish, launch, own_environment, stopped_at

SMALL = {
    "algorithm": "ppo",
    "env": Counter,
    "envs_per_actor": 2,
    "rollout_steps": 8,
    "hidden": [4],
    "epochs": 1,
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_whose_folder_is_deleted_fails_and_leaves_the_next_one_of_that_name_alone(fresh):
    settings = fresh(**SMALL, log_every=1, tensorboard=True)
    with (
        pytest.raises(covey.TrainingError, match="has been deleted"),
        covey.start(**settings, steps=1_000, checkpoint_every=16) as old,
    ):
        next(iter(old))
        old.save()
        settings["dir"].rename(settings["dir"].with_name("trash"))  # At once, which rmtree is not.
        covey.train(**settings, steps=32, seed=1)
        before = contents(settings["dir"])
        list(old)
    assert contents(settings["dir"]) == before
    assert (old.result.state, old.result.weights_sha256) == ("failed", None)


ENV = """
from tests.envs import Counter
{import_pay}
class Env(Counter):
    def __init__(self):
        super().__init__(1, rewards=[PAY])
"""
# The copy has been edited before its first use, so it is not the code that was named.
USE_THE_COPY = """
import covey
for name in ("a", "a/policy.safetensors"):
    print(covey.evaluate(f"../copy/runs/{name}", episodes=1, trust=True).mean_return)
again = covey.train(config="../copy/runs/a/config.toml", dir="again", trust=True)
print(again.summary["charts/episodic_return"].last.value)
"""


@pytest.mark.parametrize(
    ("folder", "env", "import_pay"),
    [
        (".", "env.py:Env", "from pay import PAY"),
        pytest.param("mine", "mine.env:Env", "from .pay import PAY", marks=pytest.mark.slow),
    ],
)
def test_a_copied_project_uses_its_own_files_even_from_inside_the_original(tmp_path, folder, env, import_pay):
    code = tmp_path / "original" / folder
    code.mkdir(parents=True)
    (code / "env.py").write_text(ENV.format(import_pay=import_pay))
    (code / "pay.py").write_text("PAY = 1.0")
    if folder != ".":
        (code / "__init__.py").touch()
    options = {"cwd": tmp_path / "original", "env": own_environment() | {"PYTHONPATH": str(ROOT)}}
    flags = "--steps 8 --envs-per-actor 1 --rollout-steps 8 --inline --eval-every 0 --no-progress"
    finish(launch("-m", "covey", "train", "ppo", env, "--dir", "runs/a", *flags.split(), **options))
    shutil.copytree(tmp_path / "original", tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "copy" / folder / "pay.py").write_text("PAY = 2.0")
    assert finish(launch("-c", USE_THE_COPY, **options)).split() == ["2.0"] * 3


def test_a_moved_project_resumes_exactly_and_so_does_a_run_that_moved_alone(fresh, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/env.py").write_text(ENV.format(import_pay="PAY = 1.0"))
    settings = SMALL | {"env": f"{tmp_path}/a/env.py:Env", "steps": 48}
    whole = covey.train(**fresh(**settings))
    stopped_at(16, **fresh(**settings, dir=tmp_path / "a/runs/one"))
    (tmp_path / "a").rename(tmp_path / "b")
    stopped_at(32, dir=tmp_path / "b/runs/one", resume=True)
    assert covey.evaluate(covey.load_policy(tmp_path / "b/runs/one", 16), episodes=1).mean_return == 1
    result = covey.resume((tmp_path / "b/runs/one").rename(tmp_path / "alone"))
    assert (result.weights_sha256, result.exact) == (whole.weights_sha256, True)


@pytest.mark.parametrize("line", ["12", "[]", "null", '{"step": "a"}', '{"step": 1, "a": null}'])
def test_a_foreign_line_among_the_metrics_is_passed_over(fresh, capsys, line):
    folder = stopped_at(16, **fresh(**SMALL, steps=32)).dir
    with Path(folder, "metrics.jsonl").open("a") as file:
        print(line, file=file)
    assert covey.resume(folder).state == "finished"
    said = capsys.readouterr().err
    assert "of metrics.jsonl is damaged" in said and "Traceback" not in said


@pytest.mark.parametrize("command", ["resume", "status", "verify"])
def test_an_empty_config_is_named(train, capsys, command):
    folder = train(**SMALL, steps=16).dir
    Path(folder, "config.toml").write_text("")
    assert main([command, folder]) == 2
    assert "config.toml is empty" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["No space left", "Read-only file system"])
def test_a_disk_that_takes_nothing_is_named_on_resume(fresh, small_disk, fault):  # noqa: F811
    folder = stopped_at(16, **fresh(**SMALL, steps=32, dir=small_disk / "run")).dir
    if fault == "No space left":
        fill(small_disk)
    else:
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    before = contents(folder)
    with pytest.raises(covey.ConfigError, match=f"Cannot write to {folder}: {fault}"):
        covey.resume(folder)
    assert contents(folder) == before
    assert covey.verify(folder)


class Quits(Counter):
    def step(self, action):
        sys.exit(0)


def test_an_env_that_exits_fails_the_run(fresh):
    settings = fresh(**SMALL | {"env": Quits})
    with pytest.raises(covey.TrainingError, match=r"test_run_directory.py, line \d+, called sys.exit\(0\)"):
        covey.train(**settings)
    assert covey.status(settings["dir"])["state"] == "failed"


@pytest.mark.parametrize("name", ["ppo:100:seed:rocket:1", "-dash", "[red]a b"])
def test_a_directorys_name_stays_text(fresh, tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    stopped_at(16, **fresh(**SMALL, steps=32, dir=name, progress=True))
    shown, logged = capsys.readouterr()
    assert f", in {name}\n" in shown and f"{name}/policy.safetensors" in shown
    assert main(shlex.split(logged.partition("Continue with: covey ")[2])) == 0
    assert covey.status(name)["state"] == "finished"


def test_a_text_metric_stays_text_in_tensorboard(train):
    texts = {"marks": "a*b*c __init__ <b> &amp; `x`", "lone\udc80": "a\udc80b"}
    metrics = [covey.Metric(name, "episode", lambda step, text=text: text) for name, text in texts.items()]
    events = EventAccumulator(train(**SMALL, steps=16, tensorboard=True, metrics=metrics).dir).Reload()
    assert events.Scalars("charts/episodic_return")[0].value == 3
    marks, lone = (
        markdown_to_safe_html(events.Tensors(f"train/{tag}")[0].tensor_proto.string_val[0])
        for tag in ("marks", "lone\\udc80")
    )
    assert (marks, lone) == ("<pre>a*b*c __init__ &lt;b&gt; &amp;amp; `x`</pre>", "<pre>a\\udc80b</pre>")


def test_status_into_a_closed_pipe_is_quiet(train):
    folder = train(**SMALL, steps=16).dir
    reading, writing = os.pipe()
    os.close(reading)
    process = launch("-m", "covey", "status", folder, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 141)


def test_a_time_limit_given_as_text_is_named(train):
    with pytest.raises(covey.ConfigError, match="max_episode_steps"):
        train("ppo", "CartPole-v1", env_args={"max_episode_steps": "200"}, steps=16)


class Vast(Counter):
    def __init__(self):
        super().__init__()
        self.observation_space = type(self.action_space)(9_000_000)

    def reset(self, *, seed=None, options=None):
        return 0, {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1", "batch_size": 65_536, "hidden": [16_384]}, "8.0 GiB for a batch of 65,536"),
        ({"env": Vast}, r"1,152,016,384 weights \(9,000,000 inputs"),
    ],
)
def test_a_learner_that_cannot_fit_is_refused_with_the_sizes(fresh, monkeypatch, settings, message):
    monkeypatch.setattr(sizes, "machine_memory", lambda: 5 * 10**9)
    with pytest.raises(covey.ConfigError, match=f"{message}.* has 4.7 GiB"):
        covey.train("dqn", **fresh(**settings, preset="off", device="cpu"))


def test_a_cap_on_the_process_counts_as_its_memory():
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31));"
        "from covey.cluster.planning.sizes import machine_memory; print(machine_memory())"
    )
    assert int(finish(launch("-c", script))) == min(2**31, sizes.machine_memory())


def test_an_allocation_that_planning_cannot_foresee_is_explained(train):
    import torch

    with pytest.raises(covey.TrainingError, match=r"Out of memory \(tried to allocate \d+ bytes"):
        train("ppo", Counter, network=lambda shape: torch.nn.Linear(2**25, 2**25))
