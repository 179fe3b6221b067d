"""Locates the signals of RoboTwin's and LIBERO's HDF5 files in their LeRobot copies, so that one mapping reads both."""

import re
from collections.abc import Mapping

import numpy as np

_RENAMED_SIGNALS = {
    "observation.state": "state",
    "obs/joint_states": "observation.states.joint_state",
    "obs/gripper_states": "observation.states.gripper_state",
}
_BIMANUAL_WIDTHS = (14, 16)
_BIMANUAL_SIGNAL_PATTERN = re.compile("(left|right)_(arm|gripper)")
_POSE_COLUMN_PATTERN = re.compile("(?<![a-z])x(?![a-z])", re.IGNORECASE)


def get_column_names(signals: Mapping[str, np.ndarray], key: str) -> list[str]:
    """Return the name of each column of the signal ``key``, or an empty list if the columns have no names."""
    names = [name.removeprefix(f"{key}/") for name in signals if name.startswith(f"{key}/")]
    return names if len(names) == signals[key].shape[1] else []


def find_state_key(signals: Mapping[str, np.ndarray]) -> str | None:
    """Return the key of a LeRobot dataset's state vector, if it has one."""
    return next((key for key in ("observation.state", "state") if key in signals), None)


def resolve_alias(signals: Mapping[str, np.ndarray], name: str) -> tuple[str, list[int]] | None:
    """Return the key and the column indices that hold the signal ``name``, which ``signals`` lacks, if any do."""
    if (key := _RENAMED_SIGNALS.get(name)) and key in signals:
        return key, list(range(signals[key].shape[1]))
    match = _BIMANUAL_SIGNAL_PATTERN.fullmatch(name)
    key = find_state_key(signals)
    if not match or not key or signals[key].shape[1] not in _BIMANUAL_WIDTHS:
        return None
    side, component = match.groups()
    column_names = get_column_names(signals, key)
    if any(map(_POSE_COLUMN_PATTERN.search, column_names)):  # Some copies hold end-effector poses of the same width.
        return None
    side_width = signals[key].shape[1] // 2
    indices = [index for index, column_name in enumerate(column_names) if side in column_name.lower()]
    if len(indices) != side_width:
        first_index = 0 if side == "left" else side_width
        indices = list(range(first_index, first_index + side_width))
    gripper_index = next((i for i in indices if column_names and "grip" in column_names[i].lower()), indices[-1])
    return key, [index for index in indices if (index == gripper_index) == (component == "gripper")]
