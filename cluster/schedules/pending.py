"""Calls under way, each with what is to follow it."""

from collections.abc import Callable
from typing import Any

from covey.cluster.workers.fleet import Fleet, Order
from covey.cluster.workers.runtime import WorkerLost


class Pending:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._sequels: dict[Order, tuple[Callable[[Any], None], Callable[[WorkerLost], None]]] = {}

    def add(self, order: Order, done: Callable[[Any], None], lost: Callable[[WorkerLost], None]) -> None:
        self._sequels[order] = done, lost

    def advance(self) -> None:
        """Wait until a call has ended or missed its deadline, and follow up all that have, oldest first."""
        for order in self._fleet.ended(list(self._sequels), wait=True):
            done, lost = self._sequels.pop(order)
            try:
                value = self._fleet.read_ended(order)
            except WorkerLost as error:
                lost(error)
            else:
                done(value)
