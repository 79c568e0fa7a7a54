"""`policy.safetensors`: a policy's tensors, and all that is needed to build it again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from covey.common.errors import ConfigError, suggest
from covey.common.state import Array, Columns, read_tensors, write_tensors
from covey.migrations import NEWEST, Stored, checked, upgraded_fields

FORMAT = NEWEST["policy"]


class TeamMember(Stored):
    """What a policy among several needs besides its table in the settings."""

    masked: bool
    action_mask_from: str
    best_steps: int | None = None
    """In a run's best file: the steps of this policy's own best weights, which are there too."""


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
    policies: dict[str, TeamMember] = Field(default={})
    """Empty if the file has one policy."""
    spare_env_index: int = 0
    """The first `env_index` that the run itself never hands out, for playing the policy beside it."""


@dataclass(frozen=True)
class PolicyFile:
    description: Description
    weights: Columns

    def with_bests(self, bests: Mapping[str, Any]) -> "PolicyFile":
        """`bests` has, by name, the `steps` and `weights` with which that policy did best."""
        policies = {
            name: own.model_copy(update={"best_steps": bests[name]["steps"]}) if name in bests else own
            for name, own in self.description.policies.items()
        }
        more = {f"best.{key}": tensor for best in bests.values() for key, tensor in best["weights"].items()}
        return PolicyFile(self.description.model_copy(update={"policies": policies}), self.weights | more)

    def member(self, name: str, own_best: bool = True) -> "PolicyFile":
        """One of its several policies, as a run that trained only that one's agents would have written it."""
        described = self.description
        if name not in described.policies:
            has = ", ".join(described.policies) or "only one, so leave the name out"
            raise ConfigError(
                f"There is no policy '{name}'.{suggest(name, described.policies)} The run has {has}."
            )
        place, own = list(described.policies).index(name), described.policies[name]
        settings, joint = dict(described.settings["policy"][name]), described.spaces
        is_best = own_best and own.best_steps is not None
        changes = {
            "algorithm": settings.pop("algorithm"),
            "train_agents": settings.pop("agents"),
            "settings": settings,
            "spaces": {
                "observation_space": joint["observation_space"]["spaces"][1 + place][1],
                "action_space": joint["action_space"]["spaces"][place],
                "masked": own.masked,
                "frame_stack": 1,
            },
            "action_mask_from": own.action_mask_from,
            "steps": own.best_steps if is_best else described.steps,
            "policies": {},
        }
        prefix = "best." * is_best + f"members.{place}."
        weights = {
            key.removeprefix(prefix): one for key, one in self.weights.items() if key.startswith(prefix)
        }
        return PolicyFile(described.model_copy(update=changes), weights)

    @property
    def agents_by_policy(self) -> dict[str, list[str]]:
        return {
            name: self.description.settings["policy"][name]["agents"] for name in self.description.policies
        }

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
    for name in sorted(name for name in weights if not name.startswith("best.members.")):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()
