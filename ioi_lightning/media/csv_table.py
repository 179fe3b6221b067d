"""Reads CSV files, detecting the delimiter, header row, units row, comments and decimal separator."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.media.joint_state_csv import extract_joint_columns, infer_echo_header
from ioi_lightning.runtime.files import read_text

_DELIMITERS = (";", "\t", ",", "|", " ")
_NUMBER_PATTERN = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_COMMENT_PATTERN = re.compile(r"#(?![A-Z/0]+[!?]?$|#+$)")
"""Excludes spreadsheet errors such as #N/A and #DIV/0!, which occur in data rows."""
_UNIT_PATTERN = re.compile(
    r"(# *)?([\[(][^\])]*[\])]|units?:?|(rad(ians?)?|deg(rees?)?|°|[mcnuµ]?[ms]|secs?|seconds?)(/s)?"
    r"|(milli)?met(re|er)s?|%|percent|n ?m?|hz|ticks?|steps?|counts?|frames?|-|(float|u?int)\d*|double)",
    re.IGNORECASE,
)
_HEADER_UNIT_PATTERN = re.compile(r".*[\[(]([^\])]*)[\])]")
_MAX_HEADER_SEARCH_ROWS = 60


class _Row(NamedTuple):
    line_number: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT_PATTERN.match(self.cells[0]))

    @property
    def is_units(self) -> bool:
        """Whether most cells are units, such as 's, rad, rad', or the dtypes that some loggers write instead."""
        filled_cells = [cell for cell in self.cells if cell]
        unit_count = sum(bool(_UNIT_PATTERN.fullmatch(cell)) for cell in filled_cells)
        return 2 * unit_count > len(filled_cells)

    @property
    def is_data(self) -> bool:
        return not self.is_comment and not self.is_units

    def count_numbers(self) -> int:
        return sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in self.cells)

    def get_cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _parse_rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """Yield each non-empty row, without its trailing empty cells."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(reader.line_num, cells)


def _find_header(lines: list[str], path: Path) -> tuple[str, int]:
    """Return the delimiter and the line number of the non-numeric row that names the most numeric columns."""
    best_column_count = 0
    best_header = None
    for delimiter in _DELIMITERS:
        rows = list(islice(_parse_rows(lines, delimiter), _MAX_HEADER_SEARCH_ROWS))
        number_counts = [row.count_numbers() for row in rows]
        for index, row in enumerate(rows):
            if number_counts[index]:
                continue
            data_row = next((later_row for later_row in rows[index + 1 :] if later_row.is_data), None)
            column_count = min(data_row.count_numbers(), len(row.cells)) if data_row else 0
            has_data_above = any(count >= column_count for count in number_counts[:index])
            if column_count > best_column_count and not has_data_above:
                best_column_count = column_count
                best_header = delimiter, row.line_number
    if best_header is None:
        raise InputError(f"{path} has no header row. Put the joint names in one row, and one row per frame below it.")
    return best_header


def _split_header(lines: list[str], path: Path) -> tuple[list[str], list[_Row]]:
    """Return the column names, and the rows below them."""
    first_row = next(_parse_rows(lines, ","), None)
    if first_row and (names := infer_echo_header(first_row.cells)):
        return names, list(_parse_rows(lines, ","))
    delimiter, header_line_number = _find_header(lines, path)
    header, *rows = (row for row in _parse_rows(lines, delimiter) if row.line_number >= header_line_number)
    return header.cells, rows


def read_text_columns(path: Path, names: Sequence[str]) -> list[tuple[int, list[str]]]:
    """Return each row's line number and its cells in the columns ``names``, which must be normalized."""
    lines = read_text(path).splitlines()
    try:
        for delimiter in _DELIMITERS:
            rows = _parse_rows(lines, delimiter)
            for header in islice(rows, _MAX_HEADER_SEARCH_ROWS):
                keys = [normalize_column_name(cell) for cell in header.cells]
                if not set(names) <= set(keys):
                    continue
                if duplicates := [name for name in names if keys.count(name) > 1]:
                    raise InputError(f"{path} has several columns called '{duplicates[0]}'. Keep one.")
                indices = [keys.index(name) for name in names]
                return [(row.line_number, list(map(row.get_cell, indices))) for row in rows if not row.is_comment]
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {error}.") from None
    raise InputError(f"{path} has no header with the columns {' and '.join(names)}. Restore it, and save as CSV.")


class CsvTable(Mapping[str, np.ndarray]):
    """Maps the column names of a CSV file to float arrays (rows, 1).

    A column is parsed on access, so non-numeric columns raise only if they are read. In an export of ROS's
    JointState messages, each joint's position is a further column.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = read_text(path).splitlines()
        try:
            names, rows = _split_header(lines, path)
        except csv.Error as error:
            raise InputError(f"{path} cannot be read as CSV: {error}.") from None
        preamble = list(takewhile(lambda row: not row.is_data, rows))
        units = next((row.cells for row in preamble if row.is_units), [])
        self._rows = [row for row in rows[len(preamble) :] if row.cells not in (names, units) and not row.is_comment]
        self.row_count = len(self._rows)
        self.units = {
            name.lstrip("# "): match[1].strip().lower()
            for name in names
            if (match := _HEADER_UNIT_PATTERN.fullmatch(name))
        }
        """The unit of each column, from a units row or from brackets in its name. The values are not converted."""
        self.units |= {name.lstrip("# "): unit.strip("#[]() ").lower() for name, unit in zip(names, units) if unit}
        self._decimal_separator: str | None = None
        for line_number, cells in self._rows:
            if len(cells) > len(names):
                raise InputError(
                    f"{path}, line {line_number}: {len(cells)} cells for {len(names)} column names. If the numbers "
                    "have decimal commas, use semicolons as the delimiter."
                )
        columns = [(name, [row.get_cell(index) for row in self._rows]) for index, name in enumerate(names)]
        joint_columns = extract_joint_columns(names, [row.cells for row in self._rows])
        columns += [(name, cells) for name, cells in joint_columns.items() if name not in names]
        self._columns: dict[str, list[tuple[str, list[str]]]] = {}
        for name, cells in columns:
            if key := normalize_column_name(name):
                self._columns.setdefault(key, []).append((name.lstrip("# "), cells))
        self._names = [matches[0][0] for matches in self._columns.values()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> np.ndarray:
        (_, cells), *duplicates = self._columns[normalize_column_name(name)]
        if duplicates:
            raise InputError(f"{self.path} has {len(duplicates) + 1} columns called '{name}'. Keep one.")
        return np.array([[self._parse_number(cell, name, row.line_number)] for cell, row in zip(cells, self._rows)])

    def _parse_number(self, cell: str, column_name: str, line_number: int) -> float:
        if not _NUMBER_PATTERN.fullmatch(cell):
            description = f"'{cell}'" if cell else "empty"
            raise InputError(
                f"{self.path}, line {line_number}: '{column_name}' is {description}, not a number. "
                "Correct it or delete the row."
            )
        if separator := next((character for character in ".," if character in cell), None):
            self._decimal_separator = self._decimal_separator or separator
            if separator != self._decimal_separator:
                raise InputError(
                    f"{self.path}, line {line_number}: '{cell}' is ambiguous, because the file mixes points and "
                    "commas. Use one decimal separator."
                )
        return float(cell.replace(",", ".").replace("\u2212", "-"))
