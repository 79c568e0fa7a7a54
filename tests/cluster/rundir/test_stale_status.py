import pytest

import covey
from covey.cluster.rundir.storage import LocalStorage
from tests.helpers import FULL_PPO, stopped_at


def test_after_a_full_disk_the_status_has_the_steps_of_the_checkpoints(fresh, monkeypatch, command):
    settings = {
        **FULL_PPO,
        "native_envs": False,
        "steps": 512,
        "checkpoint_every": 128,
        "storage_timeout": 0.1,
    }
    write = LocalStorage.write

    def fill_up(self, name, data, **options):
        is_later_status = name == "status.json" and self.exists(name)
        if is_later_status or name.startswith(("checkpoints/000000000384", "checkpoints/000000000512")):
            raise OSError(28, "No space left on device")
        write(self, name, data, **options)

    full = fresh(**settings)
    with monkeypatch.context() as patch, pytest.raises(covey.TrainingError, match="No space left"):
        patch.setattr(LocalStorage, "write", fill_up)
        covey.train(**full)
    status, saved = covey.status(full["dir"]), stopped_at(256, **fresh(**settings))
    assert (status["state"], status["checkpoints"]) == ("failed", [128, 256])
    assert (status["steps"], status["updates"], status["episodes"]) == (256, saved.updates, saved.episodes)
    assert "256 of 512" in command(f"status {full['dir']}")[1]
