"""DQN with memory, as R2D2 (Kapturowski et al., 2019): sequences, stored state and burn-in."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from covey.actors.policies.memory.policies import RecurrentQPolicy
from covey.actors.policies.policy import Tensors
from covey.actors.rollout import MEMORY
from covey.common.state import Array, Columns
from covey.learners.dqn.learner import DQNLearner, join_shards, rows_of
from covey.learners.replay.spec import Sample
from covey.learners.sequences import SequenceAdder

ACTION, REWARD, TERMINATED = SequenceAdder.ACTION, SequenceAdder.REWARD, SequenceAdder.TERMINATED
SHARE_OF_LARGEST = 0.9
"""A sequence's priority is this share of its largest error, and the rest of its mean error."""


def sequence_steps(frames: Columns, gamma: float) -> Columns:
    """From frames [steps + 1, ...], each step's action, reward and discount, all [steps, ...].

    `valid` is false for an episode's last frame.
    """
    return {
        "action": frames[ACTION][1:],
        "reward": frames[REWARD][1:],
        "discount": np.where(frames[TERMINATED][1:], 0, gamma).astype(np.float32),
        "valid": ~frames[SequenceAdder.STARTS][1:],
    }


def cut_returns(reward: Tensor, discount: Tensor, next_value: Tensor, follows: Tensor, n: int) -> Tensor:
    """Returns of up to `n` steps, all [steps, ...]. A sum takes in only later steps that `follows` marks."""
    returns = reward + discount * next_value
    for _ in range(min(n, len(reward)) - 1):
        later = torch.where(follows[1:], returns[1:], next_value[:-1])
        returns = reward + discount * torch.cat([later, next_value[-1:]])
    return returns


def sequence_priorities(errors: Tensor, valid: Tensor) -> Tensor:
    """From [steps, sequences] to [sequences]."""
    sizes = errors.abs() * valid
    mean = sizes.sum(0) / valid.sum(0).clamp_min(1)
    return SHARE_OF_LARGEST * sizes.amax(0) + (1 - SHARE_OF_LARGEST) * mean


class R2D2Learner(DQNLearner):
    """Tensors are [updates, steps, sequences, ...], and the steps are those after the burn-in."""

    def _replay(self, data: Sequence[Sample], weights: Array) -> Tensor:
        settings, outputs = self._settings, []
        for piece in self._updater.upload_slices(*(sample.inputs for sample in data)):
            frames = join_shards([rows_of(sample.inputs, piece) for sample in data])
            by_step = {name: np.moveaxis(column, 2, 0) for name, column in frames.items()}
            batch = sequence_steps(rows_of(by_step, slice(settings.burn_in, None)), settings.gamma)
            batch["reward"] = batch["reward"] / np.float32(self._online.reward_scale())
            steps = np.maximum(1, batch["valid"].sum((0, 2), keepdims=True))
            batch["weight"] = (batch["valid"] * weights[piece] / steps).astype(np.float32)
            seen = {
                name: column for name, column in by_step.items() if name not in (ACTION, REWARD, TERMINATED)
            }
            memory = join_shards([rows_of(sample.items, piece) for sample in data])
            inputs, batch_tensors, state = self._updater.upload(_by_update(seen), _by_update(batch), memory)
            for period in self._target_periods(len(state[MEMORY])):
                stacked = (rows_of(tensors, period) for tensors in (inputs, batch_tensors, state))
                outputs.append(self._updater.steps(self._sequence_loss, *stacked)["priority"])
        return torch.cat(outputs)

    def _unroll(self, network: RecurrentQPolicy, inputs: Tensors, memory: Tensor) -> Tensor:
        """Action values [steps + 1, sequences, actions]. The burn-in only refreshes the stored state."""

        def flat(steps: slice) -> Tensors:
            return {name: grid[steps].flatten(0, 1) for name, grid in inputs.items()} | {MEMORY: memory}

        if burn_in := self._settings.burn_in:
            with torch.no_grad():
                _, memory = network.unroll(flat(slice(burn_in)))
        return torch.unflatten(network.action_values(flat(slice(burn_in, None))), 0, (-1, len(memory)))

    def _sequence_loss(self, inputs: Tensors, batch: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        settings = self._settings
        online, target_network = (
            cast(RecurrentQPolicy, self._online),
            cast(RecurrentQPolicy, self._target.network),
        )
        all_values = self._unroll(online, inputs, state[MEMORY])
        with torch.no_grad():
            next_values = self._unroll(target_network, inputs, state[MEMORY])
            best = (all_values if settings.double else next_values).argmax(2, keepdim=True)
            ahead = online.unrescale(next_values.gather(2, best).squeeze(2)[1:])
            follows = batch["valid"] & (all_values[:-1].argmax(2) == batch["action"])
            target = online.rescale(
                cut_returns(batch["reward"], batch["discount"], ahead, follows, settings.n_step)
            )
        # Where there is no step, the action is 0, which a mask may forbid.
        values = torch.where(
            batch["valid"], all_values[:-1].gather(2, batch["action"].unsqueeze(2)).squeeze(2), target
        )
        penalty = functional.huber_loss if settings.loss == "huber" else functional.mse_loss
        loss = (penalty(values, target, reduction="none") * batch["weight"]).sum()
        mean_value = (values * batch["valid"]).sum() / batch["valid"].sum().clamp_min(1)
        priority = sequence_priorities(target - values, batch["valid"])
        return loss, {"losses/td_loss": loss, "losses/q_values": mean_value, "priority": priority}


def _by_update(by_step: Columns) -> Columns:
    return {name: np.ascontiguousarray(column.swapaxes(0, 1)) for name, column in by_step.items()}
