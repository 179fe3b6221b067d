"""Write a report's sections as Markdown, LaTeX and one self-contained HTML page."""

import base64
import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2

from experiments.reporting.latex import PREAMBLE, format_latex_table
from experiments.reporting.latex_escaping import escape_latex
from experiments.reporting.markdown import escape_markdown, format_markdown_table
from experiments.reporting.tables import Table
from ioi_lightning.storage.manifest import OutputManifest

REPORT_FILES = ("report.md", "report.tex", "report.html")
_BASE_TEMPLATE = Path(__file__).with_name("page.jinja")

Placement = Literal["leading", "normal", "collapsed", "markdown"]
"""Where a figure appears: before the tables, after them, after them on request in report.html, or only in report.md."""


def encode_data_url(filename: str, content: bytes) -> str:
    """Return ``content`` as a base64 data URL, with the media type that the suffix of ``filename`` implies."""
    media_type = mimetypes.types_map[Path(filename).suffix]
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


class ReportFigure(NamedTuple):
    """An encoded image with its caption."""

    caption: str
    name: str
    """The file name under ``figures/``."""
    content: bytes
    pdf: bytes | None = None
    """The same figure as a PDF, for use in a paper."""
    placement: Placement = "normal"

    @property
    def data_url(self) -> str:
        """The image as a data URL, for embedding in HTML."""
        return encode_data_url(self.name, self.content)

    @property
    def files(self) -> dict[str, bytes]:
        """The content of each file of the figure, by its path relative to the report."""
        files = {f"figures/{self.name}": self.content}
        if self.pdf:
            files[f"figures/{Path(self.name).stem}.pdf"] = self.pdf
        return files


class Section(NamedTuple):
    """The tables and figures of one comparison."""

    name: str
    tag: str
    """An identifier that is unique within the report, for LaTeX labels."""
    tables: list[Table]
    figures: list[ReportFigure]
    finding: tuple[str, ...] = ()
    """One sentence that summarizes the first table, followed by its caveats."""
    settings: str = ""
    """The settings that distinguish the section from others with the same name."""
    notes: tuple[str, ...] = ()
    """Paragraphs on the data and on warnings, which are too long for a caption. They follow the leading tables."""
    leading_table_count: int = 1
    """The number of tables that precede the notes, the videos and the other figures, if there is a finding."""

    @property
    def title(self) -> str:
        """The name, with the distinguishing settings if there are any."""
        return f"{self.name} ({self.settings})" if self.settings else self.name


def write_pages(
    outputs: OutputManifest, sections: Sequence[Section], template: Path = _BASE_TEMPLATE, **context: Any
) -> None:
    """Write ``REPORT_FILES`` and the sections' figures into the directory of ``outputs``.

    Args:
        template: The Jinja template of the HTML page, which may extend ``page.jinja``.
        context: Additional variables for ``template``.
    """
    title = outputs.directory.name
    for section in sections:
        for figure in section.figures:
            for path, content in figure.files.items():
                outputs.write(path, content)
    outputs.write("report.md", _format_markdown_report(title, sections))
    outputs.write("report.tex", _format_latex_report(sections))
    loader = jinja2.FileSystemLoader([template.parent, _BASE_TEMPLATE.parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    html = environment.get_template(template.name).render(title=title, sections=sections, **context)
    outputs.write("report.html", html)


def format_section_header(section: Section, level: int = 2) -> str:
    """Return a Markdown heading of this ``level``, followed by the section's finding with its summary in bold."""
    header = f"{'#' * level} {escape_markdown(section.title)}\n\n"
    if not section.finding:
        return header
    summary, *caveats = map(escape_markdown, section.finding)
    return f"{header}**{summary}**\n\n" + "".join(f"- {caveat}\n" for caveat in caveats)


def _format_markdown_report(title: str, sections: Sequence[Section]) -> str:
    blocks = [f"# {escape_markdown(title)}\n"]
    for section in sections:
        blocks.append(format_section_header(section))
        blocks += [_format_markdown_figure(figure) for figure in section.figures if figure.placement == "leading"]
        blocks += map(format_markdown_table, section.tables[: section.leading_table_count])
        blocks += [f"{escape_markdown(note)}\n" for note in section.notes]
        blocks += map(format_markdown_table, section.tables[section.leading_table_count :])
        blocks += [_format_markdown_figure(figure) for figure in section.figures if figure.placement != "leading"]
    return "\n".join(blocks)


def _format_markdown_figure(figure: ReportFigure) -> str:
    return f"![](figures/{figure.name})\n\n{escape_markdown(figure.caption)}\n"


def _format_latex_report(sections: Sequence[Section]) -> str:
    blocks = [f"% Needs {PREAMBLE}"]
    for section in sections:
        settings_notes = [f"Settings: {section.settings}."] if section.settings else []
        comments = [section.title, *section.finding, *section.notes]
        blocks.append("".join(f"\n% {escape_latex(comment)}" for comment in comments))
        blocks += [format_latex_table(table, section.name, section.tag, settings_notes) for table in section.tables]
    return "\n".join(blocks)
