"""Many runs at once: sweeping over settings, and comparing the results."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from covey.actors.envs.source import EnvLike
from covey.api import AlgorithmLike
from covey.cluster.planning.merging import given_settings
from covey.cluster.rundir.storage import lasting_name
from covey.cluster.studies.comparison import Comparison, compare_runs
from covey.cluster.studies.runs import require_runs
from covey.common.errors import ConfigError
from covey.common.locations import Location
from covey.common.metrics import Metric
from covey.common.trust import trusting

if TYPE_CHECKING:
    from covey.cluster.studies.sweep import SweepResult
    from covey.common.interrupts import Interrupter


def sweep(
    algorithm: AlgorithmLike | None = None,
    env: EnvLike | None = None,
    *,
    config: Location | None = None,
    resume: bool = False,
    metrics: Sequence[Metric] = (),
    interrupter: Interrupter | None = None,
    trust: bool = False,
    **settings: Any,
) -> SweepResult:
    """Train a run for each seed and each combination of settings, side by side on Ray Tune.

    As in `covey.sweep("ppo", "CartPole-v1", seeds=[1, 2], vary={"clip": [0.1, 0.2]}, dir="runs/study")`.
    A trial that fails raises nothing: it is listed in the result's `failed`.

    Args:
        config: A TOML file of settings. Keywords win over it.
        resume: Continue the sweep in `dir` if there is one.
        metrics: Your own `Metric`s, for every trial.
        interrupter: A handle by which another thread can stop the sweep.
        trust: As for `covey.start`.
        settings: `dir`, `seeds`, `vary`, `trials`, `early_stopping` and `parallel`, and any setting of a
            run or of the algorithm.
    """
    if not all(isinstance(metric, Metric) for metric in metrics):
        raise ConfigError("metrics must be a list of covey.Metric.")
    from covey.cluster.studies.sweep import run_sweep

    with trusting(trust):
        return run_sweep(given_settings(algorithm, env, config, **settings), resume, metrics, interrupter)


def compare(*dirs: Location | Iterable[Location], metric: str | None = None) -> Comparison:
    """Group runs by the settings in which they differ, and score each group over its seeds.

    Args:
        dirs: Runs, or folders that hold runs at any depth, or lists of either.
        metric: A TensorBoard tag. By default the evaluation's return, or without any the training's.
    """
    places = [place for item in dirs for place in ([item] if isinstance(item, str | os.PathLike) else item)]
    if not places:
        raise ConfigError("Name the runs to compare, or a folder of them.")
    runs = {os.path.realpath(lasting_name(run.dir)): run for place in places for run in require_runs(place)}
    return compare_runs(list(runs.values()), metric)
