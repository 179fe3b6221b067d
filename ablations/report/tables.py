"""Build a comparison's tables: the scores, the paired differences, and the scores by budget, recording and task."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ablations.records import BUDGET_AXIS
from ablations.report.captions import format_differences_caption, format_scores_caption
from ablations.report.comparison import Comparison
from ablations.report.metric_names import split_evenly
from ablations.report.ranking import Leaderboard, Ranking
from ablations.report.row import Row
from experiments.config.plan import WARP_ROW
from experiments.reporting.statistics import JackknifeSample
from experiments.reporting.tables import ColumnHeader, Table, TableCell, format_difference_cell, format_mean_cell

_MAX_SUBSETS = 60
_MAX_ARM_COLUMNS = 9
_ARM_HEADER = ColumnHeader("arm", "Arm")
_RECORDING_HEADER = ColumnHeader("recording", "Recording")
_CLIPS_HEADER = ColumnHeader("clips", "Clips")
_SEEDS_HEADER = ColumnHeader("seeds", "Seeds", description="The number of finished runs, each with a different seed.")
_COST_HEADERS = (
    ColumnHeader("trainable", "Parameters", description="The number of trainable parameters."),
    ColumnHeader("train TFLOP", "TFLOP", description="The training compute of one run, forward and backward."),
)

_Cells = list[str | TableCell]


def build_score_tables(leaderboard: Leaderboard) -> list[Table]:
    """Return the tables that open a section: the scores in ranked order, and the primary metric by budget."""
    comparison = leaderboard.comparison
    if comparison.merged_comparisons:
        tables = [_build_overview_table(leaderboard)]
    else:
        tables = [_build_scores_table(leaderboard, *group) for group in comparison.metric_groups.items()]
    return [*tables, *_build_budget_tables(leaderboard)]


def build_detail_tables(leaderboard: Leaderboard) -> list[Table]:
    """Return the paired differences and the scores on subsets of the clips. An overview has none."""
    comparison = leaderboard.comparison
    if not leaderboard.finished_rows or comparison.merged_comparisons:
        return []
    tables = list(_build_best_difference_tables(leaderboard))
    for baseline in dict.fromkeys([comparison.baseline, WARP_ROW]):
        tables += _build_difference_tables(leaderboard, baseline)
    return [*tables, *_build_recording_tables(leaderboard), *_build_task_tables(leaderboard)]


def _build_ranked_table(
    leaderboard: Leaderboard,
    title: str,
    headers: Sequence[ColumnHeader],
    format_cells: Callable[[Row], _Cells],
    caption: str,
) -> Table:
    """Return a table with the name and ``format_cells(row)`` of each row, in ranked order."""
    rows, reference_rows = (
        [[_format_name(leaderboard.comparison, row), *format_cells(row)] for row in rows]
        for rows in (leaderboard.arm_rows, leaderboard.reference_rows)
    )
    ranked_row_count = len(leaderboard.primary_ranking.rows) if leaderboard.primary_ranking else 0
    header = [_ARM_HEADER, *headers]
    return Table(title, header, rows, caption, reference_rows=reference_rows, ranked_row_count=ranked_row_count)


def _build_scores_table(leaderboard: Leaderboard, suffix: str, metrics: Sequence[str]) -> Table:
    """Return the scores on ``metrics``. The first table, which has no ``suffix``, adds the seeds and the costs."""

    def format_cells(row: Row) -> _Cells:
        scores = [_format_score(row, leaderboard.rankings[metric]) for metric in metrics]
        return scores if suffix else [_format_seed_counts(row), *scores, *_format_costs(row)]

    headers = [leaderboard.rankings[metric].header for metric in metrics]
    if not suffix:
        headers = [_SEEDS_HEADER, *headers, *_COST_HEADERS]
    caption = format_scores_caption(leaderboard, metrics)
    return _build_ranked_table(leaderboard, f"Scores{suffix}", headers, format_cells, caption)


def _build_overview_table(leaderboard: Leaderboard) -> Table:
    """Return the primary metric and its difference from the best. The studies' tables have the other metrics."""
    ranking = leaderboard.primary_ranking
    assert ranking is not None

    def format_cells(row: Row) -> _Cells:
        difference = ranking.format_difference(row) or ""
        return [_format_seed_counts(row), _format_score(row, ranking), difference, *_format_costs(row)]

    headers = [_SEEDS_HEADER, ranking.header, ColumnHeader("minus best", "Minus the best"), *_COST_HEADERS]
    caption = format_scores_caption(leaderboard, [ranking.metric])
    return _build_ranked_table(leaderboard, "Ranking", headers, format_cells, caption)


def _build_budget_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    ranking = leaderboard.primary_ranking
    if ranking is None or len(leaderboard.budgets) < 2:
        return
    get_label = leaderboard.comparison.get_label
    cells: dict[tuple[str, int], str | TableCell] = {}
    seed_counts = set()
    for budget, other in leaderboard.budgets.items():
        other_ranking = other.rankings.get(ranking.metric)
        for row in other.comparison.rows:
            score = _format_score(row, other_ranking) if other_ranking and row.seeds else _format_seed_counts(row)
            cells[other.comparison.get_label(row), budget] = score
        seed_counts |= {len(row.seeds) for row in other.comparison.arm_rows}

    def format_cells(row: Row) -> _Cells:
        return [cells.get((get_label(row), budget), "") for budget in leaderboard.budgets]

    headers = [ColumnHeader(f"{budget} steps") for budget in leaderboard.budgets]
    caption = f"{ranking.header.better.capitalize()} is better. Arms are compared only at equal budgets."
    caption += f" They are ranked at {leaderboard.comparison.shared_axes[BUDGET_AXIS]} steps."
    if len(seed_counts) > 1:
        caption += f" Cells have {min(seed_counts)} to {max(seed_counts)} seeds."
    yield _build_ranked_table(leaderboard, f"{ranking.header.title} by budget", headers, format_cells, caption)


def _build_best_difference_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    """Yield the tests that the summary reports, unless the table of differences from the baseline has their pairs."""
    ranking = leaderboard.primary_ranking
    if ranking is None or not ranking.differences:
        return
    comparison = leaderboard.comparison
    best_row = ranking.rows[0]
    pairs = [(row, best_row) for row in ranking.differences]
    if set(map(frozenset, pairs)) <= set(map(frozenset, comparison.list_pairs(comparison.baseline))):
        return
    rows: list[_Cells] = []
    for row in ranking.differences:
        significance = "yes" if ranking.is_significantly_worse(row) else "no"
        rows.append([_format_name(comparison, row), ranking.format_difference(row) or "", significance])
    caption = format_differences_caption(pairs, list(ranking.differences.values()), ranking.pair_count)
    header = [_ARM_HEADER, ranking.header, ColumnHeader("significant", "Significant")]
    yield Table(f"Each arm minus the best, {comparison.get_label(best_row)}", header, rows, caption)


def _build_difference_tables(leaderboard: Leaderboard, baseline: str) -> Iterator[Table]:
    comparison = leaderboard.comparison
    pairs = leaderboard.list_pairs(baseline)
    if not pairs:
        return
    has_several_baselines = len({baseline_row for _, baseline_row in pairs}) > 1
    for title_suffix, metrics in comparison.metric_groups.items():
        rows = []
        differences: list[JackknifeSample | None] = []
        for row, baseline_row in pairs:
            suffix = f" vs {comparison.get_label(baseline_row)}" if has_several_baselines else ""
            cells: _Cells = [_format_name(comparison, row, suffix)]
            for metric in metrics:
                difference = row.compute_difference(baseline_row, metric)
                differences.append(difference)
                decimal_places = comparison.decimal_places[metric]
                cells.append(format_difference_cell(difference, decimal_places, len(pairs)) if difference else "")
            rows.append(cells)
        header = [_ARM_HEADER, *map(comparison.get_header, metrics)]
        caption = format_differences_caption(pairs, differences)
        yield Table(f"Difference from {baseline}{title_suffix}", header, rows, caption)


def _build_recording_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    comparison = leaderboard.comparison
    clip_masks = _build_subset_masks(leaderboard.finished_rows[0].first_run.clips.recording)
    per_clip_metrics = _list_per_clip_metrics(comparison)
    for suffix, group in comparison.metric_groups.items():
        metrics = [metric for metric in group if metric in per_clip_metrics]
        if not clip_masks or not metrics:
            continue
        rows: list[_Cells] = []
        for recording, clip_mask in clip_masks.items():
            for row in leaderboard.finished_rows:
                scores = [_format_subset_score(comparison, row, metric, clip_mask) for metric in metrics]
                rows.append([recording, _format_name(comparison, row), str(clip_mask.sum()), *scores])
        header = [_RECORDING_HEADER, _ARM_HEADER, _CLIPS_HEADER, *map(comparison.get_header, metrics)]
        yield Table(f"Scores by recording{suffix}", header, rows, is_grouped=True)


def _build_task_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    """Yield the first per-clip metric by task and arm, in tables of at most ``_MAX_ARM_COLUMNS`` arms."""
    comparison = leaderboard.comparison
    clip_masks = _build_subset_masks(leaderboard.finished_rows[0].first_run.clips.task)
    metrics = _list_per_clip_metrics(comparison)
    if not clip_masks or not metrics:
        return
    metric_header = comparison.get_header(metrics[0])
    caption = f"{metric_header.better.capitalize()} is better."
    batches = split_evenly(leaderboard.finished_rows, _MAX_ARM_COLUMNS)
    for number, arms in enumerate(batches, 1):
        arm_headers = [ColumnHeader(comparison.get_label(arm), color=comparison.get_color(arm)) for arm in arms]
        rows: list[_Cells] = []
        for task, clip_mask in clip_masks.items():
            scores = [_format_subset_score(comparison, arm, metrics[0], clip_mask) for arm in arms]
            rows.append([task, str(clip_mask.sum()), *scores])
        title = f"{metric_header.title} by task" + (f", {number} of {len(batches)}" if len(batches) > 1 else "")
        yield Table(title, [ColumnHeader("task", "Task"), _CLIPS_HEADER, *arm_headers], rows, caption)


def _build_subset_masks(clip_labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Return a mask (clips,) for each distinct label, or no masks if there is one label or more than the limit."""
    labels = sorted(set(clip_labels))
    if not 1 < len(labels) <= _MAX_SUBSETS:
        return {}
    return {label: np.array(clip_labels) == label for label in labels}


def _list_per_clip_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics without the distribution distances, whose bias depends on the number of clips."""
    return [metric for metric in comparison.metrics if any(row.is_per_clip(metric) for row in comparison.finished_rows)]


def _format_name(comparison: Comparison, row: Row, suffix: str = "") -> TableCell:
    return TableCell(comparison.get_label(row) + suffix, color=comparison.get_color(row))


def _format_seed_counts(row: Row) -> str:
    """Format the number of finished runs and of runs in each other status, such as ``2, 1 failed``."""
    status_counts = Counter(run.status for run in row.runs.values() if run.status != "done")
    counts = [f"{count} {status}" for status, count in status_counts.items()]
    if row.seeds:
        counts.insert(0, "-" if row.is_reference else str(len(row.seeds)))
    return ", ".join(counts)


def _format_costs(row: Row) -> list[str]:
    if row.is_reference or not row.seeds:
        return [""] * len(_COST_HEADERS)
    teraflops = row.train_teraflops
    text = "" if teraflops is None else np.format_float_positional(teraflops, 3, fractional=False, trim="-")
    return [f"{row.first_run.result.trainable_params:,}", text]


def _format_score(row: Row, ranking: Ranking) -> str | TableCell:
    if row.has_failed(ranking.metric):
        return "failed"
    if not row.has_metric(ranking.metric) or math.isnan(row.get_sample(ranking.metric).mean):
        return ""
    cell = format_mean_cell(row.get_sample(ranking.metric), ranking.decimal_places)
    return cell._replace(highlight=ranking.get_highlight(row))


def _format_subset_score(comparison: Comparison, row: Row, metric: str, clip_mask: np.ndarray) -> str | TableCell:
    if not row.is_per_clip(metric):
        return ""
    sample = row.compute_subset_sample(metric, clip_mask)
    return "" if math.isnan(sample.mean) else format_mean_cell(sample, comparison.decimal_places[metric])
