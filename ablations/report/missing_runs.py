"""Placeholders for the runs that a study lists and whose directories no longer exist."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ablations.labels import format_label
from ablations.records import Cell
from ablations.report.row import get_record, get_setting
from experiments.config.plan import REFERENCE_ROWS
from experiments.runs.directory import RunDirectory
from experiments.runs.records import RunRecord


class MissingRun(RunDirectory):
    """A run without a directory. Its record only assigns it to a table."""

    def __init__(self, record: RunRecord) -> None:
        super().__init__(Path(record.id))
        self.record = record

    @property
    def status(self) -> str:  # type: ignore[override]
        return "missing"


def create_missing_runs(cells: Sequence[Cell], runs: Mapping[str, RunDirectory]) -> dict[str, RunDirectory]:
    """Return a placeholder, by run id, for each of ``cells`` whose run is not in ``runs``."""
    existing_cells = [cell for cell in cells if cell.run in runs]
    missing_cells = [cell for cell in cells if cell.run not in runs]
    return {cell.run: MissingRun(_infer_record(cell, existing_cells, runs)) for cell in missing_cells}


def _infer_record(cell: Cell, existing_cells: Sequence[Cell], runs: Mapping[str, RunDirectory]) -> RunRecord:
    """Take the test set and backbone from the most similar cell: another seed, or else the nearest grid point."""

    def compute_similarity(other: Cell) -> tuple[bool, int, bool]:
        equal_axis_count = sum(other.axes.get(key) == value for key, value in cell.axes.items())
        return other.variant == cell.variant, equal_axis_count, other.arm == cell.arm

    record = RunRecord(id=cell.run, arm=cell.arm, variant=cell.variant, reference=cell.arm in REFERENCE_ROWS)
    if not existing_cells:
        return record
    nearest = get_record(runs[max(existing_cells, key=compute_similarity).run])
    if rollout_chunks := get_setting(nearest, "metrics.rollout_chunks"):
        record = record.replace(config={"metrics": {"rollout_chunks": rollout_chunks}})
    return record.replace(test_set=nearest.test_set, backbone=nearest.backbone, data_summary=nearest.data_summary)


def describe_missing_runs(cells: Sequence[Cell], runs: Mapping[str, RunDirectory]) -> list[str]:
    """Return one label for each placeholder among the runs of ``cells``."""
    labels: dict[str, str] = {}
    for cell in cells:
        if isinstance(runs.get(cell.run), MissingRun):
            seed = "" if cell.arm in REFERENCE_ROWS else f" seed {cell.seed}"
            labels.setdefault(cell.run, format_label(cell.arm, cell.axes) + seed)
    return list(labels.values())
