"""DQN's updates: a round's minibatches, one after another, and the target network."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from covey.actors.policies.policy import Policy, Tensors, device_of, in_batches, to_tensors
from covey.actors.policies.q_policy import QPolicy
from covey.actors.rollout import Rollout
from covey.common.state import Array, Columns, State, concatenate
from covey.learners.algorithm import Learned, Progress
from covey.learners.cuts import cut_sums
from covey.learners.dqn.settings import DQN
from covey.learners.replay.spec import Sample, importance_weights
from covey.learners.update.target import TargetNetwork
from covey.learners.update.updater import Updater

Column = TypeVar("Column", Array, Tensor)


@torch.inference_mode()
def appraise(policy: Policy, rollout: Rollout) -> Columns:
    """Each row's action value and its successor's best, [steps, envs], in the env's own units."""
    network, (steps, envs) = cast(QPolicy, policy), rollout.valid.shape
    ended = np.nonzero(rollout.ended)
    seen = {name: column.reshape(-1, *column.shape[2:]) for name, column in rollout.inputs.items()}
    inputs = to_tensors(concatenate([seen, rollout.next_inputs(*ended)]), device_of(policy))
    values = in_batches(network.action_values, inputs, policy.spaces).cpu().numpy() * policy.reward_scale()
    grid = values[: (steps + 1) * envs].reshape(steps + 1, envs, -1)
    next_value = grid[1:].max(axis=2)
    next_value[ended] = values[(steps + 1) * envs :].max(axis=1)
    return {
        "value": np.take_along_axis(grid[:-1], rollout.action[..., None], 2)[..., 0],
        "next_value": next_value,
    }


def join_shards(shares: Sequence[Columns]) -> Columns:
    return shares[0] if len(shares) == 1 else concatenate(shares, axis=1)


def rows_of(columns: dict[str, Column], span: slice) -> dict[str, Column]:
    return {name: column[span] for name, column in columns.items()}


class DQNLearner:
    def __init__(self, settings: DQN, updater: Updater) -> None:
        self._settings, self._updater = settings, updater
        self._online = cast(QPolicy, updater.policy)
        self._target = TargetNetwork(self._online)
        self._episodes_at_copy = 0

    def learn(self, data: Sequence[Sample], progress: Progress) -> Learned:
        settings = self._settings
        self._move_target_after_episodes(progress.episodes)
        if not data:
            return Learned()
        exponent = (
            progress.anneal(settings.importance_exponent, settings.importance_exponent_end)
            if settings.prioritized
            else 0.0
        )
        if settings.normalize_observations:  # The target network shares the newest statistics.
            self._target.network.encoders.load_state_dict(self._online.encoders.state_dict())
        data = [cut_sums(sample, self._online, settings.gamma, self._is_greedy) for sample in data]
        errors = self._replay(data, importance_weights(data, exponent))
        return (
            Learned({"replay/importance_exponent": exponent}, errors) if settings.prioritized else Learned()
        )

    def _is_greedy(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor]:
        """Watkins's (1989) cut."""
        values = self._online.action_values(inputs)
        taken = values.gather(1, action.unsqueeze(1)).squeeze(1)
        return taken >= values.amax(1), torch.zeros_like(taken)

    def _replay(self, data: Sequence[Sample], weights: Array) -> Tensor | None:
        """Make the updates. For a prioritized replay, returns the items' errors, [updates, batch]."""
        items = join_shards([sample.items for sample in data])
        batches = {
            "action": items["action"][..., None],
            "reward": items["reward"] / np.float32(self._online.reward_scale()),
            "discount": items["discount"],
            "weight": weights / np.float32(items["action"].shape[1]),
        }
        outputs: list[Tensors] = []
        for piece in self._updater.upload_slices(*(sample.inputs for sample in data)):
            outputs += self._update(
                *self._updater.upload(
                    join_shards([rows_of(sample.inputs, piece) for sample in data]),
                    join_shards([rows_of(sample.next_inputs, piece) for sample in data]),
                    rows_of(batches, piece),
                )
            )
        if not self._settings.prioritized:
            return None
        targets, values = (
            torch.cat([span[name] for span in outputs]) for name in ("target", "losses/q_values")
        )
        return (targets - values).abs()

    def _update(self, inputs: Tensors, next_inputs: Tensors, batches: Tensors) -> list[Tensors]:
        """One update for each row of these [updates, batch] tensors. Returns the outputs of each span."""
        settings, updates = self._settings, len(batches["action"])
        most = max(1, self._online.spaces.inference_batch_size // settings.batch_size)

        def minibatches(span: slice) -> tuple[Tensors, ...]:
            after = rows_of(next_inputs, span)
            batch = self._with_targets(rows_of(batches, span), after)
            return (rows_of(inputs, span), batch, after)[: 2 + settings.double]

        outputs = []
        for period in self._target_periods(updates):
            # While the target network stands still, one pass serves many minibatches, and can run ahead.
            spans = [
                slice(start, min(period.stop, start + most))
                for start in range(period.start, period.stop, most)
            ]
            for stacked in self._updater.prefetch(minibatches, spans):
                outputs.append(self._updater.steps(self._loss, *stacked))
        return outputs

    def _target_periods(self, updates: int) -> Iterator[slice]:
        """The updates in stretches, after each of which the target network moves if that is due."""
        first = 0
        while first < updates:
            end = min(updates, first + self._updates_until_target_moves())
            yield slice(first, end)
            self._move_target_after_update()
            first = end

    @torch.no_grad()
    def _with_targets(self, batch: Tensors, next_inputs: Tensors) -> Tensors:
        """Rewards and discounts become targets: for Double Q one for each next action, else the best's."""
        flat = {name: column.flatten(0, 1) for name, column in next_inputs.items()}
        next_values = self._target.network.action_values(flat).view(*batch["reward"].shape, -1)
        if not self._settings.double:
            next_values = next_values.amax(2, keepdim=True)
        targets = torch.addcmul(batch["reward"].unsqueeze(2), batch["discount"].unsqueeze(2), next_values)
        targets = targets if self._settings.double else targets.squeeze(2)
        return {"action": batch["action"], "weight": batch["weight"], "target": targets}

    def _loss(
        self, inputs: Tensors, batch: Tensors, next_inputs: Tensors | None = None
    ) -> tuple[Tensor, Tensors]:
        target = batch["target"]
        if next_inputs is not None:
            target = target.gather(1, self._as_acting(next_inputs).argmax(1, keepdim=True)).squeeze(1)
        values = self._online.action_values(inputs).gather(1, batch["action"]).squeeze(1)
        penalty = functional.huber_loss if self._settings.loss == "huber" else functional.mse_loss
        loss = penalty(values, target, reduction="none").dot(batch["weight"])
        return loss, {"losses/td_loss": loss, "losses/q_values": values, "target": target}

    @torch.no_grad()
    def _as_acting(self, inputs: Tensors) -> Tensor:
        """The online network's action values, as when it acts: without dropout."""
        if not self._online.training:
            return self._online.action_values(inputs)
        in_training = [module for module in self._online.modules() if module.training]
        self._online.eval()
        values = self._as_acting(inputs)
        self._online.train()
        for module in set(self._online.modules()).difference(in_training):  # Frozen blocks.
            module.training = False
        return values

    def _updates_until_target_moves(self) -> int:
        settings = self._settings
        if settings.target_update == "polyak":
            return 1
        if settings.target_update == "updates" and settings.target_every:
            return settings.target_every - self._updater.updates % settings.target_every
        return sys.maxsize

    def _move_target_after_update(self) -> None:
        settings = self._settings
        if settings.target_update == "polyak":
            self._target.polyak(settings.polyak_rate)
        elif (
            settings.target_update == "updates"
            and self._updates_until_target_moves() == settings.target_every
        ):
            self._target.copy()

    def _move_target_after_episodes(self, episodes: int) -> None:
        every = self._settings.target_every
        if (
            self._settings.target_update == "episodes"
            and every
            and episodes // every > self._episodes_at_copy // every
        ):
            self._target.copy()
            self._episodes_at_copy = episodes

    def get_state(self) -> State:
        return {"target": self._target.get_state(), "episodes_at_copy": self._episodes_at_copy}

    def set_state(self, state: State) -> None:
        self._target.set_state(state["target"])
        self._episodes_at_copy = state["episodes_at_copy"]
