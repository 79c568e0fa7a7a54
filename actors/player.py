"""The one place where a policy chooses actions: in training, evaluation, recording and serving."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from covey.actors.noise import NoiseSource
from covey.actors.policies.fast import fast_forward
from covey.actors.policies.policy import Policy, Tensors, device_of, to_tensors
from covey.actors.rollout import MEMORY
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns

if TYPE_CHECKING:
    from covey.actors.envs.batch import EnvBatch
    from covey.actors.envs.step import Step


class Choice(NamedTuple):
    action: Array
    """[batch, ...], as the policy gives it. `spaces.actions.decode` turns it into the env's."""
    kept: Any
    """What `Player.extras` needs."""


class _Forward(Protocol):
    def choose(self, inputs: Columns, noise: Array) -> tuple[Array, Any]: ...

    def extras(self, kept: Sequence[Any]) -> Columns: ...


class _ModuleForward:
    """Any policy, through its own `forward`."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._device = policy, device_of(policy)

    def choose(self, inputs: Columns, noise: Array) -> tuple[Array, Tensors]:
        with torch.inference_mode():
            action, extras = self._policy(
                to_tensors(inputs, self._device), torch.from_numpy(noise).to(self._device)
            )
        return action.cpu().numpy(), extras

    @torch.inference_mode()
    def extras(self, kept: Sequence[Tensors]) -> Columns:
        return {name: torch.stack([step[name] for step in kept]).cpu().numpy() for name in kept[0]}


class Player:
    """Plays a policy on a batch of envs, one row each, and lives as long as they do.

    `act` takes arrays, and `play` takes envs. Change the policy's weights only through `set_weights`.
    If the policy has memory, each `act` is followed by `observe`, or by `reward` and `reset`.
    """

    def __init__(self, policy: Policy, source: NoiseSource | None = None, same_bits: bool = False) -> None:
        """`source` gives standard normal draws. Without one, the player is greedy.

        With `same_bits`, it rounds exactly as the policy's modules do, which is slower.
        """
        self.policy, self.source, self._same_bits = policy, source, same_bits
        self._forward: _Forward | None = None
        self.has_memory = policy.initial_memory(0) is not None
        self.memory: Array | None = None
        """[batch, size], or None before the first step. It is replaced, and never changed in place."""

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
        normal = torch.tensor(self.source.draw(shape), device=device_of(self.policy))
        return self.policy.explore(normal, normal.new_tensor(epsilon, dtype=torch.float32)).cpu().numpy()

    def forward(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """The actions and extras. Export traces this, so it stays within torch.

        A policy's memory is among the inputs, and its next memory among the extras.
        """
        policy: Any = self.policy
        if not self.has_memory:
            return policy(inputs, noise)  # type: ignore[no-any-return]
        seen = {name: column for name, column in inputs.items() if name != MEMORY}
        action, extras, memory = policy.step(seen, noise, inputs[MEMORY])
        return action, extras | {MEMORY: memory}

    def act(self, inputs: Columns, noise: Array | None = None) -> Choice:
        """`noise` is one step of `draw_noise`. Without it, the actions are greedy."""
        if noise is None:
            noise = np.zeros((_rows(inputs), self.policy.noise_size), np.float32)
        if not self.has_memory:
            return Choice(*(self._forward or self._prepare()).choose(inputs, noise))
        with torch.inference_mode():
            tensors = to_tensors(inputs | {MEMORY: self.memory_of(len(noise))}, device_of(self.policy))
            action, extras = self.forward(tensors, torch.from_numpy(noise).to(tensors[MEMORY].device))
        memory, shape = extras.pop(MEMORY).cpu().numpy(), tensors[MEMORY].shape
        if memory.shape != shape:
            raise ConfigError(
                f"{type(self.policy).__name__}.step was given a memory of shape {tuple(shape)}, and must "
                f"return one like it, not {memory.shape}."
            )
        self.memory = memory
        return Choice(action.cpu().numpy(), extras)

    def memory_of(self, rows: int) -> Array:
        if self.memory is not None:
            return self.memory
        initial = self.policy.initial_memory(rows)
        assert initial is not None
        if initial.ndim != 2 or len(initial) != rows or initial.any() or not hasattr(self.policy, "step"):
            raise ConfigError(
                f"{type(self.policy).__name__} has memory, so it needs step(inputs, noise, memory), and its "
                "initial_memory(rows) must give zeros [rows, size], as every reset does."
            )
        return initial.cpu().numpy()

    @torch.inference_mode()
    def value(self, inputs: Columns) -> Array:
        """In units of the policy's `reward_scale`."""
        remembered = {MEMORY: self.memory_of(_rows(inputs))} if self.has_memory else {}
        return self.policy.value(to_tensors(inputs | remembered)).numpy()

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

    def play(self, envs: "EnvBatch", noise: Array | None = None) -> tuple[Choice, "Step"]:
        """Act on what the envs show, and step them."""
        choice = self.act(envs.inputs, noise)
        self.observe(step := envs.step(choice.action))
        return choice, step


def _rows(inputs: Columns) -> int:
    return len(next(iter(inputs.values())))
