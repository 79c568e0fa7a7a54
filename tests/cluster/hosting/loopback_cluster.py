"""A real Ray cluster of several nodes on this machine: loopback only, behind a token, gone afterwards."""

import json
import os
import shutil
import site
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import psutil

from covey.cluster.hosting.local_ray import janitor_of, private_folder, private_settings
from tests.helpers import alive, launch, own_environment, wait_until


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Node:
    """Each has a folder of its own, so a job's files lie at another path on every node."""

    def __init__(self, environment, settings):
        self.folder, self._stack = private_folder(), ExitStack()
        self._tell_janitor = self._stack.enter_context(janitor_of(self.folder))
        self._log = Path(self.folder, "start.log")
        settings |= {"temp_dir": self.folder, "object_store_memory": 150 * 2**20}
        settings |= {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0}
        settings |= {"dashboard_agent_listen_port": free_ports(1)[0], "include_log_monitor": False}
        if settings.get("num_gpus"):  # Ray wants one listed. No machine has this one.
            environment = environment | {"CUDA_VISIBLE_DEVICES": "99"}
        script = Path(__file__).with_name("node_script.py")
        with self._log.open("w") as log:
            self._process = launch(script, json.dumps(settings), env=environment, stdout=log, cwd=self.folder)
        self._tell_janitor()

    def await_start(self):
        def has_started():
            assert self._process.poll() is None, self._log.read_text()
            return "The node is up" in self._log.read_text()

        wait_until(has_started, timeout=180)
        self._tell_janitor()

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def remove(self):
        """As a power cut would."""
        family = self.processes() if self._process.poll() is None else []
        self._tell_janitor()
        self._stack.close()
        self._process.wait(30)
        wait_until(lambda: not alive(family), timeout=30)


class LoopbackCluster:
    """The head declares no CPUs."""

    def __init__(self):
        self._home = private_folder()
        port, dashboard = free_ports(2)
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        self._head = {"gcs_server_port": port, "dashboard_port": dashboard, "include_dashboard": True}
        self.environment = {
            **own_environment(),
            **private_settings(self._home),
            "HOME": self._home,
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONUNBUFFERED": "1",
            "PYTHONHASHSEED": "random",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self.token = self.environment["RAY_AUTH_TOKEN"]
        self.nodes = []

    def start(self, workers, cpus):
        self._start(self._head | {"num_cpus": 0, "num_gpus": 0}).await_start()
        for node in [self._start_worker(cpus) for _ in range(workers)]:
            node.await_start()

    def _start(self, settings):
        self.nodes.append(Node(self.environment, settings))
        return self.nodes[-1]

    def _start_worker(self, cpus, gpus=0, **resources):
        return self._start(
            {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus, "resources": resources}
        )

    def add(self, cpus, **more):
        node = self._start_worker(cpus, **more)
        node.await_start()
        return node

    def remove(self, node):
        self.nodes.remove(node)
        node.remove()

    def retire(self, node):
        """Also waits until Ray has noticed, so that the next test does not plan with that node."""

        def living():
            listed = self.ask("/api/v0/nodes")["data"]["result"]["result"]
            return sum(each["state"] == "ALIVE" for each in listed)

        self.remove(node)
        wait_until(lambda: living() == len(self.nodes))

    def node_of(self, worker):
        [node] = [node for node in self.nodes if worker["pid"] in {each.pid for each in node.processes()}]
        return node

    def ask(self, path):
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {self.token}"})
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)

    def ray(self, *words, **options):
        options = {"env": self.environment, "text": True, "timeout": 300, **options}
        command = [sys.executable, "-m", "ray.scripts.scripts", *map(str, words)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

    def close(self):
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._home)
            for node in self.nodes:
                stack.callback(node.remove)
