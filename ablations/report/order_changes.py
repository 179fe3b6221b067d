"""Find where the order of the arms changes between budgets or between backbones.

Arms are compared only under the same condition, which is one budget or one backbone.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from ablations.report.ranking import Leaderboard, Ranking
from experiments.reporting.sentences import join_phrases
from experiments.reporting.statistics import JackknifeSample

_MAX_LISTED_REVERSALS = 3


class _Lead(NamedTuple):
    """The paired difference of two arms under one condition, which is positive if ``label`` is better."""

    condition: str
    label: str
    other_label: str
    sample: JackknifeSample
    ranking: Ranking

    @property
    def is_significant(self) -> bool:
        return self.sample.excludes_zero(self.ranking.pair_count)

    def format_margin(self) -> str:
        return f"{self.ranking.format_lead(self.sample, self.ranking.pair_count)} with {self.condition}"


def describe_budget_order(leaderboard: Leaderboard, metric: str) -> str:
    """Return sentences on whether the order on ``metric`` depends on the budget, or "" without several budgets."""
    conditions = {f"{budget} steps": other for budget, other in leaderboard.budgets.items()}
    return " ".join(_describe_order(conditions, metric, "at every budget"))


def describe_backbone_order(leaderboard: Leaderboard, metric: str) -> str:
    """Return sentences on whether the order on ``metric`` depends on the backbone, or "" if it is not an axis."""
    conditions = {f"the backbone {name}": other for name, other in leaderboard.backbones.items()}
    return " ".join(_describe_order(conditions, metric, "on every backbone"))


def _describe_order(conditions: Mapping[str, Leaderboard], metric: str, scope: str) -> Iterator[str]:
    rankings = {name: other.rankings[metric] for name, other in conditions.items() if metric in other.rankings}
    rankings = {name: ranking for name, ranking in rankings.items() if len(ranking.rows) > 1}
    pair_leads = _collect_leads(rankings)
    if not any(len(leads) > 1 for leads in pair_leads):
        return
    subject = f"The order of the arms on {next(iter(rankings.values())).header.title}"
    changes = defaultdict(list)
    for before, after in _find_reversals(pair_leads):
        changes[before.condition, after.condition].append(f"“{after.label}” overtakes “{after.other_label}”")
    if not changes:
        is_complete = len(rankings) == len(conditions) and all(len(leads) == len(rankings) for leads in pair_leads)
        yield f"{subject} is the same {scope}{'' if is_complete else ', as far as they have results'}."
        return
    yield f"{subject} changes."
    for first, second in combinations(rankings, 2):
        if phrases := changes.get((first, second)):
            others = f", and {len(phrases) - 1} more pair(s) change their order" if len(phrases) > 1 else ""
            yield f"From {first} to {second}, {phrases[0]}{others}."
    yield from _describe_best_arms(rankings)
    reversals = _find_reversals([[lead for lead in leads if lead.is_significant] for leads in pair_leads])
    if not reversals:
        yield "No significant lead turns into a significant deficit."
    for before, after in reversals[:_MAX_LISTED_REVERSALS]:
        yield (
            f"“{after.label}” trails “{after.other_label}” by {before.format_margin()}, and leads it by "
            f"{after.format_margin()}."
        )
    if omitted := reversals[_MAX_LISTED_REVERSALS:]:
        yield f"{len(omitted)} more significant lead(s) turn into significant deficits."


def _collect_leads(rankings: Mapping[str, Ranking]) -> list[list[_Lead]]:
    """Return each pair's nonzero leads in the order of the conditions. The last condition's best pairs are first."""
    leads = defaultdict(list)
    for condition, ranking in reversed(list(rankings.items())):
        for (label, row), (other_label, other_row) in combinations(ranking.rows_by_label.items(), 2):
            sample = ranking.compute_lead(row, other_row)
            if sample is None or sample.mean == 0:
                continue
            if sample.mean < 0:  # The shared seeds can have another order than the means over all seeds.
                lead = _Lead(condition, other_label, label, sample.negate(), ranking)
            else:
                lead = _Lead(condition, label, other_label, sample, ranking)
            leads[frozenset((label, other_label))].append(lead)
    return [pair_leads[::-1] for pair_leads in leads.values()]


def _find_reversals(pair_leads: Sequence[Sequence[_Lead]]) -> list[tuple[_Lead, _Lead]]:
    return [(before, after) for leads in pair_leads for before, after in pairwise(leads) if before.label != after.label]


def _describe_best_arms(rankings: Mapping[str, Ranking]) -> Iterator[str]:
    conditions_by_label = defaultdict(list)
    for condition, ranking in rankings.items():
        conditions_by_label[next(iter(ranking.rows_by_label))].append(condition)
    if len(conditions_by_label) == 1:
        yield f"“{next(iter(conditions_by_label))}” is always first."
    else:
        phrases = [f"“{label}” with {join_phrases(names)}" for label, names in conditions_by_label.items()]
        yield f"The first arm is {'; '.join(phrases)}."
