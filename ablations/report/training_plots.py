"""Plot how the scores change with training: the test metrics against compute, and the validation curves."""

from collections import defaultdict

import numpy as np
from matplotlib.ticker import MaxNLocator

from ablations.report.comparison import Comparison
from ablations.report.line_chart import MAX_LINES, Line, LineChart, Plot, Point, get_half_width, use_log_scale
from ablations.report.metric_names import get_metric_title
from ablations.report.order_changes import describe_budget_order
from ablations.report.ranking import Leaderboard
from ablations.report.row import Row
from experiments.config.plan import WARP_ROW

_MAX_VALIDATION_PANELS = 3


def plot_compute(leaderboard: Leaderboard, metric: str) -> Plot | None:
    """Plot ``metric`` against training FLOPs, and its paired difference from the baseline against the budget."""
    baseline_row = leaderboard.find_baseline_row(metric)
    if len(leaderboard.budgets) < 2 or baseline_row is None:
        return None
    comparison = leaderboard.comparison
    baseline_label = comparison.get_label(baseline_row)
    rows_by_budget = {
        budget: {other.get_label(row): row for row in other.finished_rows if row.has_metric(metric)}
        for budget, other in comparison.budgets.items()
    }
    trained_rows = [row for rows in rows_by_budget.values() for row in rows.values() if row.is_trained]
    has_flops = all(row.train_teraflops for row in trained_rows)
    chart = LineChart(comparison, panel_count=2)
    left, right = chart.panels
    use_log_scale(left, () if has_flops else list(rows_by_budget))
    use_log_scale(right, list(rows_by_budget))

    mean_lines = []
    difference_lines = []
    constant_lines = []
    for row in leaderboard.select_top_rows(MAX_LINES):
        label = comparison.get_label(row)
        if not row.has_metric(metric) or (row.arm == "codec" and row is not baseline_row):
            continue
        means = []
        differences = []
        for budget, rows in rows_by_budget.items():
            if label not in rows:
                continue
            is_paired = baseline_label in rows and label != baseline_label
            difference = rows[label].compute_difference(rows[baseline_label], metric) if is_paired else None
            x = rows[label].train_teraflops if has_flops else None
            means.append(Point(x or budget, rows[label].get_sample(metric).mean, get_half_width(difference)))
            if difference:
                differences.append(Point(budget, difference.mean, get_half_width(difference)))
        if row.is_trained:
            mean_lines.append(Line(row, label, means))
        else:
            constant_lines.append((row, label, row.get_sample(metric).mean))
        if not row.is_reference or row.arm == WARP_ROW:
            difference_lines.append(Line(row, label, differences))
    chart.add_lines(left, mean_lines)
    for constant_line in constant_lines:
        chart.add_horizontal_line(left, *constant_line)
    chart.add_differences(right, difference_lines, baseline_row)
    header = comparison.get_header(metric)
    left.set(xlabel="training TFLOP" if has_flops else "budget (steps)", ylabel=header.display_title)
    right.set(xlabel="budget (steps)")
    chart.add_legend()

    caption = (
        f"{header.title} against training {'compute' if has_flops else 'steps'}, and its difference from "
        f"“{baseline_label}” at equal budgets.{chart.describe_error_bars()}{leaderboard.describe_truncation(MAX_LINES)}"
    )
    # The section's summary describes the order on the primary metric.
    is_primary = leaderboard.rankings[metric] is leaderboard.primary_ranking
    order = "" if is_primary else describe_budget_order(leaderboard, metric)
    return Plot(f"{caption} {order}".strip(), chart.figure)


def plot_validation(leaderboard: Leaderboard) -> Plot | None:
    """Plot the validation loss and the first validation metrics against the step. Return None without any curve."""
    comparison = leaderboard.comparison
    lines_by_metric = defaultdict(list)
    for row in leaderboard.select_top_rows(MAX_LINES):
        for metric, points in _average_validation_curves(comparison, row).items():
            lines_by_metric[metric].append(Line(row, comparison.get_label(row), points))
    metrics = sorted(lines_by_metric, key=lambda metric: metric != "loss")[:_MAX_VALIDATION_PANELS]
    if not metrics:
        return None
    chart = LineChart(comparison, len(metrics))
    for axes, metric in zip(chart.panels, metrics):
        chart.add_lines(axes, lines_by_metric[metric])
        axes.set(xlabel="step", ylabel=f"validation {get_metric_title(metric)}")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    chart.add_legend()
    caption = "Validation scores during training, averaged over each arm's runs."
    return Plot(caption + leaderboard.describe_truncation(MAX_LINES), chart.figure)


def _average_validation_curves(comparison: Comparison, row: Row) -> dict[str, list[Point]]:
    """Return each metric's mean over seeds and folds, at the steps at which every run with a curve has a value."""
    runs = [run for seed in row.seeds for run in comparison.get_source_runs(row, seed).values()]
    curves = [run.validation_curve for run in runs if run.validation_curve]
    values = defaultdict(list)
    for curve in curves:
        for metric, curve_values in curve.metrics.items():
            for step, value in zip(curve.steps, curve_values):
                if value is not None:
                    values[metric, step].append(value)
    points = defaultdict(list)
    for (metric, step), step_values in values.items():
        if len(step_values) == len(curves):
            points[metric].append(Point(step, float(np.mean(step_values))))
    return points
