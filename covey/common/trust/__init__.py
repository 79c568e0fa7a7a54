"""Which code a stored file may have covey run: only what the user has named, or has said to trust."""

import contextvars
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from covey.common import references
from covey.common.errors import ConfigError
from covey.common.settings import spell
from covey.common.settings.config_file import ARGUMENT_TABLES, VARIABLE
from covey.common.trust.identity import identities_of, locate, runs_as_written

log = logging.getLogger("covey")

T = TypeVar("T")

_trusts_all = contextvars.ContextVar("trusts_all", default=False)
_unwritten: set[Path] = set()
"""The marks that could not be written. They hold for this process."""


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """With `trust`, what is opened within may name any code."""
    if not isinstance(trust, bool):
        raise ConfigError(f"trust is True or False, not {trust!r}.")
    token = _trusts_all.set(trust or trusts_all())
    try:
        yield
    finally:
        _trusts_all.reset(token)


def trusts_all() -> bool:
    return _trusts_all.get()


@contextmanager
def opened_with(trust: bool, manager: AbstractContextManager[T]) -> Iterator[T]:
    """The trust covers the entry, and not what the user's block goes on to open."""
    with ExitStack() as stack:
        with trusting(trust):
            opened = stack.enter_context(manager)
        yield opened


def remember(settings: Mapping[str, Any]) -> None:
    """The user has given these settings, so stored files may name the same code from now on."""
    for _, reference in _named_in(settings):
        _mark(identities_of(reference))


def require_trusted(settings: Mapping[str, Any], where: str) -> None:
    """Call before anything that these stored settings name is loaded."""
    unknown = {} if trusts_all() else {ref: role for role, ref in _named_in(settings) if not _is_known(ref)}
    if unknown:
        listed = "".join(f"\n  {role}: {_shown(reference)}" for reference, role in unknown.items())
        raise ConfigError(
            f"Opening {where} would run or read what you have not named yourself:{listed}\n"
            "If you trust it, pass --trust (in Python, trust=True), or name it in a command of your own."
        )


def _named_in(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each reference, as its loader will read it, and each $VARIABLE. A sweep's `vary` counts too."""
    for key, value in settings.items():
        role = spell(str(key)).partition(".")[0]
        if role == "vary" and isinstance(value, Mapping):
            yield from _named_in(value)
        elif role == "policy" and isinstance(value, Mapping):
            for own in value.values():
                # An algorithm as an object has the settings as attributes.
                table = (
                    own
                    if isinstance(own, Mapping)
                    else getattr(own, "__dict__", {}) | {"algorithm": type(own)}
                )
                yield from _named_in(table)
        elif role in ARGUMENT_TABLES:
            yield from (("environment variable", f"${name}") for name in _variables(value))
        elif role in references.OPPONENT_SETTINGS:
            for text in _texts(references.opponents_in(value)):
                # A flag's value may begin with the agent's name.
                named = {text, text.partition("=")[2]}
                yield from ((role, one) for one in sorted(named) if references.is_reference(one))
        elif role in references.CODE_SETTINGS:
            for text in _texts(value):
                reference = references.split_call(text)[0] if role in references.WITH_ARGUMENTS else text
                if ":" in reference and not references.is_unsaved(reference):
                    yield role, reference


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str) or callable(value):
        yield value if isinstance(value, str) else references.refer(value)


def _variables(value: Any) -> Iterator[str]:
    if type(value) is dict and value.keys() == {VARIABLE}:
        yield str(value[VARIABLE])
    elif type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            yield from _variables(item)


def _is_harmless(reference: str) -> bool:
    """Whether it is only a longer name for a built-in algorithm, one of Gymnasium's wrappers, or an id."""
    import gymnasium as gym

    place, _, name = reference.rpartition(":")
    if re.fullmatch(r"gymnasium\.wrappers(\.\w+)*(?<!\.py)", place):
        return name in (*gym.wrappers.__all__, *gym.wrappers.vector.__all__)
    return bool(
        re.fullmatch(r"covey(\.learners\.(dqn|ppo|sac)\.settings)?:(DQN|PPO|SAC)", reference)
        or (re.fullmatch(r"envpool:[\w/-]+-v\d+", reference) and not references.find_in_cwd("envpool"))
        or any(spec.entry_point == reference for spec in gym.registry.values())
    )


def _is_known(reference: str) -> bool:
    if _is_harmless(reference):
        return True
    file = locate(reference)
    if file is not None and not file.exists():  # Nothing would run, and the loader says where to point it.
        return True
    identities = identities_of(reference)
    found = {kind for kind, identity in identities.items() if _is_marked(identity)}
    if file is not None:
        found.discard("name")
        if found == {"copy"} and not runs_as_written(file):
            return False
    if found:  # So that it is known after an edit here, and after the next move.
        _mark(identities)
    return bool(found)


def _shown(reference: str) -> str:
    file = locate(reference)
    text = reference if file is None or reference.startswith(str(file)) else f"{reference} (in {file})"
    return text if text.isprintable() else ascii(text)


def _mark_of(identity: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return state / "covey/named" / hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()


def _is_marked(identity: str) -> bool:
    return (mark := _mark_of(identity)) in _unwritten or os.path.exists(mark)


def _mark(identities: Mapping[str, str]) -> None:
    """A file for each, so that commands that run side by side need no lock."""
    for identity in itertools.filterfalse(_is_marked, identities.values()):
        mark = _mark_of(identity)
        try:
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.write_text(identity + "\n", "utf-8", "backslashreplace")
        except OSError as error:
            if not _unwritten:
                log.warning("Later commands will need --trust, since your code cannot be noted: %s.", error)
            _unwritten.add(mark)
