"""Merge the comparisons of several studies into one ranking of all arms that share their test clips and backbone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ablations.labels import format_label
from ablations.records import BUDGET_AXIS
from ablations.report.comparison import Comparison, select_main_budget
from ablations.report.row import Row, get_record, get_setting
from experiments.config import Overrides, setting_categories
from experiments.reporting.sentences import join_phrases

_UNLABELLED_KEYS = ("data.path", "data.test_path", "data.mapping", "backbone.pretrained", "metrics.")
"""Merged studies have the same test clips and backbone, however they spell these paths. Metrics change no model."""


def build_overviews(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return an overview for each set of comparable studies, unless the first of them already has all its rows.

    Superseded studies are excluded. Studies with budgets are merged only with each other, budget by budget.
    """
    groups = defaultdict(list)
    for comparison in comparisons:
        if comparison.arm_rows and not comparison.is_superseded:
            groups[comparison.evaluation, bool(comparison.budgets)].append(comparison)
    overviews = []
    for group in groups.values():
        if len(group) == 1:
            continue
        sources_by_budget = defaultdict(list)
        for comparison in group:
            for budget, source in comparison.budgets.items():
                sources_by_budget[budget].append(source)
        budgets = {budget: _merge_comparisons(sources, group) for budget, sources in sources_by_budget.items()}
        overview = select_main_budget(budgets) if budgets else _merge_comparisons(group, group)
        if len(overview.arm_rows) > len(group[0].arm_rows):
            overviews.append(overview)
    return overviews


def _merge_comparisons(sources: Sequence[Comparison], group: Sequence[Comparison]) -> Comparison:
    """Merge ``sources``, which are the comparisons of ``group`` or those at one of their budgets."""
    first = sources[0]
    rows = _merge_rows(sources, _find_differing_keys(group))
    study_names = list(dict.fromkeys(source.study.name for source in group))
    return Comparison(
        settings=tuple(text for text in first.settings if all(text in source.settings for source in sources)),
        baseline=group[0].baseline,
        rows=rows,
        varied_axes=list(dict.fromkeys(key for row in rows for key in row.axes)),
        shared_axes={key: value for key, value in first.shared_axes.items() if key == BUDGET_AXIS},
        evaluation=first.evaluation,
        study=first.study.replace(name="All arms", title=join_phrases(study_names), tuned_settings={}),
        colors=first.colors,
        missing_runs=list(dict.fromkeys(label for source in sources for label in source.missing_runs)),
        merged_comparisons=sources,
    )


def _merge_rows(sources: Sequence[Comparison], differing_keys: Sequence[str]) -> list[Row]:
    """Return one row per model and sampler. A trained row's axes include its study's ``differing_keys``."""
    primary_metric = next(iter(sources[0].metrics), "")
    rows: list[Row] = []
    study_names = {}
    for source in sources:
        settings = {key: value for key, value in _get_study_settings(source).items() if key in differing_keys}
        for row in source.rows:
            merged_row = next((other for other in rows if _has_same_predictions(row, other)), None)
            if merged_row is None:
                axes = {key: value for key, value in row.axes.items() if key in source.varied_axes}
                merged_row = Row(row.arm, row.variant, axes | (settings if row.is_trained else {}), {})
                rows.append(merged_row)
                study_names[merged_row] = source.study.name
            for seed, run in row.runs.items():
                previous = merged_row.runs.get(seed)
                if previous is None or previous.status != "done" or primary_metric not in previous.result.metrics:
                    merged_row.runs[seed] = run
    rows.sort(key=lambda row: row.is_reference)
    _disambiguate_labels(rows, "study", study_names.__getitem__)
    _disambiguate_labels(rows, "variant", lambda row: row.variant[:6])
    return rows


def _has_same_predictions(row: Row, other: Row) -> bool:
    """Return whether two rows on the same clips and backbone differ at most in their seeds and their metrics."""
    if row.variant == other.variant:
        return True
    keys: tuple[str, ...] = setting_categories.SAMPLING_KEYS
    if row.is_reference:
        keys = ("data.render.calibration_error",)
        has_same_model = row.arm == other.arm
    else:
        weights_ids = {get_record(run).weights for run in row.runs.values()} - {""}
        has_same_model = any(get_record(run).weights in weights_ids for run in other.runs.values())
    return has_same_model and all(get_setting(row.record, key) == get_setting(other.record, key) for key in keys)


def _disambiguate_labels(rows: Sequence[Row], key: str, get_value: Callable[[Row], str]) -> None:
    """Add the axis ``key`` to the rows whose labels are not unique."""
    labels = [format_label(row.arm, row.axes) for row in rows]
    counts = Counter(labels)
    for row, label in zip(rows, labels):
        if counts[label] > 1:
            row.axes[key] = get_value(row)


def _get_study_settings(comparison: Comparison) -> Overrides:
    """Return the settings that the study file and the command line give to all rows of ``comparison``."""
    study = comparison.study
    settings = (study.file_settings or {}) | study.changes | comparison.shared_axes
    if study.tuned:
        settings["tuned"] = True
    ignored_keys = (*comparison.varied_axes, *_UNLABELLED_KEYS, *setting_categories.RESULT_INVARIANT_KEYS, BUDGET_AXIS)
    return {key: value for key, value in settings.items() if not setting_categories.matches_key(key, ignored_keys)}


def _find_differing_keys(comparisons: Sequence[Comparison]) -> list[str]:
    all_settings = [_get_study_settings(comparison) for comparison in comparisons]
    return [
        key
        for settings in all_settings
        for key, value in settings.items()
        if any(other.get(key) != value for other in all_settings)
    ]
