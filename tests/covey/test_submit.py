"""What `covey submit` does before it reaches a cluster."""

import asyncio
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus

from covey import ConfigError
from covey.cli import main, submitting
from covey.cluster.hosting.submission import client, shipping
from covey.common import secrets
from tests.cluster.hosting.loopback_cluster import free_ports

TRAIN = ["train", "ppo", "CartPole-v1"]


def write(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(secrets, "_known", {})
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (TRAIN, "after `--`"),
        (["--"], "Name a command"),
        (["--", "trian"], "Did you mean 'train'"),
        (["--no-wiat", "--", *TRAIN], "Did you mean '--no-wait'"),
        (["--working-dir", "nowhere", "--", *TRAIN], "no folder"),
        (["--include", "../outside.toml", "--", *TRAIN], "names nothing in"),
        (["--", "train", "ppo", "CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["--", "train", "ppo", "missing.py:Env"], "There is no file"),
        (["--", "train", "dqn", "Pendulum-v1"], "PPO"),
        (["--", "train", "dqn", "CartPole-v1", "--env", "Pendulum-v1"], "PPO"),
        (["--", *TRAIN, "--gama", "0.9"], "Did you mean '--gamma'"),
        (["--", *TRAIN, "--actor-resources", "GPU"], "NAME=AMOUNT"),
        (["--", *TRAIN, "--address", "auto"], "before `--`"),
        (["--", *TRAIN, "--config", "../outside.toml"], "lies outside"),
        (["--", *TRAIN, "--dir", "s3://me:hunter2@bucket/a"], "Found no Ray Jobs server"),
        (["--", *TRAIN, "--env-arg", "api_key=hunter2"], "api_key"),
        (["--", *TRAIN, "api_key=hunter2"], "api_key=<secret>"),
        (["--", *TRAIN, "--env-secret", "api_key=hunter2"], "is not set"),
        (["--", *TRAIN, "--env-arg", f"key={'hunter2' * 4}"], "the token"),
        (["--address", "http://me:hunter2@127.0.0.1", "--", *TRAIN], "RAY_AUTH_TOKEN"),
        (["--", "resume", "runs/a"], "not uploaded"),
        (["--", "train", "--init-from", "runs/a"], "not uploaded"),
        (["--", "train", "--init-from", "/runs/a"], "Found no Ray Jobs server"),
        (["--", "resume", "/runs/a", "--steps", "many"], "must be a number"),
        (["--", *TRAIN], "Found no Ray Jobs server"),
        (["--no-check", "--", "train", "ppo", "OnlyThere-v0"], "Found no Ray Jobs server"),
        (["--no-wait", "--", "covey", *TRAIN], "the run goes to ~/covey-jobs/covey-"),
    ],
)
def test_a_mistake_is_caught_here(project, capsys, monkeypatch, words, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter2" * 4)
    write(project.parent, "outside.toml")
    assert main(["submit", "--address", f"127.0.0.1:{free_ports(1)[0]}", *words]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "hunter2" not in printed


def test_an_env_that_needs_what_only_the_cluster_has_goes_unchecked(project, capsys):
    write(project, "remote.py", text="import only_on_the_cluster")
    assert submitting._checked(["train", "ppo", "remote.py:Env"])["env"] == "remote.py:Env"
    assert "goes to the cluster unchecked" in capsys.readouterr().err


def test_a_silent_jobs_server_is_given_up(project, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.1)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(ConfigError, match="no answer within"),
    ):
        client.submit(f"http://127.0.0.1:{silent.getsockname()[1]}", "a", [], {}, project, {}, False)


def test_a_log_is_shown_once_though_its_stream_breaks_and_hangs(monkeypatch):
    monkeypatch.setattr(client, "QUIET_SECONDS", 0.05)
    streams = [["one ", "two ", OSError()], ["one two thr", "ee ", None], ["one ", "two three four "]]

    async def tail(name):
        for chunk in streams.pop(0):
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk or await asyncio.sleep(600)

    def info(name):
        return SimpleNamespace(status=JobStatus.RUNNING if streams else JobStatus.STOPPED)

    log, shown = "one two three four five", []
    server = SimpleNamespace(tail_job_logs=tail, get_job_info=info, get_job_logs=lambda name: log)
    assert client.Job(server, "http://127.0.0.1:1", "a").follow(shown.append) == 143
    assert list(filter(None, shown)) == ["one ", "two ", "thr", "ee ", "four ", "five"]


def test_the_commands_files_are_named_from_the_working_directory(project):
    write(project, "env.py", "nets/a.py", "map.txt")
    words = ["train", f"{project}/env.py:Env", f"--network={project}/nets/a.py:Net", f"map={project}/map.txt"]
    command, named = submitting._localized([*words, "--dir", "/runs/a"], {}, project)
    assert command == ["train", "env.py:Env", "--network=nets/a.py:Net", "map=map.txt", "--dir", "/runs/a"]
    assert named == {project / name for name in ("env.py", "nets/a.py", "map.txt")}


def test_the_staged_covey_trains_where_none_is_installed(project):
    assert {Path(module).parent for module in shipping.stage_covey(project)} == {project}
    script = f"""
import importlib.metadata, sys
sys.path.append({sysconfig.get_path("purelib")!r})  # With -S, an editable install's hook does not run.
import covey
covey.train("dqn", "CartPole-v1", steps=1, inline=True, progress=False, tensorboard=False, eval_every=0)
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("covey.")]
print(*{{file.rpartition("/covey/")[0] for file in files}})
print(importlib.metadata.distribution("covey").locate_file("").resolve())
"""
    done = subprocess.run([sys.executable, "-S", "-c", script], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == [str(project)] * 2, done.stderr
