"""The Matplotlib style, renderers and confidence bands that all report plots share."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text

from experiments.reporting.statistics import JackknifeSample

_PAPER_STYLE: Any = {
    "text.parse_math": False,  # a name that contains two dollar signs must not be parsed as math
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "ioi",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e6ea",
    "legend.frameon": False,
}


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Apply the style of publication figures within the context."""
    with matplotlib.rc_context(_PAPER_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders SVG text with its own fonts
        yield


def render_svg_and_pdf(figure: Figure) -> tuple[bytes, bytes]:
    """Render ``figure`` in both formats. Timestamps are omitted, so equal figures give identical files."""
    bbox = figure.get_tightbbox().padded(0.05)
    svg = io.BytesIO()
    pdf = io.BytesIO()
    figure.savefig(svg, format="svg", bbox_inches=bbox, metadata={"Date": None})
    # Draw the PDF's text as paths: publishers reject Type 3 fonts, and embedding another type takes 0.5 s.
    for text in figure.findobj(Text):
        text.set_path_effects([Normal()])
    figure.savefig(pdf, format="pdf", bbox_inches=bbox, metadata={"CreationDate": None})
    return svg.getvalue(), pdf.getvalue()


def render_png(figure: Figure, axes: Any) -> bytes:
    """Add a grid and a legend to ``axes``, and render ``figure`` as a PNG."""
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, bbox_inches="tight")
    return buffer.getvalue()


def plot_confidence_band(axes: Any, xs: Sequence[float], samples: Sequence[JackknifeSample], **style: Any) -> None:
    """Plot the means of ``samples`` against ``xs`` with a shaded 95% interval. ``style`` is passed to ``plot``."""
    means, half_widths = np.array([(sample.mean, sample.compute_half_width()) for sample in samples]).T
    (line,) = axes.plot(xs, means, **style)
    axes.fill_between(xs, means - half_widths, means + half_widths, color=line.get_color(), alpha=0.12, linewidth=0)
