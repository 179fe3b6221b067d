"""Finds episodes whose joint trajectories are trimmed or rounded copies of stored keyframes."""

from collections.abc import Sequence

import numpy as np

from ioi_lightning.recordings.fingerprint import MAX_KEYFRAMES, Keyframes, estimate_tolerance

_WINDOW_LENGTH = 3
"""Consecutive keyframes in one search key."""
_NEIGHBOR_COUNT = 4
_MIN_MOVING_KEYFRAMES = 5
"""Matched keyframes that must differ from their predecessor. Two robots at rest are no evidence of a copy."""
_MIN_OVERLAP = 0.5
"""As a fraction of the shorter episode."""


class KeyframeIndex:
    """A k-d tree over keyframes that have the same stride and joint count.

    A query looks up every window of a trajectory, which proposes a time offset, and then verifies all keyframes in the
    overlap at that offset. Its cost is linear in the trajectory's length, and logarithmic in the size of the index.
    """

    def __init__(self, entries: Sequence[Keyframes]) -> None:
        from scipy.spatial import KDTree

        self._stride = entries[0].stride
        self._frame_counts = np.array([entry.frame_count for entry in entries])
        self._tolerances = np.stack([entry.tolerance for entry in entries])
        self._joints = np.full((len(entries), MAX_KEYFRAMES, self._tolerances.shape[1]), np.nan, np.float32)
        for row, entry in zip(self._joints, entries):
            row[: len(entry.joints)] = entry.joints
        keys = _stack_windows(self._joints, 1)
        has_motion = _stack_windows(_detect_motion(self._joints, self._tolerances)[..., None], 1)[..., 1:].any(-1)
        self._entry_indices, self._keyframe_indices = np.nonzero(has_motion & np.isfinite(keys).all(-1))
        self._tree = KDTree(keys[self._entry_indices, self._keyframe_indices])

    def find_matches(self, trajectory: np.ndarray) -> list[int]:
        """Return the indices of the entries that ``trajectory`` (T, J) matches at some time offset."""
        if len(trajectory) <= (_WINDOW_LENGTH - 1) * self._stride:
            return []
        tolerance = estimate_tolerance(trajectory)
        radius = max(tolerance.max(), self._tolerances.max())
        keys = _stack_windows(trajectory, self._stride)
        distances, neighbors = self._tree.query(keys, _NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=radius)
        frames, ranks = np.nonzero(np.isfinite(distances))
        neighbors = neighbors[frames, ranks]
        offsets = frames - self._stride * self._keyframe_indices[neighbors]
        entries, offsets = np.unique([self._entry_indices[neighbors], offsets], axis=1)
        is_match = self._verify_offsets(trajectory, tolerance, entries, offsets)
        return np.unique(entries[is_match]).tolist()

    def _verify_offsets(
        self, trajectory: np.ndarray, tolerance: np.ndarray, entries: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """Return (N,): whether frame 0 of each of ``entries`` (N,) lies at its frame ``offsets`` of ``trajectory``."""
        frames = offsets[:, None] + self._stride * np.arange(MAX_KEYFRAMES)
        in_range = (frames >= 0) & (frames < len(trajectory))
        expected = np.where(in_range[..., None], self._joints[entries], np.nan)
        actual = trajectory[frames.clip(0, len(trajectory) - 1)]
        tolerances = np.maximum(self._tolerances[entries], tolerance)
        has_mismatch = (np.abs(actual - expected) > tolerances[:, None]).any((1, 2))
        moving_counts = _detect_motion(expected, tolerances).sum(1)
        frame_counts = self._frame_counts[entries]
        overlaps = np.minimum(offsets + frame_counts, len(trajectory)) - np.maximum(offsets, 0)
        has_overlap = overlaps >= _MIN_OVERLAP * np.minimum(frame_counts, len(trajectory))
        return ~has_mismatch & has_overlap & (moving_counts >= _MIN_MOVING_KEYFRAMES)


def _stack_windows(joints: np.ndarray, stride: int) -> np.ndarray:
    """Concatenate rows t, t + stride, ... of ``joints`` (..., T, J) into (..., windows, _WINDOW_LENGTH * J)."""
    window_count = joints.shape[-2] - (_WINDOW_LENGTH - 1) * stride
    starts = range(0, _WINDOW_LENGTH * stride, stride)
    return np.concatenate([joints[..., start : start + window_count, :] for start in starts], -1)


def _detect_motion(keyframes: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Return (N, K): whether each of ``keyframes`` (N, K, J) differs from its predecessor by ``tolerances`` (N, J)."""
    steps = np.abs(np.diff(keyframes, axis=1, prepend=np.nan))
    return (steps > tolerances[:, None]).any(-1)
