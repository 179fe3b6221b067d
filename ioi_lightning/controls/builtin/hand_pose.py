"""The end effectors' poses in the world frame, and the gripper joints."""

import numpy as np

from ioi_lightning.controls.base import VectorControl


class HandPose(VectorControl):
    """For each end effector, its position and 6D rotation (the first two columns), followed by all gripper joints."""

    name = "hand_pose"

    def __call__(self, joints: np.ndarray, camera: None) -> np.ndarray:
        embodiment = self.rig.embodiment
        columns = []
        for end_effector in embodiment.hands:
            pose = embodiment.pose_of(end_effector, joints)
            columns += [pose[:, :3, 3], pose[:, :3, 0], pose[:, :3, 1]]
        gripper_indices = [embodiment.joint_names.index(joint.name) for joint in embodiment.grippers]
        return np.concatenate([*columns, joints[:, gripper_indices]], 1)
