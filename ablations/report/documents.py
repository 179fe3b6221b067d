"""Write the report as Markdown, LaTeX, a self-contained HTML page and a TensorBoard run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ablations.report import FIGURE_PATTERN
from ablations.report.player import build_player
from ablations.report.plots import render_plots
from ablations.report.ranking import Leaderboard
from ablations.report.tensorboard_run import write_tensorboard_run
from ablations.report.videos import MAX_GIF_ARMS, ComparisonVideos
from experiments.reporting.pages import ReportFigure, Section, write_pages
from experiments.runs.directory import RunDirectory
from ioi_lightning.storage.manifest import OutputManifest

_TEMPLATE = Path(__file__).with_name("study.jinja")


def write_documents(
    manifest: OutputManifest,
    sections: Sequence[Section],
    leaderboards: Mapping[str, Leaderboard],
    runs: Sequence[RunDirectory],
) -> None:
    """Add the figures and videos to ``sections``, and write all documents.

    Args:
        leaderboards: The leaderboard of each section, by its tag.
        runs: The runs that determine TensorBoard's HParams columns.
    """
    players = {}
    gifs = {}
    overview_variants: set[str] = set()
    for section in sections:
        tag = section.tag
        leaderboard = leaderboards[tag]
        section.figures.extend(render_plots(leaderboard, tag))
        if not leaderboard.comparison.arm_rows:
            continue
        videos = ComparisonVideos(leaderboard)
        variants = {row.variant for row in videos.videos_by_row}
        if not variants <= overview_variants:
            players[tag] = build_player(videos)
        if leaderboard.comparison.merged_comparisons:
            overview_variants |= variants
        gifs[tag] = videos.render_gif()
        caption = "The ground truth and each arm's prediction on test clips."
        caption += leaderboard.describe_truncation(MAX_GIF_ARMS)
        section.figures.append(ReportFigure(caption, f"{tag}.gif", gifs[tag], placement="markdown"))
    write_pages(manifest, sections, _TEMPLATE, players=players)
    _remove_stale_figures(manifest, sections)
    metrics = dict.fromkeys(metric for leaderboard in leaderboards.values() for metric in leaderboard.rankings)
    write_tensorboard_run(manifest, sections, gifs, runs, list(metrics))


def _remove_stale_figures(manifest: OutputManifest, sections: Sequence[Section]) -> None:
    """Delete the unedited figures of earlier reports, so that outdated results are not used by mistake."""
    current_names = {name for section in sections for figure in section.figures for name in figure.files}
    for file in manifest.directory.glob(FIGURE_PATTERN):
        name = file.relative_to(manifest.directory).as_posix()
        if name not in current_names and manifest.is_unmodified(name):
            file.unlink()
