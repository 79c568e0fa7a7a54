"""The one place where a policy chooses actions: in training, evaluation, recording and serving."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from covey.actors.noise import NoiseSource
from covey.actors.policies.fast import fast_forward
from covey.actors.policies.policy import Policy, Tensors, device_of, to_tensors, with_memory
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns

if TYPE_CHECKING:
    from covey.actors.envs.backends.step import Step


class Choice(NamedTuple):
    action: Array
    """[batch, ...], as the policy gives it. `spaces.actions.decode` turns it into the env's."""
    kept: Any
    """What `Player.extras` needs."""


class _Forward(Protocol):
    def choose(self, inputs: Columns, noise: Array, memory: Array | None) -> tuple[Array, Any, Array | None]:
        """The actions, what `extras` needs, and the next memory. None stands for a blank or empty one."""

    def extras(self, kept: Sequence[Any]) -> Columns: ...


class _ModuleForward:
    """Any policy, through its own `step`."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._device = policy, device_of(policy)

    @torch.inference_mode()
    def choose(
        self, inputs: Columns, noise: Array, memory: Array | None
    ) -> tuple[Array, Tensors, Array | None]:
        policy, device = self._policy, self._device
        before = _memory_tensor(policy, memory, len(noise)).to(device)
        action, extras, after = policy.step(
            to_tensors(inputs, device), torch.from_numpy(noise).to(device), before
        )
        if before.shape[1] and after.shape != before.shape:
            raise ConfigError(
                f"{type(policy).__name__} has memory, so it needs step(inputs, noise, memory). Given a "
                f"memory of shape {tuple(before.shape)}, that must return one like it, not "
                f"{tuple(after.shape)}."
            )
        return action.cpu().numpy(), extras, after.cpu().numpy() if before.shape[1] else None

    @torch.inference_mode()
    def extras(self, kept: Sequence[Tensors]) -> Columns:
        return {name: torch.stack([step[name] for step in kept]).cpu().numpy() for name in kept[0]}


class Player:
    """Plays a policy on a batch of envs, one row each, and lives as long as they do.

    Change the policy's weights only through `set_weights`.
    If the policy has memory, each `act` is followed by `observe`, or by `reward` and `reset`.
    """

    def __init__(self, policy: Policy, source: NoiseSource | None = None, same_bits: bool = False) -> None:
        """`source` gives standard normal draws. Without one, the player is greedy.

        With `same_bits`, it rounds exactly as the policy's modules do, which is slower.
        """
        self.policy, self.source, self._same_bits = policy, source, same_bits
        self._forward: _Forward | None = None
        self.has_memory = policy.initial_memory(1).numel() > 0
        self.memory: Array | None = None
        """[batch, size], or None before the first step and if it is empty. It is never changed in place."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Player, (self.policy, self.source, self._same_bits), {"memory": self.memory}

    def set_weights(self, weights: Columns) -> None:
        self.policy.set_weights(weights)
        self._forward = None

    def _prepare(self) -> _Forward:
        fast = fast_forward(self.policy, self._same_bits) if device_of(self.policy).type == "cpu" else None
        self._forward = fast or _ModuleForward(self.policy)
        return self._forward

    @torch.inference_mode()
    def draw_noise(self, epsilon: Array) -> Array:
        """Noise [..., batch, noise_size], given the chance of a random action [..., batch].

        A whole rollout's noise is drawn in one call, which is faster than a call for each step.
        """
        shape = (*epsilon.shape, self.policy.noise_size)
        if self.source is None:
            return np.zeros(shape, np.float32)
        return self.explore(self.source.draw(shape), epsilon)

    def explore(self, draws: Array, epsilon: Array) -> Array:
        """As `draw_noise`, from standard normal draws that have been made already."""
        return self._explore(draws, epsilon).cpu().numpy()

    def draw_tensor(self, epsilon: Array) -> Tensor:
        """As `draw_noise`, on the policy's device."""
        assert self.source is not None
        return self._explore(self.source.draw((*epsilon.shape, self.policy.noise_size)), epsilon)

    @torch.no_grad()
    def _explore(self, draws: Array, epsilon: Array) -> Tensor:
        normal = torch.tensor(draws, device=device_of(self.policy))
        return self.policy.explore(normal, normal.new_tensor(epsilon, dtype=torch.float32))

    def act(self, inputs: Columns, noise: Array | None = None) -> Choice:
        """`noise` is one step of `draw_noise`. Without it, the actions are greedy."""
        if noise is None:
            noise = np.zeros((_rows(inputs), self.policy.noise_size), np.float32)
        action, kept, self.memory = (self._forward or self._prepare()).choose(inputs, noise, self.memory)
        return Choice(action, kept)

    def memory_of(self, rows: int) -> Array:
        return _memory_tensor(self.policy, self.memory, rows).cpu().numpy()

    @torch.inference_mode()
    def value(self, inputs: Columns) -> Array:
        """In units of the policy's `reward_scale`."""
        memory = _memory_tensor(self.policy, self.memory, _rows(inputs))
        return self.policy.value(with_memory(to_tensors(inputs), memory)).numpy()

    def reward(self, reward: Array) -> None:
        """What the last actions earned."""
        if self.memory is not None and self.policy.remembers_reward():
            self.memory = np.concatenate([self.memory[:, :-1], reward[:, None]], 1, dtype=np.float32)

    def reset(self, rows: Array) -> None:
        """Forget the episodes of the flagged rows."""
        if self.memory is not None and rows.any():
            self.memory = np.where(rows[:, None], np.float32(0), self.memory)

    def observe(self, step: "Step") -> Array | None:
        """Take in what the last actions led to. Returns the memory before it is reset."""
        if self.memory is None:
            return None
        self.reward(step.reward)
        remembered = self.memory
        self.reset(step.terminated | step.truncated | ~step.valid)
        return remembered

    def extras(self, choices: Sequence[Choice]) -> Columns:
        """What else the policy gives with its actions, such as `log_prob`, as [choices, batch, ...]."""
        return (self._forward or self._prepare()).extras([choice.kept for choice in choices])


def _memory_tensor(policy: Policy, memory: Array | None, rows: int) -> Tensor:
    if memory is not None:
        return torch.asarray(memory, copy=True)
    initial = policy.initial_memory(rows)
    if initial.ndim != 2 or len(initial) != rows or initial.any():
        raise ConfigError(
            f"{type(policy).__name__}.initial_memory(rows) must give zeros [rows, size], as every reset does."
        )
    return initial


def _rows(inputs: Columns) -> int:
    return len(next(iter(inputs.values())))
