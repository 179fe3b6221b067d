"""Summarize a comparison in sentences that claim only what its paired tests support."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from ablations.report.comparison import Comparison
from ablations.report.order_changes import describe_backbone_order, describe_budget_order
from ablations.report.ranking import Leaderboard, Ranking
from experiments.config.plan import WARP_ROW
from experiments.reporting.sentences import join_phrases
from experiments.reporting.tables import format_mean_cell
from ioi_lightning.errors import format_list

_MAX_LISTED_ARMS = 4
_COPY_LAST_FRAME = "repeat_last_frame"


def summarize_results(leaderboard: Leaderboard) -> tuple[str, ...]:
    """Return the sentences that open a section. Warnings that invalidate the ranking precede the ranking."""
    comparison = leaderboard.comparison
    warnings = _describe_table_status(comparison)
    metric_warnings = _describe_metric_problems(comparison)
    ranking = leaderboard.primary_ranking
    if ranking is None:
        return *warnings, "No arm has a score yet.", *metric_warnings
    headline = _describe_best_arm(comparison, ranking)
    if comparison.missing_runs:
        headline = f"Among the remaining runs only: {headline}"
    orders = [describe_budget_order(leaderboard, ranking.metric), describe_backbone_order(leaderboard, ranking.metric)]
    return (
        *warnings,
        headline,
        *metric_warnings,
        *_describe_caveats(leaderboard, ranking),
        *_compare_with_kinematic_warp(leaderboard, ranking),
        *_describe_best_settings(leaderboard),
        *filter(None, orders),
    )


def _describe_table_status(comparison: Comparison) -> Iterator[str]:
    studies = [source.study for source in comparison.merged_comparisons or [comparison]]
    if any(((study.file_settings or {}) | study.changes).get("preset") == "smoke" for study in studies):
        yield "These scores mean nothing: the preset smoke only checks that the code runs."
    if comparison.is_superseded:
        yield "This table is superseded: the study was run again after its file, preset, data or backbone changed."
    if missing_runs := comparison.missing_runs:
        yield f"This study is incomplete: {len(missing_runs)} run(s) are missing ({format_list(missing_runs)})."
        if not comparison.is_superseded:
            yield "Restore their directories, or repeat the 'ioi ablate' command."


def _describe_metric_problems(comparison: Comparison) -> Iterator[str]:
    for metric in comparison.metrics:
        title = comparison.get_header(metric).title
        if failed := [comparison.quote_label(row) for row in comparison.finished_rows if row.has_failed(metric)]:
            yield f"{title} failed with NaN or infinity for {format_list(failed)}, which cannot be ranked on it."
        if comparison.has_unequal_clips(metric):
            shared_mask = comparison.arm_rows[0].clip_masks[metric]
            yield (
                f"{title} applies to different clips in different runs, so all arms are compared on the "
                f"{shared_mask.sum()} of {len(shared_mask)} clips that they share."
            )


def _describe_best_arm(comparison: Comparison, ranking: Ranking) -> str:
    best_row, *other_rows = ranking.rows
    best_label = comparison.quote_label(best_row)
    title = ranking.header.title
    score = format_mean_cell(best_row.get_sample(ranking.metric), ranking.decimal_places).full_text
    if not other_rows:
        return f"{best_label} is the only arm with a score. Its {title} is {score}."
    if ranking.is_tied:
        return f"All arms have the same {title}, {score}."
    second_label = comparison.quote_label(other_rows[0])
    lead = ranking.compute_lead(best_row, other_rows[0])
    margin = f"leads {second_label} by {ranking.format_lead(lead, ranking.pair_count)}" if lead else ""
    if near_labels := [comparison.quote_label(row) for row in other_rows if not ranking.is_significantly_worse(row)]:
        is_near_all = len(near_labels) == len(other_rows) > 1
        others = "any other arm" if is_near_all else join_phrases(near_labels, "or", _MAX_LISTED_ARMS)
        extreme = "highest" if ranking.header.better == "higher" else "lowest"
        subject = f"It {margin}, but" if margin else "It"
        return (
            f"{best_label} has the {extreme} {title}, {score}. {subject} is not significantly different from {others}."
        )
    qualifier = " with one seed" if _has_single_seed_pair(ranking) else ""
    significance = ", and is significantly better than every other arm" if len(other_rows) > 1 else ""
    return f"{best_label} is best on {title}{qualifier}, at {score}. It {margin}{significance}."


def _describe_caveats(leaderboard: Leaderboard, ranking: Ranking) -> Iterator[str]:
    comparison = leaderboard.comparison
    best_row = ranking.rows[0]
    if math.isnan(best_row.get_sample(ranking.metric).compute_half_width()):
        yield "There are too few test clips for a confidence interval, so no difference can be tested."
    elif ranking.differences and _has_single_seed_pair(ranking):
        yield "A comparison from one seed holds for these trained models, and another seed may change it."
    elif "near" in map(ranking.get_highlight, ranking.rows):
        yield "This does not show that they are equal: more seeds or test episodes may reveal a difference."
    unpaired_rows = [row for row, difference in ranking.differences.items() if difference is None]
    if unpaired_rows:
        labels = join_phrases([comparison.quote_label(row) for row in unpaired_rows], "or", _MAX_LISTED_ARMS)
        yield f"It shares no seed or clip with {labels}, so no paired test is possible."
    titles_by_row = defaultdict(list)
    for other in leaderboard.rankings.values():
        if other.is_significantly_worse(best_row):
            titles_by_row[other.rows[0]].append(other.header.title)
    best_label = comparison.quote_label(best_row)
    for row, titles in titles_by_row.items():
        yield f"On {join_phrases(titles)}, {comparison.quote_label(row)} is significantly better than {best_label}."
    for row in leaderboard.reference_rows:
        is_comparable = row.arm == _COPY_LAST_FRAME and row.has_metric(ranking.metric)
        if is_comparable and ranking.get_signed_mean(row) >= ranking.get_signed_mean(best_row):
            label = comparison.quote_label(row)
            yield f"No arm has a better {ranking.header.title} than {label}, the copy-last-frame baseline."
    statuses = [run.status for row in leaderboard.arm_rows for run in row.runs.values()]
    if excluded_count := statuses.count("failed") + statuses.count("unfinished"):
        yield f"These results exclude {excluded_count} run(s) that failed or have not finished."


def _compare_with_kinematic_warp(leaderboard: Leaderboard, ranking: Ranking) -> Iterator[str]:
    """Say which arms beat the warp, with the same tests as its table of differences."""
    quote_label = leaderboard.comparison.quote_label
    pairs = leaderboard.list_pairs(WARP_ROW)
    leads = {pair: lead for pair in pairs if (lead := ranking.compute_lead(*pair))}
    if not leads:
        return
    winning_pairs = [pair for pair, lead in leads.items() if lead.mean > 0 and lead.excludes_zero(len(pairs))]
    row, warp_row = max(winning_pairs or leads, key=lambda pair: leads[pair].mean)
    is_ahead = leads[row, warp_row].mean >= 0
    gap = leads[row, warp_row] if is_ahead else leads[row, warp_row].negate()
    margin = f"{'leads' if is_ahead else 'trails'} by {ranking.format_lead(gap, len(pairs))}"
    winners = list(dict.fromkeys(quote_label(winner) for winner, _ in winning_pairs))
    subject = join_phrases(winners, max_count=_MAX_LISTED_ARMS) if winners else "No arm"
    verb = "are" if len(winners) > 1 else "is"
    yield (
        f"{subject} {verb} significantly better on {ranking.header.title} than “{WARP_ROW}”, which needs no "
        f"training: {'it' if len(winners) == 1 else quote_label(row)} {margin}."
    )


def _describe_best_settings(leaderboard: Leaderboard) -> Iterator[str]:
    comparison = leaderboard.comparison
    row_counts = Counter(row.arm for row in comparison.arm_rows)
    best_rows = [row for arm, row in leaderboard.best_row_by_arm.items() if row_counts[arm] > 1]
    if best_rows:
        labels = join_phrases([comparison.quote_label(row) for row in best_rows])
        yield f"The best setting of each arm on the test clips is {labels}."


def _has_single_seed_pair(ranking: Ranking) -> bool:
    return any(len(row.get_shared_seeds(ranking.rows[0])) == 1 for row in ranking.rows)
