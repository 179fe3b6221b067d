"""Assemble the sections of a report, without their figures: the overviews, and then each study's comparisons."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ablations.records import StudyRecord
from ablations.report.grouping import build_comparisons
from ablations.report.notes import format_notes
from ablations.report.overview import build_overviews
from ablations.report.ranking import Leaderboard
from ablations.report.summary import summarize_results
from ablations.report.tables import build_detail_tables, build_score_tables
from experiments.reporting.filenames import slugify
from experiments.reporting.pages import Section
from experiments.runs.directory import RunDirectory
from ioi_lightning.errors import make_unknown_name_error

_BACKBONE_AXIS = "backbone.pretrained"


def build_leaderboards(
    studies: Sequence[StudyRecord], runs: Mapping[str, RunDirectory], baseline: str | None = None
) -> dict[str, Leaderboard]:
    """Return the leaderboard of each section by its tag, which starts its figures' names and its LaTeX labels."""
    arms = dict.fromkeys(cell.arm for study in studies for cell in study.cells)
    if baseline and baseline not in arms:
        raise make_unknown_name_error("arm", baseline, arms, "--baseline")
    comparisons = build_comparisons(studies, runs, baseline)
    overviews = [overview for overview in map(Leaderboard, build_overviews(comparisons)) if overview.primary_ranking]
    leaderboards = {f"0-all-arms{f'-{index + 1}' if index else ''}": item for index, item in enumerate(overviews)}
    for number, comparison in enumerate(comparisons, 1):
        leaderboards[f"{number}-{slugify(comparison.study.name)}".replace(",", "_")] = Leaderboard(comparison)
    _link_backbones(list(leaderboards.values()))
    return leaderboards


def build_sections(leaderboards: Mapping[str, Leaderboard]) -> list[Section]:
    """Return one section for each of ``leaderboards``. A table that an earlier section has is not repeated."""
    all_notes = format_notes([leaderboard.comparison for leaderboard in leaderboards.values()])
    first_tags: dict[str, str] = {}
    sections = []
    for (tag, leaderboard), notes in zip(leaderboards.items(), all_notes):
        comparison = leaderboard.comparison
        score_tables = build_score_tables(leaderboard)
        tables = [*score_tables, *build_detail_tables(leaderboard)]
        run_set = comparison.evaluation, sorted(row.variant for row in comparison.rows)
        table_tags = [first_tags.setdefault(repr((run_set, table.title, table.rows)), tag) for table in tables]
        for other_tag in dict.fromkeys(table_tags):
            if other_tag != tag:
                notes += (f"Tables that “{leaderboards[other_tag].comparison.title}” also has are not repeated.",)
        section = Section(
            name=comparison.name,
            tag=tag,
            tables=[table for table, table_tag in zip(tables, table_tags) if table_tag == tag],
            figures=[],
            finding=summarize_results(leaderboard),
            settings=", ".join(comparison.settings),
            notes=notes,
            leading_table_count=table_tags[: len(score_tables)].count(tag),
        )
        sections.append(section)
    return sections


def _link_backbones(leaderboards: Sequence[Leaderboard]) -> None:
    """Set ``backbones`` of the leaderboards that differ only in the backbone axis of their study."""
    groups: dict[tuple[int, str], dict[str, Leaderboard]] = defaultdict(dict)
    for leaderboard in leaderboards:
        axes = dict(leaderboard.comparison.shared_axes)
        if _BACKBONE_AXIS in axes:
            name = axes.pop(_BACKBONE_AXIS) or "small"
            group = groups[id(leaderboard.comparison.study), str(axes)]
            group[name] = leaderboard
            leaderboard.backbones = group
