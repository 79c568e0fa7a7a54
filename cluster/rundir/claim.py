"""Claiming a directory for a run or a fit. A new one never overwrites what is there."""

import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.cluster.rundir.lock import LOCK, Lock, acquire
from covey.cluster.rundir.reading import CONFIG, how_to_go_on, is_run, read_run_config, write_run_config
from covey.cluster.rundir.storage import Storage, open_storage
from covey.common.errors import ConfigError, CoveyError, TrainingError
from covey.common.references import job_folder_of


@dataclass(frozen=True)
class Claim:
    """A directory that this process alone writes to."""

    storage: Storage
    lock: Lock
    is_new: bool

    def require_held(self) -> None:
        if self.lock.is_lost:
            raise TrainingError(
                f"{self.storage.location} has been deleted, moved or taken over by another process, so this "
                "run stops and writes nothing more there."
            )


def claim_new(
    location: str | None, names: Sequence[str], config: Mapping[str, Any], stack: ExitStack
) -> Claim:
    """Without a `location`, the directory is named after `names` and the time. `stack` holds the lock."""
    absent = _absent_folders(location or _default_folder())
    storage = open_storage(location or _new_name(names))
    if not location:
        absent.insert(0, Path(storage.location).absolute())
    require_empty(storage)
    with _explained(storage):
        lock = _locked(storage, stack)
        require_empty(storage)
        stack.enter_context(_gone_if_refused(storage, absent))
        write_run_config(storage, config)
    return Claim(storage, lock, is_new=True)


def claim_existing(storage: Storage, stack: ExitStack) -> Claim:
    with writing_to(storage, ConfigError):
        lock = _locked(storage, stack)
        storage.write(CONFIG, storage.read(CONFIG))  # Finds a full disk before any worker starts.
    return Claim(storage, lock, is_new=False)


def claim_folder(storage: Storage, stack: ExitStack) -> Claim:
    """Claims a sweep's folder, which holds runs and is not one itself."""
    with _explained(storage):
        return Claim(storage, _locked(storage, stack), is_new=False)


@contextmanager
def writing_to(storage: Storage, kind: type[CoveyError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(
            f"Cannot write to {storage.location}: {error.strerror or error}. Mend that, or copy the run to "
            "another place and resume it there."
        ) from None


@contextmanager
def _explained(storage: Storage) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot create a run in {storage.location}: {error}. Choose another dir."
        ) from None


def _absent_folders(location: str) -> list[Path]:
    """The folders that a run there would create, the innermost first."""
    path = Path(location).expanduser().absolute()
    folders = [] if "://" in location else [path, *path.parents]
    return [folder for folder in folders if not os.path.lexists(folder)]


@contextmanager
def _gone_if_refused(storage: Storage, created: Sequence[Path]) -> Iterator[None]:
    """Remove a run that was refused before it began, which its missing config shows."""
    try:
        yield
    except ConfigError:
        with suppress(OSError):  # A folder that another run has begun to use stays.
            if not storage.exists(CONFIG):
                for name in sorted(storage.names(), key=lambda name: name == LOCK):  # The lock goes last.
                    storage.delete(name)
                for folder in created:
                    folder.rmdir()
        raise


def _locked(storage: Storage, stack: ExitStack) -> Lock:
    """Take the lock, and refuse every write to `storage` once it is released or lost."""
    lock = acquire(storage)
    storage.guard.may_write = lambda: not lock.is_lost
    stack.callback(setattr, storage.guard, "may_write", lambda: False)
    stack.callback(lock.release)
    return lock


def _default_folder() -> str:
    """Ray deletes a job's working directory, with any run in it."""
    return os.path.expanduser("~/covey-jobs/runs") if job_folder_of(Path.cwd()) else "runs"


def _new_name(names: Sequence[str]) -> str:
    stem = f"{_default_folder()}/" + re.sub(
        r"[^\w.]+", "-", "-".join([*names, time.strftime("%Y%m%d-%H%M%S")])
    )
    name = stem
    for attempt in itertools.count(2):
        with suppress(OSError):  # If the name is not merely taken, creating the run will say what is wrong.
            os.makedirs(name)  # Claims it, against runs that start in the same second.
            break
        if not os.path.exists(name):
            break
        name = f"{stem}-{attempt}"
    return name


def require_empty(storage: Storage) -> None:
    with _explained(storage):
        if is_run(storage):
            raise ConfigError(
                f"{storage.location} already holds a run, and covey never overwrites one. Go on from it with "
                f"`{how_to_go_on(read_run_config(storage), storage.location)}`, or choose another dir."
            )
        if not storage.is_empty(but={LOCK, f".{CONFIG}.partial"}):
            raise ConfigError(
                f"{storage.location} already holds other files, and covey never overwrites them. "
                "Choose a new or empty dir."
            )
