"""Collecting from a vector env of torch tensors, on its device. It is read back and checked once a round."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.actors.envs.arrays import is_tensor, on_host
from covey.actors.envs.backends.step import Step, Steps
from covey.actors.envs.backends.tensors import TensorActions, TensorSteps
from covey.actors.envs.backends.vector import VectorEnvs, lacking_last
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.player import Player
from covey.actors.policies.policy import Policy, Tensors, device_of, to_tensors
from covey.actors.rollout import Rollout
from covey.common.state import Array, Columns, take


@dataclass(frozen=True)
class TensorRollout(Rollout):
    """Its `inputs`, `action`, `extras` and `memory` are tensors on a device, and it has no `finals`."""

    lasts: Tensors = field(default_factory=dict)
    """The last inputs of the episodes that ended, in the order of `array[ended]`."""

    def next_inputs(self, steps: Array, envs: Array) -> Columns:
        ended = self.ended
        is_last = ended[steps, envs]
        places = (np.cumsum(ended) - 1).reshape(ended.shape)[steps, envs][is_last]
        successors = take(self.inputs, (steps + 1, envs))
        for name, column in successors.items():
            column[np.flatnonzero(is_last)] = self.lasts[name][places]
        return successors

    def on_host(self) -> Rollout:
        def arrays(tensors: Mapping[str, Any]) -> Columns:
            return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

        lasts, ends = (
            arrays(self.lasts),
            zip(*(index.tolist() for index in np.nonzero(self.ended)), strict=True),
        )
        held: dict[str, Any] = {name: one for name, one in vars(self).items() if name != "lasts"}
        held |= arrays({name: one for name, one in held.items() if is_tensor(one)})
        held |= {"inputs": arrays(self.inputs), "extras": arrays(self.extras)}
        held["finals"] = {end: take(lasts, slice(row, row + 1)) for row, end in enumerate(ends)}
        return Rollout(**held)

    def digested(self) -> list[Array]:
        """On a GPU, the sum of each step's bytes stands for them."""
        if self.action.device.type == "cpu":  # type: ignore[attr-defined]
            return self.on_host().digested()
        grids: list[Any] = [*self.inputs.values(), self.action]
        sums = [grid.flatten(1).view(torch.uint8).sum(1, dtype=torch.int64) for grid in grids]
        return [torch.cat(sums).cpu().numpy(), self.reward, self.terminated, self.truncated, self.valid]


class TensorBatch(ResumableBatch):
    """Between rounds it is a batch like any, whose `inputs` are on the host."""

    _backend: VectorEnvs
    _on_device: TensorSteps | None = None
    _settled: list[Steps]

    def collect(self, player: Player, epsilon: Array, watches_all: bool) -> TensorRollout:
        """As `collect`. Without `watches_all`, metrics see only the steps that end an episode."""
        policy, device, backend = player.policy, device_of(player.policy), self._backend
        continues = self.lengths > 0
        player.reset(~continues)
        memory = torch.tensor(player.memory_of(self.count), device=device)
        steps = self._on_device = self.room(len(epsilon), device)
        self._settled = []
        with self._locating(ahead=1), self.entropy:
            try:
                grids, extras, seen = self.play(policy, steps, player.draw_tensor(epsilon), memory)
            finally:
                self._settle()  # Also after an exception, whose cause may be a bad value in an earlier row.
                self._on_device = None
            if self.recipe.needs_lasts and steps.lacks_lasts():
                raise lacking_last()
        reward, terminated, truncated, valid = (
            np.concatenate([getattr(one, name) for one in self._settled])
            for name in ("reward", "terminated", "truncated", "valid")
        )
        self.inputs = {name: grid[-1].cpu().numpy().copy() for name, grid in steps.inputs.items()}
        backend.stands_at(self.inputs, (terminated | truncated)[-1])
        if player.has_memory:
            player.memory = grids["memory"][-1].cpu().numpy().copy()
            player.reset((terminated | truncated | ~valid)[-1])
        for row, shown in seen.items():
            step = Step({}, reward[row], terminated[row], truncated[row], valid[row])
            if (rows := step.valid & (watches_all | step.terminated | step.truncated)).any():
                action, observation, info = on_host(shown)
                backend.show(action.numpy(), observation, step, info, rows)
        tensors: dict[str, Any] = {"inputs": steps.inputs, "extras": extras, **grids}
        return TensorRollout(
            **tensors,
            reward=reward.astype(np.float32),
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            continues=continues,
            finals={},
            lasts=steps.lasts(*np.nonzero(terminated | truncated)),
        )

    def room(self, length: int, device: torch.device) -> TensorSteps:
        seen, resetting = (
            to_tensors(self.inputs, device),
            torch.tensor(self._backend.resetting, device=device),
        )
        return TensorSteps(length, seen, resetting, self.recipe.spaces, self._backend.mode)

    def play(
        self, policy: Policy, steps: TensorSteps, noises: Tensor, memory: Tensor
    ) -> tuple[Tensors, Tensors, dict[int, Any]]:
        """Fill `steps`, and never wait for the device unless the env raises.

        Returns the actions and the memories, the policy's extras, and by row what metrics are to see.
        """
        backend, decoder = self._backend, TensorActions(self.recipe.spaces, noises.device)
        choices, memories, seen = list[tuple[Tensor, Tensors]](), [memory], {}
        for row, noise in enumerate(noises):
            with torch.no_grad():
                # Copies, since the bits of a product depend on its alignment.
                inputs = {name: grid[row].clone() for name, grid in steps.inputs.items()}
                action, extras, after = policy.step(inputs, noise, memory)
            choices.append((action, extras))
            try:
                outcome = backend.envs[0].step(decoder.decode(action))
            except Exception as error:
                steps.skip(to_tensors(backend.restart(error), noises.device))
            else:
                steps.write(*outcome)
                backend.logged.add(outcome[-1])
                if backend.is_watched:
                    seen[row] = _copied((action, outcome[0], outcome[-1]))
            if memory.shape[1]:
                if policy.remembers_reward():
                    after = torch.cat([after[:, :-1], steps.reward[row].float().unsqueeze(1)], 1)
                memories.append(after)
                goes_on = steps.valid[row] & ~(steps.terminated[row] | steps.truncated[row])
                memory = torch.where(goes_on.unsqueeze(1), after, 0)
        grids = {"action": torch.stack([action for action, _ in choices])}
        grids |= {"memory": torch.stack(memories)} if memory.shape[1] else {}
        return grids, {name: torch.stack([own[name] for _, own in choices]) for name in choices[0][1]}, seen

    def _settle(self) -> None:
        if (steps := self._on_device) and steps.settled < steps.taken:
            self._running, is_sound = steps.read_back()
            self._settled.append(self._running)
            if is_sound:
                self._count(self._running, slice(None))
            else:
                super()._settle()  # It finds the value, and says where it was.
            self._running = None
        else:
            super()._settle()


def _copied(value: Any) -> Any:
    """A simulator overwrites what it has given."""
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return (
        value.detach().clone() if is_tensor(value) else value.copy() if type(value) is np.ndarray else value
    )
