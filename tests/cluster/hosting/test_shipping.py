"""What a cluster gets of covey itself."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

from covey.cluster.hosting.submission.shipping import stage_covey
from tests.covey.test_submit import write


def test_only_the_source_and_the_presets_of_a_checkout_are_shipped(tmp_path, monkeypatch):
    ours = {"__init__.py", "py.typed", "cli/__init__.py", "presets/ppo/taxi.toml"}
    write(tmp_path / "covey", *ours, ".env", "secrets.toml", "cli/key.pem", "runs/a/config.toml")
    parts = {f"{part}/__init__.py" for part in ("actors", "learners", "cluster")}
    write(tmp_path, *parts, "cluster/.netrc")

    def find_spec(name):
        return SimpleNamespace(origin=tmp_path / name.rpartition(".")[2] / "__init__.py")

    monkeypatch.setattr(importlib.util, "find_spec", find_spec)
    staged = Path(stage_covey(tmp_path / "staged")[0])
    assert {str(file.relative_to(staged)) for file in staged.rglob("*") if file.is_file()} == ours | parts
