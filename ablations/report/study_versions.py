"""Relate the records of one study: which are superseded, and which settings distinguish them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ablations.labels import format_value
from ablations.records import StudyRecord
from experiments.config import Overrides, flatten_config, setting_categories
from experiments.runs.directory import RunDirectory

_UNSET = "unset"


def is_superseded(study: StudyRecord, studies: Sequence[StudyRecord]) -> bool:
    """Return whether a later command showed that the command of ``study`` no longer produces its runs."""
    later_versions = [other for other in _find_other_versions(study, studies) if _is_later(other, study)]
    if not later_versions:
        return False
    if any(_has_same_command(study, other) and not _has_nested_inputs(study, other) for other in later_versions):
        return True
    latest = max(later_versions, key=lambda other: (other.sequence_number, other.order))
    return bool(_find_edited_keys(study, latest))


def sort_current_first(studies: Sequence[StudyRecord]) -> list[StudyRecord]:
    """Return ``studies`` with the superseded ones last. A current record keeps the position of those it replaced."""

    def get_sort_key(study: StudyRecord) -> tuple[bool, int, int]:
        replaced = [other for other in _find_other_versions(study, studies) if superseded[id(other)]]
        return superseded[id(study)], min(other.order for other in [study, *replaced]), study.order

    superseded = {id(study): is_superseded(study, studies) for study in studies}
    return sorted(studies, key=get_sort_key)


def find_distinguishing_settings(
    study: StudyRecord, studies: Sequence[StudyRecord], runs: Mapping[str, RunDirectory]
) -> Overrides:
    """Return the settings of ``study`` that differ in another record of its name, other than by the command line."""
    file_settings = study.file_settings or {}
    run_settings = _collect_run_settings(study, runs)
    edited: Overrides = {}
    resolved: Overrides = {}
    for other in studies:
        if other is study or other.name != study.name:
            continue
        edited |= {key: file_settings.get(key, _UNSET) for key in _find_edited_keys(study, other)}
        # The runs' configs also cover an edited preset, and records of format 2, which have no file_settings.
        if _has_same_command(study, other):
            resolved |= _diff_run_settings(run_settings, _collect_run_settings(other, runs))
    explicit = {key: value for key, value in edited.items() if value != _UNSET or key not in resolved}
    return explicit | {key: value for key, value in resolved.items() if key not in explicit}


def _find_other_versions(study: StudyRecord, studies: Sequence[StudyRecord]) -> list[StudyRecord]:
    """Return the other records of the same study file. A record without a directory matches by its name."""
    return [
        other
        for other in studies
        if other is not study
        and other.name == study.name
        and len({study.source_directory, other.source_directory} - {None}) < 2
    ]


def _is_later(study: StudyRecord, other: StudyRecord) -> bool:
    return (study.sequence_number, study.order) > (other.sequence_number, other.order)


def _has_same_command(study: StudyRecord, other: StudyRecord) -> bool:
    return _format_command_settings(study) == _format_command_settings(other) and study.tuned == other.tuned


def _format_command_settings(study: StudyRecord) -> dict[str, str]:
    """Return the command-line settings of ``study`` that can change a result, with formatted values."""
    return {
        key: format_value(value)
        for key, value in study.changes.items()
        if not setting_categories.matches_key(key, setting_categories.RESULT_INVARIANT_KEYS)
    }


def _has_nested_inputs(study: StudyRecord, other: StudyRecord) -> bool:
    """Return whether both have one grid, and one only lacks inputs of the other, as ``--arms`` can cause."""
    if not study.grid_key or study.grid_key != other.grid_key:
        return False
    return set(study.input_ids) <= set(other.input_ids) or set(other.input_ids) <= set(study.input_ids)


def _find_edited_keys(study: StudyRecord, other: StudyRecord) -> list[str]:
    """Return the keys of ``file_settings`` that differ, except those that the command line of ``study`` overrides."""
    if study.file_settings is None or other.file_settings is None:
        return []
    keys = [key for key in study.file_settings | other.file_settings if key not in study.changes]
    return [key for key in keys if study.file_settings.get(key, _UNSET) != other.file_settings.get(key, _UNSET)]


def _collect_run_settings(
    study: StudyRecord, runs: Mapping[str, RunDirectory]
) -> dict[tuple[str, str], dict[str, Any]]:
    """Return, for each setting and arm, the distinct values in the arm's runs, keyed by their text."""
    values: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for cell in study.cells:
        record = runs[cell.run].record if cell.run in runs else None
        if record is None or record.reference:
            continue
        for key, value in flatten_config(record.config).items():
            if not setting_categories.matches_key(key, ("seed", "scheme", *setting_categories.RESULT_INVARIANT_KEYS)):
                values[key, cell.arm][format_value(value)] = value
    return values


def _diff_run_settings(
    settings: Mapping[tuple[str, str], dict[str, Any]], other_settings: Mapping[tuple[str, str], dict[str, Any]]
) -> Overrides:
    """Return the values in ``settings`` of each key on which an arm differs from itself in ``other_settings``."""
    differing: dict[str, dict[str, Any]] = defaultdict(dict)
    for (key, arm), values in settings.items():
        if other_settings.get((key, arm), values).keys() != values.keys():
            differing[key] |= values
    return {key: list(values.values()) for key, values in differing.items()}
