"""The data for the video player in study.jinja. Videos are sprite sheets, so that all step through frames together."""

import io
import math
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image

from ablations.report.ranking import Ranking
from ablations.report.row import Row
from ablations.report.videos import MAX_PLAYER_ARMS, ComparisonVideos
from experiments.reporting.pages import encode_data_url

_MAX_LOSSLESS_PIXELS = 128 * 128
"""Frames with more pixels are encoded as JPEG, to limit the size of the page."""
_COLORMAP_MAX_ERROR = 128
_INITIAL_ARM_COUNT = 12


class SpriteSheet(NamedTuple):
    """An image with one row per clip and one column per frame."""

    url: str
    frame_width: int
    frame_height: int


class Tile(NamedTuple):
    """The videos of one table row."""

    label: str
    color: str
    is_reference: bool
    is_selected: bool
    """Whether the tile is visible when the page opens."""
    prediction: SpriteSheet
    error: SpriteSheet
    controls: dict[str, SpriteSheet]
    scores: list[list[str]]
    """The formatted metric value of each clip and frame."""


class Player(NamedTuple):
    """The video player of one section."""

    clip_labels: list[str]
    frame_labels: list[str]
    ground_truth: SpriteSheet
    tiles: list[Tile]
    caption: str


def build_player(videos: ComparisonVideos) -> Player:
    """Encode ``videos`` as sprite sheets, with the values of the first per-frame metric."""
    comparison = videos.leaderboard.comparison
    ranking = _find_per_frame_ranking(videos)
    selected_rows = videos.leaderboard.select_top_rows(_INITIAL_ARM_COUNT)
    tiles = [
        Tile(
            label=comparison.get_label(row),
            color=comparison.get_color(row),
            is_reference=row.is_reference,
            is_selected=row in selected_rows,
            prediction=_encode_sprite_sheet(row_videos.prediction),
            error=_encode_sprite_sheet(row_videos.error),
            controls={name: _encode_sprite_sheet(control) for name, control in row_videos.controls.items()},
            scores=_format_frame_scores(videos, row, ranking) if ranking else [],
        )
        for row, row_videos in videos.videos_by_row.items()
    ]
    caption = "The clips are evenly spaced over the test set, and each arm is shown at its first seed."
    if ranking:
        caption += f" The number above a video is the {ranking.header.title} of that frame."
    caption += " The absolute error is black at zero, and pale yellow at half the pixel range or more."
    if not _is_lossless(videos.ground_truth):
        caption += " These frames are JPEG-compressed; each run's videos.npz has the originals."
    caption += videos.leaderboard.describe_truncation(MAX_PLAYER_ARMS)
    return Player(videos.clip_labels, videos.frame_labels, _encode_sprite_sheet(videos.ground_truth), tiles, caption)


def _is_lossless(videos: np.ndarray) -> bool:
    height, width = videos.shape[2:4]
    return height * width <= _MAX_LOSSLESS_PIXELS


def _encode_sprite_sheet(videos: np.ndarray) -> SpriteSheet:
    """Encode RGB videos (clips, T, H, W, 3), or error maps (clips, T, H, W), to which a colormap is applied."""
    height, width = videos.shape[2:4]
    image = Image.fromarray(np.concatenate([np.concatenate(clip, axis=1) for clip in videos]))
    if videos.ndim == 4:
        palette = matplotlib.colormaps["inferno"](np.arange(256) / _COLORMAP_MAX_ERROR, bytes=True)
        image.putpalette(palette[:, :3].tobytes())
    buffer = io.BytesIO()
    if _is_lossless(videos):
        image.save(buffer, "PNG", compress_level=2)
        return SpriteSheet(encode_data_url("sheet.png", buffer.getvalue()), width, height)
    image.convert("RGB").save(buffer, "JPEG", quality=90)
    return SpriteSheet(encode_data_url("sheet.jpg", buffer.getvalue()), width, height)


def _find_per_frame_ranking(videos: ComparisonVideos) -> Ranking | None:
    """Return the ranking of the first metric that has a value for each predicted frame."""
    predicted_frame_count = videos.ground_truth.shape[1] - videos.context_frames
    first_row = next(iter(videos.videos_by_row))
    for ranking in videos.leaderboard.rankings.values():
        values = first_row.get_frame_values(ranking.metric)
        if values is not None and values.shape[2] == predicted_frame_count:
            return ranking
    return None


def _format_frame_scores(videos: ComparisonVideos, row: Row, ranking: Ranking) -> list[list[str]]:
    """Format the first seed's value for each clip and frame. Context frames and NaN values are blank."""
    values = row.get_frame_values(ranking.metric)
    if values is None:
        return []
    scores = []
    for clip_index in videos.clip_indices:
        frame_values = [math.nan] * videos.context_frames + values[0, clip_index].tolist()
        scores.append(["" if math.isnan(value) else f"{value:.{ranking.decimal_places}f}" for value in frame_values])
    return scores
