"""`policy.safetensors`: a policy's tensors, and all that is needed to build it again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from covey.common.errors import CheckpointError
from covey.common.state import Array, Columns, read_tensors, write_tensors

FORMAT = 1


class Stored(BaseModel):
    """JSON that covey wrote, and checks field by field when it reads it."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class Description(Stored):
    format: int
    algorithm: str
    settings: dict[str, Any]
    spaces: dict[str, Any]
    env: str
    env_args: dict[str, Any]
    action_mask: bool
    steps: int


def parse_stored(kind: type[Any], fields: Any, where: str, newest_format: int) -> Any:
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > newest_format:
        raise CheckpointError(
            f"{where} has format {version}, and this covey reads up to {newest_format}. Upgrade covey."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise CheckpointError(f"{where} lacks the field '{field}'.") from None
        raise CheckpointError(
            f"In {where}, the field '{field}' is {problem['input']!r:.40}. {problem['msg']}."
        ) from None


@dataclass(frozen=True)
class PolicyFile:
    description: Description
    weights: Columns

    def to_bytes(self) -> bytes:
        return write_tensors(self.weights, self.description.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> "PolicyFile":
        weights, fields = read_tensors(data, where)
        return cls(parse_stored(Description, fields, where, FORMAT), weights)


def weights_sha256(weights: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()
