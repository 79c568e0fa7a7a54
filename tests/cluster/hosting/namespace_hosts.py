"""Real hosts on this machine, each with its own network stack, name, processes, /tmp and home.

They are joined by a bridge in one more network namespace, and none has a route to anywhere else. A namespace
lasts as long as a pipe from this process, so nothing outlives even a killed test.
"""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from covey.cluster.hosting.local_ray import private_settings
from covey.cluster.hosting.ray_internals import BOOTSTRAP_FILE
from tests.helpers import ROOT, alive, own_environment, wait_until

SUBNET = "192.0.2."  # Reserved for examples.
_OWN = ["--mount", "--uts", "--pid"]
_SHAPE = "root tbf rate {}mbit burst 64kb latency 50ms"
# Ray gives a host up after 20 s, and the host gives up on its head, where each would take a minute.
_HASTE = {"RAY_health_check_timeout_ms": "3000", "RAY_health_check_period_ms": "1000"}
_HASTE |= {"RAY_gcs_rpc_server_reconnect_timeout_s": "20"}


def why_no_hosts():
    """None where they can be made."""
    if missing := [name for name in ("unshare", "nsenter", "ip", "tc") if not shutil.which(name)]:
        return f"needs {' and '.join(missing)}, from util-linux and iproute2"
    trial = f"ip link add type veth; ip link add b0 type bridge; tc qdisc add dev b0 {_SHAPE.format(1)}"
    command = ["unshare", "--net", *_OWN, "--fork", "--mount-proc", "sh", "-ec", trial]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return f"needs root, namespaces, veth, bridge and tbf: {done.stderr.strip()}" if done.returncode else None


class _Namespace:
    def __init__(self, stack, environment, setup="true", own=()):
        self.environment = environment
        forking = ["--fork", "--mount-proc", "--kill-child"] if own else []
        holding = ["unshare", "--net", *own, *forking, "bash", "-ec", f"{setup}; echo up; read"]
        self._holder = stack.enter_context(
            subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self.pid = self._holder.pid
        # Until then, a command meant for this network would reach the machine's own.
        assert self._holder.stdout.readline() == "up\n"
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._network != os.readlink("/proc/self/ns/net")
        inner = ["--mount", "--uts", f"--pid=/proc/{self.pid}/ns/pid_for_children"] if own else []
        self._enter = ["nsenter", f"--target={self.pid}", "--net", *inner, "env", "--chdir=/tmp"]

    def command(self, *words):
        return [*self._enter, *map(str, words)]

    def run(self, *words):
        done = subprocess.run(
            self.command(*words), env=self.environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def configure(self, *lines):
        return self.run("sh", "-ec", "; ".join(lines))

    def processes(self):
        """All but those that keep the namespace open."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.NoSuchProcess):  # It has just ended.
                is_holder = self.pid in (process.pid, process.ppid())
                if not is_holder and os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                    found.append(process)
        return found


class Host(_Namespace):
    """What it calls /tmp, which is also its home and working directory, is `disk` here."""

    def __init__(self, stack, environment, switch, number, disk, shared):
        self.name, self.address = f"host{number}", f"{SUBNET}{number + 1}"
        self.disk, self._switch, self._started, self.ray = disk, switch, [], None
        disk.mkdir(parents=True)
        (disk / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{SUBNET}{n + 1} host{n}\n" for n in range(254))
        )
        (disk / BOOTSTRAP_FILE).write_text("{}")
        setup = [["hostname", self.name], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        setup += [["mount", "--bind", disk / "hosts", "/etc/hosts"]]
        setup += [["mount", "--bind", os.devnull, "/etc/resolv.conf"]] * Path("/etc/resolv.conf").exists()
        for kept in map(Path, (ROOT, sys.prefix, sys.base_prefix, *shared)):
            if kept.is_relative_to("/tmp"):
                (place := disk / kept.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                setup += [["mount", "--bind", kept, place]]
        setup += [["mount", "--rbind", disk, "/tmp"]]
        stack.callback(lambda: [process.wait(60) for process in self._started])
        super().__init__(stack, environment, "; ".join(shlex.join(map(str, one)) for one in setup), _OWN)
        switch.configure(
            f"ip link add {self.name} type veth peer name eth0 netns {self.pid}",
            f"ip link set {self.name} master switch up",
        )
        self.configure("ip link set lo up", f"ip addr add {self.address}/24 dev eth0", "ip link set eth0 up")

    def start(self, *words):
        """In the background. Its `log` grows as it runs, and its one child is the program."""
        log = self.disk / f"{len(self._started)}.log"
        # Linux shares the processor out by session, so one host's work does not starve another's.
        options = {"env": self.environment, "stdin": subprocess.DEVNULL, "start_new_session": True}
        with log.open("w") as file:
            process = subprocess.Popen(self.command(*words), stdout=file, stderr=file, **options)
        process.log = log
        self._started.append(process)
        return process

    def start_ray(self, head, cpus):
        """It waits. A raylet gives its agents only 15 s, too little for several starts on a busy machine."""
        role = ["--head", "--include-dashboard=false", "--no-monitor"]
        role = role if head is self else [f"--address={head.address}:6379"]
        sizes = [f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={300 * 2**20}"]
        own = [f"--node-ip-address={self.address}", "--include-log-monitor=false", "--block"]
        self.ray = self.start(sys.executable, "-m", "ray.scripts.scripts", "start", *role, *sizes, *own)
        said(self.ray, "Ray runtime started")

    def cut(self):
        """At the switch, so that nobody is told."""
        self._switch.configure(f"ip link set {self.name} nomaster")

    def reconnect(self):
        self._switch.configure(f"ip link set {self.name} master switch")

    def limit(self, megabits):
        """In each direction. None lifts the limit."""
        for side, device in ((self._switch, self.name), (self, "eth0")):
            how = f"add dev {device} {_SHAPE.format(megabits)}" if megabits else f"del dev {device} root"
            side.configure(f"tc qdisc {how}")

    def traffic(self):
        """The limit's counters, such as `bytes` and `overlimits`, for what comes in and what goes out."""
        sides = ((self._switch, self.name), (self, "eth0"))
        return [json.loads(side.configure(f"tc -s -j qdisc show dev {device}"))[0] for side, device in sides]


class Network:
    """`hosts` share the installed software and the `shared` folders. `variables` are set on them all."""

    def __init__(self, folder, count, shared=(), **variables):
        environment = {
            **own_environment(),
            **dict.fromkeys(("HOME", "TMPDIR"), "/tmp"),
            "XDG_STATE_HOME": "/tmp/state",  # Its folder `covey` would shadow an editable install.
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONUNBUFFERED": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            **variables,
        }
        with ExitStack() as stack:
            switch = _Namespace(stack, environment)
            switch.configure("ip link add switch type bridge", "ip link set switch up")
            self.hosts = [
                Host(stack, environment, switch, number, Path(folder, f"host{number}"), shared)
                for number in range(count)
            ]
            self._stack = stack.pop_all()

    def close(self):
        left = [process for host in self.hosts for process in host.processes()]
        self._stack.close()
        wait_until(lambda: not alive(left), timeout=30)


def ray_variables():
    """For hosts that `start_ray`: a token, and no word to anyone else."""
    lean = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
    lean |= {"RAY_enable_metrics_collection": "0"}
    return private_settings("/tmp") | lean | _HASTE | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


def workers_on(hosts):
    listed = psutil.process_iter(["cmdline"])
    workers = {one for one in listed if "".join(one.info["cmdline"] or ()).startswith("ray::Worker")}
    return [process for host in hosts for process in host.processes() if process in workers]


def said(process, text):
    """Waits until a process that a host has started prints this."""

    def look():
        has_ended, output = process.poll() is not None, process.log.read_text()
        assert text in output or not has_ended, output
        return text in output

    wait_until(look, timeout=180)
