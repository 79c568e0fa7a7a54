"""Format 1 saved each env's attributes as a tree, with no fingerprint. This turns the trees into nodes."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from covey.actors.envs.restore.objects.scope import Scope
from covey.actors.envs.restore.save import Saver, as_json
from covey.actors.envs.restore.saved import Saved, SavedEnv
from covey.common.state import State


def upgrade_envs(state: State) -> State:
    """What `EnvBatch.get_state` gave in format 1, as it is today. A newer state is returned as it is."""
    backend = state["backend"]
    if "snapshot" in backend:
        return state
    snapshot = _convert(backend.get("envs", [backend])).to_state()
    return {**state, "backend": {**backend, "snapshot": snapshot, "entropy": {}}}


def differences(saved: dict[str, str], env: Any) -> list[str]:
    """Format 1 checks a replay by the numbers on an env and its wrappers."""
    now: dict[str, str] = {}
    while env is not None:
        numbers = {
            name: item for name, item in vars(env).items() if isinstance(item, int | float | np.number)
        }
        now |= {f"{type(env).__name__}.{name}": repr(number) for name, number in numbers.items()}
        env = env.env if isinstance(env, gym.Wrapper) else None
    changed = ", ".join(name for name, number in saved.items() if now.get(name) != number)
    return (
        [f"{changed} outlives an episode, so replaying the episode did not bring it back"] if changed else []
    )


def _convert(trees: Sequence[State]) -> Saved:
    saver, envs = Saver(lambda value: None, Scope(None)), []
    for tree in trees:
        if "attributes" in tree:
            converter = _Converter(saver)
            envs.append(SavedEnv(converter.convert(tree["attributes"]), converter.has_objects))
        else:
            envs.append(SavedEnv(replay=True, unsaved=tree["not_plain"]))
    return Saved(envs, saver.nodes, data=saver.data)


class _Converter:
    def __init__(self, saver: Saver) -> None:
        self.has_objects = False
        self._saver = saver
        self._by_id: dict[int, list[int]] = {}

    def convert(self, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return self._saver.add(tree, {})
        if tree["kind"] == "same":
            return self._by_id[tree["as"]]
        if (value := _as_value(tree)) is not None:
            saved = self._saver.add(value, {})
            self._by_id[tree.get("id", -1)] = saved
            return saved
        # A place in the list first, since what it holds may refer back to it.
        saved = self._by_id[tree.get("id", -1)] = self._saver.add(object(), {})
        self._saver.nodes[saved[0]] = self._node(tree)
        return saved

    def _node(self, tree: State) -> State:
        keys, items = ([self.convert(item) for item in tree.get(part, [])] for part in ("keys", "items"))
        match tree["kind"]:
            case "enum":
                return dict(tree)
            case "constant":
                return {"kind": "code", "name": tree["name"], "as_fresh": True}
            case "tuple" | "list":
                return {
                    "kind": tree["kind"],
                    "type": f"builtins.{tree['kind']}",
                    "items": items,
                    "maxlen": None,
                }
            case "deque":
                return {"kind": "list", "type": "collections.deque", "items": items, "maxlen": tree["maxlen"]}
            case "dict" if "default" in tree:
                default = self._saver.add(
                    {"int": int, "float": float, "list": list, "dict": dict}[tree["default"]], {}
                )
                node = {"type": "collections.defaultdict", "default": default}
                return {"kind": "dict", "keys": keys, "items": items} | node
            case "dict":
                label = "collections.OrderedDict" if tree["ordered"] else "builtins.dict"
                return {"kind": "dict", "type": label, "keys": keys, "items": items}
            case "generator":
                bits = self._saver.add(np.random.PCG64(0), {})
                self._saver.nodes[bits[0]] |= {"type": "", "state": as_json(tree["state"])}
                return {"kind": "generator", "type": "", "bits": bits}
            case "legacy generator":
                return {"kind": "legacy_generator", "type": "", "state": as_json(tree["state"])}
            case "python generator":
                _, words, gauss = tree["state"]
                attributes = {"gauss_next": gauss}
                return {
                    "kind": "python_generator",
                    "type": "random.Random",
                    "state": words,
                    "attributes": attributes,
                }
        self.has_objects |= tree["foreign"]
        attributes = {name: self.convert(item) for name, item in tree["fields"].items()}
        # Of a space, only the generators were saved.
        is_space = attributes.keys() <= {"_np_random", "spaces"} and "_np_random" in attributes
        node = {
            "type": tree["type"],
            "attributes": attributes,
            "foreign": tree["foreign"],
            "partial": is_space,
        }
        return {"kind": "object"} | node


def _as_value(tree: State) -> Any:
    if tree["kind"] == "number":
        return np.dtype(tree["dtype"]).type(tree["value"])
    return np.array(tree["value"], order=tree["order"]) if tree["kind"] == "array" else None
