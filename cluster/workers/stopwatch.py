"""Times an actor's first steps, to see whether more processes should share its envs."""

import contextlib
import statistics
import time

import psutil

from covey.cluster.planning.layout import Room, StepCost
from covey.cluster.workers.runtime import WorthSplitting

STEPS = 9
ENOUGH_SECONDS = 2.0
"""After this long, three steps do. The median leaves out a first one that warms something up."""


class Stopwatch:
    def __init__(self, room: Room) -> None:
        self._room, self.is_done = room, False
        self._seconds: list[float] = []
        self._busy: list[float] = []
        # A simulator may be a process of its own.
        self._children = psutil.Process().children(recursive=True)

    def _processor_time(self) -> float:
        total = time.process_time()
        for child in self._children:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(child.cpu_times()[:2])
        return total

    def start(self) -> None:
        if not self.is_done:
            self._busy.append(-self._processor_time())
            self._seconds.append(-time.perf_counter())

    def stop(self) -> None:
        if self.is_done:
            return
        self._seconds[-1] += time.perf_counter()
        self._busy[-1] += self._processor_time()
        self.is_done = len(self._seconds) >= (3 if sum(self._seconds) > ENOUGH_SECONDS else STEPS)
        if self.is_done and self._room.processes_for(cost := self._cost()) > 1:
            raise WorthSplitting(cost)

    def _cost(self) -> StepCost:
        seconds, size = statistics.median(self._seconds), psutil.Process().memory_info().rss
        return StepCost(seconds, min(1.0, statistics.median(self._busy) / seconds), size)
