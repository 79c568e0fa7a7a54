"""Finding the runs below a folder, and reading what each has measured. It imports no code of the user's."""

import functools
import logging
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from covey.cluster.checkpoints.set_aside import SET_ASIDE
from covey.cluster.observers.events import Report
from covey.cluster.observers.metrics_file import read_reports
from covey.cluster.rundir.reading import CONFIG, STATUS, is_fit, is_run, read_run_config, read_status
from covey.cluster.rundir.storage import Storage, open_storage
from covey.cluster.schedules.evaluations import RETURN_TAG
from covey.common.errors import ConfigError
from covey.common.locations import Location, split_query
from covey.migrations.status import upgraded_status

log = logging.getLogger("covey")


@dataclass(frozen=True)
class SavedRun:
    dir: str
    config: dict[str, Any]
    status: dict[str, Any]
    storage: Storage

    @functools.cached_property
    def reports(self) -> list[Report]:
        return read_reports(self.storage)

    @property
    def is_fit(self) -> bool:
        return is_fit(self.config)

    def series(self, tag: str) -> dict[int, float]:
        """By rising step."""
        values = {report.steps: report.metrics[tag] for report in self.reports if tag in report.metrics}
        return {steps: value for steps, value in sorted(values.items()) if not isinstance(value, str)}

    def times(self) -> dict[int, float] | None:
        """The wall time at each step, if the reports have it. Evaluations come late, and do not count."""
        times: dict[int, float] = {}
        for report in self.reports:
            if report.wall_time is None:
                return None
            if RETURN_TAG not in report.metrics:
                times.setdefault(report.steps, report.wall_time)
        return dict(sorted(times.items()))


def below(location: Location, name: str) -> str:
    """The location of a subfolder, with the password and options of a URI."""
    place, query = split_query(location)
    return os.path.join(place, name) + query


def read_run(storage: Storage) -> SavedRun:
    run = SavedRun(storage.location, read_run_config(storage), read_status(storage), storage)
    return replace(run, status=upgraded_status(run.status, lambda: run.series(RETURN_TAG)))


def read_runs(location: Location) -> list[SavedRun]:
    """The run there, or else all that lie below it, at any depth, less those that a run has set aside."""
    storage = open_storage(location)
    if is_run(storage):
        return [read_run(storage)]
    names, runs = set(storage.names()), []
    folders = [name.removesuffix(f"/{CONFIG}") for name in names if name.endswith(f"/{CONFIG}")]
    for folder in sorted(folders, key=natural_order):
        is_set_aside = any(folder.startswith(f"{other}/{SET_ASIDE}/") for other in folders)
        if f"{folder}/{STATUS}" in names and not is_set_aside:  # Other programs have a config.toml too.
            try:
                runs.append(read_run(open_storage(below(location, folder))))
            except (ConfigError, OSError) as error:
                log.warning("%s is left out: %s", folder, error)
    return runs


def require_runs(location: Location) -> list[SavedRun]:
    if runs := read_runs(location):
        return runs
    raise ConfigError(
        f"{open_storage(location).location} is not a run, and holds none: it has no {CONFIG}. Give the --dir "
        "of `covey train` or `covey sweep`."
    )


def natural_order(text: str) -> list[Any]:
    """A key by which seed=2 comes before seed=10, and 3e-05 before 0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)", text)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]
