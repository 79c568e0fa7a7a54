"""A run in Weights & Biases. The library's own variables, such as WANDB_PROJECT, say where."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import wandb

from covey.cluster.observers.trackers.relay import CLOSE_SECONDS, Row


class TrackedRun:
    def __init__(self, saved: dict[str, Any], title: str, config: dict[str, Any]) -> None:
        self._config = config
        self._taken: list[Row] = []
        self._open(saved or {"name": title})

    def _open(self, which: dict[str, Any]) -> None:
        settings = wandb.Settings(
            finish_timeout=CLOSE_SECONDS - 10,
            finish_timeout_raises=True,
            # These would describe the relay, and not the training.
            console="off",
            x_disable_meta=True,
            x_disable_stats=True,
        )
        self._run = run = wandb.init(**which, resume="allow", settings=settings)
        run.config.update(self._config, allow_val_change=True)
        # W&B drops a row whose own step is below the last, as that of a late evaluation is.
        run.define_metric("*", step_metric="step")
        self.identity = {"id": run.id, "project": run.project or None, "entity": run.entity or None}
        self.link = (run.settings.sync_dir if run.offline else run.url) or run.id

    def write(self, rows: list[Row]) -> None:
        self._reviving(lambda: self._log(rows))
        self._taken += rows

    def close(self, state: str) -> None:
        self._reviving(lambda: self._finish(state))

    def _reviving(self, action: Callable[[], None]) -> None:
        """A scheduler's SIGTERM ends W&B's own process, with whatever rows it had yet to pass on."""
        try:
            action()
        except ConnectionError:
            with suppress(ConnectionError):
                wandb.teardown()
            self._open(self.identity)
            self._log(self._taken)
            action()

    def _log(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log({"step": row["steps"], "wall_time": row["wall_time"], **row["metrics"]})

    def _finish(self, state: str) -> None:
        self._run.summary["state"] = state
        self._run.finish(exit_code=int(state == "failed"))
