"""Recovers the frames that a GIF encoder merged: it stores equal consecutive frames as one of a longer duration."""

from collections.abc import Iterator

import numpy as np

_TICK = 0.01
"""The resolution of a GIF's durations, in seconds. Encoders round or truncate to it."""
_MIN_PERIOD_TICKS = 2


def has_uniform_durations(durations: np.ndarray) -> bool:
    """Return whether ``durations``, in seconds, are equal up to the rounding of a GIF."""
    return bool(np.ptp(durations) < 1.5 * _TICK)


def find_frame_periods(durations: np.ndarray) -> Iterator[float]:
    """Yield frame periods of which all ``durations`` are multiples up to rounding, in descending plausibility.

    A period is near the shortest duration, or else the greatest common divisor. All values are in seconds.
    """
    ticks = np.unique(np.round(durations / _TICK).astype(int))
    periods = ticks[0] + np.linspace(-0.99, 0.99, 199)
    periods = periods[periods > 0.5]
    residuals = np.abs(ticks - np.maximum(1, np.round(ticks / periods[:, None])) * periods[:, None])
    for index in np.argsort(residuals.sum(1)):
        if residuals[index].max() < 1:
            yield periods[index] * _TICK
    divisor = np.gcd.reduce(ticks)
    if _MIN_PERIOD_TICKS <= divisor < ticks[0]:
        yield divisor * _TICK


def count_repeats(durations: np.ndarray, period: float) -> np.ndarray:
    """Return the number of frames of ``period`` that each of ``durations`` covers."""
    return np.maximum(1, np.round(durations / period)).astype(int)
