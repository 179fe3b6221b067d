"""Distance in pixels between moving points tracked in the prediction and in the truth. Lost points are penalized."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup
from ioi_lightning.evaluation.metrics._point_tracking import (
    check_round_trips,
    detect_points,
    sample_patches,
    track_points,
)
from ioi_lightning.evaluation.metrics._robot_mask import compute_robot_masks, dilate_mask

BETTER = "lower"
DIGITS = 2
NEEDS = Needs(side=16, whole_clip=True, optional_camera=True)
ALSO = {
    "track_error_robot": "The track error of the points on the robot, in pixels.",
    "track_error_scene": "The track error of the points outside the robot, in pixels.",
}

_TRACKING_SIZE = 64
"""Frames are downscaled to this shorter side. All distances below are in pixels at that size."""
_SEGMENT_LENGTH = 16
"""The number of frames after which new points are detected."""
_MIN_DISPLACEMENT = 1.0
"""The true displacement below which a point is static, and is not scored."""
_MIN_SIMILARITY = 0.7
"""The patch similarity below which a point is lost. At 0.85, slightly blurred models rank behind a static frame."""
_LOST_PENALTY = 1.0
"""Added to a lost point's error, which is at least that of a point that never moves."""
_SCENE_MARGIN_COUNT = 2
"""The robot drags points that are next to it along, so scene points must stay this many margins away."""


class _PointErrors(NamedTuple):
    """The result for N points in the T frames that follow the frame in which they were detected."""

    true_tracks: np.ndarray
    """(1 + T, N, 2)."""
    errors: np.ndarray
    """(T, N) in pixels."""
    is_scored: np.ndarray
    """(T, N), whether the point moves in the truth and is tracked there up to this frame."""


def _compute_similarities(patches: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return SSIM's contrast-structure term (T, R, N) between ``patches`` (T, N, D) and ``references`` (R, N, D)."""
    covariances = np.einsum("tnd,rnd->trn", patches, references)
    variance_sums = np.square(patches).sum(-1)[:, None] + np.square(references).sum(-1)
    return 2 * covariances / np.maximum(variance_sums, 1)


def _compare_tracks(truth: np.ndarray, prediction: np.ndarray, points: np.ndarray) -> _PointErrors:
    """Track ``points`` through two videos (1 + T, H, W, 3) whose first frames are equal."""
    true_tracks = track_points(truth, points)
    true_patches = sample_patches(truth, true_tracks)
    is_tracked = np.logical_and.accumulate(check_round_trips(truth, true_tracks))
    displacements = np.linalg.norm(true_tracks[1:] - points, axis=-1)
    is_scored = is_tracked & ((displacements * is_tracked).max(0) >= _MIN_DISPLACEMENT)

    predicted_tracks = track_points(prediction, points)
    distances = np.linalg.norm(predicted_tracks - true_tracks, axis=-1)[1:]
    # The point's appearance in any true frame is accepted, so that a timing error is not also counted as a loss.
    similarities = _compute_similarities(sample_patches(prediction, predicted_tracks)[1:], true_patches)
    is_lost = similarities.max(1) < _MIN_SIMILARITY
    errors = np.where(is_lost, np.maximum(distances, displacements) + _LOST_PENALTY, distances)
    return _PointErrors(true_tracks, errors, is_scored)


def _sample_mask(mask: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """Return the values (T, N) of ``mask`` (T, H, W) at ``tracks`` (T, N, 2)."""
    x, y = np.moveaxis(tracks.round().astype(int), -1, 0)
    return mask[np.arange(len(mask))[:, None], y.clip(0, mask.shape[1] - 1), x.clip(0, mask.shape[2] - 1)]


def _downscale(video: Tensor, scale: float) -> np.ndarray:
    frames = video.cpu().numpy()
    size = round(frames.shape[2] / scale), round(frames.shape[1] / scale)
    resized = np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])
    return (255 * resized).round().astype(np.uint8)


def _compute_region_masks(pair: Pair, setup: Setup) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the masks (1 + T, H, W) of the robot and of the scene, from the last context frame on."""
    initial_mask, future_mask = compute_robot_masks(pair, setup)
    if pair.history is None or initial_mask is None or future_mask is None:
        return None
    robot_mask = torch.cat([initial_mask, future_mask])
    return robot_mask.cpu().numpy(), ~dilate_mask(robot_mask, _SCENE_MARGIN_COUNT).cpu().numpy()


def _score_clip(pair: Pair, setup: Setup) -> dict[str, float]:
    scale = max(1.0, min(pair.truth.shape[1:3]) / _TRACKING_SIZE)
    initial_frame = pair.truth[:1] if pair.history is None or not len(pair.history) else pair.history[-1:]
    truth = np.concatenate([_downscale(initial_frame, scale), _downscale(pair.truth, scale)])
    prediction = _downscale(pair.prediction, scale)
    region_masks = _compute_region_masks(pair, setup)
    errors: dict[str, list[float]] = defaultdict(list)
    for start in range(0, len(prediction), _SEGMENT_LENGTH):
        segment = slice(start, start + _SEGMENT_LENGTH + 1)
        points = detect_points(truth[segment])
        if not len(points):
            continue
        predicted_segment = np.concatenate([truth[start, None], prediction[start : start + _SEGMENT_LENGTH]])
        result = _compare_tracks(truth[segment], predicted_segment, points)
        selections = {"track_error": result.is_scored}
        if region_masks:
            full_size_tracks = (result.true_tracks + 0.5) * scale - 0.5
            is_robot, is_scene = (_sample_mask(mask[segment], full_size_tracks) for mask in region_masks)
            selections["track_error_robot"] = result.is_scored & is_robot[0]
            selections["track_error_scene"] = result.is_scored & np.logical_and.accumulate(is_scene)[1:]
        for column, selection in selections.items():
            errors[column] += result.errors[selection].tolist()
    return {column: scale * float(np.mean(values)) for column, values in errors.items() if values}


def build(setup: Setup) -> Metric:
    """Return the function that computes the mean error over a clip's moving points and frames."""
    return partial(_score_clip, setup=setup)
