"""The lock of a run on a local disk."""

import fcntl
import os
import shutil
import signal
from contextlib import closing

import psutil
import pytest

import covey
from covey.cluster.rundir import lock
from covey.cluster.rundir.storage import LocalStorage
from tests.helpers import QUIET, alive, finish, launch

FORKING = """
import os, signal, sys, time
from gymnasium.envs.classic_control import CartPoleEnv
import covey

class Forking(CartPoleEnv):
    child = None

    def step(self, action):
        if Forking.child is None and os.path.exists(sys.argv[1] + "/status.json"):
            Forking.child = os.fork()
            if not Forking.child:
                print(os.getpid(), flush=True)
                time.sleep(300)
                os._exit(0)
        return super().step(action)

small = {"envs_per_actor": 1, "rollout_steps": 8, "steps": 64, "eval_every": 0, "compile": False}
quiet = {"inline": True, "progress": False, "tensorboard": False}
with covey.start("ppo", Forking, **small, **quiet, dir=sys.argv[1]) as run:
    next(iter(run))
    run.save()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def storage(tmp_path):
    return LocalStorage(tmp_path / "run")


@pytest.fixture
def held(storage):
    held = lock.acquire(storage)
    yield held
    held.release()


def test_a_killed_driver_has_failed_and_resumes_though_its_envs_forked_child_lives(tmp_path):
    driver = launch("-c", FORKING, tmp_path, stderr=None)
    with closing(driver.stdout):
        child = psutil.Process(int(driver.stdout.readline()))
    try:
        assert driver.wait(120) == -signal.SIGKILL
        assert covey.status(tmp_path)["state"] == "failed"
        env = "gymnasium.envs.classic_control:CartPoleEnv"
        assert covey.resume(tmp_path, env=env, **QUIET).state == "finished"
        assert alive([child])
    finally:
        child.kill()


def test_the_holders_own_process_sees_the_lock_and_does_not_release_it(fresh, tmp_path):
    with covey.start("ppo", "CartPole-v1", **fresh()) as run:
        shutil.copy(f"{run.dir}/lock", tmp_path / "copy")  # This would release a lock of `lockf`.
        assert covey.status(run.dir)["state"] == "running"
        with pytest.raises(covey.ConfigError, match="Another process is writing"):
            covey.resume(run.dir)
        assert covey.status(run.dir)["state"] == "running"
        with open(f"{run.dir}/lock") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_a_forked_child_neither_owns_the_lock_nor_can_release_it(tmp_path):
    script = """
import os, sys, pathlib
from covey.cluster.rundir import lock, storage
run = storage.LocalStorage(pathlib.Path(sys.argv[1]))
held = lock.acquire(run)
if not os.fork():
    print("child", held.is_lost, flush=True)
    held.release()
    os._exit(0)
os.wait()
print("parent", held.is_lost, lock.is_held(run))
"""
    assert finish(launch("-c", script, tmp_path)).splitlines() == ["child True", "parent False True"]


def test_a_plain_flock_as_version_0_1_takes_it_counts(storage):
    storage.write(lock.LOCK, b"")
    with (storage.root / lock.LOCK).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert lock.is_held(storage)
        with pytest.raises(covey.ConfigError, match="Another process is writing"):
            lock.acquire(storage)
    assert not lock.is_held(storage)


@pytest.mark.parametrize(
    "remove",
    [shutil.rmtree, lambda root: os.remove(root / "lock"), lambda root: root.rename(root.with_name("moved"))],
    ids=["folder deleted", "file deleted", "folder moved"],
)
def test_the_lock_is_lost_with_its_file_and_stays_so_when_a_new_run_takes_the_name(storage, held, remove):
    assert not held.is_lost
    remove(storage.root)
    assert held.is_lost
    newer = lock.acquire(storage)
    assert (held.is_lost, newer.is_lost) == (True, False)
    held.release()
    assert lock.is_held(storage)
    newer.release()
    assert not lock.is_held(storage)


def test_without_flock_a_lease_keeps_one_writer(storage, monkeypatch):
    lock.acquire(storage).release()
    monkeypatch.setattr(lock, "_HAS_FLOCK", False)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    assert not lock.is_held(storage)
    held = lock.acquire(storage)
    assert lock.is_held(storage)
    with pytest.raises(covey.ConfigError, match="Another process is writing"):
        lock.acquire(storage)
    held.release()
    assert not lock.is_held(storage)
