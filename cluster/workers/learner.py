"""The learner: merges the actors' statistics, makes a round's updates, and gives the new weights."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from covey.actors.moments import Moments
from covey.actors.policies.policy import Policy
from covey.actors.rollout import Rollout
from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.machine import (
    describe_platform,
    device_for,
    exempt_imports_from_collection,
    keep_freed_memory,
)
from covey.cluster.workers.messages import LearnerReport, LearnerState
from covey.cluster.workers.peers import GlooPeers
from covey.common.digests import digest_of
from covey.common.errors import TrainingError
from covey.common.garbage import collection_paused
from covey.common.metrics import Gauges, tally_of
from covey.common.seeding import Globals, derive_generator, derive_seed
from covey.common.state import Array, Columns, require_like
from covey.learners.algorithm import Algorithm, Progress
from covey.learners.replay.shard import Priorities
from covey.learners.replay.spec import Sample
from covey.learners.sources.demos import Demonstrations
from covey.learners.team.learner import Updaters
from covey.learners.team.policy import TeamPolicy
from covey.learners.team.settings import Team
from covey.learners.update.kernels import kernels
from covey.learners.update.parts import Parts
from covey.learners.update.torch_internals import import_compiler
from covey.learners.update.updater import Updater
from covey.migrations import CHECKPOINT_FORMAT, with_new_keys


class LearnerWorker:
    """With several learner processes, each gets the same calls and keeps the same state."""

    def __init__(self, experiment: Experiment, rank: int = 0, processes: int = 1) -> None:
        run, self._algorithm = experiment.run, experiment.algorithm
        if not run.inline:  # Inline, the process is the user's.
            keep_freed_memory()
            if run.compile:  # Meanwhile the actors make their envs, and the shards load their replay.
                with collection_paused():
                    import_compiler()
            exempt_imports_from_collection()
        self._device = device_for(run.device)
        self._compiles = bool(run.compile)
        self._is_deterministic = run.deterministic and not run.rules.inexact_because
        self._generator = derive_generator(run.seed, "learner")
        self._gauges = Gauges(experiment.metrics, ("update",), "train/")
        self._globals = Globals(derive_seed(run.seed, "learner"), run.learner_threads or 1)
        self._spaces, self._rate = experiment.spaces, self._algorithm.rate
        self._learners, self._seed = run.learners, run.seed
        self._demos: Demonstrations | None = None
        patience = run.round_timeout + run.start_timeout  # The driver's deadlines come first.
        self._peers = GlooPeers(rank, processes, patience) if processes > 1 else None
        self._build()

    def meet(self, entries: dict[str, bytes]) -> tuple[dict[str, bytes], bool]:
        return self._peers.meet(entries) if self._peers else ({}, True)

    def close(self) -> None:
        if self._peers:
            self._peers.close()

    def _build(self) -> None:
        with self._globals.active():
            self._policy = self._algorithm.policy(self._spaces).to(self._device)
            self._updater: Any = (
                Updaters(self._algorithm, cast(TeamPolicy, self._policy), self._new_updater)
                if isinstance(self._algorithm, Team)
                else self._new_updater(self._policy, self._algorithm)
            )

    def _new_updater(self, policy: Policy, algorithm: Algorithm) -> Updater:
        watch = self._gauges.measure if self._gauges.metrics else None
        parts = Parts(self._learners, self._peers) if self._learners > 1 else None
        return Updater(policy, algorithm, watch, self._compiles, parts)

    def rebuild(self, algorithm: Algorithm) -> None:
        """Go on with other settings. Built again from its state, it keeps none of the old, even compiled."""
        weights, state = self._weights(), self.snapshot()[1]
        self._algorithm = algorithm
        self._build()
        self.begin(weights, state, CHECKPOINT_FORMAT, ())
        self._updater.count_change()

    def keep_demos(self, rollouts: Sequence[Rollout], rows: int) -> None:
        self._demos = Demonstrations(rollouts, rows, self._algorithm, self._spaces, self._seed)

    def follow_rate_of(self, algorithm: Algorithm) -> None:
        self._rate = algorithm.rate

    def begin(
        self,
        weights: Columns | None,
        state: LearnerState | None,
        format: int,
        recorded: Sequence[dict[str, Moments]],
    ) -> tuple[dict[str, str], Columns]:
        """Start afresh, from weights, or from a checkpoint. Returns the platform and the weights.

        `format` is that of the state's checkpoint. `recorded` has the statistics of prefill and demos.
        """
        if weights is not None:
            whose = "the policy of init_from" if state is None else "the checkpoint's policy"
            require_like(weights, self._policy.get_weights(), whose)
            require_like(self._policy.get_weights(), weights, "the network")
            self._policy.set_weights(weights)
            self._updater.starts_trained = True
        for measured in recorded:
            self._policy.absorb(measured)
        with self._globals.active():  # After the weights are set: it may copy them.
            self._learner = self._algorithm.learner(self._updater, self._generator)
        if state is not None:
            self._restore(state, format)
        device = torch.cuda.get_device_name() if self._device.type == "cuda" else "cpu"
        return {"device": device, **describe_platform()}, self._weights()

    def _restore(self, state: LearnerState, format: int) -> None:
        fresh = self.snapshot()[1]
        for optimizer in (fresh.optimizer, *fresh.optimizer.get("members", {}).values()):
            for name in ("compiled", "parts"):  # Absent if the resume has just switched that on.
                optimizer.pop(name, None)
        template = {"optimizer": fresh.optimizer, "algorithm": fresh.algorithm, "generator": fresh.generator}
        saved = with_new_keys(vars(state), template, format)
        require_like(saved, template, "the checkpoint's learner")
        self._updater.set_state(saved["optimizer"])
        self._learner.set_state(saved["algorithm"])
        self._generator.bit_generator.state = state.generator
        self._globals.set_state(state.globals)

    def learn(
        self, progress: Progress, moments: Sequence[dict[str, Moments]], *data: Any
    ) -> tuple[LearnerReport, Columns | None, list[Priorities] | None]:
        """Only the first process gives the weights and the priorities."""
        try:
            report, weights, priorities = self._learn(progress, moments, data)
        except BaseException:
            self.close()
            raise
        if self._peers is None:
            return report, weights, priorities
        own = f"{report.digest}{self._updater.is_compiled:d}".encode()
        if len({bytes(one.numpy()) for one in self._peers.gather(torch.tensor(list(own)))}) > 1:
            report = replace(report, inexact_because="the learner's processes did not compute alike")
        return (report, None, None) if self._peers.rank else (report, weights, priorities)

    def _learn(
        self, progress: Progress, moments: Sequence[dict[str, Moments]], data: Sequence[Any]
    ) -> tuple[LearnerReport, Columns, list[Priorities] | None]:
        updater = self._updater
        with self._globals.active(), kernels(self._device, self._is_deterministic, self._compiles):
            for measured in moments:
                self._policy.absorb(measured)
            updater.rate = self._rate(progress)
            demos = [self._demos.beside(data, updater.updates)] if self._demos and data else []
            learned = self._learner.learn([*data, *demos] if demos else data, progress)
            tally = updater.finish_round() | self._gauges.take()
        numbers = {
            "charts/learning_rate": updater.rate,
            "charts/skipped_updates": updater.skipped,
            **learned.metrics,
        }
        tally |= tally_of(numbers)
        priorities = None if learned.priorities is None else _by_shard(learned.priorities, data)
        weights = self._weights()
        report = LearnerReport(updater.updates, tally, updater.inexact_reason, digest_of(weights.values()))
        return report, weights, priorities

    def _weights(self) -> Columns:
        weights = self._policy.get_weights()
        for name, tensor in weights.items():
            if not np.isfinite(tensor).all():
                raise TrainingError(
                    f"The weights in '{name}' are NaN or infinite, and were neither broadcast nor saved. "
                    "Lower learning_rate, or check your network."
                )
        return weights

    def snapshot(self) -> tuple[int, LearnerState]:
        return self._updater.updates, LearnerState(
            optimizer=self._updater.get_state(),
            algorithm=copy.deepcopy(self._learner.get_state()),  # Inline, it changes while it is written.
            generator=dict(self._generator.bit_generator.state),
            globals=self._globals.get_state(),
        )


def _by_shard(priorities: Array | torch.Tensor, samples: Sequence[Sample]) -> list[Priorities]:
    ends = np.cumsum([sample.keys.shape[1] for sample in samples])
    shares = np.split(torch.as_tensor(priorities).cpu().numpy(), ends, axis=1)[:-1]  # The rest are demos'.
    return [
        (sample.keys[np.isfinite(share)], share[np.isfinite(share)])
        for sample, share in zip(samples, shares, strict=True)
    ]
