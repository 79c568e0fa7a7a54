"""What is uploaded to a cluster: covey as it is installed here, and a job's working directory."""

import collections
import importlib.metadata
import importlib.util
import os
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from covey.common.errors import ConfigError

MAX_UPLOAD_BYTES = 100 * 2**20
"""The Jobs server's limit."""

_PARTS = ("actors", "learners", "cluster")
_NEVER_UPLOADED = {
    ".git",
    ".ray",
    ".ssh",
    ".aws",
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
}
_SKIPPED_FOLDER_FILES = ({"pyvenv.cfg"}, {"conda-meta"}, {"config.toml", "status.json"})
"""The files that mark a folder as a virtual environment, a conda environment or a run."""


def stage_covey(folder: Path) -> list[str]:
    """Copy covey and its version to `folder`, and give them as Ray's `py_modules`."""
    # In an editable install the parts lie beside the package, and not in it.
    for package in ("covey", *(f"covey.{part}" for part in _PARTS)):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        ignore = shutil.ignore_patterns("__pycache__", *_PARTS)
        copy = folder.joinpath(*package.split("."))
        shutil.copytree(Path(spec.origin).parent, copy, ignore=ignore, copy_function=shutil.copyfile)
        copy.chmod(0o755)  # The original may be read-only.
    version = importlib.metadata.version("covey")
    record = folder / f"covey-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: covey\nVersion: {version}\n")
    return [str(folder / "covey"), str(record)]


def pack(root: Path, named: Collection[Path], archive: Path) -> None:
    """Zip the working directory. The `named` files go along whatever the rules say."""
    token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", os.devnull)).resolve()
    sizes: dict[Path, int] = {}
    total = 0
    for file in _files(root, named):
        if file.resolve() != token and (name := file.relative_to(root)) not in sizes:
            sizes[name] = file.stat().st_size
            total += sizes[name] + 2 * len(bytes(name)) + 100  # With its entries in the archive.
        if total > MAX_UPLOAD_BYTES:
            raise _too_large(root, sizes)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for name in sizes:
            zipped.write(root / name, name)


def _files(root: Path, named: Collection[Path]) -> Iterator[Path]:
    yield from named
    yield from _walk(root, [], [])


def _walk(folder: Path, rules: Sequence[Callable[[Path], bool]], above: Sequence[Path]) -> Iterator[Path]:
    entries = sorted(folder.iterdir())
    names = {entry.name for entry in entries}
    if above and (folder.resolve() in above or any(mark <= names for mark in _SKIPPED_FOLDER_FILES)):
        return
    rules = [*rules, *_ignore_rules(folder)]
    for entry in entries:
        if entry.name in _NEVER_UPLOADED or any(rule(entry) for rule in rules):
            continue
        if entry.is_dir():
            yield from _walk(entry, rules, [*above, folder.resolve()])
        elif entry.is_file():
            yield entry


def _ignore_rules(folder: Path) -> Iterator[Callable[[Path], bool]]:
    """One for each ignore file in `folder`. It tells whether a path below that folder is left out."""
    from pathspec import GitIgnoreSpec

    def matches(patterns: GitIgnoreSpec, path: Path) -> bool:
        return patterns.match_file(path.relative_to(folder))

    for file in (folder / ".gitignore", folder / ".rayignore"):
        if file.is_file():
            lines = file.read_text(errors="surrogateescape").splitlines()
            yield partial(matches, GitIgnoreSpec.from_lines(lines))


def _too_large(root: Path, sizes: dict[Path, int]) -> ConfigError:
    by_top: collections.Counter[str] = collections.Counter()
    for name, size in sizes.items():
        by_top[name.parts[0]] += size
    largest = ", ".join(f"{name} ({size / 2**20:,.0f} MiB)" for name, size in by_top.most_common(3))
    return ConfigError(
        f"{root} holds more than the {MAX_UPLOAD_BYTES // 2**20} MiB that a job can upload. The largest so "
        f"far: {largest}. List what the job does not need in .rayignore, or give another --working-dir."
    )
