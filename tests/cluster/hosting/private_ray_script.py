"""A user's script, which trains on covey's private Ray and prints what can be seen of that from outside."""

import os
import subprocess
import sys

import gymnasium as gym
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

import covey
from covey.cluster.hosting import local_ray, ray_internals


class Mine(CartPoleEnv):
    pass


if sys.argv[2] == "without its private API":
    ray_internals._private = lambda name: None
    with local_ray.local_ray(cpus=0):  # So the run's Ray is the second of this process.
        pass
import ray  # noqa: E402  Before the run can prepare for it.

gym.register("Mine-v0", entry_point="__main__:Mine", max_episode_steps=50)
before = dict(os.environ)
with covey.start("dqn", "Mine-v0", actors=3, steps=500, warmup_steps=100, dir=sys.argv[1]) as run:
    family = psutil.Process().children(recursive=True)
    sockets = [socket for process in [psutil.Process(), *family] for socket in process.net_connections()]
    print("listening:", *(socket.laddr.ip for socket in sockets if socket.status == "LISTEN"))
    address = ray.get_runtime_context().gcs_address
    ask = f"import ray; ray._raylet.GcsClient({address!r}).internal_kv_keys(b'', None, 5)"
    for name, token in (("right", os.environ["RAY_AUTH_TOKEN"]), ("wrong", "0" * 64)):
        asked = subprocess.run(
            [sys.executable, "-c", ask],
            env={**os.environ, "RAY_AUTH_TOKEN": token},
            capture_output=True,
            timeout=120,
        )
        print(name, "token:", "refused" if b"Authentication" in asked.stderr else asked.returncode)
    list(run)
print("left:", [process for process in family if process.is_running() and process.status() != "zombie"])
print(
    "changed:",
    [name for name in ("HOME", "RAY_AUTH_TOKEN", "RAY_TMPDIR") if os.environ.get(name) != before.get(name)],
)
