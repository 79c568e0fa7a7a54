"""Puts new envs in the saved state, and says where they differ from the saved ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.restore.audit import title
from covey.actors.envs.restore.codecs.codec import Missing
from covey.actors.envs.restore.fingerprint import (
    ORDER,
    SHARED,
    TABLES,
    TEXT_ORDER,
    Attribute,
    Fingerprint,
    digest_of_value,
)
from covey.actors.envs.restore.load import Loader
from covey.actors.envs.restore.saved import WAY_OUT, Saved, describe_error
from covey.actors.envs.restore.snapshots import Snapshots

_KEEP_IT = "Keep what changes on the env, not on a class or in a module, and keep caches in functools.cache"


class Restorer:
    def __init__(self, snapshots: Snapshots) -> None:
        """`snapshots` is that of the new envs."""
        self._snapshots, self._scope = snapshots, snapshots.scope
        self._trusted: set[Attribute] = set()
        """What `load_state_dict` has set, and the saved attributes cannot replace."""
        self._checked: set[Attribute] = set()
        """Numbers among those. They stay as it set them, and have to be the saved ones."""

    def restore(self, envs: Sequence[Any], saved: Saved) -> dict[int, str]:
        """Call after the replays. Returns the envs that are left half changed, and why."""
        self._snapshots.keep_tables(saved.digests.get(TABLES, ()))
        now, failed = self._snapshots.walk(envs, saved.is_old), dict[int, str]()
        if saved.state_dicts:
            failed = self._load_state_dicts(now, saved)
            before, now = now, self._snapshots.walk(envs, saved.is_old)
            self._trust(_touched(before, now), now, saved)
        kept: dict[int, set[str]] = {}
        own = [(a, b) for a, b, _ in saved.opaque if a in now.owners and now.owners[a].saves_itself]
        for label, name in (*saved.local, *self._trusted, *own):
            if label in now.owners:
                kept.setdefault(id(now.owners[label].value), set()).add(name)
        loader = Loader(saved, self._snapshots.start, now, kept, _spared(now, saved))
        for index, (env, saved_env) in enumerate(zip(envs, saved.envs, strict=True)):
            if saved_env.root is not None and index not in failed:
                try:
                    if loader.load(saved_env.root, env) is not env:
                        raise Missing("a new env is of another class")
                except Exception as error:
                    failed[index] = str(error) if isinstance(error, Missing) else describe_error(error)
        return failed

    def _load_state_dicts(self, now: Fingerprint, saved: Saved) -> dict[int, str]:
        loader, failed = Loader(saved, self._snapshots.start, now, {}, ()), {}
        for label, (root, _) in reversed(saved.state_dicts.items()):  # A wrapper has the last word.
            try:
                now.owners[label].value.load_state_dict(loader.load(root))
            except Missing as reason:
                problem = f"state_dict() has to give plain values, containers and arrays, but {reason}"
                failed[_env_of(label)] = f"{title(label)}.{problem}"
            except Exception as error:
                failed[_env_of(label)] = f"{title(label)}.load_state_dict() raised {describe_error(error)}"
        return failed

    def _trust(self, touched: set[Attribute], now: Fingerprint, saved: Saved) -> None:
        """Where all that `load_state_dict` has `touched` is plain, the saved values replace it."""
        known = {(a, b) for a, b in touched - set(map(tuple, saved.local)) if b in saved.digests.get(a, {})}
        if self._has_unseen_state(now):  # Beside a simulator, a number may be a handle that is made anew.
            self._trusted = touched
        elif touched & {*now.opaque, *((label, name) for label, name, _ in saved.opaque)}:
            held = {(label, name): now.owners[label].attributes.get(name) for label, name in known}
            self._trusted = touched
            self._checked = {key for key in known if issubclass(type(held[key]), int | float | np.number)}
        else:
            self._trusted = touched - known

    def _has_unseen_state(self, now: Fingerprint) -> bool:
        return any([self._scope.libraries, self._scope.compiled, *(seen for seen, _ in now.opaque.values())])

    def differences(self, envs: Sequence[Any], saved: Saved) -> dict[int | None, list[str]]:
        """By env, why it is not the saved one. Under None, what differs outside the envs."""
        found: dict[int | None, list[str]] = {index: list(env.faults) for index, env in enumerate(saved.envs)}
        if saved.is_old:
            return found
        now = self._snapshots.walk(envs)
        for label, (_, digest) in saved.state_dicts.items():
            if problem := self._reread(now, label, digest):
                found[_env_of(label)].append(f"{title(label)}.state_dict() {problem}")
        for env, differing in self._differing(now, saved).items():
            *first, last = sorted(differing, key=lambda name: ("(it holds" not in name, name))[:4]
            listed = f"{', '.join(first)} and {last}" if first else last
            advice = _KEEP_IT if env is None else WAY_OUT
            found.setdefault(env, []).append(f"{listed} did not come back as saved. {advice}")
        return found

    def _differing(self, now: Fingerprint, saved: Saved) -> dict[int | None, set[str]]:
        expected = {owner: dict(digests) for owner, digests in saved.digests.items()}
        for label, name in saved.local:
            expected[label][name] = self._snapshots.at_start(label, name) or 0
        changed, opaque = set(map(tuple, saved.changed)), {(a, b): what for a, b, what in saved.opaque}
        trusted = tuple(f"{label}.{name}." for label, name in self._trusted - self._checked)
        names: dict[int | None, set[str]] = {}
        for owner, name in _unequal(expected, now.digests) | changed:
            attribute = name.removesuffix(ORDER).removesuffix(TEXT_ORDER)
            if name.endswith(TEXT_ORDER) and saved.string_hash != hash("covey"):
                continue  # A trial says whether that order matters.
            if f"{owner}.{attribute}.".startswith(trusted):
                continue
            if owner.startswith(SHARED) and (owner, name) not in changed:
                is_in_both = name in expected.get(owner, {}) and name in now.digests.get(owner, {})
                if not is_in_both or (owner.removeprefix(SHARED), name) in self._scope.options:
                    continue  # Its module is imported later, or only some of its attributes count.
            what = f" (it holds a {opaque[owner, attribute]})" if (owner, attribute) in opaque else ""
            env = _env_of(owner) if owner[0].isdigit() else None
            names.setdefault(env, set()).add(title(owner, name) + what)
        return names

    def _reread(self, now: Fingerprint, label: str, digest: int) -> str | None:
        is_trusted = label in now.owners and any(_env_of(one) == _env_of(label) for one, _ in self._trusted)
        if not is_trusted and not self._has_unseen_state(now):
            return None  # The fingerprint covers all.
        try:
            is_same = digest_of_value(now.owners[label].value.state_dict(), self._scope) == digest
        except Exception as error:
            return f"raised {describe_error(error)}"
        return None if is_same else "does not give back what load_state_dict() was given"


def _touched(before: Fingerprint, after: Fingerprint) -> set[Attribute]:
    touched = {(a, b) for a, b in _unequal(after.digests, before.digests) if a in after.owners}
    for label, owner in after.owners.items():
        olds = before.owners[label].attributes if label in before.owners else {}
        touched |= {(label, name) for name, value in owner.attributes.items() if olds.get(name) is not value}
    return touched


def _spared(now: Fingerprint, saved: Saved) -> set[str]:
    """An object that a replay made is overwritten only if that changes nothing, or something needs it."""
    if any(env.hidden for env in saved.envs):
        return set()
    unlike, needed = (
        {label for owner, name in attributes for label in (owner, f"{owner}.{name}")}
        for attributes in (_unequal(saved.digests, now.digests), now.opaque)
    )
    return unlike - needed - now.referenced


def _unequal(one: Mapping[str, dict[str, int]], other: Mapping[str, dict[str, int]]) -> set[Attribute]:
    return {
        (owner, name)
        for owner in one.keys() | other.keys()
        for name, _ in one.get(owner, {}).items() ^ other.get(owner, {}).items()
    }


def _env_of(label: str) -> int:
    return int(label.partition("/")[0])
