"""A robot together with the subset of its joints that a dataset drives."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ioi_lightning.errors import make_unknown_name_error
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import Joint

WORKSPACE_MARGIN = 0.03
"""Padding around a workspace, as a fraction of its longest side."""
_GRIPPER_PATTERN = re.compile("grip|finger|jaw", re.IGNORECASE)


@dataclass(frozen=True)
class Embodiment:
    """A robot, and the J joints that the data drives."""

    robot: Robot
    joint_names: list[str]
    """The driven joints, in the column order of every (T, J) array."""
    held_joints: dict[str, float]
    """Constant values of other joints. The remaining joints are at ``robot.rest_configuration``."""

    def forward_kinematics(self, joints: np.ndarray) -> np.ndarray:
        """Return the world poses (T, links, 4, 4) of all links for ``joints`` (T, J)."""
        values = self.held_joints | dict(zip(self.joint_names, joints.T))
        return self.robot.forward_kinematics(self.robot.make_configuration(values))

    def pose_of(self, link: str, joints: np.ndarray) -> np.ndarray:
        """Return the world poses (T, 4, 4) of ``link`` for ``joints`` (T, J)."""
        if link not in self.robot.link_names:
            raise make_unknown_name_error("link", link, self.robot.link_names)
        return self.forward_kinematics(joints)[:, self.robot.link_names.index(link)]

    @cached_property
    def _leaf_joints(self) -> list[Joint]:
        """The driven joints that have no driven descendant."""
        driven = [self.robot.joints[name] for name in self.joint_names]
        description = self.robot.description
        ancestors = {ancestor.name for joint in driven for ancestor in description.get_joint_path(joint.parent)}
        return [joint for joint in driven if joint.name not in ancestors]

    @cached_property
    def grippers(self) -> list[Joint]:
        """The driven leaf joints that have finite limits, and that are prismatic or named like a gripper."""
        candidates = [
            joint for joint in self._leaf_joints if joint.kind == "prismatic" or _GRIPPER_PATTERN.search(joint.name)
        ]
        return [joint for joint in candidates if np.isfinite(joint.upper - joint.lower)]

    @cached_property
    def hands(self) -> list[str]:
        """The end-effector link of each robot arm: the parent of its gripper, or else its last driven link."""
        links = [joint.parent for joint in self.grippers]
        links += [joint.child for joint in self._leaf_joints if joint not in self.grippers]
        return list(dict.fromkeys(links))


def compute_workspace(embodiment: Embodiment, joints: np.ndarray) -> np.ndarray:
    """Return the padded bounding box (2, 3) of the drawn links over all configurations ``joints`` (T, J)."""
    mesh = embodiment.robot.mesh
    batches = np.array_split(joints, 1 + len(joints) // 256)
    corners = np.concatenate([mesh.compute_bounds(embodiment.forward_kinematics(batch)) for batch in batches])
    lower = corners.min(0)
    upper = corners.max(0)
    margin = WORKSPACE_MARGIN * (upper - lower).max()
    return np.stack([lower - margin, upper + margin])
