"""The collector for Gymnasium and PettingZoo envs: one batched forward pass, then one step of every env."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from covey.actors.collect.collector import LEARNING, Collected, CollectorSpec, CollectorState
from covey.actors.collect.files import File, finding_leftovers, using_files
from covey.actors.collect.slices import SlicePlayer, mixes_rows
from covey.actors.collect.tensors import TensorBatch
from covey.actors.collect.traces import Traces, merged, saves_itself, tracing, tracing_files
from covey.actors.envs.backends.step import Step
from covey.actors.envs.batch import EnvBatch
from covey.actors.envs.calls import EnvCall
from covey.actors.envs.restore.saved import WAY_OUT
from covey.actors.envs.restore.separately import cut_state, is_separate
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.envs.trial import MakingWatch, OrderWatch
from covey.actors.noise import NoiseSource
from covey.actors.opponents import PolicyMapping
from covey.actors.player import Choice, Player
from covey.actors.policies.policy import Policy
from covey.actors.rollout import Rollout
from covey.common.metrics import Gauges
from covey.common.seeding import Globals
from covey.common.state import Array, Columns


@torch.inference_mode(False)  # An env may use torch with gradients, whatever mode the caller is in.
def collect(envs: EnvBatch, player: Player | SlicePlayer, epsilon: Array) -> Rollout:
    """One step for each row of `epsilon` [steps, envs], the chance of a random action."""
    continues, noise = envs.lengths > 0, iter(player.draw_noise(epsilon))
    choices: list[Choice] = []

    def choose(inputs: Columns) -> Array:
        choices.append(choice := player.act(inputs, next(noise)))
        return choice.action

    def remember(step: Step) -> bool:
        memories.append(player.observe(step))
        return False

    player.reset(~continues)  # An env that could not be restored has begun again.
    memories: list[Array | None] = [player.memory_of(envs.count)] if player.has_memory else []
    steps = envs.run(len(epsilon), choose, remember if player.has_memory else None)
    return Rollout(
        inputs=steps.inputs,
        action=np.array([choice.action for choice in choices]),
        extras=player.extras(choices),
        reward=steps.reward.astype(np.float32),
        terminated=steps.terminated,
        truncated=steps.truncated,
        valid=steps.valid,
        continues=continues,
        finals={
            (row, env): final for row, step in enumerate(steps.rows) for env, final in step.finals.items()
        },
        memory=np.array(memories) if memories else None,
    )


class EnvCollector:
    def __init__(self, spec: CollectorSpec, others: PolicyMapping | None) -> None:
        """`others` plays the other seats, if the env has several agents."""
        self._spec, self._others, team = spec, others, spec.recipe.team_size
        self._rows = slice(spec.envs.start * team, spec.envs.stop * team)
        self._gauges = Gauges(spec.metrics, ("action", "episode"), "train/")
        self._memory: Array | None = None
        self._ever_read: set[str] = set()
        spare = spec.spare
        self._order = OrderWatch(replace(spec.recipe, source=spare)) if spare and spec.tries_sets else None
        making = MakingWatch(spare) if spare and (spec.size > 1 or spec.is_inline) else None
        self._leftovers, self._watches_files = list[str](), False
        self._finding_leftovers = partial(finding_leftovers, dict[str, File](), self._leftovers)
        with tracing_files() as self._traces, self._finding_leftovers():  # They join the first round's.
            self._envs = (TensorBatch if spec.recipe.steps_on_device else ResumableBatch)(
                spec.recipe,
                len(spec.envs) * team,
                spec.seed,
                f"actor {spec.actor}" + (f"'s envs from {spec.envs.start} on" if spec.envs.start else ""),
                spec.actor * spec.size * team + self._rows.start,
                self._gauges.watch if self._gauges.metrics else None,
                others=others,
            )
        self._reasons = making.reasons(spec.size > 1) if making else []
        self.call, self.close = self._envs.call, self._envs.close

    @property
    def envs(self) -> Sequence[Any]:
        return self._envs.envs

    def use(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, state: CollectorState | None, calls: Sequence[EnvCall], sliceable: bool) -> list[str]:
        envs, span = self._envs, self._spec.envs
        envs.saves_separately = sliceable or (state is not None and is_separate(state.envs))
        if state is None:
            with tracing_files() as traces:
                reasons = envs.start(calls)
            self._traces = merged([self._traces, traces])
            return [*self._reasons, *reasons]
        own = (
            cut_state(state.envs, slice(span.start, span.stop), self._rows)
            if self._spec.is_slice
            else state.envs
        )
        with tracing_files() as traces, self._finding_leftovers():
            reasons = envs.set_state(own, calls)
        changed, self._traces = {**self._traces, **traces}, {}
        self._watches_files = not changed and not saves_itself(envs.envs)
        if changed and not saves_itself(envs.envs):  # An undisturbed run would have left them alone.
            reasons.append(
                f"restoring {self._spec.recipe.source.name} changed {min(changed)}, which it reads. {WAY_OUT}"
            )
        self._memory = None if state.memory is None else np.array(state.memory)
        return [*self._reasons, *reasons]

    def rollout(
        self, weights: Mapping[str, Columns], epsilon: Array, noise: NoiseSource, is_traced: bool
    ) -> Collected:
        envs, player = self._envs, Player(self._policy, noise, self._spec.same_bits)
        player.memory = self._memory
        if LEARNING in weights:
            player.set_weights(weights[LEARNING])
        if self._others:  # All explore as much as the learning agents do, so that their games are fair.
            self._others.seat(
                player.policy, weights, epsilon[0].reshape(-1, self._spec.recipe.team_size).max(1)
            )
        acting = SlicePlayer(player, self._rows, epsilon.shape[1]) if self._spec.is_slice else player
        with (
            using_files(self._ever_read) if self._spec.is_slice else nullcontext() as files,
            tracing(envs.envs) if is_traced else nullcontext(Traces()) as traces,
            self._finding_leftovers() if self._watches_files else nullcontext(),
        ):
            watches_all = any(metric.scope == "action" for metric in self._gauges.metrics)
            rollout = (
                envs.collect(player, epsilon, watches_all)
                if isinstance(envs, TensorBatch)
                else collect(envs, acting, epsilon)
            )
        traces, self._traces, self._memory = merged([self._traces, traces]), {}, player.memory
        reasons = envs.audit() + (self._order.look_at(envs) if self._order and envs.was_audited else [])
        reasons += self._others.audit() if self._others else []
        if self._leftovers and self._watches_files and not is_traced:  # Or traces judge it.
            self._watches_files, env = False, self._spec.recipe.source.name
            name = min(self._leftovers)
            reasons.append(f"{env} changes and reads {name}, which no checkpoint holds. {WAY_OUT}")
        self._leftovers.clear()
        outcomes, envs.outcomes[:] = envs.outcomes[:], []
        # A game that ended before the agent's first turn has no transition, but it has a return.
        unplayed = [(outcome.mean_return, 0) for outcome in outcomes if not outcome.mean_length]
        finished, crashes, envs.finished, envs.crashes = envs.finished + unplayed, envs.crashes, [], []
        tally = self._gauges.take() | envs.take_logged()
        return Collected(rollout, finished, outcomes, crashes, tally, reasons, traces, files)

    def snapshot(self) -> CollectorState:
        memory = self._memory
        return CollectorState(self._envs.get_state(), None if memory is None else memory[self._rows])

    def cannot_split(self) -> str | None:
        if shared := self._envs.shared_object():
            return f"its envs hold one and the same object, in {shared}"
        with Globals(0, torch.get_num_threads()).active():  # The envs' generators stay where they are.
            is_mixing = mixes_rows(self._policy, self._envs.inputs)
        return "the policy's output for one env depends on the others in the batch" if is_mixing else None
