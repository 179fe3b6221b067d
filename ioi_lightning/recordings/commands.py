"""Finds the signals that ``data.commanded`` reads, and checks that the measured joints follow them."""

import re
from collections.abc import Sequence

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media.csv_table import normalize_column_name
from ioi_lightning.recordings.actions import Signals, resolve_selector
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.faults import MappingMismatchError
from ioi_lightning.recordings.mapping import Action
from ioi_lightning.recordings.signal_aliases import get_column_names
from ioi_lightning.robot.embodiment import Embodiment

_STATE_PREFIX_PATTERN = re.compile(r"(observation\.state|observations/qpos|state)(?=$|\.)|observation(?=\.)")
_COLUMN_ROLE_WORDS = {"pos", "position", "state", "action", "cmd", "command", "target", "leader", "follower"}
_CANDIDATE_LAGS = range(-4, 17)
"""The delays of the measured joints behind the commands that are searched, in rows."""
_MAX_OFFSET = 0.4
"""The largest median tracking error of a robot arm's joint, in radians."""
_MAX_RELATIVE_ERROR = 0.6
"""The largest standard deviation of the tracking error, relative to the joint's. It is below 0.4 on real robots."""
_MIN_JOINT_MOTION = 0.1
_MIN_ARM_MOTION = 0.03
"""Standard deviations in radians, below which a joint or all joints together count as idle."""
_MIN_GRIPPER_MOTION = 0.25
"""As a fraction of the gripper's range."""
_HINT = "Name the signals that hold absolute joint targets with 'commanded', next to 'read', or unset data.commanded."


def find_commanded_actions(
    recording: Recording, actions: Sequence[Action], signals: Signals, name: str
) -> list[Action]:
    """Return for each of ``actions`` the one that reads its commands, whose row k leads to frame k + 1.

    An action that already reads commands is returned unchanged: one with ``leads=1``, or RoboTwin's drive targets.

    Args:
        signals: Those of any episode of ``recording``.
        name: The recording's path or hub id, for error messages.
    """
    commanded_actions = []
    for action in actions:
        if not action.commanded and (action.leads or recording.format == "robotwin"):
            commanded_actions.append(action)
            continue
        if not action.commanded and str(recording.mapping).startswith("libero"):
            raise InputError(f"{name}: LIBERO's actions are controller inputs, not poses. Unset data.commanded.")
        matches = [_match_columns(signals, selector, name) for selector in action.read if not action.commanded]
        if not action.commanded and not (matches and all(matches)):
            raise InputError(
                f"{name}: data.commanded is set, but no signal matches the columns of "
                f"{format_list(action.read or action.joints)} by name or by index. Name it with 'commanded', next to "
                "'read'."
            )
        selectors = action.commanded or tuple(selector for match in matches for selector in match)
        commanded_actions.append(action.model_copy(update={"read": selectors, "leads": 1}))
    return commanded_actions


def _match_columns(signals: Signals, selector: str, location: str) -> list[str]:
    """Return a selector for the command of each column of ``selector``, or an empty list if one has no command."""
    state_key, indices = resolve_selector(signals, selector, location)
    parent_key, _, column_name = state_key.partition("/")
    if parent_key in signals and column_name in (parent_columns := get_column_names(signals, parent_key)):
        state_key, indices = parent_key, [parent_columns.index(column_name)]
    prefix = _STATE_PREFIX_PATTERN.match(state_key)
    candidates = [name + state_key[prefix.end() :] for name in ("action", "actions")] if prefix else []
    command_key = next((key for key in candidates if key in signals), None)
    if command_key is None:
        return []
    state_names = list(map(_normalize_joint_name, get_column_names(signals, state_key)))
    command_names = list(map(_normalize_joint_name, get_column_names(signals, command_key)))
    selectors = []
    for index in indices:
        if state_names and command_names.count(state_names[index]) == 1:
            selectors.append(f"{command_key}[{command_names.index(state_names[index])}]")
        elif index < signals[command_key].shape[1] and not (command_names and command_names[index] in state_names):
            selectors.append(f"{command_key}[{index}]")
        else:
            return []
    return selectors


def _normalize_joint_name(column_name: str) -> str:
    return "_".join(word for word in normalize_column_name(column_name).split("_") if word not in _COLUMN_ROLE_WORDS)


def check_commands(measured: np.ndarray, commanded: np.ndarray, embodiment: Embodiment, location: str) -> None:
    """Raise ``MappingMismatchError`` unless the ``measured`` joints (T, J) follow the ``commanded`` ones.

    Row k of ``commanded`` is the command that leads to frame k, so the expected delay is zero or positive.
    """
    if len(measured) < 4:
        return
    joints = [embodiment.robot.joints[name] for name in embodiment.joint_names]
    is_gripper = np.array([joint in embodiment.grippers for joint in joints])
    is_revolute = np.array([joint.kind == "revolute" for joint in joints])
    ranges = np.array([joint.upper - joint.lower for joint in joints])
    # The range of a prismatic joint counts as pi radians, so that one set of thresholds applies.
    scales = np.where(is_revolute | ~np.isfinite(ranges) | (ranges == 0), 1, np.pi / np.maximum(ranges, 1e-9))
    errors_by_lag = _compute_tracking_errors(measured * scales, commanded * scales, is_revolute)
    mean_errors = {lag: np.abs(errors[:, ~is_gripper]).sum(1).mean() for lag, errors in errors_by_lag.items()}
    lag = min(mean_errors, key=lambda lag: (mean_errors[lag], abs(lag)))
    arm_motion = (measured.std(0) * scales)[~is_gripper]
    is_arm_moving = np.linalg.norm(arm_motion) > _MIN_ARM_MOTION

    is_failed = is_gripper & _find_unresponsive_grippers(measured, commanded, ranges)
    is_failed[~is_gripper] = _find_untracked_joints(errors_by_lag[lag][:, ~is_gripper], arm_motion)
    if is_failed.any():
        names = format_list(np.array(embodiment.joint_names)[is_failed])
        raise MappingMismatchError(
            f"{location}: the measured {names} do not follow their commands, which may be deltas, velocities, or "
            f"columns in another order or unit. {_HINT}"
        )
    if is_arm_moving and lag < 0 and mean_errors[lag] < mean_errors[0] / 2:
        raise MappingMismatchError(
            f"{location}: the recording holds no commands, because their signal does not lead the measured joints, "
            f"but repeats them{f' {-lag - 1} row(s) later' if lag < -1 else ''}. {_HINT}"
        )


def _compute_tracking_errors(
    measured: np.ndarray, commanded: np.ndarray, is_revolute: np.ndarray
) -> dict[int, np.ndarray]:
    """Return measured[k + lag] - commanded[k] for k > 0, by lag. Angles are compared modulo 2 pi."""
    errors_by_lag = {}
    for lag in _CANDIDATE_LAGS:
        if 4 * abs(lag) <= len(measured):
            rows = np.arange(max(1, -lag), len(measured) - max(0, lag))
            errors = measured[rows + lag] - commanded[rows]
            errors_by_lag[lag] = np.where(is_revolute, (errors + np.pi) % (2 * np.pi) - np.pi, errors)
    return errors_by_lag


def _find_untracked_joints(errors: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Return (J,) bool from the tracking ``errors`` (T, J) and each joint's standard deviation ``motion``."""
    is_offset = np.abs(np.median(errors, 0)) > _MAX_OFFSET
    is_uncorrelated = errors.std(0) > _MAX_RELATIVE_ERROR * motion
    total_motion = np.linalg.norm(motion)
    is_arm_uncorrelated = (
        total_motion > _MIN_ARM_MOTION and np.linalg.norm(errors.std(0)) > _MAX_RELATIVE_ERROR * total_motion
    )
    return np.asarray(is_offset | is_uncorrelated & ((motion > _MIN_JOINT_MOTION) | is_arm_uncorrelated))


def _find_unresponsive_grippers(measured: np.ndarray, commanded: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return (J,) bool: whether a joint moves while its command is nearly constant or moves in the other direction.

    A gripper that holds an object stays far from its command, so its tracking error is no evidence.
    """
    extents = np.ptp(measured, axis=0)
    covariances = ((measured - measured.mean(0)) * (commanded - commanded.mean(0))).mean(0)
    is_reversed = covariances < -0.5 * measured.std(0) * commanded.std(0)
    is_constant = np.ptp(commanded, axis=0) < 0.1 * extents
    # At the start of an episode, a gripper can still be moving to a constant command.
    is_moving = np.ptp(measured[len(measured) // 4 :], axis=0) > _MIN_GRIPPER_MOTION * ranges
    return np.asarray(is_moving & (is_reversed | is_constant))
