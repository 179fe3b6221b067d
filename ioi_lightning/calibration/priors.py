"""The default priors: how far each parameter may deviate from the mapping."""

from dataclasses import replace

import numpy as np

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.parameters import Prior, RobotCorrection
from ioi_lightning.robot.grippers import is_gripper_joint

FOCAL_STD = 0.5
"""Two standard deviations cover fields of view from 30 to 125 degrees."""
ASPECT_STD = 0.05
_LAG_STD = 3.0
_REVOLUTE_OFFSET_STD = np.radians(20)
_GAIN_STD = 0.1
_GRIPPER_GAIN_STD = 0.5


def build_camera_prior(body: Body, size: tuple[int, int], intrinsics: np.ndarray | None = None) -> Prior:
    """Build a prior that fixes the robot, for frames of ``size``. It also fixes ``intrinsics`` (4,), if given."""
    joint_count = len(body.pivot)
    base_count = len(body.base_links)
    focal_length = 0.7 * max(size)
    prior = Prior(
        intrinsics=np.array([focal_length, focal_length, size[1] / 2, size[0] / 2]),
        correction=RobotCorrection.identity(joint_count, base_count),
        focal_std=FOCAL_STD,
        aspect_std=ASPECT_STD,
        distortion_std=0.0,
        lag_std=0.0,
        offset_std=np.zeros(joint_count),
        gain_std=np.zeros(joint_count),
        base_std=np.zeros((base_count, 6)),
    )
    if intrinsics is None:
        return prior
    return replace(prior, intrinsics=intrinsics, focal_std=0.0, aspect_std=0.0)


def sample_intrinsics(prior: Prior, count: int, generator: np.random.Generator) -> np.ndarray:
    """Return (count, 4) intrinsics whose focal lengths are log-uniform around the mean of ``prior``."""
    intrinsics = np.tile(prior.intrinsics, (count, 1))
    intrinsics[:, :2] *= np.exp(0.7 * prior.focal_std * generator.uniform(-1.7, 1.7, (count, 1)))
    return intrinsics


def free_joints(prior: Prior, body: Body, is_free: np.ndarray, is_normalized: np.ndarray) -> Prior:
    """Return ``prior`` with free offsets for the joints in the mask ``is_free`` (J,).

    Their gains are free too if the recorded scale is uncertain: for grippers, and for the joints in the mask
    ``is_normalized`` (J,), which are recorded as a fraction of their range.
    """
    joint_ranges = np.ptp(body.joint_limits, axis=1)
    offset_std = np.where(body.is_revolute, _REVOLUTE_OFFSET_STD, 0.15 * np.minimum(joint_ranges, body.size))
    is_gripper = [is_gripper_joint(name) for name in body.embodiment.joint_names]
    gain_std = np.where(is_gripper, _GRIPPER_GAIN_STD, _GAIN_STD * is_normalized)
    return replace(prior, offset_std=is_free * offset_std, gain_std=is_free * gain_std)


def free_lag(prior: Prior) -> Prior:
    """Return ``prior`` with a free lag."""
    return replace(prior, lag_std=_LAG_STD)


def free_bases(prior: Prior, body: Body) -> Prior:
    """Return ``prior`` with free base poses. Tilt and height vary least, as robot arms usually share a table."""
    base_std = np.array([0.1, 0.1, 0.5, 0.3 * body.size, 0.3 * body.size, 0.1 * body.size])
    return replace(prior, base_std=np.tile(base_std, (len(body.base_links), 1)))
