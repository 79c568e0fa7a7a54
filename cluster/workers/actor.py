"""An actor: collects a rollout, turns it into items, and pushes them to their shards."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.actors.collector import collect
from covey.actors.envs.batch import EnvBatch
from covey.actors.envs.calls import EnvCall, Kind, kind_of
from covey.actors.moments import RETURN, Moments, discounted_so_far
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.rollout import Rollout
from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.platform import describe_platform
from covey.cluster.workers.process import exempt_imports_from_collection
from covey.cluster.workers.reports import ActorReport
from covey.cluster.workers.runtime import Handle, WorkerLost
from covey.cluster.workers.seats import OtherSeats, with_outcomes
from covey.cluster.workers.states import ActorState
from covey.common.digests import digest_of
from covey.common.formats import CHECKPOINT_FORMAT, with_new_keys
from covey.common.metrics import Gauges, Tally
from covey.common.seeding import Globals, derive_seed
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm, Progress
from covey.learners.replay.spec import MAX_ENVS, Push


class ActorWorker:
    def __init__(
        self, experiment: Experiment, index: int, start_round: int, shards: Sequence[Handle], recovery: int
    ) -> None:
        """`start_round` is the round in which its envs began: 0, unless a resume added them."""
        run = experiment.run
        if not run.inline:
            exempt_imports_from_collection()
        self._algorithm, self._run, self._spaces = experiment.algorithm, run, experiment.spaces
        self._index, self._recovery = index, recovery
        seed = derive_seed(run.seed, "born", start_round) if start_round else run.seed
        first = index * run.envs_per_actor
        self._env_indices = first + np.arange(run.envs_per_actor)
        self._noise = NormalNoise(derive_seed(seed, "noise", index))
        self._gauges = Gauges(experiment.metrics, ("action", "episode"), "train/")
        self._discounted = np.zeros(run.envs_per_actor)
        self._globals = Globals(derive_seed(seed, "actor", index), run.actor_threads)
        with self._globals.active():
            watch = self._gauges.watch if self._gauges.metrics else None
            self._seats = OtherSeats(experiment) if experiment.recipe.roster else None
            others = self._seats.lineup if self._seats else None
            self._envs = EnvBatch(
                experiment.recipe, run.envs_per_actor, seed, f"actor {index}", first, watch, others=others
            )
            self._policy = self._algorithm.policy(experiment.spaces).eval()
            self._player = Player(self._policy, same_bits=not run.compile)
            self.rewire(shards, start_round)

    def rewire(self, shards: Sequence[Handle], start_round: int) -> None:
        """A new shard lacks the frames sent so far, so the envs go on in new streams."""
        self._shards, self._streams = shards, start_round * MAX_ENVS + self._env_indices
        self._adder = self._algorithm.adder(self._spaces, self._streams)

    def rebuild(self, algorithm: Algorithm) -> None:
        """Go on with other settings."""
        self._algorithm, state = algorithm, self._adder.get_state()
        with Globals(0, self._run.actor_threads).active():  # The envs' generators stay where they are.
            self._policy = self._player.policy = algorithm.policy(self._spaces).eval()
            self._adder = algorithm.adder(self._spaces, self._streams)
        self._adder.set_state(state)

    def kinds_in_envs(self, name: str) -> list[Kind | None]:
        with self._globals.active():
            return [kind_of(env, name) for env in self._envs.envs]

    def call_envs(self, call: EnvCall, keep: bool) -> list[Any]:
        with self._globals.active():
            return self._envs.call(call, keep)

    def begin(
        self, state: ActorState | None, format: int = CHECKPOINT_FORMAT, calls: Sequence[EnvCall] = ()
    ) -> list[str]:
        """Start afresh, or from a checkpoint of `format`. Returns any reasons why that is not exact."""
        with self._globals.active():
            if state is None:
                return self._envs.start(calls)
            inexact_because = self._envs.set_state(state.envs, calls)
        if state.adder is not None:
            self._adder.set_state(with_new_keys(state.adder, self._adder.get_state(), format))
        self._noise.set_state(state.noise)
        self._discounted = np.array(state.discounted)
        self._player.memory = None if state.memory is None else np.array(state.memory)
        self._globals.set_state(state.globals)
        return inexact_because

    def platform(self) -> dict[str, str]:
        return describe_platform()

    def act(
        self, progress: Progress, weights: Columns, earlier: Columns | None = None
    ) -> tuple[ActorReport, Any]:
        """One rollout, whose items are the payload. `earlier` is self-play's draw from its pool."""
        return self._collect(progress, weights, earlier)

    def act_and_stage(
        self, progress: Progress, weights: Columns, round_: int, earlier: Columns | None = None
    ) -> tuple[ActorReport, None]:
        """One rollout, whose items wait in their shards until the round is committed."""
        report, push = self._collect(progress, weights, earlier)
        inserts, lost = self._push(push, "stage", round_, self._index)
        for error in lost.values():
            raise error
        return dataclasses.replace(report, inserts=inserts), None

    def act_and_add(
        self, progress: Progress, weights: Columns, earlier: Columns | None = None
    ) -> tuple[ActorReport, None]:
        """One rollout, whose items enter their shards at once, with the actor's own priorities."""
        replay = self._algorithm.replay()
        assert replay is not None
        report, push = self._collect(
            progress, weights, earlier, appraise=replay.priority_exponent is not None
        )
        inserts, lost = self._push(push, "add", self._index)
        unreachable = {shard: str(error) for shard, error in lost.items()}
        return dataclasses.replace(report, inserts=inserts, unreachable=unreachable), None

    def _collect(
        self, progress: Progress, weights: Columns, earlier: Columns | None, appraise: bool = False
    ) -> tuple[ActorReport, Any]:
        run = self._run
        steps = progress.steps + run.total_envs * np.arange(run.rollout_steps)[:, None]
        chance = self._algorithm.epsilon(steps, self._env_indices, run.total_envs)
        epsilon = np.broadcast_to(0.0 if chance is None else chance, (run.rollout_steps, run.envs_per_actor))
        with self._globals.active():
            self._player.set_weights(weights)
            self._player.source = self._algorithm.noise(self._noise, self._env_indices)
            if self._seats:
                self._seats.fill(self._policy, earlier, epsilon)
            rollout = collect(self._envs, self._player, epsilon)
            if run.clip_rewards:
                rollout = rollout.with_clipped_rewards()
            if appraise:
                extras = rollout.extras | self._algorithm.appraise(self._policy, rollout)
                rollout = dataclasses.replace(rollout, extras=extras)
            items = self._adder.add(rollout)
            reasons = tuple(self._envs.audit())
        finished, self._envs.finished = self._envs.finished, []
        crashes, self._envs.crashes = self._envs.crashes, 0
        tally: Tally = self._gauges.take()
        if finished:
            returns, lengths = zip(*finished, strict=True)
            tally["charts/episodic_return"] = (sum(returns), len(finished))
            tally["charts/episodic_length"] = (sum(lengths), len(finished))
        if chance is not None:
            tally["charts/epsilon"] = (float(epsilon.mean()), 1)
        moments, digest = self._moments(rollout), _digest(rollout)
        report = ActorReport(rollout.steps, len(finished), crashes, {}, moments, tally, {}, digest, reasons)
        return (with_outcomes(report, self._envs.games) if self._envs.games else report), items

    def _push(self, push: Push, *request: Any) -> tuple[dict[int, int], dict[int, WorkerLost]]:
        """Returns how many items went to each shard, and the shards that did not take them."""
        run = self._run
        if push.priorities is not None:
            push = dataclasses.replace(push, priorities=push.priorities / self._policy.reward_scale())
        pieces = push.split(run.total_envs, len(self._shards))
        calls = {
            shard: self._shards[shard].call(self._recovery, *request, piece)
            for shard, piece in pieces.items()
        }
        lost = {}
        for shard, call in calls.items():
            try:
                call.receipt(run.round_timeout / 2)  # Sooner than the driver would blame this actor.
            except WorkerLost as error:
                lost[shard] = error
        return {shard: len(piece.items["stream"]) for shard, piece in pieces.items()}, lost

    def _moments(self, rollout: Rollout) -> dict[str, Moments]:
        moments = {}
        for name in self._policy.normalizers():
            if name == RETURN:
                sums = discounted_so_far(rollout, self._discounted, self._algorithm.gamma)
                if rollout.steps and (measured := self._algorithm.measure_returns(sums[rollout.valid])):
                    moments[name] = measured
            elif rollout.steps:
                moments[name] = Moments.of_observations(rollout.inputs[name][:-1][rollout.valid])
        return moments

    def snapshot(self) -> tuple[None, ActorState]:
        with self._globals.active():  # An env's `state_dict` is the user's code.
            envs = self._envs.get_state()
        return None, ActorState(
            envs=envs,
            adder=copy.deepcopy(self._adder.get_state()),  # Inline, it changes while it is written.
            noise=self._noise.get_state(),
            discounted=self._discounted.copy(),
            globals=self._globals.get_state(),
            memory=self._player.memory,
        )

    def close(self) -> None:
        with self._globals.active():
            self._envs.close()


def _digest(rollout: Rollout) -> str:
    finals = (column for final in rollout.finals.values() for column in final.values())
    flags = (rollout.terminated, rollout.truncated, rollout.valid)
    return digest_of([*rollout.inputs.values(), *finals, rollout.action, rollout.reward, *flags])
