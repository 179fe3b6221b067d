"""Each end effector's image coordinates in the camera of ``usual_view``, with its pose and gripper opening."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ioi_lightning.calibration.viewpoint import Viewpoint
from ioi_lightning.controls.base import VectorControl
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Arrays

from .usual_view import UsualView

FEATURES_PER_END_EFFECTOR = 12
"""Image x and y in [-1, 1] (2), world position (3), two rotation columns (6) and gripper opening (1)."""
_MIN_DEPTH = 0.01
"""Metres. It keeps the projection finite for points at or behind the camera."""


class HandInView(VectorControl):
    """``FEATURES_PER_END_EFFECTOR`` values for each end effector, whose position is the centroid of its fingers."""

    name = "hand_in_view"
    fits_camera = True

    def fit(self, examples: Sequence[Episode]) -> Arrays:
        """Fit the same camera as ``usual_view``."""
        return UsualView(self.rig, self.data).fit(examples)

    @property
    def width(self) -> int:
        """The number of values per frame. Unlike the default, it is available before ``fit``."""
        return FEATURES_PER_END_EFFECTOR * len(self.rig.embodiment.hands)

    def compute_statistics(self, examples: Sequence[Episode]) -> Arrays:
        """Return statistics that leave the image coordinates unchanged, so that a scheme can sample the frame there."""
        statistics = super().compute_statistics(examples)
        is_image_coordinate = np.arange(self.width) % FEATURES_PER_END_EFFECTOR < 2
        return {
            "mean": np.where(is_image_coordinate, 0, statistics["mean"]),
            "std": np.where(is_image_coordinate, 1, statistics["std"]),
        }

    def __call__(self, joints: np.ndarray, camera: None) -> np.ndarray:
        embodiment = self.rig.embodiment
        poses = embodiment.forward_kinematics(joints)
        columns = []
        for end_effector, (links, centroids) in self._finger_links.items():
            position = np.einsum("tlij,lj->ti", poses[:, links, :3], centroids) / len(links)
            axes = poses[:, embodiment.robot.link_names.index(end_effector), :3, :2].reshape(len(joints), 6)
            grippers = [joint.name for joint in embodiment.grippers if joint.parent == end_effector]
            opening = joints[:, [embodiment.joint_names.index(name) for name in grippers]].sum(1, keepdims=True)
            columns += [self._project(position), position, axes, opening]
        return np.concatenate(columns, 1)

    def _project(self, points: np.ndarray) -> np.ndarray:
        """Project world ``points`` (T, 3) to image coordinates (T, 2), in which the frame spans [-1, 1]."""
        fitted = self.fitted
        viewpoint = Viewpoint(fitted["camera_from_world"], float(fitted["focal"]), float(fitted["aspect"]))
        camera_points = points @ viewpoint.camera_from_world[:3, :3].T + viewpoint.camera_from_world[:3, 3]
        homogeneous = camera_points @ viewpoint.to_camera(self.data.size).intrinsics.T
        pixels = homogeneous[:, :2] / np.maximum(homogeneous[:, 2:], _MIN_DEPTH)
        return (2 * pixels / self.data.size[::-1] - 1).clip(-3, 3)

    @cached_property
    def _finger_links(self) -> dict[str, tuple[list[int], np.ndarray]]:
        """For each end effector, its descendant links with a mesh, or else itself, and their centroids (links, 4)."""
        robot = self.rig.embodiment.robot
        mesh = self.rig.mesh
        centroids = {link: mesh.vertices[mesh.parts == link].mean(0) for link in np.unique(mesh.parts).tolist()}
        paths = {link: robot.description.get_joint_path(robot.link_names[link]) for link in centroids}
        finger_links = {}
        for end_effector in self.rig.embodiment.hands:
            links = [link for link, path in paths.items() if any(joint.parent == end_effector for joint in path)]
            links = links or [robot.link_names.index(end_effector)]
            finger_links[end_effector] = links, np.array([[*centroids.get(link, np.zeros(3)), 1] for link in links])
        return finger_links
