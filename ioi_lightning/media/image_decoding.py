"""Converts encoded images, and arrays of any common layout and value range, to uint8 RGB frames."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ioi_lightning.errors import InputError

_CHANNEL_COUNTS = (1, 3, 4)
_SAMPLED_FRAME_COUNT = 16
_RANGE_TOLERANCE = 0.1
"""The fraction of the value range by which a resized or predicted frame may exceed that range."""


def decode_image(content: bytes, location: object) -> Image.Image:
    """Decode an image to RGB and apply its EXIF orientation. ``location`` names it in error messages."""
    image = _load_image(content, location)
    ImageOps.exif_transpose(image, in_place=True)
    if not _has_high_bit_depth(image):
        return image.convert("RGB")
    frame = np.asarray(image)
    value_range = _infer_value_range(frame[None], location) if image.mode == "F" else (0, 65535)
    return Image.fromarray(_convert_to_rgb(frame, value_range, location))


def _load_image(content: bytes, location: object) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content))
        image.load()
    except Image.DecompressionBombError:
        raise InputError(f"{location} exceeds {Image.MAX_IMAGE_PIXELS} pixels. Downscale the image.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{location} is damaged, or in an unknown image format. Save it as PNG or JPEG.") from None
    except OSError, SyntaxError:
        raise InputError(f"{location} contains a damaged image. Copy or download it again.") from None
    if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
        raise InputError(
            f"{location} is an animation, not a single frame. Save it as MP4 or GIF, or as one image per frame."
        )
    return image


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_depth_name(name: str) -> bool:
    """Return whether ``name`` denotes a depth stream: true for ``wrist_depth``, false for ``depth_camera/rgb``."""
    name = name.lower()
    has_color_word = not {"rgb", "color", "colour"}.isdisjoint(re.findall("[a-z]+", name))
    return ("depth" in name or "disparity" in name) and not has_color_word


def is_depth_image(content: bytes) -> bool:
    """Return whether the encoded image has a single channel of more than 8 bits."""
    try:
        return _has_high_bit_depth(Image.open(io.BytesIO(content)))
    except OSError:  # A damaged image is reported when it is decoded.
        return False


def is_depth_array(frames: Any) -> bool:
    """Return whether the array ``frames`` has a single channel and a dtype other than uint8."""
    return count_channels(frames.shape) == 1 and frames.dtype != np.uint8


def count_channels(shape: Sequence[int]) -> int | None:
    """Return the channel count of frames (T, H, W), (T, H, W, C) or (T, C, H, W).

    Returns None for other shapes, such as poses (T, 4, 4).
    """
    dimensions = list(shape[1:])
    channel_count = 1
    if len(dimensions) == 3:
        channel_axis = 2 if dimensions[2] in _CHANNEL_COUNTS else 0
        channel_count = dimensions.pop(channel_axis)
    is_image = len(dimensions) == 2 and channel_count in _CHANNEL_COUNTS and min(dimensions) > max(_CHANNEL_COUNTS)
    return channel_count if is_image else None


def read_array_frames(frames: Any, frame_indices: Sequence[int], location: object) -> Iterator[np.ndarray]:
    """Yield uint8 RGB frames (H, W, 3) from the array ``frames``, which may be on disk.

    The value range is inferred once for the whole array, so that a dark frame is not brightened.
    """
    if count_channels(frames.shape) is None or frames.dtype.kind not in "fiu":
        raise InputError(f"{location} is {frames.dtype} {frames.shape}. Save it as uint8 (frames, height, width, 3).")
    if not len(frame_indices):
        return
    value_range = _infer_value_range(frames, location)
    for index in frame_indices:
        yield _convert_to_rgb(np.asarray(frames[index]), value_range, f"{location}, frame {index},")


def _infer_value_range(frames: Any, location: object) -> tuple[int, int]:
    """Return the values of black and white, from an evenly spaced sample of ``frames``."""
    if frames.dtype == np.uint8:
        return 0, 255
    sample_indices = np.unique(np.linspace(0, len(frames) - 1, _SAMPLED_FRAME_COUNT).astype(int))
    sample = (frames[index] for index in sample_indices)
    extrema = np.array([(np.min(frame), np.max(frame)) for frame in sample], float)
    low = extrema.min()
    high = extrema.max()
    if frames.dtype.kind != "f":
        candidates = [(0, 255)] if high <= 255 else [(0, 65535)]
    else:
        # Standardized values stay within a few units of zero. Their scale is unknown, so they match no candidate.
        candidates = [(0, 1), (-1, 1)] if high < 8 else [(0, 255)]
    for value_range in candidates:
        if _is_within_range(low, high, value_range):
            return value_range
    raise InputError(f"{location} has pixels from {low:.4g} to {high:.4g}. Scale them to [0, 1], or save as uint8.")


def _is_within_range(low: float, high: float, value_range: tuple[int, int]) -> bool:
    black, white = value_range
    margin = _RANGE_TOLERANCE * (white - black)
    return bool(black - margin <= low and high <= white + margin)


def _convert_to_rgb(frame: np.ndarray, value_range: tuple[int, int], location: object) -> np.ndarray:
    if frame.ndim == 2:
        frame = frame[..., None]
    elif frame.shape[2] not in _CHANNEL_COUNTS:
        frame = np.moveaxis(frame, 0, 2)
    if frame.dtype != np.uint8:
        black, white = value_range
        if not _is_within_range(frame.min(), frame.max(), value_range):
            raise InputError(f"{location} has pixels that are NaN or outside [{black}, {white}]. Clip them.")
        scaled = (frame.astype(np.float32) - black) * (255 / (white - black))
        frame = scaled.round().clip(0, 255).astype(np.uint8)
    if frame.shape[2] == 1:
        return frame.repeat(3, 2)
    return np.ascontiguousarray(frame[..., :3])
