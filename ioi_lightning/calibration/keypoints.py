"""Derives initial cameras from pixel positions of the end effector's tip, by perspective-n-point."""

from collections.abc import Sequence

import cv2
import numpy as np

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.evidence import Keypoint
from ioi_lightning.calibration.parameters import MIN_DEPTH, Estimate, Prior, RobotCorrection, build_transform
from ioi_lightning.calibration.priors import sample_intrinsics
from ioi_lightning.render.camera import Camera

_SAMPLE_COUNT = 300
_POSITION_STD = 0.04
"""The error of a tip's position under the initial mapping, as a fraction of ``Body.size``."""
_TIP_DISTANCE_RATIO = 0.95


def compute_tip_positions(body: Body, keypoints: Sequence[Keypoint], correction: RobotCorrection) -> np.ndarray:
    """Return the (K, 3) world position of each keypoint.

    The tip is the mean of the vertices of the end effector and its fingers that are farthest from the link's origin.
    """
    robot = body.embodiment.robot
    paths = [{joint.child for joint in robot.description.get_joint_path(link)} for link in robot.link_names]
    all_poses = body.forward_kinematics(np.array([keypoint.joints for keypoint in keypoints]), correction)
    tips = []
    for keypoint, poses in zip(keypoints, all_poses):
        is_selected = np.array([robot.link_names[keypoint.link] in path for path in paths])[body.mesh.parts]
        vertex_poses = poses[body.mesh.parts[is_selected], :3]
        vertices = np.matvec(vertex_poses[..., :3], body.mesh.vertices[is_selected]) + vertex_poses[..., 3]
        origin = poses[keypoint.link, :3, 3]
        vertices = np.vstack([origin, vertices])  # The link may have no visual.
        distances = np.linalg.norm(vertices - origin, axis=1)
        tips.append(vertices[distances >= _TIP_DISTANCE_RATIO * distances.max()].mean(0))
    return np.array(tips)


def sample_keypoint_cameras(body: Body, keypoints: Sequence[Keypoint], prior: Prior, size: tuple[int, int]) -> Camera:
    """Return a batch of cameras, each fitted to ``keypoints`` with a random focal length and perturbed tips."""
    generator = np.random.default_rng(0)
    tips = compute_tip_positions(body, keypoints, prior.correction)
    intrinsics = sample_intrinsics(prior, _SAMPLE_COUNT, generator)
    pixels = np.array([keypoint.pixel for keypoint in keypoints])
    pose_vectors = np.full((_SAMPLE_COUNT, 6), np.nan)
    for pose_vector, (fx, fy, cx, cy) in zip(pose_vectors, intrinsics):
        points = generator.normal(tips, _POSITION_STD * body.size)
        normalized = (pixels - (cx, cy)) / (fx, fy)
        try:
            is_solved, rotation, translation = cv2.solvePnP(
                points, normalized, np.eye(3), None, flags=cv2.SOLVEPNP_SQPNP
            )
        except cv2.error:  # The pixels nearly coincide.
            continue
        if is_solved:
            pose_vector[:] = np.append(rotation, translation)
    is_valid = np.isfinite(pose_vectors).all(1)
    return Camera.from_parameters(intrinsics[is_valid], build_transform(pose_vectors[is_valid]), size, MIN_DEPTH)


def compute_keypoint_error(body: Body, keypoints: Sequence[Keypoint], estimate: Estimate) -> float:
    """Return the median reprojection error of ``keypoints``, in pixels at the working size."""
    projected = estimate.project(compute_tip_positions(body, keypoints, estimate.correction))
    return float(np.median(np.linalg.norm(projected - [keypoint.pixel for keypoint in keypoints], axis=1)))
