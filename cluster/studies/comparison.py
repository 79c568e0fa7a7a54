"""Runs in groups that trained alike but for their seed, and each group's score."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from covey.cluster.observers.display import TRAINING_TAG, duration, number, short_count, table
from covey.cluster.rundir.reading import hands_over_earlier
from covey.cluster.schedules.evaluations import RETURN_TAG
from covey.cluster.studies.differences import differing, identity, label, show
from covey.cluster.studies.plot import Line, draw
from covey.cluster.studies.runs import SavedRun
from covey.cluster.studies.statistics import Curve, band, interval, thinned
from covey.cluster.studies.traits import traits_of
from covey.cluster.workers.episodes import CUT_TAG
from covey.common.errors import ConfigError, suggest
from covey.common.locations import Location
from covey.common.text import showable

_TITLES = {RETURN_TAG: "Evaluation return", TRAINING_TAG: "Training return"}


@dataclass(frozen=True)
class Group:
    settings: dict[str, Any]
    """The settings in which the groups differ, and any difference in code, version, resumes and steering."""
    score: float | None
    """The mean of `scores`."""
    interval: tuple[float, float] | None
    """Its 95% confidence interval, if there are two seeds or more."""
    seeds: list[int]
    scores: list[float]
    dirs: list[str]
    """The folders of the runs that count, in the order of `seeds` and `scores`."""
    finished: bool
    """If no run has finished, all are scored at the furthest step that they share."""
    steps: int | None
    wall_time: float | None
    """Like `steps`, the mean over the runs that count."""
    left_out: dict[str, str]
    """The other runs, each with why."""
    _runs: list[SavedRun] = field(repr=False, compare=False)
    """The runs that count."""


@dataclass(frozen=True)
class Comparison:
    metric: str
    groups: list[Group]
    """For each env, the highest score first, and unfinished groups last."""

    def to_json(self) -> dict[str, Any]:
        """What `covey compare --json` prints."""
        names = [item.name for item in fields(Group) if item.repr]
        groups = [{name: getattr(group, name) for name in names} for group in self.groups]
        return {"metric": self.metric, "groups": groups}

    def __str__(self) -> str:
        rows = [
            # The space keeps a setting named `steps` apart from the column.
            {f"{name} ": label(value) for name, value in group.settings.items()} | _cells(group)
            for group in self.groups
        ]
        which = "the final policy's value" if _is_evaluation(self.metric) else "the mean of the last tenth"
        legend = f"The score is {which} of {showable(self.metric)}, averaged over seeds."
        return f"{table(rows, right=('seeds', 'score', 'steps', 'time'))}\n{legend}"

    def plot(self, path: Location, x: str = "steps") -> None:
        """Draw each group's mean, and a band of one standard error, against "steps" or "time"."""
        if x not in ("steps", "time"):
            raise ConfigError(f"x is 'steps' or 'time', not {x!r}.")
        lines = [_line(group, self.metric, x) for group in self.groups if group.scores]
        if not lines:
            raise ConfigError(f"There is nothing to plot: no run has {self.metric} yet. Name another metric.")
        draw(lines, _TITLES.get(self.metric, showable(self.metric)), path)


def compare_runs(runs: Sequence[SavedRun], metric: str | None = None) -> Comparison:
    tags = {tag for run in runs for report in run.reports for tag in report.metrics}
    if metric is None:
        metric = TRAINING_TAG if TRAINING_TAG in tags and not tags & {RETURN_TAG, CUT_TAG} else RETURN_TAG
    elif not any(run.series(metric) for run in runs):
        advice = suggest(metric, tags - {metric}) or f" They have: {', '.join(sorted(tags)) or 'none yet'}."
        raise ConfigError(f"No run has numbers for the metric '{metric}'.{advice}")
    alike: dict[str, tuple[dict[str, Any], list[SavedRun]]] = {}
    for run, traits in zip(runs, traits_of(runs), strict=True):
        alike.setdefault(identity(traits), (traits, []))[1].append(run)
    names = differing([traits for traits, _ in alike.values()])
    groups = [
        _group({name: traits.get(name) for name in names}, members, metric)
        for traits, members in alike.values()
    ]

    def rank(group: Group) -> tuple[Any, ...]:
        return show(group.settings.get("env")), group.score is None, not group.finished, -(group.score or 0)

    return Comparison(metric, sorted(groups, key=rank))


def _is_evaluation(metric: str) -> bool:
    return metric.startswith("eval/")


def _counting(runs: Sequence[SavedRun], metric: str) -> tuple[list[SavedRun], dict[str, str]]:
    """One run for each seed, and only finished ones if there are any. Also why the others do not count."""
    curves = {run.dir: run.series(metric) for run in runs}
    has_finished = any(run.status["state"] == "finished" and curves[run.dir] for run in runs)
    by_seed: dict[int, SavedRun] = {}
    left_out = {}
    for run in sorted(runs, key=lambda run: -max(curves[run.dir], default=0)):
        state, seed = run.status["state"], run.config.get("seed", 0)
        if state != "finished" and (has_finished or not curves[run.dir]):
            left_out[run.dir] = state
        elif metric == RETURN_TAG and state == "finished" and _is_cut(run):
            left_out[run.dir] = "episodes cut short"
        elif not curves[run.dir]:
            left_out[run.dir] = "without the metric"
        elif by_seed.setdefault(seed, run) is not run:  # It would narrow the interval, and add nothing.
            left_out[run.dir] = "repeating a seed"
    return [by_seed[seed] for seed in sorted(by_seed)], left_out


def _group(settings: dict[str, Any], runs: Sequence[SavedRun], metric: str) -> Group:
    counted, left_out = _counting(runs, metric)
    finished = all(run.status["state"] == "finished" for run in counted or runs)
    curves = [Curve.of(run.series(metric)) for run in counted]
    ends = [curve.x[-1] for curve in curves]
    ends = ends if finished else [min(ends) for _ in ends]
    scores = [_score(*one, metric) for one in zip(counted, curves, ends, strict=True)]
    times = [None if run.times() is None else run.status.get("wall_time") for run in counted or runs]
    known = [time for time in times if time is not None]
    return Group(
        settings=settings,
        score=float(np.mean(scores)) if scores else None,
        interval=interval(scores),
        seeds=[run.config.get("seed", 0) for run in counted],
        scores=scores,
        dirs=[run.dir for run in counted],
        finished=finished,
        steps=round(np.mean(ends)) if ends else None,
        wall_time=float(np.mean(known)) if known else None,
        left_out=left_out,
        _runs=counted,
    )


def _is_cut(run: SavedRun) -> bool:
    return ("best_cut_return" if hands_over_earlier(run.status) else "eval_cut_return") in run.status


def _score(run: SavedRun, curve: Curve, end: float, metric: str) -> float:
    """The value at `end`. For a training metric the mean of the last tenth, since one report is noisy."""
    if _is_evaluation(metric) and hands_over_earlier(run.status):
        if metric == RETURN_TAG and "best_return" in run.status:  # Its own evaluation was the luckiest.
            return float(run.status["best_return"])
        end = min(end, run.status["policy_steps"])
    values = curve.y[curve.x <= end]
    if _is_evaluation(metric) or not len(values):
        return float(np.interp(end, *curve))
    return float(values[-math.ceil(len(values) / 10) :].mean())


def _cells(group: Group) -> dict[str, str]:
    states = collections.Counter(run.status["state"] for run in group._runs)
    notes = [f"{count} {state}" for state, count in states.items() if state != "finished"]
    notes += [
        f"{count} left out ({why})" for why, count in collections.Counter(group.left_out.values()).items()
    ]
    return {
        "seeds": str(len(group.seeds)),
        "score": "-" if group.score is None else number(group.score),
        "95% interval": " to ".join(map(number, group.interval or ())),
        "steps": "" if group.steps is None else short_count(group.steps),
        "time": "" if group.wall_time is None else duration(group.wall_time),
        "note": ", ".join(notes),
    }


def _line(group: Group, metric: str, x: str) -> Line:
    runs = group._runs
    curves = [thinned(Curve.of(run.series(metric))) for run in runs]
    if x == "time":
        curves = [_against_time(curve, run) for curve, run in zip(curves, runs, strict=True)]
    settings = {showable(name): label(value) for name, value in group.settings.items() if name != "env"}
    return Line(
        panel=label(runs[0].config["env"]),
        axis="seconds" if x == "time" else "epochs" if runs[0].is_fit else "steps",
        settings=settings or {"algorithm": label(runs[0].config["algorithm"])},
        seeds=len(runs),
        band=band(curves, group.finished),
    )


def _against_time(curve: Curve, run: SavedRun) -> Curve:
    """Each point goes where its policy was reached, though an evaluation's result comes later."""
    times = run.times()
    if times is None:
        raise ConfigError(
            f"{run.dir} was made before covey kept wall times. Plot against steps, or without it."
        )
    return Curve(np.interp(curve.x, *Curve.of({0: 0.0} | times)), curve.y)
