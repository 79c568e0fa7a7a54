"""The process that talks to a tracker. It keeps what it cannot deliver, and tries again.

It reads lines of JSON: an opening, a row for each report, and the state in which the run ended. It answers on
lines that begin with `MARKER`, since the libraries print too.
"""

import collections
import importlib
import itertools
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, Protocol

MARKER = "covey-relay: "
NOTHING_SENT = -1.0
CLOSE_SECONDS = 25
"""After the run has ended. It is less than the time for which observers are awaited."""
BATCH = 50
LONGEST_PAUSE = 30.0

Row = dict[str, Any]


class Sink(Protocol):
    """A tracked run. It is made from the saved identity, if any, the run's title and its config."""

    identity: dict[str, Any]
    """What a resume needs to find it again. It has an `id`."""
    link: str

    def write(self, rows: list[Row]) -> None: ...

    def close(self, state: str) -> None: ...


def _say(**message: Any) -> None:
    with suppress(BrokenPipeError):  # The run was killed, and the tracker still gets what it had reported.
        os.write(1, f"{MARKER}{json.dumps(message)}\n".encode())


class _Relay:
    def __init__(self, name: str, opening: dict[str, Any]) -> None:
        self._name, self._opening = name, opening
        self._sink: Sink | None = None
        self._rows: collections.deque[Row] = collections.deque()
        self._state = "failed"  # Unless the run lives to say otherwise.
        self._has_ended = threading.Event()

    def read(self) -> None:
        """On a thread of its own, so that the run never waits for the tracker."""
        for line in sys.stdin:
            if line.endswith("\n"):  # A kill can cut the last one short.
                message = json.loads(line)
                if "state" in message:
                    self._state = message["state"]
                    break
                self._rows.append(message)
        signal.alarm(CLOSE_SECONDS)  # It ends this process, wherever a library hangs.
        self._has_ended.set()

    def deliver(self) -> None:
        pause, is_last_try = 1.0, False
        while not is_last_try:
            is_last_try = self._has_ended.is_set()
            try:
                sink = self._sink = self._sink or self._open()
                self._flush(sink)
                if is_last_try:
                    _say(ending="closing")
                    sink.close(self._state)
                    _say(ending="closed")
                pause = 1.0
            except Exception as error:
                _say(problem=" ".join(f"{type(error).__name__}: {error}".split())[:400])
                pause = min(2 * pause, LONGEST_PAUSE)
            self._has_ended.wait(pause)

    def _open(self) -> Sink:
        saved, opening = self._opening["identity"], self._opening
        module = importlib.import_module(f"{__package__}.{self._name}_run")
        sink: Sink = module.TrackedRun(saved, opening["title"], opening["config"])
        until = opening["sent_until"] if sink.identity["id"] == saved.get("id") else NOTHING_SENT
        self._rows.extendleft(row for row in reversed(opening["earlier"]) if row["wall_time"] > until)
        _say(progress={"identity": sink.identity, "sent_until": until}, link=sink.link)
        return sink

    def _flush(self, sink: Sink) -> None:
        while batch := list(itertools.islice(self._rows.copy(), BATCH)):
            sink.write(batch)
            for _ in batch:
                self._rows.popleft()
            _say(progress={"identity": sink.identity, "sent_until": batch[-1]["wall_time"]})


if __name__ == "__main__":
    _relay = _Relay(sys.argv[1], json.loads(sys.stdin.readline()))
    threading.Thread(target=_relay.read, daemon=True).start()
    _relay.deliver()
