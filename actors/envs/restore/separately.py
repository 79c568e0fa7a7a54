"""Envs that are saved one by one, so that a batch's state can be cut up and joined in any way."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from covey.actors.envs.restore.audit import title
from covey.actors.envs.restore.fingerprint import SHARED, TABLES
from covey.actors.envs.restore.restoring import Restorer
from covey.actors.envs.restore.saved import Saved
from covey.actors.envs.restore.snapshots import Snapshots
from covey.common.state import State, concatenate, take

SEPARATE = "snapshots"
"""In a backend's state, in place of the one `snapshot` of all its envs."""


class SeparateRestorer(Restorer):
    """Restores each env from its own `Saved`. The one that its methods are given is `summary`."""

    def __init__(self, each: Sequence[tuple[Snapshots, Saved]]) -> None:
        self._each, saved = [(Restorer(snapshots), own) for snapshots, own in each], [own for _, own in each]
        state_dicts = {label: entry for own in saved for label, entry in own.state_dicts.items()}
        self.summary = Saved([own.envs[0] for own in saved], [], state_dicts=state_dicts)

    def restore(self, envs: Sequence[Any], saved: Saved) -> dict[int, str]:
        failed = (restorer.restore([env], own) for env, (restorer, own) in zip(envs, self._each, strict=True))
        return {index: reasons[0] for index, reasons in enumerate(failed) if reasons}

    def differences(self, envs: Sequence[Any], saved: Saved) -> dict[int | None, list[str]]:
        found: dict[int | None, list[str]] = {}
        for index, (env, (restorer, own)) in enumerate(zip(envs, self._each, strict=True)):
            for place, reasons in restorer.differences([env], own).items():
                found.setdefault(None if place is None else index, []).extend(reasons)
        return found


def shared_among(snapshots: Sequence[Snapshots]) -> str | None:
    """Names an object that two of the envs hold, other than a constant of their code."""
    held: set[int] = set()
    for own in snapshots:
        addresses = own.start.addresses
        functions = [
            one for members in own.start.members.values() for one in members if type(one) is FunctionType
        ]
        private = {key for key, (label, _) in addresses.items() if not _is_constant(label)}
        private -= set(map(id, filter(own.scope.is_library_function, functions)))
        if common := held & private:
            return min(title(addresses[key][0]) for key in common)
        held |= private
    return None


def _is_constant(label: str) -> bool:
    """Wrappers pass on an env's `metadata`, which belongs to its class."""
    return label.startswith((SHARED, TABLES)) or label.endswith(".metadata")


def is_separate(state: State) -> bool:
    return SEPARATE in state["backend"]


def cut_state(state: State, envs: slice, columns: slice) -> State:
    """Of an `EnvBatch` whose envs were saved separately."""
    backend = state["backend"]
    entropy = [backend["entropy"].get(str(index), {}) for index in range(envs.start, envs.stop)]
    own = {name: backend[name][envs] for name in ("envs", SEPARATE)} | {"entropy": _by_index(entropy)}
    return {"backend": own, "inputs": take(state["inputs"], columns), **take(_counters(state), columns)}


def join_states(states: Sequence[State]) -> State:
    """The inverse of `cut_state`."""
    backends = [state["backend"] for state in states]
    entropy = [own["entropy"].get(str(index), {}) for own in backends for index in range(len(own["envs"]))]
    joined = {name: [item for own in backends for item in own[name]] for name in ("envs", SEPARATE)}
    return {
        "backend": joined | {"entropy": _by_index(entropy)},
        "inputs": concatenate([state["inputs"] for state in states]),
        **concatenate(list(map(_counters, states))),
    }


def _by_index(items: Sequence[Any]) -> State:
    return {str(index): item for index, item in enumerate(items)}


def _counters(state: State) -> State:
    return {name: column for name, column in state.items() if name not in ("backend", "inputs")}
