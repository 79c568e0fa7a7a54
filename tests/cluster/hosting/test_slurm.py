"""deploy/slurm.sh under a real Slurm, on two hosts that share one folder."""

import shutil
from contextlib import closing

import pytest

import covey
from tests.cluster.hosting.namespace_hosts import Network, why_no_hosts
from tests.helpers import FULL_DQN, ROOT, flags, status_once, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmd"), reason="needs slurmctld, slurmd and slurm-client"),
]

ENDLESS = FULL_DQN | {"steps": 10**9, "anneal_steps": 10**6, "compile": False, "eval_every": 0}
CONFIG = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
KillWait=10
StateSaveLocation=/tmp/controller
SlurmdSpoolDir=/tmp/spool
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
NodeName=host[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def shared(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    (folder / "slurm.conf").write_text(CONFIG)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # The other kind needs systemd.
    return folder


@pytest.fixture
def hosts(tmp_path, shared):
    if reason := why_no_hosts():
        pytest.skip(reason)
    with closing(Network(tmp_path, 2, [shared], SLURM_CONF=str(shared / "slurm.conf"))) as network:
        login = network.hosts[0]
        login.start("slurmctld", "-D")
        for host in network.hosts:
            host.start("slurmd", "-D")
        wait_until(lambda: login.run("sinfo", "-hNo", "%t").split() == ["idle", "idle"])
        yield network.hosts


def test_a_job_requeues_itself_and_ends_with_the_bits_of_an_unbroken_run(hosts, shared, train):
    slurm, folder, log = hosts[0].run, shared / "run", shared / "job.log"
    words = [*flags(ENDLESS), "--no-tensorboard", "--dir", folder]
    job = slurm("sbatch", "--parsable", "-N2", "-o", log, ROOT / "deploy/slurm.sh", *words).strip()

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", job, "-o", "%T").strip()

    def train_beyond(steps, starts):
        def has_started():
            assert state() in ("PENDING", "RUNNING"), log.read_text()
            return log.exists() and log.read_text().count("The learner runs on") == starts

        wait_until(has_started, timeout=240)
        status = status_once(folder, lambda status: status["steps"] > steps and status["workers"])
        assert {worker["node"].partition("/")[0] for worker in status["workers"]} == {"host0", "host1"}

    def warn():
        """As Slurm does when the job's time is nearly up. Returns the steps of the checkpoint."""
        slurm("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: state() == "PENDING")
        status = covey.status(folder)
        assert status["state"] == "stopped", log.read_text()
        return status["steps"]

    train_beyond(700, starts=1)
    steps = warn()
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # Or it is held for two minutes.
    train_beyond(steps + 700, starts=2)
    steps = warn()
    slurm("scancel", job)

    status = covey.status(folder)
    assert status["exact"], status["inexact_because"]
    assert status["weights_sha256"] == train(**ENDLESS | {"steps": steps}).weights_sha256
    assert not [one for host in hosts for one in host.processes() if "ray" in one.name()]
