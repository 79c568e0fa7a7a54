"""A job's working directory as an archive: what goes into it, and what stays on this machine."""

from __future__ import annotations

import collections
import os
import re
import subprocess
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from covey.cluster.hosting.submission.credentials import holds_credentials
from covey.common.errors import ConfigError

MAX_UPLOAD_BYTES = 100 * 2**20
"""The Jobs server's limit."""
GIT_SECONDS = 120

CREDENTIALS = "credentials"
OUTSIDE = "a link to the outside"
LINKED = "a link to what is left out"
IGNORED = "ignored"

_IGNORE_FILES = (".gitignore", ".rayignore")
_CLUTTER = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_SKIPPED_FOLDER_FILES = ({"pyvenv.cfg"}, {"conda-meta"}, {"config.toml", "status.json"})
"""The files that mark a folder as a virtual environment, a conda environment or a run."""


@dataclass
class Upload:
    files: dict[Path, Path] = field(default_factory=dict)
    """The file to read for each name in the archive."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """The names to warn the user about, each with the reason."""

    def add(self, name: Path, other: Upload) -> None:
        self.files |= {name / inner: file for inner, file in other.files.items()}
        self.left_out |= {name / inner: why for inner, why in other.left_out.items()}


def choose(root: Path, named: Collection[Path] = (), included: Collection[Path] = ()) -> Upload:
    """What a job gets of `root`.

    `included` paths, from --include, always go. `named` paths, from the command, go unless they are an
    ignored folder. Inside a folder that goes for either reason, the usual rules apply.
    """
    try:
        tree = _Tree(root, is_included=root in included)
        upload = tree.below(root)
        for path in sorted({*named, *included} - {root}):
            name = path.relative_to(root)
            if path.is_file():
                upload.files[name] = path
            elif path not in included and tree.ignored.intersection([path, *path.parents]):
                upload.left_out[name] = IGNORED
                continue
            elif path in included or upload.left_out.keys() & {name, *name.parents}:
                real = path.resolve()
                upload.add(name, _Tree(real, is_included=True).below(real))
            upload.left_out.pop(name, None)
        upload.left_out = {name: why for name, why in upload.left_out.items() if name not in upload.files}
    except OSError as error:
        raise _unreadable(root, error) from None
    token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser().resolve()
    for name in [name for name, file in upload.files.items() if file.resolve() == token]:
        del upload.files[name]
        upload.left_out[name] = "the cluster's token"
    return upload


def pack(root: Path, files: Mapping[Path, Path], archive: Path) -> None:
    try:
        sizes = {name: file.stat().st_size for name, file in files.items()}
        # Each file also has its entries in the archive.
        if sum(size + 2 * len(bytes(name)) + 100 for name, size in sizes.items()) > MAX_UPLOAD_BYTES:
            raise _too_large(root, sizes)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
            for name, file in files.items():
                zipped.write(file, name)
    except (OSError, UnicodeEncodeError) as error:
        raise _unreadable(root, error) from None


@dataclass(frozen=True)
class _Ignores:
    """The rules that hold in one folder."""

    by_git: frozenset[Path] = frozenset()
    lists: tuple[tuple[Path, GitIgnoreSpec], ...] = ()
    """The ignore files from the top down. They also hold outside a repository, and for tracked files."""

    def entering(self, folder: Path) -> _Ignores:
        found = [(file, _patterns(file)) for name in _IGNORE_FILES if (file := folder / name).is_file()]
        return replace(self, lists=(*self.lists, *found))

    def match(self, path: Path) -> bool:
        # The deepest file of each kind that has a say decides.
        verdicts = {
            file.name: verdict
            for file, patterns in self.lists
            if (verdict := _verdict(patterns, path.relative_to(file.parent), path.is_dir())) is not None
        }
        return path in self.by_git or any(verdicts.values())


def _patterns(file: Path) -> GitIgnoreSpec:
    lines = file.read_text(errors="surrogateescape").splitlines()
    # Pathspec takes a/** for the folder itself too, and then nothing in it could be excepted.
    return GitIgnoreSpec.from_lines(re.sub(r"/\*\*$", "/**/*", line) for line in lines)


def _verdict(patterns: GitIgnoreSpec, name: Path, is_folder: bool) -> bool | None:
    """Whether it is ignored, or None if no pattern speaks of it."""
    if not is_folder:
        return patterns.check_file(name).include
    return next((one.include for one in reversed(patterns.patterns) if one.match_file(f"{name}/")), None)


class _Tree:
    """One folder, read without following its links. A link is then judged by what it leads to."""

    def __init__(self, root: Path, is_included: bool) -> None:
        self._root = root
        self._files: set[Path] = set()
        self._folders: dict[Path, list[Path]] = {}
        """Each folder's entries, less clutter and ignored ones."""
        self._credentials: set[Path] = set()
        self.ignored: set[Path] = set()
        by_git = _ignored_by_git(root)
        if root in by_git and not is_included:
            self.ignored.add(root)
        else:
            self._read(root, _Ignores(frozenset() if root in by_git else by_git))

    def _read(self, folder: Path, ignores: _Ignores) -> None:
        ignores = ignores.entering(folder)
        entries = self._folders[folder] = []
        for entry in sorted(folder.iterdir()):
            if entry.name in _CLUTTER:
                continue
            if ignores.match(entry):
                self.ignored.add(entry)
            elif entry.is_symlink():
                entries.append(entry)
            elif entry.is_dir() and any(mark <= {*os.listdir(entry)} for mark in _SKIPPED_FOLDER_FILES):
                continue
            elif holds_credentials(entry, self._root):
                entries.append(entry)
                self._credentials.add(entry)
            elif entry.is_dir():
                entries.append(entry)
                is_repository = (entry / ".git").exists()
                self._read(
                    entry, replace(ignores, by_git=_ignored_by_git(entry)) if is_repository else ignores
                )
            elif entry.is_file():
                entries.append(entry)
                self._files.add(entry)

    def below(self, folder: Path, above: Collection[Path] = ()) -> Upload:
        if folder in self.ignored:
            return Upload(left_out={Path(): "git ignores this whole folder"})
        upload = Upload()
        for entry in self._folders[folder]:
            name, real = Path(entry.name), Path(os.path.realpath(entry))
            if not real.exists() or real in (folder, *above):
                continue
            if not real.is_relative_to(self._root):
                upload.left_out[name] = OUTSIDE
            elif real in self._credentials or (real != entry and holds_credentials(entry, self._root)):
                upload.left_out[name] = CREDENTIALS
            elif real in self._files:
                upload.files[name] = real
            elif real in self._folders:
                upload.add(name, self.below(real, [*above, folder]))
            else:
                upload.left_out[name] = LINKED
        return upload


def _ignored_by_git(folder: Path) -> frozenset[Path]:
    """Git knows of the folders above, of `info/exclude` and of the user's global list."""
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return frozenset()
    if not (folder / ".git").exists() and _git(folder.parent, "check-ignore", f"./{folder.name}"):
        return frozenset([folder])
    names = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return frozenset(folder / name for name in names.split("\0") if name) - {folder}


def _git(folder: Path, *words: str) -> str:
    # In a hook, these would point git to another top than that of the folder's repository.
    variables = {name: os.environ[name] for name in os.environ.keys() - {"GIT_DIR", "GIT_WORK_TREE"}}
    variables["LC_ALL"] = "C"
    command = ["git", "-c", "core.fsmonitor=false", *words]
    try:
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=GIT_SECONDS)
        # `check-ignore` says no with 1. A stray folder named .git is no repository.
        if done.returncode in (0, 1) or b"not a git repository (or any" in done.stderr:
            return os.fsdecode(done.stdout)
        problem = " ".join(os.fsdecode(done.stderr).split())
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    raise ConfigError(
        f"{folder} is in a git repository, and git could not say what it ignores: {problem.rstrip('.')}. "
        "Nothing was submitted. Make `git status` work there, or submit a copy outside the repository."
    )


def _unreadable(root: Path, error: Exception) -> ConfigError:
    cause = f"the name {error.object!a} is not UTF-8" if isinstance(error, UnicodeEncodeError) else error
    return ConfigError(f"Cannot upload {root}: {cause}. List that file in .rayignore.")


def _too_large(root: Path, sizes: Mapping[Path, int]) -> ConfigError:
    by_top: collections.Counter[str] = collections.Counter()
    for name, size in sizes.items():
        by_top[name.parts[0]] += size
    largest = ", ".join(f"{name} ({size / 2**20:,.0f} MiB)" for name, size in by_top.most_common(3))
    return ConfigError(
        f"{root} holds more than the {MAX_UPLOAD_BYTES // 2**20} MiB that a job can upload. The largest: "
        f"{largest}. List what the job does not need in .rayignore, or give another --working-dir."
    )
