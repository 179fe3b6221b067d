"""Reads selected columns of Parquet files. Other columns are never loaded, because they can contain pickles."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import to_signal_array
from ioi_lightning.runtime.files import require_file


@contextmanager
def _open_parquet(file: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(require_file(file)) as reader:
            yield reader
    except PermissionError:
        raise InputError(f"{file} is not readable. Change its permissions.") from None
    except pyarrow.ArrowNotImplementedError as error:
        raise InputError(f"{file} uses a feature that this pyarrow lacks ({error}). Upgrade pyarrow.") from None
    except pyarrow.ArrowException, OSError:
        raise InputError(f"{file} is damaged or truncated. Copy or download it again.") from None


def read_columns(file: Path, predicate: Callable[[Any], bool]) -> Any:
    """Return an Arrow table of the columns whose schema field satisfies ``predicate``."""
    with _open_parquet(file) as reader:
        return reader.read([field.name for field in reader.schema_arrow if predicate(field)])


def read_column_names(file: Path) -> list[str]:
    """Return the column names from the schema of ``file``."""
    with _open_parquet(file) as reader:
        return list(reader.schema_arrow.names)


def read_cells(file: Path, column_name: str, row_indices: Iterable[int]) -> Iterator[Any]:
    """Yield the values of one column at ``row_indices``, loading one row group at a time."""
    with _open_parquet(file) as reader:
        group_sizes = [reader.metadata.row_group(index).num_rows for index in range(reader.num_row_groups)]
        group_offsets = np.cumsum([0, *group_sizes])

        def find_row_group(row_index: int) -> int:
            return int(np.searchsorted(group_offsets, row_index, "right")) - 1

        for group_index, group_rows in groupby(row_indices, find_row_group):
            column = reader.read_row_group(group_index, [column_name])[column_name]
            for row_index in group_rows:
                yield column[int(row_index - group_offsets[group_index])].as_py()


def is_numeric(arrow_type: Any) -> bool:
    """Return whether ``arrow_type`` is numeric or boolean, or nests only such types in lists and structs."""
    from pyarrow import types

    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if types.is_struct(arrow_type):
        return all(is_numeric(field.type) for field in arrow_type)
    if hasattr(arrow_type, "value_type"):
        return is_numeric(arrow_type.value_type)
    return bool(types.is_floating(arrow_type) or types.is_integer(arrow_type) or types.is_boolean(arrow_type))


def convert_to_array(column: Any) -> np.ndarray:
    """Flatten an Arrow column to a float array (rows, width). Nulls and the padding of short rows are NaN."""
    if column.type.num_fields == 0 and not column.null_count:
        return to_signal_array(column.to_numpy())
    values = column.to_pylist()
    try:
        return to_signal_array(values)
    except TypeError, ValueError:
        rows = [_flatten_value(value) for value in values]
    width = max(map(len, rows))
    return np.array([row + [np.nan] * (width - len(row)) for row in rows], float)


def _flatten_value(value: Any) -> list[float | None]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return [value]
    return [number for item in value for number in _flatten_value(item)]
