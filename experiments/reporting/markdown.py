"""Format tables as Markdown that both GitHub and TensorBoard render."""

import re
from collections.abc import Iterable

from experiments.reporting.tables import Table, TableCell

# These are escaped as HTML entities, because TensorBoard would display the backslash.
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", "~": "&#126;", "$": "&#36;"})


def escape_markdown(text: str) -> str:
    """Collapse whitespace and escape Markdown syntax. Underscores inside a word are not syntax, and are kept."""
    escaped = re.sub(r"[\\`*\[\]|#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(text.split()))
    return escaped.translate(_HTML_ENTITIES)


def format_markdown_table(table: Table) -> str:
    """Return the title, the grid and the notes of ``table``."""
    paragraphs = [f"### {escape_markdown(table.title)}", format_markdown_grid(table), *format_markdown_notes(table)]
    return "\n\n".join(paragraphs) + "\n"


def format_markdown_grid(table: Table, space: str = " ") -> str:
    """Return the header and the rows of ``table``. Reference rows are in italics.

    Args:
        space: The separator between a value and its interval, such as a non-breaking space.
    """
    value_column_count = len(table.header) - table.name_column_count
    lines = [
        _format_row(escape_markdown(header.text) for header in table.column_headers),
        "|" + ":--|" * table.name_column_count + "--:|" * value_column_count,
    ]
    for row_index, row in enumerate(table.cells):
        is_reference = row_index >= len(table.rows)
        lines.append(_format_row([_format_cell(cell, is_reference, space) for cell in row]))
    return "\n".join(lines)


def format_markdown_notes(table: Table) -> list[str]:
    """Return the paragraphs below ``table``. A ranked table, which leads its section, also explains its columns."""
    paragraphs = [escape_markdown(footnote) for footnote in table.get_footnotes()]
    if table.ranked_row_count:
        entries = [f"{header.name}: {header.explanation}" for header in table.column_headers if header.explanation]
        paragraphs.append("\n".join(f"- {escape_markdown(entry)}" for entry in entries))
    return [paragraph for paragraph in paragraphs if paragraph]


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_cell(cell: TableCell, is_reference: bool, space: str) -> str:
    text = escape_markdown(cell.full_text).replace(" ± ", f"{space}±{space}")
    if cell.highlight == "best":
        return f"**{text}**"
    if cell.highlight == "near":
        return f"{text}{space}†"
    return f"*{text}*" if is_reference and text else text
