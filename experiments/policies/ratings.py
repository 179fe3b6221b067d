"""Adds human ratings of the blind clips to a policy evaluation's report."""

from collections.abc import Sequence
from pathlib import Path

from experiments.policies.blind_clips import read_sheet
from experiments.policies.record import RECORD_FILE
from experiments.policies.report import EvaluationReport
from ioi_lightning.errors import InputError


def add_ratings(directory: Path, sheet_paths: Sequence[Path]) -> EvaluationReport:
    """Rewrite the report in ``directory`` with the majority vote of ``sheet_paths``, one CSV file per rater."""
    report = EvaluationReport(directory) if (directory / RECORD_FILE).exists() else None
    if report is None or not report.record.is_blind:
        raise InputError(f"{directory} contains no blind clips. Pass the --out of 'ioi evaluate-policy --blind'.")
    if len({path.resolve() for path in sheet_paths}) < len(sheet_paths):
        raise InputError("A SHEET is passed twice, so its votes would count twice. Pass each sheet once.")
    clip_names = {str(trial.clip) for trial in report.trials}
    report.write_files([read_sheet(path, clip_names) for path in sheet_paths])
    return report
