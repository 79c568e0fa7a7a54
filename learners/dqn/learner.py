"""DQN's objective: Q-learning with a target network, and quantiles or Munchausen's bonus if asked."""

import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.modes import evaluating
from covey.actors.policies.policy import Policy, Tensors, device_of, in_batches, to_tensors
from covey.actors.policies.q_policy import QPolicy
from covey.actors.rollout import Rollout
from covey.common.state import Array, Columns, State, concatenate
from covey.learners.algorithm import Progress
from covey.learners.dqn.settings import DQN
from covey.learners.losses import q_learning
from covey.learners.sources.replay import Minibatch, periods, rows_of
from covey.learners.sources.transitions import TransitionBatch
from covey.learners.update.target import TargetNetwork
from covey.learners.update.updater import Updater


@torch.inference_mode()
def appraise(policy: Policy, rollout: Rollout) -> Columns:
    """Each row's action value and its successor's best, [steps, envs], in the env's own units."""
    network, (steps, envs) = cast(QPolicy, policy), rollout.valid.shape
    ended = np.nonzero(rollout.ended)
    seen = {name: column.reshape(-1, *column.shape[2:]) for name, column in rollout.inputs.items()}
    inputs = to_tensors(concatenate([seen, rollout.next_inputs(*ended)]), device_of(policy))
    values = _unrescaled(network, in_batches(network.action_values, inputs, policy.spaces)).cpu().numpy()
    values = values * policy.reward_scale()
    grid = values[: (steps + 1) * envs].reshape(steps + 1, envs, -1)
    next_value = grid[1:].max(axis=2)
    next_value[ended] = values[(steps + 1) * envs :].max(axis=1)
    return {
        "value": np.take_along_axis(grid[:-1], rollout.action[..., None], 2)[..., 0],
        "next_value": next_value,
    }


def _unrescaled(policy: QPolicy, values: Tensor) -> Tensor:
    """An illegal action keeps its minus infinity."""
    return torch.where(values.isfinite(), policy.unrescale(values), values) if policy.rescaled else values


class _Estimates(NamedTuple):
    """Quantiles are [rows, actions, quantiles], and values [rows, actions]."""

    quantiles: Tensor
    """The online network's, with their gradient."""
    values: Tensor
    """The policy's, by which a sequence's sums are cut."""
    next_quantiles: Tensor
    next_values: Tensor
    """These two are the target network's."""
    choosing: Tensor
    """The next values by which the next action is chosen: with Double Q, the policy's."""
    target_values: Tensor | None
    """The target network's of the row itself, for Munchausen's bonus."""


class QObjective:
    def __init__(self, settings: DQN, updater: Updater, critic: QPolicy | None = None) -> None:
        """A `critic` learns the values in the policy's place, of the actions that the policy chooses."""
        self._settings, self._updater = settings, updater
        self._policy = cast(QPolicy, updater.policy)
        self._online = critic or self._policy
        self._optimizer = updater.add_optimizer("critic", critic) if critic else updater
        self._target = TargetNetwork(self._online)
        self._has_plain_rows = settings.source() is TransitionBatch
        """Those go through `action_values`, which a subclass of the policy may have changed."""
        self._episodes_at_copy = 0

    def begin_round(self, progress: Progress) -> None:
        settings, every = self._settings, self._settings.target_every
        by_episodes = settings.target_update == "episodes" and every
        if by_episodes and progress.episodes // every > self._episodes_at_copy // every:
            self._target.copy()
            self._episodes_at_copy = progress.episodes
        if settings.normalize_observations:  # All networks share the newest statistics.
            for network in {self._online, self._target.network} - {self._policy}:
                network.encoders.load_state_dict(self._policy.encoders.state_dict())

    def judge(self, inputs: Tensors, action: Tensor) -> tuple[Tensor, Tensor]:
        """Watkins's (1989) cut: a sum follows greedy actions only."""
        values = self._policy.action_values(inputs)
        taken = values.gather(1, action.unsqueeze(1)).squeeze(1)
        return taken >= values.amax(1), torch.zeros_like(taken)

    def prepare(self, batch: Columns, steps: Array) -> Columns:
        weight = (batch["weight"] / steps).astype(np.float32)
        return batch | {"action": batch["action"][..., None], "weight": weight}

    def update(self, inputs: Tensors, batch: Tensors, context: Tensors) -> list[Tensors]:
        settings, updater = self._settings, self._updater
        steps = functools.partial(self._optimizer.steps, cut=settings.source().cut)
        stretches = self._target_periods(len(batch["action"]))
        if not self._has_plain_rows or settings.quantiles or settings.munchausen or settings.value_rescaling:
            groups = inputs, batch, context
            return [steps(self._loss, *(rows_of(one, span) for one in groups)) for span in stretches]

        def minibatches(span: slice) -> tuple[Tensors, ...]:
            after = rows_of(context, span)
            with_targets = self._with_targets(rows_of(batch, span), after)
            return (rows_of(inputs, span), with_targets, after)[: 2 + settings.double]

        # While the target network stands still, one pass serves many minibatches, and can run ahead.
        most, outputs = max(1, self._online.spaces.inference_batch_size // settings.batch_size), []
        for period in stretches:
            starts = range(period.start, period.stop, most)
            spans = [slice(start, min(period.stop, start + most)) for start in starts]
            outputs += [steps(self._plain_loss, *one) for one in updater.prefetch(minibatches, spans)]
        return outputs

    def _target_periods(self, updates: int) -> Iterator[slice]:
        """The updates in stretches, after each of which the target network moves if that is due."""
        settings = self._settings
        is_polyak, by_updates = settings.target_update == "polyak", settings.target_update == "updates"
        every = 1 if is_polyak else (by_updates and settings.target_every) or sys.maxsize
        for span, is_whole in periods(updates, self._optimizer.updates, every):
            yield span
            if is_whole:
                self._target.polyak(settings.polyak_rate if is_polyak else 1.0)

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

    def _plain_loss(
        self, inputs: Tensors, batch: Tensors, next_inputs: Tensors | None = None
    ) -> tuple[Tensor, Tensors]:
        """What `_loss` comes to without its options, on targets that were computed ahead."""
        target = batch["target"]
        if next_inputs is not None:
            target = target.gather(1, self._as_acting(next_inputs).argmax(1, keepdim=True)).squeeze(1)
        value = self._online.action_values(inputs).gather(1, batch["action"]).squeeze(1)
        losses = q_learning.td_loss(value, target, self._settings.loss == "huber")
        return self._total(
            TransitionBatch(self._online, self._settings, inputs, batch, {}), losses, value, target
        )

    def _loss(self, inputs: Tensors, batch: Tensors, context: Tensors) -> tuple[Tensor, Tensors]:
        """Without quantiles, an action's value is its one quantile."""
        settings, online = self._settings, self._online
        steps = settings.source()(online, settings, inputs, batch, context)
        q = self._look_up(inputs, context) if self._has_plain_rows else self._from_features(steps)
        with torch.no_grad():
            reward, next_quantiles = batch["reward"], online.unrescale(q.next_quantiles)
            if q.target_values is None:
                next_value = q_learning.of_action(next_quantiles, q.choosing.argmax(1, keepdim=True))
            else:
                soft = settings.munchausen_temperature, settings.munchausen_weight
                here, *ahead = (
                    _unrescaled(online, one) for one in (q.target_values, q.next_values, q.choosing)
                )
                next_value = q_learning.munchausen_value(next_quantiles, ahead[0], ahead[1], *soft)
                reward = reward + q_learning.munchausen_bonus(here, batch["action"], *soft)
            action = batch["action"].squeeze(1)
            target = online.rescale(
                steps.returns(reward, next_value, lambda: (q.values.argmax(1) == action, None))
            )
        own = q_learning.of_action(q.quantiles, batch["action"])
        value, target_value = own.mean(1), target.mean(1)
        losses = q_learning.td_loss(value, target_value, settings.loss == "huber")
        if settings.quantiles:
            losses = losses + q_learning.spread_loss(own, value, target)
        return self._total(steps, losses, value, target_value)

    def _look_up(self, inputs: Tensors, next_inputs: Tensors) -> _Estimates:
        settings, target = self._settings, self._target.network
        with torch.no_grad():
            ahead = target.action_quantiles(next_inputs)
            choosing = self._as_acting(next_inputs) if settings.double else ahead[1]
            here = target.action_values(inputs) if settings.munchausen else None
        return _Estimates(*self._online.action_quantiles(inputs), *ahead, choosing, here)

    def _from_features(self, steps: Minibatch) -> _Estimates:
        (now, after), (target_now, target_after) = (
            steps.now_and_next(network.tower, network.quantiles_from)
            for network in (self._online, self._target.network)
        )
        acting = now, after
        if self._policy is not self._online:
            with torch.no_grad():
                acting = steps.now_and_next(self._policy.tower, self._policy.quantiles_from)
        choosing = (acting[1] if self._settings.double else target_after)[1]
        here = target_now[1] if self._settings.munchausen else None
        return _Estimates(now[0], acting[0][1], target_after[0], target_after[1], choosing, here)

    def _total(
        self, steps: Minibatch, losses: Tensor, value: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensors]:
        loss = losses.dot(steps.batch["weight"])
        outputs = {"losses/td_loss": loss, "losses/q_values": steps.mean(value.detach())}
        if self._settings.prioritized:
            outputs["priority"] = steps.priorities(target - value.detach())
        return loss, outputs

    @torch.no_grad()
    def _as_acting(self, inputs: Tensors) -> Tensor:
        """The policy's action values, as when it acts: without dropout."""
        with evaluating(self._policy):
            return self._policy.action_values(inputs)

    def get_state(self) -> State:
        return {"target": self._target.get_state(), "episodes_at_copy": self._episodes_at_copy}

    def set_state(self, state: State) -> None:
        self._target.set_state(state["target"])
        self._episodes_at_copy = state["episodes_at_copy"]
