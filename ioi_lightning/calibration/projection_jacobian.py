"""Derivatives of projected pixel coordinates by the camera parameters."""

import numpy as np

from ioi_lightning.calibration.parameters import FOCAL, MIN_DEPTH, POSE, Estimate, compute_distortion_scale


def compute_camera_jacobian(estimate: Estimate, world_points: np.ndarray) -> np.ndarray:
    """Return the (..., 2, 9) Jacobian of ``estimate.project`` by pose, log focal length, log aspect and distortion."""
    pinhole = compute_pinhole_jacobian(estimate.camera.transform_points(world_points), np.ones(2))
    normalized = pinhole[..., FOCAL:]  # ... 2 1
    d_normalized = pinhole[..., POSE]
    scale = compute_distortion_scale(normalized[..., 0], estimate.distortion)[..., None]
    d_pose = scale * d_normalized - estimate.distortion * scale**3 * normalized * (normalized.mT @ d_normalized)
    d_focal = scale * normalized
    d_aspect = d_focal * [[0], [1]]
    d_distortion = -0.5 * scale**3 * normalized * (normalized.mT @ normalized)
    return np.concatenate([d_pose, d_focal, d_aspect, d_distortion], -1) * estimate.camera.focal_length[:, None]


def compute_pinhole_jacobian(camera_points: np.ndarray, focal_length: np.ndarray) -> np.ndarray:
    """Return the (..., 2, 7) Jacobian of undistorted pixels by rotation, translation and log focal length.

    The last column equals the pixel coordinates relative to the principal point.

    Args:
        camera_points: (..., 3) in the camera frame.
        focal_length: (..., 2) fx and fy.
    """
    inverse_depth = 1 / np.maximum(camera_points[..., 2], MIN_DEPTH)
    x = camera_points[..., 0] * inverse_depth
    y = camera_points[..., 1] * inverse_depth
    zero = np.zeros_like(x)
    x_row = [-x * y, 1 + x * x, -y, inverse_depth, zero, -x * inverse_depth, x]
    y_row = [-1 - y * y, x * y, x, zero, inverse_depth, -y * inverse_depth, y]
    return np.stack(x_row + y_row, -1).reshape(*x.shape, 2, 7) * focal_length[..., None]
