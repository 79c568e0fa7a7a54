"""An actor: gets a rollout from its collector, turns it into items, and pushes them to their shards."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from covey.actors.collect.collector import LEARNING, Collected, Collector, CollectorSpec, CollectorState
from covey.actors.collect.envs import EnvCollector
from covey.actors.collect.files import shared_file
from covey.actors.collect.recent import RecentEpisodes
from covey.actors.envs.agents.others import OPPONENT, SNAPSHOT, TEAMMATE
from covey.actors.envs.agents.roster import SELF
from covey.actors.envs.calls import EnvCall, Kind, kind_of
from covey.actors.envs.symptoms import VitalsWatch
from covey.actors.evaluation import Outcomes
from covey.actors.noise import NormalNoise
from covey.actors.opponents import PolicyMapping
from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.episodes import Episodes
from covey.cluster.workers.machine import describe_platform, device_for, exempt_imports_from_collection
from covey.cluster.workers.messages import ActorReport, ActorState, ActRequest
from covey.cluster.workers.runtime import CannotSplit, EnvsInterfere, Handle, WorkerLost
from covey.common.digests import digest_of
from covey.common.metrics import Tally, add_to
from covey.common.seeding import Globals, derive_seed
from covey.learners.algorithm import Algorithm, takes_tensors
from covey.learners.replay.spec import MAX_ENVS, Push
from covey.learners.statistics import moments_of
from covey.learners.trained import rivals_of
from covey.migrations import with_new_keys

DRAWS = "it draws from the global generators of random, NumPy or torch. Draw from self.np_random"


class ActorWorker:
    """Hosts one slice of an actor's envs, which mostly is all of them.

    If there are several slices, each is asked to `roll`, and then the first to `act` on what they gave.
    """

    def __init__(
        self,
        experiment: Experiment,
        index: int,
        envs: range,
        start_round: int,
        shards: Sequence[Handle],
        recovery: int,
    ) -> None:
        """`start_round` is the round in which the envs began: 0, unless they joined the run later."""
        run = experiment.run
        if not (run.inline or run.single_instance):  # Or the process is the user's.
            exempt_imports_from_collection()
        seed = derive_seed(run.seed, "born", start_round) if start_round else run.seed
        self._algorithm, self._run, self._spaces = experiment.algorithm, run, experiment.spaces
        self._index, self._recovery, self._spec = index, recovery, _spec(experiment, seed, index, envs)
        self._env_indices = index * run.envs_per_actor + np.arange(run.envs_per_actor)
        self._discounted = np.zeros(run.envs_per_actor)
        self._noise = NormalNoise(derive_seed(seed, "noise", index))
        self._device = device_for(run.actor_device, "actor_device")
        if experiment.recipe.steps_on_device:
            self._device = torch.device(experiment.recipe.arrays.device)
        self._keeps_tensors = run.inline and run.actors == 1 and takes_tensors(type(self._algorithm))
        self._recent = RecentEpisodes(run.envs_per_actor, run.eval_episodes) if run.single_instance else None
        self._globals = Globals(derive_seed(seed, "actor", index), run.actor_threads)
        with self._globals.active():
            others = _other_seats(experiment, envs)
        with self._in_envs():
            self._collector: Collector = EnvCollector(self._spec, others)
        with self._globals.active():
            self._build_policy()
            self.rewire(shards, start_round)

    @contextmanager
    def _in_envs(self) -> Iterator[None]:
        """A slice would draw other numbers from the global generators than it does among the rest."""
        if self._spec.is_slice:
            self._globals.mark()
        with self._globals.active():
            yield
        if self._spec.is_slice and self._globals.has_drawn:
            raise CannotSplit(DRAWS)

    def _build_policy(self) -> None:
        self._policy = self._algorithm.policy(self._spaces).eval().to(self._device)
        self._collector.use(self._policy)

    def rewire(self, shards: Sequence[Handle], start_round: int) -> None:
        """A new shard lacks the frames sent so far, so the envs go on in new streams."""
        self._shards, self._streams = shards, start_round * MAX_ENVS + self._env_indices
        self._adder = self._algorithm.adder(self._spaces, self._streams)

    def rebuild(self, algorithm: Algorithm) -> None:
        """Go on with other settings."""
        self._algorithm, state = algorithm, self._adder.get_state()
        with Globals(0, self._run.actor_threads).active():  # The envs' generators stay where they are.
            self._build_policy()
            self._adder = algorithm.adder(self._spaces, self._streams)
        self._adder.set_state(state)

    def begin(
        self, state: ActorState | None, format: int, calls: Sequence[EnvCall], sliceable: bool
    ) -> list[str]:
        """Start afresh, or from a checkpoint of `format`. Returns any reasons why that is not exact."""
        with self._in_envs():
            saved = CollectorState(state.envs, state.memory) if state else None
            reasons = self._collector.start(saved, calls, sliceable or self._spec.is_slice)
        recipe = self._spec.recipe
        sees_resets = not (state or recipe.roster or recipe.steps_on_device)
        self._vitals = VitalsWatch(
            self._spaces, sees_resets, [*recipe.roster.groups] if recipe.roster else ()
        )
        if state is not None:
            if state.adder is not None:
                self._adder.set_state(with_new_keys(state.adder, self._adder.get_state(), format))
            self._noise.set_state(state.noise)
            self._discounted = np.array(state.discounted)
            self._globals.set_state(state.globals)
            if self._recent:
                self._recent = RecentEpisodes(self._run.envs_per_actor, self._run.eval_episodes, state.recent)
        return reasons

    def cannot_split(self) -> str | None:
        with self._globals.active():
            return self._collector.cannot_split()

    def kinds_in_envs(self, name: str) -> list[Kind | None]:
        with self._globals.active():
            return [kind_of(env, name) for env in self._collector.envs]

    def call_envs(self, call: EnvCall, keep: bool) -> list[Any]:
        with self._in_envs():
            return self._collector.call(call, keep)

    def platform(self) -> dict[str, str]:
        on_gpu = {"actors' device": torch.cuda.get_device_name()} if self._device.type == "cuda" else {}
        return describe_platform() | on_gpu

    def roll(self, request: ActRequest) -> tuple[None, Collected]:
        """This slice's rollout, as the payload."""
        with self._in_envs():
            return None, self._collect(request)

    def _collect(self, request: ActRequest) -> Collected:
        run = self._run
        steps = request.progress.steps + run.total_envs * np.arange(run.rollout_steps)[:, None]
        chance = self._algorithm.epsilon(steps, self._env_indices, run.total_envs)
        epsilon = np.broadcast_to(0.0 if chance is None else chance, (run.rollout_steps, run.envs_per_actor))
        noise = self._algorithm.noise(self._noise, self._env_indices)
        collected = self._collector.rollout(request.weights, epsilon, noise, request.is_traced)
        if chance is not None and not self._spec.envs.start:
            collected.tally["charts/epsilon"] = (float(epsilon.sum()), epsilon.size)
        return collected

    def act(self, request: ActRequest, slices: Sequence[Collected]) -> tuple[ActorReport, Any]:
        """One rollout of the whole actor. Its items are the payload, unless they go to the shards."""
        if path := shared_file([one.files for one in slices if one.files]):
            raise EnvsInterfere(f"one of its envs reads {os.path.basename(path)} while another changes it")
        with self._globals.active():
            collected = Collected.join(slices) if slices else self._collect(request)
            rollout = (
                collected.rollout.with_clipped_rewards() if self._run.clip_rewards else collected.rollout
            )
            moments = moments_of(rollout, self._policy.normalizers(), self._algorithm, self._discounted)
            digest = digest_of(rollout.digested())
            rollout = rollout if self._keeps_tensors else rollout.on_host()
            if request.appraises:
                rollout = replace(
                    rollout, extras=rollout.extras | self._algorithm.appraise(self._policy, rollout)
                )
            items = self._adder.add(rollout)
        inserts, unreachable = self._push(items, request.to_shards) if request.to_shards else ({}, {})
        if self._recent:
            self._recent.add(collected.rollout)
        scores = [outcome.score or 0.0 for outcome in collected.outcomes if outcome.against_snapshot]
        report = ActorReport(
            steps=rollout.steps,
            episodes=len(collected.finished),
            crashes=collected.crashes,
            inserts=inserts,
            moments=moments,
            tally=collected.tally | _episode_tally(collected),
            unreachable=unreachable,
            digest=digest,
            inexact_because=collected.inexact_because,
            against_snapshot=(sum(scores), len(scores)),
            traces=collected.traces if request.is_traced else None,
            vitals=self._vitals.look_at(collected.rollout),
        )
        return report, None if request.to_shards else items

    def _push(self, push: Push, call: Sequence[Any]) -> tuple[dict[int, int], dict[int, str]]:
        """Returns how many items went to each shard, and why any shard did not take them."""
        if push.priorities is not None:
            push = replace(push, priorities=push.priorities / self._policy.reward_scale())
        pieces, lost = push.split(self._run.total_envs, len(self._shards)), {}
        calls = {
            shard: self._shards[shard].call(self._recovery, *call, self._index, piece)
            for shard, piece in pieces.items()
        }
        for shard, pushing in calls.items():
            try:
                pushing.result(self._run.round_timeout / 2)  # Sooner than the driver would blame this actor.
            except WorkerLost as error:
                lost[shard] = str(error)
        return {shard: len(piece.items["stream"]) for shard, piece in pieces.items()}, lost

    def recent_episodes(self) -> Episodes:
        assert self._recent is not None
        return Episodes(*self._recent.latest())

    def snapshot(self) -> tuple[None, ActorState]:
        with self._globals.active():  # An env's `state_dict` is the user's code.
            envs, memory = self._collector.snapshot()
        adder = copy.deepcopy(self._adder.get_state())  # Inline, it changes while it is written.
        noise, generators = self._noise.get_state(), self._globals.get_state()
        recent = self._recent.totals.copy() if self._recent else None
        return None, ActorState(envs, adder, noise, self._discounted.copy(), generators, memory, recent)

    def close(self) -> None:
        with self._globals.active():
            self._collector.close()


def _spec(experiment: Experiment, seed: int, actor: int, envs: range) -> CollectorSpec:
    run, recipe = experiment.run, experiment.recipe
    spare = replace(recipe.source, first_env_index=experiment.spare_env_index)
    return CollectorSpec(
        *(recipe, seed, actor, experiment.envs_in_actor, envs, experiment.metrics),
        same_bits=not run.compile,
        spare=None if actor or envs.start or run.single_instance else spare,
        is_inline=run.inline,
        tries_sets=run.witness,
    )


def _other_seats(experiment: Experiment, envs: range) -> PolicyMapping | None:
    run, roster = experiment.run, experiment.recipe.roster
    if roster is None:
        return None
    share = 1 - (run.self_play_newest or 0) if run.self_play_pool else 0
    mapping = PolicyMapping(roster, share, (envs.start, experiment.envs_in_actor))
    mapping.ids = {TEAMMATE: LEARNING} | (
        {OPPONENT: LEARNING, SNAPSHOT: SNAPSHOT} if run.opponent == SELF else {}
    )
    if experiment.opponent and run.opponent != SELF:
        mapping.roles[OPPONENT] = rivals_of(experiment.opponent.names, experiment.opponent.members)
    if run.self_play_pool:
        mapping.frozen[SNAPSHOT] = experiment.algorithm.policy(experiment.spaces).eval()
    return mapping


def _episode_tally(collected: Collected) -> Tally:
    scores = [outcome.score for outcome in collected.outcomes if outcome.score is not None]
    rates = Outcomes.of(scores).rates() if scores else {}
    tally: Tally = {f"charts/{name}": (rate * len(scores), len(scores)) for name, rate in rates.items()}
    for name, earned in (pair for outcome in collected.outcomes for pair in outcome.by_policy):
        add_to(tally, {f"charts/episodic_return/{name}": (earned, 1)})
    if collected.finished:
        returns, lengths = zip(*collected.finished, strict=True)
        tally["charts/episodic_return"] = (math.fsum(returns), len(returns))
        tally["charts/episodic_length"] = (sum(lengths), len(returns))
    return tally
