"""Learning curves as a figure, with a panel for each env. It needs no display, and leaves pyplot alone."""

from __future__ import annotations

import io
import itertools
import logging
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.cluster.observers.display import short_count
from covey.cluster.rundir.storage import open_folder_of
from covey.cluster.studies.runs import natural_order
from covey.cluster.studies.statistics import Band
from covey.common.errors import ConfigError, require_extra
from covey.common.locations import Location, split_query, without_password

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger("covey")

FORMATS = ("png", "pdf", "svg")
COLUMNS = 3
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7F3C8D")
"""Mostly Okabe and Ito's, which people with colour blindness can tell apart."""
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # Text stays text, and the viewer has a font for any script.
    "text.usetex": False,
    "text.parse_math": False,  # A setting may hold a dollar sign.
}


@dataclass(frozen=True)
class Line:
    panel: str
    axis: str
    """What x counts: steps, epochs or seconds."""
    settings: dict[str, str]
    seeds: int
    band: Band

    @property
    def label(self) -> str:
        if len(self.settings) == 1:  # The legend's title names the setting.
            return str(*self.settings.values())
        pairs = (value if name == "algorithm" else f"{name}={value}" for name, value in self.settings.items())
        return ", ".join(pair for pair in pairs if not pair.endswith("=-")) or "default"


def require_plottable(path: Location) -> str:
    """Returns the file's format."""
    require_extra("A plot", "plot", "matplotlib")
    kind = Path(split_query(path)[0]).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise ConfigError(f"A plot's name must end in .png, .pdf or .svg, unlike {without_password(path)}.")
    return kind


def draw(lines: Sequence[Line], y_title: str, path: Location) -> None:
    """`lines` are in order of rank within each panel. The best get colours, and the others are grey."""
    kind = require_plottable(path)
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[Line]] = {}
    for line in lines:
        panels.setdefault((line.panel, line.axis), []).append(line)
    by_rank = filter(None, itertools.chain(*itertools.zip_longest(*panels.values())))
    best = list({line.label: line for line in by_rank}.values())[: len(_COLORS)]
    best.sort(key=lambda line: natural_order(" ".join(line.settings.values())))
    colors = {line.label: color for line, color in zip(best, _COLORS, strict=False)}
    columns, rows = min(COLUMNS, len(panels)), math.ceil(len(panels) / COLUMNS)
    image = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        figure = Figure(figsize=(1 + 3.5 * columns, 3 * rows), layout="constrained")
        for place, members in enumerate(panels.values()):
            axes = figure.add_subplot(rows, columns, place + 1)
            _draw_panel(axes, members, colors)
            axes.set_ylabel(y_title if place % columns == 0 else "")
        _add_legend(figure, lines, colors)
        if kind == "svg":  # The fonts here only measure the text.
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        else:
            _choose_fonts(figure)
        figure.savefig(image, format=kind, dpi=300, bbox_inches="tight")
    storage, name = open_folder_of(path)
    try:
        storage.write(name, image.getvalue())
    except OSError as error:
        raise ConfigError(f"Cannot write {without_password(path)}: {error.strerror or error}.") from None


def _choose_fonts(figure: Any) -> None:
    """Adds installed fonts until each character has one. The rest become escapes, since boxes look alike."""
    from matplotlib import font_manager, rcParams
    from matplotlib.text import Text

    def lacking(families: list[str], letters: Iterable[str]) -> set[str]:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=families)))
        return {letter for letter in letters if not font.get_char_index(ord(letter))}

    texts, families = figure.findobj(Text), list(rcParams["font.family"])
    missing = lacking(families, "".join(text.get_text() for text in texts).replace("\n", ""))
    installed = font_manager.fontManager.ttflist
    for name in sorted({font.name for font in installed if (font.style, font.weight) == ("normal", 400)}):
        # Last Resort has a placeholder for everything.
        if missing and not name.startswith("Last Resort") and (still := lacking([name], missing)) != missing:
            families, missing = [*families, name], still
    codes = {ord(letter): ascii(letter)[1:-1] for letter in missing}
    for text in texts:
        text.set(text=text.get_text().translate(codes), fontfamily=families)
    if missing:
        log.warning(
            "Matplotlib knows no font with %s, so the plot has their codes. An .svg needs no font.",
            "".join(sorted(missing)),
        )


def _x_title(axis: str, end: float) -> tuple[str, int]:
    """The axis's title, and the unit to divide x by."""
    if axis != "seconds":
        return "Epochs" if axis == "epochs" else "Environment steps", 1
    name, unit = ("h", 3_600) if end > 10_800 else ("min", 60) if end > 300 else ("s", 1)
    return f"Wall time ({name})", unit


def _draw_panel(axes: Axes, lines: Sequence[Line], colors: dict[str, str]) -> None:
    end = max(line.band.x[-1] for line in lines)
    title, unit = _x_title(lines[0].axis, end)
    for line in reversed(lines):  # The best lies on top.
        x, mean, error = line.band
        marker = "o" if len(x) == 1 else ""
        if color := colors.get(line.label):
            axes.fill_between(x / unit, mean - error, mean + error, color=color, alpha=0.18, linewidth=0)
            axes.plot(x / unit, mean, color=color, linewidth=1.6, marker=marker, markersize=3)
        else:
            axes.plot(x / unit, mean, color="0.75", linewidth=0.7, marker=marker, markersize=2, zorder=0.9)
    axes.set(title=lines[0].panel, xlabel=title, xlim=(0, 1.02 * end / unit or 1))
    axes.locator_params(axis="x", nbins=6, steps=[1, 2, 2.5, 5, 10], integer=lines[0].axis != "seconds")
    axes.xaxis.set_major_formatter(lambda value, _: short_count(value))


def _add_legend(figure: Any, lines: Sequence[Line], colors: dict[str, str]) -> None:
    """Beside the panels, where it covers no curve. Its last entry says what a band is."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    entries: list[tuple[Any, str]] = [
        (Line2D([], [], color=color, linewidth=2), textwrap.fill(label, 44))
        for label, color in colors.items()
    ]
    if others := len({line.label for line in lines} - colors.keys()):
        entries.append((Line2D([], [], color="0.75", linewidth=0.7), f"{others} more"))
    least, most = (extreme(line.seeds for line in lines) for extreme in (min, max))
    if most > 1:
        seeds = str(most) if least == most else f"{least} to {most}"
        entries.append((Patch(color="0.85", linewidth=0), f"± 1 s.e., {seeds} seeds"))
    names = list(lines[0].settings)
    figure.legend(
        *zip(*entries, strict=True),
        title=names[0] if len(names) == 1 and names != ["algorithm"] else None,
        loc="center left",
        bbox_to_anchor=(1, 0.54),
        alignment="left",
        handlelength=1.5,
    )
