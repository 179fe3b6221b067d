"""Feature tracking: Shi-Tomasi corners and pyramidal Lucas-Kanade optical flow, with a forward-backward check."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

TRACK_LENGTH = 5
"""The number of points that are stored for each track."""
_MIN_FRAMES = 3
_MAX_FRAMES = 16
_MIN_EXTENT = 6.0
_MAX_EXTENT = 60.0
_MAX_ACTIVE_CORNERS = 250
_MIN_CORNER_DISTANCE = 4
_MOTION_THRESHOLD = 5
"""Corners are detected only where consecutive frames differ by more than this many grey levels."""
_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 0.02)


@dataclass(frozen=True)
class Tracks:
    """N tracks, each sampled at ``TRACK_LENGTH`` evenly spaced frames. A shorter track repeats frames."""

    frames: np.ndarray
    """(N, TRACK_LENGTH) frame indices."""
    pixels: np.ndarray
    """(N, TRACK_LENGTH, 2) coordinates, with the first pixel's center at (0.5, 0.5)."""
    corner_ids: np.ndarray
    """(N,) the tracked corner. A long trajectory is split into several tracks, because drift grows with length."""

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, indices: np.ndarray) -> Tracks:
        return Tracks(self.frames[indices], self.pixels[indices], self.corner_ids[indices])

    @property
    def extent(self) -> np.ndarray:
        """(N,) diagonal of each track's bounding box, in pixels."""
        return np.linalg.norm(np.ptp(self.pixels, axis=1), axis=-1)

    def subsample(self, max_count: int) -> Tracks:
        """Return a reproducible random subset of at most ``max_count`` tracks."""
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:max_count])]

    @classmethod
    def concatenate(cls, tracks_by_clip: Sequence[Tracks], frame_counts: Sequence[int]) -> Tracks:
        """Merge the tracks of clips with ``frame_counts`` frames, numbering frames and corners consecutively."""
        frame_offsets = np.cumsum([0, *frame_counts])
        id_offsets = np.cumsum([0, *(tracks.corner_ids.max(initial=0) + 1 for tracks in tracks_by_clip)])
        return cls(
            np.concatenate([tracks.frames + offset for tracks, offset in zip(tracks_by_clip, frame_offsets)]),
            np.concatenate([tracks.pixels for tracks in tracks_by_clip]),
            np.concatenate([tracks.corner_ids + offset for tracks, offset in zip(tracks_by_clip, id_offsets)]),
        )


class _Trajectory(NamedTuple):
    first_frame: int
    points: list[np.ndarray]


def track_corners(grey_frames: Sequence[np.ndarray]) -> Tracks:
    """Return the tracks of the corners that move in ``grey_frames``, which are (H, W) uint8."""
    trajectories: list[_Trajectory] = []
    active: list[_Trajectory] = []
    for frame, (before, after) in enumerate(pairwise(grey_frames)):
        corners = _detect_corners(before, after, [trajectory.points[-1] for trajectory in active])
        started = [_Trajectory(frame, [corner]) for corner in corners]
        trajectories += started
        active += started
        if not active:
            continue
        points, is_valid = _track_points(before, after, np.array([trajectory.points[-1] for trajectory in active]))
        active = [active[index] for index in np.flatnonzero(is_valid)]
        for trajectory, point in zip(active, points[is_valid]):
            trajectory.points.append(point)
        # Background corners would fill the active set, and be dragged along when the robot passes them.
        active = [trajectory for trajectory in active if not _is_stationary(trajectory.points)]
    return _split_trajectories(trajectories)


def _detect_corners(before: np.ndarray, after: np.ndarray, active_points: list[np.ndarray]) -> np.ndarray:
    """Return (N, 2) corners of ``before`` that are in moving regions and not near ``active_points``."""
    mask = (cv2.blur(cv2.absdiff(before, after), (3, 3)) > _MOTION_THRESHOLD).astype(np.uint8)
    for x, y in active_points:
        cv2.circle(mask, (round(x), round(y)), _MIN_CORNER_DISTANCE, (0,), -1)
    max_count = _MAX_ACTIVE_CORNERS - len(active_points)
    corners = None
    if max_count > 0:
        corners = cv2.goodFeaturesToTrack(before, max_count, 0.01, _MIN_CORNER_DISTANCE, mask=mask)
    return np.empty((0, 2), np.float32) if corners is None else corners.reshape(-1, 2)


def _track_points(before: np.ndarray, after: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of ``points`` in ``after``, and a mask of those that pass the forward-backward check."""
    forward = _compute_flow(before, after, points)
    backward = _compute_flow(after, before, forward)
    distances = np.linalg.norm(forward - points, axis=1)
    is_consistent = np.linalg.norm(backward - points, axis=1) < 0.5 + 0.05 * distances
    is_inside = ((forward >= 2) & (forward <= np.array(before.shape[::-1]) - 3)).all(1)
    return forward, is_consistent & is_inside


def _compute_flow(before: np.ndarray, after: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the positions of ``points`` in ``after``. Lost points are placed outside the image."""
    next_points, status, _ = cv2.calcOpticalFlowPyrLK(
        before, after, points, points.copy(), winSize=(9, 9), maxLevel=3, criteria=_TERMINATION_CRITERIA
    )
    return np.where(status.reshape(-1, 1), next_points, np.float32(-100))


def _is_stationary(points: list[np.ndarray]) -> bool:
    return len(points) > 2 and float(np.abs(points[-1] - points[-3]).max()) < 0.3


def _split_trajectories(trajectories: list[_Trajectory]) -> Tracks:
    """Split each trajectory into tracks of bounded duration and extent, and drop those that hardly move."""
    frames = []
    pixels = []
    corner_ids = []
    for corner_id, trajectory in enumerate(trajectories):
        points = np.array(trajectory.points)
        start = 0
        while len(points) - start >= _MIN_FRAMES:
            distances = np.linalg.norm(points[start : start + _MAX_FRAMES] - points[start], axis=1)
            length = max(int((np.maximum.accumulate(distances) <= _MAX_EXTENT).sum()), _MIN_FRAMES)
            if distances[:length].max() >= _MIN_EXTENT:
                indices = np.linspace(start, start + length - 1, TRACK_LENGTH).round().astype(int)
                frames.append(trajectory.first_frame + indices)
                pixels.append(points[indices] + 0.5)
                corner_ids.append(corner_id)
            start += length - 1
    return Tracks(
        np.array(frames, int).reshape(-1, TRACK_LENGTH),
        np.array(pixels, float).reshape(-1, TRACK_LENGTH, 2),
        np.array(corner_ids, int),
    )
