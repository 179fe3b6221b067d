"""Matches the columns of a dataset's signals to a robot's joints, by name or else by order."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media.csv_table import normalize_column_name
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.robot.grippers import Finger, find_finger_pairs, is_gripper_joint
from ioi_lightning.robot.robot import Robot

_NON_POSITION_KEYWORDS = ("vel", "delta", "torque", "effort", "sin", "cos")

Bounds = dict[str, np.ndarray]
"""For each signal, the minimum and the maximum (2, width) of each column."""


class Column(NamedTuple):
    """One column of a signal, and its minimum and maximum."""

    selector: str
    low: float
    high: float


class RobotArm(NamedTuple):
    """The columns that drive one robot arm."""

    prefix: str
    columns: dict[str, Column]
    """By joint name."""


class JointGroups(NamedTuple):
    """A robot's independent joints, each group in order from the base."""

    arm: list[str]
    gripper: list[str]
    fingers: tuple[Finger, ...]
    """The two fingers of a parallel-jaw gripper if neither mimics the other, or else empty."""


def group_joints(robot: Robot) -> JointGroups:
    """Separate the gripper joints of ``robot`` from the others."""
    pairs = find_finger_pairs(robot)
    finger_names = {finger.joint.name for pair in pairs for finger in pair}
    names = sorted(robot.joints, key=lambda name: len(robot.description.get_joint_path(robot.joints[name].child)))
    gripper = [name for name in names if is_gripper_joint(name) or name in finger_names]
    fingers = next((pair for pair in pairs if [finger.joint.name for finger in pair] == gripper), ())
    return JointGroups([name for name in names if name not in gripper], gripper, fingers)


def compute_bounds(episodes: Sequence[Episode]) -> Bounds:
    """Return the bounds of each numeric signal over all readable ``episodes``."""
    bounds: Bounds = {}
    for episode in episodes:
        with contextlib.suppress(InputError):  # Validation reports damaged episodes.
            signals = episode.signals()
            for name in signals:
                with contextlib.suppress(InputError):  # Raised for a non-numeric column.
                    _update_bounds(bounds, name, signals[name])
    return bounds


def _update_bounds(bounds: Bounds, name: str, values: np.ndarray) -> None:
    is_finite = np.isfinite(values)
    if not is_finite.any() or (name in bounds and bounds[name].shape[1] != values.shape[1]):
        return
    values = np.concatenate([bounds.get(name, values[:0]), np.where(is_finite, values, np.nan)])
    bounds[name] = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])


def _find_position_signals(bounds: Bounds, *keywords: str) -> list[str]:
    """Return the position signals whose name contains one of ``keywords``, with measurements before commands."""
    names = [name for name in bounds if any(keyword in name.lower() for keyword in keywords)]
    names = [name for name in names if not any(keyword in name.lower() for keyword in _NON_POSITION_KEYWORDS)]
    return sorted(names, key=lambda name: "action" in name)


def find_vector_signals(bounds: Bounds) -> list[str]:
    """Return the signals that may hold all joint positions, the most likely first."""
    names = [name for name in _find_position_signals(bounds, "joint", "state", "qpos") if bounds[name].shape[1] > 1]
    return sorted(names, key=lambda name: "joint" not in name)


def match_columns(bounds: Bounds, joints: JointGroups) -> tuple[list[RobotArm], list[str]]:
    """Return the columns of each robot arm, and comments on unused columns."""
    arms = _match_by_name(bounds, joints)
    return (arms, []) if arms else _match_by_order(bounds, joints)


def _match_by_name(bounds: Bounds, joints: JointGroups) -> list[RobotArm]:
    """Match joints to the columns of the same name. Several robot arms differ by a prefix, such as ``left_``."""
    joint_names = joints.arm + joints.gripper
    signals_by_key: dict[str, str] = {}
    for signal in _find_position_signals(bounds, ""):
        key = normalize_column_name(signal.rpartition("/")[2]).removesuffix("_pos")
        signals_by_key.setdefault(key, signal)

    def match_arm(prefix: str) -> RobotArm:
        columns = {}
        for joint_name in joint_names:
            if signal := signals_by_key.get(prefix + normalize_column_name(joint_name)):
                columns[joint_name] = Column(signal, *bounds[signal][:, 0])
        # Drivers call the column of numbered finger joints "gripper".
        signal = signals_by_key.get(f"{prefix}gripper")
        if signal and joints.gripper and list(columns) == joints.arm:
            columns[joints.gripper[0]] = Column(signal, *bounds[signal][:, 0])
        return RobotArm(prefix, columns)

    unprefixed_arm = match_arm("")
    base_key = normalize_column_name(joint_names[0]) if joint_names else ""
    prefixes = [key.removesuffix(base_key) for key in signals_by_key if key.endswith(f"_{base_key}")]
    match_threshold = max(len(unprefixed_arm.columns), len(joint_names) / 2)
    arms = [arm for arm in map(match_arm, prefixes) if len(arm.columns) > match_threshold]
    if len(arms) == 1:
        return [arms[0]._replace(prefix="")]
    if not arms and unprefixed_arm.columns:
        return [unprefixed_arm]
    return arms


def _match_by_order(bounds: Bounds, joints: JointGroups) -> tuple[list[RobotArm], list[str]]:
    """Assign one signal's columns to the joints from base to gripper. Also return comments on unused columns."""
    signal = next((name for name in find_vector_signals(bounds) if bounds[name].shape[1] >= len(joints.arm)), None)
    if signal is None:
        return [], []
    columns = [Column(f"{signal}[{index}]", *extrema) for index, extrema in enumerate(bounds[signal].T)]
    has_finger_columns = bool(joints.fingers) and len(columns) % (len(joints.arm) + 2) == 0
    gripper = joints.gripper[: 2 if has_finger_columns else 1]
    names = joints.arm + gripper
    if gripper and len(columns) == 2 * len(names):
        left = RobotArm("left_", dict(zip(names, columns)))
        right = RobotArm("right_", dict(zip(names, columns[len(names) :])))
        return [left, right], []
    gripper_columns = [Column(f"{name}[0]", *bounds[name][:, 0]) for name in _find_position_signals(bounds, "grip")]
    ordered_columns = columns
    # A vector that is named after joints has the fingers' own positions, so it needs no separate gripper signal.
    if not has_finger_columns and not ("joint" in signal and len(columns) - len(joints.arm) in (1, 2)):
        ordered_columns = columns[: len(joints.arm)] + gripper_columns + columns[len(joints.arm) :]
    columns_by_joint = dict(zip(names, ordered_columns))
    unused = [column.selector for column in columns if column not in columns_by_joint.values()]
    comments = [f"# Not used: {format_list(unused)}."] if unused else []
    return [RobotArm("", columns_by_joint)], comments
