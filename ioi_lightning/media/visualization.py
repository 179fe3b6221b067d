"""Tiles labelled videos, plots signals as video, and encodes GIFs for TensorBoard and browsers."""

import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_MIN_TILE_WIDTH = 128
_PADDING = 2
_FONT_SIZE = 12
_MIN_FONT_SIZE = 9
_MAX_LABEL_LINE_LENGTH = 12
_LABEL_HEIGHT_RATIO = 0.3
"""The approximate height of a tile's label, relative to its frame."""
_ROW_GAP_RATIO = 0.8
"""The gap between the rows of a grid, relative to the font size."""
_CURSOR_COLOR = (213, 94, 0)
# TensorBoard scales an image down to fit this many pixels.
_CARD_WIDTH = 320
_CARD_HEIGHT = 215


@cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans, because Pillow's default font has no Greek letters or mathematical symbols."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", font_size)


def _fit_font_size(text: str, width: int, max_font_size: int) -> int:
    """Return the largest font size at which every line of ``text`` fits ``width``, but at least the minimum size."""
    text_width = max(_load_font(max_font_size).getlength(line) for line in text.split("\n"))
    font_size = int(max_font_size * (width - 2 * _PADDING) / max(text_width, 1))
    return max(_MIN_FONT_SIZE, min(max_font_size, font_size))


def _render_label(text: str, width: int, font_size: int, line_count: int) -> np.ndarray:
    line_height = 2 * math.ceil(0.65 * font_size)  # Video encoders require an even height.
    label = Image.new("RGB", (width, line_height * line_count), "white")
    lines = text.split("\n")
    for line_index, line in enumerate(lines, line_count - len(lines)):  # The last line adjoins the video.
        ImageDraw.Draw(label).text((_PADDING, line_index * line_height), line, "black", _load_font(font_size))
    return np.asarray(label)


def _upscale_video(video: np.ndarray, min_width: int) -> np.ndarray:
    scale = math.ceil(min_width / video.shape[2])
    return video.repeat(scale, 1).repeat(scale, 2)


def _make_tiles(names: Sequence[str], videos: Sequence[np.ndarray], max_font_size: int) -> list[np.ndarray]:
    """Return each video with its name above it and white padding on its right."""
    line_count = 1 + max(name.count("\n") for name in names)
    font_size = min(_fit_font_size(name, video.shape[2], max_font_size) for name, video in zip(names, videos))
    tiles = []
    for name, video in zip(names, videos):
        label = _render_label(name, video.shape[2], font_size, line_count)
        labels = np.broadcast_to(label, (len(video), *label.shape))
        tile = np.concatenate([labels, video], 1)
        tiles.append(np.pad(tile, ((0, 0), (0, 0), (0, _PADDING), (0, 0)), constant_values=255))
    return tiles


def tile_side_by_side(columns: Mapping[str, Sequence[np.ndarray]], min_width: int = _MIN_TILE_WIDTH) -> np.ndarray:
    """Return one video with a labelled column for each key of ``columns``, and a row for each clip (T, H, W, 3).

    Clips are upscaled by the smallest integer factor that makes them at least ``min_width`` pixels wide.
    """
    videos = [_upscale_video(np.concatenate(clips, 1), min_width) for clips in columns.values()]
    return np.concatenate(_make_tiles(list(columns), videos, _FONT_SIZE), 2)


def make_frame_labels(frame_count: int, context_frame_count: int) -> list[str]:
    """Return a label for each frame of a clip that consists of context frames followed by future frames."""
    future_count = frame_count - context_frame_count
    future_labels = [f"{step} of {future_count} ahead" for step in range(1, future_count + 1)]
    return ["context"] * context_frame_count + future_labels


def _wrap_label(name: str) -> str:
    """Break ``name`` into lines after underscores and at spaces."""
    lines = [""]
    for word in re.findall(r"[^ _]*_|[^ _]+ ?", name):
        if lines[-1] and len((lines[-1] + word).strip()) > _MAX_LABEL_LINE_LENGTH:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.strip() for line in lines)


def make_video_grid(videos: Mapping[str, np.ndarray], context_frame_count: int) -> np.ndarray:
    """Arrange labelled videos in the grid that is largest on a TensorBoard card.

    Args:
        videos: Arrays (clips, T, H, W, 3) by label.
        context_frame_count: The number of context frames at the start of each clip.

    Returns:
        A video (clips * T, height, width, 3) that plays the clips consecutively, with a caption on each frame.
    """
    clip_count, frame_count = next(iter(videos.values())).shape[:2]
    upscaled_videos = [_upscale_video(np.concatenate(clips), _MIN_TILE_WIDTH) for clips in videos.values()]
    height, width = upscaled_videos[0].shape[1:3]

    def compute_downscale_factor(column_count: int) -> float:
        row_count = math.ceil(len(videos) / column_count)
        return max(column_count * width / _CARD_WIDTH, row_count * height * (1 + _LABEL_HEIGHT_RATIO) / _CARD_HEIGHT)

    column_count = min(range(1, len(videos) + 1), key=compute_downscale_factor)
    font_size = math.ceil(_FONT_SIZE * compute_downscale_factor(column_count))
    tiles = _make_tiles([_wrap_label(name) for name in videos], upscaled_videos, font_size)
    blank_tile_count = -len(tiles) % column_count
    tiles += [np.full_like(tiles[0], 255)] * blank_tile_count
    # Padding above each row keeps its labels closer to their own frames than to those above.
    row_padding = (0, 0), (2 * math.ceil(_ROW_GAP_RATIO * font_size / 2), 0), (0, 0), (0, 0)
    rows = [np.concatenate(row, 2) for row in batched(tiles, column_count, strict=True)]
    grid = np.concatenate([np.pad(row, row_padding, constant_values=255) for row in rows], 1)

    frame_labels = make_frame_labels(frame_count, context_frame_count)
    captions = [f"Clip {index + 1} of {clip_count}, {label}" for index in range(clip_count) for label in frame_labels]
    caption_font_size = _fit_font_size(captions[-1], grid.shape[2], font_size)
    caption_images = np.stack([_render_label(caption, grid.shape[2], caption_font_size, 1) for caption in captions])
    return np.concatenate([caption_images, grid], 1)


def plot_signals(signals: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Render ``signals`` (T, channels) as a video of stacked line plots, with a cursor at the current frame.

    Each channel is scaled to its own range. The video has the size to which ``tile_side_by_side`` upscales frames of
    ``frame_size`` (height, width).
    """
    scale = math.ceil(_MIN_TILE_WIDTH / frame_size[1])
    height = scale * frame_size[0]
    width = scale * frame_size[1]
    frame_count, channel_count = signals.shape
    ranges = np.ptp(signals, axis=0)
    # The lower bound keeps rounding noise in a constant channel from filling its plot.
    ranges = np.maximum(ranges, max(0.05 * ranges.max(), 1e-6))
    centers = (signals.max(0) + signals.min(0)) / 2
    x = np.linspace(_PADDING, width - 1 - _PADDING, frame_count)
    y = (np.arange(channel_count) + 0.5 - 0.8 * (signals - centers) / ranges) * height / channel_count
    plot = Image.new("RGB", (width, height), "whitesmoke")
    for channel_y in y.T:
        ImageDraw.Draw(plot).line(list(zip(x, channel_y)), "darkslategray", width // _MIN_TILE_WIDTH)
    video = np.stack([np.asarray(plot)] * frame_count)
    video[np.arange(frame_count), :, x.round().astype(int)] = _CURSOR_COLOR
    return video


def encode_gif(video: Iterable[np.ndarray], fps: float = 5) -> bytes:
    """Encode uint8 RGB frames (H, W, 3) as a looping GIF."""
    images = [Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in video]
    buffer = io.BytesIO()
    images[0].save(buffer, "GIF", save_all=True, append_images=images[1:], duration=1000 / fps, loop=0, optimize=False)
    return buffer.getvalue()


def make_gif_summary(tag: str, video: np.ndarray | bytes) -> Any:
    """Return a TensorBoard image summary of ``video``, which is frames (T, H, W, 3) or an encoded GIF.

    torch's ``add_video`` requires an old version of moviepy, and logs nothing without it.
    """
    from tensorboard.compat.proto.summary_pb2 import Summary

    content = video if isinstance(video, bytes) else encode_gif(video)
    width, height = Image.open(io.BytesIO(content)).size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=content)
    return Summary(value=[Summary.Value(tag=tag, image=image)])
