"""Evaluation during training: ordered at one round, read a fixed number of rounds later.

Under async it is read when it has ended.
"""

import collections
import logging
from dataclasses import dataclass
from typing import Any

from covey.cluster.planning.experiment import Experiment
from covey.cluster.workers.building import build_evaluator
from covey.cluster.workers.fleet import Fleet, Order
from covey.cluster.workers.reports import Evaluated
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


class Evaluations:
    def __init__(self, experiment: Experiment, fleet: Fleet, best: Candidate | None = None) -> None:
        self._experiment, self._run, self._fleet = experiment, experiment.run, fleet
        self._orders: collections.deque[tuple[Candidate, Order]] = collections.deque()
        self.best = best
        self.passed = False
        """Whether `best` has reached `stop_at_return`."""

    @property
    def pending(self) -> list[Candidate]:
        return [candidate for candidate, _ in self._orders]

    def order(self, candidate: Candidate) -> None:
        if self._fleet.evaluations_lost >= MAX_LOST_IN_A_ROW:
            return
        for evaluator in self._fleet.having("evaluator"):
            self._orders.append((candidate, self._fleet.order(evaluator, "evaluate", candidate.weights)))

    @property
    def is_behind(self) -> bool:
        """Whether another would only queue up. Lockstep waits for the evaluator instead."""
        return self._run.is_async and len(self._orders) >= 2

    def _is_due(self, candidate: Candidate, order: Order, until_round: int | None) -> bool:
        if self.passed or until_round is None:
            return True
        return (
            bool(self._fleet.ended([order], wait=False))
            if self._run.is_async
            else candidate.round <= until_round
        )

    def _result(self, order: Order) -> Evaluated:
        fleet = self._fleet
        try:
            if self._run.is_async:
                result: Evaluated = fleet.read_ended(*fleet.ended([order], wait=True))
            else:
                fleet.read_preludes(order.member)
                result = fleet.read(order)
        except WorkerLost as lost:
            if order.member not in fleet.members:
                return Evaluated({})
            self._fleet.evaluations_lost += 1
            if self._fleet.evaluations_lost == MAX_LOST_IN_A_ROW:
                log.warning(
                    "Training goes on without evaluation: again %s. If it is slow, raise round_timeout.",
                    lost,
                )
            if not self._run.is_async:
                raise
            successor = fleet.replace(order.member, lost)
            successor.preludes.append(build_evaluator(self._experiment, fleet, successor))
            return Evaluated({})
        self._fleet.evaluations_lost = 0
        return result

    def read(self, until_round: int | None) -> list[tuple[int, Evaluated]]:
        """The results, with their steps, that are due in that round, or all. None counts after a pass."""
        results = []
        while self._orders and self._is_due(*self._orders[0], until_round):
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
