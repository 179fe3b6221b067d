"""Format tables as LaTeX floats in the booktabs style."""

import re
from collections.abc import Sequence
from typing import Literal

from experiments.reporting.latex_escaping import escape_latex
from experiments.reporting.tables import ColumnHeader, Table, TableCell

PREAMBLE = r"\usepackage{booktabs,graphicx}"

_MAX_LINES_PER_FLOAT = 30
_MAX_NARROW_COLUMN_COUNT = 6
_MAX_NARROW_VALUE_CHARACTERS = 50
"""A table over either limit spans a two-column page, and stacks intervals below values to keep its font size."""


def format_latex_table(table: Table, title: str, tag: str, leading_notes: Sequence[str] = ()) -> str:
    """Return ``table`` as one float, or as several if it is longer than a page.

    Args:
        title: The name of the table's section, for the caption.
        tag: The prefix of the label.
        leading_notes: Sentences to place before the table's footnotes.
    """
    is_wide = _is_wide(table)
    row_ending = r" \\ \addlinespace[2pt]" if is_wide else r" \\"
    rows = [" & ".join(_format_cell(cell, is_wide) for cell in row) + row_ending for row in table.cells]
    if table.rows and table.reference_rows:
        rows[len(table.rows)] = "\\midrule\n" + rows[len(table.rows)]
    max_detail_count = max((len(cell.details) for row in table.cells for cell in row), default=0)
    lines_per_row = 1 + max_detail_count if is_wide else 1
    rows_per_float = _MAX_LINES_PER_FLOAT // lines_per_row

    label = re.sub(r"[^a-z0-9]+", "-", f"{tag} {table.title}".lower()).strip("-")
    caption = f"{table.title} ({title})."
    notes = " ".join([*leading_notes, *table.get_footnotes()])
    floats = [_format_float(table, rows[:rows_per_float], caption, label, notes)]
    for number, start in enumerate(range(rows_per_float, len(rows), rows_per_float), start=2):
        float_rows = rows[start : start + rows_per_float]
        floats.append(_format_float(table, float_rows, f"{caption} Continued.", f"{label}-part{number}", ""))
    return "\n".join(floats)


def _is_wide(table: Table) -> bool:
    rows = [[header.display_title for header in table.column_headers]]
    rows += [[cell.full_text for cell in row] for row in table.cells]
    value_widths = [max(map(len, column)) for column in zip(*rows)][table.name_column_count :]
    return len(table.header) > _MAX_NARROW_COLUMN_COUNT or sum(value_widths) > _MAX_NARROW_VALUE_CHARACTERS


def _format_float(table: Table, rows: Sequence[str], caption: str, label: str, notes: str) -> str:
    headers = [_format_header(header, _is_wide(table)) for header in table.column_headers]
    alignments = "l" * table.name_column_count + "r" * (len(headers) - table.name_column_count)
    environment = "table*" if _is_wide(table) else "table"
    lines = [
        rf"\begin{{{environment}}}[htbp]",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\label{{tab:{label}}}",
        r"\medskip\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(headers) + r" \\",
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    if notes:
        lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize\raggedright {escape_latex(notes)}}}")
    lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def _format_header(header: ColumnHeader, is_stacked: bool) -> str:
    lines = [escape_latex(line) for line in (header.title or header.name).split(" ", maxsplit=1)]
    lines[-1] = f"{lines[-1]} {escape_latex(header.arrow)}".strip()
    return _join_lines(lines, is_stacked, "b")


def _format_cell(cell: TableCell, is_stacked: bool) -> str:
    text = escape_latex(cell.text)
    if re.fullmatch(r"-[\d.]+", cell.text):
        text = f"$-${text[1:]}"
    if cell.highlight == "best":
        text = rf"\textbf{{{text}}}"
    if cell.highlight == "near":
        text = rf"$^\dagger${text}"
    details = [rf"{{\scriptsize {escape_latex(detail)}}}" for detail in cell.details]
    return _join_lines([text, *details], is_stacked, "t")


def _join_lines(lines: Sequence[str], is_stacked: bool, alignment: Literal["t", "b"]) -> str:
    """Join ``lines`` with spaces, or stack them so that the top or bottom line is on the row's baseline."""
    if len(lines) == 1 or not is_stacked:
        return " ".join(lines)
    return rf"\begin{{tabular}}[{alignment}]{{@{{}}r@{{}}}}" + r"\\[-3pt]".join(lines) + r"\end{tabular}"
