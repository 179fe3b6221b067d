"""Group the runs of each study into comparisons."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ablations.labels import find_constant_axes, format_value
from ablations.records import BUDGET_AXIS, FOLD_AXIS, Cell, StudyRecord
from ablations.report.colors import assign_arm_colors
from ablations.report.comparison import Comparison, EvaluationKey, select_main_budget
from ablations.report.folds import pool_folds
from ablations.report.missing_runs import create_missing_runs, describe_missing_runs
from ablations.report.row import Row, get_record, get_setting
from ablations.report.study_versions import find_distinguishing_settings, is_superseded, sort_current_first
from experiments.config import Overrides
from experiments.config.plan import REFERENCE_ROWS
from experiments.config.setting_categories import RESULT_INVARIANT_KEYS, matches_key
from experiments.runs.directory import RunDirectory

_MAX_TITLE_SETTINGS = 6


def build_comparisons(
    studies: Sequence[StudyRecord], runs: Mapping[str, RunDirectory], baseline: str | None = None
) -> list[Comparison]:
    """Return the comparisons of ``studies``, with the superseded ones last.

    Args:
        studies: All study records of the output directory.
        runs: Its runs, by id.
        baseline: Replaces the study's baseline in each comparison that has this arm.
    """
    cells = [cell for study in studies for cell in study.cells]
    reference_names = {cell.arm for cell in cells if cell.run in runs and get_record(runs[cell.run]).reference}
    reference_names.update(REFERENCE_ROWS)
    colors = assign_arm_colors(cell.arm for cell in cells if cell.arm not in reference_names)
    comparisons: list[Comparison] = []
    for study in sort_current_first(studies):
        superseded = is_superseded(study, studies)
        if superseded and not any(cell.run in runs and cell.arm not in reference_names for cell in study.cells):
            continue
        settings = find_distinguishing_settings(study, studies, runs)
        comparisons += _build_study_comparisons(study, runs, baseline, colors, settings, superseded)
    _label_input_versions(comparisons)
    return comparisons


def _build_study_comparisons(
    study: StudyRecord,
    existing_runs: Mapping[str, RunDirectory],
    baseline: str | None,
    colors: Mapping[str, str],
    distinguishing_settings: Overrides,
    superseded: bool,
) -> Iterator[Comparison]:
    """Yield one comparison for each evaluation key of ``study``. With budgets, it refers to those of the others."""
    runs = {**existing_runs, **create_missing_runs(study.cells, existing_runs)}
    table_cells, table_runs = pool_folds(study, runs)
    has_folds = any(FOLD_AXIS in cell.axes for cell in study.cells)
    fold_runs = defaultdict(list)
    if has_folds and not any(FOLD_AXIS in cell.axes for cell in table_cells):
        for cell in study.cells:
            fold_runs[cell.arm, cell.seed].append((cell, runs[cell.run]))
    groups = _group_comparable_cells(table_cells, table_runs)
    backbone_count = len({key.backbone_fingerprint for key in groups})

    def build_comparison(key: EvaluationKey, cells: Sequence[Cell]) -> Comparison:
        rows = _build_rows(cells, table_runs)
        shared_axes = find_constant_axes([cell.axes for cell in cells])
        details = _format_settings(study.changes | shared_axes, distinguishing_settings)
        if study.tuned:
            details.append("tuned")
        if backbone_count > 1:
            details.append(f"backbone {key.backbone_fingerprint[:6]}")
        arms = [row.arm for row in rows]
        return Comparison(
            settings=tuple(details),
            baseline=next((arm for arm in (baseline, study.baseline) if arm and arm in arms), arms[0]),
            rows=rows,
            varied_axes=[axis for axis in cells[0].axes if axis not in shared_axes],
            shared_axes=shared_axes,
            evaluation=key,
            study=study,
            colors=colors,
            is_superseded=superseded,
            # A run that is missing from one fold also makes the other folds' tables partial results.
            missing_runs=describe_missing_runs(study.cells if has_folds else groups[key], runs),
            fold_runs=fold_runs,
        )

    for key, cells in groups.items():
        cells_by_budget: dict[Any, list[Cell]] = defaultdict(list)
        for cell in cells:
            cells_by_budget[cell.axes.get(BUDGET_AXIS)].append(cell)
        if unbudgeted_cells := cells_by_budget.pop(None, None):
            yield build_comparison(key, unbudgeted_cells)
        if budgets := {budget: build_comparison(key, cells) for budget, cells in cells_by_budget.items()}:
            yield select_main_budget(budgets)


def _group_comparable_cells(cells: Sequence[Cell], runs: Mapping[str, RunDirectory]) -> dict[EvaluationKey, list[Cell]]:
    """Group ``cells`` by test set, backbone fingerprint and rollout length.

    Two pretraining runs with one backbone id can produce different weights, so the id is not sufficient. An unfinished
    run has no fingerprint, and takes the most common one of its backbone id.
    """
    fingerprints = {}
    fingerprint_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for cell in cells:
        run = runs[cell.run]
        if run.status == "done":
            fingerprints[cell.run] = run.result.backbone_fingerprint
            fingerprint_counts[get_record(run).backbone][run.result.backbone_fingerprint] += 1
    groups = defaultdict(list)
    for cell in cells:
        record = get_record(runs[cell.run])
        counts = fingerprint_counts[record.backbone]
        default_fingerprint = counts.most_common(1)[0][0] if counts else record.backbone
        rollout_chunks = get_setting(record, "metrics.rollout_chunks") or 0
        key = EvaluationKey(record.test_set, fingerprints.get(cell.run, default_fingerprint), rollout_chunks)
        groups[key].append(cell)
    return groups


def _build_rows(cells: Sequence[Cell], runs: Mapping[str, RunDirectory]) -> list[Row]:
    """Return one row per arm and variant, grouped by arm, with the reference rows last."""
    cells_by_variant = defaultdict(list)
    for cell in cells:
        cells_by_variant[cell.arm, cell.variant].append(cell)
    rows = []
    for (arm, variant), row_cells in cells_by_variant.items():
        axes = find_constant_axes([cell.axes for cell in row_cells])
        rows.append(Row(arm, variant, axes, {cell.seed: runs[cell.run] for cell in row_cells}))
    arms = list(dict.fromkeys(row.arm for row in rows))
    return sorted(rows, key=lambda row: (row.is_reference, arms.index(row.arm)))


def _format_settings(table_settings: Overrides, distinguishing_settings: Overrides) -> list[str]:
    additional = [(key, value) for key, value in distinguishing_settings.items() if key not in table_settings]
    shown = [(key, value) for key, value in table_settings.items() if not matches_key(key, RESULT_INVARIANT_KEYS)]
    shown += additional[:_MAX_TITLE_SETTINGS]
    details = [f"{key}={_format_title_value(value)}" for key, value in shown]
    if omitted := additional[_MAX_TITLE_SETTINGS:]:
        details.append(f"{len(omitted)} more differing settings")
    return details


def _format_title_value(value: Any) -> str:
    """Format a setting's value, with absolute paths shortened to their last component."""
    if isinstance(value, dict):
        value = [item for item in value.values() if item]
    if isinstance(value, list):
        return ",".join(map(_format_title_value, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else format_value(value)


def _label_input_versions(comparisons: Sequence[Comparison]) -> None:
    """Number the comparisons of different records whose settings are equal, and whose data or backbone thus differs."""
    groups = defaultdict(list)
    for comparison in comparisons:
        groups[comparison.study.name, comparison.settings].append(comparison)
    for group in groups.values():
        orders = sorted({comparison.study.order for comparison in group})
        if len(orders) == 1:
            continue
        for comparison in group:
            comparison.settings += (f"input version {orders.index(comparison.study.order) + 1}",)
