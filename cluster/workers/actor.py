"""An actor: gets a rollout, turns it into items, and pushes them to their shards."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.actors.envs.calls import EnvCall, Kind
from covey.actors.envs.restore.separately import join_states
from covey.actors.moments import RETURN, Moments, discounted_so_far
from covey.actors.rollout import Rollout
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import Room
from covey.cluster.workers.messages import ActorReport, ActorState
from covey.cluster.workers.runtime import CannotSplit, Handle, WorkerLost
from covey.cluster.workers.seats import with_outcomes
from covey.cluster.workers.stepper import Stepped, Stepper, globals_of
from covey.common.digests import digest_of
from covey.common.seeding import Globals
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm, Progress
from covey.learners.replay.spec import MAX_ENVS, Push
from covey.migrations import CHECKPOINT_FORMAT, with_new_keys


class ActorWorker:
    """Without envs of its own, its calls are given what the steppers of its shares made."""

    def __init__(
        self,
        experiment: Experiment,
        index: int,
        start_round: int,
        shards: Sequence[Handle],
        recovery: int,
        has_envs: bool = True,
    ) -> None:
        run = experiment.run
        self._algorithm, self._run, self._spaces = experiment.algorithm, run, experiment.spaces
        self._index, self._recovery = index, recovery
        self._env_indices = index * run.envs_per_actor + np.arange(run.envs_per_actor)
        self._discounted = np.zeros(run.envs_per_actor)
        self._stepper = stepper = Stepper(experiment, index, start_round) if has_envs else None
        self._globals = stepper.globals if stepper else globals_of(experiment, index, start_round)
        with self._globals.active():
            self._policy = stepper.policy if stepper else self._algorithm.policy(self._spaces).eval()
            self.rewire(shards, start_round)

    @property
    def _own(self) -> Stepper:
        assert self._stepper is not None
        return self._stepper

    def rewire(self, shards: Sequence[Handle], start_round: int) -> None:
        """A new shard lacks the frames sent so far, so the envs go on in new streams."""
        self._shards, self._streams = shards, start_round * MAX_ENVS + self._env_indices
        self._adder = self._algorithm.adder(self._spaces, self._streams)

    def rebuild(self, algorithm: Algorithm) -> None:
        """Go on with other settings."""
        self._algorithm, state, stepper = algorithm, self._adder.get_state(), self._stepper
        if stepper:
            stepper.rebuild(algorithm)
        with Globals(0, self._run.actor_threads).active():  # The envs' generators stay where they are.
            self._policy = stepper.policy if stepper else algorithm.policy(self._spaces).eval()
            self._adder = algorithm.adder(self._spaces, self._streams)
        self._adder.set_state(state)

    def kinds_in_envs(self, name: str) -> list[Kind | None]:
        return self._own.kinds_in_envs(name)

    def call_envs(self, call: EnvCall, keep: bool) -> list[Any]:
        return self._own.call_envs(call, keep)

    def begin(
        self,
        state: ActorState | None,
        format: int = CHECKPOINT_FORMAT,
        calls: Sequence[EnvCall] = (),
        room: Room | None = None,
        to_split: bool = False,
    ) -> list[str]:
        """Start afresh, or from a checkpoint of `format`. Returns any reasons why that is not exact."""
        inexact_because = self._stepper.begin(state, calls, room, to_split) if self._stepper else []
        if state is not None:
            if state.adder is not None:
                self._adder.set_state(with_new_keys(state.adder, self._adder.get_state(), format))
            self._discounted = np.array(state.discounted)
            self._globals.set_state(state.globals)
        return inexact_because

    def split(
        self, state: ActorState | None, format: int, calls: Sequence[EnvCall], *acting: Any
    ) -> tuple[str, ActorState]:
        """In place of `begin`: gives the state in a form that shares can begin from, and closes the envs.

        First it plays a round, as `act` does, and also gives its digest.
        """
        reasons = self.begin(state, format, calls, to_split=True)
        if reason := next(iter(reasons), None) or self._own.why_whole():
            raise CannotSplit(reason)
        separate = copy.deepcopy(self.snapshot()[1])
        report = self.act(*acting)[0]
        for reason in report.inexact_because:
            raise CannotSplit(reason)
        self.close()
        return report.digest, separate

    def trace_next_rounds(self) -> None:
        self._own.trace_next_rounds()

    def platform(self) -> dict[str, str]:
        return self._own.platform()

    def act(
        self, progress: Progress, weights: Columns, earlier: Columns | None = None, *shares: Stepped
    ) -> tuple[ActorReport, Any]:
        """One rollout, whose items are the payload. `earlier` is self-play's draw from its pool."""
        return self._collect(progress, weights, earlier, shares)

    def act_and_stage(
        self, progress: Progress, weights: Columns, earlier: Columns | None, round_: int, *shares: Stepped
    ) -> tuple[ActorReport, None]:
        """One rollout, whose items wait in their shards until the round is committed."""
        report, push = self._collect(progress, weights, earlier, shares)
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
        report, push = self._collect(progress, weights, earlier, (), replay.priority_exponent is not None)
        inserts, lost = self._push(push, "add", self._index)
        unreachable = {shard: str(error) for shard, error in lost.items()}
        return dataclasses.replace(report, inserts=inserts, unreachable=unreachable), None

    def _collect(
        self,
        progress: Progress,
        weights: Columns,
        earlier: Columns | None,
        shares: Sequence[Stepped],
        appraise: bool = False,
    ) -> tuple[ActorReport, Any]:
        with self._globals.active():
            if shares:
                self._policy.set_weights(weights)
            stepped = Stepped.join(shares) if shares else self._own.step(progress, weights, earlier)
            rollout = stepped.rollout.with_clipped_rewards() if self._run.clip_rewards else stepped.rollout
            if appraise:
                extras = rollout.extras | self._algorithm.appraise(self._policy, rollout)
                rollout = dataclasses.replace(rollout, extras=extras)
            items = self._adder.add(rollout)
        finished, tally = stepped.finished, dict(stepped.tally)
        if finished:
            returns, lengths = zip(*finished, strict=True)
            tally["charts/episodic_return"] = (math.fsum(returns), len(finished))
            tally["charts/episodic_length"] = (sum(lengths), len(finished))
        moments, digest, reasons = self._moments(rollout), _digest(rollout), stepped.inexact_because
        report = ActorReport(
            rollout.steps,
            len(finished),
            stepped.crashes,
            {},
            moments,
            tally,
            {},
            digest,
            reasons,
            traces=stepped.traces,
        )
        return (with_outcomes(report, stepped.outcomes) if stepped.outcomes else report), items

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
                call.result(run.round_timeout / 2)  # Sooner than the driver would blame this actor.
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

    def snapshot(self, *shares: ActorState) -> tuple[None, ActorState]:
        stepped = _joined(shares) if shares else self._own.snapshot()[1]
        return None, dataclasses.replace(
            stepped,
            adder=copy.deepcopy(self._adder.get_state()),  # Inline, it changes while it is written.
            discounted=self._discounted.copy(),
            globals=self._globals.get_state(),
        )

    def close(self) -> None:
        stepper, self._stepper = self._stepper, None
        if stepper:
            stepper.close()


def _joined(shares: Sequence[ActorState]) -> ActorState:
    memories = [share.memory for share in shares if share.memory is not None]
    envs = join_states([share.envs for share in shares])
    return dataclasses.replace(shares[0], envs=envs, memory=np.concatenate(memories) if memories else None)


def _digest(rollout: Rollout) -> str:
    finals = (column for place in sorted(rollout.finals) for column in rollout.finals[place].values())
    flags = (rollout.terminated, rollout.truncated, rollout.valid)
    return digest_of([*rollout.inputs.values(), *finals, rollout.action, rollout.reward, *flags])
