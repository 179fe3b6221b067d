"""Identifies gripper joints, by their names or by the kinematics of a parallel-jaw gripper."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import Joint

_MIN_AXIS_ALIGNMENT = 0.99


class Finger(NamedTuple):
    """A prismatic joint of a parallel-jaw gripper, and its two limits in metres."""

    joint: Joint
    closed: float
    opened: float


def is_gripper_joint(name: str) -> bool:
    """Return whether the joint name ``name`` suggests a gripper."""
    return any(keyword in name.lower() for keyword in ("finger", "grip", "jaw"))


def find_finger_pairs(robot: Robot) -> list[tuple[Finger, Finger]]:
    """Return each pair of limited prismatic leaf joints that slide along one axis of the same rigid body."""
    description = robot.description
    movable = [joint for joint in description.joints if joint.kind != "fixed"]
    ancestors = {
        joint: [other for other in description.get_joint_path(joint.parent) if other.kind != "fixed"]
        for joint in movable
    }
    inner_joints = {ancestor for path in ancestors.values() for ancestor in path}
    leaves = [joint for joint in movable if joint.kind == "prismatic" and joint not in inner_joints]
    leaves = [joint for joint in leaves if np.isfinite(joint.upper - joint.lower)]
    poses = dict(zip(robot.link_names, robot.forward_kinematics(np.zeros(len(robot.joints)))))
    pairs = []
    for first, second in combinations(leaves, 2):
        axis, second_axis = (poses[joint.child][:3, :3] @ joint.axis for joint in (first, second))
        alignment = axis @ second_axis
        if ancestors[first] != ancestors[second] or abs(alignment) < _MIN_AXIS_ALIGNMENT:
            continue
        # The fingers move in opposite directions, and are closed where their frames are nearest to each other.
        limits = np.array([first.lower, first.upper])
        second_limits = np.array([second.lower, second.upper])[:: -1 if alignment > 0 else 1]
        separation = axis @ (poses[first.child] - poses[second.child])[:3, 3]
        order = np.argsort(np.abs(separation + limits - alignment * second_limits), stable=True)
        pairs.append((Finger(first, *limits[order].tolist()), Finger(second, *second_limits[order].tolist())))
    return pairs
