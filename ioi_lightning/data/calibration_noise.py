"""Applies ``data.render.calibration_error``, which measures a control's sensitivity to wrong camera extrinsics."""

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.recordings.source import EpisodeDigests
from ioi_lightning.render.camera import Calibration


def perturb_calibration(
    calibration: Calibration | None, digests: EpisodeDigests, data: DataSettings
) -> Calibration | None:
    """Return an episode's calibration with the configured error, in directions seeded by ``digests.seed``."""
    if calibration is None or not any(data.render.calibration_error):
        return calibration
    degrees, centimetres = data.render.calibration_error
    return perturb_extrinsics(calibration, degrees, centimetres, np.random.default_rng([1, digests.seed]))


def perturb_extrinsics(
    calibration: Calibration, degrees: float, centimetres: float, rng: np.random.Generator
) -> Calibration:
    """Rotate each camera by ``degrees`` about a random axis, and translate it ``centimetres`` in a random direction."""
    from scipy.spatial.transform import Rotation

    camera_count = calibration.intrinsics.shape[1]
    vectors = rng.normal(size=(2, camera_count, 3))
    axes, directions = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    perturbed_from_camera = np.tile(np.eye(4), (camera_count, 1, 1))
    perturbed_from_camera[:, :3, :3] = Rotation.from_rotvec(axes * degrees, degrees=True).as_matrix()
    perturbed_from_camera[:, :3, 3] = directions * centimetres / 100
    return calibration._replace(camera_from_world=perturbed_from_camera @ calibration.camera_from_world)
