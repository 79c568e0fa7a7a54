"""The errors that covey raises on purpose. Each message names the cause and the fix."""

import difflib
import importlib.util
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from covey.common.secrets import scrubbed


class CoveyError(Exception):
    """The base of covey's own errors."""

    def __str__(self) -> str:
        return scrubbed(super().__str__())


class ConfigError(CoveyError, ValueError):
    """A mistake in the input: a setting, a name, a path or a space."""


class CheckpointError(ConfigError):
    """A checkpoint or policy file that cannot be used."""


class EnvError(CoveyError):
    """An environment gave a value that training cannot use."""

    @classmethod
    def in_env(cls, where: str, fault: Exception) -> "EnvError":
        return cls(f"{where}: {fault}. Mend the env; `covey check` finds such faults in seconds.")


class TrainingError(CoveyError):
    """A run that cannot go on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest right spelling, to append to a message; empty if none is near."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ConfigError(
            f"{purpose} needs covey's '{extra}' extra. In covey's checkout, run: pip install '.[{extra}]'"
        )


@contextmanager
def explaining_exits() -> Iterator[None]:
    """Around users' code, whose `sys.exit(0)` would pass for a run that ended well."""
    try:
        yield
    except SystemExit as exit_:
        if hasattr(exit_, "ray_terminate_msg"):  # Ray is ending the worker, which is then lost like any.
            raise
        frame = traceback.extract_tb(exit_.__traceback__)[-1]
        raise TrainingError(
            f"{frame.filename}, line {frame.lineno}, called sys.exit({exit_.code!r}). An env ends an "
            "episode by returning terminated, and an observer can stop the run."
        ) from exit_
