"""Converts recorded signals to absolute joint positions by unit conversion, integration or inverse kinematics."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.media.csv_table import normalize_column_name
from ioi_lightning.recordings.faults import MappingMismatchError
from ioi_lightning.recordings.mapping import Action
from ioi_lightning.recordings.signal_aliases import resolve_alias
from ioi_lightning.recordings.units import SI_FACTORS, check_percentages, get_conversion_factor, has_unit_gain
from ioi_lightning.recordings.wraparound import unwrap_angles
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import Joint, pose_to_matrix

Signals = Mapping[str, np.ndarray]
"""Recorded arrays (T, width) by name."""

_MAX_START_DISTANCE = 0.1
"""The largest distance in metres from an episode's first pose to that of ``start``, at the nearest of ``bases``."""
_MAX_SPIKE_FRACTION = 0.1
_ROTATION_WIDTHS = {"quat_wxyz": 4, "quat_xyzw": 4, "columns_6d": 6}


class ActionConverter:
    """Computes the joint positions of ``robot`` from recorded signals, as a mapping's ``actions`` specify.

    Args:
        hold: Constant values of joints that no action drives.
        enforce_limits: Whether to reject values far outside the joint limits, which indicate a wrong mapping.
    """

    def __init__(
        self, robot: Robot, actions: Sequence[Action], hold: Mapping[str, float], enforce_limits: bool = True
    ) -> None:
        self.robot = robot
        self.actions = actions
        self.hold = dict(hold)
        self._enforce_limits = enforce_limits
        self._joint_names_by_action = [self._get_driven_joints(action) for action in actions]
        driven_names = [name for names in self._joint_names_by_action for name in names]
        assigned_names = [*driven_names, *hold]
        robot.get_joint_indices(assigned_names)  # Raises for an unknown joint.
        if duplicates := [name for name, count in Counter(assigned_names).items() if count > 1]:
            raise InputError(
                f"{format_list(duplicates)} would be set twice. List each joint in one action, or in 'hold'."
            )
        self.embodiment = Embodiment(robot, driven_names, self.hold)

    @property
    def undriven_joints(self) -> list[str]:
        """The joints that move a drawn link, but are neither driven nor held."""
        description = self.robot.description
        visible = {joint.name for link in self.robot.drawn_links for joint in description.get_joint_path(link)}
        undriven = visible - {*self.embodiment.joint_names, *self.hold}
        return [name for name in self.robot.joint_names if name in undriven]

    def __call__(self, signals: Signals, location: object, state: Mapping[str, float] | None = None) -> np.ndarray:
        """Return the joint positions (T, J), in the order of ``embodiment.joint_names``.

        Args:
            location: The prefix of error messages, such as a file name.
            state: The current joint positions by name. If given, the rows of ``signals`` are the actions that follow
                this state, and each action's ``start``, ``leads`` and ``lag`` are ignored.
        """
        trajectories = [
            self._convert_action(action, joint_names, signals, location, state)
            for action, joint_names in zip(self.actions, self._joint_names_by_action)
        ]
        lengths = [len(trajectory) for trajectory in trajectories]
        if len(set(lengths)) > 1:
            raise InputError(
                f"{location}: its signals differ in length ({format_list(lengths)} rows). Provide one row per frame."
            )
        return np.concatenate(trajectories, 1)

    def convert_units(self, action: Action, values: np.ndarray) -> np.ndarray:
        """Convert recorded ``values`` to radians or metres, and apply the action's ``scale`` and ``offset``."""
        if not action.span:
            return values * SI_FACTORS[str(action.units)] * action.scale + action.offset
        limits = self._get_limits(action.joints)
        lower, upper = limits if action.onto == "limits" else np.array(action.onto)
        if not np.isfinite([lower, upper]).all():
            raise InputError(
                f"The URDF has no limits for {format_list(action.joints)}, so 'span' has no target range. Add "
                "'onto: [low, high]'."
            )
        fraction = (values - action.span[0]) / (action.span[1] - action.span[0])
        return (lower + fraction * (upper - lower)) * action.scale + action.offset

    def read_values(self, action: Action, signals: Signals, location: object) -> np.ndarray:
        """Return the columns (T, width) that ``action`` reads, converted from a table's own units to the action's."""
        selectors = action.read or action.joints
        values = _select_columns(signals, selectors, location)
        declared_units = get_declared_units(signals)
        if not declared_units or action.span or values.shape[1] != len(action.joints or selectors):
            return values
        factors = np.ones(len(selectors))
        for index, selector in enumerate(selectors):
            key, _ = resolve_selector(signals, selector, location)
            unit = action.angles if action.link and index >= 3 else str(action.units)
            is_prismatic = not action.link and self.robot.joints[action.joints[index]].kind == "prismatic"
            is_length = unit.endswith("metres") or (is_prismatic and unit == "radians")
            if has_unit_gain(action.scale[index % len(action.scale)]):
                factors[index] = get_conversion_factor(
                    declared_units.get(key, ""), unit, is_length, f"{location}: {key}"
                )
        return values * factors

    def _get_driven_joints(self, action: Action) -> list[str]:
        if action.link is None:
            return list(action.joints)
        path = self.robot.description.get_joint_path(action.link)
        return [joint.name for joint in path if joint.kind != "fixed" and joint.name not in self.hold]

    def _get_limits(self, joint_names: Sequence[str]) -> np.ndarray:
        """Return the lower and upper limits (2, joints)."""
        return self.robot.limits[self.robot.get_joint_indices(joint_names)].T

    def _convert_action(
        self,
        action: Action,
        joint_names: list[str],
        signals: Signals,
        location: object,
        state: Mapping[str, float] | None,
    ) -> np.ndarray:
        values = self.read_values(action, signals, location)
        convert = self._convert_poses if action.link else self._convert_joint_values
        if state is not None:
            # Row 0 is a placeholder for the current state, and is dropped from the result.
            values = np.concatenate([values[:1], values])
            return convert(action, joint_names, values, np.array([state[name] for name in joint_names]), location)[1:]
        initial = _read_initial_joints(action, signals, location)
        if initial is not None and len(initial) != len(joint_names):
            raise InputError(
                f"{location}: 'start' has {len(initial)} values for the {len(joint_names)} joints "
                f"{format_list(joint_names)}."
            )
        if action.leads:
            values = np.concatenate([values[:1], values[:-1]])
        joints = convert(action, joint_names, values, initial, location)
        if not action.lag:
            return joints
        return interpolate_joints(joints, np.clip(np.arange(len(joints)) - action.lag, 0, len(joints) - 1))

    def _convert_joint_values(
        self, action: Action, joint_names: list[str], values: np.ndarray, initial: np.ndarray | None, location: object
    ) -> np.ndarray:
        if values.shape[1] != len(joint_names):
            raise InputError(
                f"{location}: {format_list(action.read)} has {values.shape[1]} column(s) for the {len(joint_names)} "
                f"joint(s) {format_list(joint_names)}. Select columns as in 'name[0:7]'."
            )
        joints = self.convert_units(action, values)
        if action.delta:
            joints = initial + np.cumsum(joints, 0) - joints[0]
        else:
            joints = self._unwrap_encoders(action, values, joints)
        if self._enforce_limits:
            check_percentages(action, values, location)
            tolerance_scale = 5 if action.clamp else 1
            check_joint_limits(self.robot, joint_names, joints, location, action.delta, tolerance_scale)
        return np.clip(joints, *self._get_limits(joint_names)) if action.clamp else joints

    def _unwrap_encoders(self, action: Action, values: np.ndarray, joints: np.ndarray) -> np.ndarray:
        """Return ``joints`` (T, J), which are the converted ``values``, without the effects of encoder wraparound."""
        first, last = action.span or (0, 2 * np.pi / SI_FACTORS[str(action.units)])
        periods = np.diff(self.convert_units(action, np.outer([first, last], np.ones(len(action.joints)))), axis=0)[0]
        joints = joints.copy()
        for index, (name, period) in enumerate(zip(action.joints, periods)):
            joint = self.robot.joints[name]
            is_revolution = 1.5 * np.pi < abs(period) < 2.5 * np.pi
            if joint.kind != "revolute" or joint in self.embodiment.grippers or not is_revolution or not len(joints):
                continue
            angles = unwrap_angles(joints[:, index], abs(period), joint)
            # An encoder that counts from 0 to 360 degrees records a negative angle one revolution too high.
            is_unsigned = not action.span and last / 2 < values[:, index].min() <= values[:, index].max() <= last
            tolerance = _get_limit_tolerance(joint)
            fits_limits = [_is_within_limits(series, joint, tolerance).all() for series in (angles, angles - period)]
            joints[:, index] = angles - period if is_unsigned and fits_limits == [False, True] else angles
        return joints

    def _convert_poses(
        self, action: Action, joint_names: list[str], values: np.ndarray, initial: np.ndarray | None, location: object
    ) -> np.ndarray:
        from ioi_lightning.robot.ik import KinematicChain

        expected_width = 3 + _ROTATION_WIDTHS.get(str(action.rotation), 3)
        if values.shape[1] != expected_width:
            raise InputError(
                f"{location}: {format_list(action.read)} has {values.shape[1]} columns, but a pose in "
                f"{action.rotation} has {expected_width}."
            )
        world_from_tool = np.tile(np.eye(4), (len(values), 1, 1))
        world_from_tool[:, :3, 3] = values[:, :3] * SI_FACTORS[str(action.units)]
        world_from_tool[:, :3, :3] = _decode_rotations(values[:, 3:], action, location)
        world_from_link = world_from_tool @ np.linalg.inv(pose_to_matrix(action.tool.xyz + action.tool.rpy))
        if action.bases:
            assert initial is not None
            world_from_link[:, :3, 3] -= self._find_base(action, joint_names, world_from_link[0], initial, location)
        solution = KinematicChain(self.robot, str(action.link), self.hold).solve_ik(world_from_link, initial)
        position_tolerance, rotation_tolerance = action.tolerance
        is_failed = (solution.position_error > position_tolerance) | (solution.rotation_error > rotation_tolerance)
        if is_failed.any():
            frame = is_failed.argmax()
            raise MappingMismatchError(
                f"{location}, frame {frame}: {action.link} cannot reach the recorded pose. The residual is "
                f"{1000 * solution.position_error[frame]:.1f} mm and {np.degrees(solution.rotation_error[frame]):.1f} "
                f"degrees ({is_failed.sum()} of {len(values)} frames fail). Check 'link', 'units', 'rotation' and the "
                "base pose, or increase 'tolerance'."
            )
        return solution.joints

    def _find_base(
        self, action: Action, joint_names: list[str], first_pose: np.ndarray, initial: np.ndarray, location: object
    ) -> np.ndarray:
        """Return the one of ``action.bases`` at which the ``initial`` joints put the link nearest to ``first_pose``."""
        (start_pose,) = Embodiment(self.robot, joint_names, self.hold).pose_of(str(action.link), initial[None])
        distances = np.linalg.norm(first_pose[:3, 3] - start_pose[:3, 3] - action.bases, axis=1)
        if distances.min() > _MAX_START_DISTANCE:
            raise MappingMismatchError(
                f"{location}: its first pose is {1000 * distances.min():.0f} mm from that of 'start' at the nearest of "
                "'bases', so the position of the robot's base is unknown. Write a mapping with the scene's base."
            )
        return np.array(action.bases[distances.argmin()])


def interpolate_joints(joints: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Linearly interpolate ``joints`` (T, J) at the fractional ``row_indices``.

    A step larger than pi is treated as an angle wrap-around, and takes the value of the nearest row.
    """
    previous = joints[np.floor(row_indices).astype(int)]
    step = joints[np.ceil(row_indices).astype(int)] - previous
    weight = (row_indices % 1)[:, None]
    return previous + np.where(np.abs(step) > np.pi, weight.round(), weight) * step


def find_signal(signals: Signals, name: str) -> str | None:
    """Return the key of ``signals`` that equals ``name``, or else the only one equal up to case and punctuation."""
    keys = list(signals)
    if name in keys:
        return name
    matches = [key for key in keys if normalize_column_name(key) == normalize_column_name(name)]
    return matches[0] if len(matches) == 1 else None


def _read_initial_joints(action: Action, signals: Signals, location: object) -> np.ndarray | None:
    if isinstance(action.start, str):
        return _select_columns(signals, [action.start], location)[0]
    return None if action.start is None else np.array(action.start)


def get_declared_units(signals: Signals) -> Mapping[str, str]:
    """Return the unit of each signal for which the file states one, as a CSV file can."""
    return getattr(signals, "units", {})


def resolve_selector(signals: Signals, selector: str, location: object) -> tuple[str, list[int]]:
    """Return the key and the column indices of a ``selector`` of the form ``name``, ``name[i]`` or ``name[i:j]``."""
    match = re.fullmatch(r"(.+)\[(\d+)(?::(\d+))?\]", selector)
    name = match[1] if match else selector
    if key := find_signal(signals, name):
        indices = list(range(signals[key].shape[1]))
    elif alias := resolve_alias(signals, name):
        key, indices = alias
    else:
        raise make_unknown_name_error("signal", name, signals, location)
    if not match:
        return key, indices
    start = int(match[2])
    stop = int(match[3] or start + 1)
    if not start < stop <= len(indices):
        raise InputError(f"{location}: {selector} is out of range. The signal has {len(indices)} column(s).")
    return key, indices[start:stop]


def _select_columns(signals: Signals, selectors: Sequence[str], location: object) -> np.ndarray:
    """Concatenate the columns that ``selectors`` denote."""
    arrays: list[np.ndarray] = []
    for selector in selectors:
        key, indices = resolve_selector(signals, selector, location)
        values = signals[key][:, indices]
        is_invalid = ~np.isfinite(values).all(1)
        if is_invalid.any():
            raise InputError(
                f"{location}, frame {is_invalid.argmax()}: {selector} is NaN or infinite. Interpolate the value or "
                "remove the episode."
            )
        if arrays and len(values) != len(arrays[0]):
            raise InputError(
                f"{location}: {selector} has {len(values)} rows, not {len(arrays[0])}. Provide one row per frame."
            )
        arrays.append(values)
    return np.concatenate(arrays, 1)


def _decode_rotations(values: np.ndarray, action: Action, location: object) -> np.ndarray:
    """Convert ``values`` (T, width) in the format ``action.rotation`` to rotation matrices (T, 3, 3)."""
    from scipy.spatial.transform import Rotation

    representation, _, order = str(action.rotation).partition("_")
    if representation in ("fixed", "moving"):
        sequence = order if representation == "fixed" else order.upper()  # SciPy's intrinsic axes are upper case.
        return Rotation.from_euler(sequence, values * SI_FACTORS[action.angles]).as_matrix()
    if representation == "axis":
        return Rotation.from_rotvec(values * SI_FACTORS[action.angles]).as_matrix()
    unit_vectors = values[:, None] if representation == "quat" else values.reshape(-1, 2, 3)
    is_invalid = (np.abs(np.linalg.norm(unit_vectors, axis=-1) - 1) > 0.05).any(1)
    if is_invalid.any():
        raise InputError(
            f"{location}, frame {is_invalid.argmax()}: the rotation does not have unit length, so it is not "
            f"{action.rotation}. Check 'read'."
        )
    if representation == "quat":
        return Rotation.from_quat(values, scalar_first=order == "wxyz").as_matrix()
    x_axis = values[:, :3]
    y_axis = values[:, 3:]
    return Rotation.from_matrix(np.stack([x_axis, y_axis, np.cross(x_axis, y_axis)], -1)).as_matrix()


def check_joint_limits(
    robot: Robot,
    joint_names: Sequence[str],
    joints: np.ndarray,
    location: object,
    is_delta: bool = False,
    tolerance_scale: float = 1,
) -> None:
    """Check that ``joints`` (T, J) are near the URDF's limits, which real robots exceed slightly.

    Args:
        location: The prefix of error messages, such as a file name.
        is_delta: Whether ``joints`` were integrated from deltas. It only selects the error's hint.
        tolerance_scale: Multiplies the tolerance, which is 10% of the joint's range and at least 0.2 rad or 5 mm.

    Raises:
        InputError: If a few outliers indicate a sensor fault.
        MappingMismatchError: For any other violation.
    """
    for name, series in zip(joint_names, joints.T):
        joint = robot.joints[name]
        is_revolute = joint.kind == "revolute"
        joint_range = joint.upper - joint.lower
        tolerance = tolerance_scale * _get_limit_tolerance(joint)
        if is_revolute and not np.isfinite(tolerance):
            # A continuous joint has no limits, but cannot make two revolutions between frames.
            outlier_indices = np.flatnonzero(np.abs(np.diff(series, prepend=series[0])) > 4 * np.pi)
        else:
            outlier_indices = np.flatnonzero(~_is_within_limits(series, joint, tolerance))
        if not len(outlier_indices):
            continue
        frame = outlier_indices[0]
        message = (
            f"{location}, frame {frame}: {name} is {series[frame]:.4g} {'rad' if is_revolute else 'm'}, far outside "
            f"its range [{joint.lower:.4g}, {joint.upper:.4g}]."
        )
        if _is_spike(series, outlier_indices, joint_range):
            raise InputError(f"{message} The spike lasts {len(outlier_indices)} frame(s). Correct those values.")
        if is_delta:
            cause = "The deltas drift: compute them between successive values of one signal, or use absolute values."
        else:
            cause = _diagnose_violation(series, joint, tolerance, max_magnitude=np.abs(joints).max())
        raise MappingMismatchError(f"{message} {cause} Declare the correct units, sign and offset.")


def _get_limit_tolerance(joint: Joint) -> float:
    return max(0.1 * (joint.upper - joint.lower), 0.2 if joint.kind == "revolute" else 0.005)


def _is_within_limits(values: np.ndarray, joint: Joint, tolerance: float) -> np.ndarray:
    return (joint.lower - tolerance <= values) & (values <= joint.upper + tolerance)


def _diagnose_violation(series: np.ndarray, joint: Joint, tolerance: float, max_magnitude: float) -> str:
    """Return the most likely mapping error. ``max_magnitude`` is the largest absolute value over all joints."""
    if np.isfinite(tolerance) and _is_within_limits(-series, joint, tolerance).all():
        return "The sign may be reversed ('scale: -1')."
    if joint.kind == "revolute":
        if max_magnitude > 2 * np.pi and _is_within_limits(np.radians(series), joint, tolerance).all():
            return "The values may be degrees."
    elif 0 <= series.min() <= series.max() <= 1:
        return "The values may be a fraction of the range ('span: [0, 1]')."
    elif _is_within_limits(series / 1000, joint, tolerance).all():
        return "The values may be millimetres."
    return "The column order or the zero position may differ."


def _is_spike(series: np.ndarray, outlier_indices: np.ndarray, joint_range: float) -> bool:
    """Return whether the outliers are few and discontinuous, which indicates a sensor fault and not a wrong mapping."""
    if len(outlier_indices) > _MAX_SPIKE_FRACTION * len(series):
        return False
    return bool(np.abs(np.diff(series)).max() > joint_range / 2)
