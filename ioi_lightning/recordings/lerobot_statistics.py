"""The statistics of a LeRobot dataset's features, from which its policies normalize their inputs."""

from typing import Any

import numpy as np

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVEL_COUNT = 256

Statistics = dict[str, list[Any]]


def compute_statistics(rows: np.ndarray) -> Statistics:
    """Return the statistics of each column of ``rows`` (T,) or (T, width)."""
    rows = rows.reshape(len(rows), -1).astype(float)
    statistics = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    statistics |= zip(_QUANTILES, np.quantile(rows, list(_QUANTILES.values()), axis=0))
    return {name: values.tolist() for name, values in statistics.items()} | {"count": [len(rows)]}


def compute_histogram(frames: np.ndarray) -> np.ndarray:
    """Return the count (3, 256) of each level in each channel of a sample of the pixels of uint8 ``frames``."""
    channels = frames[:, ::4, ::4].reshape(-1, 3).T
    return np.stack([np.bincount(channel, minlength=_LEVEL_COUNT) for channel in channels])


def compute_image_statistics(histogram: np.ndarray, frame_count: int) -> Statistics:
    """Return the statistics of a camera's ``histogram`` (3, 256), in [0, 1] and with LeRobot's shape (3, 1, 1)."""
    levels = np.linspace(0, 1, _LEVEL_COUNT)
    weights = histogram / histogram.sum(1, keepdims=True)
    mean = weights @ levels
    statistics = {"mean": mean, "std": np.sqrt((weights * (levels - mean[:, None]) ** 2).sum(1))}
    for name, quantile in {"min": 0, "max": 1, **_QUANTILES}.items():
        values = [
            np.quantile(levels[row > 0], quantile, weights=row[row > 0], method="inverted_cdf") for row in histogram
        ]
        statistics[name] = np.array(values)
    return {name: values.reshape(3, 1, 1).tolist() for name, values in statistics.items()} | {"count": [frame_count]}
