"""Ray's private API is used in one module, and covey copes when any of it has gone."""

import ast
import importlib.util
import os
import re
import sys
from types import SimpleNamespace

import pytest
import ray

import covey
from covey.cluster.hosting import job, ray_internals, reservation
from covey.cluster.hosting.local_ray import environment, local_ray
from tests.helpers import ROOT

PRIVATE = re.compile(
    r"\bray(\.\w+)*\.(_(?!_version__)\w|dashboard\b)|\b(_raylet|__ray_\w+__|_system_config|_do_request)\b"
)


def private_uses(source):
    """In imports, attributes, keywords, definitions and strings."""
    for node in ast.walk(ast.parse(source)):
        words = []
        if isinstance(node, ast.ImportFrom):
            words = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import | ast.Attribute | ast.Constant):
            words = [ast.unparse(node)]
        elif isinstance(node, ast.FunctionDef):
            words = [node.name]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("ray."):
            words = [f"ray.{keyword.arg}" for keyword in node.keywords]
        yield from filter(PRIVATE.search, words)


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.state",
        "from ray import _raylet",
        "from ray.dashboard.modules.job import common",
        "ray.util._hidden()",
        "actor.__ray_call__.remote()",
        "ray.init(_temp_dir='a')",
        "import_module('ray._common.utils')",
        "class Client(Base):\n def _do_request(self): ...",
    ],
)
def test_the_search_finds_each_kind_of_private_use(source):
    assert list(private_uses(source))


def test_no_other_module_uses_rays_private_api():
    folders = ("actors", "cluster", "covey", "examples", "learners")
    files = {file.resolve() for folder in folders for file in (ROOT / folder).rglob("*.py")}
    assert [file.name for file in files if any(private_uses(file.read_text()))] == ["ray_internals.py"]


@pytest.fixture
def changed_ray(monkeypatch):
    """A Ray that has renamed all of its private names. It must not be started."""
    monkeypatch.setattr(ray_internals, "_private", lambda name: None)
    monkeypatch.setattr(ray_internals, "_first_token", None)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")


def test_a_ray_that_was_imported_too_early_to_be_confined_is_refused(changed_ray, fresh):
    settings, before = fresh(inline=False), dict(os.environ)
    with pytest.raises(covey.ConfigError, match=r"imported before.*loopback.*--inline"):
        covey.train("ppo", "CartPole-v1", **settings)
    assert not settings["dir"].exists()
    assert [name for name in os.environ.keys() - before.keys() if name.startswith("RAY_")] == []


def test_a_second_private_ray_keeps_the_token_that_ray_has_read(changed_ray, monkeypatch):
    monkeypatch.setattr(ray_internals, "_first_token", "first")
    with environment({"RAY_AUTH_TOKEN": "second"}):
        ray_internals.load_private_settings()
        assert os.environ["RAY_AUTH_TOKEN"] == "first"


def test_a_ray_that_would_not_keep_to_loopback_is_refused(changed_ray, monkeypatch):
    monkeypatch.setattr(ray_internals, "_first_token", "first")
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    with pytest.raises(covey.ConfigError, match=r"would listen on 192\.0\.2\.1"), local_ray(1):
        pass


def test_the_api_server_may_start_only_while_a_file_keeps_it_from_cloud_metadata(changed_ray, monkeypatch):
    with ray_internals.starting_privately():
        pass
    monkeypatch.setattr(ray_internals, "_first_token", "first")
    monkeypatch.setattr(ray_internals, "BOOTSTRAP_FILE", "a_file_that_ray_does_not_read.yaml")
    with pytest.raises(covey.ConfigError, match="cloud metadata"), local_ray(1):
        pass


def test_the_installed_ray_needs_no_fallback(caplog):
    caplog.set_level("DEBUG", "covey")
    node = sys.modules["ray._private.node"].Node
    starter = node.start_api_server
    with ray_internals.starting_privately(), ray_internals.without_death_notices():
        assert node.start_api_server is not starter
    assert node.start_api_server is starter
    with ray_internals.running_tune({}):
        assert ray_internals.reload_settings()
    assert caplog.messages == []


def test_workers_import_nothing_from_a_current_folder_that_is_off_the_drivers_path(tmp_path, monkeypatch):
    (tmp_path / "received.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [os.path.realpath(folder) for folder in sys.path if folder])
    look = ray.remote(lambda: (os.getcwd(), importlib.util.find_spec("received")))
    with local_ray(1):
        assert ray.get(look.remote(), timeout=120) == (str(tmp_path), None)


def test_a_name_that_ray_lacks_is_left_alone(caplog):
    caplog.set_level("DEBUG", "covey")
    with ray_internals._replaced("ray.util.renamed", 1) as is_replaced:
        assert not is_replaced and not hasattr(ray.util, "renamed") and "no ray.util.renamed" in caplog.text


def test_a_job_that_cannot_ask_for_time_to_stop_names_the_variable(changed_ray, monkeypatch, caplog):
    monkeypatch.setenv(ray_internals.JOB_CONFIG, '{"metadata": {"job_submission_id": "a"}}')
    job.ask_for_time_to_stop()
    assert f"Set {job.STOP_WAIT}" in caplog.text


@pytest.mark.parametrize(
    ("free", "message"), [(1, "needs 2 CPUs, and the cluster has 1 free"), (2, "do not fit together on the")]
)
def test_a_full_cluster_is_described_by_its_total(changed_ray, monkeypatch, free, message):
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": free})
    monkeypatch.setattr(reservation, "usable_nodes", lambda: {"node": {"CPU": 8}})
    monkeypatch.setattr(reservation, "RELEASE_SECONDS", 0)
    monkeypatch.setattr(reservation, "PLACING_SECONDS", 0)
    run, unplaced = reservation.RunConfig(), SimpleNamespace(wait=lambda seconds: False)
    with pytest.raises(covey.ConfigError, match=message):
        reservation._await(unplaced, reservation.demands(run, False), run)
