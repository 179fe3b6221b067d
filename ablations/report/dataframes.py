"""The results of an output directory as pandas DataFrames: by run, by clip, and the report's statistics."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ablations.labels import format_value
from ablations.output_directory import OutputDirectory
from ablations.records import BUDGET_AXIS
from ablations.report import find_report_runs
from ablations.report.ranking import Leaderboard
from ablations.report.results_csv import build_result_rows
from ablations.report.row import Row
from ablations.report.sections import build_leaderboards
from experiments.config.plan import WARP_ROW
from experiments.reporting.statistics import JackknifeSample
from experiments.runs.directory import RunDirectory

_CLIP_FIELDS = ("episode", "group", "recording", "task", "first_frame")
_OPTIONAL_INTEGER_COLUMNS = ("seed", "seeds", "rank", BUDGET_AXIS)
"""pandas would convert these to floats, because reference rows have no value."""
_Record = dict[str, Any]


def load_results(directory: str | Path, per_clip: bool = False) -> pd.DataFrame:
    """Return the rows and columns of ``results.csv``, with numeric settings as numbers.

    Args:
        directory: The output directory of ``ioi ablate``.
        per_clip: Return one row for each test clip of each finished run, with the further columns ``clip``,
            ``episode``, ``group``, ``recording``, ``task`` and ``first_frame``. A metric is the mean over the clip's
            frames, or NaN if it does not apply to the clip. Distribution distances such as FVD are omitted.
    """
    output_directory = OutputDirectory(directory)
    records = []
    for run, record in build_result_rows(find_report_runs(output_directory), output_directory.read_studies()):
        if not per_clip:
            records.append(record)
        elif run.status == "done":
            records += _expand_clips(run, record)
    return _build_dataframe(records)


def load_scores(directory: str | Path) -> pd.DataFrame:
    """Return the report's means and 95% intervals, with one row for each section, budget, table row and metric.

    The columns are ``section``, ``study``, ``superseded``, ``arm``, ``label``, one for each axis, ``metric``, ``mean``,
    ``ci_low``, ``ci_high``, ``seeds`` and ``rank``. A reference row has no seed count and no rank.

    Args:
        directory: The output directory of ``ioi ablate``.
    """
    records = []
    for section, leaderboard in _iterate_leaderboards(directory):
        for metric, ranking in leaderboard.rankings.items():
            for row in leaderboard.finished_rows:
                if row.has_metric(metric):
                    sample = row.get_sample(metric)
                    record = _describe_row(section, leaderboard, row) | {"metric": metric, "mean": sample.mean}
                    record |= _compute_interval(sample, comparison_count=1)
                    record["seeds"] = None if row.is_reference else len(row.seeds)
                    record["rank"] = ranking.rows.index(row) + 1 if row in ranking.rows else None
                    records.append(record)
    return _build_dataframe(records)


def load_differences(directory: str | Path, baseline: str | None = None) -> pd.DataFrame:
    """Return the report's paired differences, ``label`` minus ``other``, at every budget and on every metric.

    The columns are those that identify a row in ``load_scores``, and ``versus``, ``other``, ``metric``, ``difference``,
    ``ci_low``, ``ci_high``, ``p_value``, ``significant`` and ``comparison_count``. ``versus`` is ``"best"``,
    ``"baseline"`` or ``"kinematic_warp"``. Intervals and p-values are Bonferroni-corrected for ``comparison_count``.
    The DataFrame is empty if there is no pair to compare.

    Args:
        directory: The output directory of ``ioi ablate``.
        baseline: The arm to compare the others with, instead of each study's baseline.
    """
    records = []
    for section, leaderboard in _iterate_leaderboards(directory, baseline):
        comparison = leaderboard.comparison
        baselines = {"baseline": comparison.baseline, WARP_ROW: WARP_ROW}
        pairs = {versus: leaderboard.list_pairs(arm) for versus, arm in baselines.items()}
        for metric, ranking in leaderboard.rankings.items():
            tests = [("best", row, ranking.rows[0], ranking.pair_count) for row in ranking.rows[1:]]
            tests += [(versus, *pair, len(pairs[versus])) for versus in pairs for pair in pairs[versus]]
            for versus, row, other, count in tests:
                if sample := row.compute_difference(other, metric):
                    record = _describe_row(section, leaderboard, row)
                    record |= {"versus": versus, "other": comparison.get_label(other), "metric": metric}
                    record |= {"difference": sample.mean, **_compute_interval(sample, count)}
                    record |= {"p_value": sample.compute_p_value(count), "significant": sample.excludes_zero(count)}
                    records.append(record | {"comparison_count": count})
    return _build_dataframe(records)


def _iterate_leaderboards(directory: str | Path, baseline: str | None = None) -> Iterator[tuple[str, Leaderboard]]:
    """Yield the tag and the leaderboard of each section, once for each budget."""
    output_directory = OutputDirectory(directory)
    runs = find_report_runs(output_directory)
    for tag, leaderboard in build_leaderboards(output_directory.read_studies(), runs, baseline).items():
        for budget_leaderboard in leaderboard.budgets.values() or [leaderboard]:
            yield tag, budget_leaderboard


def _describe_row(section: str, leaderboard: Leaderboard, row: Row) -> _Record:
    comparison = leaderboard.comparison
    study = None if comparison.merged_comparisons else comparison.study.name
    record = {"section": section, "study": study, "superseded": comparison.is_superseded}
    record |= {"arm": row.arm, "label": comparison.get_label(row)}
    return record | {key: value for key, value in (comparison.shared_axes | row.axes).items() if key not in record}


def _compute_interval(sample: JackknifeSample, comparison_count: int) -> _Record:
    half_width = sample.compute_half_width(comparison_count)
    return {"ci_low": sample.mean - half_width, "ci_high": sample.mean + half_width}


def _expand_clips(run: RunDirectory, record: _Record) -> Iterator[_Record]:
    clips = run.clips
    run_fields = {key: value for key, value in record.items() if key not in run.result.metrics and value is not None}
    for index in range(len(clips.episode)):
        # Records of format 1 have no first_frame.
        fields = {name: values[index] for name in _CLIP_FIELDS if (values := getattr(clips, name))}
        scores = {name: np.array(values[index], float).mean() for name, values in clips.metrics.items()}
        yield {"arm": record["arm"], "seed": record["seed"], "clip": index} | fields | scores | run_fields


def _build_dataframe(records: list[_Record]) -> pd.DataFrame:
    """Format lists and dictionaries as text, so that any column can be a key of ``groupby``."""
    dataframe = pd.DataFrame(
        {key: format_value(value) if isinstance(value, list | tuple | dict) else value for key, value in record.items()}
        for record in records
    )
    return dataframe.astype({name: "Int64" for name in _OPTIONAL_INTEGER_COLUMNS if name in dataframe})
