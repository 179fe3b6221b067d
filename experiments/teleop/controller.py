"""Converts Cartesian jog commands to joint targets by inverse kinematics, for the robot of any trained model."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.controls.rig import Rig
from ioi_lightning.errors import make_unknown_name_error
from ioi_lightning.robot.embodiment import WORKSPACE_MARGIN
from ioi_lightning.robot.ik import KinematicChain

COMMAND_AXES = ("x", "y", "z", "yaw", "gripper")
"""A command has -1, 0 or 1 for each axis. Yaw is about the world's z axis, and 1 opens the gripper."""

_YAW_AXIS = COMMAND_AXES.index("yaw")
_GRIPPER_AXIS = COMMAND_AXES.index("gripper")
_RELATIVE_TRANSLATION_STEP = 0.01
"""The translation per frame, as a fraction of the workspace's longest side."""
_YAW_STEP = 0.08
"""The rotation per frame, in radians."""
_GRIPPER_TRAVEL_FRAMES = 3
_IK_TOLERANCE = 0.01
"""The maximum position and rotation error, each as a fraction of one step."""
_LOW_DOF_IK_TOLERANCE = 0.9
"""The maximum error along the commanded axis for an arm with under six joints, which cannot reach arbitrary poses."""
_MAX_JOINT_STEP = 0.3
"""The maximum change of a joint per frame. Near a singularity, a small Cartesian step needs a large joint step."""


class ControllerStep(NamedTuple):
    """The joint targets (J,) for the next frame, and a message for each limit that blocked part of the command."""

    joints: np.ndarray
    limit_messages: list[str]


class EndEffectorController:
    """Moves one link and its gripper within the joint limits and the workspace of the training data.

    Args:
        link: The link to move. The default is the link that carries the first gripper, or else the last actuated link.
    """

    def __init__(self, rig: Rig, link: str | None = None) -> None:
        self._embodiment = embodiment = rig.embodiment
        robot = embodiment.robot
        joint_names = embodiment.joint_names
        self.link = link or embodiment.hands[0]
        if self.link not in robot.link_names:
            raise make_unknown_name_error("link", self.link, robot.link_names, "--link")
        rest_values = dict(zip(robot.joint_names, robot.rest_configuration)) | embodiment.held_joints
        fixed_values = {name: value for name, value in rest_values.items() if name not in joint_names}
        self._chain = KinematicChain(robot, self.link, fixed_values)
        self._arm_indices = [joint_names.index(name) for name in self._chain.joint_names]

        gripper_names = []
        for gripper in embodiment.grippers:
            ancestor_names = [joint.name for joint in robot.description.get_joint_path(gripper.parent)]
            if self._chain.joint_names[-1] in ancestor_names:
                gripper_names.append(gripper.name)
        self._gripper_indices = [joint_names.index(name) for name in gripper_names]
        # The limit that is closer to zero is assumed to be the closed position.
        gripper_limits = [sorted(robot.limits[index], key=abs) for index in robot.get_joint_indices(gripper_names)]
        self._closed_values, self._open_values = np.reshape(gripper_limits, (-1, 2)).T

        # The workspace's margin is removed, because it extends below the table.
        longest_side = np.ptp(rig.workspace, axis=0).max() / (1 + 2 * WORKSPACE_MARGIN)
        self._translation_step = _RELATIVE_TRANSLATION_STEP * longest_side
        self._lower_bounds = rig.workspace[0] + WORKSPACE_MARGIN * longest_side
        self._upper_bounds = rig.workspace[1] - WORKSPACE_MARGIN * longest_side

    def compute_pose(self, joints: np.ndarray) -> np.ndarray:
        """Return the link's pose (4, 4) in the world frame for ``joints`` (J,)."""
        return self._embodiment.pose_of(self.link, joints[None])[0]

    def compute_gripper_opening(self, joints: np.ndarray) -> float | None:
        """Return the opening from 0 (closed) to 1, or None if the link has no gripper."""
        if not self._gripper_indices:
            return None
        return float(self._normalize_gripper_joints(joints).mean().clip(0, 1))

    def step(self, joints: np.ndarray, command: np.ndarray) -> ControllerStep:
        """Apply ``command`` for one frame. Axes are solved in sequence, so a blocked axis does not block the others."""
        targets = joints.astype(float)
        limit_messages = []
        for axis in np.flatnonzero(command[:_GRIPPER_AXIS]).tolist():
            candidate, limit_message = self._solve_axis_step(targets, axis, command[axis])
            if limit_message:
                limit_messages.append(limit_message)
            else:
                targets = candidate
        openings = self._normalize_gripper_joints(joints) + command[_GRIPPER_AXIS] / _GRIPPER_TRAVEL_FRAMES
        gripper_ranges = self._open_values - self._closed_values
        targets[self._gripper_indices] = self._closed_values + openings.clip(0, 1) * gripper_ranges
        return ControllerStep(targets, list(dict.fromkeys(limit_messages)))

    def _normalize_gripper_joints(self, joints: np.ndarray) -> np.ndarray:
        return (joints[self._gripper_indices] - self._closed_values) / (self._open_values - self._closed_values)

    def _solve_axis_step(self, joints: np.ndarray, axis: int, sign: float) -> tuple[np.ndarray, str | None]:
        """Return the joint values after one step along ``axis``, and a message if that step must be rejected."""
        current_pose = self.compute_pose(joints)
        target_pose = current_pose.copy()
        if axis == _YAW_AXIS:
            target_pose[:3, :3] = Rotation.from_rotvec([0, 0, sign * _YAW_STEP]).as_matrix() @ current_pose[:3, :3]
        else:
            target_pose[axis, 3] += sign * self._translation_step
        current_arm_joints = joints[self._arm_indices]
        # With the current pose as the first waypoint, the solver stays on the current IK branch.
        solution = self._chain.solve_ik(np.stack([current_pose, target_pose]), current_arm_joints)
        arm_joints = solution.joints[1]
        candidate = joints.copy()
        candidate[self._arm_indices] = arm_joints

        position_error = solution.position_error[1] / self._translation_step
        rotation_error = solution.rotation_error[1] / _YAW_STEP
        has_converged = position_error < _IK_TOLERANCE and rotation_error < _IK_TOLERANCE
        saturated_joints = self._find_saturated_joints(arm_joints)
        # A redundant joint can compensate for a saturated one, but for yaw that would rotate the whole arm.
        if axis == _YAW_AXIS and self._chain.joint_names[-1] in saturated_joints:
            return candidate, f"{saturated_joints[-1]} is at its limit."
        previously_saturated = self._find_saturated_joints(current_arm_joints)
        newly_saturated = [name for name in saturated_joints if name not in previously_saturated]
        if not has_converged and newly_saturated:
            return candidate, f"{newly_saturated[0]} is at its limit."
        axis_error = rotation_error if axis == _YAW_AXIS else position_error
        is_reachable = has_converged or (len(arm_joints) < 6 and axis_error < _LOW_DOF_IK_TOLERANCE)
        if not is_reachable or np.abs(arm_joints - current_arm_joints).max() > _MAX_JOINT_STEP:
            return candidate, "The target pose is out of reach."
        if self._compute_workspace_violation(candidate) > self._compute_workspace_violation(joints) + 1e-4:
            return candidate, "The robot is at the boundary of the training data's workspace."
        return candidate, None

    def _find_saturated_joints(self, arm_joints: np.ndarray) -> list[str]:
        lower_limits, upper_limits = self._chain.limits.T
        is_saturated = (arm_joints <= lower_limits) | (arm_joints >= upper_limits)
        return [self._chain.joint_names[index] for index in np.flatnonzero(is_saturated)]

    def _compute_workspace_violation(self, joints: np.ndarray) -> float:
        """Return the distance by which the robot's bounding box exceeds the workspace, summed over the six faces."""
        world_from_link = self._embodiment.forward_kinematics(joints[None])
        lower_corner, upper_corner = self._embodiment.robot.mesh.compute_bounds(world_from_link)
        return float(np.maximum([self._lower_bounds - lower_corner, upper_corner - self._upper_bounds], 0).sum())
