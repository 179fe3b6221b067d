"""Sparse point tracking by pyramidal Lucas-Kanade. Videos are (T, H, W, 3) uint8, and points are (x, y) in pixels."""

import itertools

import cv2
import numpy as np

_WINDOW_SIZE = 8
_PYRAMID_LEVELS = 2
_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
_MAX_POINTS = 64
_MIN_POINT_DISTANCE_FRACTION = 1 / 24
_CORNER_QUALITY = 0.01
_CHANGE_THRESHOLD = 20
"""The change of an 8-bit gray level above which a pixel is a candidate for tracking."""
_MAX_ROUND_TRIP_ERROR = 0.5
"""The limit, in pixels, of the forward-backward error of one step."""


def detect_points(video: np.ndarray) -> np.ndarray:
    """Return Shi-Tomasi corners (N, 2) of the first frame, among the pixels that change in a later frame."""
    gray = np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in video])
    is_changing = np.abs(gray.astype(np.int16) - gray[0]).max(0) > _CHANGE_THRESHOLD
    min_distance = _MIN_POINT_DISTANCE_FRACTION * min(is_changing.shape)
    corners = cv2.goodFeaturesToTrack(
        gray[0], _MAX_POINTS, _CORNER_QUALITY, min_distance, mask=is_changing.astype(np.uint8), blockSize=2
    )
    return np.empty((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)


def track_points(video: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the positions (T, N, 2) of the first frame's ``points``. A point stays in place where a step fails."""
    positions = [points]
    for source, target in itertools.pairwise(video):
        positions.append(_track_step(source, target, positions[-1]))
    return np.stack(positions)


def check_round_trips(video: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """Return whether each step (T - 1, N) of ``tracks`` ends in the frame, and is undone by tracking backward."""
    height, width = video.shape[1:3]
    returned = np.stack([_track_step(video[t], video[t - 1], tracks[t]) for t in range(1, len(video))])
    is_inside = ((tracks[1:] >= 0) & (tracks[1:] <= (width - 1, height - 1))).all(-1)
    return is_inside & (np.linalg.norm(returned - tracks[:-1], axis=-1) < _MAX_ROUND_TRIP_ERROR)


def sample_patches(video: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """Return the window around each position of ``tracks``, minus its mean color, flattened to (T, N, D)."""
    offsets = np.arange(_WINDOW_SIZE, dtype=np.float32) - (_WINDOW_SIZE - 1) / 2
    grid = np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2)
    patches = np.stack([
        cv2.remap(frame, points[:, None] + grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for frame, points in zip(video, tracks)
    ]).astype(np.float32)  # fmt: skip
    mean_colors = np.full((1, len(grid)), 1 / len(grid), np.float32) @ patches
    return (patches - mean_colors).reshape(*tracks.shape[:2], -1)


def _track_step(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> np.ndarray:
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        points,
        None,
        winSize=(_WINDOW_SIZE, _WINDOW_SIZE),
        maxLevel=_PYRAMID_LEVELS,
        criteria=_STOP_CRITERIA,
    )
    return np.where(status, moved, points)
