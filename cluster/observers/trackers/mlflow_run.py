"""A run in MLflow. The library's own variables, such as MLFLOW_TRACKING_URI, say where."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from covey.cluster.observers.trackers.relay import Row
from covey.common.locations import without_password
from covey.common.text import short_digest

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class TrackedRun:
    def __init__(self, saved: dict[str, Any], title: str, config: dict[str, Any]) -> None:
        # MLflow would try for minutes without a word. The relay says what is wrong, and tries again itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        if "uri" in saved:  # The default store depends on the working directory.
            os.environ.setdefault("MLFLOW_TRACKING_URI", saved["uri"])
        _create_local_store(mlflow.get_tracking_uri())
        self._client = client = mlflow.MlflowClient()
        run = self._find(saved.get("id"))
        if run is None:  # `start_run` finds the experiment that the variables name.
            run = mlflow.active_run() or mlflow.start_run(run_name=title)
        self._id, self._began = run.info.run_id, run.info.start_time
        client.update_run(self._id, status="RUNNING")
        # A param cannot change, so a setting that a resume has changed becomes a tag.
        texts, known = {_key(name): str(value) for name, value in config.items()}, run.data.params
        client.log_batch(
            self._id,
            params=[Param(name, text) for name, text in texts.items() if name not in known],
            tags=[
                RunTag(name, text)
                for name, text in texts.items()
                if known.get(name, text) != text or name in run.data.tags
            ],
        )
        self.identity = {"id": self._id, "uri": without_password(mlflow.get_tracking_uri())}
        self.link = f"run {self._id} at {self.identity['uri']}"

    def _find(self, run_id: str | None) -> Any:
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def write(self, rows: list[Row]) -> None:
        metrics, texts = [], {}
        for row in rows:
            # A row that is sent twice has the same time, so MLflow's store keeps it once.
            milliseconds = self._began + round(1_000 * row["wall_time"])
            for tag, value in row["metrics"].items():
                if _key(tag) != tag:
                    texts[f"name/{_key(tag)}"] = tag
                if isinstance(value, str):
                    texts[_key(tag)] = value
                else:
                    metrics.append(Metric(_key(tag), value, milliseconds, row["steps"]))
        self._client.log_batch(self._id, metrics, tags=[RunTag(*pair) for pair in texts.items()])

    def close(self, state: str) -> None:
        if mlflow.active_run():  # Or MLflow would call it finished when this process exits.
            mlflow.end_run(_STATUSES[state])
        else:
            self._client.set_terminated(self._id, _STATUSES[state])


def _create_local_store(uri: str) -> None:
    """Creates an SQLite store atomically, since trials that start together would find it half made."""
    file = Path(unquote(uri.removeprefix("sqlite:///")))
    if uri.startswith("sqlite:///") and "?" not in uri and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.parent) as folder:
            mlflow.MlflowClient(f"sqlite:///{folder}/new.db").search_experiments(max_results=1)
            with suppress(FileExistsError):  # Another trial was first.
                os.link(f"{folder}/new.db", file)


def _key(name: str) -> str:
    """A name that MLflow accepts, since one bad name fails a whole batch. A digest keeps names apart."""
    parts = re.sub(r"[^\w./ -]", "_", name[:230]).split("/")
    safe = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    return name if safe == name else f"{safe} {short_digest(name)}"
