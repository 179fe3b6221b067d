"""Plot a comparison as SVG and PDF. Error bars are paired, because all rows are scored on the same clips."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ablations.labels import format_label
from ablations.report.captions import describe_rollouts
from ablations.report.comparison import Comparison
from ablations.report.line_chart import MAX_LINES, Line, LineChart, Plot, Point, get_half_width, use_log_scale
from ablations.report.ranking import Leaderboard, Ranking
from ablations.report.row import Row, get_setting
from ablations.report.training_plots import plot_compute, plot_validation
from experiments.config.plan import WARP_ROW
from experiments.reporting.filenames import slugify
from experiments.reporting.pages import Placement, ReportFigure
from experiments.reporting.plots import render_svg_and_pdf, use_paper_style

_MAX_AXIS_LINES = 12
_MAX_RANKING_ARMS = 20
_RANKING_WIDTH_INCHES = 3.9


def render_plots(leaderboard: Leaderboard, tag: str) -> list[ReportFigure]:
    """Render all plots that apply to ``leaderboard``, with the ranking first. File names start with ``tag``."""
    figures = []
    with use_paper_style():
        for name, plot, placement in draw_plots(leaderboard):
            if plot:
                filename = f"{tag}-{slugify(name).replace('.', '-')}.svg"
                svg, pdf = render_svg_and_pdf(plot.figure)
                figures.append(ReportFigure(plot.caption, filename, svg, pdf, placement))
    return figures


def draw_plots(leaderboard: Leaderboard) -> Iterator[tuple[str, Plot | None, Placement]]:
    """Yield each plot's name, the plot if it applies, and its placement in the section."""
    comparison = leaderboard.comparison
    ranking = leaderboard.primary_ranking
    if ranking is None:
        return
    yield "ranking", _plot_ranking(leaderboard, ranking), "leading"
    for metric in [ranking.metric] if comparison.merged_comparisons else comparison.metrics:
        yield (
            f"compute-{metric}",
            plot_compute(leaderboard, metric),
            "leading" if metric == ranking.metric else "collapsed",
        )
    if comparison.merged_comparisons:
        return
    rollout_metrics = comparison.rollout_metrics
    horizon_plots = (_plot_horizon(leaderboard, name) for name in comparison.metrics if name not in rollout_metrics)
    yield "horizon", next(filter(None, horizon_plots), None), "normal"
    for metric in rollout_metrics:
        placement: Placement = "normal" if metric == rollout_metrics[0] else "collapsed"
        yield f"horizon-{metric}", _plot_horizon(leaderboard, metric), placement
    for axis in comparison.varied_axes:
        yield axis, _plot_axis(comparison, ranking, axis), "normal"
    yield "validation", plot_validation(leaderboard), "normal"


def find_zero_crossing(xs: Sequence[float], ys: Sequence[float], is_log_scale: bool) -> float | None:
    """Return the first x at which the piecewise linear curve reaches zero, interpolating in log x if requested."""
    for x0, x1, y0, y1 in zip(xs, xs[1:], ys, ys[1:]):
        if y0 != 0 and y0 * y1 <= 0:
            fraction = y0 / (y0 - y1)
            return x0 * (x1 / x0) ** fraction if is_log_scale else x0 + (x1 - x0) * fraction
    return None


def _plot_ranking(leaderboard: Leaderboard, ranking: Ranking) -> Plot:
    """Draw each row's mean, with the interval of its paired difference from the best arm."""
    comparison = leaderboard.comparison
    rows = [row for row in leaderboard.select_top_rows(_MAX_RANKING_ARMS) if row.has_metric(ranking.metric)]
    best_row = ranking.rows[0]
    means = np.array([row.get_sample(ranking.metric).mean for row in rows])
    differences = [None if row is best_row else row.compute_difference(best_row, ranking.metric) for row in rows]
    half_widths = np.array([get_half_width(difference, max(1, ranking.pair_count)) for difference in differences])
    colors = [comparison.get_color(row) for row in rows]
    highlights = [ranking.get_highlight(row) for row in rows]
    positions = [index + (0.5 if row.is_reference else 0) for index, row in enumerate(rows)]

    figure = Figure((_RANKING_WIDTH_INCHES, 0.5 + 0.26 * len(rows)))
    axes = figure.subplots()
    axes.axvline(best_row.get_sample(ranking.metric).mean, color=comparison.get_color(best_row), linewidth=0.8)
    axes.hlines(positions, means - half_widths, means + half_widths, colors, linewidth=2)
    face_colors = ["white" if row.is_reference else color for row, color in zip(rows, colors)]
    axes.scatter(means, positions, c=face_colors, edgecolors=colors, zorder=3)
    suffixes = [" †" if highlight == "near" else "" for highlight in highlights]
    axes.set_yticks(positions, [comparison.get_label(row) + suffix for row, suffix in zip(rows, suffixes)])
    for label, row, highlight in zip(axes.get_yticklabels(), rows, highlights):
        label.set_fontweight("bold" if highlight == "best" else "normal")
        label.set_color("dimgrey" if row.is_reference else "black")
    axes.set(xlabel=ranking.header.display_title, ylim=(positions[-1] + 0.7, -0.7))
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(axis="x")

    caption = f"{ranking.header.title} of each arm."
    if np.isfinite(half_widths).any():
        caption += " Bars are corrected 95% confidence intervals of the paired difference from the best."
    if "near" in highlights:
        caption += " † is not significantly different from the best."
    if any(row.is_reference for row in rows):
        caption += " Hollow markers are reference rows."
    return Plot(caption + leaderboard.describe_truncation(_MAX_RANKING_ARMS), figure)


def _plot_horizon(leaderboard: Leaderboard, metric: str) -> Plot | None:
    """Plot ``metric`` and its paired difference against the horizon. Return None if it has one value per clip."""
    comparison = leaderboard.comparison
    baseline_row = leaderboard.find_baseline_row(metric)
    is_rollout = metric in comparison.rollout_metrics
    chunk_count = comparison.evaluation.rollout_chunks
    chunk_length = get_setting(comparison.finished_rows[0].record, "data.future") if is_rollout else None
    mean_lines = []
    difference_lines = []
    for row in leaderboard.select_top_rows(MAX_LINES):
        values = row.get_frame_values(metric)  # (seeds, clips, frames or chunks)
        if values is None or baseline_row is None:
            continue
        label = comparison.get_label(row)
        stride = chunk_length if chunk_length and values.shape[2] == chunk_count else 1
        xs = stride * np.arange(1, values.shape[2] + 1)
        means = [sample.mean for sample in row.compute_frame_samples(values)]
        mean_lines.append(Line(row, label, [Point(x, mean) for x, mean in zip(xs, means)]))
        if row is not baseline_row and (not row.is_reference or row.arm == WARP_ROW):
            differences = row.compute_frame_differences(baseline_row, metric)
            points = [Point(x, sample.mean, get_half_width(sample)) for x, sample in zip(xs, differences)]
            difference_lines.append(Line(row, label, points))
    if not mean_lines or baseline_row is None:
        return None

    has_differences = any(line.points for line in difference_lines)
    chart = LineChart(comparison, panel_count=2 if has_differences else 1)
    chart.add_lines(chart.panels[0], mean_lines)
    header = comparison.get_header(metric)
    chart.panels[0].set_ylabel(header.display_title)
    caption = f"{header.title} against the prediction horizon"
    if has_differences:
        chart.add_differences(chart.panels[1], difference_lines, baseline_row)
        caption += f", and its difference from {comparison.quote_label(baseline_row)}"
    for axes in chart.panels:
        axes.set_xlabel("frames ahead")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))
    chart.add_legend()
    caption += f".{chart.describe_error_bars()}{leaderboard.describe_truncation(MAX_LINES)}"
    return Plot(f"{caption} {describe_rollouts(comparison)}" if is_rollout else caption, chart.figure)


def _plot_axis(comparison: Comparison, ranking: Ranking, axis: str) -> Plot | None:
    """Plot the metric along a numeric ``axis``. An arm that the axis does not affect is a horizontal line."""
    rows_by_label: dict[str, dict[float | None, Row]] = defaultdict(dict)
    for row in comparison.arm_rows:
        if row in ranking.rows:
            other_axes = {
                key: value for key, value in row.axes.items() if key != axis and key in comparison.varied_axes
            }
            rows_by_label[format_label(row.arm, other_axes)][_get_coordinate(row.axes.get(axis))] = row
    xs = sorted({x for rows in rows_by_label.values() for x in rows if x is not None})
    if len(xs) < 2 or len(rows_by_label) > _MAX_AXIS_LINES:
        return None

    best_row = ranking.rows[0]
    chart = LineChart(comparison, panel_count=1)
    (axes,) = chart.panels
    is_log_scale = xs[0] > 0 and xs[-1] >= 8 * xs[0]
    if is_log_scale:
        use_log_scale(axes)
    lines = []
    for label, rows in rows_by_label.items():
        x_rows = {x: x_row for x in xs if (x_row := rows.get(x, rows.get(None)))}
        points = [
            Point(x, row.get_sample(ranking.metric).mean, get_half_width(ranking.differences.get(row)))
            for x, row in x_rows.items()
        ]
        lines.append(Line(next(iter(rows.values())), label, points))
    axes.axhline(best_row.get_sample(ranking.metric).mean, color=comparison.get_color(best_row), linewidth=0.6)
    chart.add_lines(axes, lines, is_dodged=True)
    axes.set(xlabel=axis, ylabel=ranking.header.display_title)
    axes.set_xticks(xs, [f"{x:g}" for x in xs])
    chart.add_legend()

    caption = (
        f"{ranking.header.title} against {axis}. The thin line is the best row, {comparison.quote_label(best_row)}."
    )
    caption += chart.describe_error_bars(" from it")
    curves = {line.label: {point.x: point.y for point in line.points} for line in lines}
    baseline_curve = curves.pop(comparison.baseline, {})
    for label, curve in curves.items():
        shared_xs = [x for x in curve if x in baseline_curve]
        if len(shared_xs) < 2:
            continue
        differences = [curve[x] - baseline_curve[x] for x in shared_xs]
        crossing = find_zero_crossing(shared_xs, differences, is_log_scale)
        if crossing is None:
            caption += f" “{label}” does not cross “{comparison.baseline}”."
        else:
            axes.axvline(crossing, color="grey", linestyle="--")
            caption += f" “{label}” crosses “{comparison.baseline}” near {crossing:.2g}."
    return Plot(caption, chart.figure)


def _get_coordinate(value: Any) -> float | None:
    """Return the x coordinate of an axis value, or None if it is not numeric. A list uses its first element."""
    if isinstance(value, list) and value:
        value = value[0]
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None
