"""Reports the PSNR of rollouts as a function of the chunk index, as a CSV file, a plot and a table."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.reporting.plots import plot_confidence_band, render_png
from experiments.reporting.spreadsheet import format_csv
from experiments.reporting.statistics import JackknifeSample
from experiments.reporting.tables import Table, TableCell, format_mean_cell
from ioi_lightning.storage.manifest import OutputManifest

ERRORS_FILE = "errors.csv"
PLOT_FILE = "errors.png"
_METRICS = ("psnr", "psnr_robot", "psnr_objects")
_DECIMAL_PLACES = 2
_MAX_TABLE_ROWS = 12
_MAX_PLOT_POINTS = 400
_MAX_MARKERS = 49


def write_drift_report(outputs: OutputManifest, rows: Sequence[dict[str, Any]]) -> Table:
    """Write ``ERRORS_FILE`` and ``PLOT_FILE``, and return a table of the means over episodes.

    Args:
        rows: Each has the keys ``episode``, ``chunk`` (from 1) and ``prediction`` (the method), and one per metric.
    """
    outputs.write(ERRORS_FILE, format_csv(rows))
    curves = _ErrorCurves(rows)
    outputs.write(PLOT_FILE, _plot_curves(curves))
    return _build_table(curves)


class _ErrorCurves:
    """The episodes' scores, indexed by (metric, prediction method, chunk index)."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self.metrics = [metric for metric in _METRICS if any(metric in row for row in rows)]
        self.methods = list(dict.fromkeys(row["prediction"] for row in rows))
        self._last_chunk_index = max(row["chunk"] for row in rows)
        self.scores: dict[tuple[str, str, int], dict[str, float]] = defaultdict(dict)
        for row, metric in product(rows, self.metrics):
            if metric in row:
                self.scores[metric, row["prediction"], row["chunk"]][row["episode"]] = row[metric]

    def get_sample(self, metric: str, method: str, chunk_index: int) -> JackknifeSample:
        scores_by_episode = self.scores[metric, method, chunk_index]
        return JackknifeSample.from_clips(np.array([list(scores_by_episode.values())]), list(scores_by_episode))

    def select_chunk_indices(self, max_count: int) -> list[int]:
        """Return at most ``max_count`` evenly spaced chunk indices, including the first and the last."""
        return np.unique(np.linspace(1, self._last_chunk_index, max_count).round().astype(int)).tolist()


def _plot_curves(curves: _ErrorCurves) -> bytes:
    figure = Figure((4 * len(curves.metrics), 3.2), layout="constrained")
    candidate_indices = curves.select_chunk_indices(_MAX_PLOT_POINTS)
    for metric, axes in zip(curves.metrics, figure.subplots(1, len(curves.metrics), squeeze=False)[0]):
        for method in curves.methods:
            chunk_indices = [index for index in candidate_indices if (metric, method, index) in curves.scores]
            samples = [curves.get_sample(metric, method, index) for index in chunk_indices]
            marker = "." if len(chunk_indices) <= _MAX_MARKERS else None
            plot_confidence_band(axes, chunk_indices, samples, label=method, marker=marker)
        axes.set(xlabel="chunk", ylabel=f"{metric}, dB")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    return render_png(figure, axes)


def _build_table(curves: _ErrorCurves) -> Table:
    autoregressive, teacher_forced = curves.methods[:2]
    columns = list(product(curves.metrics, (autoregressive, teacher_forced)))
    rows = []
    for chunk_index in curves.select_chunk_indices(_MAX_TABLE_ROWS):
        episode_count = len(curves.scores["psnr", autoregressive, chunk_index])
        row: list[str | TableCell] = [str(chunk_index), str(episode_count)]
        for metric, method in columns:
            if (metric, method, chunk_index) in curves.scores:
                row.append(format_mean_cell(curves.get_sample(metric, method, chunk_index), _DECIMAL_PLACES))
            else:
                row.append("")
        rows.append(row)
    header = ["chunk", "episodes", *(metric if method == autoregressive else method for metric, method in columns)]
    note = "restarted: the same model with the true history before each chunk (teacher forcing). The gap is the drift."
    if "psnr_objects" in curves.metrics:
        note += " Here psnr_objects covers both moving and static objects."
    return Table("Error over time", header, rows, note)
