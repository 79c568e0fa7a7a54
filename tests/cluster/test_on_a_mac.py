"""What a run meets on macOS, played on Linux."""

import os
import platform
from types import SimpleNamespace

import pytest

from covey.cluster.hosting.placement import FixedPlacement
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.workers import machine


def test_free_cores_are_counted_without_an_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    run = RunConfig(learner_threads=1, actor_threads=1)
    assert FixedPlacement(run, SimpleNamespace(of_actor={}, learners=1), True).free_resources().cores == 7


@pytest.mark.parametrize(("system", "warns"), [("Darwin", False), ("Linux", True)])
def test_the_gpu_that_ray_declares_for_apple_silicon_is_not_warned_of(monkeypatch, caplog, system, warns):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(machine, "_holds_gpu", lambda: True)
    assert machine.device_for("auto").type == "cpu"
    assert ("not on the GPU" in caplog.text) == warns
