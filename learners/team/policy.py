"""A team's policies as one. Each acts on every row, so a row's bits never depend on the others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.actors.envs.agents.groups import POLICY
from covey.actors.envs.agents.roster import STATE
from covey.actors.policies.networks import NO_STATE
from covey.actors.policies.policy import Architecture, Policy, Tensors
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.common.state import Array
from covey.learners.team.settings import Member, share_of


class View:
    """Finds a member's inputs among the joint ones, which may be arrays or tensors."""

    def __init__(self, member: Member, joint: Spaces, place: int) -> None:
        self.spaces, self.share = member.spaces(joint, place), share_of(joint, place)
        self._flags = self.share.flags.tolist()

    def inputs(self, joint: Mapping[str, Any]) -> dict[str, Any]:
        own = {}
        for name, part in self.spaces.parts.items():
            values = own[name] = joint[self.share.joint_name(name)]
            if part.dtype.itemsize < values.dtype.itemsize:  # The joint spaces keep float64.
                own[name] = values.float() if isinstance(values, Tensor) else values.astype(part.dtype)
        if self.spaces.masked:
            own[MASK] = joint[MASK][..., self._flags]
        return own | ({STATE: joint[STATE]} if self.spaces.state_size and STATE in joint else {})


class TeamPolicy(Policy):
    """The memory has the members' side by side, and then a column for the reward if any remembers that."""

    def __init__(self, members: Sequence[Member], spaces: Spaces) -> None:
        super().__init__(Architecture(spaces))
        self.views = [View(member, spaces, place) for place, member in enumerate(members)]
        self.own = [one.algorithm.policy(view.spaces) for one, view in zip(members, self.views, strict=True)]
        self.members = nn.ModuleList(self.own)
        self.by_agent = {
            agent: own for one, own in zip(members, self.own, strict=True) for agent in one.agents
        }
        self._share_of_noise = max(own.noise_size for own in self.own)
        self.noise_size = self._share_of_noise * len(members)
        self._sizes = [own.initial_memory(1).shape[1] for own in self.own]

    def remembers_reward(self) -> bool:
        return any(own.remembers_reward() for own in self.own)

    def initial_memory(self, rows: int) -> Tensor:
        return torch.zeros(rows, sum(self._sizes) + self.remembers_reward())

    def memory_columns(self, place: int) -> list[int]:
        first = sum(self._sizes[:place])
        columns = list(range(first, first + self._sizes[place]))
        return [*columns[:-1], sum(self._sizes)] if self.own[place].remembers_reward() else columns

    def _noise_of(self, place: int, noise: Tensor) -> Tensor:
        first = place * self._share_of_noise
        return noise[..., first : first + self.own[place].noise_size]

    def explore(self, normal: Tensor, epsilon: Tensor) -> Tensor:
        noise = torch.zeros_like(normal)
        for place, own in enumerate(self.own):
            self._noise_of(place, noise)[:] = own.explore(self._noise_of(place, normal).contiguous(), epsilon)
        return noise

    def step(self, inputs: Tensors, noise: Tensor, memory: Tensor) -> tuple[Tensor, Tensors, Tensor]:
        rows, extras, memories = len(noise), Tensors(), []
        joint = noise.new_zeros(rows, self.spaces.actions.width)
        for place, (own, view) in enumerate(zip(self.own, self.views, strict=True)):
            action, more, after = own.step(
                view.inputs(inputs), self._noise_of(place, noise), memory[:, self.memory_columns(place)]
            )
            joint[:, view.share.columns.tolist()] = action.reshape(rows, -1).float()
            extras |= {f"{place}/{name}": value for name, value in more.items()}
            if self._sizes[place]:  # Another member's row keeps a blank memory.
                memories.append(after * (inputs[POLICY] == place)[:, None])
        memories += [noise.new_zeros(rows, 1)] if self.remembers_reward() else []
        return joint, extras, torch.cat(memories, 1) if memories else NO_STATE

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        return self.step(inputs, noise, self.initial_memory(len(noise)).to(noise.device))[:2]

    def value(self, inputs: Tensors) -> Tensor:
        raise NotImplementedError("Each member's values are in units of its own.")

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for place, own in enumerate(self.own):
            own.set_weights({name: weights[f"members.{place}.{name}"] for name in own.state_dict()})
