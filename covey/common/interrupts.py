"""Asking a run to stop: from another thread, or by a signal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupter:
    """Pass one to `covey.train`, and call `stop` from any thread. The run ends with a checkpoint."""

    def __init__(self) -> None:
        self.reason: str | None = None

    def stop(self, reason: str = "it was asked to stop") -> None:
        self.reason = self.reason or reason or "it was asked to stop"


@contextmanager
def impatiently() -> Iterator[None]:
    """For a wait during which there is nothing to save: the first Ctrl-C ends it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Signals:
    """The first Ctrl-C or SIGTERM asks the run to stop. A second Ctrl-C does not wait."""

    def __init__(self, interrupter: Interrupter) -> None:
        self._interrupter = interrupter
        self.received: int | None = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        self._interrupter.stop(f"it got {signal.Signals(number).name}")

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    @contextmanager
    def handled(self) -> Iterator[None]:
        """On exit a received signal is raised as usual, so that a script does not go on to its next run."""
        before = [signal.getsignal(number) for number in _SIGNALS]
        self.install()
        try:
            yield
        except SystemExit as exit_:
            if exit_.code != signal.SIGTERM:  # Ray's handler, which is in place while Ray starts.
                raise
            self.received = signal.SIGTERM
        finally:
            if threading.current_thread() is threading.main_thread():
                for number, handler in zip(_SIGNALS, before, strict=True):
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received)
