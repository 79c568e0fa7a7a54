"""TensorBoard event files, written without torch and through the run's storage."""

import html
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from covey.cluster.observers.events import Report, RunInfo
from covey.cluster.observers.metrics_file import FileObserver
from covey.cluster.rundir.journal import Journal
from covey.cluster.rundir.storage import Storage
from covey.common.settings.config_file import format_config

EVENTS = "events.out.tfevents."
_HEADER, _FOOTER = 12, 4
"""Around a record: its length and that one's checksum, and its own checksum."""


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with its step, up to any that a crash has cut off or spoiled."""
    start = 0
    while (end := start + _HEADER + int.from_bytes(data[start : start + 8], "little") + _FOOTER) <= len(data):
        try:
            event = Event.FromString(data[start + _HEADER : end - _FOOTER])
        except DecodeError:
            return
        yield (0 if event.HasField("session_log") else event.step), data[start:end]
        start = end


class TensorBoard(FileObserver):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._config: Mapping[str, Any] = {}
        self._open_file()

    def _open_file(self) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._name = f"{EVENTS}{time.time():.6f}.covey"
        self._journal = Journal(self._storage, self._name)
        self._records = RecordWriter(self._journal)
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def on_start(self, run: RunInfo) -> None:
        self._config = run.config

    def on_rewind(self, steps: int) -> None:
        """Later events leave the files, since TensorBoard's default loader ignores a session's start."""
        self._journal.flush(now=True)
        for name in self._storage.top_names():
            if name.startswith(EVENTS) and name.endswith(".covey"):
                self._cut(name, steps)
        self._write(step=steps + 1 if steps else 0, session_log=SessionLog(status=SessionLog.START))
        text = format_config(self._config).decode()
        self._write(step=steps, summary=Summary(value=[_text("config", text), _hparams(self._config)]))
        self._journal.flush()

    def _cut(self, name: str, steps: int) -> None:
        data = self._storage.read(name)
        records = list(_records(data))
        kept = [record for step, record in records if step <= steps]
        if len(kept) < len(records):
            self._storage.write(name, b"".join(kept))
            if name == self._name:  # A TensorBoard that is running would go on reading the old file.
                self._open_file()

    def on_report(self, report: Report) -> None:
        values = [
            _text(tag, value) if isinstance(value, str) else Summary.Value(tag=_utf8(tag), simple_value=value)
            for tag, value in report.metrics.items()
        ]
        if report.video:
            width, height = (int.from_bytes(report.video[at : at + 2], "little") for at in (6, 8))
            image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=report.video)
            values.append(Summary.Value(tag="eval/video", image=image))
        self._write(step=report.steps, summary=Summary(value=values))
        self._journal.flush()


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _text(tag: str, text: str) -> Any:
    if not re.fullmatch(r"[^\W_]+( [^\W_]+)*", text):  # Anything but plain words would be read as Markdown.
        text = f"<pre>{html.escape(text, quote=False)}</pre>"
    return text_pb(_utf8(tag), _utf8(text)).value[0]


def _hparams(config: Mapping[str, Any]) -> Any:
    """Written to the run's own event file, so that the hparams page shows its real metrics."""
    values = {name: value if isinstance(value, int | float) else str(value) for name, value in config.items()}
    return hparams_pb(values, trial_id="").value[0]  # With no id, a row is named after its run.
