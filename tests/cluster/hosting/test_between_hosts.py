"""Covey on three hosts with no shared disk, whose links fail: a head without CPUs, and two with two each."""

import signal
import sys
import time
from contextlib import closing

import psutil
import pytest

import covey
from tests.cluster.hosting.namespace_hosts import Network, ray_variables, said, why_no_hosts, workers_on
from tests.helpers import FULL_DQN, FULL_PPO, flags, status_once, wait_until

pytestmark = pytest.mark.slow

LEAN = {"anneal_steps": 10**6, "compile": False, "eval_every": 0, "checkpoint_every": 500}
DQN = FULL_DQN | LEAN
SAC = {"algorithm": "sac", "env": "Pendulum-v1", "preset": "off", "hidden": [16], "seed": 1}
SAC |= {"actors": 2, "warmup_steps": 200, "batch_size": 32, "samples_per_insert": 2}
ENDLESS = {"steps": 10**9}

WIDE = """
import gymnasium as gym, numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

class Wide(CartPoleEnv):
    "An observation is 16 KB of noise, which no codec would shrink."

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 1, (4096,))

    def reset(self, **arguments):
        super().reset(**arguments)
        return self.np_random.random(4096, np.float32), {}

    def step(self, action):
        return self.np_random.random(4096, np.float32), *super().step(action)[1:]
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if reason := why_no_hosts():
        pytest.skip(reason)
    with closing(Network(tmp_path_factory.mktemp("hosts"), 3, **ray_variables())) as network:
        head = network.hosts[0]
        head.start_ray(head, cpus=0)
        yield network


@pytest.fixture
def hosts(network):
    rejoin(network.hosts)
    return network.hosts


def rejoin(hosts):
    """Ray ends on a host that was given up. Here it is started again, as a service manager would."""
    head, *others = hosts
    for host in others:
        host.reconnect()
        if not host.ray or host.ray.poll() is not None:
            host.start_ray(head, cpus=2)


@pytest.fixture
def start(hosts, tmp_path):
    """Starts a run on the head. Only that host has its `folder`."""
    head, drivers = hosts[0], []

    def start(settings):
        words = [*flags(settings), "--no-tensorboard", "--dir", tmp_path.name]
        drivers.append(head.start(sys.executable, "-m", "covey", "train", *words, "--address", "host0:6379"))
        drivers[-1].folder = head.disk / tmp_path.name
        said(drivers[-1], "The learner runs on")
        return drivers[-1]

    yield start
    for driver in drivers:
        if driver.poll() is None:
            send(driver, signal.SIGKILL)


def send(driver, number):
    psutil.Process(driver.pid).children()[0].send_signal(number)


def names_in(status, role=None):
    return {one["node"].partition("/")[0] for one in status["workers"] if role in (None, one["role"])}


def training_on(driver, *hosts):
    """The status once the run has trained for a while on just these hosts."""
    steps = status_once(driver.folder, lambda status: names_in(status) == {one.name for one in hosts})[
        "steps"
    ]
    return status_once(driver.folder, lambda status: status["steps"] > steps + 700 and status["checkpoints"])


def learners_host(hosts, status):
    return next(host for host in hosts if {host.name} == names_in(status, "learner"))


def ended_exactly(driver, hosts, train, settings):
    """Stops an endless run. Returns its status."""
    if is_endless := settings["steps"] == ENDLESS["steps"]:
        assert workers_on(hosts)
        send(driver, signal.SIGTERM)
    assert driver.wait(180) == (128 + signal.SIGTERM if is_endless else 0), driver.log.read_text()
    status = covey.status(driver.folder)
    assert status["exact"], status["inexact_because"]
    assert status["weights_sha256"] == train(**settings | {"steps": status["steps"]}).weights_sha256
    assert not any((host.disk / driver.folder.name).exists() for host in hosts[1:])
    wait_until(lambda: not workers_on(hosts))
    return status


def test_a_link_of_100_megabits_costs_only_time(hosts, start, train):
    head, slow, _ = hosts
    (head.disk / "wide.py").write_text(WIDE)
    settings = DQN | {"env": "wide.py:Wide", "hidden": [16], "steps": 1_500}
    slow.limit(100)
    try:
        local = settings | {"env": f"{head.disk}/wide.py:Wide"}
        status = ended_exactly(start(settings), hosts, train, local)
        traffic = slow.traffic()
    finally:
        slow.limit(None)
    assert status["recoveries"] == 0
    assert sum(way["bytes"] for way in traffic) > 30e6 and all(way["overlimits"] for way in traffic)


def test_a_run_waits_out_a_short_cut_and_spreads_again_after_a_long_one(hosts, start, train):
    driver = start(DQN | ENDLESS)
    steady = learners_host(hosts, training_on(driver, *hosts[1:]))
    [flaky] = set(hosts[1:]) - {steady}

    flaky.cut()
    time.sleep(2)
    steps = covey.status(driver.folder)["steps"]
    time.sleep(3)
    assert covey.status(driver.folder)["steps"] == steps
    flaky.reconnect()
    assert training_on(driver, steady, flaky)["recoveries"] == 0

    flaky.cut()
    said(driver, "Rolling back")
    flaky.reconnect()  # Its workers are still there, with calls from before the rollback.
    training_on(driver, steady)
    flaky.ray.wait(120)
    rejoin(hosts)
    training_on(driver, steady, flaky)
    assert ended_exactly(driver, hosts, train, DQN | ENDLESS)["recoveries"] == 1, driver.log.read_text()


@pytest.mark.parametrize("settings", [FULL_DQN, FULL_PPO, SAC], ids=["dqn", "ppo", "sac"])
def test_learners_on_two_hosts_outlive_a_cut_between_them(hosts, start, train, settings):
    settings = settings | LEAN | ENDLESS | {"learners": 4}
    driver = start(settings | {"learner_processes": 2, "learner_cpus": 0})
    _, steady, flaky = hosts
    assert names_in(training_on(driver, steady, flaky), "learner") == {steady.name, flaky.name}
    flaky.cut()
    said(driver, "Rolling back")
    training_on(driver, steady)
    flaky.reconnect()  # Only now does its Ray hear that it was given up.
    flaky.ray.wait(120)
    assert ended_exactly(driver, hosts, train, settings)["recoveries"] == 1, driver.log.read_text()
