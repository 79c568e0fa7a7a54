"""Puts new envs in the saved state, and says where they differ from the saved ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.adapters.wrappers import layers_of
from covey.actors.envs.restore import build, build_numeric
from covey.actors.envs.restore.audit import title
from covey.actors.envs.restore.fingerprint import SHARED, TABLES, Fingerprint, digest_of_value
from covey.actors.envs.restore.load import Existing, Loader, Missing
from covey.actors.envs.restore.objects.native import Visibility
from covey.actors.envs.restore.readers import ORDER, TEXT_ORDER
from covey.actors.envs.restore.saved import WAY_OUT, Attribute, Saved, describe_error
from covey.actors.envs.restore.snapshots import Snapshots

_BUILDERS = build.BUILDERS | build_numeric.BUILDERS


class Restorer:
    def __init__(self, snapshots: Snapshots) -> None:
        """`snapshots` is that of the new envs."""
        self._snapshots, self._scope = snapshots, snapshots.scope
        self._trusted: set[Attribute] = set()
        """What `load_state_dict` has set, and the saved attributes cannot check."""
        self._left_out: set[Attribute] = set()
        self._checked: set[Attribute] = set()
        """Numbers that it has set beside those. They stay as it set them, and have to be the saved ones."""

    def restore(self, envs: Sequence[Any], saved: Saved) -> dict[int, str]:
        """Call after the replays. Returns the envs that are left half changed, and why."""
        if saved.digests is not None:
            self._snapshots.keep_tables(saved.digests[TABLES])
        now, failed = self._snapshots.walk(envs, saved.with_cached), dict[int, str]()
        if saved.state_dicts:
            self._load_state_dicts(now, saved, failed)
            before, now = now, self._snapshots.walk(envs, saved.with_cached)
            self._trusted = self._left_to_envs(before, now, saved)
            self._checked = self._numbers_among(self._trusted, now, saved)
        kept: dict[int, set[str]] = {}
        own = [(label, name) for label, name, _ in saved.opaque if _saves_itself(now, label)]
        self._left_out = {
            (label, name)
            for label, owner in now.owners.items()
            for name in saved.left_out
            if name in owner.attributes and name not in (saved.digests or {}).get(label, {})
        }
        for label, name in (*saved.local, *self._trusted, *self._left_out, *own):
            if label in now.owners:
                kept.setdefault(id(now.owners[label].value), set()).add(name)
        loader = Loader(saved.nodes, saved.data, self._existing(now, saved, kept), _BUILDERS)
        for index, (env, saved_env) in enumerate(zip(envs, saved.envs, strict=True)):
            if saved_env.root is not None and index not in failed:
                try:
                    if loader.load(saved_env.root, env) is not env:
                        raise Missing("a new env is of another class")
                except Exception as error:
                    failed[index] = str(error) if isinstance(error, Missing) else describe_error(error)
        return failed

    def _existing(self, now: Fingerprint, saved: Saved, kept: Mapping[int, set[str]]) -> Existing:
        """An object that a replay made is overwritten only if that changes nothing, or something needs it."""
        unlike = {owner for owner, _ in _unequal(saved.digests or now.digests, now.digests)}
        unlike_attributes = {f"{owner}.{name}" for owner, name in _unequal(saved.digests or {}, now.digests)}
        needed = {
            label for owner, name in now.opaque for label in (owner, f"{owner}.{name}")
        } | now.referenced
        is_hidden = any(env.hidden for env in saved.envs)

        def is_shared(value: Any) -> bool:
            return now.addresses.get(id(value), ("",))[0].startswith((SHARED, TABLES))

        def may_overwrite(value: Any) -> bool:
            if id(value) in self._snapshots.start.addresses or id(value) not in now.addresses:
                return False
            label = now.addresses[id(value)][0]
            return is_hidden or label in needed or not (label in unlike or label in unlike_attributes)

        return Existing(
            self._scope, now.members, self._snapshots.start.members, is_shared, may_overwrite, kept
        )

    def _load_state_dicts(self, now: Fingerprint, saved: Saved, failed: dict[int, str]) -> None:
        loader = Loader(
            saved.nodes, saved.data, Existing(self._scope, now.members, {}, _never, _never, {}), _BUILDERS
        )
        for label, (root, _) in reversed(saved.state_dicts.items()):  # A wrapper has the last word.
            try:
                now.owners[label].value.load_state_dict(loader.load(root))
            except Missing as reason:
                problem = f"state_dict() has to give plain values, containers and arrays, but {reason}"
                failed[_env_of(label)] = f"{title(label)}.{problem}"
            except Exception as error:
                failed[_env_of(label)] = f"{title(label)}.load_state_dict() raised {describe_error(error)}"

    def _left_to_envs(self, before: Fingerprint, after: Fingerprint, saved: Saved) -> set[Attribute]:
        """What `load_state_dict` has set. Where all of that is plain, the saved values can check it."""
        touched = {
            (owner, name) for owner, name in _unequal(after.digests, before.digests) if owner in after.owners
        }
        for label, owner in after.owners.items():
            olds = before.owners[label].attributes if label in before.owners else {}
            touched |= {
                (label, name) for name, value in owner.attributes.items() if olds.get(name) is not value
            }
        opaque = {(label, name): Visibility.FULL for label, name, _ in saved.opaque}
        opaque |= {attribute: visibility for attribute, (visibility, _) in after.opaque.items()}
        has_other_state = self._scope.libraries or self._scope.compiled or any(opaque.values())
        if has_other_state or touched & opaque.keys():
            return touched
        local, digests = set(map(tuple, saved.local)), saved.digests or {}
        return {item for item in touched if item in local or item[1] not in digests.get(item[0], {})}

    def _numbers_among(self, touched: set[Attribute], now: Fingerprint, saved: Saved) -> set[Attribute]:
        """None beside a simulator, where a number may be a handle that each process gets anew."""
        if self._scope.libraries or self._scope.compiled or any(seen for seen, _ in now.opaque.values()):
            return set()
        local, digests = set(map(tuple, saved.local)), saved.digests or {}
        return {
            (label, name)
            for label, name in touched - local
            if name in digests.get(label, {})
            and issubclass(type(now.owners[label].attributes.get(name)), int | float | np.number)
        }

    def differences(self, envs: Sequence[Any], saved: Saved) -> dict[int | None, list[str]]:
        """By env, why it is not the saved one. Under None, what differs outside the envs."""
        found: dict[int | None, list[str]] = {}
        if saved.digests is None:
            return found
        found = {index: list(env.faults) for index, env in enumerate(saved.envs) if env.faults}
        now = self._snapshots.walk(envs, saved.with_cached)
        for label, (_, digest) in saved.state_dicts.items():
            if problem := self._reread(now, label, digest):
                found.setdefault(_env_of(label), []).append(f"{title(label)}.state_dict() {problem}")
        expected = {owner: dict(digests) for owner, digests in saved.digests.items()}
        for label, name in saved.local:
            expected[label][name] = self._snapshots.at_start(label, name) or 0
        changed, opaque = set(map(tuple, saved.changed)), {(a, b): what for a, b, what in saved.opaque}
        names: dict[int | None, list[str]] = {}
        trusted = self._trusted - self._checked | self._left_out
        for owner, name in {*_unequal(expected, now.digests), *changed}:
            attribute = name.removesuffix(ORDER).removesuffix(TEXT_ORDER)
            if name.endswith(TEXT_ORDER) and saved.string_hash != hash("covey"):
                continue  # A trial says whether that order matters.
            if (owner, attribute) in trusted or self._is_below_trusted(owner):
                continue
            is_in_both = name in expected.get(owner, {}) and name in now.digests.get(owner, {})
            if owner.startswith(SHARED) and not is_in_both and (owner, name) not in changed:
                continue  # Its module is imported later.
            if (owner.removeprefix(SHARED), name) in self._scope.options and (owner, name) not in changed:
                continue
            what = f" (it holds a {opaque[owner, attribute]})" if (owner, attribute) in opaque else ""
            names.setdefault(_env_of(owner) if owner[0].isdigit() else None, []).append(
                title(owner, name) + what
            )
        for env, differing in names.items():
            *first, last = sorted(set(differing), key=lambda name: ("(it holds" not in name, name))[:4]
            listed = f"{', '.join(first)} and {last}" if first else last
            found.setdefault(env, []).append(
                f"{listed} did not come back as saved. {WAY_OUT}"
                if env is not None
                else f"{listed} did not come back as saved. Keep what changes on the env, not on a class or "
                "in a module, and keep caches in functools.cache"
            )
        return found

    def _is_below_trusted(self, owner: str) -> bool:
        return any(
            f"{owner}.".startswith(f"{label}.{name}.") for label, name in self._trusted | self._left_out
        )

    def _reread(self, now: Fingerprint, label: str, digest: int) -> str | None:
        is_trusted = label in now.owners and any(
            _env_of(owner) == _env_of(label) for owner, _ in self._trusted
        )
        if not (
            is_trusted or self._scope.libraries or any(visibility for visibility, _ in now.opaque.values())
        ):
            return None  # The fingerprint covers all.
        try:
            is_same = digest_of_value(now.owners[label].value.state_dict(), self._scope) == digest
        except Exception as error:
            return f"raised {describe_error(error)}"
        return None if is_same else "does not give back what load_state_dict() was given"


def changed_numbers(env: Any, numbers: Mapping[str, str]) -> list[str]:
    """Why a replay has not brought the env back, going by `SavedEnv.numbers`."""
    layers = [(type(layer).__name__, vars(layer)) for layer in layers_of(env)] if numbers else []
    now = {f"{owner}.{name}": item for owner, attributes in layers for name, item in attributes.items()}
    changed = ", ".join(name for name, number in numbers.items() if repr(now.get(name)) != number)
    return [f"{changed} outlives an episode, so replaying the episode did not bring it back"] * bool(changed)


def _unequal(
    expected: Mapping[str, Mapping[str, int]], found: Mapping[str, Mapping[str, int]]
) -> Iterator[Attribute]:
    for owner in expected.keys() | found.keys():
        one, other = expected.get(owner, {}), found.get(owner, {})
        if one != other:
            yield from (
                (owner, name) for name in one.keys() | other.keys() if one.get(name) != other.get(name)
            )


def _saves_itself(walk: Fingerprint, label: str) -> bool:
    return label in walk.owners and walk.owners[label].saves_itself


def _env_of(label: str) -> int:
    return int(label.partition("/")[0])


def _never(value: Any) -> bool:
    return False
