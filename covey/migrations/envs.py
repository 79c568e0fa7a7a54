"""The envs in an actor's state, from the formats 1 and 2. `actors/envs/restore` describes today's form."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from covey.common.state import State, as_json

_LEFT_OUT = """
    _cached_spec _saved_kwargs _ezpickle_args _ezpickle_kwargs screen surf clock window window_surface
    mujoco_renderer hole_img ice_img cracked_hole_img elf_images goal_img start_img cliff_img mountain_bg_img
    near_cliff_img tree_img taxi_imgs passenger_img destination_img median_horiz median_vert background_img
    """.split()  # noqa: SIM905


def envs_from_1(actor: State) -> State:
    """Each env's attributes were a tree, with no fingerprint."""
    backend, graph, envs = actor["envs"]["backend"], _Graph(), list[State]()
    for tree in backend.get("envs", [backend]):
        graph.begin_env()
        if "attributes" in tree:
            envs.append({"root": graph.add(tree["attributes"]), "replay": graph.has_objects})
        else:
            envs.append({"replay": True, "unsaved": tree["not_plain"]})
        # Objects were not named by their origin, so they are found only where a reset puts them.
        envs[-1] |= {"needs_reset": True, "numbers": dict(tree.get("numbers", {}))}
    snapshot = _snapshot({"envs": envs, "nodes": graph.nodes}, np.frombuffer(graph.data, np.uint8))
    return _with_backend(actor, {"snapshot": snapshot, "entropy": {}})


def envs_from_2(actor: State) -> State:
    backend = actor["envs"]["backend"]
    if "envs" in backend:
        actor = _with_backend(actor, {"envs": [{"called_at": [], **episode} for episode in backend["envs"]]})
    if "snapshot" in backend:
        return _with_backend(actor, {"snapshot": _snapshot_from_2(backend["snapshot"])})
    return _with_backend(actor, {"snapshots": list(map(_snapshot_from_2, backend["snapshots"]))})


def changed_numbers(layers: Iterable[Any], numbers: Mapping[str, str]) -> list[str]:
    """Why a replay has not brought an env back, going by the numbers that format 1 kept of it."""
    owners = [(type(layer).__name__, vars(layer)) for layer in layers] if numbers else []
    now = {f"{owner}.{name}": item for owner, attributes in owners for name, item in attributes.items()}
    changed = ", ".join(name for name, number in numbers.items() if repr(now.get(name)) != number)
    return [f"{changed} outlives an episode, so replaying the episode did not bring it back"] * bool(changed)


def _snapshot_from_2(snapshot: State) -> State:
    fields = json.loads(snapshot["graph"].tobytes())
    for node in fields["nodes"]:
        _upgrade_node(node)
    return _snapshot(fields | {"is_old": True}, snapshot["data"])


def _upgrade_node(node: State) -> None:
    """Each family had its own names for its parts."""
    if "type" in node:  # Covey's own classes were named with their modules.
        node["type"] = re.sub(r"^covey\.[a-z_.]+\.", "covey.", node["type"])
    if node["kind"] == "object":
        node["left out"] = _LEFT_OUT
    elif node["kind"] == "view":
        node["kind"] = "array"
    elif node["kind"] in ("function", "partial"):
        node["items"] = node.pop("parts")
    elif node["kind"] == "tensor" and "grad" in node:
        node["items"] = [node.pop("grad")]
    elif node["kind"] == "set" and node["type"] != "builtins.set":  # It may be a frozenset.
        node["arguments"] = node["items"]
    elif node["kind"] == "tuple":
        node["arguments"] = node.pop("items")
    for name in node.keys() & {"parts", "cells"}:
        node["arguments"] = node.pop(name)
    for name in node.keys() & {"number", "bits", "seed", "of", "default"}:
        node["arguments"] = [node.pop(name)]


def _snapshot(fields: State, data: Any) -> State:
    return {"graph": np.frombuffer(json.dumps(fields).encode(), np.uint8), "data": data}


def _with_backend(actor: State, changes: State) -> State:
    return {**actor, "envs": {**actor["envs"], "backend": {**actor["envs"]["backend"], **changes}}}


class _Graph:
    """Turns trees into a list of nodes, in which `[n]` stands for node n."""

    def __init__(self) -> None:
        self.nodes: list[State] = []
        self.data = bytearray()

    def begin_env(self) -> None:
        self.has_objects = False
        self._by_id: dict[int, list[int]] = {}

    def add(self, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        if tree["kind"] == "same":
            return self._by_id[tree["as"]]
        # Its place comes first, since what it holds may refer back to it.
        place = self._by_id[tree.get("id", -1)] = self._new({})
        self.nodes[place[0]] = self._node(tree)
        return place

    def _new(self, node: State) -> list[int]:
        self.nodes.append(node)
        return [len(self.nodes) - 1]

    def _stored(self, data: bytes) -> list[int]:
        self.data += data
        return [len(self.data) - len(data), len(self.data)]

    def _node(self, tree: State) -> State:
        keys, items = ([self.add(item) for item in tree.get(part, [])] for part in ("keys", "items"))
        match kind := tree["kind"]:
            case "number":
                number = np.dtype(tree["dtype"]).type(tree["value"])
                data = {"kind": "text", "type": "builtins.bytes", "data": self._stored(number.tobytes())}
                return {"kind": "value", "type": "generic", "parts": [number.dtype.str, self._new(data)]}
            case "array":
                array = np.array(tree["value"], order=tree["order"])
                form = {"dtype": array.dtype.str, "shape": array.shape, "strides": array.strides}
                content = {"writeable": True, "data": self._stored(array.tobytes())}
                return {"kind": "array", "type": "numpy.ndarray", **form, **content}
            case "enum":
                return dict(tree)
            case "constant":
                return {"kind": "code", "name": tree["name"], "as_fresh": True}
            case "tuple" | "list":
                return {"kind": kind, "type": f"builtins.{kind}", "items": items, "maxlen": None}
            case "deque":
                return {"kind": "list", "type": "collections.deque", "items": items, "maxlen": tree["maxlen"]}
            case "dict":
                node = {"kind": "dict", "type": "builtins.dict", "keys": keys, "items": items}
                if "default" in tree:
                    default = self._new({"kind": "code", "name": f"builtins.{tree['default']}"})
                    return node | {"type": "collections.defaultdict", "default": default}
                return node | {"type": "collections.OrderedDict"} if tree["ordered"] else node
            case "generator":
                bits = {"kind": "bit_generator", "type": "", "state": as_json(tree["state"]), "seed": None}
                return {"kind": "generator", "type": "", "bits": self._new(bits)}
            case "legacy generator":
                return {"kind": "legacy_generator", "type": "", "state": as_json(tree["state"])}
            case "python generator":
                _, words, gauss = tree["state"]
                state = {"state": as_json(words), "attributes": {"gauss_next": gauss}}
                return {"kind": "python_generator", "type": "random.Random", **state}
        self.has_objects |= tree["foreign"]
        attributes = {name: self.add(item) for name, item in tree["fields"].items()}
        # Of a space, only the generators were saved.
        is_space = attributes.keys() <= {"_np_random", "spaces"} and "_np_random" in attributes
        flags = {"foreign": tree["foreign"], "partial": is_space}
        return {"kind": "object", "type": tree["type"], "attributes": attributes, **flags}
