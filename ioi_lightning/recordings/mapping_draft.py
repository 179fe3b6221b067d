"""Drafts a mapping from the names and value ranges of a dataset's signals, for the user to review."""

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.column_matching import (
    Bounds,
    Column,
    JointGroups,
    RobotArm,
    compute_bounds,
    find_vector_signals,
    group_joints,
    match_columns,
)
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.recordings.mapping import BUNDLED_MAPPINGS_DIRECTORY
from ioi_lightning.recordings.robot_types import infer_default_units
from ioi_lightning.recordings.signal_aliases import resolve_alias
from ioi_lightning.robot.bundled import find_urdf, get_bundled_name
from ioi_lightning.robot.grippers import Finger
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import Joint
from ioi_lightning.runtime.files import read_text

_TICKS_PER_REVOLUTION = 4096
_FOOTER = "# 'ioi calibrate DATA --mapping THIS.yaml --out NEW.yaml' fits the signs, offsets and cameras to the video."


class SignalRange(NamedTuple):
    """A signal's number of columns, and its minimum and maximum over all of them."""

    width: int
    low: float
    high: float


def compute_signal_ranges(*episodes: Episode) -> dict[str, SignalRange]:
    """Return the range of each numeric signal over all readable ``episodes``."""
    return {
        name: SignalRange(extrema.shape[1], float(np.nanmin(extrema)), float(np.nanmax(extrema)))
        for name, extrema in compute_bounds(episodes).items()
    }


def draft_mapping(episodes: Sequence[Episode], robot_name: str | None, robot_type: str = "") -> str:
    """Return the YAML text of a mapping for ``episodes``, with a comment on each guess.

    Args:
        robot_name: A bundled robot or the path of a URDF or MJCF file. If None, the draft has placeholders.
        robot_type: The dataset's name for its robot, which may imply the units.
    """
    bounds = compute_bounds(episodes)
    if robot_name is None:
        return _draft_without_robot(bounds, robot_type)
    urdf = find_urdf(robot_name)
    if get_bundled_name(urdf) == "so101" and _is_older_so101(bounds):
        return read_text(BUNDLED_MAPPINGS_DIRECTORY / "so101_older.yaml") + _FOOTER

    robot = Robot.from_urdf(urdf)
    joints = group_joints(robot)
    arms, comments = match_columns(bounds, joints)
    action_lines = [line for arm in arms for line in _format_arm_actions(robot, joints, arm, robot_type)]
    if not arms:
        comment = "no signal has enough columns; for poses, see 'link' in docs/reference/mappings.md"
        action_lines = [_format_action("SIGNAL", joints.arm, "units: radians", comment)]
    urdf_text = get_bundled_name(urdf) or json.dumps(str(urdf.resolve()))
    return "\n".join([*_format_robot(urdf_text, robot, arms), "actions:", *action_lines, *comments, _FOOTER])


def check_arm_count(mapping_name: str, episodes: Sequence[Episode], path: object) -> None:
    """Raise ``InputError`` if ``mapping_name`` is bundled for one SO-101 or Panda, and ``path`` has several."""
    robot_name = mapping_name.partition("_")[0]
    is_bundled = mapping_name in {file.stem for file in BUNDLED_MAPPINGS_DIRECTORY.glob("*.yaml")}
    if not is_bundled or robot_name not in ("so101", "panda"):
        return
    arms, _ = match_columns(compute_bounds(episodes[:1]), group_joints(Robot.from_urdf(find_urdf(robot_name))))
    if len(arms) > 1:
        command = shlex.join(["ioi", "inspect", str(path), "--robot", robot_name, "--draft", "draft.yaml"])
        raise InputError(
            f"{path} has the joints of {len(arms)} robot arms, but the mapping {mapping_name} is for one. Write a "
            f"mapping for all of them, and pass it as --mapping draft.yaml: {command}"
        )


def _draft_without_robot(bounds: Bounds, robot_type: str) -> str:
    if vector_signals := find_vector_signals(bounds):
        signal = vector_signals[0]
        columns = [Column(signal, *extrema) for extrema in bounds[signal].T]
        action_line = _format_action(signal, ["JOINT"], *_guess_units(columns, True, robot_type))
    else:
        action_line = _format_action("SIGNAL", ["JOINT"], "units: radians", "or degrees")
    hint = f" with a URDF or MJCF of {json.dumps(robot_type)}" if robot_type else ""
    lines = [f"robot: ROBOT.urdf  # pass --robot{hint} to fill in the joints", "actions:", action_line]
    if _is_older_so101(bounds):
        lines.append("# If this is an SO-100 or SO-101, use --mapping so101_older instead of this draft.")
    if resolve_alias(bounds, "left_arm"):
        lines.append(
            "# If this is RoboTwin, pass its embodiment instead: --mapping RoboTwin/assets/embodiments/aloha-agilex"
        )
    return "\n".join([*lines, _FOOTER])


def _is_older_so101(bounds: Bounds) -> bool:
    """Detect the column names that LeRobot used before it changed the SO-101's zero positions."""
    return "observation.state/main_shoulder_lift" in bounds and bounds["observation.state"].shape[1] == 6


def _format_robot(urdf: str, robot: Robot, arms: list[RobotArm]) -> list[str]:
    """Return the lines of the ``robot`` key. Several robot arms are spaced along y in proportion to their reach."""
    if len(arms) < 2:
        return [f"robot: {urdf}"]
    reach = np.linalg.norm(robot.forward_kinematics(robot.rest_configuration)[:, :3, 3], axis=1).max()
    left_to_right = sorted(arms, key=lambda arm: "right" in arm.prefix)
    lines = ["robot:  # the base positions are a guess"]
    for arm in arms:
        y = 0.8 * reach * ((len(arms) - 1) / 2 - left_to_right.index(arm))
        lines.append(f"  - {{urdf: {urdf}, prefix: {json.dumps(arm.prefix)}, xyz: [0, {y:.2f}, 0]}}")
    return lines


def _format_arm_actions(robot: Robot, joints: JointGroups, arm: RobotArm, robot_type: str) -> list[str]:
    """Return one action for the revolute joints, one for the prismatic joints, and one for each gripper joint."""
    lines = []
    fingers = [finger for finger in joints.fingers if finger.joint.name in arm.columns]
    # Fingers with a column each are recorded like any other prismatic joint.
    gripper = [] if len(fingers) == 2 else [name for name in arm.columns if name in joints.gripper]
    arm_joints = [name for name in arm.columns if name not in gripper]
    for kind in ("revolute", "prismatic"):
        names = [name for name in arm_joints if robot.joints[name].kind == kind]
        if not names:
            continue
        columns = [arm.columns[name] for name in names]
        conversion, comment = _guess_units(columns, kind == "revolute", robot_type)
        if columns[0].selector.endswith("]"):
            comment = f"the order and {comment}"
        prefixed_names = [arm.prefix + name for name in names]
        lines.append(_format_action(_merge_selectors(columns), prefixed_names, conversion, comment))
    for name in gripper:
        column = arm.columns[name]
        if fingers:
            lines += _format_finger_actions(joints.fingers, column, arm.prefix, robot_type)
        elif guess := _guess_gripper_units(robot.joints[name], column, robot_type):
            lines.append(_format_action(column.selector, [arm.prefix + name], *guess))
    return lines


def _format_finger_actions(fingers: Sequence[Finger], column: Column, prefix: str, robot_type: str) -> list[str]:
    """Return an action for each of two ``fingers``, by which ``column`` moves them in opposite directions."""
    stroke = abs(fingers[0].opened - fingers[0].closed)
    position_span = [abs(fingers[0].closed), abs(fingers[0].opened)]
    guesses = [
        (position_span, "one finger's position"),
        ([0, round(2 * stroke, 6)], "the distance between the fingers"),
    ]
    guess = _guess_gripper_span(column, robot_type)
    for span, quantity in reversed(guesses):
        tolerance = 0.1 * abs(span[1] - span[0])
        if span[0] - tolerance <= column.low and column.high <= span[1] + tolerance:
            guess = f"span: {span}", f"{quantity} in metres is a guess, from values up to {column.high:.4g}"
    if guess is None:
        return []
    conversion, comment = guess
    return [
        _format_action(column.selector, [prefix + joint.name], f"{conversion}, onto: {[closed, opened]}", comment)
        for joint, closed, opened in fingers
    ]


def _guess_gripper_units(joint: Joint, column: Column, robot_type: str) -> tuple[str, str] | None:
    """Return the YAML of the conversion and a comment on it, or None if the column is constant."""
    tolerance = 0.1 * (joint.upper - joint.lower)
    is_within_limits = joint.lower - tolerance <= column.low and column.high <= joint.upper + tolerance
    # An unnamed column that fits a revolute joint's limits is as likely a fraction from 0 to 1.
    is_ambiguous = joint.kind == "revolute" and column.selector.endswith("]")
    if not np.isfinite(tolerance) or (is_within_limits and not is_ambiguous):
        return _guess_units([column], is_revolute=joint.kind == "revolute")
    return _guess_gripper_span(column, robot_type)


def _guess_gripper_span(column: Column, robot_type: str) -> tuple[str, str] | None:
    is_lerobot_motor = column.selector.endswith(".pos") or infer_default_units(robot_type) is not None
    if is_lerobot_motor and column.low >= -5 and 5 < column.high <= 105:
        return "span: [0, 100]", "LeRobot's grippers range from 0 (closed) to 100"
    span = [float(f"{value:.4g}") for value in (column.low, column.high)]
    if not span[0] < span[1]:
        return None
    return f"span: {span}", "the recorded range, as closed then open; swap the values if that is reversed"


def _guess_units(columns: list[Column], is_revolute: bool, robot_type: str = "") -> tuple[str, str]:
    """Return the YAML of the conversion and a comment on it."""
    low = np.fmin.reduce([column.low for column in columns])
    high = np.fmax.reduce([column.high for column in columns])
    magnitude = max(-low, high)
    reason = f"from values of {low:.4g} to {high:.4g}"
    if is_revolute and low >= 0 and 400 < high <= _TICKS_PER_REVOLUTION:
        conversion = f"span: [0, {_TICKS_PER_REVOLUTION}], onto: [-3.14159, 3.14159]"
        return conversion, f"raw servo ticks are a guess, {reason}"
    default_units = infer_default_units(robot_type) if is_revolute and magnitude >= 10 else None
    if default_units == "percent" and magnitude <= 100:
        return (
            "span: [-100, 100]",
            f"percentages of each range are the default of {json.dumps(robot_type)}; or 'units: degrees'",
        )
    # Percentages are clipped at 100, which degrees hardly ever equal.
    if default_units == "degrees" and magnitude != 100:
        return "units: degrees", f"degrees are the default of {json.dumps(robot_type)}; or 'span: [-100, 100]'"
    if is_revolute and columns[0].selector.endswith(".pos") and 97 < magnitude <= 100:
        return "span: [-100, 100]", f"percentages of each range are a guess, {reason}; or 'units: degrees'"
    if is_revolute:
        units = "radians" if magnitude < 10 else "degrees"
    else:
        units = "metres" if magnitude < 2 else "millimetres"
    return f"units: {units}", f"units are a guess, {reason}"


def _merge_selectors(columns: list[Column]) -> str | list[str]:
    """Return a slice if ``columns`` are consecutive columns of one signal, or else their selectors."""
    selectors = [column.selector for column in columns]
    signal, bracket, first_index = selectors[0].removesuffix("]").rpartition("[")
    if bracket and first_index.isdigit():
        start = int(first_index)
        stop = start + len(selectors)
        if selectors == [f"{signal}[{index}]" for index in range(start, stop)]:
            return f"{signal}[{start}:{stop}]"
    return selectors


def _format_action(selectors: str | list[str], joint_names: list[str], conversion: str, comment: str) -> str:
    return f"  - {{read: {json.dumps(selectors)}, joints: {json.dumps(joint_names)}, {conversion}}}  # {comment}"
