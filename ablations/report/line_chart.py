"""A figure of one or more panels with one line per row, error bars, and a shared legend."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator

from ablations.report.comparison import Comparison
from ablations.report.row import Row
from experiments.reporting.statistics import JackknifeSample

MAX_LINES = 10
_PANEL_INCHES = (3.9, 2.7)
_LINE_STYLES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_REFERENCE_LINE_STYLES = (":", (0, (6, 2)), "-.")
_MARKERS = "os^DvP<X>*"
_MAX_MARKER_COUNT = 8
_DODGE_FRACTION = 0.007
"""The horizontal offset between adjacent lines' error bars, as a fraction of the x range."""
_LEGEND_CHARACTERS_PER_PANEL = 52
_MAX_AXIS_LABEL_LENGTH = 32


class Plot(NamedTuple):
    """A figure that is not rendered yet, with its caption."""

    caption: str
    figure: Figure


class Point(NamedTuple):
    """One point of a line, with the half-width of its error bar, or NaN for none."""

    x: float
    y: float
    half_width: float = math.nan


class Line(NamedTuple):
    """The points of one row. ``label`` identifies it in the legend and across panels."""

    row: Row
    label: str
    points: Sequence[Point]


def get_half_width(sample: JackknifeSample | None, comparison_count: int = 1) -> float:
    """Return the half-width of the 95% interval of ``sample``, or NaN if there is none."""
    return sample.compute_half_width(comparison_count) if sample else math.nan


def use_log_scale(axes: Axes, ticks: Sequence[float] = ()) -> None:
    """Make the x axis logarithmic. Its default labels use mathtext, which is disabled to draw arm names literally."""
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    if ticks:
        axes.set_xticks(ticks)
    else:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


class LineChart:
    """Side-by-side panels. The lines of an arm share its color, and differ in line style and marker."""

    def __init__(self, comparison: Comparison, panel_count: int) -> None:
        self._comparison = comparison
        self._styles: dict[str, dict[str, Any]] = {}
        self._line_counts: Counter[str] = Counter()
        width, height = _PANEL_INCHES
        self.figure = Figure((width * panel_count, height))
        self.figure.subplots_adjust(left=0.1, right=1, bottom=0.16, top=1, wspace=0.3)
        self.panels: list[Axes] = list(self.figure.subplots(1, panel_count, squeeze=False)[0])
        self._has_error_bars = False
        for axes in self.panels:
            axes.grid()

    def add_lines(self, axes: Axes, lines: Sequence[Line], is_dodged: bool = False) -> None:
        """Draw ``lines``. With ``is_dodged``, offset them slightly in x, so that their error bars do not overlap."""
        lines = [line for line in lines if line.points]
        scale = axes.xaxis.get_transform()
        x_range = np.ptp(scale.transform([point.x for line in lines for point in line.points] or [1]))
        for index, (row, label, points) in enumerate(lines):
            xs, ys, half_widths = np.array(points).T
            if is_dodged:
                offset = (index - (len(lines) - 1) / 2) * _DODGE_FRACTION * x_range
                xs = scale.inverted().transform(scale.transform(xs) + offset)
            stride = math.ceil(len(xs) / _MAX_MARKER_COUNT)
            marked = slice((len(xs) - 1) % stride, None, stride)
            style = self._get_style(row, label, has_markers=True)
            axes.plot(xs, ys, markevery=marked, **style)
            if np.isfinite(half_widths).any():
                self._has_error_bars = True
                lower_bounds = (ys - half_widths)[marked]
                upper_bounds = (ys + half_widths)[marked]
                axes.vlines(xs[marked], lower_bounds, upper_bounds, style["color"], linewidth=1, alpha=0.7)

    def add_differences(self, axes: Axes, lines: Sequence[Line], baseline_row: Row) -> None:
        """Draw ``lines``, which are paired differences from ``baseline_row``, and that row at zero."""
        label = self._comparison.get_label(baseline_row)
        self.add_horizontal_line(axes, baseline_row, label, 0)
        self.add_lines(axes, lines, is_dodged=True)
        axes.set_ylabel(textwrap.fill(f"difference from {label}", _MAX_AXIS_LABEL_LENGTH))

    def describe_error_bars(self, suffix: str = "") -> str:
        """Return a sentence to append to a caption if the chart has error bars, and otherwise ""."""
        sentence = f" Bars are pointwise 95% confidence intervals of the paired difference{suffix}."
        return sentence if self._has_error_bars else ""

    def add_horizontal_line(self, axes: Axes, row: Row, label: str, y: float) -> None:
        """Draw the value ``y`` of a row that does not depend on x."""
        style: dict[str, Any] = self._get_style(row, label, has_markers=False) | {"marker": ""}
        axes.axhline(y, **style)

    def add_legend(self) -> None:
        """Add one legend for all panels, below them."""
        # Labels are passed explicitly, because Matplotlib would omit those that start with an underscore.
        labels = list(self._styles)
        handles = [Line2D([], [], **style) for style in self._styles.values()]
        column_count = max(1, _LEGEND_CHARACTERS_PER_PANEL * len(self.panels) // (max(map(len, labels)) + 6))
        self.figure.legend(
            handles, labels, loc="upper center", bbox_to_anchor=(0.53, 0), ncols=column_count, fontsize=9
        )

    def _get_style(self, row: Row, label: str, has_markers: bool) -> dict[str, Any]:
        if label not in self._styles:
            color = self._comparison.get_color(row)
            index = self._line_counts[color]
            self._line_counts[color] += 1
            line_styles = _REFERENCE_LINE_STYLES if row.is_reference else _LINE_STYLES
            self._styles[label] = {
                "color": color,
                "linestyle": line_styles[index % len(line_styles)],
                "marker": _MARKERS[index % len(_MARKERS)] if has_markers and not row.is_reference else "",
                "markersize": 3.5,
            }
        return self._styles[label]
