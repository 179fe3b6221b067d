"""Build the rows of results.csv."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ablations.labels import format_value
from ablations.records import BUDGET_AXIS, StudyRecord
from ablations.report.metric_names import sort_metrics
from ablations.report.missing_runs import create_missing_runs
from ablations.report.row import get_record
from ablations.report.study_versions import is_superseded
from experiments.config import flatten_config
from experiments.config.setting_categories import OPTIMIZER_KEYS
from experiments.reporting.spreadsheet import format_csv
from experiments.runs.directory import RunDirectory
from experiments.runs.records import RunRecord

_RESULT_FIELDS = ("trainable_params", "train_seconds", "train_flops", "clips", "precision")
_UNTRAINED_BLANK_KEYS = (*OPTIMIZER_KEYS, "trainer.max_steps")


class _RowKey(NamedTuple):
    run_id: str
    arm: str
    seed: int | None
    """None for a reference row, which is evaluated once for all seeds."""


def format_results_csv(runs: Mapping[str, RunDirectory], studies: Sequence[StudyRecord]) -> str:
    """Return the content of results.csv, in which settings are formatted as in the report's labels."""
    return format_csv([row for _, row in build_result_rows(runs, studies, format_value)])


def build_result_rows(
    runs: Mapping[str, RunDirectory],
    studies: Sequence[StudyRecord],
    convert_setting: Callable[[Any], Any] = lambda value: value,
) -> list[tuple[RunDirectory, dict[str, Any]]]:
    """Return each run and arm, with its metrics, costs, status and the settings on which runs differ."""
    current_studies = [study for study in studies if not is_superseded(study, studies)]
    current_cells = [cell for study in current_studies for cell in study.cells]
    listed_ids = {cell.run for study in studies for cell in study.cells}
    runs = {**runs, **create_missing_runs(current_cells, runs)}
    records = {run_id: get_record(run) for run_id, run in runs.items()}
    results = {run_id: run.result for run_id, run in runs.items() if run.status == "done"}
    metrics = sort_metrics([name for result in results.values() for name in result.metrics])
    settings = {run_id: flatten_config(record.config) for run_id, record in records.items()}
    differing_keys = _find_differing_keys(settings.values())
    budgets = {cell.run: cell.axes[BUDGET_AXIS] for cell in current_cells if BUDGET_AXIS in cell.axes}
    study_names = _collect_study_names(records, current_studies)
    current_weights_ids = {records[cell.run].weights for cell in current_cells}
    rows = []
    for key in sorted(study_names, key=lambda key: records[key.run_id].reference):
        run = runs[key.run_id]
        record = records[key.run_id]
        result = results.get(key.run_id)
        # 'ioi test' adds evaluations that no study lists. They are current as long as their weights are.
        is_nested = run.path.parent.name not in ("runs", "")
        is_extra_evaluation = is_nested and key.run_id not in listed_ids and record.weights in current_weights_ids
        row: dict[str, Any] = {"arm": key.arm, "seed": key.seed}
        row |= {name: result.metrics.get(name) if result else None for name in metrics}
        row |= {name: getattr(result, name, None) for name in _RESULT_FIELDS}
        row["status"] = run.status if study_names[key] or is_extra_evaluation else "outdated"
        row["study"] = " ".join(dict.fromkeys(study_names[key]))
        row["test_set"] = record.test_set
        row["run"] = f"{run.path.parent.name}/{run.path.name}" if is_nested else run.path.name
        is_untrained = record.reference or (result is not None and not result.trainable_params)
        if budgets:
            row[BUDGET_AXIS] = None if is_untrained else budgets.get(key.run_id)
        for name in differing_keys:
            is_blank = name not in settings[key.run_id] or (is_untrained and name in _UNTRAINED_BLANK_KEYS)
            row[name] = None if is_blank else convert_setting(settings[key.run_id][name])
        rows.append((run, row))
    return rows


def _collect_study_names(records: Mapping[str, RunRecord], studies: Sequence[StudyRecord]) -> dict[_RowKey, list[str]]:
    """Return the names of the ``studies`` that list each row. A run that none lists gets a row without names."""
    study_names: dict[_RowKey, list[str]] = {}
    for study in studies:
        for cell in study.cells:
            seed = None if records[cell.run].reference else cell.seed
            study_names.setdefault(_RowKey(cell.run, cell.arm, seed), []).append(study.name)
    for run_id in sorted(records.keys() - {key.run_id for key in study_names}):
        record = records[run_id]
        seed = None if record.reference else record.config.get("seed", 0)
        study_names[_RowKey(run_id, record.arm, seed)] = []
    return study_names


def _find_differing_keys(all_settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the settings that differ between runs, except scheme and seed."""
    distinct_values = defaultdict(set)
    for settings in all_settings:
        for key, value in settings.items():
            distinct_values[key].add(format_value(value))
    return [key for key, values in distinct_values.items() if len(values) > 1 and key not in ("scheme", "seed")]
