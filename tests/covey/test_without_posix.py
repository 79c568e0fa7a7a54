"""Covey is imported, and a policy is loaded, in a Python that lacks what Windows lacks."""

import json

import numpy as np

import covey
from tests.helpers import finish, launch

SCRIPT = """
import sys
# Libraries choose their own way by sys.platform, so they load while all is still there.
import cloudpickle, gymnasium, numpy, psutil, pyarrow.fs, pyarrow.parquet, rich.live, safetensors.torch, torch
import os, signal, socket

for module in ("fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"):
    sys.modules[module] = None
missing = {
    os: "fork forkpty register_at_fork sched_getaffinity sched_setaffinity getuid geteuid getgid getpgid "
    "killpg setsid setpgid nice uname sysconf statvfs getloadavg mkfifo pread pwrite lockf fdatasync wait "
    "O_DIRECTORY O_NOFOLLOW O_CLOEXEC O_NONBLOCK WNOHANG",
    signal: "SIGKILL SIGHUP SIGQUIT SIGPIPE SIGALRM SIGCHLD SIGSTOP SIGCONT SIGUSR1 SIGUSR2 SIGWINCH "
    "alarm pause setitimer pthread_kill pthread_sigmask",
    socket: "AF_UNIX",
}
for module, names in missing.items():
    for name in names.split():
        delattr(module, name)

import covey, covey.cli, covey.extend, covey.serve
for module in (covey, covey.extend, covey.serve):
    for name in module.__all__:
        getattr(module, name)
run = sys.argv[1]
assert covey.status(run)["state"] == "finished"
assert covey.cli.main(["eval", run, "--episodes", "1"]) == 0
seen = numpy.linspace(-1, 1, 80, dtype="float32").reshape(20, 4)
for place in (run, run + "/policy.safetensors"):
    policy = covey.load_policy(place)
    print([int(policy.act(observation)) for observation in seen])
"""


def test_covey_imports_and_a_policy_acts_without_the_posix_modules(train):
    folder = train("ppo", "CartPole-v1", steps=1).dir
    process = launch("-c", SCRIPT, folder)
    output = finish(process)
    assert process.returncode == 0, output
    policy = covey.load_policy(folder)
    seen = np.linspace(-1, 1, 80, dtype="float32").reshape(20, 4)
    expected = [int(policy.act(observation)) for observation in seen]
    assert [json.loads(line) for line in output.splitlines()[-2:]] == [expected] * 2
