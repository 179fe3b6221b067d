"""The estimated parameters of a calibration, and their Gaussian prior.

Steps, Jacobians and covariances share one layout, the parameter vector: camera rotation (3) and translation (3), log
focal length, log aspect ratio, radial distortion, lag, joint offsets (J), log joint gains (J) and base poses (6 each).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.render.camera import Camera

MIN_DEPTH = 0.03
"""The near plane of estimated cameras, in metres."""

# Indices into the parameter vector.
POSE = slice(0, 6)
TRANSLATION = slice(3, 6)
FOCAL = 6
ASPECT = 7
DISTORTION = 8
LAG = 9


class RobotCorrection(NamedTuple):
    """Maps recorded joint values q to true ones: ``pivot + offset + gain * (q - pivot)``, with ``Body.pivot``."""

    gain: np.ndarray
    """(J,). Negative for a joint whose recorded sign is reversed."""
    offset: np.ndarray
    """(J,) in radians or metres."""
    lag: float
    """The number of frames by which the video lags behind the recorded joints."""
    bases: np.ndarray
    """(bases, 6) for each further robot arm: a rotation vector about its base, then a translation, in world axes."""

    @classmethod
    def identity(cls, joint_count: int, base_count: int) -> RobotCorrection:
        """Return the correction that changes nothing."""
        return cls(np.ones(joint_count), np.zeros(joint_count), 0.0, np.zeros((base_count, 6)))


@dataclass(frozen=True)
class Estimate:
    """A value for every parameter."""

    camera: Camera
    correction: RobotCorrection
    distortion: float = 0.0
    """Barrel distortion k, which maps the normalized radius r to ``r / sqrt(1 + k * r ** 2)``."""

    def project(self, world_points: np.ndarray) -> np.ndarray:
        """Project points (..., 3) to distorted pixel coordinates (..., 2)."""
        normalized = self.camera.project_normalized(world_points)
        return self.camera.denormalize(normalized * compute_distortion_scale(normalized, self.distortion))

    def undistort(self, pixels: np.ndarray) -> np.ndarray:
        """Convert distorted pixel coordinates (..., 2) to those of the pinhole ``camera``."""
        normalized = self.camera.normalize(pixels)
        return self.camera.denormalize(normalized * compute_distortion_scale(normalized, -self.distortion))

    def apply_step(self, step: np.ndarray) -> Estimate:
        """Return this estimate, updated by the parameter vector ``step``."""
        offset_step, log_gain_step, base_step = split_robot_parameters(step, len(self.correction.gain))
        correction = RobotCorrection(
            self.correction.gain * np.exp(log_gain_step),
            self.correction.offset + offset_step,
            self.correction.lag + float(step[LAG]),
            self.correction.bases + base_step,
        )
        camera = update_camera(self.camera, step[POSE], np.array([step[FOCAL], step[FOCAL] + step[ASPECT]]))
        return Estimate(camera, correction, max(self.distortion + float(step[DISTORTION]), 0.0))


@dataclass(frozen=True)
class Prior:
    """An independent Gaussian prior on all parameters but the camera pose. A standard deviation of 0 fixes a value."""

    intrinsics: np.ndarray
    """(4,) mean of fx, fy, cx and cy. The principal point is always fixed."""
    correction: RobotCorrection
    """The mean of the robot parameters."""
    focal_std: float
    """In log space, as are ``aspect_std`` and ``gain_std``."""
    aspect_std: float
    distortion_std: float
    lag_std: float
    offset_std: np.ndarray
    gain_std: np.ndarray
    base_std: np.ndarray
    fit_root_offsets: bool = False
    """Whether the offsets of ``Body.is_root_joint`` are free. Tracks cannot separate them from the camera pose."""

    @property
    def std(self) -> np.ndarray:
        """The standard deviations, as a parameter vector."""
        scalars = [self.focal_std, self.aspect_std, self.distortion_std, self.lag_std]
        return np.concatenate([np.full(6, np.inf), scalars, self.offset_std, self.gain_std, self.base_std.ravel()])

    def compute_residual(self, estimate: Estimate) -> np.ndarray:
        """Return ``estimate`` minus the prior mean, as a parameter vector."""
        log_fx, log_fy = np.log(estimate.camera.focal_length / self.intrinsics[:2])
        actual = estimate.correction
        mean = self.correction
        scalars = [log_fx, log_fy - log_fx, estimate.distortion, actual.lag - mean.lag]
        robot = [actual.offset - mean.offset, np.log(actual.gain / mean.gain), (actual.bases - mean.bases).ravel()]
        return np.concatenate([np.zeros(6), scalars, *robot])

    def fix_parameters(self, mask: np.ndarray) -> Prior:
        """Return this prior with a standard deviation of 0 wherever the parameter vector ``mask`` is true."""
        std = np.where(mask, 0, self.std)
        offset_std, gain_std, base_std = split_robot_parameters(std, len(self.offset_std))
        return replace(
            self,
            focal_std=float(std[FOCAL]),
            aspect_std=float(std[ASPECT]),
            distortion_std=float(std[DISTORTION]),
            lag_std=float(std[LAG]),
            offset_std=offset_std,
            gain_std=gain_std,
            base_std=base_std,
        )


def split_robot_parameters(vector: np.ndarray, joint_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return views of the offsets (J,), log gains (J,) and base poses (bases, 6) in a parameter vector."""
    offsets, log_gains, bases = np.split(vector[LAG + 1 :], [joint_count, 2 * joint_count])
    return offsets, log_gains, bases.reshape(-1, 6)


def update_camera(camera: Camera, pose_step: np.ndarray, log_focal_step: np.ndarray) -> Camera:
    """Move ``camera`` by ``pose_step`` (..., 6) in its own frame, and add ``log_focal_step`` to log fx and log fy."""
    parameters = camera.parameters
    parameters[..., :2] *= np.exp(log_focal_step)
    camera_from_world = build_transform(pose_step) @ camera.camera_from_world
    return Camera.from_parameters(parameters, camera_from_world, camera.size, camera.near)


def compute_distortion_scale(normalized: np.ndarray, distortion: float) -> np.ndarray:
    """Return the (..., 1) factor that distorts normalized coordinates (..., 2). ``-distortion`` gives the inverse."""
    return np.maximum(1 + distortion * (normalized[..., :1] ** 2 + normalized[..., 1:] ** 2), 0.2) ** -0.5


def build_transform(pose_vector: np.ndarray) -> np.ndarray:
    """Build rigid transforms (..., 4, 4) from ``pose_vector`` (..., 6): a rotation vector, then a translation."""
    matrices = np.tile(np.eye(4), (*pose_vector.shape[:-1], 1, 1))
    matrices[..., :3, :3] = Rotation.from_rotvec(pose_vector[..., :3]).as_matrix()
    matrices[..., :3, 3] = pose_vector[..., 3:]
    return matrices
