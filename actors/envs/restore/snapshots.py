"""Saves a batch of envs, with their fingerprint and a plan for restoring them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from covey.actors.envs.restore.audit import Audit, draws_at_random, filled_caches, title
from covey.actors.envs.restore.codecs.codec import Node
from covey.actors.envs.restore.fingerprint import (
    ORDER,
    SHARED,
    TABLES,
    TEXT_ORDER,
    Address,
    Attribute,
    Fingerprint,
    digest_of_value,
    is_absolute_path,
)
from covey.actors.envs.restore.objects.native import Visibility, is_running
from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.save import Saver, TooLarge
from covey.actors.envs.restore.saved import WAY_OUT, Saved, SavedEnv, describe_error
from covey.common.secrets import holds_secret
from covey.common.state import State


class Snapshots:
    def __init__(self, envs: Sequence[Any], factory: Any) -> None:
        """Call after the envs' first reset. A restore begins from the same point, so it finds the same."""
        self.scope = Scope(factory)
        self._tables: dict[str, Any] = {}
        """Large values that have not changed since the start. New envs have them too."""
        first = self.walk(envs)
        self._tables = dict(first.large)
        self.start = self.walk(envs) if self._tables else first
        while unfit := [
            name
            for (owner, name), (visibility, _) in self.start.opaque.items()
            if owner == TABLES and visibility
        ]:
            self._drop(unfit)
            self.start = self.walk(envs)
        self._known_at_start = set(self.scope.known)
        self._at_start = {*self.start.addresses, *map(id, self.scope.met())}
        self._misses = {id(cache): cache.cache_info().misses for _, cache in self._caches(self.start)}
        self.audit = Audit(self.scope, self.start)
        self.start.release_weakly_held()

    def walk(self, envs: Sequence[Any], with_cached: bool = False) -> Fingerprint:
        scope = self.scope
        while True:  # Ends when the walk has met no new code.
            walk = Fingerprint(envs, scope.variables(), self._tables, scope, with_cached)
            if not scope.extend(walk.code.values()):
                return walk

    def _caches(self, walk: Fingerprint) -> list[tuple[str, Any]]:
        return list(filled_caches(itertools.chain(self.scope.met(), *walk.members.values()), self.scope))

    def _has_grown_for_good(self, cache: Any) -> bool:
        """Whether it may hold results of earlier episodes, which no replay computes again."""
        lasts = id(cache) in self._at_start and not self.scope.uses("cache_clear")
        return lasts and cache.cache_info().misses != self._misses.get(id(cache))

    def _drop(self, tables: Sequence[str]) -> None:
        self._tables = {name: table for name, table in self._tables.items() if name not in tables}

    def keep_tables(self, names: Collection[str]) -> None:
        self._drop([name for name in self._tables if name not in names])

    def save(self, envs: Sequence[Any]) -> State:
        saved = Saved([SavedEnv() for _ in envs], [], string_hash=hash("covey"))
        now = self.walk(envs)
        while stale := [name for name in self._tables if not self._is_constant(name, now)]:
            self._drop(stale)
            now = self.walk(envs)
        self.audit.look_at(now)
        saved.digests, saved.changed, saved.inexact = now.digests, self.audit.changed, self.audit.reasons
        saved.local = list(self._local(now))
        saved.opaque = [(*attribute, what) for attribute, (_, what) in now.opaque.items()]
        self._plan_replays(now, saved.envs)

        constants, changed = (SHARED, TABLES), {".".join(variable) for variable in self.audit.changed}

        def constant_at(value: Any) -> Address | None:
            address = now.addresses.get(id(value))
            if not address or (address[0] in changed and address[1]):  # A new process has others there.
                return None
            return address if address[0].startswith(constants) else None

        saver = Saver(
            constant_at, self.scope, now.addresses.keys() - now.met_again - self.start.addresses.keys()
        )
        try:
            for env, saved_env in zip(envs, saved.envs, strict=True):
                saver.is_replayed = saved_env.replay
                saved_env.root = saver.add(env, self.start.addresses)
        except TooLarge as reason:
            saver = Saver(constant_at, self.scope)
            for saved_env in saved.envs:
                saved_env.root, saved_env.replay, saved_env.unsaved = None, True, str(reason)
        if self.scope.uses("id"):
            self._find_addresses(now, saver.nodes, saved.envs)
        constants = (TABLES, TABLES)  # A state dict gets copies of everything else.
        for label, owner in now.owners.items():
            if owner.saves_itself and not owner.depth:
                saver.forget()
                try:
                    state = owner.value.state_dict()
                    saved.state_dicts[label] = saver.add(state, {}), digest_of_value(state, self.scope)
                except Exception as error:
                    saved.envs[owner.env].faults.append(
                        f"{title(label)}.state_dict() raised {describe_error(error)}"
                    )
        for label, name in saved.local:  # A restore does without, and a weak password could be guessed.
            saved.digests[label][name] = 0
        saved.nodes, saved.data = saver.nodes, saver.data
        return saved.to_state()

    def _is_constant(self, table: str, now: Fingerprint) -> bool:
        before, after = self.start.digests[TABLES], now.digests[TABLES]
        is_same = all(before.get(table + part) == after.get(table + part) for part in ("", ORDER, TEXT_ORDER))
        return is_same and f"{TABLES}.{table}" in now.referenced

    def _is_as_at_start(self, owner: str, name: str, now: Fingerprint) -> bool:
        return name in now.digests[owner] and now.digests[owner][name] == self.at_start(owner, name)

    def at_start(self, owner: str, name: str) -> int | None:
        return self.start.digests.get(owner, {}).get(name)

    def _local(self, now: Fingerprint) -> Iterator[Attribute]:
        for label, owner in now.owners.items():
            for name, value in owner.attributes.items():
                is_own = owner.saves_itself and f"{label}.{name}" not in now.owners and name != "env"
                is_hidden = now.opaque.get((label, name), [None])[0] is Visibility.HIDDEN  # As a process is.
                may_differ = is_own or is_hidden or is_absolute_path(value) or holds_secret(value)
                if may_differ and self._is_as_at_start(label, name, now):
                    yield label, name

    def _plan_replays(self, now: Fingerprint, envs: list[SavedEnv]) -> None:
        scope = self.scope
        saving = {owner.env for owner in now.owners.values() if owner.saves_itself}
        is_new_code = any(scope.name_of(code) not in self._known_at_start for code in now.code.values())
        caches = self._caches(now)
        drawn = {
            f"a resume empties the cache of {name}(), which holds random draws. Keep them on the env"
            for name, cache in caches
            if draws_at_random(cache) and self._has_grown_for_good(cache)
        }
        for index, env in enumerate(envs):
            if index not in saving:
                env.faults += sorted(drawn)
                env.replay = is_new_code or bool(caches or scope.libraries or scope.compiled)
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
                first = self.start.owners.get(label)
                is_same = first is not None and first.attributes.get(name) is owner.attributes.get(name)
                is_settled = not visibility and is_same and self._is_as_at_start(label, name, now)
                affected = [] if is_settled else [envs[owner.env]]
            members = now.members.get(f"{label}.{name}", ()) if visibility else ()
            lasting = [item for item in members if id(item) in self.start.addresses]
            for env in affected:
                env.replay = True
                if visibility is Visibility.UNREADABLE:
                    env.faults.append(f"{title(label, name)} holds a {what}, which cannot be read. {WAY_OUT}")
                elif visibility is Visibility.HIDDEN:
                    env.hidden = f"{title(label, name)} holds a {what}"
                    if any(map(is_running, lasting)):
                        env.running = title(label, name)
                elif visibility is Visibility.SIMULATOR:
                    env.simulator = f"{title(label, name)} holds a {what}"
                    if _has_world(lasting, label):
                        env.reused_world = title(label, name)

    def _find_addresses(self, now: Fingerprint, nodes: list[Node], envs: list[SavedEnv]) -> None:
        """What `id()` gave names no object in another process, though it comes back as saved."""
        places = {
            now.addresses[item][0]: None
            for node in nodes
            for item in (*node.get("keys", ()), *node.get("items", ()), *node.get("arguments", ()))
            if type(item) is int and item in now.addresses
        }
        for label in list(places)[:1]:
            for env in envs:
                env.faults.append(
                    f"it keeps the id() of an object in {title(label)}, which differs between processes. "
                    "Use the object itself as the key"
                )


def _has_world(members: Sequence[Any], label: str) -> bool:
    """A Box2D world's past bodies decide the order of its contacts. CarRacing's are only with sensors."""
    is_racing = title(label).partition(".")[0] == "CarRacing"
    return not is_racing and any(type(item).__name__ == "b2World" for item in members)
