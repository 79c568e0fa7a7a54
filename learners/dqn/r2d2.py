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
from covey.learners.returns import n_step_returns
from covey.learners.sequences import SequenceAdder

ACTION, REWARD, TERMINATED = SequenceAdder.ACTION, SequenceAdder.REWARD, SequenceAdder.TERMINATED
SHARE_OF_LARGEST = 0.9
"""A sequence's priority is this share of its largest error, and the rest of its mean error."""


def sequence_targets(frames: Columns, gamma: float, n: int) -> Columns:
    """From frames [steps + 1, ...], each step's action, n-step reward and discount, all [steps, ...].

    `ahead` is the frame to bootstrap from, and `valid` is false for an episode's last frame.
    """
    valid = ~frames[SequenceAdder.STARTS][1:]
    is_cut = np.concatenate([~valid[1:], np.ones_like(valid[:1])])
    sums = n_step_returns(frames[REWARD][1:], frames[TERMINATED][1:], is_cut | ~valid, gamma, n)
    steps = np.arange(len(valid)).reshape(-1, *[1] * (valid.ndim - 1))
    return {
        "action": frames[ACTION][1:],
        "reward": sums.returns.astype(np.float32),
        "discount": sums.discounts.astype(np.float32),
        "ahead": steps + sums.lengths,
        "valid": valid,
    }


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
            batch = sequence_targets(
                rows_of(by_step, slice(settings.burn_in, None)), settings.gamma, settings.n_step
            )
            batch["reward"] /= np.float32(self._online.reward_scale())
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
            ahead = next_values.gather(2, best).squeeze(2).gather(0, batch["ahead"])
            target = online.rescale(batch["reward"] + batch["discount"] * online.unrescale(ahead))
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
