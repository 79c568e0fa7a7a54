"""What a checkpoint holds of a batch of envs."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from covey.actors.envs.restore.codecs.codec import Node
from covey.actors.envs.restore.fingerprint import Attribute
from covey.common.state import State

WAY_OUT = "Give the env state_dict() and load_state_dict() methods that cover it"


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
    reused_world: str | None = None
    """Names a Box2D world that outlives episodes, so that only the first one can be replayed for sure."""
    running: str | None = None
    """Names a thread or process that outlives episodes, and likewise."""
    needs_reset: bool = False
    """Whether its objects are found only once its episode has begun."""
    numbers: dict[str, str] = field(default_factory=dict)
    """By "Class.attribute", the `repr` that a replay has to lead to."""


@dataclass
class Saved:
    envs: list[SavedEnv]
    nodes: list[Node]
    digests: dict[str, dict[str, int]] = field(default_factory=dict)
    local: list[Attribute] = field(default_factory=list)
    """Constants that each process makes for itself, such as the path of a temporary folder."""
    opaque: list[tuple[str, str, str]] = field(default_factory=list)
    """Attributes that hold something that cannot be saved, with its class."""
    state_dicts: dict[str, tuple[Any, int]] = field(default_factory=dict)
    """By owner, what stands for its `state_dict()` among the nodes, and the digest of that."""
    changed: list[Attribute] = field(default_factory=list)
    """The shared variables that have changed since the envs started."""
    inexact: list[str] = field(default_factory=list)
    string_hash: int | None = None
    data: Any = b""
    is_old: bool = False
    """If so, its digests cannot be compared, and its addresses count those in cached properties."""

    def to_state(self) -> State:
        """As two arrays, since a safetensors header cannot hold more than 100 MB."""
        fields = vars(self) | {"envs": [asdict(env) for env in self.envs], "data": None}
        text = json.dumps(fields, separators=(",", ":"), check_circular=False)
        return {"graph": np.frombuffer(text.encode(), np.uint8), "data": np.frombuffer(self.data, np.uint8)}

    @classmethod
    def of(cls, state: State) -> "Saved":
        fields = json.loads(state["graph"].tobytes())
        return cls(**fields | {"envs": [SavedEnv(**env) for env in fields["envs"]], "data": state["data"]})


def describe_error(error: Exception) -> str:
    texts = [text for text in error.args if type(text) is str]  # The env's own `__repr__` may raise.
    return f"{type(error).__name__}({', '.join(map(repr, texts))})"
