"""PPO's updates: advantages from fresh values, then shuffled epochs against the behaviour policy."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.policy import Tensors, in_batches
from covey.common.state import Array, Columns, State
from covey.learners.adders import Segment
from covey.learners.algorithm import Learned, Progress
from covey.learners.losses import clipped_surrogate
from covey.learners.ppo.central import CentralValue
from covey.learners.ppo.settings import PPO
from covey.learners.returns import discounted_sums, vtrace
from covey.learners.update.updater import Updater

log = logging.getLogger("covey")

MAX_SPREAD = 10
"""Of a Gaussian policy. Beyond it, over nine in ten actions are clipped to a bound."""


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """The squared error, which gains nothing once a value has moved `clip` from the old one (0: no limit)."""
    error = torch.nn.functional.mse_loss(value, target, reduction="none")
    if not clip:
        return error
    return torch.maximum(error, (old_value + (value - old_value).clamp(-clip, clip) - target).square())


class PPOLearner:
    _central: CentralValue | None = None  # For a subclass with an __init__ of its own.

    def __init__(self, settings: PPO, updater: Updater, generator: np.random.Generator) -> None:
        self._settings, self._updater, self._generator = settings, updater, generator
        self._policy = cast(ActorCritic, updater.policy)
        self._has_warned = False
        if settings.needs_state():
            penalty = functools.partial(clipped_value_loss, clip=settings.value_clip)
            self._central = CentralValue(settings, updater, penalty)

    def learn(self, data: Sequence[Segment], progress: Progress) -> Learned:
        settings, segment = self._settings, self._joined(Segment.join(data))
        if not segment.valid.any():
            return Learned()
        clip = settings.clip * progress.anneal(1.0, settings.anneal_clip_to)
        shuffles = [self._shuffle(segment.valid.ravel()) for _ in range(settings.epochs)]
        inputs, values, (bootstrap, rows, plan) = self._upload_and_value(
            segment,
            segment.bootstrap,
            flat_rows({"action": segment.action, "log_prob": segment.extras["log_prob"]}),
            {
                "reward": segment.reward / np.float32(self._policy.reward_scale()),
                "terminated": segment.terminated,
                "goes_on": ~(segment.terminated | segment.truncated),
                "truncated_rows": np.flatnonzero(segment.truncated),
                "valid_rows": np.flatnonzero(segment.valid),
                "clip": np.array(clip, np.float32),  # As a tensor, it can change under a compiled update.
                "indices": np.array([indices for indices, _ in shuffles]),
                "weights": np.array([weights for _, weights in shuffles]),
            },
        )
        if self._central:
            self._central.absorb(segment)
            values = self._central.values(inputs)
        log_ratios = self._log_ratios(inputs, rows, plan["indices"][0]) if settings.vtrace else None
        estimates, explained = self._estimate(values.view(segment.valid.shape), bootstrap, plan, log_ratios)
        rows |= estimates
        with self._updater.fixed_batch_norm(lambda: self._pass_over(inputs, rows, plan["indices"][-1])):
            self._run_epochs(inputs, rows, plan)
        if self._central:
            self._central.learn(plan["indices"].flatten(0, 1), plan["weights"].flatten(0, 1), inputs, rows)
        self._warn_of_spread()
        return Learned({"charts/clip_range": clip, "losses/explained_variance": explained})

    def _joined(self, segment: Segment) -> Segment:
        return segment

    def _select(self, inputs: Tensors, index: Tensor) -> Tensors:
        return select_rows(inputs, index)

    def _run_epochs(self, inputs: Tensors, rows: Tensors, plan: Tensors) -> None:
        settings = self._settings
        together = 1 if settings.target_kl else settings.epochs
        for indices, weights in zip(
            torch.split(plan["indices"], together), torch.split(plan["weights"], together), strict=True
        ):
            outputs = self._updater.steps(
                self._loss_at,
                indices.flatten(0, 1),
                weights.flatten(0, 1),
                shared=(inputs, rows, plan["clip"]),
            )
            if settings.target_kl and float(outputs["losses/approx_kl"].mean()) > settings.target_kl:
                break

    def _pass_over(self, inputs: Tensors, rows: Tensors, indices: Tensor) -> None:
        for index in indices if indices[0].numel() > 1 else ():  # One row has no variance.
            self._policy.assess(self._select(inputs, index), rows["action"].index_select(0, index.flatten()))

    def _warn_of_spread(self) -> None:
        """An entropy bonus pays for a wider Gaussian without end, since clipping hides what that costs."""
        settings = self._settings
        log_std = getattr(getattr(self._policy, "distribution", None), "log_std", None)
        if self._has_warned or not isinstance(log_std, Tensor):
            return
        if (spread := float(log_std.detach().max().exp())) > MAX_SPREAD * max(1, settings.initial_std):
            self._has_warned = True
            cause = "entropy_weight" if settings.entropy_weight else "learning_rate"
            log.warning(
                "The actions' standard deviation has grown to %.3g, where [-1, 1] spans the bounds, so they "
                "are nearly all noise. Lower %s, which is %g.",
                *(spread, cause, getattr(settings, cause)),
            )

    @torch.no_grad()
    def _upload_and_value(self, segment: Segment, *more: Columns) -> tuple[Tensors, Tensor, list[Tensors]]:
        """The inputs on the device, their values, and `more`, which travels with the last piece of them.

        Values come from the learner's weights, which with lag are newer than the actors' were.
        """
        inputs = flat_rows(segment.inputs)
        spans, parts, values = self._updater.upload_slices(inputs), [], []
        for span in spans:
            part, *others = self._updater.upload(
                {name: column[span] for name, column in inputs.items()}, *(more if span is spans[-1] else ())
            )
            parts.append(part)
            values.append(in_batches(self._policy.value, part, self._policy.spaces))
        return {name: torch.cat([part[name] for part in parts]) for name in inputs}, torch.cat(values), others

    @torch.no_grad()
    def _log_ratios(self, inputs: Tensors, rows: Tensors, indices: Tensor) -> Tensor:
        """How much likelier each action has become since it was taken. `indices` has every valid row."""
        now = rows["log_prob"].clone()
        for index in indices:
            action = rows["action"].index_select(0, index.flatten())
            now[index.flatten()] = self._policy.assess(self._select(inputs, index), action)[0]
        return now - rows["log_prob"]

    @torch.no_grad()
    def _estimate(
        self, values: Tensor, bootstrap: Tensors, plan: Tensors, log_ratios: Tensor | None = None
    ) -> tuple[Tensors, Tensor]:
        """Each row's value, return and advantage, and the share of variance that values explain."""
        settings, policy, valid = self._settings, self._policy, plan["valid_rows"]
        next_values = values.roll(-1, 0)
        if len(plan["truncated_rows"]):
            central = self._central
            after_cuts = (
                central.values(bootstrap) if central else in_batches(policy.value, bootstrap, policy.spaces)
            )
            next_values.view(-1).index_copy_(0, plan["truncated_rows"], after_cuts)
        if log_ratios is None:
            errors = plan["reward"] + settings.gamma * next_values.masked_fill(plan["terminated"], 0) - values
            decay = plan["goes_on"] * (settings.gamma * settings.gae_lambda)
            advantages = discounted_sums(errors, decay).view(-1)
            returns = advantages + values.view(-1)
        else:
            grids = (plan["reward"], values, next_values, plan["terminated"], ~plan["goes_on"], log_ratios)
            reward, value, after, is_last, is_cut, ratios = (
                grid.view_as(values).cpu().numpy() for grid in grids
            )
            traced = vtrace(
                reward, value, after, is_last, is_cut, ratios, settings.gamma, settings.gae_lambda
            )
            returns, advantages = (values.new_tensor(grid).view(-1) for grid in traced)
        real = advantages[valid]
        residual = real if log_ratios is None else (returns - values.view(-1))[valid]
        explained = 1 - residual.var(correction=0) / returns[valid].var(correction=0)
        if settings.normalize_advantages and len(real) > 1:
            advantages = (advantages - real.mean()) / (real.std(correction=0) + 1e-8)
        return {"advantage": advantages, "return": returns, "value": values.view(-1)}, explained

    def _shuffle(self, valid: Array) -> tuple[Array, Array]:
        return self._deal(valid, self._settings.minibatch_size)

    def _deal(self, valid: Array, most: int) -> tuple[Array, Array]:
        """Row indices and weights, both [minibatches, size]. Each minibatch's weights sum to 1.

        The shapes depend on the settings alone. The valid rows are dealt out evenly, and what room is
        left is filled with rows that weigh nothing.
        """
        count = math.ceil(len(valid) / most)
        size = math.ceil(len(valid) / count)
        order = self._generator.permutation(np.flatnonzero(valid))
        indices = np.resize(order, (size, count)).T
        is_real = len(order) > np.arange(size * count).reshape(size, count).T
        indices, is_real = indices[: len(order)], is_real[: len(order)]
        return indices, (is_real / is_real.sum(1, keepdims=True)).astype(np.float32)

    def _loss_at(
        self, index: Tensor, weight: Tensor, inputs: Tensors, rows: Tensors, clip: Tensor
    ) -> tuple[Tensor, Tensors]:
        """On the minibatch that `index` picks from the round's `inputs` and `rows`."""
        return self._loss(self._select(inputs, index), select_rows(rows, index), weight, clip)

    def _loss(self, inputs: Tensors, batch: Tensors, weight: Tensor, clip: Tensor) -> tuple[Tensor, Tensors]:
        settings = self._settings
        log_prob, entropies, value = self._policy.assess(inputs, batch["action"])
        log_ratio = log_prob - batch["log_prob"]
        ratio = log_ratio.exp()
        policy_loss = clipped_surrogate(ratio, batch["advantage"], clip).dot(weight)
        value_loss = clipped_value_loss(value, batch["value"], batch["return"], settings.value_clip).dot(
            weight
        )
        entropy = entropies.dot(weight)
        loss = torch.add(policy_loss, value_loss, alpha=settings.value_weight)
        if settings.entropy_weight:
            loss = torch.sub(loss, entropy, alpha=settings.entropy_weight)
        change = ratio.detach() - 1
        return loss, {
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropy,
            "losses/approx_kl": (change - log_ratio.detach()).dot(weight),
            "losses/clipfrac": (change.abs() > clip).float().dot(weight),
        }

    def get_state(self) -> State:
        return {}

    def set_state(self, state: State) -> None:
        """It keeps nothing from one round to the next."""


def flat_rows(grids: Columns) -> Columns:
    return {name: grid.reshape(-1, *grid.shape[2:]) for name, grid in grids.items()}


def select_rows(columns: Tensors, index: Tensor) -> Tensors:
    index = index.flatten()
    return {name: column.index_select(0, index) for name, column in columns.items()}
