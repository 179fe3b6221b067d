"""Compares and aligns increasing sequences of timestamps, in seconds."""

import numpy as np

TIME_TOLERANCE = 0.002
"""Timestamps within this many seconds count as equal. Some containers round to milliseconds."""


def find_nearest_indices(times: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of ``times`` for each of ``query_times``. Ties go to the earlier index."""
    midpoints = (times[1:] + times[:-1]) / 2
    return np.searchsorted(midpoints + 1e-6, query_times)


def estimate_period(times: np.ndarray) -> float:
    """Return the median interval of ``times``, or ``TIME_TOLERANCE`` if there are fewer than two."""
    return float(np.median(np.diff(times))) if len(times) > 1 else TIME_TOLERANCE


def are_aligned(times: np.ndarray, other_times: np.ndarray) -> bool:
    """Return whether two sequences of equal length agree elementwise, within ``TIME_TOLERANCE``."""
    return bool(np.abs(times - other_times).max() <= TIME_TOLERANCE)
