"""PPO's updates: advantages from fresh values, then shuffled epochs against the behaviour policy."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from covey.actors.policies.actor_critic import ActorCritic
from covey.actors.policies.fast import fast_value
from covey.actors.policies.policy import Tensors, in_batches
from covey.common.state import Columns, State, take
from covey.learners.adders import Segment
from covey.learners.algorithm import Learned, Progress, is_built_in
from covey.learners.losses.ppo import clipped_surrogate, clipped_value_loss
from covey.learners.ppo.privileged import PrivilegedCritic
from covey.learners.ppo.rare_rewards import RareRewards, shortened
from covey.learners.ppo.settings import PPO
from covey.learners.returns import corrected, discounted_sums, td_errors
from covey.learners.sources.rollout import BY_SEQUENCES, RolloutSource, flat_rows, select
from covey.learners.update.updater import Updater

log = logging.getLogger("covey")

MAX_SPREAD = 10
"""Of a Gaussian policy. Beyond it, over nine in ten actions are clipped to a bound."""


class PPOLearner:
    def __init__(self, settings: PPO, updater: Updater, generator: np.random.Generator) -> None:
        self._settings, self._updater, self._generator = settings, updater, generator
        self._policy = cast(ActorCritic, updater.policy)
        self._has_warned, self._rare = False, RareRewards(updater.device)
        has_group = settings.needs_state() or settings.critic_only
        self._critic = PrivilegedCritic(settings, self._policy, updater) if has_group else None

    def learn(self, data: Sequence[Segment], progress: Progress) -> Learned:
        settings, source = self._settings, RolloutSource(Segment.join(data))
        if not (segment := source.segment).valid.any():
            return Learned()
        clip = settings.clip * progress.anneal(1.0, settings.anneal_clip_to)
        early = settings.early_entropy(progress)
        if self._critic:
            self._critic.absorb(segment)
        inputs, values, (bootstrap, rows, plan) = self._upload_and_value(
            source,
            segment.bootstrap,
            flat_rows({"action": segment.action, "log_prob": segment.extras["log_prob"]}),
            {
                "reward": segment.reward / np.float32(self._policy.reward_scale()),
                "terminated": segment.terminated,
                "truncated": segment.truncated,
                "truncated_rows": np.flatnonzero(segment.truncated),
                "valid_rows": np.flatnonzero(segment.valid),
                # As tensors, these can change under a compiled update.
                "clip": np.array(clip, np.float32),
                "early": np.array(early, np.float32),
                **source.shuffle(self._generator, settings.minibatch_size, settings.epochs),
            },
        )
        log_ratios = self._log_ratios(inputs, rows, plan["indices"][0]) if settings.vtrace else None
        estimates, explained = self._estimate(values.view(segment.valid.shape), bootstrap, plan, log_ratios)
        rows |= estimates
        with ExitStack() as stack:
            stack.enter_context(
                self._updater.fixed_batch_norm(lambda: self._pass_over(inputs, rows, plan["indices"][-1]))
            )
            if settings.normalize_advantages and len(real := rows["advantage"][plan["valid_rows"]]) > 1:
                of_step, of_advantages = self._rare.shares(real, self._policy.reward_scale())
                standardized = (rows["advantage"] - real.mean()) / (real.std(correction=0) + 1e-8)
                rows["advantage"] = standardized * of_advantages
                stack.enter_context(shortened(self._policy, of_step))
            self._run_epochs(inputs, rows, plan)
            if self._critic:
                self._critic.learn(plan["indices"].flatten(0, 1), plan["weights"].flatten(0, 1), inputs, rows)
        self._warn_of_spread()
        schedules = {"charts/clip_range": clip, "charts/entropy_weight": settings.entropy_weight + early}
        return Learned({**schedules, "losses/explained_variance": explained})

    def _run_epochs(self, inputs: Tensors, rows: Tensors, plan: Tensors) -> None:
        settings = self._settings
        # Beside a privileged critic, the policy's own value serves only `policy.value`, and one epoch does.
        has_spare_value = bool(self._critic) and not settings.shared_tower and is_built_in(settings)
        firsts = range(
            1, settings.epochs if settings.target_kl else min(settings.epochs, 1 + has_spare_value)
        )
        spans = zip(*(plan[name].tensor_split(list(firsts)) for name in ("indices", "weights")), strict=True)
        for number, (indices, weights) in enumerate(spans):
            outputs = self._updater.steps(
                self._actor_loss if number and has_spare_value else self._loss,
                indices.flatten(0, 1),
                weights.flatten(0, 1),
                shared=(inputs, rows, plan["clip"], plan["early"]),
                cut=BY_SEQUENCES,
            )
            if settings.target_kl and float(outputs["losses/approx_kl"].mean()) > settings.target_kl:
                break

    def _pass_over(self, inputs: Tensors, rows: Tensors, indices: Tensor) -> None:
        for index in indices if indices[0].numel() > 1 else ():  # One row has no variance.
            self._policy.assess(select(inputs, index), rows["action"].index_select(0, index.flatten()))

    def _warn_of_spread(self) -> None:
        """An entropy bonus pays for a wider Gaussian without end, since clipping hides what that costs."""
        settings = self._settings
        log_std = getattr(getattr(self._policy, "distribution", None), "log_std", None)
        if self._has_warned or not isinstance(log_std, Tensor):
            return
        if (spread := float(log_std.detach().max().exp())) > MAX_SPREAD * max(1, settings.initial_std or 1):
            self._has_warned = True
            cause = "entropy_weight" if settings.entropy_weight else "learning_rate"
            log.warning(
                "The actions' standard deviation has grown to %.3g, where [-1, 1] spans the bounds, so they "
                "are nearly all noise. Lower %s, which is %g.",
                *(spread, cause, getattr(settings, cause)),
            )

    @torch.no_grad()
    def _upload_and_value(
        self, source: RolloutSource, *more: Columns
    ) -> tuple[Tensors, Tensor, list[Tensors]]:
        """The inputs on the device, their values, and `more`, which travels with the last piece of them.

        Values come from the learner's weights, which with lag are newer than the actors' were.
        """
        inputs, parts, values = source.inputs, [], []
        own = fast_value(self._policy) if self._updater.is_compiled else self._policy.value
        value = self._critic.value if self._critic else own
        # Rows are valued while later ones travel, unless they belong to sequences.
        spans = self._updater.upload_slices(inputs) if source.segment.memory is None else [slice(None)]
        for span in spans:
            part, *others = self._updater.upload(take(inputs, span), *(more if span is spans[-1] else ()))
            parts.append(part)
            values.append(source.evaluate(value, part, self._policy.spaces))
        return {name: torch.cat([part[name] for part in parts]) for name in inputs}, torch.cat(values), others

    @torch.no_grad()
    def _log_ratios(self, inputs: Tensors, rows: Tensors, indices: Tensor) -> Tensor:
        """How much likelier each action has become since it was taken. `indices` has every valid row."""
        now = rows["log_prob"].clone()
        for index in indices:
            action = rows["action"].index_select(0, index.flatten())
            now[index.flatten()] = self._policy.assess(select(inputs, index), action)[0]
        return now - rows["log_prob"]

    @torch.no_grad()
    def _estimate(
        self, values: Tensor, bootstrap: Tensors, plan: Tensors, log_ratios: Tensor | None = None
    ) -> tuple[Tensors, Tensor]:
        """Each row's value, return and advantage, and the share of variance that values explain."""
        settings, policy, valid = self._settings, self._policy, plan["valid_rows"]
        next_values = values.roll(-1, 0)
        if len(plan["truncated_rows"]):
            after_cuts = in_batches((self._critic or policy).value, bootstrap, policy.spaces)
            next_values.view(-1).index_copy_(0, plan["truncated_rows"], after_cuts)
        steps = plan["reward"], values, next_values, plan["terminated"], plan["truncated"]
        if log_ratios is None:
            advantages = discounted_sums(*td_errors(torch, steps, settings.gamma, settings.gae_lambda)).view(
                -1
            )
            returns = advantages + values.view(-1)
        else:
            logs = log_ratios.view_as(values).clamp_max(0)
            # On a CPU, NumPy's exp gives the very bits of `vtrace`, and torch's does not.
            ratios = torch.from_numpy(np.exp(logs.numpy())) if logs.is_cpu else logs.exp()
            errors, decay = td_errors(torch, steps, settings.gamma, settings.gae_lambda)
            traced = corrected(torch, values, errors, decay, ratios)
            returns, advantages = (grid.to(values.dtype).view(-1) for grid in traced)
        residual = advantages[valid] if log_ratios is None else (returns - values.view(-1))[valid]
        explained = 1 - residual.var(correction=0) / returns[valid].var(correction=0)
        return {"advantage": advantages, "return": returns, "value": values.view(-1)}, explained

    def _actor_loss(self, *minibatch: Any) -> tuple[Tensor, Tensors]:
        return self._loss(*minibatch, learns_value=False)  # type: ignore[misc]

    def _loss(
        self,
        index: Tensor,
        weight: Tensor,
        inputs: Tensors,
        rows: Tensors,
        clip: Tensor,
        early: Tensor,
        learns_value: bool = True,
    ) -> tuple[Tensor, Tensors]:
        """On the minibatch that `index` picks from the round's `inputs` and `rows`."""
        settings, inputs, batch = self._settings, select(inputs, index), select(rows, index)
        if learns_value:
            log_prob, entropies, value = self._policy.assess(inputs, batch["action"])
        else:
            _, log_prob, entropies = self._policy.assess_actor(
                self._policy.encode(inputs), inputs, batch["action"]
            )
        log_ratio = log_prob - batch["log_prob"]
        ratio = log_ratio.exp()
        policy_loss = clipped_surrogate(ratio, batch["advantage"], clip).dot(weight)
        loss, entropy, outputs = policy_loss, entropies.dot(weight), {"losses/policy_loss": policy_loss}
        if learns_value:
            errors = clipped_value_loss(value, batch["value"], batch["return"], settings.value_clip)
            value_loss = outputs["losses/value_loss"] = errors.dot(weight)
            loss = torch.add(loss, value_loss, alpha=settings.value_weight)
        if settings.entropy_weight:
            loss = torch.sub(loss, entropy, alpha=settings.entropy_weight)
        if settings.early_entropy_weight:
            loss = loss - early * entropy
        change = ratio.detach() - 1
        return loss, outputs | {
            "losses/entropy": entropy,
            "losses/approx_kl": (change - log_ratio.detach()).dot(weight),
            "losses/clipfrac": (change.abs() > clip).float().dot(weight),
        }

    def get_state(self) -> State:
        return {"rare_rewards": self._rare.state.cpu().numpy().copy()}

    def set_state(self, state: State) -> None:
        self._rare.state.copy_(torch.tensor(state["rare_rewards"]))
