"""Load the stored preview videos of a comparison's rows, which all show the same test clips."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from ablations.report.ranking import Leaderboard
from ablations.report.row import Row, get_record, get_setting
from ioi_lightning.evaluation.preview_clips import select_preview_indices
from ioi_lightning.media.visualization import encode_gif, make_frame_labels, make_video_grid

MAX_PLAYER_ARMS = 24
MAX_GIF_ARMS = 7
_MAX_WIDTH = 256
_MAX_TOTAL_PIXELS = 2**26
"""The limit for all predictions of one comparison, which is met by showing fewer clips."""


class RowVideos(NamedTuple):
    """The uint8 videos of one row."""

    prediction: np.ndarray
    """(clips, T, H, W, 3)."""
    error: np.ndarray
    """(clips, T, H, W), the absolute error averaged over RGB."""
    controls: dict[str, np.ndarray]
    """(clips, T, H, W, 3) for each control."""


class ComparisonVideos:
    """The ground truth, and the videos of the first seed of the top rows. At least one row must have finished."""

    def __init__(self, leaderboard: Leaderboard) -> None:
        self.leaderboard = leaderboard
        rows = leaderboard.select_top_rows(MAX_PLAYER_ARMS)
        self._first_run = run = rows[0].first_run
        ground_truth = _downscale(run.load_videos()["truth"])
        pixels_per_clip = math.prod(ground_truth.shape[1:4])
        max_clip_count = max(1, _MAX_TOTAL_PIXELS // (len(rows) * pixels_per_clip))
        self.ground_truth = ground_truth[:max_clip_count]
        """(clips, T, H, W, 3)."""
        self.videos_by_row = {row: _load_row_videos(row, len(self.ground_truth)) for row in rows}
        self.clip_indices = select_preview_indices(run.result.clips)[: len(self.ground_truth)]
        """The index of each clip in the test set."""
        self.context_frames: int = get_setting(get_record(run), "data.history") or 1
        """The number of frames at the start of each clip that are inputs to the model."""

    @property
    def clip_labels(self) -> list[str]:
        """Each clip's task, recording, episode and first frame, as far as they are known."""
        clips = self._first_run.clips
        has_several_recordings = len(set(clips.recording)) > 1
        labels = []
        for index in self.clip_indices:
            recording = clips.recording[index] if has_several_recordings else ""
            start = f" from frame {clips.first_frame[index]}" if clips.first_frame else ""
            fields = [clips.task[index], recording, f"episode {clips.episode[index]}{start}"]
            labels.append(", ".join(filter(None, fields)))
        return labels

    @property
    def frame_labels(self) -> list[str]:
        """A label for each of the T frames."""
        return make_frame_labels(self.ground_truth.shape[1], self.context_frames)

    def render_gif(self) -> bytes:
        """Encode a grid of the ground truth and the predictions of the top ``MAX_GIF_ARMS`` arms."""
        # The trailing space prevents a key collision with an arm named "truth".
        grid_videos = {"truth ": self.ground_truth}
        for row in self.leaderboard.select_top_rows(MAX_GIF_ARMS):
            if not row.is_reference:
                grid_videos[self.leaderboard.comparison.get_label(row)] = self.videos_by_row[row].prediction
        return encode_gif(make_video_grid(grid_videos, self.context_frames))


def _load_row_videos(row: Row, clip_count: int) -> RowVideos:
    arrays = {name: videos[:clip_count] for name, videos in row.first_run.load_videos().items()}
    ground_truth = arrays.pop("truth")
    prediction = arrays.pop("prediction")
    error = _compute_absolute_error(ground_truth, prediction)
    controls = {name: _downscale(videos) for name, videos in arrays.items()}
    return RowVideos(_downscale(prediction), _downscale(error), controls)


def _downscale(videos: np.ndarray) -> np.ndarray:
    """Reduce ``videos`` (clips, T, H, W, ...) by an integer factor, to a width of at most ``_MAX_WIDTH``."""
    factor = math.ceil(videos.shape[3] / _MAX_WIDTH)
    if factor == 1:
        return videos
    return np.array([[np.asarray(Image.fromarray(frame).reduce(factor)) for frame in clip] for clip in videos])


def _compute_absolute_error(ground_truth: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    difference = np.maximum(ground_truth, prediction) - np.minimum(ground_truth, prediction)  # No uint8 underflow.
    return (difference.sum(-1, dtype=np.uint16) // 3).astype(np.uint8)
