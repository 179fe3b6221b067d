"""The TensorBoard run ``comparison``: each study's tables and video, and the columns of the HParams tab."""

import time
from collections.abc import Iterator, Mapping, Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ablations.report.row import get_record
from experiments.reporting.markdown import escape_markdown, format_markdown_grid, format_markdown_notes
from experiments.reporting.pages import Section, format_section_header
from experiments.reporting.tables import Table
from experiments.runs.directory import RunDirectory
from experiments.runs.hparams import build_hparams_summary
from ioi_lightning.media.visualization import make_gif_summary
from ioi_lightning.storage.manifest import OutputManifest

_EVENT_FILE_PREFIX = "runs/comparison/events.out.tfevents."
_MAX_VALUE_COLUMNS = 5
"""The number of columns, besides the name columns, that fit in the Text tab on a laptop screen."""


def write_tensorboard_run(
    manifest: OutputManifest,
    sections: Sequence[Section],
    gifs: Mapping[str, bytes],
    runs: Sequence[RunDirectory],
    metrics: Sequence[str],
) -> None:
    """Write a new event file, and delete those of earlier reports.

    Args:
        manifest: The manifest of the output directory. Event files that it does not list are kept.
        sections: The report's sections, for the Text tab.
        gifs: Encoded GIFs by section tag, for the Images tab.
        runs: The runs whose differing settings become HParams columns.
        metrics: The metrics that become HParams columns.
    """
    summaries = [text_pb(f"{section.tag}/table", _format_section(section)) for section in sections]
    summaries += [make_gif_summary(f"{tag}/video", content) for tag, content in gifs.items()]
    arm_records = [record for record in map(get_record, runs) if not record.reference]
    summaries.append(build_hparams_summary(arm_records, metrics))
    stale_files = [name for name in manifest.list_unmodified() if name.startswith(_EVENT_FILE_PREFIX)]
    with manifest.atomic_write(f"{_EVENT_FILE_PREFIX}{time.time_ns()}.ioi") as file, file.open("wb") as stream:
        writer = RecordWriter(stream)
        writer.write(Event(file_version="brain.Event:2", wall_time=time.time()).SerializeToString())
        for summary in summaries:
            writer.write(Event(summary=summary, wall_time=time.time()).SerializeToString())
    for name in stale_files:
        (manifest.directory / name).unlink()


def _format_section(section: Section) -> str:
    paragraphs = [format_section_header(section, level=4)]
    for table in section.tables:
        grids = [format_markdown_grid(subtable, "\N{NO-BREAK SPACE}") for subtable in _split_columns(table)]
        paragraphs.append(f"#### {escape_markdown(table.title)}")
        paragraphs.append("\n\nContinued:\n\n".join(grids))
        paragraphs += format_markdown_notes(table)
    return "\n\n".join([*paragraphs, *map(escape_markdown, section.notes)])


def _split_columns(table: Table) -> Iterator[Table]:
    """Yield tables of at most ``_MAX_VALUE_COLUMNS`` value columns, each with the name columns."""
    name_count = table.name_column_count
    cells = table.cells
    for start in range(name_count, len(table.header), _MAX_VALUE_COLUMNS):
        stop = start + _MAX_VALUE_COLUMNS
        header = [*table.header[:name_count], *table.header[start:stop]]
        rows = [row[:name_count] + row[start:stop] for row in cells]
        yield table._replace(header=header, rows=rows[: len(table.rows)], reference_rows=rows[len(table.rows) :])
