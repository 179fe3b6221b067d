"""Terminal output: messages, tables and progress bars."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ioi_lightning.runtime import notes, progress

if TYPE_CHECKING:
    from experiments.reporting.tables import Table as ResultTable

_MAX_WIDTH = 1000
_COLUMN_PADDING = 2

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table at its full width, so that no number is truncated."""
    table = Table(box=None, header_style="bold")
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(f"\n{title}", style="bold")
    Console(width=_MAX_WIDTH).print(table)


def print_result_table(table: ResultTable) -> None:
    """Print a report table and its footnotes. A table wider than the terminal is split by columns."""
    header = [column.text for column in table.column_headers]
    rows = [[cell.plain_text for cell in row] for row in table.cells]
    if table.reference_rows:
        rows.insert(len(table.rows), [""] * len(header))
    widths = [max(map(cell_len, column)) + _COLUMN_PADDING for column in zip(header, *rows)]
    max_width = console.width if console.is_terminal else _MAX_WIDTH
    for group_index, indices in enumerate(_group_columns(widths, table.name_column_count, max_width)):
        title = "(continued)" if group_index else table.title
        group_rows = [[row[index] for index in indices] for row in rows]
        print_table(title, [header[index] for index in indices], group_rows)
    for footnote in table.get_footnotes("*"):
        console.print(footnote)


def _group_columns(widths: Sequence[int], name_column_count: int, max_width: int) -> list[list[int]]:
    """Return groups of column indices that fit in ``max_width``. Each group repeats the name columns."""
    groups = [list(range(name_column_count))]
    for index in range(name_column_count, len(widths)):
        group_width = sum(widths[column] for column in groups[-1])
        if len(groups[-1]) > name_column_count and group_width + widths[index] > max_width:
            groups.append(list(range(name_column_count)))
        groups[-1].append(index)
    return groups


class ProgressBars(Progress):
    """Transient progress bars on standard error, addressed by key."""

    def __init__(self) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=error_console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._bars: dict[object, tuple[TaskID, str]] = {}

    def update_bar(self, key: object, label: str, completed: float, total: float) -> None:
        """Create or update the bar of ``key``. A new ``label`` resets its time estimate."""
        if key in self._bars and self._bars[key][1] != label:
            self.remove_bar(key)
        if key not in self._bars:
            self._bars[key] = self.add_task(label, total=total, completed=int(completed)), label
        task_id, _ = self._bars[key]
        self.update(task_id, completed=completed, total=total)

    def remove_bar(self, key: object) -> None:
        """Remove the bar of ``key``, if there is one."""
        if key in self._bars:
            task_id, _ = self._bars.pop(key)
            self.remove_task(task_id)


@contextmanager
def show_progress() -> Iterator[None]:
    """Display the progress and the notes that this process reports inside the context."""
    with (
        ProgressBars() as bars,
        progress.capture_progress(partial(bars.update_bar, "process")),
        notes.capture_notes(lambda text: error_console.print(f"Note: {text}")),
    ):
        yield
