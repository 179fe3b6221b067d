"""Format CSV files that are safe to open in a spreadsheet application."""

import csv
import io
from collections.abc import Sequence
from typing import Any

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Return ``rows`` as CSV. The columns are the union of their keys, in order of first appearance."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_escape_formula, columns))
    for row in rows:
        writer.writerow([_escape_formula(row.get(name)) for name in columns])
    return buffer.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
