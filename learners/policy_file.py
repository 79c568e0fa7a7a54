"""`policy.safetensors`: a policy's tensors, and all that is needed to build it again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from covey.common.state import Array, Columns, read_tensors, write_tensors
from covey.migrations import NEWEST, Stored, checked, upgraded_fields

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
    env_entry_point: str | None = None
    wrappers: list[str] = Field(default=[])
    action_mask_from: str = "info"
    autoreset: str | None = None
    """That of a vector env which declares none."""
    single_instance: bool | None = None
    eval_env_args: dict[str, Any] = Field(default={})
    stochastic: bool = False
    """Whether it samples its actions unless told otherwise."""
    eval_stochastic: bool = False
    """Whether its evaluations did."""
    eval_envs: int = 32
    info_metrics: list[str] = Field(default=[])
    agents: list[str] = Field(default=[])
    """Those of a PettingZoo env, in the order that `agent_id` counts them."""
    train_agents: list[str] = Field(default=[])
    agent_id: bool = False
    eval_opponent: str | list[str] | dict[str, str | list[str]] | None = None
    spare_env_index: int = 0
    """The first `env_index` that the run itself never hands out, for playing the policy beside it."""


@dataclass(frozen=True)
class PolicyFile:
    description: Description
    weights: Columns

    def to_bytes(self) -> bytes:
        return write_tensors(self.weights, self.description.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> "PolicyFile":
        weights, fields = read_tensors(data, where)
        if isinstance(fields, dict):  # `checked` refuses anything else.
            fields = upgraded_fields("policy", fields | {"weights": weights}, where)
            weights = fields.pop("weights")
        return cls(checked(Description, fields, where), weights)


def weights_sha256(weights: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()
