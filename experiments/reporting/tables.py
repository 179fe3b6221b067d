"""A format-independent table, and the formatting of its numeric cells."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from experiments.reporting.statistics import ALPHA, JackknifeSample

Highlight = Literal["", "best", "near"]
"""``"best"`` marks the best value of a column, and ``"near"`` a value that is not significantly different from it."""

_HIGHLIGHT_PREFIXES = {"": "", "best": "* ", "near": "† "}
_ARROWS = {"": "", "higher": "↑", "lower": "↓"}
_MAX_EXTRA_DIGITS = 6


class TableCell(NamedTuple):
    """The text of one cell, and its styling."""

    text: str
    details: tuple[str, ...] = ()
    """A confidence interval and a p-value, which a narrow column places below ``text``."""
    highlight: Highlight = ""
    color: str = ""
    """The plot color of the arm that the cell names."""

    @property
    def full_text(self) -> str:
        """``text`` followed by ``details``."""
        return " ".join([self.text, *self.details])

    @property
    def plain_text(self) -> str:
        """``full_text`` for output without bold. The highlight is a prefix, so right-aligned numbers stay aligned."""
        return _HIGHLIGHT_PREFIXES[self.highlight] + self.full_text


class ColumnHeader(NamedTuple):
    """The name and description of one column."""

    name: str
    """The name in the settings and in results.csv."""
    title: str = ""
    """The conventional name in a paper, if it differs from ``name``."""
    better: Literal["", "higher", "lower"] = ""
    description: str = ""
    color: str = ""

    @property
    def arrow(self) -> str:
        """The arrow that points toward better values, or an empty string."""
        return _ARROWS[self.better]

    @property
    def text(self) -> str:
        """``name`` followed by the arrow."""
        return f"{self.name} {self.arrow}".strip()

    @property
    def display_title(self) -> str:
        """``title``, or else ``name``, followed by the arrow."""
        return f"{self.title or self.name} {self.arrow}".strip()

    @property
    def explanation(self) -> str:
        """``description`` followed by a sentence that says which direction is better."""
        return f"{self.description} {self.better.capitalize()} is better.".strip() if self.better else self.description


Rows = Sequence[Sequence[str | TableCell]]


class Table(NamedTuple):
    """A titled table. Plain strings can be used for headers and cells that need no styling."""

    title: str
    header: Sequence[str | ColumnHeader]
    rows: Rows
    note: str = ""
    """Explains how to read the table."""
    notes: tuple[str, ...] = ()
    """Warnings that qualify the results."""
    reference_rows: Rows = ()
    """Unranked baselines, which are shown separately below ``rows``."""
    ranked_row_count: int = 0
    """The number of leading rows that are sorted by rank."""
    is_grouped: bool = False
    """Whether the first column names groups of rows. The second column then names the rows."""

    @property
    def column_headers(self) -> list[ColumnHeader]:
        """``header``, with each string converted to a ``ColumnHeader``."""
        return [ColumnHeader(header) if isinstance(header, str) else header for header in self.header]

    @property
    def cells(self) -> list[list[TableCell]]:
        """``rows`` and then ``reference_rows``, with each string converted to a ``TableCell``."""
        return [list(map(_to_cell, row)) for row in [*self.rows, *self.reference_rows]]

    @property
    def name_column_count(self) -> int:
        """The number of leading columns that contain names and not values."""
        return 2 if self.is_grouped else 1

    def get_footnotes(self, best_marker: str = "Bold") -> list[str]:
        """Return the legend of the highlights, and the notes. ``best_marker`` names how the format shows the best."""
        highlights = {cell.highlight for row in self.cells for cell in row}
        footnotes = []
        if "best" in highlights:
            ending = ", and † those that are not significantly different from it." if "near" in highlights else "."
            footnotes.append(f"{best_marker} marks the best arm in a column{ending}")
        if self.note:
            footnotes.append(self.note)
        return footnotes + [f"Note: {note}" for note in self.notes]


def _to_cell(cell: str | TableCell) -> TableCell:
    return TableCell(cell) if isinstance(cell, str) else cell


def format_mean_cell(sample: JackknifeSample, digits: int) -> TableCell:
    """Format the mean of ``sample`` with ``digits`` decimals, and its confidence interval if it has one."""
    half_width = sample.compute_half_width()
    details = () if math.isnan(half_width) else (f"± {half_width:.{digits}f}",)
    return TableCell(f"{sample.mean:z.{digits}f}", details)


def format_difference_cell(sample: JackknifeSample, digits: int, comparison_count: int) -> TableCell:
    """Format a paired difference with its Bonferroni-corrected interval and p-value.

    For a significant difference, decimals are added until the printed interval excludes zero, and the printed p-value
    stays below ``ALPHA``.
    """
    half_width = sample.compute_half_width(comparison_count)
    if math.isnan(half_width):
        return TableCell(f"{sample.mean:+z.{digits}f}")
    p_value = sample.compute_p_value(comparison_count)
    if sample.excludes_zero(comparison_count):
        p_value = min(p_value, ALPHA - 0.001)
        digits = _find_required_digits(abs(sample.mean), half_width, digits)
    p_value_text = "(p<0.001)" if p_value < 0.001 else f"(p={p_value:.3f})"
    return TableCell(f"{sample.mean:+z.{digits}f}", (f"± {half_width:.{digits}f}", p_value_text))


def _find_required_digits(magnitude: float, half_width: float, min_digits: int) -> int:
    """Return the fewest decimals at which ``half_width`` rounds to less than ``magnitude``, but not to zero."""
    max_digits = min_digits + _MAX_EXTRA_DIGITS
    is_zero_width = round(half_width, max_digits) == 0
    for digits in range(min_digits, max_digits):
        rounded_width = round(half_width, digits)
        if rounded_width < round(magnitude, digits) and (is_zero_width or rounded_width > 0):
            return digits
    return max_digits
