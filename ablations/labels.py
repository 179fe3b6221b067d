"""Format settings for table labels and directory names."""

from collections.abc import Sequence
from typing import Any


def format_value(value: Any) -> str:
    """Format the value of a setting compactly, such as ``front,side`` for a list."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, dict):
        return " ".join(format_value(item) for item in value.values() if item)
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_label(arm: str, axes: dict[str, Any]) -> str:
    """Return the arm's name and its axis values, by the last component of each key: ``mkai lr=0.01``."""
    assignments = [f"{key.rpartition('.')[2]}={format_value(value)}" for key, value in axes.items()]
    return " ".join([arm, *assignments])


def find_constant_axes(points: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the axis values that all grid ``points`` share.

    If the points map to a single run, the remaining axes have no effect on that run.
    """
    return {key: value for key, value in points[0].items() if all(point[key] == value for point in points)}
