"""Covey as it is installed here, for the nodes of a cluster."""

import importlib.metadata
import importlib.util
import shutil
from pathlib import Path

_PARTS = ("actors", "learners", "cluster")


def stage_covey(folder: Path) -> list[str]:
    """Copy covey and its version to `folder`, and give them as Ray's `py_modules`."""
    # In an editable install the parts lie beside the package, and not in it.
    for package in ("covey", *(f"covey.{part}" for part in _PARTS)):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        copy = folder.joinpath(*package.split("."))
        shutil.copytree(Path(spec.origin).parent, copy, ignore=_foreign, copy_function=shutil.copyfile)
        copy.chmod(0o755)  # The original may be read-only.
    version = importlib.metadata.version("covey")
    record = folder / f"covey-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: covey\nVersion: {version}\n")
    return [str(folder / "covey"), str(record)]


def _foreign(folder: str, names: list[str]) -> list[str]:
    """A checkout may hold anything, such as a .env or a run, beside the source and the presets."""

    def is_ours(path: Path) -> bool:
        if path.is_dir():
            is_package = (path / "__init__.py").exists() and path.name not in _PARTS
            return is_package or "presets" in (path.name, path.parent.name)
        is_preset = path.suffix == ".toml" and path.parent.parent.name == "presets"
        return is_preset or path.suffix in (".py", ".typed")

    return [name for name in names if not is_ours(Path(folder, name))]
