"""Steps of a vector env of torch tensors, written on its device. Only `read_back` ever waits for that."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from covey.actors.envs.arrays import is_tensor
from covey.actors.envs.backends.step import Steps
from covey.actors.envs.backends.vector_info import last_observations
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK, ActionPart, Choices, Continuous
from covey.actors.spaces.observations import BadValue, Part
from covey.common.state import Array

Tensors = dict[str, Tensor]
_FLAGS = ("terminated", "truncated", "valid")


class TensorSteps:
    """As `Steps`, and filled by the same rules as `VectorEnvs.step`. Tensors are [steps, envs, ...]."""

    def __init__(self, length: int, seen: Tensors, resetting: Tensor, spaces: Spaces, mode: AutoresetMode):
        self._spaces, self._is_same_step, self.resetting = spaces, mode is AutoresetMode.SAME_STEP, resetting
        self.inputs = {name: rows.new_empty((length + 1, *rows.shape)) for name, rows in seen.items()}
        for name, rows in seen.items():
            self.inputs[name][0] = rows
        shape = (length, len(resetting))
        self.reward = resetting.new_zeros(shape, dtype=torch.float64)
        self.terminated, self.truncated, self.valid, self._has_last = resetting.new_zeros((4, *shape))
        self._lasts: Tensors = {}
        """The last observations, where `_has_last`."""
        self._is_whole: Tensors = {}
        """By name, whether all values that had to be cast to integers or flags survived that."""
        self.taken = self.settled = 0

    @torch.no_grad()
    def write(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        row, valid = self.taken, ~self.resetting
        reward = self._tensor("reward", reward, valid.shape)
        terminated = self._tensor("terminated", terminated, valid.shape).bool() & valid
        ended = terminated | (self._tensor("truncated", truncated, valid.shape).bool() & valid)
        self.reward[row] = torch.where(valid, reward, 0)
        self.terminated[row], self.truncated[row], self.valid[row] = terminated, ended ^ terminated, valid
        self._copy(self.inputs, row + 1, observation, info.get(MASK))
        if self._is_same_step:
            self._keep_lasts(info, terminated)
        else:
            self.resetting = ended
            if MASK in self.inputs:
                self.inputs[MASK][row + 1] |= terminated.unsqueeze(1)
        self.taken += 1

    def skip(self, seen: Tensors) -> None:
        """A step that was no transition, after which every env begins again."""
        self.taken, self.resetting = self.taken + 1, torch.zeros_like(self.resetting)
        for name, rows in seen.items():
            self.inputs[name][self.taken] = rows

    def _keep_lasts(self, info: Mapping[str, Any], terminated: Tensor) -> None:
        if (key := last_observations(info)) is None:
            return
        row, last, last_info = self.taken, info[key], info.get("final_info")
        self._lasts = self._lasts or {name: torch.zeros_like(grid[1:]) for name, grid in self.inputs.items()}
        has_last = self._has_last[row]
        has_last[:] = self._tensor(f"_{key}", info[f"_{key}"], has_last.shape) if f"_{key}" in info else True
        if isinstance(last, list) or getattr(last, "dtype", None) == np.dtype(object):  # One for each env.
            for env, own in enumerate(last):
                has_last[env] &= own is not None
                for name, part in self._spaces.parts.items() if own is not None else ():
                    self._lasts[name][row, env] = self._tensor(name, _within(part, own), part.shape)
        else:
            self._copy(self._lasts, row, last, None, has_mask=False)
        if MASK in self._lasts:
            mask = last_info.get(MASK) if isinstance(last_info, Mapping) else None
            if mask is None:
                has_last &= terminated
            else:
                self._lasts[MASK][row] = self._tensor(MASK, mask, self._lasts[MASK].shape[1:])
            self._lasts[MASK][row] |= terminated.unsqueeze(1)

    def _copy(self, grids: Tensors, row: int, observation: Any, mask: Any, has_mask: bool = True) -> None:
        values = {name: _within(part, observation) for name, part in self._spaces.parts.items()}
        if has_mask and MASK in grids:
            if mask is None:
                raise BadValue(MASK, "is missing from info, though the first reset gave one")
            values[MASK] = mask
        for name, value in values.items():
            place = grids[name][row]
            place.copy_(value := self._tensor(name, value, place.shape))
            if has_mask and place.dtype != value.dtype and not place.is_floating_point():
                self._is_whole[name] = (place == value).all() & self._is_whole.get(name, True)

    def _tensor(self, name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        if isinstance(value, list) and value and is_tensor(value[0]):
            value = torch.stack(value)
        tensor = torch.as_tensor(value, device=self.resetting.device)
        if tensor.shape != shape:
            raise BadValue(name, f"has shape {tuple(tensor.shape)}, not {tuple(shape)}")
        return tensor

    def lasts(self, steps: Array, envs: Array) -> Tensors:
        """The last inputs of the episodes that ended there. Without them, those before the step stand in."""
        if not self._is_same_step:
            return {name: grid[steps + 1, envs] for name, grid in self.inputs.items()}
        lasts = {name: grid[steps, envs] for name, grid in self.inputs.items()}
        for name in self._spaces.parts if self._spaces.frame_stack > 1 else ():
            lasts[name] = torch.cat([lasts[name][:, 1:], lasts[name][:, -1:]], 1)
        for name, grid in self._lasts.items():
            is_given = self._has_last[steps, envs].view(-1, *[1] * (grid.ndim - 2))
            lasts[name] = torch.where(is_given, grid[steps, envs], lasts[name])
        return lasts

    def lacks_lasts(self) -> bool:
        return self._is_same_step and bool(((self.terminated | self.truncated) & ~self._has_last).any())

    def read_back(self) -> tuple[Steps, bool]:
        """The steps since the last call, and whether all their values are sound. Only if not, with inputs."""
        span, self.settled = slice(self.settled, self.taken), self.taken
        outcome = torch.stack([self.reward[span], *(getattr(self, name)[span] for name in _FLAGS)])
        *grids, verdict = torch.cat([outcome, self._is_sound(span).expand_as(outcome[:1])]).cpu().numpy()
        is_sound, length = bool(verdict.all()), span.stop - span.start
        seen = (
            {name: grid[span.start : span.stop + 1].cpu().numpy() for name, grid in self.inputs.items()}
            if not is_sound
            else {}
        )
        steps = Steps(length, {name: grid[0] for name, grid in seen.items()} or {"": verdict[0]})
        for name, grid in zip(("reward", *_FLAGS), grids, strict=True):
            getattr(steps, name)[:] = grid
        steps.taken = length
        if not is_sound:
            for name, is_whole in self._is_whole.items():
                if not is_whole:
                    raise BadValue(name, "holds a value that its space cannot hold")
            steps.inputs = seen
            rows, envs = np.nonzero(steps.terminated | steps.truncated)
            lasts = {name: one.cpu().numpy() for name, one in self.lasts(rows + span.start, envs).items()}
            for place, (row, env) in enumerate(zip(rows.tolist(), envs.tolist(), strict=True)):
                steps.rows[row].finals[env] = {name: one[place : place + 1] for name, one in lasts.items()}
        return steps, is_sound

    def _is_sound(self, span: slice) -> Tensor:
        after = slice(span.start + 1, span.stop + 1)
        verdicts = [self.reward[span].float().isfinite().all(), *self._is_whole.values()]
        counts = self._has_last[span] & (self.terminated[span] | self.truncated[span])
        for name, grid in self.inputs.items():
            verdicts.append(self._good_rows(name, grid[after]).all())
            if name in self._lasts:
                verdicts.append((self._good_rows(name, self._lasts[name][span]) | ~counts).all())
        return torch.stack(verdicts).all()

    def _good_rows(self, name: str, grid: Tensor) -> Tensor:
        """[steps, envs], by the rules of `Spaces.check`."""
        part = self._spaces.parts.get(name)
        if part is None:
            by_dimension = torch.split(grid, self._spaces.choices.sizes.tolist(), 2)
            good = torch.stack([own.any(2) for own in by_dimension], 2)
        elif part.sizes is not None and part.start is not None:
            good = (grid >= grid.new_tensor(part.start)) & (grid < grid.new_tensor(part.start + part.sizes))
        elif part.is_binary:
            good = (grid == 0) | (grid == 1)
        else:
            good = (
                grid.isfinite()
                if grid.is_floating_point()
                else grid.new_ones(grid.shape[:2], dtype=torch.bool)
            )
        return good.reshape(*grid.shape[:2], -1).all(2)


def _within(part: Part, observation: Any) -> Any:
    try:
        return part.within(observation)
    except (KeyError, IndexError, TypeError):
        raise BadValue(part.name, "is missing") from None


class TensorActions:
    """`Actions.decode` on a device."""

    def __init__(self, spaces: Spaces, device: torch.device) -> None:
        self._actions = spaces.actions
        self._constants = [
            [torch.tensor(array, device=device) for array in _constants_of(part.actions)]
            for part in spaces.actions.parts
        ]

    def decode(self, actions: Tensor) -> Any:
        flat = actions.reshape(len(actions), -1)
        pairs = zip(self._actions.parts, self._constants, strict=True)
        return self._actions.nest([_decoded(part, flat[:, part.columns], *own) for part, own in pairs])


def _constants_of(actions: Choices | Continuous) -> list[Array]:
    like = np.zeros((), actions.space.dtype)
    if isinstance(actions, Choices):
        return [like, np.asarray(actions.start)]
    return [like, *map(np.asarray, (actions.middle, actions.reach, actions.low, actions.high))]


def _decoded(part: ActionPart, own: Tensor, like: Tensor, offset: Tensor, *box: Tensor) -> Tensor:
    own = own.reshape(len(own), *part.shape)
    if not box:
        return (own + offset).to(like.dtype)
    reach, low, high = box
    scaled = offset + reach * own.double()
    return (scaled if like.is_floating_point() else scaled.round()).clamp(low, high).to(like.dtype)
