"""The numbered notes on a report's data, weights and warnings. Each is printed once, and later sections refer to it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ablations.labels import format_value
from ablations.report.comparison import Comparison
from ablations.report.row import Row, get_setting
from experiments.reporting.sentences import join_phrases

_MIN_TEST_EPISODES = 10
"""With fewer test episodes of recorded data, a note suggests cross-validation."""
_SUBJECT_PATTERN = re.compile(r"([^\s,:]+(?:, [^\s,:]+)*): (.+)", re.DOTALL)
"""A note that starts with the names of the recordings or arms to which it applies."""


def format_notes(comparisons: Sequence[Comparison]) -> list[tuple[str, ...]]:
    """Return the paragraphs of each comparison: its new notes, and a reference to those that were printed earlier."""
    printed_notes: dict[str, tuple[int, str]] = {}
    sections = []
    for comparison in comparisons:
        paragraphs = []
        references = []
        for text, subjects in _collect_notes(comparison).items():
            if text in printed_notes:
                number, printed_subjects = printed_notes[text]
                scope = "" if subjects == printed_subjects else f" (here for {subjects or 'all rows'})"
                references.append(f"{number}{scope}")
            else:
                printed_notes[text] = len(printed_notes) + 1, subjects
                paragraphs.append(": ".join(filter(None, [f"Note {len(printed_notes)}", subjects, text])))
        if references:
            paragraphs.append(f"See also the earlier note(s) {join_phrases(references)}.")
        sections.append(tuple(paragraphs))
    return sections


def _collect_notes(comparison: Comparison) -> dict[str, str]:
    """Return, by the text of each note, the names to which it applies. They are empty if it applies to all rows."""
    subjects_by_text: dict[str, list[str]] = defaultdict(list)
    for note in [*_describe_data(comparison), *_list_study_notes(comparison), *_describe_tuned_settings(comparison)]:
        _add_note(subjects_by_text, note)
    rows_by_note = defaultdict(list)
    for row in comparison.rows:
        for note in [*_describe_weights(row), *row.notes]:
            rows_by_note[note].append(row)
    trained_rows = [row for row in comparison.rows if row.is_trained]
    for note, rows in rows_by_note.items():
        if rows == comparison.rows or (rows == trained_rows and note in _describe_weights(rows[0])):
            _add_note(subjects_by_text, note)
        else:
            subjects_by_text[note] += map(comparison.get_label, rows)
    return {text: ", ".join(dict.fromkeys(subjects)) for text, subjects in subjects_by_text.items()}


def _add_note(subjects_by_text: dict[str, list[str]], note: str) -> None:
    match = _SUBJECT_PATTERN.fullmatch(note)
    subjects_by_text[match[2] if match else note] += match[1].split(", ") if match else []


def _list_study_notes(comparison: Comparison) -> list[str]:
    """Return the study's notes. An overview has those that name their arms, and those that all its studies share."""
    studies = [source.study for source in comparison.merged_comparisons or [comparison]]
    notes = [note for study in studies for note in study.notes]
    return [note for note in notes if _SUBJECT_PATTERN.fullmatch(note) or all(note in study.notes for study in studies)]


def _describe_data(comparison: Comparison) -> Iterator[str]:
    if comparison.data_summary:
        yield comparison.data_summary.format_caption()
    if not comparison.finished_rows:
        return
    row = comparison.finished_rows[0]
    episode_count = len(set(row.first_run.clips.group))
    has_fixed_test_set = any(get_setting(row.record, key) for key in ("data.test_path", "data.split.test_tasks"))
    has_folds = (get_setting(row.record, "data.split.folds") or 1) > 1
    can_use_folds = get_setting(row.record, "data.path") and not (has_folds or has_fixed_test_set)
    if can_use_folds and episode_count < _MIN_TEST_EPISODES:
        yield (
            f"Only {episode_count} episode(s) are tested, so the intervals are wide. '--set data.split.folds=5' tests "
            "every episode by cross-validation, and trains each arm five times."
        )


def _describe_tuned_settings(comparison: Comparison) -> Iterator[str]:
    for arm, settings in comparison.study.tuned_settings.items():
        if settings and any(row.arm == arm for row in comparison.rows):
            values = ", ".join(f"{key}={format_value(value)}" for key, value in settings.items())
            yield f"{arm} has the tuned settings {values}."


def _describe_weights(row: Row) -> Iterator[str]:
    if not row.is_trained:
        return
    yield "Each run is scored with its last weights, not with those of its best validation score."
    if decay := get_setting(row.record, "model.ema_decay"):
        yield f"The scored weights are the exponential moving average at the last step (model.ema_decay={decay:g})."
