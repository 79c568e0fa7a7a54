"""Delivers events to observers, off the training path."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from covey.cluster.observers.events import Observer, Report
from covey.cluster.observers.metrics_file import MetricsFile
from covey.cluster.rundir.storage import Storage
from covey.common.errors import ConfigError

log = logging.getLogger("covey")

MAX_BACKLOG = 10_000
CLOSE_TIMEOUT = 30.0

ObserverLike = Observer | Callable[[Report], Any]
_Call = tuple[str, tuple[Any, ...]]


class _Callback(Observer):
    def __init__(self, function: Callable[[Report], Any]) -> None:
        self.function = function

    def on_report(self, report: Report) -> Any:
        return self.function(report)


def as_observer(given: ObserverLike) -> Observer:
    if isinstance(given, Observer):
        return given
    if isinstance(given, type) or not callable(given):
        raise ConfigError(
            f"An observer is an instance of covey.extend.Observer, or a function of a report, not {given!r}."
        )
    return _Callback(given)


def file_observers(storage: Storage, tensorboard: bool) -> list[Observer]:
    if not tensorboard:
        return [MetricsFile(storage)]
    from covey.cluster.observers.tensorboard import TensorBoard

    return [MetricsFile(storage), TensorBoard(storage)]


class _ObserverThread(threading.Thread):
    def __init__(self, observer: object, stop: Callable[[str], None]) -> None:
        source = observer.function if isinstance(observer, _Callback) else observer
        self.label = getattr(source, "__name__", type(source).__name__)
        super().__init__(name=f"covey-{self.label}", daemon=True)
        self._observer, self._stop_run = observer, stop
        self._events: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._has_dropped = False
        self._failed: set[str] = set()
        self.start()

    def send(self, event: _Call | None) -> None:
        if event and event[0] == "on_report" and self._events.qsize() >= MAX_BACKLOG:
            if not self._has_dropped:
                log.warning(
                    "The observer %s is %d reports behind, and will miss some.", self.label, MAX_BACKLOG
                )
            self._has_dropped = True
        else:
            self._events.put(event)

    def run(self) -> None:
        for method, arguments in iter(self._events.get, None):
            try:
                answer = getattr(self._observer, method)(*arguments)
            except SystemExit:
                answer = True
            except Exception:
                if method not in self._failed:
                    log.warning(
                        "The observer %s raised in %s. Training goes on.", self.label, method, exc_info=True
                    )
                self._failed.add(method)
                continue
            if isinstance(answer, str) and answer:
                self._stop_run(answer)
            elif _is_true(answer):
                self._stop_run(f"the observer {self.label} asked to stop")


def _is_true(answer: Any) -> bool:
    """True, also NumPy's or torch's. Other values are whatever a logging call happened to return."""
    if "bool" in str(getattr(answer, "dtype", "")):
        return answer.tolist() in (True, [True])
    return answer is True


class Hub:
    def __init__(self, observers: Iterable[object], stop: Callable[[str], None]) -> None:
        self._threads = [_ObserverThread(observer, stop) for observer in observers]

    def send(self, method: str, *arguments: Any) -> None:
        for thread in self._threads:
            thread.send((method, arguments))

    def close(self, hurry: bool) -> None:
        timeout = 1.0 if hurry else CLOSE_TIMEOUT
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.send(None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    "The observer %s had not caught up after %g s, and is left behind.", thread.label, timeout
                )
