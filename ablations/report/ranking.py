"""Rank arms on each metric, and test which of them are significantly worse than the best."""

import math
from collections.abc import Mapping
from functools import cached_property

from ablations.report.comparison import Comparison
from ablations.report.row import Row
from experiments.reporting.statistics import JackknifeSample
from experiments.reporting.tables import Highlight, TableCell, format_difference_cell


class Ranking:
    """The arms that have a finite mean for one metric, sorted from best to worst in ``rows``."""

    def __init__(self, comparison: Comparison, metric: str) -> None:
        self.metric = metric
        self.header = comparison.get_header(metric)
        self.decimal_places = comparison.decimal_places[metric]
        self._sign = 1 if self.header.better == "higher" else -1
        rows = [
            row for row in comparison.arm_rows if row.has_metric(metric) and math.isfinite(row.get_sample(metric).mean)
        ]
        self.rows = sorted(rows, key=self.get_signed_mean, reverse=True)
        self.rows_by_label = {comparison.get_label(row): row for row in self.rows}
        self.pair_count = math.comb(len(self.rows), 2)
        """The Bonferroni factor. It counts all pairs of arms, because the best arm is selected post hoc."""
        self.differences = {row: row.compute_difference(self.rows[0], metric) for row in self.rows[1:]}
        """Each other row's paired difference from the best, or None if they share no seed or clip."""

    @property
    def is_tied(self) -> bool:
        """Whether all arms have exactly the same mean."""
        return not self.rows or self.get_signed_mean(self.rows[0]) == self.get_signed_mean(self.rows[-1])

    def get_signed_mean(self, row: Row) -> float:
        """Return the mean of ``row``, negated if lower values are better."""
        return self._sign * row.get_sample(self.metric).mean

    def is_significantly_worse(self, row: Row) -> bool:
        """Return whether ``row`` is worse than the best arm at the Bonferroni-corrected 5% level."""
        difference = self.differences.get(row)
        if difference is None:
            return False
        return self._sign * difference.mean < 0 and difference.excludes_zero(self.pair_count)

    def get_highlight(self, row: Row) -> Highlight:
        """Return "best" for the best mean, "near" if ``row`` is not significantly worse, and otherwise ""."""
        if self.is_tied or row not in self.rows or self.is_significantly_worse(row):
            return ""
        return "best" if self.get_signed_mean(row) == self.get_signed_mean(self.rows[0]) else "near"

    def format_difference(self, row: Row) -> TableCell | None:
        """Format the difference between ``row`` and the best arm, with its confidence interval and p-value."""
        difference = self.differences.get(row)
        return None if difference is None else format_difference_cell(difference, self.decimal_places, self.pair_count)

    def compute_lead(self, row: Row, other: Row) -> JackknifeSample | None:
        """Return the paired difference, signed so that it is positive if ``row`` is better than ``other``."""
        difference = row.compute_difference(other, self.metric)
        return difference.negate() if difference and self._sign < 0 else difference

    def format_lead(self, lead: JackknifeSample, comparison_count: int) -> str:
        """Format ``lead`` with its Bonferroni-corrected interval, such as ``0.60 ± 0.25``."""
        cell = format_difference_cell(lead, self.decimal_places, comparison_count)
        return " ".join([cell.text.lstrip("+"), *cell.details[:1]])


class Leaderboard:
    """A comparison with its ranking on every metric."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.rankings = {metric: Ranking(comparison, metric) for metric in comparison.metrics}
        self.primary_ranking = next((ranking for ranking in self.rankings.values() if ranking.rows), None)
        """The first non-empty ranking, which determines the order of the rows."""
        self.backbones: Mapping[str, Leaderboard] = {}
        """The same table on each backbone, including this one, if ``backbone.pretrained`` is an axis."""

    @cached_property
    def budgets(self) -> dict[int, Leaderboard]:
        """The leaderboard at each of the study's budgets, including this one, in ascending order."""
        budgets = self.comparison.budgets.items()
        return {budget: self if other is self.comparison else Leaderboard(other) for budget, other in budgets}

    @cached_property
    def arm_rows(self) -> list[Row]:
        """The ranked rows from best to worst, followed by the arms without a score."""
        ranked_rows = self.primary_ranking.rows if self.primary_ranking else []
        return ranked_rows + [row for row in self.comparison.rows if not row.is_reference and row not in ranked_rows]

    @property
    def reference_rows(self) -> list[Row]:
        """The reference rows, which are not ranked."""
        return [row for row in self.comparison.rows if row.is_reference]

    @property
    def finished_rows(self) -> list[Row]:
        """The rows with at least one finished seed, in table order."""
        return [row for row in self.arm_rows + self.reference_rows if row.seeds]

    def list_pairs(self, baseline: str) -> list[tuple[Row, Row]]:
        """Return ``Comparison.list_pairs`` in ranked order."""
        return sorted(self.comparison.list_pairs(baseline), key=lambda pair: self.arm_rows.index(pair[0]))

    def find_baseline_row(self, metric: str) -> Row | None:
        """Return the baseline's best row that has ``metric``, or else the best row that has it."""
        rows = [row for row in self.finished_rows if row.has_metric(metric)]
        return min(rows, key=lambda row: row.arm != self.comparison.baseline, default=None)

    @property
    def best_row_by_arm(self) -> dict[str, Row]:
        """The best finished row of each arm, in ranked order."""
        best_rows: dict[str, Row] = {}
        for row in self.arm_rows:
            if row.seeds:
                best_rows.setdefault(row.arm, row)
        return best_rows

    def select_top_rows(self, max_arm_count: int) -> list[Row]:
        """Return ``max_arm_count`` finished arm rows and the reference rows. Each arm's best row has priority."""
        arm_rows = [row for row in self.arm_rows if row.seeds]
        selected_rows = list(dict.fromkeys([*self.best_row_by_arm.values(), *arm_rows]))[:max_arm_count]
        return [row for row in self.finished_rows if row.is_reference or row in selected_rows]

    def describe_truncation(self, max_arm_count: int) -> str:
        """Return a sentence to append to a caption if ``select_top_rows`` omits rows, and otherwise ""."""
        row_count = len(self.comparison.arm_rows)
        if row_count <= max_arm_count:
            return ""
        has_grid = len(self.best_row_by_arm) not in (1, row_count)
        priority = ", with priority for each arm's best setting" if has_grid else ""
        return f" These are the best {max_arm_count} of {row_count} rows{priority}."
