"""The robot model of a calibration: surface samples, their forward kinematics, and the Jacobian of their pixels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.parameters import MIN_DEPTH, TRANSLATION, Estimate, RobotCorrection, build_transform
from ioi_lightning.calibration.projection_jacobian import compute_camera_jacobian
from ioi_lightning.errors import InputError
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.robot.embodiment import Embodiment

_MAX_FACES = 50_000
_SPARSE_SAMPLES_PER_ARM = 128
_DENSE_SAMPLES_PER_ARM = 1200


class SurfaceSamples(NamedTuple):
    """Points on the robot's surface, sorted by link."""

    points: np.ndarray
    """(N, 3), each in its link's frame."""
    normals: np.ndarray
    """(N, 3), each in its link's frame."""
    links: np.ndarray
    """(N,) link indices."""


class Body:
    """An embodiment, prepared for calibration.

    Args:
        embodiment: The robot and its J driven joints.
        pivot: (J,) the mean recorded joint values, about which gains are applied.
        offsets: (J,) the joint values at which the recorded signals are 0. A mapping's wrong sign reflects about them.
        bases: The root links of further robot arms, whose poses are estimated.
    """

    def __init__(
        self, embodiment: Embodiment, pivot: np.ndarray, offsets: np.ndarray | None = None, bases: Sequence[str] = ()
    ) -> None:
        robot = embodiment.robot
        self.embodiment = embodiment
        self.pivot = pivot
        self.mapping_offsets = np.zeros_like(pivot) if offsets is None else offsets
        self.joint_limits = robot.limits[robot.get_joint_indices(embodiment.joint_names)]
        """(J, 2) lower and upper limits."""
        self.mesh = _decimate(robot.mesh)
        self.movable_joints = [joint for joint in robot.description.joints if joint.kind != "fixed"]
        """All joints that are not fixed, including mimic joints."""
        self.child_links = [robot.link_names.index(joint.child) for joint in self.movable_joints]
        self.base_links = [robot.link_names.index(link) for link in bases]
        chains = [{joint.child for joint in robot.description.get_joint_path(link)} for link in robot.link_names]
        self.is_below_joint = np.array([[joint.child in chain for joint in self.movable_joints] for chain in chains])
        """(links, movable joints) whether each link is a descendant of each joint."""
        self.is_below_base = np.array([[base in chain for base in bases] for chain in chains], bool)
        """(links, bases)."""
        self._arm_masks = [~self.is_below_base.any(1), *self.is_below_base.T]
        self.coupling = self._compute_coupling()
        """(movable joints, J) derivative of each movable joint by each driven joint."""
        self.is_driven_by = self.is_below_joint @ np.abs(self.coupling) > 0
        """(links, J) whether each driven joint moves each link."""
        self.is_moving_link = self.is_driven_by.any(1)
        if not self.is_moving_link[self.mesh.face_parts].any():
            raise InputError("The mapping's joints move none of the links that it draws. Check 'draw' and 'actions'.")
        arm_count = len(self._arm_masks)
        self.size = float(np.sqrt(self._compute_moving_areas().sum() / arm_count))
        """The square root of the area of one robot arm's moving links, in metres. It approximates the arm's reach."""
        self.sparse_samples = self._sample_surface(_SPARSE_SAMPLES_PER_ARM * arm_count)
        self.dense_samples = self._sample_surface(_DENSE_SAMPLES_PER_ARM * arm_count)

    def _compute_coupling(self) -> np.ndarray:
        names = self.embodiment.joint_names
        joints = {joint.name: joint for joint in self.embodiment.robot.description.joints}
        coupling = np.zeros((len(self.movable_joints), len(names)))
        for index, joint in enumerate(self.movable_joints):
            multiplier = 1.0
            while joint.leader is not None:
                multiplier *= joint.multiplier
                joint = joints[joint.leader]
            if joint.name in names:
                coupling[index, names.index(joint.name)] = multiplier
        return coupling

    @cached_property
    def arms(self) -> list[Body]:
        """For each robot arm, a copy of this body with surface samples on that arm only."""
        if not self.base_links:
            return [self]
        arms = []
        for link_mask in self._arm_masks:
            arm = copy(self)
            arm.is_moving_link = self.is_moving_link & link_mask
            arm.sparse_samples = arm._sample_surface(_SPARSE_SAMPLES_PER_ARM)
            arm.dense_samples = arm._sample_surface(_DENSE_SAMPLES_PER_ARM)
            arms.append(arm)
        return arms

    @cached_property
    def is_root_joint(self) -> np.ndarray:
        """(J,) mask of the joints that move all of a robot arm's moving links."""
        return np.any([self.is_driven_by[self.is_moving_link & mask].all(0) for mask in self._arm_masks], 0)

    @cached_property
    def is_revolute(self) -> np.ndarray:
        """(J,) mask of the revolute joints."""
        return np.array([self.embodiment.robot.joints[name].kind == "revolute" for name in self.embodiment.joint_names])

    def _compute_moving_areas(self) -> np.ndarray:
        """Return each face's area in float64, or 0 if its link does not move."""
        a, b, c = self.mesh.vertices[self.mesh.faces].astype(float).transpose(1, 0, 2)
        return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2 * self.is_moving_link[self.mesh.face_parts]

    def _sample_surface(self, count: int) -> SurfaceSamples:
        """Sample the moving links systematically. Small links are oversampled, as often only the gripper is in view."""
        generator = np.random.default_rng(0)
        links = self.mesh.face_parts
        areas = self._compute_moving_areas()
        weights = areas / np.sqrt(np.bincount(links, areas)[links] + 1e-12)
        order = np.argsort(links, kind="stable")
        quantiles = (np.arange(count) + 0.5) / count
        faces = order[np.searchsorted(np.cumsum(weights[order]), quantiles * weights.sum())]
        barycentric = generator.dirichlet(np.ones(3), count)
        points = np.einsum("nc,nci->ni", barycentric, self.mesh.vertices[self.mesh.faces[faces]])
        return SurfaceSamples(points, self.mesh.normals[faces].astype(float), links[faces].astype(int))

    def forward_kinematics(self, recorded_joints: np.ndarray, correction: RobotCorrection) -> np.ndarray:
        """Return ``world_from_link`` (T, links, 4, 4) for ``recorded_joints`` (T, J), after ``correction``."""
        joints = self.pivot + correction.offset + correction.gain * (recorded_joints - self.pivot)
        poses = self.embodiment.forward_kinematics(joints)
        for base, link_mask, pose_vector in zip(self.base_links, self.is_below_base.T, correction.bases):
            transform = build_transform(pose_vector)
            origin = poses[0, base, :3, 3]
            transform[:3, 3] += origin - transform[:3, :3] @ origin
            poses[:, link_mask] = transform @ poses[:, link_mask]
        return poses


def _decimate(mesh: Mesh) -> Mesh:
    """Simplify a large mesh by vertex clustering. CAD exports have 250,000 faces, most far smaller than a pixel."""
    if len(mesh.faces) <= _MAX_FACES:
        return mesh
    cell_size = np.ptp(mesh.vertices, axis=0).max() / 150
    cells = np.column_stack([mesh.parts, np.rint(mesh.vertices / cell_size).astype(np.int32)])
    _, first_indices, clusters = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    vertices = np.column_stack([np.bincount(clusters, axis) / np.bincount(clusters) for axis in mesh.vertices.T])
    faces = clusters[mesh.faces]
    is_valid = (faces != np.roll(faces, 1, 1)).all(1)
    return Mesh(
        vertices.astype(np.float32), faces[is_valid].astype(np.int32), mesh.colours[is_valid], mesh.parts[first_indices]
    )


@dataclass(frozen=True)
class PosedBody:
    """A body's link poses in F frames. The methods' ``pose_indices`` index those frames."""

    body: Body
    correction: RobotCorrection
    recorded_joints: np.ndarray
    """(F, J), after the lag."""
    joint_velocities: np.ndarray
    """(F, J) per timestep."""
    poses: np.ndarray
    """(F, links, 4, 4) ``world_from_link``."""

    @classmethod
    def from_frames(
        cls, body: Body, observations: Observations, frames: np.ndarray, correction: RobotCorrection
    ) -> PosedBody:
        """Pose ``body`` in the frames of ``observations`` with the indices ``frames``."""
        joints = observations.get_joints(frames, correction.lag)
        later_joints = observations.get_joints(frames, correction.lag - 0.5)
        earlier_joints = observations.get_joints(frames, correction.lag + 0.5)
        return cls(body, correction, joints, later_joints - earlier_joints, body.forward_kinematics(joints, correction))

    def transform_points(self, pose_indices: np.ndarray, links: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Transform ``points`` (..., 3) from the frames of ``links`` to the world. The arguments broadcast."""
        poses = self.poses[pose_indices, links]
        return np.einsum("...ij,...j->...i", poses[..., :3, :3], points) + poses[..., :3, 3]

    def transform_samples(self, samples: SurfaceSamples, frame_stride: int = 1) -> np.ndarray:
        """Return (frames, N, 3) world positions of ``samples``, in every ``frame_stride``-th frame."""
        pose_indices = np.arange(0, len(self.poses), frame_stride)
        return self.transform_points(pose_indices[:, None], samples.links, samples.points)

    def compute_visibility(self, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
        """Return the depths of the sparse surface samples in up to 16 frames, and the mask of those in view."""
        camera = estimate.camera
        world_points = self.transform_samples(self.body.sparse_samples, 1 + len(self.poses) // 16)
        depths = camera.transform_points(world_points)[..., 2]
        is_in_image = (np.abs(estimate.project(world_points) / camera.principal_point - 1) < 1).all(-1)
        return depths, (depths > MIN_DEPTH) & is_in_image

    def compute_apparent_size(self, estimate: Estimate) -> float:
        """Return ``body.size`` in pixels, at the median depth of the surface samples that are in view."""
        depths, is_visible = self.compute_visibility(estimate)
        depth = np.median(depths[is_visible]) if is_visible.any() else self.body.size
        return float(estimate.camera.focal_length[0] * self.body.size / depth)

    @cached_property
    def _joint_twists(self) -> np.ndarray:
        """(F, 6, movable joints) spatial twist (angular, linear) of each joint, in the world frame."""
        joints = self.body.movable_joints
        poses = self.poses[:, self.body.child_links]
        axes = np.einsum("fhij,hj->fhi", poses[..., :3, :3], [joint.axis for joint in joints])
        is_revolute = np.array([joint.kind == "revolute" for joint in joints])[:, None]
        linear = np.where(is_revolute, np.cross(poses[..., :3, 3], axes), axes)
        return np.concatenate([axes * is_revolute, linear], -1).mT

    def compute_jacobian(
        self, estimate: Estimate, pose_indices: np.ndarray, links: np.ndarray, world_points: np.ndarray
    ) -> np.ndarray:
        """Return the (..., 2, parameters) Jacobian of the pixels of ``world_points``, which are fixed to ``links``."""
        body = self.body
        gain = self.correction.gain
        d_camera = compute_camera_jacobian(estimate, world_points)
        d_point = d_camera[..., TRANSLATION] @ estimate.camera.rotation
        d_twist = np.concatenate([np.cross(world_points[..., None, :], d_point), d_point], -1)
        d_movable = d_twist @ self._joint_twists[pose_indices] * body.is_below_joint[links][..., None, :]
        d_offset = d_movable @ body.coupling
        d_lag = -d_offset @ (gain * self.joint_velocities)[pose_indices][..., None]
        d_log_gain = d_offset * (gain * (self.recorded_joints - body.pivot))[pose_indices][..., None, :]
        blocks = [d_camera, d_lag, d_offset, d_log_gain]
        for base, link_mask in zip(body.base_links, body.is_below_base.T):
            lever_arm = (world_points - self.poses[0, base, :3, 3])[..., None, :]
            d_base = np.concatenate([np.cross(lever_arm, d_point), d_point], -1)
            blocks.append(d_base * link_mask[links][..., None, None])
        return np.concatenate(blocks, -1)
