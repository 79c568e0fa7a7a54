import json
import re
import shlex
import subprocess
import time

import pytest
from pyarrow import fs

import covey
from covey.cluster.rundir import lock
from covey.cluster.rundir.storage import open_storage
from tests.helpers import (
    FULL_DQN,
    finish,
    free_port,
    is_listening,
    launch,
    own_environment,
    stopped_at,
    wait_until,
)


@pytest.fixture(scope="module")
def bucket():
    port = free_port()
    server = launch("-m", "moto.server", "-H", "127.0.0.1", "-p", port, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: is_listening(port))
        options = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
        fs.S3FileSystem(
            access_key="key", secret_key="hush", allow_bucket_creation=True, **options
        ).create_dir("runs")
        yield (
            lambda name: (
                f"s3://key:hush@runs/{name}?" + "&".join(f"{key}={value}" for key, value in options.items())
            )
        )
    finally:
        server.kill()
        server.wait()


def test_a_run_in_s3_is_stopped_resumed_pruned_and_loaded(bucket, fresh, train, capsys):
    settings = {**FULL_DQN, "steps": 2_500, "checkpoint_every": 600}
    uri = bucket("a")
    stopped_at(1_000, **fresh(**settings, dir=uri, tensorboard=True, progress=True))
    assert covey.status(uri)["state"] == "stopped"
    with pytest.raises(covey.ConfigError, match="never overwrites"):
        train(**settings, dir=uri)
    result = covey.resume(uri)
    assert result.weights_sha256 == train(**settings).weights_sha256 == covey.load_policy(uri).weights_sha256
    assert covey.load_policy(bucket("a/policy.safetensors")).steps == result.steps

    storage = open_storage(uri)
    assert len({name.split("/")[1] for name in storage.names("checkpoints")}) == 2
    assert json.loads(storage.read("metrics.jsonl").splitlines()[-1])["step"] == result.steps
    assert sum(name.startswith("events.out.tfevents") for name in storage.names()) == 2
    assert "hush" not in "".join(capsys.readouterr())
    assert all(b"hush" not in storage.read(name) for name in storage.names())


@pytest.mark.slow
def test_the_tensorboard_command_that_is_shown_finds_the_events(bucket, train, capsys):
    train(**FULL_DQN, steps=300, dir=bucket("shown"), tensorboard=True, progress=True)
    shown = re.search("Watch it with: (.*)", "".join(capsys.readouterr()))[1]
    *variables, program, flag, logdir = shlex.split(shown, comments=True)
    given = dict(word.split("=") for word in variables) | {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "hush",
    }
    assert program == "tensorboard" and given["S3_ENDPOINT"].startswith("http://127.0.0.1:")
    inspection = launch("-m", "tensorboard.main", "--inspect", flag, logdir, env=own_environment() | given)
    assert "charts/updates" in finish(inspection)


def test_a_lease_keeps_a_second_writer_out_until_it_runs_out(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    storage = open_storage(bucket("leased"))
    held = lock.acquire(storage)
    with pytest.raises(covey.ConfigError, match="Another process"):
        lock.acquire(storage)
    held.release()
    assert not lock.is_held(storage)

    crashed = {"token": "theirs", "host": "elsewhere", "pid": 1, "expires": time.time() + 1.5}
    storage.write(lock.LOCK, json.dumps(crashed).encode())
    assert lock.is_held(storage)
    held = lock.acquire(storage)
    assert time.time() >= crashed["expires"]

    def is_taken_over():
        storage.write(lock.LOCK, json.dumps(crashed).encode())
        return held.is_lost

    wait_until(is_taken_over)
    held.release()
    assert storage.exists(lock.LOCK)
