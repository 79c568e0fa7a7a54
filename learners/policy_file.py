"""`policy.safetensors`: a policy's tensors, and all that is needed to build it again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.common.formats import NEWEST, Stored, parse_stored
from covey.common.state import Array, Columns, read_tensors, write_tensors

FORMAT = NEWEST["policy"]


class Description(Stored):
    format: int
    algorithm: str
    settings: dict[str, Any]
    spaces: dict[str, Any]
    env: str
    env_args: dict[str, Any]
    action_mask: bool
    steps: int


@dataclass(frozen=True)
class PolicyFile:
    description: Description
    weights: Columns

    def to_bytes(self) -> bytes:
        return write_tensors(self.weights, self.description.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> "PolicyFile":
        weights, fields = read_tensors(data, where)
        return cls(parse_stored(Description, "policy", fields, where), weights)


def weights_sha256(weights: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()
