"""Requests, addresses and jobs, as far as they need no cluster."""

import http.server
import re
import socket
import threading

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import covey
from covey.cluster.hosting import joining
from covey.cluster.hosting.connect import cluster_address
from covey.cluster.hosting.resources import demands, shortage, total
from covey.cluster.planning.run_config import RunConfig
from tests.cluster.hosting.loopback_cluster import free_ports
from tests.helpers import QUIET, finish, launch, own_environment


def wanted(has_gpu=False, **settings):
    return demands(RunConfig(**settings), has_gpu)


def test_each_role_has_its_own_resources():
    asked = wanted(
        has_gpu=True,
        actors=3,
        actor_cpus=0.1,
        actor_resources=["sim = 2", "Memory=1.5Gi"],
        shards=2,
        shard_resources=["memory=2e9"],
        learner_resources=["gpu=0.5"],
    )
    assert total(asked) == {"CPU": 1.3, "sim": 6, "memory": 4.5 * 2**30 + 4e9, "GPU": 0.5}


@pytest.mark.parametrize(
    ("device", "has_gpu", "gpus"),
    [("auto", True, 1), ("auto", False, 0), ("cuda", False, 1), ("cpu", True, 0)],
)
def test_the_device_decides_on_a_gpu(device, has_gpu, gpus):
    assert total(wanted(has_gpu, device=device)).get("GPU", 0) == gpus


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"actor_resources": [pair]}, "write NAME=AMOUNT")
            for pair in ("GPU", "=1", "GPU=", "GPU=0", "GPU=-1", "GPU=nan", "GPU=inf", "GPU=1k", "memory=4X")
        ),
        ({"actor_resources": ["cpu=2"]}, "set with actor_cpus"),
        ({"actor_resources": ["GPU=1", "gpu=1"]}, "GPU twice"),
        ({"learner_resources": ["GPU=1.5"]}, "whole number"),
        ({"learner_resources": ["GPU=1"], "device": "cpu"}, "no effect"),
        ({"actor_cpus": 1e-6}, "actor_cpus"),
        ({"shard_cpus": 1}, "no effect without a replay"),
        ({"address": "http://me:hunter2@head:8265"}, "covey submit"),
        ({"address": "ray://head:10001"}, "covey submit"),
        ({"address": "me:hunter2@head:6379"}, "HOST:PORT"),
        ({"address": "head"}, "HOST:PORT"),
        ({"address": "head:99999"}, "HOST:PORT"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(covey.ConfigError, match=message) as refusal:
        covey.train("ppo", "CartPole-v1", dir=tmp_path / "run", **QUIET, **settings)
    assert "hunter2" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "nodes", "message"),
    [
        ({"actors": 29, "actor_cpus": 0.1, "learner_cpus": 0.1}, [{"CPU": 1}, {"CPU": 2}], None),
        ({"actors": 3}, [{"CPU": 3}], r"needs 4 CPUs, .* has 3 \(3 for 3 actors, 1 for the learner\)"),
        ({"actors": 3, "actor_cpus": 2}, [{"CPU": 3}, {"CPU": 3}, {"CPU": 1}], "has 3, and .* room for 2"),
        ({"device": "cuda"}, [{"CPU": 8}, {"GPU": 1}], "needs 1 CPU and 1 GPU on one node"),
        ({"actor_resources": ["simulater=1"]}, [{"CPU": 2, "simulator": 1}], "Did you mean 'simulator'"),
        ({"learner_resources": ["memory=4Gi"]}, [{"CPU": 2, "memory": 2**30}], "4.0 GiB.* has 1.0 GiB"),
    ],
)
def test_a_shortage_says_what_is_needed_and_what_there_is(settings, nodes, message):
    lack = shortage(wanted(**settings), nodes)
    assert re.search(message, lack) if message else lack is None


def test_ray_address_counts_only_in_a_job(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert cluster_address(RunConfig()) is None
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert cluster_address(RunConfig()) == cluster_address(RunConfig(address="old:6379")) == "head:6379"


def test_a_closed_port_is_refused_and_leaves_no_folder(tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    process = launch("-m", "covey", "train", "ppo", "CartPole-v1", "--address", address, cwd=tmp_path)
    assert f"Cannot join the Ray cluster at {address}" in finish(process, timeout=100)
    assert process.returncode == 2
    assert list(tmp_path.iterdir()) == []


def test_so_is_a_port_that_stays_silent_or_is_not_rays(monkeypatch):
    monkeypatch.setattr(joining, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError):
        joining._require_reachable(f"127.0.0.1:{silent.getsockname()[1]}")
    monkeypatch.undo()
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        with pytest.raises(ConnectionError, match="not Ray's own port"):
            joining._require_reachable(f"127.0.0.1:{web.server_port}")


@pytest.mark.slow
def test_a_stray_ray_address_is_not_joined_and_a_clusters_resources_run_here(tmp_path):
    stray = own_environment() | {"RAY_ADDRESS": f"127.0.0.1:{free_ports(1)[0]}"}
    words = ["train", "ppo", "CartPole-v1", "--steps", 1, "--actor-resources", "simulator=1"]
    process = launch("-m", "covey", *words, cwd=tmp_path, env=stray)
    output = finish(process)
    assert process.returncode == 0, output
    assert "RAY_ADDRESS is set, but this run stays on this machine" in output


@pytest.mark.slow
def test_a_run_inside_a_placement_group_keeps_to_that_group(shared_ray, tmp_path):
    @ray.remote(num_cpus=0)
    def trial(actors):
        settings = {"steps": 1, "eval_every": 0, "progress": False, "tensorboard": False, "device": "cpu"}
        return covey.train("ppo", "CartPole-v1", actors=actors, dir=tmp_path / "run", **settings).state

    group = ray.util.placement_group([{"CPU": 7}])  # It leaves too little for a group of the run's own.
    inside = trial.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0, True))
    try:
        with pytest.raises(covey.ConfigError, match=r"needs 8 CPUs.*has 7 in the caller's placement group"):
            ray.get(inside.remote(7), timeout=200)
        assert ray.get(inside.remote(1), timeout=300) == "finished"
    finally:
        ray.util.remove_placement_group(group)
