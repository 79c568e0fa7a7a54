"""What one step of an env costs."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.helpers import finish, launch

TIMED = """
import time
from gymnasium.envs.classic_control import CartPoleEnv
from covey.actors.collect.timing import time_env
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import probe
from covey.actors.envs.source import EnvSource

class Computes(CartPoleEnv):
    def step(self, action):
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass
        return super().step(action)

found = probe(EnvSource.find(Computes, {}))
print("ready", flush=True)
input()
print(time_env(EnvRecipe(found.source, found.spaces), 1)[0].core_share)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a thread has waited for a core")
def test_an_env_that_queues_for_a_busy_core_is_not_taken_for_one_that_waits():
    with ExitStack() as stack:
        timed = stack.enter_context(launch("-c", TIMED, stdin=subprocess.PIPE))
        stack.callback(timed.kill)
        assert timed.stdout.readline() == "ready\n"
        rivals = [stack.enter_context(launch("-S", "-c", "while True: pass")) for _ in range(3)]
        for rival in rivals:
            stack.callback(rival.kill)
        for process in (timed, *rivals):
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
        print(file=timed.stdin, flush=True)
        assert float(finish(timed)) > 0.7  # It gets a quarter of the core.
