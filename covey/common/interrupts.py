"""Asking a run to stop: from another thread, or by a signal.

A batch scheduler signals every process of a job at once. Only the driver acts on that. Its helpers go on, so
that it can finish the round and save it, and it ends them afterwards.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
"""These stop a run even if the program has a handler for them, which is called afterwards."""
STOP_SIGNALS = (
    *_ALWAYS,
    *(one for one in signal.Signals if one.name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")),
)


class Interrupter:
    """Pass one to `covey.train`, and call `stop` from any thread. The run ends with a checkpoint."""

    def __init__(self) -> None:
        self.reason: str | None = None

    def stop(self, reason: str = "it was asked to stop") -> None:
        self.reason = self.reason or reason or "it was asked to stop"


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _carry_on(number: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that an env starts."""


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) in (signal.SIG_IGN, _carry_on)


def _is_unclaimed(number: int) -> bool:
    """`signal.getsignal` would miss a native handler, such as that of `faulthandler.register`."""
    return not ctypes.pythonapi.PyOS_getsig(number)


@contextmanager
def impatiently() -> Iterator[None]:
    """For a wait during which there is nothing to save: the first Ctrl-C ends it."""
    if not _is_main_thread() or _is_ignored(signal.SIGINT):
        yield
        return
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def sheltering() -> Iterator[None]:
    """A process that this thread starts meanwhile gets no stop signal, whatever handlers it installs."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def keep_shelter_from_children() -> None:
    """For a sheltered process that runs users' code. It still outlives the signals; its children do not."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    if blocked.issuperset(STOP_SIGNALS):
        for number in STOP_SIGNALS:
            if not _is_ignored(number):
                signal.signal(number, _carry_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


class Signals:
    """The first stop signal asks the run to stop. A second Ctrl-C does not wait."""

    def __init__(self, interrupter: Interrupter) -> None:
        self._interrupter = interrupter
        self._handlers: dict[int, Any] = {}
        self.received: int | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        self._interrupter.stop(f"it got {signal.Signals(number).name}")

    def install(self) -> None:
        """Call again after a library has put its own handlers in place."""
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def handled(self) -> Iterator[None]:
        """On exit a received signal is raised as usual, so that a script does not go on to its next run."""
        ours = [one for one in STOP_SIGNALS if _is_main_thread() and (one in _ALWAYS or _is_unclaimed(one))]
        before: dict[int, Any] = {number: signal.getsignal(number) for number in ours}
        self._handlers = {number: before[number] if _is_ignored(number) else self for number in ours}
        self.install()
        try:
            yield
        except SystemExit as exit_:
            if exit_.code != signal.SIGTERM:  # Ray's handler, which is in place while it joins a cluster.
                raise
            self.received = signal.SIGTERM
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received:
            _pass_on(self.received, before.get(self.received))


def _pass_on(number: int, handler: Any) -> None:
    is_rays = str(getattr(handler, "__module__", "")).startswith("ray.")  # It would exit with 1 or 15.
    if callable(handler) and not is_rays:
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


_masks_at_fork: dict[int, Collection[int]] = {}


def _before_fork() -> None:
    """A SIGTERM that comes before the child is rid of our handler has to wait, or it would be lost."""
    _masks_at_fork[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks_at_fork.pop(threading.get_ident()))


def _in_forked_child() -> None:
    """So that an env can `terminate` a process that it has forked."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is _carry_on or isinstance(handler, Signals):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
