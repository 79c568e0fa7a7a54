"""Progress for people: a live display in a terminal, plain lines anywhere else, and a closing summary."""

import datetime
import math
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from covey.cluster.observers.events import Observer, Point, Report, Result, RunInfo
from covey.cluster.workers.episodes import CUT_TAG, RETURN_TAG
from covey.common.locations import as_argument, split_query
from covey.common.text import showable

LINE_EVERY = 5.0
COLUMNS, LINES = 80, 24
"""The closing summary fits a terminal of this size."""
TRAINING_TAG = "charts/episodic_return"
_RETURNS = {TRAINING_TAG: "return", RETURN_TAG: "eval"}
_FIRST_SHOWN = ("train/", "eval/", "losses/", "charts/episodic_length", "charts/SPS", "utilization/", "")
"""Prefixes of tags, in the order in which they get a row in the summary after the returns."""
_BARS = "▁▂▃▄▅▆▇█"
_ROLES = {"actor": "actors", "learner": "learner", "shard": "shards", "evaluator": "evaluator"}


def number(value: float) -> str:
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e12 else f"{value:.4g}"


def short_count(count: float) -> str:
    if count >= 999_500:
        return f"{count / 1e6:.3g}M"
    return f"{count / 1e3:.3g}k" if count >= 1_000 else f"{count:g}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 59.95 else str(datetime.timedelta(seconds=round(seconds)))


def table(rows: Sequence[Mapping[str, str]], right: Collection[str] = ()) -> str:
    """The rows' keys are the heads. An empty column is left out, and those in `right` are aligned there."""
    rows = [{showable(head): showable(text) for head, text in row.items()} for row in rows]
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    widths = {head: max(map(cell_len, [head, *(row[head] for row in rows)])) for head in heads}

    def padded(head: str, text: str) -> str:
        gap = " " * (widths[head] - cell_len(text))
        return gap + text if head in right else text + gap

    lines = [{head: head for head in heads}, *rows]
    return "\n".join("  ".join(padded(head, line[head]) for head in heads).rstrip() for line in lines)


def sparkline(values: list[float], width: int) -> str:
    if not values:
        return ""
    means = np.array([part.mean() for part in np.array_split(np.array(values), min(width, len(values)))])
    heights = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return "".join(_BARS[round(height)] for height in heights)


class Display(Observer):
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._live: Live | None = None
        self._budget = self._steps = 0
        self._latest: dict[str, float] = {}
        self._returns: list[tuple[int, float]] = []
        self._printed_at = -LINE_EVERY
        self._watch_command = ""

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def on_start(self, run: RunInfo) -> None:
        config, self._budget = run.config, run.config["steps"]
        algorithm, env = (
            config[key].rpartition("/" if ".py:" in config[key] else "\0")[2] for key in ("algorithm", "env")
        )
        place = "inline" if config.get("inline") else "on Ray"
        self._say(f"Training {algorithm} on {env} for {self._budget:,} steps, {place}, in {run.dir}")
        if config.get("preset", "off") != "off":
            self._say(f"Settings that were not given come from the preset '{config['preset']}'.")
        if config.get("compile") is True:
            self._say("The update is compiled, so the first one takes some seconds. --no-compile skips that.")
        if config["tensorboard"]:
            self._watch_command = tensorboard_command(run.dir)
            self._say(f"Watch it with: {self._watch_command}")
        if self._console.is_terminal:
            self._live = Live(
                get_renderable=self._panel, console=self._console, refresh_per_second=2, transient=True
            )
            self._live.start()

    def on_rewind(self, steps: int) -> None:
        self._steps = steps
        self._returns = [point for point in self._returns if point[0] <= steps]

    def on_report(self, report: Report) -> None:
        self._steps = max(self._steps, report.steps)
        if CUT_TAG in report.metrics:
            self._latest.pop(RETURN_TAG, None)
        self._latest |= {tag: value for tag, value in report.metrics.items() if not isinstance(value, str)}
        if TRAINING_TAG in report.metrics:
            self._returns.append((report.steps, self._latest[TRAINING_TAG]))
        is_due = time.monotonic() - self._printed_at >= LINE_EVERY
        if is_due and self._live is None and "charts/SPS" in self._latest:
            self._printed_at = time.monotonic()
            self._say(" | ".join([*self._pace(), *self._scores(), *self._bottleneck()]))

    def _pace(self) -> list[str]:
        parts = [f"{self._steps:,}/{self._budget:,} steps"]
        if speed := self._latest.get("charts/SPS"):
            left = datetime.timedelta(seconds=round(max(0, self._budget - self._steps) / speed))
            parts += [f"{speed:,.0f} steps/s", f"{left} left"]
        return parts

    def _scores(self) -> list[str]:
        return [
            f"{word} {number(self._latest[tag])}" for tag, word in _RETURNS.items() if tag in self._latest
        ]

    def _shares(self) -> dict[str, float]:
        tags = {label: f"utilization/{role}" for role, label in _ROLES.items()}
        return {label: self._latest[tag] for label, tag in tags.items() if tag in self._latest}

    def _bottleneck(self) -> list[str]:
        shares = self._shares()
        return [f"bottleneck: {max(shares, key=shares.__getitem__)}"] if shares else []

    def _panel(self) -> RenderableType:
        if not self._latest:
            return Text("Starting the workers...", style="dim")
        width = max(10, min(40, self._console.width - 58))
        grid = Table.grid(padding=(0, 2))
        for _ in range(2):
            grid.add_column(no_wrap=True)
        grid.add_row(ProgressBar(self._budget, self._steps, width=width), "  ".join(self._pace()))
        grid.add_row(
            Text(sparkline([value for _, value in self._returns], width), style="cyan"),
            "  ".join(self._scores()),
        )
        busy = ", ".join(f"{label} {share:.0%}" for label, share in self._shares().items())
        return Group(
            grid, Text.assemble("".join(self._bottleneck()), (f"  (busy: {busy})" if busy else "", "dim"))
        )

    def on_finish(self, result: Result) -> None:
        if self._live:
            self._live.stop()
        if result.state == "failed":
            return
        closing = _closing_lines(result, self._watch_command)
        # A stopped run's resume command follows, and then the prompt.
        following = [f"Continue with: covey resume {shlex.quote(as_argument(result.dir))}", " "]
        room = LINES - sum(math.ceil(cell_len(line) / COLUMNS) for line in [*closing, *following])
        if result.summary:
            self._console.print(_summary_table(result, room), width=min(COLUMNS, self._console.width))
        for line in closing:
            self._say(line)


def _closing_lines(result: Result, watch_command: str) -> list[str]:
    trained = result.summary.get(TRAINING_TAG)
    returns = [f"{number(trained.last.value)} in training"] if trained else []
    evaluated = {result.summary[tag].last: tag for tag in (RETURN_TAG, CUT_TAG) if tag in result.summary}
    if last := max(evaluated, key=lambda point: point.steps, default=None):
        when = "" if last.steps == result.steps else f" at step {last.steps:,}"
        cut = ", which was cut short" if evaluated[last] == CUT_TAG else ""
        best = "" if result.best_return is None else f" (best policy {number(result.best_return)})"
        returns.append(f"{number(last.value)} in evaluation{when}{cut}{best}")
    labelled = {
        "Return": ", ".join(returns),
        "Time": result.wall_time and duration(result.wall_time),
        "Policy": result.policy_path,
        "Best policy": result.best_policy_path,
        "TensorBoard": watch_command,
    }
    return [
        f"{result.state.capitalize()} after {result.steps:,} steps and {result.updates:,} updates: "
        f"{result.reason}.",
        *(f"{label}: {text}" for label, text in labelled.items() if text),
    ]


def _summary_table(result: Result, lines: int) -> Table:
    """As many metrics as fit in `lines`, with the returns last."""

    def rank(tag: str) -> tuple[bool, bool, int]:
        is_constant = result.summary[tag].lowest.value == result.summary[tag].highest.value
        place = next(place for place, start in enumerate(_FIRST_SHOWN) if tag.startswith(start))
        return tag not in _RETURNS, is_constant and place > 0, place

    def cells(point: Point) -> tuple[str, Text]:
        return number(point.value), Text(short_count(point.steps), style="dim")

    room = max(len(_RETURNS), lines - 3)  # Less the head and the caption.
    shown = sorted(result.summary, key=rank)[:room]
    left_out = len(result.summary) - len(shown)
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False, padding=(0, 0))
    grid.caption, grid.caption_justify = f"{left_out} more in metrics.jsonl" if left_out else None, "left"
    grid.add_column("metric")
    for title in ("last", "at", "lowest", "at", "highest", "at"):
        grid.add_column(title, justify="left" if title == "at" else "right", no_wrap=True)
    for tag in sorted(shown, key=lambda tag: (tag in _RETURNS, tag.lower())):
        name = Text(tag, no_wrap=True, overflow="ellipsis")
        grid.add_row(name, *(cell for point in result.summary[tag] for cell in cells(point)))
    return grid


def tensorboard_command(location: str) -> str:
    """TensorBoard takes no options in a URI. For S3 it needs boto3, and reads them from variables."""
    place, query = split_query(location)
    options, variables = dict(parse_qsl(query.removeprefix("?"))), {}
    if place.lower().startswith("s3://"):
        endpoint = options.get("endpoint_override")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        variables = {"AWS_DEFAULT_REGION": options.get("region"), "S3_ENDPOINT": endpoint}
    words = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value]
    words += ["tensorboard", "--logdir", shlex.quote(as_argument(place))]
    return " ".join(words) + ("  # It needs boto3." if variables else "")


def print_fields(rows: Mapping[str, Any]) -> None:
    width = max(map(len, rows)) + 2
    for label, value in rows.items():
        if value is not None:
            text = f"{value:,}" if type(value) is int else str(value)
            print(f"{label:{width}}" + text.replace("\n", "\n" + " " * width))
