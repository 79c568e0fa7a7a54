"""Evaluation during training, and the best policy so far. A schedule decides when a result is read."""

import collections
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.fleet import Fleet, Member, Order
from covey.cluster.workers.reports import EvaluatorReport
from covey.cluster.workers.runtime import WorkerLost

log = logging.getLogger("covey")

MAX_LOST_IN_A_ROW = 2
RETURN_TAG = "eval/episodic_return"


@dataclass(frozen=True)
class Candidate:
    """A policy under evaluation, or the best so far."""

    round: int
    steps: int
    weights: Any
    score: float | None = None


class Evaluations(ABC):
    def __init__(self, experiment: Experiment, fleet: Fleet) -> None:
        self._experiment, self._run, self._fleet = experiment, experiment.run, fleet
        self._orders: collections.deque[tuple[Candidate, Order]] = collections.deque()
        self._shares: dict[Order, list[Order]] = {}
        self.best: Candidate | None = None
        self.task_since = 0
        """Scores up to this step were reported for another task, which a resume has changed."""
        self.passed = False
        """Whether `best` has reached `stop_at_return`."""

    @property
    def pending(self) -> list[Candidate]:
        return [candidate for candidate, _ in self._orders]

    def order(self, candidate: Candidate) -> None:
        if self._fleet.evaluations_lost >= MAX_LOST_IN_A_ROW:
            return
        fleet, weights = self._fleet, candidate.weights
        if evaluators := fleet.having("evaluator"):
            count = len(evaluators)
            sharing = evaluators if count > 1 else []
            shares = [
                fleet.order(one, "play_share", weights, one.index, count, payloads=1) for one in sharing
            ]
            order = fleet.order(evaluators[0], "evaluate", weights, *(share.payloads[0] for share in shares))
            self._shares[order] = shares
            self._orders.append((candidate, order))

    @property
    @abstractmethod
    def is_behind(self) -> bool:
        """Whether an evaluation that is due should be left out."""

    @abstractmethod
    def _is_ready(self, candidate: Candidate, order: Order, round_: int) -> bool:
        """Whether to read this evaluation's result in this round."""

    @abstractmethod
    def _wait_for(self, order: Order) -> EvaluatorReport: ...

    @abstractmethod
    def _recover(self, evaluator: Member, lost: WorkerLost) -> None:
        """Replace the evaluator, or raise `lost` for a rollback."""

    def _result(self, order: Order) -> EvaluatorReport:
        fleet = self._fleet
        try:
            for share in self._shares.pop(order):
                self._wait_for(share)
            result = self._wait_for(order)
        except WorkerLost as lost:
            if order.member in fleet.members:
                fleet.evaluations_lost += 1
                if fleet.evaluations_lost == MAX_LOST_IN_A_ROW:
                    log.warning(
                        "Training goes on without evaluation: again %s. If it is slow, raise round_timeout.",
                        lost,
                    )
                self._recover(order.member, lost)
            return EvaluatorReport({})
        fleet.evaluations_lost = 0
        return result

    def read(self, round_: int | None) -> list[tuple[int, EvaluatorReport]]:
        """The results that are due in that round, or all, with their steps. Any after a pass are dropped."""
        results = []
        while self._orders and (self.passed or round_ is None or self._is_ready(*self._orders[0], round_)):
            candidate, order = self._orders.popleft()
            result = self._result(order)
            score = result.metrics.get(RETURN_TAG)
            if self.passed or not isinstance(score, float):
                continue
            results.append((candidate.steps, result))
            self.passed = self._run.stop_at_return is not None and score >= self._run.stop_at_return
            if self.passed or self.best is None or self.best.score is None or score >= self.best.score:
                # Fetched now: a payload can be lost with the node that holds it.
                self.best = Candidate(
                    candidate.round, candidate.steps, _own(self._fleet.fetch(candidate.weights)), score
                )
        return results


def _own(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.copy() for name, tensor in weights.items()}
