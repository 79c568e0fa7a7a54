"""Progress for people: a live display in a terminal, plain lines anywhere else, and a closing summary."""

import datetime
import shlex
import time

import numpy as np
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from covey.cluster.observers.events import Observer, Point, Report, Result, RunInfo
from covey.common.locations import as_argument

LINE_EVERY = 5.0
_BARS = "▁▂▃▄▅▆▇█"
_ROLES = {"actor": "actors", "learner": "learner", "shard": "shards", "evaluator": "evaluator"}


def number(value: float) -> str:
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e12 else f"{value:.4g}"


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
        if config["tensorboard"]:
            self._watch_command = f"tensorboard --logdir {shlex.quote(as_argument(run.dir))}"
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
        self._latest |= {tag: value for tag, value in report.metrics.items() if not isinstance(value, str)}
        if "charts/episodic_return" in report.metrics:
            self._returns.append((report.steps, self._latest["charts/episodic_return"]))
        if (
            self._live is None
            and "charts/SPS" in self._latest
            and time.monotonic() - self._printed_at >= LINE_EVERY
        ):
            self._printed_at = time.monotonic()
            self._say(" | ".join([*self._pace(), *self._scores(), *self._bottleneck()]))

    def _pace(self) -> list[str]:
        parts = [f"{self._steps:,}/{self._budget:,} steps"]
        if speed := self._latest.get("charts/SPS"):
            left = datetime.timedelta(seconds=round(max(0, self._budget - self._steps) / speed))
            parts += [f"{speed:,.0f} steps/s", f"{left} left"]
        return parts

    def _scores(self) -> list[str]:
        labels = {"charts/episodic_return": "return", "eval/episodic_return": "eval"}
        return [
            f"{label} {number(self._latest[tag])}" for tag, label in labels.items() if tag in self._latest
        ]

    def _shares(self) -> dict[str, float]:
        return {
            label: self._latest[f"utilization/{role}"]
            for role, label in _ROLES.items()
            if f"utilization/{role}" in self._latest
        }

    def _bottleneck(self) -> list[str]:
        shares = self._shares()
        return [f"bottleneck: {max(shares, key=shares.__getitem__)}"] if shares else []

    def _panel(self) -> RenderableType:
        if not self._latest:
            return Text("Starting the workers...", style="dim")
        width = max(10, min(40, self._console.width - 58))
        table = Table.grid(padding=(0, 2))
        for _ in range(2):
            table.add_column(no_wrap=True)
        table.add_row(ProgressBar(self._budget, self._steps, width=width), "  ".join(self._pace()))
        table.add_row(
            Text(sparkline([value for _, value in self._returns], width), style="cyan"),
            "  ".join(self._scores()),
        )
        busy = ", ".join(f"{label} {share:.0%}" for label, share in self._shares().items())
        return Group(
            table, Text.assemble("".join(self._bottleneck()), (f"  (busy: {busy})" if busy else "", "dim"))
        )

    def on_finish(self, result: Result) -> None:
        if self._live:
            self._live.stop()
        if result.state == "failed":
            return
        if result.summary:
            self._console.print(
                _summary_table(result), width=None if self._console.is_terminal else 120, crop=False
            )
        self._say(
            f"{result.state.capitalize()} after {result.steps:,} steps and {result.updates:,} updates: "
            f"{result.reason}."
        )
        lines = {
            "Last policy": result.policy_path,
            "Best policy": result.best_policy_path,
            "TensorBoard": self._watch_command,
        }
        for label, text in lines.items():
            if text:
                self._say(f"{label}: {text}")


def _summary_table(result: Result) -> Table:
    def cells(point: Point) -> tuple[str, Text]:
        steps = point.steps
        at = (
            f"{steps / 1e6:.3g}M"
            if steps >= 999_500
            else f"{steps / 1e3:.3g}k"
            if steps >= 1_000
            else str(steps)
        )
        return number(point.value), Text(at, style="dim")

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False, padding=(0, 0))
    table.add_column("metric", overflow="fold")
    for title in ("last", "at", "lowest", "at", "highest", "at"):
        table.add_column(title, justify="left" if title == "at" else "right", no_wrap=True)
    for tag in sorted(result.summary, key=lambda tag: (not tag.endswith("episodic_return"), tag.lower())):
        table.add_row(tag, *(cell for point in result.summary[tag] for cell in cells(point)))
    return table
