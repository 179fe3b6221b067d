"""Derives the settings that ``data.auto`` lists from the recordings' frame rate, length and aspect ratio."""

import math
from collections.abc import Callable
from itertools import product
from statistics import median

from ioi_lightning.config.settings import MAX_SIDE, DataSettings
from ioi_lightning.recordings.concat_source import ConcatSource

TARGET_FPS = 10
TARGET_CLIP_COUNT = 4000
_MIN_SIDE = 16
_ASPECT_ERROR_WEIGHT = 8
"""The cost of a relative error in the aspect ratio, compared with the same error in the pixel count."""
_PROBE_SIZE = (840, 840)
"""840 is divisible by every camera count from 1 to 8."""


def resolve_auto_settings(
    data: DataSettings, size_multiple: int, open_source: Callable[[DataSettings], ConcatSource]
) -> DataSettings:
    """Return ``data`` with a value for each setting in ``data.auto``, and with ``data.auto`` empty.

    Args:
        size_multiple: The frame height and width must be multiples of it.
        open_source: Opens the episodes for given settings. It is called only if there is a setting to derive.
    """
    auto_keys = set(() if data.is_simulated else data.auto)
    data = data.replace(auto=())
    if not auto_keys:
        return data
    source = open_source(data.replace(size=_PROBE_SIZE))
    episodes = source.episodes[: source.main_episode_count]
    frame_rates = [episode.fps for episode in episodes if episode.fps]
    frame_stride = data.frame_stride
    if "frame_stride" in auto_keys and frame_rates:
        frame_stride = max(1, round(median(frame_rates) * data.frame_stride / TARGET_FPS))
    changes: dict[str, object] = {"frame_stride": frame_stride}
    if "clip_stride" in auto_keys:
        frame_count = sum(episode.frame_count for episode in episodes) * data.frame_stride // frame_stride
        changes["clip_stride"] = min(data.clip_stride, max(1, frame_count // TARGET_CLIP_COUNT))
    if "size" in auto_keys:
        recordings = source.sources[: len(data.resolve_recordings(data.path))]
        aspect_ratio = median(recording.aspect_ratio for recording in recordings if recording.episodes)
        changes["size"] = find_nearest_size(aspect_ratio, math.prod(data.size), size_multiple, len(source.cameras))
    return data.replace(**changes)


def find_nearest_size(
    aspect_ratio: float, pixel_count: int, size_multiple: int, camera_count: int = 1
) -> tuple[int, int]:
    """Return the (height, width) nearest to ``aspect_ratio`` and ``pixel_count``, with no more pixels if possible.

    Args:
        aspect_ratio: Width divided by height.
        size_multiple: Both sides are multiples of it.
        camera_count: The width is also a multiple of it, since cameras are tiled horizontally.
    """

    def compute_cost(size: tuple[int, int]) -> tuple[bool, float]:
        height, width = size
        aspect_error = abs(math.log(width / height / aspect_ratio))
        area_error = abs(math.log(height * width / pixel_count))
        return height * width > pixel_count, _ASPECT_ERROR_WEIGHT * aspect_error + area_error

    heights = [side for side in range(size_multiple, MAX_SIDE + 1, size_multiple) if side >= _MIN_SIDE]
    widths = [side for side in heights if side % camera_count == 0]
    return min(product(heights, widths), key=compute_cost)
