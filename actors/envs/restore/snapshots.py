"""Saves a batch of envs, puts new ones in their state, and says where those differ from the saved ones."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from covey.actors.envs.restore.audit import Audit, title
from covey.actors.envs.restore.fingerprint import (
    ORDER,
    SHARED,
    TABLES,
    TEXT_ORDER,
    Address,
    Fingerprint,
    is_absolute_path,
)
from covey.actors.envs.restore.load import Existing, Loader, Missing
from covey.actors.envs.restore.native import Visibility
from covey.actors.envs.restore.save import Node, Saver, TooLarge
from covey.actors.envs.restore.scope import Scope
from covey.common.state import State

WAY_OUT = "Give the env state_dict() and load_state_dict() methods that cover it"

Attribute = tuple[str, str]
"""An owner's label in a fingerprint, and the name of one of its attributes."""


@dataclass
class SavedEnv:
    root: Any = None
    """Stands for the env among the nodes. None if it could not be saved."""
    replay: bool = False
    """Whether it holds something that only a replay of its episode can bring back."""
    hidden: str | None = None
    """Names something that the fingerprint cannot see into, so that the replay has to be right."""
    simulator: str | None = None
    """Names something that the fingerprint can check, but that only a replay brings back."""
    unsaved: str | None = None
    """Why `root` is None."""
    faults: list[str] = field(default_factory=list)
    """Why no restore can be exact."""


@dataclass
class Saved:
    envs: list[SavedEnv]
    nodes: list[Node]
    digests: dict[str, dict[str, int]] | None = None
    """Format 1 has none."""
    local: list[Attribute] = field(default_factory=list)
    """Constants that each process makes for itself, such as the path of a temporary folder."""
    opaque: list[tuple[str, str, str]] = field(default_factory=list)
    """Attributes that hold something that cannot be saved, with its class."""
    state_dicts: dict[str, tuple[Any, int]] = field(default_factory=dict)
    """By owner, what stands for its `state_dict()` among the nodes, and the digest of that."""
    changed: list[Attribute] = field(default_factory=list)
    """The shared variables that have changed since the envs started."""
    inexact: list[str] = field(default_factory=list)
    string_hash: int = 0
    data: Any = b""

    def to_state(self) -> State:
        """As two arrays, since a safetensors header cannot hold more than 100 MB."""
        fields = vars(self) | {"envs": [asdict(env) for env in self.envs], "data": None}
        text = json.dumps(fields, separators=(",", ":"), check_circular=False)
        return {"graph": np.frombuffer(text.encode(), np.uint8), "data": np.frombuffer(self.data, np.uint8)}

    @classmethod
    def of(cls, state: State) -> "Saved":
        fields = json.loads(state["graph"].tobytes())
        return cls(**fields | {"envs": [SavedEnv(**env) for env in fields["envs"]], "data": state["data"]})


class Snapshots:
    def __init__(self, envs: Sequence[Any], factory: Any) -> None:
        """Call after the envs' first reset. A restore begins from the same point, so it finds the same."""
        self._scope = Scope(factory)
        self._tables: dict[str, Any] = {}
        """Large values that have not changed since the start. New envs have them too."""
        first = self._walk(envs)
        self._tables = dict(first.large)
        self._start = self._walk(envs) if self._tables else first
        while unfit := [
            name
            for (owner, name), (visibility, _) in self._start.opaque.items()
            if owner == TABLES and visibility
        ]:
            self._drop(unfit)
            self._start = self._walk(envs)
        self._known_at_start = set(self._scope.known)
        self.audit = Audit(self._scope, self._start, self._walk)
        self._trusted: set[Attribute] = set()

    def _walk(self, envs: Sequence[Any]) -> Fingerprint:
        scope = self._scope
        while True:  # Ends when the walk has met no new code.
            walk = Fingerprint(envs, scope.variables(), self._tables, scope)
            if not scope.extend(walk.code.values()):
                return walk

    def _drop(self, tables: Sequence[str]) -> None:
        self._tables = {name: table for name, table in self._tables.items() if name not in tables}

    def save(self, envs: Sequence[Any]) -> State:
        saved = Saved([SavedEnv() for _ in envs], [], string_hash=hash("covey"))
        now = self._walk(envs)
        while stale := [name for name in self._tables if not self._is_constant(name, now)]:
            self._drop(stale)
            now = self._walk(envs)
        self.audit.look_at(now)
        saved.digests, saved.changed, saved.inexact = now.digests, self.audit.changed, self.audit.reasons
        saved.local = list(self._local(now))
        saved.opaque = [(*attribute, what) for attribute, (_, what) in now.opaque.items()]
        self._plan_replays(now, saved.envs)

        constants = (SHARED, TABLES)

        def constant_at(value: Any) -> Address | None:
            address = now.addresses.get(id(value))
            return address if address and address[0].startswith(constants) else None

        saver = Saver(constant_at, self._scope)
        try:
            for env, saved_env in zip(envs, saved.envs, strict=True):
                saved_env.root = saver.add(env, self._start.addresses)
        except TooLarge as reason:
            saver = Saver(constant_at, self._scope)
            for saved_env in saved.envs:
                saved_env.root, saved_env.replay, saved_env.unsaved = None, True, str(reason)
        constants = (TABLES, TABLES)  # A state dict gets copies of everything else.
        for label, owner in now.owners.items():
            if owner.saves_itself and not owner.depth:
                saver.forget()
                try:
                    state = owner.value.state_dict()
                    saved.state_dicts[label] = saver.add(state, {}), self._digest(state)
                except Exception as error:
                    saved.envs[owner.env].faults.append(f"{title(label)}.state_dict() raised {_show(error)}")
        saved.nodes, saved.data = saver.nodes, saver.data
        return saved.to_state()

    def _is_constant(self, table: str, now: Fingerprint) -> bool:
        before, after = self._start.digests[TABLES], now.digests[TABLES]
        is_same = all(before.get(table + part) == after.get(table + part) for part in ("", ORDER, TEXT_ORDER))
        return is_same and f"{TABLES}.{table}" in now.referenced

    def _is_as_at_start(self, owner: str, name: str, now: Fingerprint) -> bool:
        return name in now.digests[owner] and now.digests[owner][name] == self._at_start(owner, name)

    def _at_start(self, owner: str, name: str) -> int | None:
        return self._start.digests.get(owner, {}).get(name)

    def _local(self, now: Fingerprint) -> Iterator[Attribute]:
        for label, owner in now.owners.items():
            for name, value in owner.attributes.items():
                is_own = owner.saves_itself and f"{label}.{name}" not in now.owners and name != "env"
                if (is_own or is_absolute_path(value)) and self._is_as_at_start(label, name, now):
                    yield label, name

    def _plan_replays(self, now: Fingerprint, envs: list[SavedEnv]) -> None:
        scope = self._scope
        saving = {owner.env for owner in now.owners.values() if owner.saves_itself}
        is_new_code = any(scope.name_of(code) not in self._known_at_start for code in now.code.values())
        for index, env in enumerate(envs):
            if index not in saving:
                env.replay = is_new_code or bool(scope.libraries or scope.compiled)
                env.hidden = next(
                    (f"it calls {name}, which is compiled" for name in sorted(scope.compiled)), None
                )
        for (label, name), (visibility, what) in now.opaque.items():
            owner = now.owners.get(label)
            if owner is None:
                affected = [env for index, env in enumerate(envs) if visibility and index not in saving]
            elif owner.saves_itself:
                continue
            else:
                first = self._start.owners.get(label)
                is_same = first is not None and first.attributes.get(name) is owner.attributes.get(name)
                is_settled = not visibility and is_same and self._is_as_at_start(label, name, now)
                affected = [] if is_settled else [envs[owner.env]]
            for env in affected:
                env.replay = True
                if visibility is Visibility.UNREADABLE:
                    env.faults.append(f"{title(label, name)} holds a {what}, which cannot be read. {WAY_OUT}")
                elif visibility is Visibility.HIDDEN:
                    env.hidden = f"{title(label, name)} holds a {what}"
                elif visibility is Visibility.SIMULATOR:
                    env.simulator = f"{title(label, name)} holds a {what}"

    def _digest(self, state: Any) -> int:
        return Fingerprint([], {"": {"state": state}}, {}, self._scope).digests[SHARED]["state"]

    def restore(self, envs: Sequence[Any], saved: Saved) -> dict[int, str]:
        """Call after the replays. Returns the envs that are left half changed, and why."""
        if saved.digests is not None:
            self._drop([name for name in self._tables if name not in saved.digests[TABLES]])
        now, failed = self._walk(envs), dict[int, str]()
        self._trusted = set()
        if saved.state_dicts:
            self._load_state_dicts(now, saved, failed)
            before, now = now, self._walk(envs)
            self._trusted = self._left_to_envs(before, now, saved)
        kept: dict[int, set[str]] = {}
        own = [(label, name) for label, name, _ in saved.opaque if _saves_itself(now, label)]
        for label, name in (*saved.local, *self._trusted, *own):
            if label in now.owners:
                kept.setdefault(id(now.owners[label].value), set()).add(name)
        loader = Loader(saved.nodes, saved.data, self._existing(now, saved, kept))
        for index, (env, saved_env) in enumerate(zip(envs, saved.envs, strict=True)):
            if saved_env.root is not None and index not in failed:
                try:
                    if loader.load(saved_env.root, env) is not env:
                        raise Missing("a new env is of another class")
                except Exception as error:
                    failed[index] = _show(error)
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
            if id(value) in self._start.addresses or id(value) not in now.addresses:
                return False
            label = now.addresses[id(value)][0]
            return is_hidden or label in needed or not (label in unlike or label in unlike_attributes)

        return Existing(self._scope, now.members, self._start.members, is_shared, may_overwrite, kept)

    def _load_state_dicts(self, now: Fingerprint, saved: Saved, failed: dict[int, str]) -> None:
        loader = Loader(saved.nodes, saved.data, Existing(self._scope, now.members, {}, _never, _never, {}))
        for label, (root, _) in reversed(saved.state_dicts.items()):  # A wrapper has the last word.
            try:
                now.owners[label].value.load_state_dict(loader.load(root))
            except Missing as reason:
                problem = f"state_dict() has to give plain values, containers and arrays, but {reason}"
                failed[_env_of(label)] = f"{title(label)}.{problem}"
            except Exception as error:
                failed[_env_of(label)] = f"{title(label)}.load_state_dict() raised {_show(error)}"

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

    def differences(self, envs: Sequence[Any], saved: Saved) -> dict[int | None, list[str]]:
        """By env, why it is not the saved one. Under None, what differs outside the envs."""
        found: dict[int | None, list[str]] = {}
        if saved.digests is None:
            return found
        found = {index: list(env.faults) for index, env in enumerate(saved.envs) if env.faults}
        now = self._walk(envs)
        for label, (_, digest) in saved.state_dicts.items():
            if problem := self._reread(now, label, digest):
                found.setdefault(_env_of(label), []).append(f"{title(label)}.state_dict() {problem}")
        expected = {owner: dict(digests) for owner, digests in saved.digests.items()}
        for label, name in saved.local:
            expected[label][name] = self._at_start(label, name) or 0
        changed, opaque = set(map(tuple, saved.changed)), {(a, b): what for a, b, what in saved.opaque}
        reads_order = self.audit.reads_order(now)
        ignored = [] if saved.string_hash == hash("covey") else [TEXT_ORDER]
        names: dict[int | None, list[str]] = {}
        for owner, name in {*_unequal(expected, now.digests), *changed}:
            attribute = name.removesuffix(ORDER).removesuffix(TEXT_ORDER)
            if name != attribute and (not reads_order or name.endswith(tuple(ignored))):
                continue
            if (owner, attribute) in self._trusted or self._is_below_trusted(owner):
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
        return any(f"{owner}.".startswith(f"{label}.{name}.") for label, name in self._trusted)

    def _reread(self, now: Fingerprint, label: str, digest: int) -> str | None:
        is_trusted = label in now.owners and any(
            _env_of(owner) == _env_of(label) for owner, _ in self._trusted
        )
        if not (
            is_trusted or self._scope.libraries or any(visibility for visibility, _ in now.opaque.values())
        ):
            return None  # The fingerprint covers all.
        try:
            is_same = self._digest(now.owners[label].value.state_dict()) == digest
        except Exception as error:
            return f"raised {_show(error)}"
        return None if is_same else "does not give back what load_state_dict() was given"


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


def _show(error: Exception) -> str:
    if isinstance(error, Missing):
        return str(error)
    texts = [text for text in error.args if type(text) is str]  # The env's own `__repr__` may raise.
    return f"{type(error).__name__}({', '.join(map(repr, texts))})"
