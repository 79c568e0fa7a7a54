import subprocess
import time

import pytest

import covey
from covey.cluster.rundir.storage import open_storage
from covey.common import locations
from tests.helpers import FULL_DQN, free_port, is_listening, launch, stopped_at, wait_until


def uri_of(port, name):
    return f"gs://anonymous@runs/{name}?endpoint_override=127.0.0.1:{port}&scheme=http"


@pytest.fixture
def port():
    port = free_port()
    words = ["--host", "127.0.0.1", "--port", port, "--in-memory", "--default-bucket", "runs", "--quiet"]
    server = launch("-m", "gcp_storage_emulator", "start", *words, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: is_listening(port))
        yield port
    finally:
        server.kill()
        server.wait()


def test_a_run_in_gcs_is_resumed_and_its_old_replay_is_deleted(port, fresh, train):
    settings, uri = FULL_DQN | {"steps": 4_000, "checkpoint_every": 600}, uri_of(port, "a")
    stopped_at(1_000, **fresh(**settings, dir=uri))
    result, local = covey.resume(uri), train(**settings)
    assert result.weights_sha256 == local.weights_sha256 == covey.load_policy(uri).weights_sha256
    storage = open_storage(uri)
    assert len({name.split("/")[1] for name in storage.names("checkpoints")}) == 2
    assert min(int(name.split("/")[1].split("-")[0]) for name in storage.names("replay")) > 1_500


def test_a_server_that_is_gone_fails_a_write_within_the_limit(monkeypatch):
    monkeypatch.setattr(locations, "GCS_RETRY_SECONDS", 1)
    started = time.monotonic()
    with pytest.raises(OSError):
        open_storage(uri_of(free_port(), "a")).write("file", b"data")
    assert time.monotonic() - started < 120  # Arrow's own limit is 900.
