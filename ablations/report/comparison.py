"""A comparison: the rows that share a backbone, a test set and a training budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.labels import format_label
from ablations.records import FOLD_AXIS, Cell, StudyRecord
from ablations.report.colors import REFERENCE_COLOR
from ablations.report.metric_names import get_metric_title, group_metrics, sort_metrics
from ablations.report.row import Row, get_record
from experiments.config import Overrides
from experiments.reporting.tables import ColumnHeader
from experiments.runs.directory import RunDirectory
from experiments.runs.records import DataSummary
from ioi_lightning.evaluation.columns import ROLLOUT_PREFIX, MetricColumn


class EvaluationKey(NamedTuple):
    """Runs are comparable only if these fields are equal."""

    test_set: str
    backbone_fingerprint: str
    rollout_chunks: int


@dataclass(eq=False)
class Comparison:
    """The rows of one section of a report."""

    settings: tuple[str, ...]
    """The settings that all rows share, and that distinguish this comparison from the study's others."""
    baseline: str
    rows: list[Row]
    varied_axes: list[str]
    """The axes on which the rows differ."""
    shared_axes: Overrides
    """The axis values that all rows share."""
    evaluation: EvaluationKey
    study: StudyRecord
    colors: Mapping[str, str]
    """The color of each arm, which is the same in all comparisons."""
    is_superseded: bool = False
    missing_runs: Sequence[str] = ()
    """Labels of the runs that the study lists for this table and whose directories do not exist."""
    fold_runs: Mapping[tuple[str, int], Sequence[tuple[Cell, RunDirectory]]] = field(default_factory=dict)
    """By arm and seed, the runs of the individual folds, if the table pools folds."""
    budgets: Mapping[int, Comparison] = field(default_factory=dict)
    """The comparison at each of the study's budgets, including this one, in ascending order."""
    merged_comparisons: Sequence[Comparison] = ()
    """The comparisons whose rows an overview combines. It is empty for the comparison of one study."""

    def __post_init__(self) -> None:
        for metric in self.metrics:
            masks = [row.get_applicable_clips(metric) for row in self.arm_rows if row.is_per_clip(metric)]
            if masks:
                shared_mask = np.concatenate(masks).all(0)
                for row in self.rows:
                    row.clip_masks[metric] = shared_mask

    @property
    def name(self) -> str:
        """The study's name and title."""
        name = f"{self.study.name}: {self.study.title}" if self.study.title else self.study.name
        return f"Superseded: {name}" if self.is_superseded else name

    @property
    def title(self) -> str:
        """``name``, followed by ``settings``."""
        return f"{self.name} ({', '.join(self.settings)})" if self.settings else self.name

    @property
    def finished_rows(self) -> list[Row]:
        """The rows with at least one finished seed."""
        return [row for row in self.rows if row.seeds]

    @property
    def arm_rows(self) -> list[Row]:
        """The finished rows that are not reference rows."""
        return [row for row in self.finished_rows if not row.is_reference]

    @cached_property
    def columns(self) -> dict[str, MetricColumn]:
        """The metric columns. The primary metric, the first of ``metrics.test`` that any arm has, comes first."""
        columns: dict[str, MetricColumn] = {}
        for row in self.finished_rows:
            columns |= row.first_run.result.columns
        names = sort_metrics(list(columns))
        configs = [get_record(row.first_run).config for row in self.arm_rows]
        requested_names = [Path(name).stem for config in configs for name in config.get("metrics", {}).get("test", ())]
        rankable_names = [
            name for name in requested_names + names if any(row.has_metric(name) for row in self.arm_rows)
        ]
        return {name: columns[name] for name in rankable_names[:1] + names}

    @property
    def metrics(self) -> list[str]:
        """The keys of ``columns``."""
        return list(self.columns)

    @property
    def rollout_metrics(self) -> list[str]:
        """The metrics that score autoregressive rollouts."""
        return [name for name in self.metrics if self.evaluation.rollout_chunks and name.startswith(ROLLOUT_PREFIX)]

    @property
    def metric_groups(self) -> dict[str, Sequence[str]]:
        """The metrics of each table, by the suffix of its title."""
        return group_metrics(self.metrics, self.rollout_metrics)

    @cached_property
    def decimal_places(self) -> dict[str, int]:
        """The number of decimal places of each metric, chosen for its median magnitude."""
        decimal_places = {}
        for metric, column in self.columns.items():
            values = [row.first_run.result.metrics[metric] for row in self.finished_rows if row.has_metric(metric)]
            decimal_places[metric] = column.get_decimal_places(float(np.median(np.abs(values or [0]))))
        return decimal_places

    @property
    def data_summary(self) -> DataSummary | None:
        """The description of the data, or None for runs of release 0.2.0."""
        return self.rows[0].record.data_summary

    def get_color(self, row: Row) -> str:
        """Return the hex color of ``row``."""
        return REFERENCE_COLOR if row.is_reference else self.colors[row.arm]

    def get_label(self, row: Row) -> str:
        """Return the arm's name and its values on ``varied_axes``."""
        return format_label(row.arm, {key: value for key, value in row.axes.items() if key in self.varied_axes})

    def quote_label(self, row: Row) -> str:
        """Return the row's label in quotes, without which a sentence about the arm ``none`` reads as a negation."""
        return f"“{self.get_label(row)}”"

    def get_header(self, metric: str) -> ColumnHeader:
        """Return the table header of ``metric``."""
        column = self.columns[metric]
        return ColumnHeader(metric, get_metric_title(metric), column.better, column.meaning)

    def has_unequal_clips(self, metric: str) -> bool:
        """Return whether ``metric`` applies to a clip in one run of an arm and not in another."""
        rows = [row for row in self.arm_rows if row.is_per_clip(metric)]
        return any((row.get_applicable_clips(metric) != row.clip_masks[metric]).any() for row in rows)

    def get_source_runs(self, row: Row, seed: int) -> dict[str, RunDirectory]:
        """Return the trained runs behind one seed of ``row``, by label suffix: one for each pooled fold."""
        folds = {
            f" fold {cell.axes[FOLD_AXIS]}": run
            for cell, run in self.fold_runs.get((row.arm, seed), ())
            if all(cell.axes[key] == value for key, value in row.axes.items())
        }
        return folds or {"": row.runs[seed]}

    def list_pairs(self, baseline: str) -> list[tuple[Row, Row]]:
        """Pair each other arm's row with the rows of ``baseline`` at the same grid point, if they share a seed."""
        baseline_rows = [row for row in self.finished_rows if row.arm == baseline]
        pairs = []
        for row in self.arm_rows:
            for baseline_row in baseline_rows:
                is_same_point = all(baseline_row.axes.get(key, value) == value for key, value in row.axes.items())
                if row.arm != baseline and is_same_point and row.get_shared_seeds(baseline_row):
                    pairs.append((row, baseline_row))
        return pairs


def select_main_budget(budgets: Mapping[int, Comparison]) -> Comparison:
    """Return the comparison of the largest budget with the most finished arms, with ``budgets`` attached."""
    comparison = budgets[max(budgets, key=lambda budget: (len(budgets[budget].arm_rows), budget))]
    comparison.budgets = dict(sorted(budgets.items()))
    return comparison
