"""The files in deploy/ are validated here, and not run."""

import json
import os
import shlex
import tomllib
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from covey.cli import submitting
from covey.cluster.hosting.resources import demands, shortage
from covey.cluster.planning.run_config import RunConfig
from tests.helpers import ROOT

RAYJOB = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())


def closed(schema):
    """Kubernetes' schemas let a misspelt field pass."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    is_record = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | inner if is_record else inner


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text())
    launcher = yaml.safe_load((ROOT / "deploy/cluster.yaml").read_text())
    jsonschema.validate(launcher, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(launcher | {"max_worker": 1}, schema)


@pytest.mark.skipif(
    "RAYJOB_SCHEMA" not in os.environ, reason="needs RAYJOB_SCHEMA, the path of KubeRay's schema"
)
def test_the_rayjob_fits_kuberays_schema():
    schema = closed(json.loads(Path(os.environ["RAYJOB_SCHEMA"]).read_text()))
    jsonschema.validate(RAYJOB, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(RAYJOB | {"spec": RAYJOB["spec"] | {"backofLimit": 1}}, schema)


def test_the_rayjobs_command_is_valid_resumes_and_fits_its_cluster():
    settings = submitting._checked(shlex.split(RAYJOB["spec"]["entrypoint"])[1:])
    assert settings["resume"]
    assert "://" in settings["dir"]
    cluster = RAYJOB["spec"]["rayClusterSpec"]
    nodes = []
    for group in cluster["workerGroupSpecs"]:
        gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0)
        nodes += [{"CPU": int(group["rayStartParams"]["num-cpus"]), "GPU": int(gpus)}] * group["replicas"]
    run = RunConfig(**{name: value for name, value in settings.items() if name in RunConfig.model_fields})
    assert shortage(demands(run, cluster_has_gpu=True), nodes) is None
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().splitlines()


def test_the_image_is_given_all_that_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]}
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert let_in == needed | {"pyproject.toml", "constraints.txt"}
