"""Applies the units that a table declares, and detects values that contradict the units of a mapping."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import format_list
from ioi_lightning.recordings.faults import UnitMismatchError
from ioi_lightning.recordings.mapping import Action
from ioi_lightning.recordings.robot_types import infer_default_units
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.urdf import Joint

SI_FACTORS = {"radians": 1.0, "degrees": np.pi / 180, "metres": 1.0, "millimetres": 0.001}
_ANGLE_FACTORS = {r"rad(ians?)?": 1.0, r"deg(rees?)?|°": np.pi / 180}
_LENGTH_FACTORS = {r"m|met(re|er)s?": 1.0, r"cm": 0.01, r"mm|millimet(re|er)s?": 0.001}
_OTHER_UNIT_PATTERN = "|".join([*_ANGLE_FACTORS, *_LENGTH_FACTORS, r"%|percent|(tick|step|count)s?|.+/s"])
_PERCENT_LIMIT = 100
_MAX_RADIANS = 7.5
"""No robot arm stays within this many degrees of zero throughout a recording, and few exceed this many radians."""
_MIN_SATURATED_ROWS = 3


def has_unit_gain(scale: float) -> bool:
    """Return whether ``scale`` only corrects a sign or a gain. Any other value is itself a unit conversion."""
    return 0.5 < abs(scale) < 2


def get_conversion_factor(declared_unit: str, expected_unit: str, is_length: bool, location: str) -> float:
    """Return the factor from a column's ``declared_unit`` to a mapping's ``expected_unit``, or 1 for an unknown unit.

    Raises:
        UnitMismatchError: If ``declared_unit`` measures another quantity.
    """
    for pattern, factor in (_LENGTH_FACTORS if is_length else _ANGLE_FACTORS).items():
        if re.fullmatch(pattern, declared_unit):
            return factor / SI_FACTORS[expected_unit]
    if re.fullmatch(_OTHER_UNIT_PATTERN, declared_unit):
        raise UnitMismatchError(
            f"{location} has the unit '{declared_unit}', which cannot be converted to {expected_unit}. Correct the "
            "mapping's 'read' or 'units', or use 'span'."
        )
    return 1.0


def check_percentages(action: Action, values: np.ndarray, location: object) -> None:
    """Raise ``UnitMismatchError`` if ``values`` (T, width) exceed a ``span`` of -100 to 100, at which LeRobot clips."""
    if not _is_percentage(action):
        return
    magnitudes = np.abs(values)
    # A single row, or a value beyond a revolution, is a sensor fault, which the check of the joint limits reports.
    is_outside = (magnitudes > _PERCENT_LIMIT + 1) & (magnitudes <= 360)
    for joint_name, column, outside_rows in zip(action.joints, values.T, is_outside.T):
        if outside_rows.sum() > 1:
            raise UnitMismatchError(
                f"{location}: {joint_name} reaches {max(column[outside_rows], key=abs):.4g}. Values beyond -100 to 100 "
                "are not percentages of a range, and may be degrees. Use 'units: degrees' instead of 'span', or for "
                "an SO-101 --mapping so101_degrees."
            )


def summarize_values(values: np.ndarray) -> list[list[float]]:
    """Return the minimum, the maximum and the number of rows at exactly ±100, for each column of ``values``."""
    saturated_counts = (np.abs(values) == _PERCENT_LIMIT).sum(0) * (np.ptp(values, axis=0) > 0)
    return [[float(value) for value in row] for row in zip(values.min(0), values.max(0), saturated_counts)]


class _ColumnRange(NamedTuple):
    action: Action
    joint: Joint
    low: float
    high: float
    saturated_count: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_wide_span(self) -> bool:
        return self.action.span is not None and abs(self.action.span[1] - self.action.span[0]) >= _PERCENT_LIMIT


def explain_wrong_units(actions: Sequence[Action], embodiment: Embodiment, summaries: Sequence[list]) -> str | None:
    """Return why the value ranges of a whole recording contradict the units of ``actions``, or None if they do not.

    Args:
        summaries: For each episode and action, the result of ``summarize_values``.
    """
    columns = []
    for action, episode_summaries in zip(actions, zip(*summaries)):
        if action.link or action.delta:
            continue
        scales = np.broadcast_to(action.scale, len(action.joints))
        for name, scale, (lows, highs, counts) in zip(
            action.joints, scales, np.transpose(episode_summaries, (1, 2, 0))
        ):
            if has_unit_gain(scale):
                columns.append(_ColumnRange(action, embodiment.robot.joints[name], min(lows), max(highs), max(counts)))
    arm_columns = [
        column for column in columns if column.joint.kind == "revolute" and column.joint not in embodiment.grippers
    ]
    messages = [_explain_arm_units(arm_columns), *map(_explain_column_units, columns)]
    return next(filter(None, messages), None)


def format_default_unit_notes(actions: Sequence[Action], summaries: Sequence[list], robot_type: str) -> list[str]:
    """Return a warning if the values fit both degrees and percentages, and ``robot_type`` implies the other one."""
    default_units = infer_default_units(robot_type)
    for action, episode_summaries in zip(actions, zip(*summaries)):
        is_contrary = action.units == "degrees" if default_units == "percent" else _is_percentage(action)
        if default_units and is_contrary and np.abs(np.array(episode_summaries)[..., :2]).max() <= _PERCENT_LIMIT:
            return [
                f"LeRobot records a {robot_type} in {default_units} by default, but the mapping declares other units. "
                "The values fit both degrees and percent, so check the contact sheet of 'ioi inspect'."
            ]
    return []


def _is_percentage(action: Action) -> bool:
    return sorted(action.span or ()) == [-_PERCENT_LIMIT, _PERCENT_LIMIT]


def _explain_arm_units(columns: list[_ColumnRange]) -> str | None:
    columns = [column for column in columns if column.action.units == "degrees" or column.has_wide_span]
    if len(columns) < 2 or all(column.low == column.high for column in columns):
        return None
    magnitude = max(column.magnitude for column in columns)
    if magnitude <= _MAX_RADIANS:
        names = format_list(column.joint.name for column in columns)
        return (
            f"{names} stay within ±{magnitude:.3g} in all episodes, so the values look like radians. Use a mapping "
            "with 'units: radians', which 'ioi inspect DATA --robot URDF' drafts."
        )
    saturated = [
        column.joint.name
        for column in columns
        if column.action.units == "degrees" and column.saturated_count >= _MIN_SATURATED_ROWS
    ]
    if saturated and magnitude == _PERCENT_LIMIT:
        return (
            f"the values of {format_list(saturated)} are clipped at exactly ±100, so they look like percentages of "
            "each range, not degrees. Use 'span: [-100, 100]' instead of 'units', or for an SO-101 --mapping "
            "so101_percent."
        )
    return None


def _explain_column_units(column: _ColumnRange) -> str | None:
    joint = column.joint
    observed = (
        f"{joint.name} ranges from {column.low:.3g} to {column.high:.3g} in all episodes, so the values look like"
    )
    extent = column.high - column.low
    if column.has_wide_span and column.low >= 0 and column.high <= 1 and extent >= 0.9:
        return f"{observed} fractions of its range. Use 'span: [0, 1]'."
    is_metre_range = (joint.upper - joint.lower) / 4 <= extent and column.magnitude <= 1.1 * max(
        -joint.lower, joint.upper
    )
    if column.action.units == "millimetres" and joint.kind == "prismatic" and is_metre_range:
        return f"{observed} metres. Use 'units: metres'."
    return None
